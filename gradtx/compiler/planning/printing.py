"""A plan as text. Nodes have the numbers that they have in the printed graph."""

from collections.abc import Iterable

from gradtx.compiler.ir.nodes import Node
from gradtx.compiler.ir.printing import describe, describe_family
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import Kernel, Plan, TileKernel


def print_plan(plan: Plan) -> str:
    lines = [describe_family(plan.step, index) for index in range(len(plan.step.families))]
    for number, each in enumerate(plan.rounds, 1):
        lines += ["", f"round {number}" + ", a bucket at a time" * each.is_streamed]
        lines += [line for kernel in each.kernels for line in _kernel(kernel)]
        lines += [f"  fold {_listed(each.reductions)}"] * bool(each.reductions)
        lines += [f"  torch: {describe(call)}{_only_if(plan.conditions.get(call, ()))}" for call in each.calls]
    lines += [f"  torch: copy {target} <- {value}" for target, value in plan.opaque_stores]
    return "\n".join(lines)


def describe_loop(kernel: TileKernel) -> str:
    shape = ", ".join(f"{name} {list(axes)}" for name, axes in kernel.loop._asdict().items() if axes)
    return f"tile kernel over family {kernel.family} ({shape})"


def _only_if(conditions: tuple[Node, ...]) -> str:
    return f"; only if {_listed(conditions)}" if conditions else ""


def _kernel(kernel: Kernel) -> list[str]:
    if not isinstance(kernel, TileKernel):
        return ["  scalar kernel", *(f"    family {family}: {_body(body)}" for family, body in kernel.bodies.items())]
    return [
        f"  {describe_loop(kernel)}",
        f"    {_body(kernel.body)}",
        f"    with no gradient: {_body(kernel.absent)}",
    ]


def _body(body: Body) -> str:
    parts = {
        "loads": _listed(body.loads),
        "computes": _listed([node for node, _ in body.computed]),
        "stores": _listed([target for target, _ in body.stores]),
        "reduces to": _listed([node for node, _ in body.reductions]),
    }
    return "; ".join(f"{verb} {nodes}" for verb, nodes in parts.items() if nodes) or "nothing"


def _listed(nodes: Iterable[Node]) -> str:
    return " ".join(map(repr, nodes))
