"""Runs a chain on one stand-in for each family, and gives the graph of the step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import SHARED, Graph, Node, Unfusable
from gradtx.compiler.tracing.families import Family, parameter_families, shared_family
from gradtx.compiler.tracing.recorder import Recorder
from gradtx.compiler.tracing.rule_recording import record_rule
from gradtx.compiler.tracing.torch_calls import Boxed, TorchCall, call_result, call_rule, node_of
from gradtx.compiler.tracing.unrolling import split_by_short_axes, unroll
from gradtx.core.engine import Exchange, Host, Leaf, State, Step
from gradtx.core.invocation import Invocation, MutationError, Result
from gradtx.core.layout import Layout
from gradtx.core.transform import add_update
from gradtx.tensors.axes import Labels, axes_of, full_labels
from gradtx.tensors.parameters import Member, ParameterSet

PARAM, GRAD = ("param",), ("grad",)


@dataclass
class Trace:
    members: list[Member]
    families: list[Family]
    writes: list[Node] = field(default_factory=list)  # "store" nodes of (target, value).
    exchanges: list[Node] = field(default_factory=list)
    whole_tensor_stages: list[str] = field(default_factory=list)  # They would be wrong on a slice of a tensor.


def trace(
    layout: Layout, parameters: ParameterSet, members: list[Member], inputs: Sequence[str], exchange: Exchange | None
) -> Trace:
    """Trace once for each rank of tensor, and again if some ranks need the same kernels, or some shapes their own."""
    families = [shared_family(parameters.shared), *parameter_families(layout, members)]
    tracer = _Tracer(layout, parameters, families, members, exchange)
    traced = tracer.run(inputs)
    merged: dict[Hashable, Family] = {}
    for index, family in enumerate(families[1:], 1):
        signature = _flat_signature(tracer.graph, index, len(family.sizes))
        family.is_flat = signature is not None
        first = merged.setdefault((family.route, signature) if family.is_flat else index, family)
        if first is not family:
            first.members = sorted(first.members + family.members)
    final = [families[SHARED]]
    for family in merged.values():
        index = families.index(family)
        final += [family] if family.is_flat else split_by_short_axes(tracer.graph, index, family, members)
    is_unrolled = any(family.unrolled for family in final)
    if is_unrolled or len(final) != len(families):
        traced = _Tracer(layout, parameters, final, members, exchange).run(inputs)
    if is_unrolled:
        copies = unroll([*traced.writes, *traced.exchanges], final)
        writes, exchanges = copies[: len(traced.writes)], copies[len(traced.writes) :]
        traced.writes, traced.exchanges = ([node for each in some for node in each] for some in (writes, exchanges))
    return traced


def _flat_signature(graph: Graph, family: int, rank: int) -> Hashable | None:
    """A family's nodes without their rank, or None if some value has only part of the axes."""
    nodes = {node: position for position, node in enumerate(each for each in graph.nodes if each.family == family)}
    full = tuple(range(rank))
    signature = []
    for node in nodes:
        spans, attr = [node.axes], node.attr
        if node.op == "reduce":
            spans, attr = [node.axes, attr[1]], attr[0]
        elif node.op == "count":
            spans, attr = [attr], None
        elif node.op == "call":
            labels = [each for each in attr.inputs + attr.outputs if each]
            spans, attr = [full if each == full_labels(rank) else (-1,) for each in labels], attr.stage
        if not rank or node.op == "column" or any(span not in ((), full) for span in spans):
            return None
        signature.append((node.op, tuple(nodes.get(arg, arg) for arg in node.args), node.dtype, bool(node.axes), attr))
    return tuple(signature)


class _Tracer(Host):
    def __init__(
        self,
        layout: Layout,
        parameters: ParameterSet,
        families: list[Family],
        members: list[Member],
        exchange: Exchange | None,
    ):
        self.layout, self.families, self.members, self._exchange = layout, families, members, exchange
        self.graph = Graph()
        self.recorder = Recorder(self.graph, parameters.device)
        self._metric_dtype = parameters.metric_dtype
        self.traced = Trace(members, families)
        self._family_of: dict[Leaf | None, int] = {None: SHARED}

    def run(self, inputs: Sequence[str]) -> Trace:
        with torch.no_grad(), torch.inference_mode(False), self.recorder.recording():
            leaves = [self._leaf(index) for index in range(1, len(self.families))]
            self._enter(SHARED)
            step = Step(self, torch.device("meta"), self._state(), self.layout.by_setting(self._number))
            first_input = self.layout.width
            step.run(self.layout, leaves, {name: self._number(slot) for slot, name in enumerate(inputs, first_input)})
            self._enter(SHARED)
            self._write(step.shared, step.metrics)
            for leaf in leaves:
                self._enter(self._family_of[leaf])
                assert leaf.update is not None
                assert leaf.present is not None
                moved = torch.where(leaf.present, add_update(leaf.param, leaf.update), leaf.param)
                self._store(self._node(leaf.param), self._node(moved))
                self._write(leaf.state, leaf.metrics)
        return self.traced

    def invoke(self, invocation: Invocation, leaf: Leaf | None) -> Result:
        recorder = self.recorder
        self._enter(self._family_of[leaf])
        recorder.read_sizes = recorder.saw_whole_tensor = False
        shapes = (
            [self.members[position].param.shape for position in self.families[recorder.family].members] if leaf else []
        )
        try:
            result = record_rule(recorder, invocation, shapes)
        except MutationError:
            raise MutationError.by(invocation.stage) from None
        except Exception as error:  # Whatever fails on stand-ins runs on the real tensors, where a real fault shows.
            self._enter(self._family_of[leaf])
            reason = (
                str(error) if isinstance(error, Unfusable) else f"cannot be traced ({type(error).__name__}: {error})"
            )
            result = call_rule(recorder, invocation, reason)
            recorder.saw_whole_tensor = True
        if leaf and (recorder.saw_whole_tensor or recorder.read_sizes):
            self.traced.whole_tensor_stages.append(invocation.stage)
        return result

    def hold(self, is_open: Tensor, new: Any, old: Any) -> Any:
        if isinstance(old, Boxed):
            return Boxed(self.graph.where(self._node(is_open), new.node, old.node))
        return super().hold(is_open, new, old)

    def combine(self, operation: str, values: list[tuple[Leaf, Tensor]]) -> Tensor:
        nodes = [
            self.graph.node(
                "total", (self._node(value),), torch.float64, SHARED, attr=(operation, self._family_of[leaf])
            )
            for leaf, value in values
        ]
        combined, *others = (self.recorder.stand_in(node, ()) for node in nodes)
        for other in others:
            combined = combined + other if operation == "sum" else torch.maximum(combined, other)
        return combined

    def exchange(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        exchange = self._exchange
        if exchange is None:
            return values
        # Ranks have different graphs. Making each exchange wait for the last gives them all one order.
        previous = [call_result(self.recorder, call, 0, torch.float64, ()) for call in self.traced.exchanges[-1:]]
        args = (*map(self._node, values), *map(self._node, previous))
        count = len(values)
        call = TorchCall(lambda given, _: exchange(operations, given[:count]), [()] * len(args), [()] * count, None)
        self.traced.exchanges.append(self.graph.node("call", args, torch.float64, SHARED, attr=call))
        return [
            call_result(self.recorder, self.traced.exchanges[-1], position, torch.float64, ())
            for position in range(count)
        ]

    def _enter(self, family: int) -> None:
        self.recorder.family, self.recorder.sizes = family, self.families[family].sizes

    def _node(self, value: Tensor | Boxed) -> Node:
        return node_of(self.recorder, value)

    def _leaf(self, index: int) -> Leaf:
        self._enter(index)
        family = self.families[index]
        labels = full_labels(len(family.sizes))
        param, grad = self._external(PARAM, family.dtype, labels), self._external(GRAD, family.grad_dtype, labels)
        present = self.recorder.stand_in(self.graph.node("present", (), torch.bool, index), ())
        leaf = Leaf(str(index), family.route, param, grad, self._state(), self.layout.by_setting(self._number), present)
        self._family_of[leaf] = index
        return leaf

    def _external(self, key: tuple[str, ...], dtype: torch.dtype, labels: Labels | None) -> Any:
        family = self.recorder.family
        node = self.graph.node("external", (), dtype, family, axes_of(labels or ()), key, boxed=labels is None)
        return Boxed(node) if labels is None else self.recorder.stand_in(node, labels)

    def _state(self) -> State:
        state: State = {}
        for stage, name, dtype, labels in self.families[self.recorder.family].entries:
            state.setdefault(stage, {})[name] = self._external((stage, name), dtype, labels)
        return state

    def _number(self, slot: int) -> Tensor:
        return self.recorder.stand_in(self.graph.node("number", (), torch.float64, self.recorder.family, attr=slot), ())

    def _write(self, state: State, metrics: dict[str, Tensor]) -> None:
        for stage, entries in self._state().items():
            for name, old in entries.items():
                self._store(self._node(old), self._node(state[stage][name]))
        dtype = self._metric_dtype
        for name, value in metrics.items():
            self._store(
                self.graph.node("metric", (), dtype, self.recorder.family, attr=name), self._node(value).to(dtype)
            )

    def _store(self, target: Node, value: Node) -> None:
        if value is not target:
            self.traced.writes.append(self.graph.node("store", (target, value), torch.bool, target.family, target.axes))
