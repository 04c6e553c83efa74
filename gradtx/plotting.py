"""A picture of a run, from the metrics that were collected during it."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from gradtx.core.messages import brief

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 40

Rows = dict[float, dict[str, Any]]  # By step.


def plot_run(history: Iterable[Mapping[str, Any]], skips: Iterable[Any] = (), *, prefix: str = "grad") -> "Figure":
    """Plot the loss with its skips marked, over a heat map of each layer's gradient norm. It needs matplotlib.

    A layer is a module's own parameters together. Its colour is its norm over its median, so small layers show too.

    Args:
        history: A mapping for each logged step, such as `{"loss": loss, **opt.metrics}`, or Trainer's `log_history`.
            Without the key `step`, they count from 1.
        skips: From `opt.skips()`, for a history that leaves steps out. Otherwise a skip is marked at the next log.
        prefix: The prefix of the `record` stage whose norms are shown.
    """
    rows = _rows(history)
    losses = {step: float(row[key]) for step, row in rows.items() for key in ("train/loss", "loss") if key in row}
    layers = _layer_norms(rows, prefix)
    if not losses and not layers:
        raise ValueError(
            f"history has neither a 'loss' nor metrics such as '{prefix}/<parameter>.norm'. Put "
            f'gradtx.record("{prefix}") first in the chain, and collect {{"loss": loss, **opt.metrics}}.'
        )
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plot_run needs matplotlib. Run: pip install matplotlib") from error
    heights = [2.2] + [min(7, 1 + 0.18 * len(layers))] * bool(layers)
    figure = Figure(figsize=(10, sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    _draw_loss(panels[0], losses, _skipped_steps(rows, [skip.step for skip in skips]))
    if layers:
        _draw_norms(figure, panels[1], layers)
    panels[-1].set_xlabel("step")
    return figure


def _rows(history: Iterable[Mapping[str, Any]]) -> Rows:
    rows: Rows = {}
    for count, row in enumerate(history, 1):
        if not isinstance(row, Mapping):
            raise TypeError(f"history must hold a mapping of metrics for each step, but holds {brief(row)}.")
        values = {name: each.detach() if isinstance(each, torch.Tensor) else each for name, each in row.items()}
        values = {name: each for name, each in values.items() if each is not None}
        rows.setdefault(float(values.get("step", count)), {}).update(values)
    return dict(sorted(rows.items()))


def _find(row: Mapping[str, Any], name: str) -> float | None:
    """A metric, under whatever prefix a logger gave it."""
    return next((float(value) for key, value in row.items() if key.rpartition("/")[2] == name), None)


def _skipped_steps(rows: Rows, known: list[int]) -> list[float]:
    steps: set[float] = set(known)
    earlier_total, is_known_from = None, min(known, default=math.inf)
    for step, row in rows.items():
        total = _find(row, "skipped_total")
        has_grown = total is not None and earlier_total is not None and total > earlier_total
        if _find(row, "skipped") or (has_grown and step < is_known_from):
            steps.add(step)
        earlier_total = earlier_total if total is None else total
    return sorted(steps)


def _layer_norms(rows: Rows, prefix: str) -> dict[str, dict[float, float]]:
    layers: dict[str, dict[float, float]] = {}
    for step, row in rows.items():
        for key, value in row.items():
            _, found, rest = f"/{key}".partition(f"/{prefix}/")
            if found and rest.endswith(".norm"):
                name = rest.removesuffix(".norm")
                norms = layers.setdefault(name.rpartition(".")[0] or name, {})
                norms[step] = math.hypot(norms.get(step, 0.0), float(value))
    return layers


def _draw_loss(axes: "Axes", losses: dict[float, float], skipped: list[float]) -> None:
    axes.plot(list(losses), list(losses.values()), color="0.25", linewidth=1)
    if skipped:
        # Lines, since a skipped step's loss may be NaN, or not logged.
        axes.vlines(skipped, 0, 1, "tab:red", transform=axes.get_xaxis_transform(), alpha=0.35, label="skipped")
        axes.legend(loc="upper right")
    axes.set_ylabel("loss")


def _draw_norms(figure: "Figure", axes: "Axes", layers: dict[str, dict[float, float]]) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm

    steps = sorted({step for norms in layers.values() for step in norms})
    norms = torch.tensor([[own.get(step, 0.0) for step in steps] for own in layers.values()], dtype=torch.float64)
    usual = torch.where(norms.isfinite() & (norms > 0), norms, math.nan).nanmedian(1, keepdim=True).values
    ratios = (norms / usual.nan_to_num(1.0)).clamp(min=1e-9)
    largest = max(10.0, float(ratios.nan_to_num(0, 0).max()))
    colours = colormaps["viridis"].with_extremes(bad="red")
    scale = LogNorm(1 / 3, largest)
    mesh = axes.pcolormesh(steps, range(len(layers)), ratios.tolist(), shading="nearest", cmap=colours, norm=scale)
    every = math.ceil(len(layers) / _MOST_LABELS)
    axes.set_yticks(range(0, len(layers), every), list(layers)[::every], fontsize=8, parse_math=False)
    axes.invert_yaxis()
    figure.colorbar(mesh, ax=axes, label="gradient norm / its median\n(red: not finite)")
