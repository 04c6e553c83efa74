"""A step's metrics."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain


class Metrics(Mapping[str, Tensor]):
    """One step's metrics, as 0-dim tensors on the device. Later steps do not change them."""

    def __init__(self, positions: dict[str, int], values: Tensor) -> None:
        self._positions, self._numbers = positions, values

    def __getitem__(self, name: str) -> Tensor:
        return self._numbers[self._positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return f"Metrics({self.as_floats()})"

    def as_floats(self) -> dict[str, float]:
        """All the values on the host, in one transfer. It waits for the device."""
        values = self._numbers.tolist()
        return {name: values[position] for name, position in self._positions.items()}


class MetricLister:
    """Gives a step's metrics as one vector, in the order of their names."""

    def __init__(self) -> None:
        self._known: tuple[dict[str, int], Tensor] | None = None

    def __call__(self, metrics: Metrics) -> Tensor:
        positions, values = metrics._positions, metrics._numbers
        if self._known is None or self._known[0] is not positions:
            order = torch.tensor(list(positions.values()), dtype=torch.int64, device="cpu")
            self._known = positions, order.to(values.device, non_blocking=True)
        return values[self._known[1]]


def metric_names(resolved: ResolvedChain, parameters: Iterable[tuple[str, Route]]) -> list[str]:
    passing = resolved.names_by_stage(parameters)
    names = [name for placed in resolved.stages for name in placed.initial_metrics(passing[placed.name])]
    if resolved.portion != "early":
        return ["skipped", *names]
    shared = {name for placed in resolved.stages for name in placed.shared_metrics.values()}
    return [*resolved.parts, *(name for name in names if name not in shared)]
