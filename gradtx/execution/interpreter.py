"""Takes a step by running the engine on real tensors, so each rule's Python runs every time.

It is the reference for the compiler, and a breakpoint in a rule works. It is not meant to be fast.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.devices import is_capturing, moved
from gradtx.core.engine import AllReduce, Condition, ParamInFlight, State, Step, StepHooks
from gradtx.core.hyperparameters import Scalar
from gradtx.core.invocation import Invocation, Result
from gradtx.core.numerics import wide_scalar
from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.scalars import HyperparameterValues
from gradtx.core.transform import add_update
from gradtx.core.tree import as_real
from gradtx.execution.foresight import Foresight, counts_among
from gradtx.execution.program import Level
from gradtx.tensors import counts
from gradtx.tensors.parameters import ParameterSet, Role, Slot, Slots, StepTensors, TrackedParam, by_stage, inputs_among
from gradtx.tensors.waits import Waits


class _Write(NamedTuple):
    operation: Callable[[Tensor, Tensor], object]
    target: Tensor
    value: Tensor


class _Hooks(StepHooks):
    leaves_out_closed = True

    def __init__(self, all_reduce_totals: AllReduce | None, device: torch.device) -> None:
        self._all_reduce_totals, self.waits = all_reduce_totals, Waits(device)
        self.foresight = Foresight([])  # Of the step that is running.

    def is_false(self, condition: Condition) -> bool:
        value = None if condition is None else self._on_host(condition)
        return value is not None and not value

    def is_true(self, condition: Tensor) -> bool:
        return bool(self._on_host(condition))

    def _on_host(self, condition: Tensor) -> Tensor | None:
        return condition if condition.is_cpu else self.foresight.value(condition)

    def invoke(self, invocation: Invocation, own: ParamInFlight | None) -> Result:
        with self.waits.watching((invocation.stage, id(invocation.rule.function))):
            return invocation.run()

    def all_reduce_totals(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        return self._all_reduce_totals(operations, values) if self._all_reduce_totals else values


class Interpreter:
    """A `Program`. It computes all new values before it writes any, so a rule that raises has changed nothing."""

    def __init__(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        metrics: list[str],
        inputs: Sequence[str],
        all_reduce_totals: AllReduce | None,
        reason: str,
    ) -> None:
        self.resolved, self.parameters, self.metrics = resolved, parameters, metrics
        self.inputs, self.reason, self._hooks = inputs, reason, _Hooks(all_reduce_totals, parameters.device)
        rules = [rule for placed in resolved.stages for rule in placed.stage.rules]
        self._can_leave_out = any(rule.is_periodic or (rule.gate and not rule.per_tensor) for rule in rules)

    def metric_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.metrics)}

    def explain(self, earlier_collectives: int = 0) -> str:
        return f"Fallback: the whole chain runs eagerly, because {self.reason}"

    def show(self, level: Level) -> str:
        return f"There is no {level}. {self.explain()}"

    def why_not_captured(self, tensors: StepTensors) -> str | None:
        routes = {each.route for each in self.parameters.members if tensors.grads[each.param.position] is not None}
        stages = dict.fromkeys(placed for route in routes for placed in self.resolved.stages_on(route))
        rules = ((placed.name, id(rule.function)) for placed in stages for rule in placed.stage.rules)
        return next(filter(None, (self._hooks.waits.why_not_captured(each, each[0]) for each in rules)), None)

    @contextmanager
    def prepare(self, tensors: StepTensors, scalars: Sequence[Scalar]) -> Iterator[Callable[[], Tensor]]:
        resolved, parameters, first_input = self.resolved, self.parameters, len(scalars) - len(self.inputs)
        device, written = parameters.device, tensors.written

        @cache
        def hyperparameters(group: int, route: Route, device: torch.device) -> HyperparameterValues:
            row = resolved.group_row
            own = scalars[group * row.width : (group + 1) * row.width]
            return row.values(resolved.hyperparameters_on(route), own, device)

        def in_flight_of(member: TrackedParam) -> ParamInFlight:
            # Without its Python attributes, which a traced rule cannot see either.
            param, grad = as_real(written[member.param.position].detach()), tensors.grads[member.param.position]
            specs = by_stage({slot: operand.spec for slot, operand in member.slots.items()})
            state, given = _state(member.slots, written), hyperparameters(member.group, member.route, param.device)
            update = None if grad is None else as_real(grad)
            inputs = {name: written[each.tensor.position] for name, each in inputs_among(member.slots).items()}
            return ParamInFlight(member.name, member.route, param, update, state, specs, given, inputs)

        shared, in_flight = _state(parameters.shared, written), list(map(in_flight_of, parameters.members))
        step = Step(self._hooks, device, shared, resolved.shared_values(scalars[:first_input], device))
        inputs = zip(self.inputs, scalars[first_input:], strict=True)
        followed = counts_among(written[len(parameters.tracked) :]) if self._can_leave_out else []
        is_captured = is_capturing(device)
        self._hooks.foresight = Foresight([] if is_captured else followed)
        try:
            with self._hooks.foresight if followed else nullcontext():
                step.run(resolved, in_flight, {name: wide_scalar(value, device) for name, value in inputs})
        finally:
            self._hooks.foresight = Foresight([])
        writes = _state_writes(parameters.shared, step.shared, written)
        for member, own in zip(parameters.members, in_flight, strict=True):
            writes += _state_writes(member.slots, own.state, written) + _result_writes(member.slots, own, written)
        values, zero = step.named_metrics(in_flight), wide_scalar(0.0, parameters.metric_device)
        metrics = torch.stack([*(moved(values.get(name, zero), zero.device) for name in self.metrics), zero])
        writes = _without_views(writes)

        def write() -> Tensor:
            for operation, target, value in writes:
                operation(target, value)
            for alike in followed:
                (counts.stop_following if is_captured else counts.fetch)(alike)
            return metrics.to(parameters.metric_dtype)

        yield write


def _state(slots: Slots, written: Sequence[Tensor]) -> State:
    return by_stage({slot: written[operand.tensor.position] for slot, operand in slots.items()})


def _state_writes(slots: Slots, state: State, written: Sequence[Tensor]) -> list[_Write]:
    kept = (slot for slot in slots if slot.is_state and slot.target in slots)
    pairs = ((written[slots[slot.target].tensor.position], state[slot.stage][slot.name]) for slot in kept)
    return [_Write(Tensor.copy_, target, value) for target, value in pairs if value is not target]


def _result_writes(slots: Slots, own: ParamInFlight, written: Sequence[Tensor]) -> list[_Write]:
    if own.update is None:
        return []
    if operand := slots.get(Slot(Role.UPDATE)):
        return [_Write(Tensor.copy_, written[operand.tensor.position], own.update)]
    if operand := slots.get(Slot(Role.NEW_PARAM)):
        return [_Write(Tensor.copy_, written[operand.tensor.position], add_update(own.param, own.update))]
    return [_Write(Tensor.add_, own.param, own.update)]


def _without_views(writes: list[_Write]) -> list[_Write]:
    """A value may be a view of a tensor that is about to change."""
    changing = {each.target.untyped_storage() for each in writes}
    return [
        each._replace(value=each.value.clone()) if each.value.untyped_storage() in changing else each for each in writes
    ]
