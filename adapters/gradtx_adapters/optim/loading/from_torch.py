"""Reads the checkpoints of torch's own optimizers, which are known by the keys of their groups."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.hyperparameters import LR_MULTIPLIER
from gradtx.core.messages import brief
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.tree import as_real
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.checkpoint import (
    Checkpoint,
    Renaming,
    SavedEntry,
    SavedState,
    Target,
    is_wrappers_key,
)
from gradtx_adapters.optim.loading.matching import Source
from gradtx_adapters.optim.loading.mismatches import refusal


class Origin(NamedTuple):
    name: str
    keys: set[str]  # That tell it from those further down.
    stages: tuple[str, ...]  # That take its state. The first must be there.
    is_decoupled: bool = False


_ORIGINS = [
    Origin("Adam", {"betas", "amsgrad"}, ("scale_by_adam",), is_decoupled=True),
    Origin("NAdam", {"betas", "momentum_decay"}, ("scale_by_nadam",)),
    Origin("RAdam", {"betas", "decoupled_weight_decay"}, ("scale_by_radam",)),
    Origin("Adamax", {"betas", "eps", "weight_decay", "capturable"}, ("scale_by_adamax",)),
    Origin("Adadelta", {"rho"}, ("scale_by_adadelta",)),
    Origin("Adagrad", {"lr_decay"}, ("scale_by_adagrad",)),
    Origin("RMSprop", {"alpha", "centered"}, ("scale_by_rmsprop", "trace")),
    Origin("Rprop", {"etas"}, ("scale_by_rprop",)),
    Origin("ASGD", {"lambd"}, ("scale_by_asgd",)),
    Origin("Muon", {"ns_steps"}, ("trace",), is_decoupled=True),
    Origin("SGD", {"dampening", "nesterov"}, ("trace",)),
]
# Their entries have the names of Adam's, but another meaning.
_UNLIKE_ADAM = ("scale_by_radam", "scale_by_yogi", "scale_by_adopt")
# They choose an implementation, or show in the state, or are compared below.
_NOT_LOADED = """foreach capturable differentiable fused amsgrad centered initial_accumulator_value maximize
    decoupled_weight_decay nesterov ns_coefficients ns_steps adjust_lr_fn"""


class TorchCheckpoint(Checkpoint):
    """Its entries go to the stages that continue its rule. The other stages start afresh."""

    def continued_stages(self, target: Target, saved: Group) -> dict[PlacedStage, str]:
        entries: dict[PlacedStage, set[str]] = {}
        for own in (own for own in target.kept.values() if not own.spec.belongs_to_codec):
            entries.setdefault(own.placed, set()).add(own.name)
        return {each: each.stage.name for each in _heirs(saved, self.resolved.stages_on(target.route), entries)}

    def hyperparameters(self, route: Route, saved: Group) -> tuple[Group, Renaming]:
        stages, own = self.resolved.stages_on(route), self.resolved.hyperparameters_on(route)
        keys = {each.key for each in own}
        # `_difference` refuses an unknown optimizer, whose groups may still be of use if misfits are allowed.
        if saved["params"] and not self.mismatches.allows_misfits and (difference := _difference(saved, stages, keys)):
            self.mismatches.misfit(
                f"it comes from torch's {_origin_of(saved).name} with {difference}, unlike this chain"
            )
        # torch's group holds a scheduler's current value, which must not become the peak of a schedule.
        return _values(saved, keys), {each.key: None for each in own if each.spec.scheduled}

    def saved_state(self, target: Target, source: Source) -> SavedState:
        # SGD's buffer may be None.
        left = {name: entry for name, entry in self.state.get(source.key, {}).items() if entry is not None}
        state = SavedState(
            foreign={key: left.pop(key) for key in list(left) if is_wrappers_key(key) and key not in target.kept}
        )
        for placed in self.continued_stages(target, self.groups[source.group]) if left else ():
            kept = {
                key: own for key, own in target.kept.items() if own.placed is placed and not own.spec.belongs_to_codec
            }
            # A flag that tells whether a buffer has started is set, since torch makes none before.
            flags = {own.name: torch.tensor(True) for own in kept.values() if own.spec.dtype == torch.bool}
            if all(own.name in left or own.name in flags for own in kept.values()):
                state.stages.add(placed)
                for key, own in kept.items():
                    given = flags[own.name] if own.name in flags else left.pop(own.name)
                    if isinstance(given, Tensor):
                        given = as_real(given) if own.spec.is_elementwise else given.to(own.spec.dtype)
                    state.entries[key] = SavedEntry(own.name, given, may_convert=not own.spec.block)
        state.left = list(left)
        return state

    def foreign_hyperparameters(self, saved: Group) -> set[str]:
        return super().foreign_hyperparameters(saved) | saved.keys()

    def warn_of_groups(self, groups: list[Group], saved: list[Group], taken: list[Group]) -> None:
        """A chain's schedule ignores the saved rates, so layer-wise ones must be in the groups already."""
        by_branch: dict[object, list[tuple[Any, Any]]] = {}
        for group, old, values in zip(groups, saved, taken, strict=True):
            rates = old.get("initial_lr", old.get("lr")), group.get("lr"), (group | values).get(LR_MULTIPLIER, 1.0)
            if group["params"] and "lr" not in values and all(isinstance(each, int | float) for each in rates):
                by_branch.setdefault(group.get("branch"), []).append((rates[0], rates[1] * rates[2]))
        for pairs in () if self.mismatches.allows_misfits else by_branch.values():
            theirs, ours = zip(*pairs, strict=True)
            if len(set(theirs)) > 1 and not all(
                math.isclose(a * max(ours), b * max(theirs), rel_tol=1e-6) for a, b in pairs
            ):
                warnings.warn(
                    f"The checkpoint's param groups have the rates {brief(list(theirs))}, but the chain's schedule "
                    f"keeps its own peaks, {brief(list(ours))}. To keep their ratios, give the groups an "
                    f"{LR_MULTIPLIER}.",
                    stacklevel=2,
                )


def _origin_of(saved: Group) -> Origin:
    origin = next((each for each in _ORIGINS if each.keys <= saved.keys()), None)
    if origin is None:
        raise refusal(f"it comes neither from gradtx nor from torch's {', '.join(each.name for each in _ORIGINS)}")
    return origin


def _heirs(saved: Group, stages: list[PlacedStage], entries: dict[PlacedStage, set[str]]) -> list[PlacedStage]:
    """The stages that go on with its state. `entries` are the names that each one's rules keep."""
    origin, stages = _origin_of(saved), _alike(stages)
    named = [next((each for each in stages if each.stage.name == name), None) for name in origin.stages]
    if named[0] is None and origin.name == "Adam":  # A user's own Adam is known by its entries.
        alike = (each for each in stages if {"step", "exp_avg", "exp_avg_sq"} <= entries.get(each, set()))
        named = [next((each for each in alike if _may_be_adam(each, entries[each])), None)]
    if named[0] is None or (
        origin.name in ("SGD", "Muon") and named[0].stage.fixed.get("average") != origin.is_decoupled
    ):
        return []
    return [each for each in named if each]


def _alike(stages: list[PlacedStage]) -> list[PlacedStage]:
    """Without a momentum that follows the rate, since that one has the other sign."""
    rate = next((at for at, each in enumerate(stages) if "lr" in each.hyperparameters), len(stages))
    return [each for at, each in enumerate(stages) if at <= rate or each.stage.name != "trace"]


def _may_be_adam(placed: PlacedStage, names: set[str]) -> bool:
    return placed.stage.name not in _UNLIKE_ADAM and names <= {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}


def _values(saved: Group, keys: set[str]) -> Group:
    """`keys` are this chain's."""
    if not saved["params"]:
        return {}
    if _is_set(saved.get("weight_decay")) and "weight_decay" not in keys:
        warnings.warn(
            f"The checkpoint has weight_decay={saved['weight_decay']}, but this chain has none.", stacklevel=2
        )
    values = {key: value for key, value in saved.items() if key not in _NOT_LOADED.split()}
    if "dampening" not in keys:
        values.pop("dampening", None)
    return values | ({"maximize": saved.get("maximize", False)} if "maximize" in keys else {})


def _difference(saved: Group, stages: list[PlacedStage], keys: set[str]) -> str | None:
    origin, names = _origin_of(saved), [placed.stage.name for placed in _alike(stages)]
    for key in ("maximize", "dampening", "momentum"):
        if _is_set(saved.get(key)) and key not in keys:
            return f"{key}={saved[key]!r}"
    rule = names.index(origin.stages[0]) if origin.stages[0] in names else None
    if rule is None and origin.name != "Adam" and not (origin.name == "SGD" and not _is_set(saved.get("momentum"))):
        return f"the rule {origin.stages[0]}"
    if origin.name == "SGD" and any(each.stage.init and each.stage.name.startswith("scale_by_") for each in stages):
        return "no adaptive rule"
    # Before torch 2.6, the groups of Adam and AdamW looked the same.
    is_decay_known = origin.name != "Adam" or "decoupled_weight_decay" in saved
    is_decoupled = bool(saved.get("decoupled_weight_decay", origin.is_decoupled))
    decays_first = "add_decayed_weights" in names[:rule] if rule is not None else origin.name == "SGD"
    if _is_set(saved.get("weight_decay")) and is_decay_known and decays_first == is_decoupled:
        return f"{'decoupled' if is_decoupled else 'coupled'} weight decay"
    theirs = saved | {"adjust_lr_fn": saved.get("adjust_lr_fn") or "original"} if origin.name == "Muon" else saved
    settings = {key: value for placed in stages for key, value in placed.stage.fixed.items()}
    for key in ("nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"):
        if key in theirs and key in settings and _plain(theirs[key]) != _plain(settings[key]):
            return f"{key}={theirs[key]!r}"
    return None


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, int | float) and value == 0)


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
