"""The metrics as users see them, and writing them and the skips to a log."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from gradtx.core.hyperparameters import LR_MULTIPLIER
from gradtx.core.reporting import RATE_OF, rate_name
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.metrics import Metrics, shown_positions
from gradtx.tensors.parameters import TrackedParam
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.tracking import Trained

LOGGER = logging.getLogger("gradtx")


class MetricViewer:
    """Keeps the last step's metrics, and shows them with summaries in place of the internal ones."""

    def __init__(self) -> None:
        self.last: tuple[Metrics, ResolvedChain, Iterable[TrackedParam | Trained]] | None = None
        self._known: tuple[object, dict[int, str], dict[str, int | list[int]]] | None = None

    def shown(
        self, metrics: Metrics, resolved: ResolvedChain, members: Iterable[TrackedParam | Trained], groups: list[Group]
    ) -> Metrics:
        scaled = {at: str(each.get("name", f"group{at}")) for at, each in enumerate(groups) if LR_MULTIPLIER in each}
        if self._known is None or self._known[0] is not metrics.positions or self._known[1] != scaled:
            summaries = resolved.summaries((each.name, each.route) for each in members)
            for each in members:
                if each.group in scaled and (source := RATE_OF.replace("{}", each.name)) in metrics:
                    summaries.setdefault(f"{rate_name(each.route)}/{scaled[each.group]}", []).append(source)
            self._known = metrics.positions, scaled, shown_positions(metrics.positions, summaries)
        return Metrics(self._known[2], metrics.vector)


def write(target: Any, values: Mapping[str, float], step: int | None, own_step: int, texts: Mapping[int, str]) -> None:
    """To a TensorBoard writer, with `texts` by step, or to a function."""
    if not hasattr(target, "add_scalar"):
        target(dict(values), **({} if step is None else {"step": step}))
        return
    for name, value in values.items():
        target.add_scalar(name, value, own_step if step is None else step)
    for at, text in texts.items() if hasattr(target, "add_text") else ():
        target.add_text("skips", text, at)


def tell(message: object, on_every_rank: bool = False) -> None:
    """As a warning, which Python prints even where logging was never set up."""
    if on_every_rank or not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        LOGGER.warning("%s", message)
