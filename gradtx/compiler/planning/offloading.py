"""Decides how the gradients of offloaded families reach the kernels on the host. None crosses twice in a step.

A family is *staged* if its gradients can pass through the host a bucket at a time. For that, the kernels that read them
before the streamed rounds, as for a global norm, must be able to run on the device instead. Any other family's
gradients wait on the host for the whole step.
"""

from collections.abc import Iterable

from gradtx.compiler.ir.nodes import External, Gradient, Node, Parameter
from gradtx.compiler.ir.step import Family
from gradtx.compiler.planning.bodies import Body
from gradtx.core.devices import has_float64


def can_run_on_device(body: Body, family: Family) -> bool:
    """Whether it only takes reductions, of what the device has and of scalars that are no state."""

    def is_at_hand(node: Node) -> bool:
        return isinstance(node.whole, Gradient | Parameter) if node.axes else not isinstance(node.whole, External)

    device = family.offloaded_from
    return device is not None and has_float64(device) and not body.stores and all(map(is_at_hand, body.loads))


def needs_transfers(bodies: Iterable[Body]) -> bool:
    """Whether they read a gradient or write a parameter."""
    return any(
        any(isinstance(node.whole, Gradient) for node in body.loads)
        or any(isinstance(target.whole, Parameter) for target, _ in body.stores)
        for body in bodies
    )
