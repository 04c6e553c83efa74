"""Param groups: their parameters' names, their branches, and reading a step's numbers from them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from gradtx.core.hyperparameters import Scalar, Setting
from gradtx.core.layout import RATE, Layout, Route

Group: TypeAlias = dict[str, Any]

# Distributed checkpoints keep extra state only in a param group, so whatever belongs to no parameter stands
# under this key of the first one.
OWN_KEY = "gradtx"


def parameters(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def given_names(groups: list[Group]) -> list[str] | None:
    if all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
        return [name for group in groups for name in group.get("param_names", ())]
    return None


def names(groups: list[Group]) -> list[str]:
    """The parameters' names, or their positions if they have none."""
    return given_names(groups) or [str(position) for position in range(len(parameters(groups)))]


def route_of(layout: Layout, group: Group) -> Route:
    labels = iter(group.get("branch", ()))
    return layout.follow(lambda _: next(labels, None))


def settings_on(layout: Layout, route: Route) -> list[Setting]:
    return [setting for place in layout.places_on(route) for setting in place.settings.values()]


def read_numbers(layout: Layout, groups: list[Group], call: Mapping[str, Any]) -> list[Scalar]:
    """A row of every hyperparameter for each group, and one more for the rules that run once. All are checked."""
    rows: list[list[Scalar]] = []
    shared: dict[str, list[Scalar]] = {}
    for index, group in enumerate(groups):
        rows.append([0.0] * layout.width)
        route = route_of(layout, group)
        if route and "initial_lr" in group:
            _warn_of_idle_scheduler(layout, route, index)
        for setting in settings_on(layout, route):
            try:
                scalars = [_on_host(setting, each) for each in setting.choose(call, group)]
            except (TypeError, ValueError) as error:
                raise type(error)(f"In param group {index}: {error}") from None
            slots = layout.slots[setting.full_name]
            rows[-1][slots.start : slots.stop] = scalars
            if (
                setting.is_shared
                and group["params"]
                and _differ(shared.setdefault(setting.full_name, scalars), scalars)
            ):
                raise ValueError(f"{setting.key} decides for the whole step, so all param groups must have the same.")
    rows.append([0.0] * layout.width)
    for setting in (setting for setting in layout.settings if setting.is_shared):
        slots = layout.slots[setting.full_name]
        rows[-1][slots.start : slots.stop] = shared.get(setting.full_name) or setting.choose(call, groups[0])
    return [number for row in rows for number in row]


def _warn_of_idle_scheduler(layout: Layout, route: Route, index: int) -> None:
    """torch gives every group an `lr` once one branch has it, so a scheduler cannot notice a branch that has none."""
    places = layout.places_on(route)
    rates = [place.name for place in places if place.path and any(RATE in rule.offers for rule in place.stage.rules)]
    if rates and not any("lr" in place.settings for place in places):
        warnings.warn(
            f"A scheduler writes the lr of param group {index}, but its rate comes from {', '.join(rates)} alone. "
            "Give that branch an lr.",
            stacklevel=2,
        )


def _on_host(setting: Setting, number: Scalar) -> Scalar:
    """Check a tensor that can be read without waiting for a device."""
    if not isinstance(number, Tensor) or not number.is_cpu:
        return number
    return setting.knob.interval.check(setting.key, number.item())


def _differ(first: Iterable[Scalar], second: Iterable[Scalar]) -> bool:
    return any(isinstance(a, float) and isinstance(b, float) and a != b for a, b in zip(first, second, strict=True))
