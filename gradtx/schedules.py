"""Schedules for any hyperparameter. They run on the device, from a count in the stage's own state.

The first step sees count 0, as in Optax and `transformers`.

>>> lr = gx.schedules.cosine(1e-3, steps=100, warmup_steps=10)
>>> [round(lr(count).item(), 6) for count in (0, 10, 55, 100)]
[0.0, 0.001, 0.0005, 0.0]
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from gradtx.core.calls import factory
from gradtx.core.hyperparameters import Interval, Schedule
from gradtx.core.limits import MOST_VALUES, check_count, check_limit
from gradtx.core.messages import brief

__all__ = [
    "cosine",
    "cosine_restarts",
    "custom",
    "exponential",
    "inverse_sqrt",
    "join",
    "linear",
    "one_cycle",
    "polynomial",
    "warmup",
    "warmup_stable_decay",
]

_VALUE = Interval("[0, inf)")


@factory
def custom(function: Callable[[Tensor], Tensor], peak: float) -> Schedule:
    """Make a schedule from a function of the step count, a scalar tensor. Param groups show `peak` as its value.

    It must use torch operations. Its values are not checked against a hyperparameter's range.
    """
    return Schedule(function, _VALUE.check("peak", peak), peak)


@factory
def linear(start: float, end: float, steps: int) -> Schedule:
    """Move evenly from `start` to `end` in `steps` steps, and stay there."""
    return _ramp(start, end, steps, lambda progress: progress)


@factory
def warmup(peak: float, steps: int, start: float = 0.0) -> Schedule:
    """Rise evenly from `start` to `peak` in `steps` steps, and stay there. With 0 steps it starts at `peak`."""
    check_count("steps", steps, 0)
    return linear(start if steps else peak, _VALUE.check("peak", peak), max(1, steps))


@factory
def cosine(peak: float, steps: int, end: float = 0.0, warmup_steps: int = 0) -> Schedule:
    """Warm up from 0, then fall along half a cosine to reach `end` at `steps`, which includes the warm-up."""
    check_count("warmup_steps", warmup_steps, 0)
    check_count("steps", steps, warmup_steps + 1)
    _VALUE.check("peak", peak)
    decay = _ramp(peak, end, steps - warmup_steps, _half_cosine)
    return _after_warmup(decay, peak, warmup_steps)


@factory
def inverse_sqrt(peak: float, warmup_steps: int) -> Schedule:
    """Warm up from 0, then follow `peak * sqrt(warmup_steps / count)`.

    With no warm-up it is `peak / sqrt(count + 1)`.
    """
    check_count("warmup_steps", warmup_steps, 0)
    first = max(1, warmup_steps)
    decay = Schedule(lambda count: peak * (first / (count + first)).sqrt(), 0.0, _VALUE.check("peak", peak))
    return _after_warmup(decay, peak, warmup_steps)


@factory
def warmup_stable_decay(
    peak: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    end: float = 0.0,
    decay: Literal["linear", "sqrt", "cosine"] = "linear",
) -> Schedule:
    """Warm up from 0, stay at `peak`, then fall to `end`: evenly, as `1 - sqrt(progress)`, or along half a cosine."""
    eases = {"linear": lambda progress: progress, "sqrt": Tensor.sqrt, "cosine": _half_cosine}
    if decay not in eases:
        raise ValueError(f"decay must be one of {list(eases)}, but is {brief(decay)}.")
    check_count("warmup_steps", warmup_steps, 0)
    check_count("stable_steps", stable_steps, 0)
    check_count("decay_steps", decay_steps, 1)
    fall = _ramp(_VALUE.check("peak", peak), end, decay_steps, eases[decay])
    return _after_warmup(join([peak, fall], [stable_steps]) if stable_steps else fall, peak, warmup_steps)


@factory
def exponential(
    start: float, rate: float, steps: int = 1, staircase: bool = False, end: float | None = None
) -> Schedule:
    """Follow `start * rate ** (count / steps)` as far as `end`, or with `staircase` in whole powers."""
    check_count("steps", steps, 1)
    if Interval("(0, inf)").check("rate", rate) > 1 and end is None:
        raise ValueError("A rate over 1 grows without bound, so it needs an end.")
    low, peak = sorted([_VALUE.check("start", start), _VALUE.check("end", end or 0.0)])
    if rate != 1 and (rate > 1) != (peak > start) and low < peak:
        raise ValueError(f"From {start}, a rate of {rate} never reaches the end {end}.")

    def value(count: Tensor) -> Tensor:
        periods = (count / steps).floor() if staircase else count / steps
        return (start * rate**periods).clamp(low, peak)

    return Schedule(value, low, peak)


@factory
def polynomial(start: float, end: float, steps: int, power: float = 1.0) -> Schedule:
    """Follow `end + (start - end) * (1 - count / steps) ** power`, and stay at `end`."""
    Interval("(0, inf)").check("power", power)
    return _ramp(start, end, steps, lambda progress: 1 - (1 - progress) ** power)


@factory
def one_cycle(
    peak: float, steps: int, pct_start: float = 0.3, div_factor: float = 25.0, final_div_factor: float = 1e4
) -> Schedule:
    """Rise from `peak / div_factor` for the share `pct_start` of the steps, then fall to that over `final_div_factor`.

    Both parts are half a cosine. Smith and Topin 2018, arXiv:1708.07120.
    """
    check_count("steps", steps, 2)
    rising = max(1, int(Interval("(0, 1)").check("pct_start", pct_start) * steps))
    start = _VALUE.check("peak", peak) / Interval("[1, inf)").check("div_factor", div_factor)
    end = start / Interval("[1, inf)").check("final_div_factor", final_div_factor)
    return join([_ramp(start, peak, rising, _half_cosine), _ramp(peak, end, steps - rising, _half_cosine)], [rising])


@factory
def cosine_restarts(peak: float, steps: int, growth: int = 1, end: float = 0.0) -> Schedule:
    """Fall to `end` along half a cosine, again and again. The first fall takes `steps`.

    Each is `growth` times as long as the last. Loshchilov and Hutter 2017, arXiv:1608.03983.
    """
    check_count("steps", steps, 1)
    check_count("growth", growth, 1)
    fall = _ramp(_VALUE.check("peak", peak), end, steps, _half_cosine)

    def value(count: Tensor) -> Tensor:
        if growth == 1:
            return fall.function(count - (count / steps).floor() * steps)
        # Half a step keeps the logarithm's rounding away from the restarts.
        restarts = (((count + 0.5) / steps * (growth - 1) + 1).log() / math.log(growth)).floor()
        stretch = (float(growth) ** restarts).round()
        return fall.function((count - steps * (stretch - 1) / (growth - 1)) / stretch)

    return Schedule(value, fall.low, fall.peak)


@factory
def join(schedules: Sequence[Schedule | float], boundaries: Sequence[int]) -> Schedule:
    """Switch to the next schedule at each boundary. Each counts from its own start; a number is a constant."""
    if len(boundaries) != len(schedules) - 1:
        raise ValueError(f"boundaries must hold {len(schedules) - 1} counts, but is {brief(boundaries)}.")
    count = sum(each.pieces if isinstance(each, Schedule) else 1 for each in schedules)
    check_limit("The number of a schedule's pieces", count, MOST_VALUES)
    for previous, boundary in itertools.pairwise([0, *boundaries]):
        check_count("The next of the boundaries", boundary, previous + 1)
    pieces = [each if isinstance(each, Schedule) else linear(each, each, 1) for each in schedules]
    later = list(zip(boundaries, pieces[1:], strict=True))

    def value(count: Tensor) -> Tensor:
        result = pieces[0].function(count)
        for boundary, piece in later:
            result = torch.where(count >= boundary, piece.function((count - boundary).clamp(min=0)), result)
        return result

    return Schedule(value, min(piece.low for piece in pieces), max(piece.peak for piece in pieces), count)


def _half_cosine(progress: Tensor) -> Tensor:
    return (1 - torch.cos(math.pi * progress)) / 2


def _ramp(start: float, end: float, steps: int, ease: Callable[[Tensor], Tensor]) -> Schedule:
    check_count("steps", steps, 1)
    low, peak = sorted([_VALUE.check("start", start), _VALUE.check("end", end)])

    def value(count: Tensor) -> Tensor:
        share = ease((count / steps).clamp(max=1))
        return start * (1 - share) + end * share

    return Schedule(value, low, peak)


def _after_warmup(schedule: Schedule, peak: float, warmup_steps: int) -> Schedule:
    return join([warmup(peak, warmup_steps), schedule], [warmup_steps]) if warmup_steps else schedule
