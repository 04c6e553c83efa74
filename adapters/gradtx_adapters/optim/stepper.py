"""Chooses between kernels and eager code for a step, and keeps the choice while it holds."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.planning.planner import plan
from gradtx.compiler.runtime.backend import Backend, BackendError
from gradtx.compiler.runtime.explaining import explain
from gradtx.compiler.runtime.operands import Gradients
from gradtx.compiler.runtime.runner import Runner
from gradtx.compiler.tracing.tracer import trace
from gradtx.core.hyperparameters import Scalar
from gradtx.core.layout import Layout
from gradtx.execution.eager import EagerRunner
from gradtx.tensors import sharding
from gradtx_adapters.optim.partial_models import check_flat_slices
from gradtx_adapters.optim.roster import Roster


class Metrics(Mapping[str, Tensor]):
    """One step's metrics, as 0-dim tensors on the device. Later steps do not change them."""

    def __init__(self, positions: dict[str, int], values: Tensor) -> None:
        self._positions, self._values = positions, values

    def __getitem__(self, name: str) -> Tensor:
        return self._values[self._positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return f"Metrics({self.as_floats()})"

    def as_floats(self) -> dict[str, float]:
        """All the values on the host, in one transfer. It waits for the device."""
        values = self._values.tolist()
        return {name: values[position] for name, position in self._positions.items()}


@dataclass
class _Choice:
    runner: Runner | EagerRunner
    positions: dict[str, int]
    version: int


class Stepper:
    def __init__(self, roster: Roster, compile: bool | None, shard_group: dist.ProcessGroup | None) -> None:
        self.roster, self.compile, self.shard_group = roster, compile, shard_group
        self.metrics: Metrics | None = None
        self._choices: dict[tuple[Layout, tuple[str, ...]], _Choice] = {}
        self._last: tuple[Layout, tuple[str, ...]] | None = None
        self._signature: Hashable = None
        self._has_warned = False

    def step(self, layout: Layout, grads: Gradients, numbers: list[Scalar], inputs: dict[str, Scalar]) -> None:
        choice = self._choose(layout, tuple(inputs))
        self.metrics = Metrics(choice.positions, choice.runner.step(grads, [*numbers, *inputs.values()]))

    def initial_metrics(self) -> Metrics:
        return Metrics(
            dict.fromkeys(self._metric_names(), 0), torch.zeros(1, dtype=torch.float32, device=self.roster.device)
        )

    def explain(self) -> str:
        layout = self.roster.layout
        required = tuple(name for name, is_required in layout.inputs.items() if is_required)
        runner = self._choose(*self._last or (layout, required)).runner
        if isinstance(runner, Runner):
            return explain(runner)
        return f"Fallback: the whole chain runs eagerly, because {runner.reason}"

    def _choose(self, layout: Layout, inputs: tuple[str, ...]) -> _Choice:
        roster, key = self.roster, (layout, inputs)
        if roster.signature is not self._signature:
            if roster.signature != self._signature:
                self._choices.clear()
            self._signature = roster.signature
        if key not in self._choices:
            runner = self._build(layout, inputs)
            found = runner.metric_positions()
            # An empty parameter's metrics read the zero at the end.
            self._choices[key] = _Choice(runner, {name: found.get(name, -1) for name in self._metric_names()}, 0)
        choice, self._last = self._choices[key], key
        if choice.version != roster.version:
            choice.runner.bind(roster.members, roster.shared)
            choice.version = roster.version
        return choice

    def _build(self, layout: Layout, inputs: tuple[str, ...]) -> Runner | EagerRunner:
        roster = self.roster
        check_flat_slices(layout, roster, inputs, self.shard_group)
        if roster.active and self.shard_group is None:
            layout.check_watched_entries(item for member in roster.active for item in member.state.items())
        exchange = partial(sharding.exchange, self.shard_group) if self.shard_group else None
        is_sharded = any(sharding.is_dtensor(member.param) for member in roster.members)

        def eagerly(reason: str) -> EagerRunner:
            if is_sharded:
                raise ValueError(f"DTensor parameters cannot be stepped here, because {reason}.")
            return EagerRunner(layout, self._metric_names(), inputs, roster.device, exchange, reason)

        if not roster.members:
            return eagerly("no parameter has anything to train")
        if self.compile is False and not is_sharded:
            return eagerly("compile is False")
        if roster.obstacle:
            return eagerly(self._warn(roster.obstacle))
        try:
            building.check_device(roster.device)
            planned = plan(trace(layout, roster.members, roster.shared, inputs, exchange))
        except Unfusable as error:
            return eagerly(self._warn(f"the model {error}"))
        except BackendError as error:
            return eagerly(self._give_up(error))
        backend: Backend = TorchBackend()
        try:
            if self.compile is not False:
                backend = building.build(planned, roster.device, layout.width, len(inputs))
        except BackendError as error:
            reason = self._give_up(error)
            if not is_sharded:
                return eagerly(reason)
        with torch.inference_mode(False), torch.no_grad():
            return Runner(
                planned, backend, roster.members, roster.shared, layout.width, roster.group_count, len(inputs)
            )

    def _give_up(self, error: BackendError) -> str:
        if self.compile:
            raise RuntimeError(f"compile=True, but {error}.") from error
        return self._warn(str(error))

    def _warn(self, reason: str) -> str:
        if not self._has_warned:
            warnings.warn(f"gradtx runs eagerly, which is slower, because {reason}.", RuntimeWarning, stacklevel=2)
        self._has_warned = True
        return reason

    def _metric_names(self) -> list[str]:
        names = ["skipped"]
        for place in self.roster.layout.places:
            names += place.initial_metrics(member.name for member in self.roster.active if place.is_on(member.route))
        return names
