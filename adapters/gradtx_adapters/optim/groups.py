"""Param groups: their parameters' names, their branches, and reading a step's scalars from them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.hyperparameters import LR_MULTIPLIER, HyperparameterSpec, PlacedHyperparameter, Scalar, within
from gradtx.core.placing import Route
from gradtx.core.resolving import RATE, ResolvedChain
from gradtx.transforms.precision import CODECS

Group: TypeAlias = dict[str, Any]

# Distributed checkpoints keep extra state only in a param group, so whatever belongs to no parameter stands
# under this key of the first one.
OWN_KEY = "gradtx"
MULTIPLIER = HyperparameterSpec(LR_MULTIPLIER, within(1.0, "[0, inf)"))


def parameters(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def is_quantized(param: object) -> bool:
    """Whether it holds integers, as QLoRA's frozen weights do. Those may stand in a group, and are left alone."""
    return isinstance(param, Tensor) and not (param.is_floating_point() or param.is_complex() or param.grad is not None)


def given_names(groups: list[Group]) -> list[str] | None:
    if all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
        return [name for group in groups for name in group.get("param_names", ())]
    return None


def names(groups: list[Group]) -> list[str]:
    """The parameters' names, or their positions if they have none."""
    return given_names(groups) or [str(position) for position in range(len(parameters(groups)))]


def plain_containers(value: Any) -> Any:
    """In the plain types that load under `weights_only`. Config libraries and numpy have their own."""
    if isinstance(value, Mapping):
        return {key: plain_containers(each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | torch.Size):
        items = [plain_containers(each) for each in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def route_of(resolved: ResolvedChain, group: Group) -> Route:
    labels = iter(group.get("branch", ()))
    return resolved.follow(lambda _: next(labels, None))


def summary(resolved: ResolvedChain, group: Group) -> str:
    """One line: its size, and its settings. torch also gives it the keys of the other branches, which are left out."""
    own = {
        name for each in resolved.hyperparameters_on(route_of(resolved, group)) for name in (each.key, each.full_name)
    }
    hidden = {"params", "param_names", OWN_KEY, *(resolved.hyperparameter_names - own)}
    settings = [f"{key}={value!r}" for key, value in group.items() if key not in hidden]
    return ", ".join([f"{len(group['params'])} tensor{'s' * (len(group['params']) != 1)}", *settings])


def read_scalars(resolved: ResolvedChain, groups: list[Group], call: Mapping[str, Any]) -> list[Scalar]:
    """The rows of a step's scalars, as `gradtx.core.scalars` lays them out. All are checked."""
    rows: list[Scalar] = []
    shared: dict[str, list[Scalar]] = {}
    for index, group in enumerate(groups):
        row: list[Scalar] = [0.0] * resolved.group_row.width
        route = route_of(resolved, group)
        if route and "initial_lr" in group:
            _warn_of_idle_scheduler(resolved, route, index)
        hyperparameters = resolved.hyperparameters_on(route)
        for each in hyperparameters:
            try:
                scalars = [_on_host(each, scalar) for scalar in each.choose(call, group)]
                if LR_MULTIPLIER in group and each is multiplied(hyperparameters):
                    factor = _on_host(each, MULTIPLIER.scalars(LR_MULTIPLIER, group[LR_MULTIPLIER])[0])
                    count = each.spec.length or 1
                    scalars[:count] = [scalar * factor for scalar in scalars[:count]]
            except (TypeError, ValueError) as error:
                raise type(error)(f"In param group {index}: {error}") from None
            if each.spec.scheduled and each.key == "lr" and "initial_lr" in group:
                _warn_of_two_schedules(group)
            resolved.group_row.put(row, each, scalars)
            if each.is_shared and group["params"] and _differ(shared.setdefault(each.full_name, scalars), scalars):
                raise ValueError(f"{each.key} decides for the whole step, so all param groups must have the same.")
        if LR_MULTIPLIER in group:
            check_multiplier(resolved, route, group)
        if "state_dtype" in group and group["params"]:
            check_state_dtype(resolved, route, group)
        rows += row
    row = [0.0] * resolved.shared_row.width
    for each in resolved.shared_hyperparameters:
        resolved.shared_row.put(row, each, shared.get(each.full_name) or each.choose(call, groups[0]))
    return rows + row


def multiplied(hyperparameters: list[PlacedHyperparameter]) -> PlacedHyperparameter | None:
    """The rate that `lr_multiplier` scales: the last, unless a rule takes the multiplier itself."""
    by_name = {each.spec.name: each for each in hyperparameters}
    return None if LR_MULTIPLIER in by_name else by_name.get("lr")


def check_multiplier(resolved: ResolvedChain, route: Route, group: Group) -> None:
    (factor,) = MULTIPLIER.scalars(LR_MULTIPLIER, group[LR_MULTIPLIER])
    stages = resolved.stages_on(route)
    is_frozen = any(rule.gate == "tensor" and not rule.always for placed in stages for rule in placed.stage.rules)
    has_rate = any(name in placed.hyperparameters for placed in stages for name in ("lr", LR_MULTIPLIER))
    if group["params"] and not (has_rate or is_frozen or (isinstance(factor, float) and factor == 1)):
        raise ValueError(
            f"A param group sets {LR_MULTIPLIER}, but none of its stages has an lr. Name your rule's rate lr, or give "
            f"the rule a hyperparameter {LR_MULTIPLIER}."
        )


def check_state_dtype(resolved: ResolvedChain, route: Route, group: Group) -> None:
    """The chain decides how state is stored, so a group that asks for something else is refused."""
    if "state_dtype" in resolved.hyperparameter_names:
        return
    wanted = str(group["state_dtype"] or torch.float32).removeprefix("torch.")
    names = {None: "float32"} | {codec: str(dtype).removeprefix("torch.") for dtype, codec in CODECS.items()}
    stages = [placed.stage for placed in resolved.stages_on(route) if not placed.stage.is_optional]
    used = {names.get(stage.codec) for stage in stages if stage.codec} or {"float32"}
    if used != {wanted}:
        first = (
            group.get("param_names") or [each[0] for each in group["params"] if isinstance(each, tuple)] or ["embed.*"]
        )[0]
        raise ValueError(
            f"A param group sets state_dtype={group['state_dtype']}, but only the chain can choose that. Give these "
            f"parameters a branch: partition({{{first!r}: adamw(state_dtype=torch.{wanted})}}, default=...), with your "
            "optimizer in the place of adamw."
        )


def scalars_differ(
    resolved: ResolvedChain, groups: list[Group], call: Mapping[str, Any], earlier: list[Scalar]
) -> bool:
    """As far as the host can tell."""
    return _differ(read_scalars(resolved, groups, call), earlier)


def _warn_of_idle_scheduler(resolved: ResolvedChain, route: Route, index: int) -> None:
    """torch gives every group an `lr` once one branch has it, so a scheduler cannot notice a branch that has none."""
    stages = resolved.stages_on(route)
    rates = [
        placed.name for placed in stages if placed.path and any(RATE in rule.offers for rule in placed.stage.rules)
    ]
    if rates and not any("lr" in placed.hyperparameters for placed in stages):
        warnings.warn(
            f"A scheduler writes the lr of param group {index}, but its rate comes from {', '.join(rates)} alone. "
            "Give that branch an lr.",
            stacklevel=2,
        )


def _warn_of_two_schedules(group: Group) -> None:
    if _differ([group.get("lr", 0)], [group["initial_lr"]]):
        warnings.warn(
            "The chain has a schedule for lr, and a scheduler changes the param groups' lr too, so the two multiply. "
            "The metric lr shows the product. Keep one: in Trainer, set lr_scheduler_type='constant'.",
            stacklevel=2,
        )


def _on_host(hyperparameter: PlacedHyperparameter, number: Scalar) -> Scalar:
    """Check a tensor that can be read without waiting for a device."""
    if not isinstance(number, Tensor) or not number.is_cpu:
        return number
    return hyperparameter.spec.interval.check(hyperparameter.key, number.item())


def _differ(first: Iterable[Scalar], second: Iterable[Scalar]) -> bool:
    return any(isinstance(a, float) and isinstance(b, float) and a != b for a, b in zip(first, second, strict=True))
