"""Stands in, during a trace, for a rule that will run through torch between the kernels."""

import dataclasses
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import NARROW, SHARED, Call, CallResult, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.tracing.dry_run import DryRun, Form, Key, Unread, dry_run, other_steps
from gradtx.compiler.tracing.stand_ins import StandIns
from gradtx.core import totals
from gradtx.core.axes import DimAxes, Shape, axes_of, shape_of
from gradtx.core.invocation import Invocation, Result
from gradtx.core.randomness import RANDOM_KEY
from gradtx.tensors.parameters import TrackedParam

_UPDATE = ("update",)
_ARGUMENTS = ("keywords", "state", "tensors")


def arguments_of(invocation: Invocation) -> Any:
    return {name: getattr(invocation, name) for name in _ARGUMENTS}


def fields_of(result: Result) -> Any:
    return vars(result)


def with_arguments(invocation: Invocation, arguments: Any, **changes: Any) -> Invocation:
    return dataclasses.replace(invocation, **arguments, **changes)


def call_result(known: StandIns, call: Call, position: int, like: Node | None = None, **fields: Any) -> Tensor:
    """By default a wide scalar."""
    dims = call.outputs[position] or ()
    fields = {"dtype": like.dtype, "why_opaque": like.why_opaque, **fields} if like else {"dtype": known.graph.wide}
    node = CallResult(family=call.family, axes=axes_of(dims), args=(call,), position=position, **fields)
    return known.make(known.graph.add(node), dims)


def call_rule(known: StandIns, invocation: Invocation, reason: str, members: list[TrackedParam]) -> Result:
    """The result of a rule that cannot be fused. It takes only what it reads, and gives only what it changes."""
    called = _CalledRule(known, invocation)
    declared = _by_key(_declared_result(known, invocation))
    rule = invocation.rule
    # Narrowing it down fixes the rule's path. That is worth it where data must travel, or the rule was written for it.
    is_worth_it = rule.in_buckets or rule.batch_dims or rule.is_periodic or any(member.shards for member in members)
    is_projected = any(known.node(each).is_opaque for each in invocation.tensors)
    dry_runs = called.dry_run(known, members) if is_worth_it or is_projected or invocation.own_inputs else {}
    if any(each.outputs for each in dry_runs.values()):
        called.narrow_down(dry_runs)
        called.update_dtype = None if is_projected else called.update_dtype
    else:
        called.gives = list(declared)

    def dims_of(tensor: Tensor) -> DimAxes | None:
        return None if known.node(tensor).is_opaque else known.value(tensor).dims

    arguments = [called.leaves[position] for position in called.takes]
    call = Call(
        known.graph.wide,
        known.family,
        args=tuple(_in_memory(known, each) for each in arguments),
        function=called,
        inputs=tuple(map(dims_of, arguments)),
        outputs=tuple(dims_of(declared[key]) for key in called.gives),
        stage=invocation.stage,
        reason=reason,
        in_buckets=rule.in_buckets,
        batch_dims=rule.batch_dims and RANDOM_KEY not in invocation.keywords,  # A slice has other positions.
        is_periodic=rule.is_periodic,
    )
    call, result = known.graph.add(call), Result()
    for position, key in enumerate(called.gives):
        like = known.node(declared[key])
        if key == _UPDATE and not is_projected:
            result.update = call_result(known, call, position, like, dtype=called.update_dtype or like.dtype).to(
                like.dtype
            )
            continue
        output = call_result(known, call, position, like, replaces=like.entry if like.is_opaque else None)
        _put(result, key, output)
        for member in members if like.is_opaque and like.entry is None else ():
            shape = member.param.shape
            if key[0] != "offers":
                known.offer_forms[known.node(output), shape] = _form(known, declared[key], member)
            elif shape in dry_runs:
                known.offer_forms[known.node(output), shape] = dry_runs[shape].outputs[key]
    return result


class _CalledRule:
    """A rule as a function from a list of tensors to a list of tensors."""

    def __init__(self, known: StandIns, invocation: Invocation) -> None:
        self.invocation = invocation
        self.leaves, self._structure = optree.tree_flatten(arguments_of(invocation))
        self.takes = [position for position, leaf in enumerate(self.leaves) if known.knows(leaf)]
        self.gives: list[Key] = []
        self.update_dtype: torch.dtype | None = None  # If the rule is known to give 16 bits.
        self._forms: dict[Shape, dict[int, Form]] = {}
        self._dims = {position: known.value(self.leaves[position]).dims for position in self.takes}
        self._unread: list[int] | None = None  # None if the rule could not have a dry run.

    def __call__(self, tensors: list[Tensor], /, *, device: torch.device, shapes: tuple[Shape, Shape]) -> list[Tensor]:
        real = self._given(self._placeholders(*shapes, device) | dict(zip(self.takes, tensors, strict=True)), device)
        changed = _changes(real)
        outputs = _unchanged(real) | changed
        outputs = {key: outputs[key] for key in self.gives}
        if _UPDATE in outputs and not self.update_dtype:
            outputs[_UPDATE] = outputs[_UPDATE].to(real.tensors[0].dtype)
        if self._unread is not None and (
            changed.keys() - outputs.keys()
            or any(isinstance(each, Unread) for each in outputs.values())
            or (self.update_dtype and outputs[_UPDATE].dtype != self.update_dtype)
        ):
            raise other_steps(real.stage)
        return list(outputs.values())

    def dry_run(self, known: StandIns, members: list[TrackedParam]) -> dict[Shape, DryRun]:
        """For each shape, or for none if any fails."""
        dry_runs = {}
        known.is_paused = True
        try:
            for shape, member in {member.param.shape: member for member in members}.items():
                forms = {position: _form(known, self.leaves[position], member) for position in self.takes}
                self._forms[shape] = {position: form for position, form in forms.items() if form}
                # The arguments of a parameter with no dimensions are all widened first.
                if not shape or None in forms.values():
                    return {}
                found = dry_run(
                    lambda given: _changes(self._given(given, known.device)),
                    self._forms[shape],
                    known.device,
                    refusing=f"{self.invocation.stage} cannot take {member.name!r}" * bool(self.invocation.own_inputs),
                )
                if found is None:
                    return {}
                dry_runs[shape] = found
        finally:
            known.is_paused = False
        return dry_runs

    def narrow_down(self, dry_runs: dict[Shape, DryRun]) -> None:
        self.gives = list(dict.fromkeys(key for each in dry_runs.values() for key in each.outputs))
        # What only some shapes change, the others hand back.
        handed_back = {
            id(_unchanged(self.invocation)[key])
            for key in self.gives
            if any(key not in each.outputs for each in dry_runs.values())
        }
        read = {position for each in dry_runs.values() for position in each.read}
        self.takes = [each for each in self.takes if each in read or id(self.leaves[each]) in handed_back]
        dtypes = {each.outputs.get(_UPDATE, ((), None))[1] for each in dry_runs.values()}
        self.update_dtype = dtypes.pop() if len(dtypes) == 1 and dtypes <= set(NARROW) else None
        self._unread = [position for position in self._dims if position not in self.takes]

    def _placeholders(self, shape: Shape, seen_shape: Shape, device: torch.device) -> dict[int, Tensor]:
        """For the arguments that the rule does not read."""
        placeholders: dict[int, Tensor] = {}
        stacked = len(seen_shape) - len(shape)
        for position in self._unread or ():
            (size, dtype), dims = self._forms[shape][position], self._dims[position]
            size = seen_shape[:stacked] + shape_of(dims, seen_shape[stacked:]) if dims else size
            placeholders[position] = Unread.of(self.invocation.stage, size, dtype, device)
        return placeholders

    def _given(self, tensors: dict[int, Tensor], device: torch.device) -> Invocation:
        filled = dict(enumerate(self.leaves)) | tensors
        return with_arguments(
            self.invocation, self._structure.unflatten(filled.values()), device=device, keeps_narrow=True
        )


def _form(known: StandIns, argument: Tensor, member: TrackedParam) -> Form | None:
    value = known.value(argument)
    if not value.node.is_opaque:
        return shape_of(value.dims, member.param.shape), value.node.dtype
    if value.node.entry is None or value.node.family == SHARED:
        node = value.node
        while node.applies(Op.WHERE):
            node = node.args[2]
        return known.offer_forms.get((node, member.param.shape))
    spec, _ = member.operand(value.node.entry)
    return spec.shape, spec.dtype


def _by_key(result: Result) -> dict[Key, Tensor]:
    paths, leaves, _ = optree.tree_flatten_with_path(fields_of(result))
    return dict(zip(paths, leaves, strict=True))


def _put(result: Result, key: Key, tensor: Tensor) -> None:
    holder = fields_of(result)
    for name in key[:-1]:
        holder = holder.setdefault(name, {})
    holder[key[-1]] = tensor


def _unchanged(invocation: Invocation) -> dict[Key, Tensor]:
    """The result of a rule that does nothing."""
    if invocation.tensors:
        return _by_key(Result(invocation.tensors[0], invocation.state))
    return _by_key(Result(state=invocation.state, inputs=invocation.keywords.get("inputs", {})))


def _changes(invocation: Invocation) -> dict[Key, Tensor]:
    unchanged = _unchanged(invocation)
    return {key: tensor for key, tensor in _by_key(invocation.run()).items() if tensor is not unchanged.get(key)}


def _declared_result(known: StandIns, invocation: Invocation) -> Result:
    """Tensors of the kinds that the rule's declarations promise. An offer may have any shape."""
    rule, scalar = invocation.rule, known.make(known.graph.constant(0, known.graph.wide))
    grad = invocation.tensors[0] if invocation.tensors else None
    gated = grad if grad is not None and rule.gate == "elements" else scalar

    def offer(name: str) -> Tensor:
        why = f"the offer {name!r} of {invocation.stage}, which is not fused"
        return known.make(Node(known.graph.wide, known.family, why_opaque=why))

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
