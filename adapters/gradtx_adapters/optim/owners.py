"""Keeps a sharded parameter's preconditioners whole on one rank, its owner, so that no step has to send them.

The other ranks have empty tensors in their place. For a checkpoint they become DTensors again, until the next step.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.tensors.parameters import can_stay_with_owner
from gradtx.tensors.rank_groups import RankGroup
from gradtx.tensors.sharding import Shards, is_dtensor, whole
from gradtx_adapters.optim.entries import OWNER, KeptEntry


def keys_for_owner(kept: dict[str, KeptEntry], shards: Shards | None) -> list[str]:
    """There are none if `eval()` would need one of them, since that is no collective."""
    if shards is None or shards.mesh.size() == 1:
        return []
    keys = [key for key, own in kept.items() if can_stay_with_owner(own.spec, own.shape)]
    return [] if any(kept[key].placed.stage.eval_weights for key in keys) else keys


def in_turn(kinds: Iterable[object]) -> list[int]:
    """A turn for each parameter. Those of one kind get turns in a row, so that every bucket is shared evenly."""
    by_kind = defaultdict(list)
    for position, kind in enumerate(kinds):
        by_kind[kind].append(position)
    order = list(itertools.chain.from_iterable(by_kind.values()))
    return sorted(range(len(order)), key=order.__getitem__)


def hand_over(state: dict[str, Any], keys: list[str], shards: Shards, turn: int) -> None:
    """All ranks must call it."""
    ranks = RankGroup.of(shards, (), None)
    owner = state.setdefault(OWNER, turn % ranks.size)
    for key in (key for key in keys if is_dtensor(state[key])):
        entry, device = whole(state[key]), state[key].device
        state[key] = entry.to(device, copy=True) if owner == ranks.position else entry.new_empty(0, device=device)


def return_to_shards(state: dict[str, Any], keys: list[str], kept: dict[str, KeptEntry], shards: Shards) -> None:
    """All ranks must call it."""
    ranks, owner = RankGroup.of(shards, (), None), state[OWNER]
    for key in (key for key in keys if not is_dtensor(state[key])):
        held, own = state[key], kept[key]
        entry = torch.empty(own.shape, dtype=held.dtype, device=shards.mesh.device_type)
        _broadcast(entry.copy_(held) if owner == ranks.position else entry, ranks, owner)
        rows = shards.of_entry(own.spec.dims, own.shape)
        assert rows is not None
        state[key] = rows.distribute(entry).to(held.device, copy=True)
    del state[OWNER]


def _broadcast(entry: Tensor, ranks: RankGroup, source: int) -> None:
    for hop in reversed(ranks.hops):
        source, coordinate = divmod(source, hop.size)
        dist.broadcast(entry, group=hop.group, group_src=coordinate)
