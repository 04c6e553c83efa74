"""Hyperparameters: their valid ranges, their schedules, and how a step's value is chosen."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.calls import Built
from gradtx.core.limits import MOST_VALUES, check_limit
from gradtx.core.messages import brief


class Schedule(Built):
    """A value that is a function of the number of steps taken. `gradtx.schedules` builds them."""

    def __init__(self, function: Callable[[Tensor], Tensor], low: float, peak: float, pieces: int = 1) -> None:
        self.function, self.low, self.peak, self.pieces = function, low, peak, pieces

    def __call__(self, count: int | Tensor) -> Tensor:
        """The value after `count` steps."""
        return self.function(count if isinstance(count, Tensor) else torch.tensor(count, dtype=torch.float64))


LR_MULTIPLIER = "lr_multiplier"

Scalar: TypeAlias = float | Tensor
Hyperparameter: TypeAlias = float | Tensor | Schedule


class Interval:
    """A range of numbers, written as in mathematics: "[0, 1)"."""

    def __init__(self, text: str) -> None:
        try:
            self.low, self.high = map(float, text[1:-1].split(","))
            self.has_low, self.has_high = {"[": True, "(": False}[text[0]], {"]": True, ")": False}[text[-1]]
        except (ValueError, KeyError):
            raise ValueError(f'An interval looks like "[0, 1)" or "(0, inf]", but got {brief(text)}.') from None
        self.text = text

    def check(self, name: str, value: object) -> float:
        if not isinstance(value, float) and (isinstance(value, bool) or not isinstance(value, Real)):
            raise TypeError(f"{name} must be a number in {self.text}, but is {brief(value)}.")
        number = float(value)
        above = number >= self.low if self.has_low else number > self.low
        below = number <= self.high if self.has_high else number < self.high
        if not (above and below):
            raise ValueError(f"{name} must be in {self.text}, but is {brief(value)}.")
        return number


@dataclass(frozen=True)
class Bounded:
    """A default with its valid range, as `within` gives it. Pickled transforms name this class."""

    value: Any
    interval: Interval
    length: int | None
    is_implicit: bool = False

    def __repr__(self) -> str:
        return repr(self.value)


def within(value: Hyperparameter | Sequence[Hyperparameter], interval: str, length: int | None = None) -> Bounded:
    """Give a hyperparameter a valid range, which is checked now and on every step.

    Args:
        value: The default.
        interval: The range, such as "[0, 1)" or "(0, inf]".
        length: The number of values, for a tuple such as `betas`.
    """
    check_limit("The length of a hyperparameter", length or 0, MOST_VALUES)
    return Bounded(value, Interval(interval), length)


def implicit(value: float, interval: str) -> Bounded:
    """A hyperparameter that stands in a param group only if the user puts it there, and that may be a boolean.

    A stage can gain one without breaking distributed checkpoints, which must have every key that the groups have.
    """
    return Bounded(float(value), Interval(interval), None, is_implicit=True)


def is_numeric(value: object) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(map(is_numeric, value))
    return isinstance(value, Bounded | Real | Tensor | Schedule) and not isinstance(value, bool)


class HyperparameterSpec:
    """One hyperparameter of one stage.

    A step sees it as a tuple of scalars: its numbers and then, if it is scheduled, a flag that is 1 when the
    call gave the value, which the schedule must then leave alone.
    """

    def __init__(self, name: str, given: Any) -> None:
        if not isinstance(given, Bounded):
            given = within(given, "[-inf, inf]", len(given) if isinstance(given, tuple | list) else None)
        self.name = name
        self.interval: Interval = given.interval
        self.length: int | None = given.length
        self.is_implicit: bool = given.is_implicit
        elements = self._elements(name, given.value)
        self.schedules = tuple(each if isinstance(each, Schedule) else None for each in elements)
        self.scheduled = any(self.schedules)
        self.width = len(elements) + self.scheduled
        for each in elements:
            if isinstance(each, Schedule):
                self.interval.check(f"The lowest value of the schedule for {name}", each.low)
                Interval("(0, inf)").check(f"The peak of the schedule for {name}", each.peak)
            elif isinstance(each, Tensor) and each.is_cpu:
                with suppress(RuntimeError):  # Under vmap a tensor has no one value.
                    self.interval.check(name, each.item())
            elif callable(each):
                raise TypeError(f"{name} is a plain function. Wrap it with gradtx.schedules.custom(function, peak).")
        peaks = tuple(self._checked(name, each.peak if isinstance(each, Schedule) else each) for each in elements)
        self.default: Any = peaks if self.length else peaks[0]

    def scalars(self, key: str, value: Any, from_call: bool = False) -> tuple[Scalar, ...]:
        """Check `value`, which was given under the name `key`, and return the step's scalars."""
        numbers = tuple(self._checked(key, each) for each in self._elements(key, value))
        return (*numbers, float(from_call)) if self.scheduled else numbers

    def value(self, scalars: Sequence[Tensor], scheduled: Sequence[Tensor | None]) -> Tensor | tuple[Tensor, ...]:
        """What a rule gets, from the step's scalars and the current value of each of the `schedules`."""
        values = []
        for value, schedule, current in zip(scalars, self.schedules, scheduled, strict=False):
            if schedule and current is not None:
                value = torch.where(scalars[-1] != 0, value, current * (value / schedule.peak))
            values.append(value)
        return tuple(values) if self.length else values[0]

    def _elements(self, key: str, value: Any) -> tuple[Any, ...]:
        if self.length is None:
            return (value,)
        if not isinstance(value, Sequence) or len(value) != self.length:
            raise ValueError(f"{key} must hold {self.length} numbers, but is {brief(value)}.")
        return tuple(value)

    def _checked(self, key: str, value: Any) -> Scalar:
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"{key} must be one number, but has shape {tuple(value.shape)}.")
            return value
        if isinstance(value, Schedule):
            raise TypeError(f"{key} is a schedule. Give it to the transform; a group or a call takes a number.")
        if self.is_implicit and isinstance(value, bool):
            return float(value)
        # Comparing a float would make torch.compile specialise on it.
        return value if torch.compiler.is_compiling() else self.interval.check(key, value)


@dataclass(frozen=True)
class PlacedHyperparameter:
    """A hyperparameter in its place in a chain."""

    spec: HyperparameterSpec
    key: str  # In param groups and calls.
    full_name: str  # `<stage>.<name>`
    is_shared: bool  # Whether a rule that runs once a step reads it, so that groups cannot differ.

    def choose(self, call: Mapping[str, Any], group: Mapping[str, Any]) -> tuple[Scalar, ...]:
        """A call's value beats a group's, which beats the default."""
        for key in (self.full_name, self.key):
            if key in call:
                return self.spec.scalars(key, call[key], from_call=True)
        key = self.full_name if self.full_name in group else self.key
        if key not in group:
            return self.spec.scalars(key, self.spec.default)
        value = group[key]
        if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1 and value.layout == torch.strided:
            value = value.item()
        if isinstance(value, float) and value < 0 == self.spec.interval.low:
            # A scheduler that aims at 0 can round past it.
            start = group.get(f"initial_{key}", self.spec.default)
            value = 0.0 if isinstance(start, Real | Tensor) and -value <= 1e-6 * float(start) else value
        return self.spec.scalars(key, value)
