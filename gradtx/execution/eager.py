"""Steps the parameters in place by running the chain's own torch code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from gradtx.core.engine import Exchange, ParamInFlight, State, Step, StepHooks
from gradtx.core.hyperparameters import Scalar
from gradtx.core.numbers import HyperparameterValues
from gradtx.core.numerics import wide_scalar
from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.tree import as_real
from gradtx.execution.program import Level
from gradtx.tensors.parameters import ParameterSet, StateSpec, StepTensors

Writes = list[tuple[Tensor, Tensor]]  # Each a target and a value.


class _Hooks(StepHooks):
    leaves_out_closed = True

    def __init__(self, exchange: Exchange | None) -> None:
        self._exchange = exchange

    def exchange(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        return self._exchange(operations, values) if self._exchange else values


class EagerProgram:
    def __init__(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        metrics: list[str],
        inputs: Sequence[str],
        exchange: Exchange | None,
        reason: str,
    ) -> None:
        self.resolved, self.parameters, self.metrics = resolved, parameters, metrics
        self.inputs, self.reason = inputs, reason
        self._hooks = _Hooks(exchange)

    def metric_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.metrics)}

    def explain(self, earlier_collectives: int = 0) -> str:
        return f"Fallback: the whole chain runs eagerly, because {self.reason}"

    def show(self, level: Level) -> str:
        return f"There is no {level}. {self.explain()}"

    @contextmanager
    def prepare(self, tensors: StepTensors, numbers: Sequence[Scalar]) -> Iterator[Callable[[], Tensor]]:
        resolved, device, first_input = self.resolved, self.parameters.device, len(numbers) - len(self.inputs)

        @cache
        def hyperparameters(group: int, route: Route, device: torch.device) -> HyperparameterValues:
            row = resolved.group_row
            return row.values(
                resolved.hyperparameters_on(route), numbers[group * row.width : (group + 1) * row.width], device
            )

        in_flight = []
        for member in self.parameters.members:
            # Without its Python attributes, which a traced rule cannot see either.
            param, grad = tensors.written[member.param.position].detach(), tensors.grads[member.param.position]
            update, state = None if grad is None else as_real(grad), state_of(member.state, tensors.written)
            own = hyperparameters(member.group, member.route, param.device)
            in_flight.append(ParamInFlight(member.name, member.route, as_real(param), update, state, member.specs, own))
        shared = state_of(self.parameters.shared, tensors.written)
        before = [shared, *(own.state for own in in_flight)]
        step = Step(self._hooks, device, shared, resolved.shared_values(numbers[:first_input], device))
        inputs = zip(self.inputs, numbers[first_input:], strict=True)
        step.run(resolved, in_flight, {name: wide_scalar(value, device) for name, value in inputs})
        values, zero = step.named_metrics(in_flight), wide_scalar(0.0, device)
        metrics = torch.stack([*(values.get(name, zero).to(device) for name in self.metrics), zero])
        entries = [
            (entry, new[stage][name])
            for old, new in zip(before, [step.shared, *(own.state for own in in_flight)], strict=True)
            for stage in old
            for name, entry in old[stage].items()
            if new[stage][name] is not entry
        ]
        updates = [(own.param, own.update) for own in in_flight if own.update is not None]
        yield partial(_write, *_apart(entries, updates), metrics.to(self.parameters.metric_dtype))


def state_of(spec: StateSpec, written: Sequence[Tensor]) -> State:
    return {stage: {name: written[each.position] for name, each in entries.items()} for stage, entries in spec.items()}


def _apart(entries: Writes, updates: Writes) -> tuple[Writes, Writes]:
    """A result may be a view of a tensor that is about to change."""
    changing = {target.untyped_storage() for target, _ in (*entries, *updates)}

    def copied(writes: Writes) -> Writes:
        return [(target, new.clone() if new.untyped_storage() in changing else new) for target, new in writes]

    return copied(entries), copied(updates)


def _write(entries: Writes, updates: Writes, metrics: Tensor) -> Tensor:
    for entry, new in entries:
        entry.copy_(new)
    for param, update in updates:
        param.add_(update)
    return metrics
