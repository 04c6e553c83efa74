"""Runs a chain on one stand-in for each family, and gives the graph of the step."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.compiler.families import Family, Member, parameter_families, shared_family
from gradtx.compiler.graph import SHARED, Graph, Node, Unfusable
from gradtx.compiler.recorder import Labels, Recorder, Value, axes_of, full_labels
from gradtx.core import totals
from gradtx.core.engine import Host, Leaf, State, Step
from gradtx.core.invocation import Invocation, MutationError, Result
from gradtx.core.layout import Layout
from gradtx.core.transform import add_update, metric_dtype

Exchange: TypeAlias = Callable[[list[str], list[Tensor]], list[Tensor]]

PARAM, GRAD = ("param",), ("grad",)


@dataclass(eq=False)
class Call:
    """Work that runs through torch, between kernels, once for each member."""

    function: Callable[[list[Tensor], torch.device], list[Tensor]]
    inputs: list[Labels | None]  # None for a tensor that kernels cannot read.
    outputs: list[Labels | None]
    stage: str | None  # None for an exchange between ranks, which is no fallback and cannot fail on bad input.
    reason: str = ""


@dataclass
class Trace:
    families: list[Family]
    writes: list[Node] = field(default_factory=list)  # "store" nodes of (target, value).
    exchanges: list[Node] = field(default_factory=list)
    whole_tensor_stages: list[str] = field(default_factory=list)  # They would be wrong on a slice of a tensor.


@dataclass(eq=False)
class _Boxed:
    """Stands for a tensor whose shape the trace cannot express."""

    node: Node


def trace(
    layout: Layout, members: list[Member], shared: State, inputs: Sequence[str], exchange: Exchange | None
) -> Trace:
    """Trace once for each rank of tensor, and again if some ranks turn out to need the same kernels."""
    families = [shared_family(shared), *parameter_families(layout, members)]
    tracer = _Tracer(layout, families, members, exchange)
    traced = tracer.run(inputs)
    merged: dict[Hashable, Family] = {}
    for index, family in enumerate(families[1:], 1):
        signature = _flat_signature(tracer.graph, index, len(family.sizes))
        family.is_flat = signature is not None
        first = merged.setdefault((family.route, signature) if family.is_flat else index, family)
        if first is not family:
            first.members = sorted(first.members + family.members)
    if len(merged) == len(families) - 1:
        return traced
    return _Tracer(layout, [families[SHARED], *merged.values()], members, exchange).run(inputs)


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
    def __init__(self, layout: Layout, families: list[Family], members: list[Member], exchange: Exchange | None):
        self.layout, self.families, self.members, self._exchange = layout, families, members, exchange
        self.graph = Graph()
        self.recorder = Recorder(self.graph)
        self.traced = Trace(families)
        self._family_of: dict[Leaf | None, int] = {None: SHARED}

    def run(self, inputs: Sequence[str]) -> Trace:
        with torch.no_grad(), torch.inference_mode(False), self.recorder.recording():
            leaves = [self._leaf(index) for index in range(1, len(self.families))]
            self._enter(SHARED)
            step = Step(self, torch.device("meta"), self._state(), self._settings())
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
        try:
            result = self._record_for_every_size(invocation)
            if not leaf and any(recorder.value(offer).axes for offer in result.offers.values()):
                raise Unfusable("offers a vector to all tensors")
        except MutationError:
            raise MutationError.by(invocation.stage) from None
        except Exception as error:  # Whatever fails on stand-ins runs on the real tensors, where a real fault shows.
            self._enter(self._family_of[leaf])
            reason = (
                str(error) if isinstance(error, Unfusable) else f"cannot be traced ({type(error).__name__}: {error})"
            )
            result = self._call(invocation, reason)
            recorder.saw_whole_tensor = True
        if leaf and (recorder.saw_whole_tensor or recorder.read_sizes):
            self.traced.whole_tensor_stages.append(invocation.stage)
        return result

    def hold(self, is_open: Tensor, new: Any, old: Any) -> Any:
        if isinstance(old, _Boxed):
            return _Boxed(self.graph.where(self._node(is_open), new.node, old.node))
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
        previous = [self._result(call, 0, torch.float64, ()) for call in self.traced.exchanges[-1:]]
        args = (*map(self._node, values), *map(self._node, previous))
        count = len(values)
        call = Call(lambda given, _: exchange(operations, given[:count]), [()] * len(args), [()] * count, None)
        self.traced.exchanges.append(self.graph.node("call", args, torch.float64, SHARED, attr=call))
        return [self._result(self.traced.exchanges[-1], position, torch.float64, ()) for position in range(count)]

    def _record_for_every_size(self, invocation: Invocation) -> Result:
        """Record a rule. If it looks at sizes, record it for each real shape and keep the numbers that differ."""
        recorder, index = self.recorder, self.recorder.family
        try:
            result = self._record(invocation, recorder.sizes, self.graph.constant)
            if not recorder.read_sizes or index == SHARED:
                return result
        except Exception:
            if not recorder.read_sizes or index == SHARED:
                raise
        shapes = [self.members[position].shape for position in self.families[index].members]
        numbers: dict[tuple[int, ...], list[float]] = {shape: [] for shape in shapes}
        structures = set()
        for shape, seen in numbers.items():

            def note(number: float, dtype: torch.dtype, seen: list[float] = seen) -> Node:
                seen.append(number)
                return self.graph.node("column", (), dtype, index, attr=("unknown", len(seen)))

            recorded = map(recorder.value, _tensors(self._record(invocation, shape, note)))
            structures.add((len(seen), *((value.node, value.labels) for value in recorded)))
            if len(structures) > 1:
                raise Unfusable("takes different steps for tensors of different sizes")
        columns = zip(*(numbers[shape] for shape in shapes), strict=True)

        def lift(number: float, dtype: torch.dtype) -> Node:
            column = next(columns)
            is_constant = len(set(map(repr, column))) == 1
            return (
                self.graph.constant(number, dtype)
                if is_constant
                else self.graph.node("column", (), dtype, index, attr=column)
            )

        return self._resized(self._record(invocation, shapes[0], lift), self.families[index].sizes)

    def _record(self, invocation: Invocation, sizes: tuple[int, ...], number: Callable[..., Node]) -> Result:
        recorder = self.recorder

        def function(*args: Any, **keywords: Any) -> Any:
            recorder.in_rule, recorder.number = True, number
            try:
                return invocation.rule.function(*args, **keywords)
            finally:
                recorder.in_rule, recorder.number = False, self.graph.constant

        arguments = _arguments(invocation)
        for argument in _leaves(arguments):
            if isinstance(argument, _Boxed):
                raise Unfusable(
                    "uses a tensor that has no fused form, from its state or from a stage that is not fused"
                )
            if recorder.knows(argument):
                recorder.value(argument).is_temporary = False
        if sizes != self.families[recorder.family].sizes:
            arguments = self._resized(arguments, sizes)
        return _with_arguments(
            invocation, arguments, rule=dataclasses.replace(invocation.rule, function=function)
        ).run()

    def _resized(self, tree: Any, sizes: tuple[int, ...]) -> Any:
        """The same values, on stand-ins of other sizes."""
        self.recorder.sizes = sizes

        def resize(leaf: Any) -> Any:
            if not self.recorder.knows(leaf):
                return leaf
            return self.recorder.stand_in(self._node(leaf), self.recorder.value(leaf).labels)

        return (
            Result(**optree.tree_map(resize, vars(tree))) if isinstance(tree, Result) else optree.tree_map(resize, tree)
        )

    def _call(self, invocation: Invocation, reason: str) -> Result:
        """Stand in for a rule that will run through torch. Its declarations say what it returns."""
        recorder, rule = self.recorder, invocation.rule
        leaves, structure = optree.tree_flatten(_arguments(invocation))
        traced = [position for position, leaf in enumerate(leaves) if isinstance(leaf, _Boxed) or recorder.knows(leaf)]
        values = [
            leaves[position] if isinstance(leaves[position], _Boxed) else recorder.value(leaves[position])
            for position in traced
        ]

        scalar = recorder.stand_in(self.graph.constant(0, torch.float64), ())
        grad = invocation.tensors[0] if invocation.tensors else None
        gated = grad if grad is not None and rule.gate == "elements" else scalar
        expected = Result(
            update=grad,
            state=dict(invocation.state),
            offers=dict.fromkeys(rule.offers, _Boxed(self._node(scalar))),  # type: ignore[arg-type]
            metrics={name: scalar for name in rule.metrics if name not in rule.totals},
            parts={name: dict.fromkeys(totals.PARTS[kind], scalar) for name, kind in rule.totals.items()},
            open=gated != 0 if rule.gate else None,
            inputs=dict(invocation.keywords.get("inputs", {})) if grad is None else {},
        )

        def function(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
            filled = list(leaves)
            for position, tensor in zip(traced, tensors, strict=True):
                filled[position] = tensor
            real = _with_arguments(invocation, structure.unflatten(filled), device=device)
            result = real.run()
            if real.tensors and result.update is None:
                result.update = real.tensors[0]
            result.state = real.state | result.state
            result.inputs = {name: result.inputs.get(name, real.keywords["inputs"][name]) for name in expected.inputs}
            return _tensors(result)

        outputs = [None if isinstance(each, _Boxed) else recorder.value(each) for each in _tensors(expected)]
        inputs = [value.labels if isinstance(value, Value) else None for value in values]
        call = Call(function, inputs, [each and each.labels for each in outputs], invocation.stage, reason)  # type: ignore[misc]
        args = tuple(self._laid_out(value) if isinstance(value, Value) else value.node for value in values)
        node = self.graph.node("call", args, torch.float64, recorder.family, attr=call)
        results = [
            self._result(node, position, each.node.dtype, each.labels)
            if each
            else _Boxed(self.graph.node("result", (node,), torch.float64, node.family, attr=position, boxed=True))
            for position, each in enumerate(outputs)
        ]
        return Result(**optree.tree_structure(vars(expected)).unflatten(results))

    def _laid_out(self, value: Value) -> Node:
        """The value as a node that has an element in memory for each element of the tensor."""
        if value.node.axes == value.axes:
            return value.node
        return self.graph.spread(value.node, self.recorder.family, value.axes)

    def _result(self, call: Node, position: int, dtype: torch.dtype, labels: Labels) -> Tensor:
        node = self.graph.node("result", (call,), dtype, call.family, axes_of(labels), position)
        return self.recorder.stand_in(node, labels)

    def _enter(self, family: int) -> None:
        self.recorder.family, self.recorder.sizes = family, self.families[family].sizes

    def _node(self, tensor: Tensor) -> Node:
        return self.recorder.value(tensor).node

    def _leaf(self, index: int) -> Leaf:
        self._enter(index)
        family = self.families[index]
        labels = full_labels(len(family.sizes))
        param, grad = self._external(PARAM, family.dtype, labels), self._external(GRAD, family.grad_dtype, labels)
        present = self.recorder.stand_in(self.graph.node("present", (), torch.bool, index), ())
        leaf = Leaf(str(index), family.route, param, grad, self._state(), self._settings(), present)
        self._family_of[leaf] = index
        return leaf

    def _external(self, key: tuple[str, ...], dtype: torch.dtype, labels: Labels | None) -> Any:
        family = self.recorder.family
        node = self.graph.node("external", (), dtype, family, axes_of(labels or ()), key, boxed=labels is None)
        return _Boxed(node) if labels is None else self.recorder.stand_in(node, labels)

    def _state(self) -> State:
        state: State = {}
        for stage, name, dtype, labels in self.families[self.recorder.family].entries:
            state.setdefault(stage, {})[name] = self._external((stage, name), dtype, labels)
        return state

    def _number(self, slot: int) -> Tensor:
        return self.recorder.stand_in(self.graph.node("number", (), torch.float64, self.recorder.family, attr=slot), ())

    def _settings(self) -> dict[str, tuple[Tensor, ...]]:
        return {name: tuple(map(self._number, slots)) for name, slots in self.layout.slots.items()}

    def _write(self, state: State, metrics: dict[str, Tensor]) -> None:
        for stage, entries in self._state().items():
            for name, old in entries.items():
                self._store(
                    *(each.node if isinstance(each, _Boxed) else self._node(each) for each in (old, state[stage][name]))
                )
        dtype = metric_dtype(member.param for member in self.members)
        for name, value in metrics.items():
            self._store(
                self.graph.node("metric", (), dtype, self.recorder.family, attr=name), self._node(value).to(dtype)
            )

    def _store(self, target: Node, value: Node) -> None:
        if value is not target:
            self.traced.writes.append(self.graph.node("store", (target, value), torch.bool, target.family, target.axes))


def _arguments(invocation: Invocation) -> Any:
    return invocation.keywords, invocation.state, invocation.tensors


def _with_arguments(invocation: Invocation, arguments: Any, **changes: Any) -> Invocation:
    keywords, state, tensors = arguments
    return dataclasses.replace(invocation, keywords=keywords, state=state, tensors=tensors, **changes)


def _leaves(tree: Any) -> list[Any]:
    return optree.tree_leaves(tree)


def _tensors(result: Result) -> list[Tensor]:
    return _leaves(vars(result))
