"""Whole numbers about a parameter that kernels look up, so that one kernel serves every parameter and every rank."""

import math
from collections.abc import Callable

from gradtx.core.randomness import digest
from gradtx.tensors.parameters import TrackedParam


def _offset(member: TrackedParam, axis: int) -> int:
    return member.shards.offset(axis) if member.shards else 0


# Each takes a member and an axis.
FACTS: dict[str, Callable[[TrackedParam, int], int]] = {
    "name": lambda member, _: digest(member.name),
    "size": lambda member, axis: member.param.shape[axis],
    "offset": _offset,
    # Of this rank's elements, if the shards are laid end to end.
    "first index": lambda member, _: member.shards.first_index if member.shards else 0,
    # Of this rank's elements in the whole tensor, if only the rows are sharded.
    "first position": lambda member, _: _offset(member, 0) * math.prod(member.param.shape[1:]),
}
