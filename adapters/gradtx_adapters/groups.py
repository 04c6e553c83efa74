"""Param groups: splitting them by branch, naming their parameters, and reading a step's numbers from them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from gradtx.core.hyperparameters import Scalar, Setting
from gradtx.core.layout import Layout, Route
from gradtx.core.tree import check_parameter

Group: TypeAlias = dict[str, Any]

# Distributed checkpoints keep extra state only in a param group, so whatever belongs to no parameter stands
# under this key of the first one.
OWN_KEY = "gradtx"

# Groups may hold any key, so only those that other optimizers act on can be known for mistakes.
_ACTS_IF_SET = "lr betas eps weight_decay momentum dampening max_norm max_grad_norm max_grad_norm_ratio maximize"
_FIXED_BY_THE_CHAIN = "amsgrad nesterov beta1 decouple_lr scale_parameter relative_step warmup_init selective_updates"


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
    route: Route = ()
    for fork in layout.forks:
        if all(turn in route for turn in fork.path) and (label := next(labels, None)) is not None:
            route += ((fork.number, label),)
    return route


def settings_on(layout: Layout, route: Route) -> list[Setting]:
    return [setting for place in layout.places if place.is_on(route) for setting in place.settings.values()]


def split(layout: Layout, group: Group, existing: list[Group]) -> list[Group]:
    """Check a new group, and give one group for each branch that its parameters take, with that branch's defaults."""
    if not isinstance(group, dict) or "params" not in group:
        raise TypeError(f"A param group must be a dict with the key 'params', but is {group!r}.")
    if isinstance(group["params"], set):
        raise TypeError("params must be ordered, but is a set. Use a list.")
    items = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    if (
        "param_names" in group
        and len(group["param_names"]) == len(items)
        and not any(isinstance(each, tuple) for each in items)
    ):
        items = list(zip(group["param_names"], items, strict=True))
    taken = dict(zip(map(id, parameters(existing)), names(existing), strict=True))
    taken_names = set(given_names(existing) or ())
    routed: dict[Route, list[Any]] = {}
    for item in items:
        name, param = item if isinstance(item, tuple) else (str(len(taken)), item)
        check_parameter(name, param)
        if id(param) in taken:
            raise ValueError(f"params lists one parameter twice, as {taken[id(param)]!r} and as {name!r}.")
        if name in taken_names:
            raise ValueError(f"params has two parameters named {name!r}.")
        if not isinstance(item, tuple) and any(fork.partition.must_match for fork in layout.forks):
            raise ValueError("partition matches names, but params has none. Pass model.named_parameters().")
        taken[id(param)] = name
        taken_names.add(name)
        routed.setdefault(layout.route(name, param), []).append(item)
    _warn_of_unused_keys(layout, group)
    parts = []
    for route, own in (routed or {(): []}).items():
        part = {key: value for key, value in group.items() if key not in (OWN_KEY, "param_names")} | {"params": own}
        for setting in settings_on(layout, route):
            setting.choose({}, part)
            part.setdefault(setting.key, setting.knob.default)
        parts.append(part | ({"branch": tuple(label for _, label in route)} if layout.forks else {}))
    return parts


def _warn_of_unused_keys(layout: Layout, group: Group) -> None:
    is_set = [key for key in _ACTS_IF_SET.split() if isinstance(group.get(key), Tensor) or group.get(key)]
    for key in (*is_set, *_FIXED_BY_THE_CHAIN.split()):
        if key in group and key not in layout.setting_names:
            warnings.warn(f"A param group sets {key}={group[key]!r}, which no stage of the chain reads.", stacklevel=4)


def read_numbers(layout: Layout, groups: list[Group], call: Mapping[str, Any]) -> list[Scalar]:
    """A row of every hyperparameter for each group, and one more for the rules that run once. All are checked."""
    rows: list[list[Scalar]] = []
    shared: dict[str, list[Scalar]] = {}
    for index, group in enumerate(groups):
        rows.append([0.0] * layout.width)
        for setting in settings_on(layout, route_of(layout, group)):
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


def _on_host(setting: Setting, number: Scalar) -> Scalar:
    """Check a tensor that can be read without waiting for a device."""
    if not isinstance(number, Tensor) or not number.is_cpu:
        return number
    return setting.knob.interval.check(setting.key, number.item())


def _differ(first: Iterable[Scalar], second: Iterable[Scalar]) -> bool:
    return any(isinstance(a, float) and isinstance(b, float) and a != b for a, b in zip(first, second, strict=True))
