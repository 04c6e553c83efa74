"""Turns an optimizer's state into the pure call's, and back."""

import json
import warnings
from typing import Any

import torch

from gradtx.core.migration import upgraded
from gradtx.core.resolving import CHAIN
from gradtx.core.rules import Entries
from gradtx.core.transform import Transform, TreeState, checked_state
from gradtx.core.tree import Flattened, as_real
from gradtx.execution.metrics import Metrics
from gradtx.tensors.sharding import is_dtensor
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import OWN_KEY, parameters
from gradtx_adapters.optim.tracking import Holdings, Trained


def exported(
    tx: Transform, trained: list[Trained], maker: EntryMaker, holdings: Holdings, metrics: Metrics
) -> TreeState:
    _refuse_shards(trained)
    by_stage: dict[tuple[str, str], Entries] = {}
    for name, route, _, param in trained:
        for key, own in maker.kept(name, route, param).items():
            entry = holdings.state[param][key].to(param.device, copy=True)
            by_stage.setdefault((own.placed.name, name), {})[own.name] = entry
    tree = Flattened({each.name: each.param.detach() for each in trained})
    state = tx._laid_out(tree, lambda placed, name: by_stage.pop((placed.name, name), {}))
    if by_stage:
        warnings.warn(
            "The pure state lacks what the optimizer's own kahan() carries. To keep it, end the chain with kahan().",
            stacklevel=3,
        )
    for stage, part in state.items():
        for name, entry in part.get("shared", {}).items():
            entry.copy_(holdings.shared[stage][name])
        for name in part.get("metrics", {}).keys() & metrics.keys():
            part["metrics"][name].copy_(metrics[name])
    return state


def as_checkpoint(
    state: TreeState, tx: Transform, trained: list[Trained], maker: EntryMaker, holdings: Holdings, own: dict[str, Any]
) -> dict[str, Any]:
    """The optimizer's `own` checkpoint with that state in it, so that loading checks everything."""
    _refuse_shards(trained)
    state = checked_state(tx._resolved, state, {each.name: each.route for each in trained})
    positions, own["state"] = {param: at for at, param in enumerate(parameters(holdings.groups))}, {}
    for name, route, _, param in trained:
        keys = {(each.placed.name, each.name): key for key, each in maker.kept(name, route, param).items()}
        own["state"][positions[param]] = entries = {}
        for placed in (placed for placed in tx._resolved.stages_on(route) if placed.stage.init):
            given = upgraded(placed.stage, name, as_real(param.detach()), state[placed.name]["params"][name])
            for entry, tensor in given.items():
                key = keys.get((placed.name, entry), f"{placed.name}.{entry}")
                entries[key] = tensor.detach() if isinstance(tensor, torch.Tensor) else tensor
    header = own["param_groups"][0][OWN_KEY]
    header["shared"] = {stage: part["shared"] for stage, part in state.items() if "shared" in part}
    draws = {name: int(count) for name, count in header["shared"].pop(CHAIN, {}).items()}
    header["with_state"] = sum(map(bool, own["state"].values()))
    description = json.loads(header["chain"])
    skips = int(state[CHAIN]["metrics"].get("skipped_total", 0))
    steps = (each["step"] for part in state.values() for each in part.get("params", {}).values() if "step" in each)
    description["run"] = {"steps": max([0, *map(int, steps)]) + skips, "skips": skips, "latest": [], "draws": draws}
    header["chain"] = json.dumps(description)
    return own


def _refuse_shards(trained: list[Trained]) -> None:
    if any(is_dtensor(each.param) for each in trained):
        raise ValueError("A pure state holds whole tensors, but these parameters are DTensors. Use state_dict().")
