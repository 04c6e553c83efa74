"""The record of skipped steps. A step only copies its metrics into a ring on the device; reading decodes them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core import reporting
from gradtx.core.devices import HOST
from gradtx.core.reporting import KEPT_SKIPS, Guard
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx.execution.metrics import Metrics
from gradtx.tensors.parameters import ParameterSet

_LARGEST, _MOST_NONFINITE = 5, 16
_MOST_RINGS = 32


@dataclass(frozen=True)
class Skip:
    """One guard's decision to skip one step.

    Attributes:
        step: The first call of `step()` is 1. The count goes on after a resume.
        guard: The name of the stage that skipped.
        values: What the guard watched, such as `loss` and `grad_norm`, and its own metrics, such as z-scores.
        parameters: Gradient norms by name: up to 16 that were not finite, or else the 5 largest. It is empty if the
            chain measures none.
    """

    step: int
    guard: str
    values: dict[str, float]
    parameters: dict[str, float]

    def __str__(self) -> str:
        def listed(numbers: dict[str, float]) -> str:
            return ", ".join(f"{name}={value:.4g}" for name, value in numbers.items())

        kind = "Largest" if all(map(math.isfinite, self.parameters.values())) else "Non-finite"
        blamed = f" {kind} gradient norms: {listed(self.parameters)}." * bool(self.parameters)
        return f"Step {self.step} was skipped by {self.guard}{': ' * bool(self.values)}{listed(self.values)}.{blamed}"


class _Ring(NamedTuple):
    rows: Tensor
    positions: Mapping[str, Any]
    resolved: ResolvedChain
    parameters: ParameterSet


class SkipRecord:
    def __init__(self) -> None:
        self.counts: Entries = {}  # Shared state that the engine keeps, and that the tracker makes.
        self._decoded: list[Skip] = []
        self._rings: dict[int, _Ring] = {}  # One for each program, since each lays its metrics out in its own way.
        self._reported = 0  # The last step whose skips were logged.

    def note(self, metrics: Metrics, resolved: ResolvedChain, parameters: ParameterSet) -> None:
        if not resolved.guards:
            return
        vector, positions = metrics.vector, metrics.positions
        if id(positions) not in self._rings:
            if len(self._rings) == _MOST_RINGS:
                self._decoded = self.latest()
                del self._rings[next(reversed(self._rings))]  # A CUDA graph is most likely to use an early one.
            with torch.inference_mode(False):
                rows = torch.zeros(KEPT_SKIPS + 1, len(vector), dtype=vector.dtype, device=vector.device)
            self._rings[id(positions)] = _Ring(rows, positions, resolved, parameters)
        self._rings[id(positions)].rows.index_copy_(0, metrics[reporting.NEXT_ROW].long(), vector[None])

    def count(self, name: str) -> int:
        """Of "steps" or "skips". It waits for the device."""
        return int(self.counts[name]) if name in self.counts and not self.counts[name].is_meta else 0

    def latest(self) -> list[Skip]:
        """It waits for the device."""
        found = [*self._decoded, *(skip for ring in self._rings.values() for skip in _decode(ring))]
        distinct = {(skip.step, skip.guard): skip for skip in found}
        return sorted(distinct.values(), key=lambda skip: skip.step)[-KEPT_SKIPS:]

    def unreported(self) -> list[Skip]:
        """Each skip is given once. Those in a checkpoint count as given."""
        skips = [skip for skip in self.latest() if skip.step > self._reported]
        self._reported = max([self._reported, *(skip.step for skip in skips)])
        return skips

    def saved(self) -> dict[str, Any]:
        latest = [dataclasses.asdict(skip) for skip in self.latest()]
        saved: dict[str, Any] = {"steps": self.count("steps"), "skips": self.count("skips"), "latest": latest}
        # Here, because an entry of their own would keep a distributed checkpoint without it from loading.
        draws = {name: self.count(name) for name in self.counts if name not in saved}
        return saved | ({"draws": draws} if draws else {})

    def load(self, saved: Mapping[str, Any]) -> None:
        counts = {name: saved[name] for name in ("steps", "skips")}
        for name, count in (dict.fromkeys(self.counts, 0) | saved.get("draws", {}) | counts).items():
            # In place, since a CUDA graph may hold the address.
            if name in self.counts and not self.counts[name].is_meta:
                self.counts[name].fill_(count)
            else:
                self.counts[name] = torch.tensor(count, device=HOST)
        for ring in self._rings.values():
            ring.rows.zero_()
        self._decoded, self._reported = [Skip(**each) for each in saved["latest"]], saved["steps"]

    def __reduce__(self) -> tuple[Callable[..., "SkipRecord"], tuple[Any, ...]]:
        return _loaded, (self.saved(),)


def _loaded(saved: dict[str, Any]) -> SkipRecord:
    record = SkipRecord()
    record.load(saved)
    return record


def _decode(ring: _Ring) -> Iterator[Skip]:
    if ring.rows.is_meta:
        return
    for row in ring.rows[ring.rows[:, ring.positions["skipped"]] != 0].tolist():
        values = {name: row[at] for name, at in ring.positions.items()}
        step = (int(values[reporting.STEP_HIGH]) << reporting.LOW_BITS) + int(values[reporting.STEP_LOW])
        for guard in ring.resolved.guards.values():
            if values[guard.tripped]:
                yield Skip(step, guard.placed.name, _watched(guard, values), _blamed(guard, ring, values))


def _watched(guard: Guard, values: dict[str, float]) -> dict[str, float]:
    watched = {keyword: values[name] for keyword, (name, is_given) in guard.watched.items() if values[is_given]}
    if "total_grad_norm" in watched:  # A norm that the step was given takes the place of the measured one.
        watched.setdefault("grad_norm", watched.pop("total_grad_norm"))
    return watched | {name: values[guard.placed.shared_metrics[name]] for name in guard.rule.metrics}


def _blamed(guard: Guard, ring: _Ring, values: dict[str, float]) -> dict[str, float]:
    """By the guard's own measurement, or else by the first of the chain."""
    measured = sorted(ring.resolved.guarded_norms.items(), key=lambda item: item[0][0] != guard.placed.name)
    templates = [*(template for _, template in measured), "grad/{}.norm"]
    norms = {}
    for member in (member for member in ring.parameters.tracked if guard.placed.is_on(member.route)):
        names = (template.replace("{}", member.name) for template in templates)
        if norm := next((values[name] for name in names if name in values), 0):
            norms[member.name] = norm
    # Backward spreads a NaN to the layers in front, so the last ones lie nearest to its source.
    nonfinite = [item for item in reversed(norms.items()) if not math.isfinite(item[1])]
    return dict(nonfinite[:_MOST_NONFINITE] or sorted(norms.items(), key=lambda item: -item[1])[:_LARGEST])
