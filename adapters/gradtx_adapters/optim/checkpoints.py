"""The checkpoint format, and writing it."""

import itertools
import json
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from gradtx.core.axes import Shape
from gradtx.core.blocks import unpacked
from gradtx.core.codecs import NOISE_COUNT, Codec
from gradtx.core.numerics import working_dtype
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.sharding import Shards, local
from gradtx_adapters.optim import clocks
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.callers import is_for_distributed_checkpoint
from gradtx_adapters.optim.entries import EntryMaker, KeptEntry, decoded_on_shards, kept_by
from gradtx_adapters.optim.fingerprints import fingerprint
from gradtx_adapters.optim.groups import OWN_KEY, Group, plain_containers
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS
from gradtx_adapters.optim.tracking import Holdings, ParamTracker, Trained

FORMAT = 1


def new_header(resolved: ResolvedChain) -> dict[str, Any]:
    """What stands under OWN_KEY.

    The description is one string, so it can grow. Distributed checkpoints split dicts up, and must have every key.
    """
    description = {
        "stages": stateful_stages(resolved),
        "keys": {each.full_name: each.key for each in resolved.hyperparameters},
    }
    return {"format": FORMAT, "chain": json.dumps(description), "mode": "train", "with_state": 0, "shared": {}}


def stateful_stages(resolved: ResolvedChain) -> list[str]:
    """An optional stage is left out: whether it has state may depend on a parameter's dtype, as with `kahan`."""
    return [placed.name for placed in resolved.stages if has_state(placed) and not placed.stage.is_optional]


def has_state(placed: PlacedStage) -> bool:
    return bool(placed.stage.init or placed.stage.init_shared or placed.counts)


def hidden_defaults(resolved: ResolvedChain) -> dict[str, Any]:
    """Those that param groups do not show: each schedule's peak, and the implicit hyperparameters."""
    hidden = (each for each in resolved.hyperparameters if each.spec.scheduled or each.spec.is_implicit)
    return {each.full_name: [float(one) for one in each.choose({}, {})] for each in hidden}


def detached(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The same tensors, as torch gives them, in containers that the optimizer does not use."""
    groups = [{key: plain_containers(value) for key, value in group.items()} for group in state_dict["param_groups"]]
    for group in groups:
        if len(group.get("param_names", group["params"])) != len(group["params"]):
            del group["param_names"]  # DeepSpeed has put one flat tensor in the place of the named ones.
    return {**state_dict, "state": plain_containers(state_dict["state"]), "param_groups": groups}


def portable(
    state_dict: dict[str, Any], tracker: ParamTracker, trained: list[Trained], holdings: Holdings
) -> dict[str, Any]:
    """Change a detached `state_dict()` so that any number of ranks can load it. Give what its header must add."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    key_of, state = dict(zip(param_groups.parameters(holdings.groups), keys, strict=False)), state_dict["state"]
    behind, rounding = {}, dict[str, None]()
    shapes: dict[tuple[Route, str, torch.dtype, Codec, int], set[Shape]] = defaultdict(set)
    for name, route, _, param in (each for each in trained if key_of.get(each.param) in state):
        entries, kept = state[key_of[param]], tracker.maker.kept(name, route, param)
        if (shards := Shards.of(name, param)) and shards.cuts_rows:
            _decode_blocks(entries, kept, shards, local(param))
        if own := clocks.take_out(entries, clocks.counters(tracker.resolved, kept), holdings.shared):
            behind[name] = own
        for key, each in kept.items():
            if each.spec.is_encoded and (codec := kept_by(each.placed, kept)[1].codec_of(each.name)):
                shapes[route, key, entries[key].dtype, codec, len(each.value_shape)].add(each.value_shape)
            if each.placed.stage.rounds_weights or (each.spec.belongs_to_codec and each.name == NOISE_COUNT):
                rounding[key] = None
    encoded = [
        {
            "branch": [label for _, label in route],
            "key": key,
            "shapes": sorted(map(list, alike)),
            "dtype": str(dtype),
            "codec": fingerprint(codec, rank),
        }
        for (route, key, dtype, codec, rank), alike in shapes.items()
    ]
    return {"behind": behind, "encoded": encoded, "rounding": list(rounding)}


def _decode_blocks(entries: dict[str, Any], kept: dict[str, KeptEntry], shards: Shards, part: Tensor) -> None:
    """Blocks that depend on the sharding are saved as numbers. The same shards get their codes back."""
    for key, own in kept.items():
        keys, coding = kept_by(own.placed, kept)
        if (codec := coding.codec_of(own.name)) and own.spec.block:
            extras = {extra: entries[keys[name]] for extra, name in coding.extra_keys(own.name).items()}
            codes = shards.join(unpacked(entries[key], part)) if codec.packs else entries[key]
            value = decoded_on_shards(codec, codes, extras)
            entries[key] = value.to(working_dtype(value.dtype))
    for key in (key for key, own in kept.items() if own.spec.is_per_block and own.spec.belongs_to_codec):
        del entries[key]


def describe(state_dict: dict[str, Any], resolved: ResolvedChain, maker: EntryMaker, told: dict[str, Any]) -> None:
    """Add to a detached `state_dict()` what its header knows only now."""
    states = [entries for entries in state_dict["state"].values() if isinstance(entries, dict)]
    keys = dict.fromkeys(key for entries in states for key in entries if isinstance(key, str))
    foreign = [key for key in maker.foreign_keys(keys) if key != TRAIN_WEIGHTS]
    added: dict[str, Any] = {
        **told,
        "defaults": hidden_defaults(resolved),
        "entries": list(keys),
        "foreign": foreign,
    }
    for header in (group[OWN_KEY] for group in state_dict["param_groups"] if OWN_KEY in group):
        header["with_state"] = sum(map(bool, states))
        header["chain"] = json.dumps(json.loads(header["chain"]) | added)
    first, *others = state_dict["param_groups"]
    filled = next((group for group in others if group["params"]), None)
    if not first["params"] and filled and is_for_distributed_checkpoint():
        filled[OWN_KEY] = first.pop(OWN_KEY)  # `set_optimizer_state_dict` drops an empty group's keys.


def stateless(groups: list[Group]) -> dict[str, Any]:
    """A `state_dict()` as torch's optimizers give it before their first step."""
    positions = itertools.count()
    packed = [
        {key: value for key, value in group.items() if key != OWN_KEY}
        | {"params": [next(positions) for _ in group["params"]]}
        for group in groups
    ]
    return detached({"state": {}, "param_groups": packed})
