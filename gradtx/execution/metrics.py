"""A step's metrics."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain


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


def metric_names(resolved: ResolvedChain, parameters: Iterable[tuple[str, Route]]) -> list[str]:
    passing = resolved.names_by_stage(parameters)
    names = [name for placed in resolved.stages for name in placed.initial_metrics(passing[placed.name])]
    if resolved.portion != "early":
        return ["skipped", *names]
    shared = {name for placed in resolved.stages for name in placed.shared_metrics.values()}
    return [*resolved.parts, *(name for name in names if name not in shared)]
