"""Stands in, during a trace, for work that will run through torch between the kernels."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.compiler.ir.graph import Node
from gradtx.compiler.tracing.recorder import Recorder
from gradtx.core import totals
from gradtx.core.invocation import Invocation, Result
from gradtx.tensors.axes import Labels, axes_of


@dataclass(eq=False)
class TorchCall:
    """Runs once for each member of its family."""

    function: Callable[[list[Tensor], torch.device], list[Tensor]]
    inputs: list[Labels | None]  # None for a boxed tensor.
    outputs: list[Labels | None]
    stage: str | None  # None for an exchange between ranks, which is no fallback and cannot fail on bad input.
    reason: str = ""


@dataclass(eq=False)
class Boxed:
    """Stands for a tensor whose shape the trace cannot express."""

    node: Node


def node_of(recorder: Recorder, value: Tensor | Boxed) -> Node:
    return value.node if isinstance(value, Boxed) else recorder.value(value).node


def arguments_of(invocation: Invocation) -> Any:
    return invocation.keywords, invocation.state, invocation.tensors


def with_arguments(invocation: Invocation, arguments: Any, **changes: Any) -> Invocation:
    keywords, state, tensors = arguments
    return dataclasses.replace(invocation, keywords=keywords, state=state, tensors=tensors, **changes)


def fields_of(result: Result) -> Any:
    return vars(result)


def call_result(recorder: Recorder, call: Node, position: int, dtype: torch.dtype, labels: Labels) -> Tensor:
    node = recorder.graph.node("result", (call,), dtype, call.family, axes_of(labels), position)
    return recorder.stand_in(node, labels)


def call_rule(recorder: Recorder, invocation: Invocation, reason: str) -> Result:
    """The result of a rule that cannot be fused, without running it."""
    leaves, structure = optree.tree_flatten(arguments_of(invocation))
    traced = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, Boxed) or recorder.knows(leaf)}
    expected = _declared_result(recorder, invocation)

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

    outputs, output_structure = optree.tree_flatten(fields_of(expected))
    given, returned = (
        [None if isinstance(each, Boxed) else recorder.value(each).labels for each in values]
        for values in (traced.values(), outputs)
    )
    call = TorchCall(function, given, returned, invocation.stage, reason)
    args = tuple(_in_memory(recorder, each) for each in traced.values())
    node = recorder.graph.node("call", args, torch.float64, recorder.family, attr=call)
    results: list[Any] = [
        Boxed(recorder.graph.node("result", (node,), torch.float64, node.family, attr=position, boxed=True))
        if labels is None
        else call_result(recorder, node, position, each.dtype, labels)
        for position, (each, labels) in enumerate(zip(outputs, returned, strict=True))
    ]
    fields: Any = output_structure.unflatten(results)
    return Result(**fields)


def _declared_result(recorder: Recorder, invocation: Invocation) -> Result:
    """Tensors of the kinds that the rule's declarations promise. An offer may have any shape."""
    rule, scalar = invocation.rule, recorder.stand_in(recorder.graph.constant(0, torch.float64), ())
    grad = invocation.tensors[0] if invocation.tensors else None
    gated = grad if grad is not None and rule.gate == "elements" else scalar
    offer: Any = Boxed(node_of(recorder, scalar))
    return Result(
        update=grad,
        state=dict(invocation.state),
        offers=dict.fromkeys(rule.offers, offer),
        metrics={name: scalar for name in rule.metrics if name not in rule.totals},
        parts={name: dict.fromkeys(totals.PARTS[kind], scalar) for name, kind in rule.totals.items()},
        open=gated != 0 if rule.gate else None,
        inputs=dict(invocation.keywords.get("inputs", {})) if grad is None else {},
    )


def _in_memory(recorder: Recorder, argument: Tensor | Boxed) -> Node:
    """A node that has an element in memory for each element of the argument."""
    node = node_of(recorder, argument)
    if isinstance(argument, Boxed) or node.axes == recorder.value(argument).axes:
        return node
    return recorder.graph.spread(node, recorder.family, recorder.value(argument).axes)
