"""A step's metrics."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.core import reporting
from gradtx.core.devices import HOST, moved
from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain


class Metrics(Mapping[str, Tensor]):
    """One step's metrics, as 0-dim tensors on the device. Later steps do not change them."""

    def __init__(self, positions: Mapping[str, int | list[int]], values: Tensor) -> None:
        """A metric with several positions is the largest of them."""
        self.positions, self.vector = positions, values

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(position := self.positions[name], int):
            return self.vector[position]
        return torch.stack([self.vector[each] for each in position]).amax()

    def __contains__(self, name: object) -> bool:
        return name in self.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"Metrics({self.as_floats()})"

    def as_floats(self) -> dict[str, float]:
        """All the values on the host, in one transfer. It waits for the device."""
        values = self.vector.tolist()
        return {
            name: values[at] if isinstance(at, int) else max(values[each] for each in at)
            for name, at in self.positions.items()
        }


class MetricLister:
    """Puts a step's metrics into the order of their names."""

    def __init__(self) -> None:
        self._known: tuple[object, Tensor, dict[str, int]] | None = None

    def __call__(self, metrics: Metrics) -> Metrics:
        positions, values = metrics.positions, metrics.vector
        if self._known is None or self._known[0] is not positions:
            order = torch.tensor(list(positions.values()), dtype=torch.int64, device=HOST)
            listed = {name: at for at, name in enumerate(positions)}
            self._known = positions, moved(order, values.device), listed
        return Metrics(self._known[2], values[self._known[1]])


def metric_names(resolved: ResolvedChain, parameters: Iterable[tuple[str, Route]]) -> list[str]:
    """All that a step writes, the internal ones too."""
    passing = resolved.names_by_stage(parameters)
    names = [name for placed in resolved.stages for name in placed.initial_metrics(passing[placed.name])]
    templates = [(stage, reporting.RATE_OF) for stage in passing if stage in resolved.with_rate]
    templates += [(stage, template) for (stage, _), template in resolved.guarded_norms.items()]
    names += dict.fromkeys(template.replace("{}", name) for stage, template in templates for name in passing[stage])
    for guard in resolved.guards.values():
        names += [guard.tripped, *(name for pair in guard.watched.values() for name in pair)]
    return ["skipped", *names, reporting.SKIPS, reporting.STEP_HIGH, reporting.STEP_LOW, reporting.NEXT_ROW]


def shown_positions(positions: Mapping[str, Any], summaries: Mapping[str, list[str]]) -> dict[str, int | list[int]]:
    """Those of the metrics that users see."""
    shown = {name: at for name, at in positions.items() if not name.startswith(reporting.INTERNAL)}
    added = {name: [positions[each] for each in sources] for name, sources in summaries.items() if name not in shown}
    return shown | {name: at[0] if len(at) == 1 else at for name, at in added.items()}
