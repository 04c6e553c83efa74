"""The checkpoint format, and reading it: everything is checked before anything is changed."""

import copy
import itertools
import json
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy as is_uninitialized

from gradtx.core.engine import State
from gradtx.core.layout import Layout, Route
from gradtx.core.transform import home_device
from gradtx.core.tree import as_real
from gradtx.tensors.axes import full_labels
from gradtx.tensors.memory import is_freed
from gradtx.tensors.sharding import is_dtensor
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.entries import EntryMaker, Slot, placed
from gradtx_adapters.optim.groups import OWN_KEY, Group
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS

FORMAT = 1

_STRUCTURE = ("params", "param_names", "branch", OWN_KEY)
_TORCH_FLAGS = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")
_SUFFIX = re.compile(r"_\d+(?=\.\w+$)")
# What DDP, torch.compile and activation checkpointing add to a parameter's name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.")


def new_record(layout: Layout) -> dict[str, Any]:
    """What stands under OWN_KEY. The description is one string because distributed checkpoints split dicts up."""
    description = {"stages": _stateful_stages(layout), "keys": {each.full_name: each.key for each in layout.settings}}
    return {"format": FORMAT, "chain": json.dumps(description), "mode": "train", "with_state": 0, "shared": {}}


def detached(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The same tensors, as torch gives them, in containers that the optimizer does not use."""
    groups = [{key: _containers(value) for key, value in group.items()} for group in state_dict["param_groups"]]
    return {**state_dict, "state": _containers(state_dict["state"]), "param_groups": groups}


def stateless(groups: list[Group]) -> dict[str, Any]:
    """A `state_dict()` as torch's optimizers give it before their first step."""
    positions = itertools.count()
    packed = [
        {key: value for key, value in group.items() if key != OWN_KEY}
        | {"params": [next(positions) for _ in group["params"]]}
        for group in groups
    ]
    return detached({"state": {}, "param_groups": packed})


class SavedEntry(NamedTuple):
    """A checkpoint's tensor that has passed its checks."""

    tensor: Tensor
    slot: Slot
    name: str
    param: Tensor

    def copy(self) -> Tensor:
        source, param = self.tensor.detach(), self.param
        if source.shape == param.shape and not is_dtensor(source) and not is_dtensor(param):
            # Kernels read state in place only if it has its parameter's strides.
            return torch.empty_like(param, dtype=self.slot.dtype).copy_(source)
        return placed(source, self.slot, self.name, param, param.device).clone(memory_format=torch.contiguous_format)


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


def read(state_dict: Any, layout: Layout, maker: EntryMaker, groups: list[Group], current_mode: str) -> Loaded:
    saved_groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
    record = next((group[OWN_KEY] for group in saved_groups or () if OWN_KEY in group), None)
    # Distributed checkpoints drop an empty dict.
    is_stateless = record is not None and record.get("with_state") == 0
    if saved_groups is None or not (is_stateless or "state" in state_dict):
        raise _refusal("it is not an optimizer's state_dict, which has the keys 'state' and 'param_groups'")
    # torch's group holds a scheduler's current value, which must not become the peak of a schedule.
    unscheduled: dict[str, str | None] = {setting.key: None for setting in layout.settings if setting.knob.scheduled}
    renamed = _check_chain(record, layout) if record else unscheduled
    mode = record["mode"] if record else "train"
    if mode == "train" and current_mode == "eval":
        raise _refusal("the evaluation weights are swapped in, and it was saved in training. Call train() first")
    names = iter(param_groups.names(groups))
    loaded = Loaded([], {}, _read_shared(record, layout, home_device(param_groups.parameters(groups))), mode)
    for group, (saved, keys) in zip(groups, _match_groups(groups, saved_groups), strict=True):
        route = param_groups.route_of(layout, group)
        loaded.groups.append(_read_group(layout, route, group, saved if record else _from_adamw(saved), renamed))
        for param, key, name in zip(group["params"], keys, names, strict=False):
            if entries := state_dict.get("state", {}).get(key):
                reader = _EntryReader(layout, maker, name, route, param)
                loaded.state[param] = reader.own(entries, mode) if record else reader.adamw(entries)
    if record:
        _check_nothing_dropped(record, loaded, groups)
    return loaded


def _check_nothing_dropped(record: dict[str, Any], loaded: Loaded, groups: list[Group]) -> None:
    if (dropped := record["with_state"] - len(loaded.state)) <= 0:
        return
    pairs = zip(param_groups.names(groups), param_groups.parameters(groups), strict=True)
    reason = (
        f"{dropped} of the parameters {[name for name, param in pairs if param not in loaded.state]} had state when it "
        "was saved, and now have none. A distributed checkpoint loads no state for a frozen parameter, so freeze "
        "only after loading"
    )
    if loaded.mode == "eval":
        raise _refusal(f"it lacks training weights, because {reason}")
    warnings.warn(f"The checkpoint is not whole: {reason}.", stacklevel=2)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint cannot be loaded: {reason}. Nothing was changed.")


def _containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _containers(each) for key, each in value.items()}
    return list(value) if isinstance(value, list) else value


def _stateful_stages(layout: Layout) -> list[str]:
    """Kahan summation is left out: whether it has state depends on a parameter's dtype, not on the chain."""
    return [
        place.name
        for place in layout.places
        if place.stage.name != "kahan" and (place.stage.init or place.stage.init_shared or place.schedule_rule)
    ]


def _check_chain(record: dict[str, Any], layout: Layout) -> dict[str, str | None]:
    """Return the key that each of the checkpoint's hyperparameters has now, or None if its stage is gone."""
    if record.get("format") != FORMAT:
        raise _refusal(f"it has format {record.get('format')!r}, and this gradtx reads format {FORMAT}. Upgrade gradtx")
    description = json.loads(record["chain"])
    if description["stages"] != _stateful_stages(layout):
        raise _refusal(
            f"its stages with state are {description['stages']}, but this chain's are {_stateful_stages(layout)}"
        )
    keys = {setting.full_name: setting.key for setting in layout.settings}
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
            raise _refusal(f"its param groups hold {saved_sizes} parameters, but this optimizer's hold {sizes}")
        return [(saved, list(saved["params"])) for saved in saved_groups]
    is_exact = set(names) == set(saved_names)

    def bare(group: Group) -> list[str]:
        return [name if is_exact else _WRAPPERS.sub("", name) for name in group.get("param_names", ())]

    ours, theirs = ({name for group in each for name in bare(group)} for each in (groups, saved_groups))
    if ours != theirs or len(ours) != len(names):
        raise _refusal(
            f"only it has the parameters {sorted(theirs - ours)}, and only this optimizer has {sorted(ours - theirs)}"
        )
    matches = []
    for group in groups:
        saved = next((saved for saved in saved_groups if set(bare(saved)) == set(bare(group))), None)
        if saved is None and group["params"]:
            raise _refusal(f"it has no param group of just the parameters {bare(group)}")
        saved = saved or {**group, OWN_KEY: None}
        # Distributed checkpoints key the state by name, and list it in this optimizer's order, not the saved one.
        by_name = all(isinstance(key, str) for key in saved["params"])
        keys = dict(zip(bare(group if by_name else saved), saved["params"], strict=True))
        matches.append((saved, [keys[name] for name in bare(group)]))
    return matches


def _read_group(layout: Layout, route: Route, group: Group, saved: Group, renamed: dict[str, str | None]) -> Group:
    values = {key: value for key, value in group.items() if key in layout.setting_names}
    for key, value in saved.items():
        if key not in _STRUCTURE and (new_key := renamed.get(key, key)):
            values[new_key] = copy.deepcopy(value)
    if "branch" in saved and "branch" in group and tuple(saved["branch"]) != group["branch"]:
        raise _refusal(f"a param group took the branch {saved['branch']}, but now takes {group['branch']}")
    for setting in param_groups.settings_on(layout, route):
        try:
            setting.choose({}, values)
        except (TypeError, ValueError) as error:
            raise _refusal(str(error).rstrip(".")) from None
    return values


def _read_shared(record: dict[str, Any] | None, layout: Layout, device: torch.device) -> State:
    fresh = {place.name: entries for place in layout.places if (entries := place.initial_shared(device))}
    if record is None:
        return fresh
    saved = record.get("shared", {})
    ours, theirs = (
        {f"{stage}.{name}": tuple(entry.shape) for stage, entries in each.items() for name, entry in entries.items()}
        for each in (fresh, saved)
    )
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise _refusal(
                f"the shape of {key} is {theirs.get(key, 'missing')} in it, but {ours.get(key, 'missing')} here"
            )
    for stage, entries in saved.items():
        for name, entry in entries.items():
            _check_values(entry, f"{stage}.{name}", device)
    return {
        stage: {name: entry.copy_(saved[stage][name]) for name, entry in entries.items()}
        for stage, entries in fresh.items()
    }


def _from_adamw(saved: Group) -> Group:
    if not {"betas", "amsgrad"} <= saved.keys():
        raise _refusal("it comes neither from gradtx nor from torch.optim.AdamW")
    if saved.get("maximize") or (saved.get("weight_decay") and not saved.get("decoupled_weight_decay", True)):
        raise _refusal("it comes from an Adam with maximize or with coupled weight decay, which no stage continues")
    return {key: value for key, value in saved.items() if key not in _TORCH_FLAGS}


class _EntryReader:
    def __init__(self, layout: Layout, maker: EntryMaker, name: str, route: Route, param: Tensor) -> None:
        if is_uninitialized(param):
            raise _refusal(f"the parameter {name!r} has no shape yet. Load the model first")
        self.layout, self.name, self.route, self.param = layout, name, route, param
        self.slots = maker.slots(name, route, param)

    def own(self, saved: dict[str, Any], mode: str) -> dict[str, SavedEntry]:
        slots = dict(self.slots)
        swaps = any(place.stage.eval_weights for place in self.layout.places_on(self.route))
        if mode == "eval" and swaps and self.param.numel():
            if TRAIN_WEIGHTS not in saved:
                raise _refusal(
                    "it was saved after eval(), but lacks the training weights. Call eval() before loading too"
                )
            slots[TRAIN_WEIGHTS] = Slot("", "", self.param.shape, self.param.dtype, full_labels(self.param.ndim))
        # A run that had no compensation has lost nothing that it could carry on.
        missing = [key for key, slot in slots.items() if key not in saved and not slot.stage.endswith("kahan")]
        extra = [key for key in saved if key not in slots]
        if missing:
            raise _refusal(f"the state of {self.name!r} lacks {missing}" + f", and has {extra} instead" * bool(extra))
        if extra:
            why = " (only a 16-bit parameter with Kahan summation has a compensation)" * ("compensation" in extra)
            raise _refusal(f"the state of {self.name!r} has {extra}, which this optimizer has no place for{why}")
        for key, entry in saved.items():
            if isinstance(entry, Tensor) and entry.dtype != slots[key].dtype:
                raise _refusal(f"{key} of {self.name!r} is {entry.dtype} in it, but {slots[key].dtype} here")
        return {key: self._checked(key, entry, slots[key]) for key, entry in saved.items()}

    def adamw(self, saved: dict[str, Any]) -> dict[str, SavedEntry]:
        """torch's entries go to the stage that has just those. The other stages start fresh."""
        for stage in dict.fromkeys(slot.stage for slot in self.slots.values()):
            keys = {slot.name: key for key, slot in self.slots.items() if slot.stage == stage}
            if keys.keys() - {"rounding_step"} == saved.keys():
                tensors = {keys[name]: as_real(torch.as_tensor(entry)) for name, entry in saved.items()}
                return {key: self._checked(key, entry, self.slots[key]) for key, entry in tensors.items()}
        raise _refusal(f"the state of {self.name!r} has {sorted(saved)}, and no stage of this chain keeps just those")

    def _checked(self, key: str, entry: Any, slot: Slot) -> SavedEntry:
        if not isinstance(entry, Tensor) or entry.shape != slot.shape:
            found = f"has shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else f"is {entry!r}"
            raise _refusal(f"{key} of {self.name!r} {found} in it, but has shape {tuple(slot.shape)} here")
        _check_values(entry, f"{key} of {self.name!r}", self.param.device)
        return SavedEntry(entry, slot, self.name, self.param)


def _check_values(entry: Tensor, description: str, device: torch.device) -> None:
    if (entry.is_meta and device.type != "meta") or entry.layout != torch.strided or is_freed(entry):
        raise _refusal(f"{description} has no dense values in it: it is sparse, freed or on the meta device")
