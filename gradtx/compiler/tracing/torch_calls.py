"""Stands in, during a trace, for a rule that will run through torch between the kernels."""

import dataclasses
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import Call, CallResult, Node
from gradtx.compiler.tracing.stand_ins import StandIns
from gradtx.core import totals
from gradtx.core.axes import DimAxes, axes_of
from gradtx.core.invocation import Invocation, Result

_ARGUMENTS = ("keywords", "state", "tensors", "mask", "watched")


def arguments_of(invocation: Invocation) -> Any:
    return {name: getattr(invocation, name) for name in _ARGUMENTS}


def fields_of(result: Result) -> Any:
    return vars(result)


def with_arguments(invocation: Invocation, arguments: Any, **changes: Any) -> Invocation:
    return dataclasses.replace(invocation, **arguments, **changes)


def call_result(
    known: StandIns, call: Call, position: int, dtype: torch.dtype, why_opaque: str | None = None
) -> Tensor:
    dims = call.outputs[position] or ()
    node = CallResult(dtype, call.family, axes_of(dims), (call,), position=position, why_opaque=why_opaque)
    return known.make(known.graph.add(node), dims)


def call_rule(known: StandIns, invocation: Invocation, reason: str) -> Result:
    """The result of a rule that cannot be fused, without running it."""
    leaves, structure = optree.tree_flatten(arguments_of(invocation))
    traced = {position: leaf for position, leaf in enumerate(leaves) if known.knows(leaf)}
    expected = _declared_result(known, invocation)

    def function(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        filled = dict(enumerate(leaves)) | dict(zip(traced, tensors, strict=True))
        real = with_arguments(invocation, structure.unflatten(filled.values()), device=device)
        result = real.run()
        # A trace cannot know what a rule will leave out, so it expects everything.
        if real.tensors and result.update is None:
            result.update = real.tensors[0]
        result.state = real.state | result.state
        result.inputs = {name: result.inputs.get(name, real.keywords["inputs"][name]) for name in expected.inputs}
        return optree.tree_leaves(fields_of(result))

    def dims_of(tensor: Tensor) -> DimAxes | None:
        return None if known.node(tensor).is_opaque else known.value(tensor).dims

    outputs, output_structure = optree.tree_flatten(fields_of(expected))
    call = Call(
        torch.float64,
        known.family,
        args=tuple(_in_memory(known, each) for each in traced.values()),
        function=function,
        inputs=tuple(map(dims_of, traced.values())),
        outputs=tuple(map(dims_of, outputs)),
        stage=invocation.stage,
        reason=reason,
    )
    call = known.graph.add(call)
    results = [
        call_result(known, call, position, like.dtype, like.why_opaque)
        for position, like in enumerate(map(known.node, outputs))
    ]
    fields: Any = output_structure.unflatten(results)
    return Result(**fields)


def _declared_result(known: StandIns, invocation: Invocation) -> Result:
    """Tensors of the kinds that the rule's declarations promise. An offer may have any shape."""
    rule, scalar = invocation.rule, known.make(known.graph.constant(0, torch.float64))
    grad = invocation.tensors[0] if invocation.tensors else None
    gated = grad if grad is not None and rule.gate == "elements" else scalar

    def offer(name: str) -> Tensor:
        why = f"the offer {name!r} of {invocation.stage}, which is not fused"
        return known.make(Node(torch.float64, known.family, why_opaque=why))

    return Result(
        update=grad,
        state=dict(invocation.state),
        offers={name: offer(name) for name in rule.offers},
        metrics={name: scalar for name in rule.metrics if name not in rule.totals},
        parts={name: dict.fromkeys(totals.PARTS[kind], scalar) for name, kind in rule.totals.items()},
        open=gated != 0 if rule.gate else None,
        inputs=dict(invocation.keywords.get("inputs", {})) if grad is None else {},
    )


def _in_memory(known: StandIns, argument: Tensor) -> Node:
    """A node that has an element in memory for each element of the argument."""
    value = known.value(argument)
    return value.node if value.node.axes == value.axes else known.graph.spread(value.node, known.family, value.axes)
