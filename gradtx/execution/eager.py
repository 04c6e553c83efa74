"""Steps the parameters in place by running the chain's own torch code."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from gradtx.compiler.runtime.operands import Gradients
from gradtx.compiler.tracing.families import Member
from gradtx.compiler.tracing.tracer import Exchange
from gradtx.core.engine import Host, Leaf, Settings, State, Step
from gradtx.core.hyperparameters import Scalar
from gradtx.core.layout import Layout
from gradtx.core.numerics import wide_scalar
from gradtx.core.transform import metric_dtype
from gradtx.core.tree import as_real


class _ExchangingHost(Host):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def exchange(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        return self._exchange(operations, values)


class EagerRunner:
    """Has the interface of the compiler's `Runner`."""

    def __init__(
        self,
        layout: Layout,
        metrics: list[str],
        inputs: Sequence[str],
        device: torch.device,
        exchange: Exchange | None,
        reason: str,
    ) -> None:
        self.layout, self.metrics, self.inputs, self.device, self.reason = layout, metrics, inputs, device, reason
        self._host = _ExchangingHost(exchange) if exchange else Host()

    def bind(self, members: list[Member], shared: State) -> None:
        self.members, self.shared = members, shared

    def metric_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.metrics)}

    def step(self, grads: Gradients, numbers: Sequence[Scalar]) -> Tensor:
        layout, first_input = self.layout, len(numbers) - len(self.inputs)

        @cache
        def settings(start: int, device: torch.device) -> Settings:
            return layout.by_setting(lambda slot: wide_scalar(numbers[start + slot], device))

        leaves = [
            Leaf(
                each.name,
                each.route,
                as_real(each.param.detach()),  # Without its Python attributes, which a traced rule cannot see either.
                grad,
                each.state,
                settings(each.group * layout.width, each.param.device),
            )
            for each, grad in zip(self.members, grads.tensors, strict=True)
        ]
        step = Step(self._host, self.device, self.shared, settings(first_input - layout.width, self.device))
        inputs = zip(self.inputs, numbers[first_input:], strict=True)
        step.run(layout, leaves, {name: wide_scalar(value, self.device) for name, value in inputs})
        values, zero = step.named_metrics(leaves), wide_scalar(0.0, self.device)
        metrics = torch.stack([*(values.get(name, zero).to(self.device) for name in self.metrics), zero])
        self._write(leaves, step.shared)
        return metrics.to(metric_dtype(member.param for member in self.members))

    def _write(self, leaves: list[Leaf], shared: State) -> None:
        states = [
            (self.shared, shared),
            *((member.state, leaf.state) for member, leaf in zip(self.members, leaves, strict=True)),
        ]
        entries = [
            (entry, new[stage][name])
            for old, new in states
            for stage in old
            for name, entry in old[stage].items()
            if new[stage][name] is not entry
        ]
        updates = [(leaf.param, leaf.update) for leaf in leaves if leaf.update is not None]
        # A result may be a view of a tensor that is about to change.
        changing = {target.untyped_storage() for target, _ in (*entries, *updates)}
        entries, updates = (
            [(target, new.clone() if new.untyped_storage() in changing else new) for target, new in pairs]
            for pairs in (entries, updates)
        )
        for entry, new in entries:
            entry.copy_(new)
        for param, update in updates:
            param.add_(update)
