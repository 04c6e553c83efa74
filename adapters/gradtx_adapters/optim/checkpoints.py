"""The checkpoint format, and reading it: everything is checked before anything is changed."""

import copy
import itertools
import json
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.core.engine import State
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.transform import home_device
from gradtx.tensors.sharding import is_dtensor
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.converting import Converter
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import OWN_KEY, Group
from gradtx_adapters.optim.refusing import check_values, refusal
from gradtx_adapters.optim.saved_state import SavedEntry, StateReader
from gradtx_adapters.optim.tracking import Trained

FORMAT = 1

_STRUCTURE = ("params", "param_names", "branch", OWN_KEY)
_TORCH_FLAGS = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")
_SUFFIX = re.compile(r"_\d+(?=\.\w+$)")
# What DDP, torch.compile and activation checkpointing add to a parameter's name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.")


def new_header(resolved: ResolvedChain) -> dict[str, Any]:
    """What stands under OWN_KEY. The description is one string because distributed checkpoints split dicts up."""
    description = {
        "stages": _stateful_stages(resolved),
        "keys": {each.full_name: each.key for each in resolved.hyperparameters},
    }
    return {"format": FORMAT, "chain": json.dumps(description), "mode": "train", "with_state": 0, "shared": {}}


def detached(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The same tensors, as torch gives them, in containers that the optimizer does not use."""
    groups = [{key: _containers(value) for key, value in group.items()} for group in state_dict["param_groups"]]
    return {**state_dict, "state": _containers(state_dict["state"]), "param_groups": groups}


def portable(
    state_dict: dict[str, Any], maker: EntryMaker, trained: list[Trained], groups: list[Group]
) -> dict[str, Any]:
    """A detached `state_dict()` that any number of ranks can load."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    key_of, state = dict(zip(param_groups.parameters(groups), keys, strict=False)), state_dict["state"]
    for name, route, _, param in trained:
        if is_dtensor(param) and (key := key_of.get(param)) in state:
            state[key] = Converter(maker.kept(name, route, param), name, param).for_any_shards(state[key])
    for header in (group[OWN_KEY] for group in state_dict["param_groups"] if OWN_KEY in group):
        if count := _count_int8(state):
            header["chain"] = json.dumps(json.loads(header["chain"]) | {"int8": count})
    return state_dict


def stateless(groups: list[Group]) -> dict[str, Any]:
    """A `state_dict()` as torch's optimizers give it before their first step."""
    positions = itertools.count()
    packed = [
        {key: value for key, value in group.items() if key != OWN_KEY}
        | {"params": [next(positions) for _ in group["params"]]}
        for group in groups
    ]
    return detached({"state": {}, "param_groups": packed})


@dataclass
class Loaded:
    groups: list[Group]  # Without their parameters.
    state: dict[Tensor, dict[str, SavedEntry]]
    shared: State
    mode: str

    def copy_new_state(self, state: dict[Tensor, Any]) -> dict[Tensor, dict[str, Tensor]]:
        """Copies of the entries that replace none. Only they need more memory, so a lack of it shows here."""
        return {
            param: {
                key: saved.copy()
                for key, saved in entries.items()
                if not _is_held(state.get(param, {}).get(key), saved)
            }
            for param, entries in self.state.items()
        }

    def replace_state(self, state: dict[Tensor, Any], copies: dict[Tensor, dict[str, Tensor]]) -> None:
        """Replace one entry at a time. None is written into, since an earlier `state_dict()` may hold it."""
        old = {param: state.pop(param) for param in list(state)}
        for param, entries in self.state.items():
            # Whoever holds the old dict keeps it as it was.
            former, state[param] = dict(old.pop(param, {})), {}
            for key, saved in entries.items():
                # A distributed checkpoint is loaded into the live tensors, which then come back here.
                is_live = former.pop(key, None) is saved.tensor
                state[param][key] = (
                    copies[param][key] if key in copies[param] else saved.tensor if is_live else saved.copy()
                )


def _is_held(current: object, saved: SavedEntry) -> bool:
    return current is saved.tensor or (isinstance(current, Tensor) and current.device == saved.param.device)


def read(
    state_dict: Any, resolved: ResolvedChain, maker: EntryMaker, groups: list[Group], current_mode: str, converts: bool
) -> Loaded:
    saved_groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
    header = next((group[OWN_KEY] for group in saved_groups or () if OWN_KEY in group), None)
    # Distributed checkpoints drop an empty dict.
    is_stateless = header is not None and header.get("with_state") == 0
    if saved_groups is None or not (is_stateless or "state" in state_dict):
        raise refusal("it is not an optimizer's state_dict, which has the keys 'state' and 'param_groups'")
    # torch's group holds a scheduler's current value, which must not become the peak of a schedule.
    unscheduled: dict[str, str | None] = {
        hyperparameter.key: None for hyperparameter in resolved.hyperparameters if hyperparameter.spec.scheduled
    }
    renamed = _check_chain(header, resolved) if header else unscheduled
    mode = header["mode"] if header else "train"
    if mode == "train" and current_mode == "eval":
        raise refusal("the evaluation weights are swapped in, and it was saved in training. Call train() first")
    if header:
        _check_nothing_cast(header, state_dict.get("state", {}))
    names = iter(param_groups.names(groups))
    loaded = Loaded([], {}, _read_shared(header, resolved, home_device(param_groups.parameters(groups))), mode)
    for group, (saved, keys) in zip(groups, _match_groups(groups, saved_groups), strict=True):
        route = param_groups.route_of(resolved, group)
        loaded.groups.append(_read_group(resolved, route, group, saved if header else _from_adamw(saved), renamed))
        for param, key, name in zip(group["params"], keys, names, strict=False):
            if entries := state_dict.get("state", {}).get(key):
                reader = StateReader(resolved, maker, name, route, param)
                loaded.state[param] = reader.own(entries, mode, converts) if header else reader.adamw(entries, converts)
    if header:
        _check_nothing_dropped(header, loaded, groups)
    return loaded


def _count_int8(state: dict[Any, Any]) -> int:
    entries = (entry for entries in state.values() if isinstance(entries, dict) for entry in entries.values())
    return sum(isinstance(entry, Tensor) and entry.dtype == torch.int8 for entry in entries)


def _check_nothing_cast(header: dict[str, Any], state: dict[Any, Any]) -> None:
    """A distributed checkpoint copies into the tensors that it is given, in any dtype, and leaves scales out."""
    saved, found = json.loads(header["chain"]).get("int8", 0), _count_int8(state)
    # Frozen parameters may have lost their state, which is reported later.
    if found < saved and (not found or header["with_state"] <= sum(map(bool, state.values()))):
        raise ValueError(
            f"The checkpoint cannot be loaded: it was saved with {saved} entries in int8, but now has {found}. If it "
            "is a distributed one, it has copied their codes into this optimizer's wider state, which is of no use "
            "now. Load it with the state_dtype and the sharded axes that it was saved with, and convert afterwards."
        )


def _check_nothing_dropped(header: dict[str, Any], loaded: Loaded, groups: list[Group]) -> None:
    if (dropped := header["with_state"] - len(loaded.state)) <= 0:
        return
    pairs = zip(param_groups.names(groups), param_groups.parameters(groups), strict=True)
    reason = (
        f"{dropped} of the parameters {[name for name, param in pairs if param not in loaded.state]} had state when it "
        "was saved, and now have none. A distributed checkpoint loads no state for a frozen parameter, so freeze "
        "only after loading"
    )
    if loaded.mode == "eval":
        raise refusal(f"it lacks training weights, because {reason}")
    warnings.warn(f"The checkpoint is not whole: {reason}.", stacklevel=2)


def _containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _containers(each) for key, each in value.items()}
    return list(value) if isinstance(value, list) else value


def _stateful_stages(resolved: ResolvedChain) -> list[str]:
    """An optional stage is left out: whether it has state may depend on a parameter's dtype, as with `kahan`."""
    return [placed.name for placed in resolved.stages if _has_state(placed) and not placed.stage.is_optional]


def _has_state(placed: PlacedStage) -> bool:
    return bool(placed.stage.init or placed.stage.init_shared or placed.counts)


def _as_first_listed(resolved: ResolvedChain) -> list[str]:
    """The first release of format 1 chose the stages to leave out by their name, which a user's could have too."""
    return [placed.name for placed in resolved.stages if _has_state(placed) and placed.stage.name != "kahan"]


def _check_chain(header: dict[str, Any], resolved: ResolvedChain) -> dict[str, str | None]:
    """Return the key that each of the checkpoint's hyperparameters has now, or None if its stage is gone."""
    if header.get("format") != FORMAT:
        raise refusal(f"it has format {header.get('format')!r}, and this gradtx reads format {FORMAT}. Upgrade gradtx")
    description = json.loads(header["chain"])
    if description["stages"] not in (_stateful_stages(resolved), _as_first_listed(resolved)):
        raise refusal(
            f"its stages with state are {description['stages']}, but this chain's are {_stateful_stages(resolved)}"
        )
    keys = {hyperparameter.full_name: hyperparameter.key for hyperparameter in resolved.hyperparameters}
    ours, theirs = (Counter(_SUFFIX.sub("", name) for name in each) for each in (keys, description["keys"]))
    renamed: dict[str, str | None] = {}
    for full_name, key in description["keys"].items():
        # Suffixes count positions, so once one of several like stages comes or goes, they say nothing.
        kind = _SUFFIX.sub("", full_name)
        if ours[kind] not in (0, theirs[kind]):
            counts = f"{theirs[kind]} times in the checkpoint and {ours[kind]} here"
            warnings.warn(f"{kind} occurs {counts}, so its saved value is not loaded.", stacklevel=2)
        renamed[key] = (keys.get(full_name) if ours[kind] == theirs[kind] else None) or renamed.get(key)
    return renamed


def _match_groups(groups: list[Group], saved_groups: list[Group]) -> list[tuple[Group, list[Any]]]:
    """For each group, the saved one and the keys of its parameters' state: by name, or else by position."""
    names, saved_names = param_groups.given_names(groups), param_groups.given_names(saved_groups)
    if not names or not saved_names:
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
        if sizes != saved_sizes:
            raise refusal(f"its param groups hold {saved_sizes} parameters, but this optimizer's hold {sizes}")
        return [(saved, list(saved["params"])) for saved in saved_groups]
    is_exact = set(names) == set(saved_names)

    def bare(group: Group) -> list[str]:
        return [name if is_exact else _WRAPPERS.sub("", name) for name in group.get("param_names", ())]

    ours, theirs = ({name for group in each for name in bare(group)} for each in (groups, saved_groups))
    if ours != theirs or len(ours) != len(names):
        raise refusal(
            f"only it has the parameters {sorted(theirs - ours)}, and only this optimizer has {sorted(ours - theirs)}"
        )
    matches = []
    for group in groups:
        saved = next((saved for saved in saved_groups if set(bare(saved)) == set(bare(group))), None)
        if saved is None and group["params"]:
            raise refusal(f"it has no param group of just the parameters {bare(group)}")
        saved = saved or {**group, OWN_KEY: None}
        # Distributed checkpoints key the state by name, and list it in this optimizer's order, not the saved one.
        by_name = all(isinstance(key, str) for key in saved["params"])
        keys = dict(zip(bare(group if by_name else saved), saved["params"], strict=True))
        matches.append((saved, [keys[name] for name in bare(group)]))
    return matches


def _read_group(
    resolved: ResolvedChain, route: Route, group: Group, saved: Group, renamed: dict[str, str | None]
) -> Group:
    values = {key: value for key, value in group.items() if key in resolved.hyperparameter_names}
    for key, value in saved.items():
        if key not in _STRUCTURE and (new_key := renamed.get(key, key)):
            values[new_key] = copy.deepcopy(value)
    if "branch" in saved and "branch" in group and tuple(saved["branch"]) != group["branch"]:
        raise refusal(f"a param group took the branch {saved['branch']}, but now takes {group['branch']}")
    for hyperparameter in resolved.hyperparameters_on(route):
        try:
            hyperparameter.choose({}, values)
        except (TypeError, ValueError) as error:
            raise refusal(str(error).rstrip(".")) from None
    return values


def _read_shared(header: dict[str, Any] | None, resolved: ResolvedChain, device: torch.device) -> State:
    fresh = {placed.name: entries for placed in resolved.stages if (entries := placed.initial_shared(device))}
    if header is None:
        return fresh
    saved = header.get("shared", {})
    ours, theirs = (
        {f"{stage}.{name}": tuple(entry.shape) for stage, entries in each.items() for name, entry in entries.items()}
        for each in (fresh, saved)
    )
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise refusal(
                f"the shape of {key} is {theirs.get(key, 'missing')} in it, but {ours.get(key, 'missing')} here"
            )
    for stage, entries in saved.items():
        for name, entry in entries.items():
            check_values(entry, f"{stage}.{name}", device)
    return {
        stage: {name: entry.copy_(saved[stage][name]) for name, entry in entries.items()}
        for stage, entries in fresh.items()
    }


def _from_adamw(saved: Group) -> Group:
    if not {"betas", "amsgrad"} <= saved.keys():
        raise refusal("it comes neither from gradtx nor from torch.optim.AdamW")
    if saved.get("maximize") or (saved.get("weight_decay") and not saved.get("decoupled_weight_decay", True)):
        raise refusal("it comes from an Adam with maximize or with coupled weight decay, which no stage continues")
    return {key: value for key, value in saved.items() if key not in _TORCH_FLAGS}
