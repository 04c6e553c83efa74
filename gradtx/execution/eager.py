"""Steps the parameters in place by running the chain's own torch code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from gradtx.core.engine import Exchange, Host, Leaf, Settings, State, Step
from gradtx.core.hyperparameters import Scalar
from gradtx.core.layout import Layout
from gradtx.core.numerics import wide_scalar
from gradtx.core.tree import as_real
from gradtx.tensors.parameters import ParameterSet, StateSpec, StepTensors

Writes = list[tuple[Tensor, Tensor]]  # Each a target and a value.


class _ExchangingHost(Host):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def exchange(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        return self._exchange(operations, values)


class EagerProgram:
    def __init__(
        self,
        layout: Layout,
        parameters: ParameterSet,
        metrics: list[str],
        inputs: Sequence[str],
        exchange: Exchange | None,
        reason: str,
    ) -> None:
        self.layout, self.parameters, self.metrics, self.inputs, self.reason = (
            layout,
            parameters,
            metrics,
            inputs,
            reason,
        )
        self._host = _ExchangingHost(exchange) if exchange else Host()

    def metric_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.metrics)}

    def explain(self) -> str:
        return f"Fallback: the whole chain runs eagerly, because {self.reason}"

    @contextmanager
    def prepare(self, tensors: StepTensors, numbers: Sequence[Scalar]) -> Iterator[Callable[[], Tensor]]:
        layout, device, first_input = self.layout, self.parameters.device, len(numbers) - len(self.inputs)

        @cache
        def settings(start: int, device: torch.device) -> Settings:
            return layout.by_setting(lambda slot: wide_scalar(numbers[start + slot], device))

        leaves = []
        for member in self.parameters.members:
            # Without its Python attributes, which a traced rule cannot see either.
            param, grad = tensors.written[member.param.position].detach(), tensors.grads[member.param.position]
            state, own_settings = (
                state_of(member.state, tensors.written),
                settings(member.group * layout.width, param.device),
            )
            update = None if grad is None else as_real(grad)
            leaves.append(Leaf(member.name, member.route, as_real(param), update, state, own_settings))
        shared = state_of(self.parameters.shared, tensors.written)
        before = [shared, *(leaf.state for leaf in leaves)]
        step = Step(self._host, device, shared, settings(first_input - layout.width, device))
        inputs = zip(self.inputs, numbers[first_input:], strict=True)
        step.run(layout, leaves, {name: wide_scalar(value, device) for name, value in inputs})
        values, zero = step.named_metrics(leaves), wide_scalar(0.0, device)
        metrics = torch.stack([*(values.get(name, zero).to(device) for name in self.metrics), zero])
        entries = [
            (entry, new[stage][name])
            for old, new in zip(before, [step.shared, *(leaf.state for leaf in leaves)], strict=True)
            for stage in old
            for name, entry in old[stage].items()
            if new[stage][name] is not entry
        ]
        updates = [(leaf.param, leaf.update) for leaf in leaves if leaf.update is not None]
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
