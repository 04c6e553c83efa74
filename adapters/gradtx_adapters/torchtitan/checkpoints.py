"""The optimizer's part of torchtitan's checkpoints: one flat dict, keyed by the parameters' names.

- `state.<parameter>.<entry>` is a tensor, as for torchtitan's own optimizers.
- `gradtx.<parameter>` holds the param groups of the pipeline stage that starts with that parameter, as bytes.
- torchtitan's own optimizers have `param_groups.<parameter>.<key>` instead.

`dcp.load` loads just the keys that it is given, and fails on one that the checkpoint lacks. So it is given those that
the checkpoint has, and the optimizer's own loader decides what fits the chain.
"""

import io
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torchtitan.components.checkpointer import OPTIMIZER

from gradtx.core.devices import HOST
from gradtx.tensors.subclasses import unwrapped
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.callers import reader_of_distributed_checkpoint
from gradtx_adapters.optim.groups import OWN_KEY, Group
from gradtx_adapters.optim.loading.mismatches import refusal
from gradtx_adapters.optim.optimizer import Optimizer


def flat_state(optimizer: Optimizer) -> dict[str, Any]:
    """What to save or, if `dcp.load` is calling, what to load into."""
    state_dict, params = optimizer.state_dict(), _by_name(optimizer)
    names = dict(zip(param_groups.parameters(state_dict["param_groups"]), params, strict=True))
    flat: dict[str, Any] = {
        f"state.{names[at]}.{key}": entry
        for at, entries in state_dict["state"].items()
        for key, entry in entries.items()
    }
    if (reader := reader_of_distributed_checkpoint()) is None:
        torch.save(state_dict["param_groups"], stream := io.BytesIO())
        return flat | {f"{OWN_KEY}.{min(params)}": stream.getvalue()}
    stored = reader.read_metadata().state_dict_metadata
    saved = {key.removeprefix(f"{OPTIMIZER}."): each for key, each in stored.items() if key.startswith(f"{OPTIMIZER}.")}
    places = {key: None for key in saved if key.startswith(f"{OWN_KEY}.")}
    return places | {
        key: _place_for(saved[key], flat.get(key), params[name])
        for kind in ("state", "param_groups")
        for key, name, _ in _keys(kind, saved, params)
    }


def load_flat_state(optimizer: Optimizer, flat: Mapping[str, Any]) -> None:
    params = _by_name(optimizer)
    state: dict[str, dict[str, Any]] = {}
    for key, name, entry in _keys("state", flat, params):
        state.setdefault(name, {})[entry] = flat[key]
    if not (groups := _gradtx_groups(flat, params, len(state)) or _torchtitan_groups(flat, params)):
        raise refusal("it has no optimizer. To start one afresh, put 'optimizer' in exclude_from_loading")
    positions = {name: at for at, name in enumerate(name for group in groups for name in group["param_names"])}
    optimizer.load_state_dict(
        {
            "state": {positions[name]: entries for name, entries in state.items()},
            "param_groups": [
                group | {"params": [positions[name] for name in group["param_names"]]} for group in groups
            ],
        }
    )


def _by_name(optimizer: Optimizer) -> dict[str, Tensor]:
    groups = optimizer.param_groups
    return dict(zip(param_groups.names(groups), param_groups.parameters(groups), strict=True))


def _keys(kind: str, keys: Collection[str], names: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Each key `<kind>.<name>.<rest>`, with its name and its rest. Both may have dots."""
    for key in keys:
        first, *words = key.split(".")
        for end in range(1, len(words) if first == kind else 0):
            if (name := ".".join(words[:end])) in names:
                yield key, name, ".".join(words[end:])
                break


def _place_for(saved: Any, own: Any, param: Tensor) -> Any:
    """The live entry if it is of the saved kind, so that loading takes no more memory."""
    if not isinstance(saved, TensorStorageMetadata):
        return None
    shape, dtype = saved.size, saved.properties.dtype
    if isinstance(own, Tensor) and (own.shape, own.dtype) == (shape, dtype):
        return own
    if shape == param.shape:
        return torch.empty_like(unwrapped(param.detach()), dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=HOST)


def _gradtx_groups(flat: Mapping[str, Any], names: Collection[str], with_state: int) -> list[Group]:
    """One for each branch, from all the saved pipeline stages that had some of these parameters."""
    by_branch: dict[tuple[str, ...], Group] = {}
    headers = []
    for key in sorted(key for key in flat if key.startswith(f"{OWN_KEY}.")):
        groups = torch.load(io.BytesIO(flat[key]), HOST, weights_only=True)
        header = next(group.pop(OWN_KEY) for group in groups if OWN_KEY in group)
        for group in groups:
            if own := [name for name in group["param_names"] if name in names]:
                by_branch.setdefault(tuple(group.get("branch", ())), group | {"param_names": []})["param_names"] += own
        headers += [header] * any(name in names for group in groups for name in group["param_names"])
    if not headers:
        return []
    descriptions = [json.loads(header["chain"]) for header in headers]
    # All stages skip the same steps, but each blames its own parameters.
    description = _merged(descriptions)
    description["run"] = description["run"] | {"latest": descriptions[0]["run"]["latest"]}
    shared = {stage: entries for header in headers for stage, entries in header["shared"].items()}
    first, *others = by_branch.values()
    header = headers[0] | {"chain": json.dumps(description), "shared": shared, "with_state": with_state}
    return [first | {OWN_KEY: header}, *others]


def _merged(values: list[Any]) -> Any:
    first = values[0]
    if all(each == first for each in values):
        return first
    if isinstance(first, dict):
        keys = dict.fromkeys(key for each in values for key in each)
        return {key: _merged([each[key] for each in values if key in each]) for key in keys}
    if isinstance(first, list):
        return list({json.dumps(item): item for each in values for item in each}.values())
    return first


def _torchtitan_groups(flat: Mapping[str, Any], names: Collection[str]) -> list[Group]:
    settings: dict[str, Group] = {name: {} for name in names}
    for key, name, setting in _keys("param_groups", flat, names):
        settings[name][setting] = flat[key]
    groups: dict[str, Group] = {}
    for name, own in settings.items():
        if own:
            groups.setdefault(repr(sorted(own.items())), own | {"param_names": []})["param_names"].append(name)
    return list(groups.values())
