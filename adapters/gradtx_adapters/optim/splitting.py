"""Checks a new param group, and splits it by the branches that its parameters take."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from gradtx.config.values import read_scalars
from gradtx.core.hyperparameters import LR_MULTIPLIER
from gradtx.core.messages import brief, nearest
from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.tree import check_parameter
from gradtx_adapters.optim.groups import (
    OWN_KEY,
    Group,
    check_multiplier,
    check_state_dtype,
    given_names,
    is_quantized,
    names,
    parameters,
    plain_containers,
)

# Groups may hold any key, so only those that other optimizers act on can be known for mistakes.
_ACTS_IF_SET = "lr betas eps weight_decay momentum dampening max_norm max_grad_norm max_grad_norm_ratio maximize"
_FIXED_BY_THE_CHAIN = """amsgrad nesterov beta1 decouple_lr scale_parameter relative_step warmup_init selective_updates
    centered precondition_frequency ns_steps adjust_lr_fn optim_bits kahan kahan_sum in_backward"""


def split(
    resolved: ResolvedChain, group: Group, existing: list[Group], known_names: Mapping[Tensor, str], keywords: Group
) -> list[Group]:
    """One group for each branch, with that branch's defaults. `known_names` serve parameters that come without."""
    if not isinstance(group, Mapping) or "params" not in group:
        raise TypeError(f"A param group must be a dict with the key 'params', but is {brief(group)}.")
    if isinstance(group["params"], set):
        raise TypeError("params must be ordered, but is a set. Use a list.")
    group = plain_containers(group)
    items = [group["params"]] if isinstance(group["params"], Tensor) else list(map(as_pair, group["params"]))
    if (
        "param_names" in group
        and len(group["param_names"]) == len(items)
        and not any(isinstance(each, tuple) for each in items)
    ):
        items = list(zip(group["param_names"], items, strict=True))
    taken = dict(zip(map(id, parameters(existing)), names(existing), strict=True))
    taken_names = set(given_names(existing) or ())
    gives_names = bool(known_names and taken_names)
    routed: dict[Route, list[Any]] = {}
    for item in items:
        name, param = item if isinstance(item, tuple) else (str(len(taken)), item)
        if not is_quantized(param):
            check_parameter(name, param)
        has_name = isinstance(item, tuple)
        if gives_names and not has_name:
            has_name, name = param in known_names, known_names.get(param, name)
            item = name, param
        if id(param) in taken:
            raise ValueError(f"params lists one parameter twice, as {taken[id(param)]!r} and as {name!r}.")
        if name in taken_names:
            raise ValueError(f"params has two parameters named {name!r}.")
        taken[id(param)] = name
        taken_names.add(name)
        route = resolved.route(name, param) if has_name else _route_without_name(resolved, name, param)
        routed.setdefault(route, []).append(item)
    _warn_of_unused_keys(resolved, group)
    parts = []
    for route, own in (routed or {(): []}).items():
        part = {key: value for key, value in (keywords | group).items() if key not in (OWN_KEY, "param_names")}
        part["params"] = own
        for hyperparameter in resolved.hyperparameters_on(route):
            hyperparameter.choose({}, part)
            if not hyperparameter.spec.is_implicit:
                part.setdefault(hyperparameter.key, hyperparameter.spec.default)
        if LR_MULTIPLIER in part:
            check_multiplier(resolved, route, part)
        if "state_dtype" in part and own:
            check_state_dtype(resolved, route, part)
        labels = tuple(label for _, label in route)
        if len(routed) > 1 and isinstance(group.get("name"), str):
            part["name"] = "/".join([group["name"], *labels])  # Loggers tell groups apart by it.
        parts.append(part | ({"branch": labels} if resolved.partitions else {}))
    return parts


def as_pair(item: Any) -> Any:
    """Hydra turns `(name, parameter)` into a list."""
    is_pair = isinstance(item, Sequence) and not isinstance(item, str) and len(item) == 2 and isinstance(item[0], str)
    return tuple(item) if is_pair else item


def routes_of(resolved: ResolvedChain, params: list[Tensor]) -> set[Route]:
    """Of parameters with no names."""
    return {_route_without_name(resolved, str(position), param) for position, param in enumerate(params)}


def checked_keywords(resolved: ResolvedChain, keywords: Mapping[str, Any]) -> Group:
    """The hyperparameters that an optimizer was given for all of its groups. They may come from a config."""
    specs = {name: each.spec for each in resolved.hyperparameters for name in (each.key, each.full_name)}
    checked = {}
    for name, value in keywords.items():
        if value is None and name in ("lr", "weight_decay"):
            continue
        if name == "weight_decay" and name not in specs and value == 0:  # Registries pass it to every optimizer.
            continue
        if name not in specs:
            raise TypeError(
                f"Optimizer got {brief(name)}, which is no hyperparameter of the chain. {nearest(name, specs)}"
            )
        checked[name] = read_scalars(value, name)
        specs[name].scalars(name, checked[name])
    return checked


def warn_of_trainers_decay(resolved: ResolvedChain, groups: list[Group], keywords: Group) -> None:
    """Trainer writes its own `weight_decay`, which is 0 unless set, into the groups that it builds."""
    decays = [each for each in resolved.hyperparameters if each.key == "weight_decay"]
    wanted = max((float(keywords.get(each.key, each.spec.default)) for each in decays), default=0)
    applied = max((float(group.get("weight_decay", 0)) for group in groups if group["params"]), default=0)
    if wanted and wanted != applied:
        warnings.warn(
            f"Trainer replaces the optimizer's weight_decay of {wanted} by {applied}. Set weight_decay={wanted} in the "
            "TrainingArguments, or build the optimizer yourself and pass optimizers=(opt, None).",
            stacklevel=3,
        )


def _warn_of_unused_keys(resolved: ResolvedChain, group: Group) -> None:
    is_set = [key for key in _ACTS_IF_SET.split() if isinstance(group.get(key), Tensor) or group.get(key)]
    for key in (*is_set, *_FIXED_BY_THE_CHAIN.split()):
        if key in group and key not in resolved.hyperparameter_names:
            warnings.warn(
                f"A param group sets {key}={brief(group[key])}, which no stage of the chain reads.", stacklevel=4
            )


def _route_without_name(resolved: ResolvedChain, position: str, param: Tensor) -> Route:
    """A function that looked for "embed" in a position would silently choose the wrong branch."""
    no_name: Any = _NoName()
    try:
        return resolved.route(no_name, param)
    except Exception:
        if not any(placed.partition.must_match for placed in resolved.partitions):
            resolved.route(position, param)  # Raises if the fault lay elsewhere.
    raise ValueError("partition reads the parameters' names, but params has none. Pass model.named_parameters().")


class _NoName:
    """Fails at whatever would read a name."""

    def __eq__(self, *_: object) -> NoReturn:
        raise TypeError

    __hash__ = __str__ = __eq__
