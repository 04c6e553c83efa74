"""Reads the checkpoints of torch's own optimizers, which are known by the keys of their groups."""

import warnings
from typing import Any, NamedTuple

from gradtx.core.placing import PlacedStage
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.refusing import misfit, refusal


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


def origin_of(saved: Group) -> Origin:
    origin = next((each for each in _ORIGINS if each.keys <= saved.keys()), None)
    if origin is None:
        raise refusal(f"it comes neither from gradtx nor from torch's {', '.join(each.name for each in _ORIGINS)}")
    return origin


def heirs(saved: Group, stages: list[PlacedStage], entries: dict[PlacedStage, set[str]]) -> list[PlacedStage]:
    """The stages that go on with its state. `entries` are the names that each one's rules keep."""
    origin, stages = origin_of(saved), _alike(stages)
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


def group(saved: Group, stages: list[PlacedStage], strict: bool) -> Group:
    """Its values in this chain's keys. Unless the chain would go on as it did, that is an error if `strict`."""
    if not saved["params"]:
        return {}
    keys = {each.key for placed in stages for each in placed.hyperparameters.values()}
    if strict and (difference := _difference(saved, stages, keys)):
        raise misfit(f"it comes from torch's {origin_of(saved).name} with {difference}, unlike this chain")
    if _is_set(saved.get("weight_decay")) and "weight_decay" not in keys:
        warnings.warn(
            f"The checkpoint has weight_decay={saved['weight_decay']}, but this chain has none.", stacklevel=2
        )
    values = {key: value for key, value in saved.items() if key not in _NOT_LOADED.split()}
    if "dampening" not in keys:
        values.pop("dampening", None)
    return values | ({"maximize": saved.get("maximize", False)} if "maximize" in keys else {})


def _difference(saved: Group, stages: list[PlacedStage], keys: set[str]) -> str | None:
    origin, names = origin_of(saved), [placed.stage.name for placed in _alike(stages)]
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
