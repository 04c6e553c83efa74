"""Statistics over every element of every tensor.

Each tensor gives a few scalar parts. Parts combine across tensors and ranks by a sum or a maximum, and the
statistic is finished from the combined parts.
"""

import math

import torch
from torch import Tensor

from gradtx.core.numerics import element_count, norm, overflow_scale, widen

Parts = dict[str, Tensor]

PARTS = {
    "sum": ("sum",),
    "mean": ("sum", "count"),
    "norm": ("squares", "scaled_squares"),
    "rms": ("squares", "scaled_squares", "count"),
    "max": ("max",),
    "min": ("max",),
}


def operation(part: str) -> str:
    """How a part combines: by "sum" or by "max"."""
    return "max" if part == "max" else "sum"


def neutral(part: str) -> float:
    return -math.inf if part == "max" else 0.0


def measure(kind: str, x: Tensor) -> Parts:
    """One tensor's parts of the statistic `kind`."""
    if kind in ("max", "min"):
        return {"max": widen(x.amax()) if kind == "max" else -widen(x.amin())}
    if kind in ("sum", "mean"):
        parts = {"sum": widen(x).sum()}
    else:
        size = norm(x)
        parts = {"squares": size.square(), "scaled_squares": (size * overflow_scale(size.dtype)).square()}
    if "count" in PARTS[kind]:
        parts["count"] = element_count(x)
    return parts


def finish(kind: str, parts: Parts) -> Tensor:
    """The statistic, from combined parts. It is 0 when no tensor took part."""
    if kind in ("max", "min"):
        largest = parts["max"]
        return torch.where(largest == -math.inf, 0.0, largest if kind == "max" else -largest)
    if kind in ("sum", "mean"):
        return parts["sum"] if kind == "sum" else parts["sum"] / parts["count"].clamp(min=1)
    overflowed = parts["squares"].isinf()
    squares = torch.where(overflowed, parts["scaled_squares"], parts["squares"])
    # The inner selection keeps the derivative finite at zero.
    root = torch.where(squares == 0, 0.0, torch.where(squares == 0, 1.0, squares).sqrt())
    size = torch.where(overflowed, root / overflow_scale(root.dtype), root)
    return size if kind == "norm" else size / parts["count"].clamp(min=1).sqrt()
