"""Sorts into buckets the members that are offloaded, and those that go through torch, each with a rank for it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch.distributed as dist

from gradtx.compiler.ir.nodes import SHARED, Call
from gradtx.compiler.ir.step import StepGraph
from gradtx.core.axes import Axes
from gradtx.core.devices import traits
from gradtx.tensors import staging
from gradtx.tensors.parameters import TrackedParam
from gradtx.tensors.rank_groups import RankGroup

# For each rank, with the opaque state. Muon's temporaries take about 16 bytes for each.
BUCKET_ELEMENTS = 1 << 21
# That suits a CPU's cache. An accelerator would be left waiting for Python, so it is given 1 GiB. The size may not
# depend on the free memory, because ranks must agree on it.
_ACCELERATOR_FACTOR = 32


@dataclass(eq=False)
class Bucket:
    family: int
    members: list[int]  # Positions in the family, in the order of their owners.
    rank_group: RankGroup  # The ranks that share the work. It is empty if there is nobody to share with.
    owners: list[int]  # Of each member, as positions in the rank group.
    local_axes: Axes = ()  # Along these, each rank works on its own slice.


def buckets_of(step: StepGraph, calls: list[Call], replicas: dist.ProcessGroup | None) -> list[Bucket]:
    """The largest come first, so that a lack of memory shows before anything is written."""
    sized: list[tuple[int, int, Bucket]] = []
    for family in dict.fromkeys(call.family for call in calls if call.family != SHARED):
        members, alike = step.members_of(family), defaultdict(list)
        own_calls = [call for call in calls if call.family == family]
        for position, member in enumerate(members):
            alike[member.param.shape, member.shards, member.owner is not None].append(position)
        for (shape, shards, have_owners), positions in alike.items():
            local_axes, like = () if have_owners else _batch_axes(own_calls, len(shape)), members[positions[0]]
            rank_group, elements = RankGroup.of(shards, local_axes, replicas), _elements(like)
            room = BUCKET_ELEMENTS * (_ACCELERATOR_FACTOR if traits(like.param.device).is_accelerator else 1)
            capacity = rank_group.size * max(1, room // elements)
            for first in range(0, len(positions), capacity):
                own = sorted((members[each].owner or 0, each) for each in positions[first : first + capacity])
                owners = [owner for owner, _ in own if have_owners]
                bucket = Bucket(family, [each for _, each in own], rank_group, owners, local_axes)
                sized.append((elements * len(bucket.members), _cost(shape, local_axes), bucket))
    sized.sort(key=lambda each: -each[0])
    _choose_owners([each[1:] for each in sorted(sized, key=lambda each: -each[1])])
    shared = [Bucket(SHARED, [0], RankGroup(()), [0])] * any(call.family == SHARED for call in calls)
    return [*shared, *(bucket for _, _, bucket in sized)]


def staged_buckets(step: StepGraph, family: int) -> list[Bucket]:
    """Each bucket's gradients fit into one pinned buffer, or it has one member. All ranks must make the same."""
    buckets: list[Bucket] = []
    used = 0
    for position, member in enumerate(step.members_of(family)):
        size = staging.room_for(math.prod(member.param.shape), member.grad_dtype)
        if not buckets or used + size > staging.BUFFER_BYTES:
            buckets.append(Bucket(family, [], RankGroup(()), []))
            used = 0
        buckets[-1].members.append(position)
        used += size
    return buckets


def _choose_owners(costed: list[tuple[int, Bucket]]) -> None:
    """Ranks wait for each other after a bucket, so all get equally many. The rest go to those with the least so far."""
    loads: dict[RankGroup, list[int]] = {}
    for cost, bucket in costed:
        ranks = range(bucket.rank_group.size)
        load = loads.setdefault(bucket.rank_group, [0 for _ in ranks])
        each, rest = divmod(len(bucket.members), len(ranks))
        bucket.owners = bucket.owners or sorted([*ranks] * each + sorted(ranks, key=load.__getitem__)[:rest])
        for owner in bucket.owners:
            load[owner] += cost


def _cost(shape: tuple[int, ...], batch_axes: Axes) -> int:
    """Of a step of the Newton-Schulz iteration, which serves as a guess for any rule."""
    rest = shape[len(batch_axes) :]
    short, long = sorted([math.prod(rest[:1]), math.prod(rest[1:])])
    return math.prod(shape[: len(batch_axes)]) * short * short * (2 * long + short)


def _elements(member: TrackedParam) -> int:
    opaque = [tensor.shape for tensor, spec in member.slots.values() if spec.dims is None]
    return sum(map(math.prod, [member.param.shape, *opaque]))


def _batch_axes(calls: list[Call], rank: int) -> Axes:
    """All but the last two, if every call allows it, and gives nothing that spans them."""
    axes = tuple(range(rank - 2))
    leading = tuple((axis,) for axis in axes)

    def is_sliceable(call: Call) -> bool:
        spanning = [*call.outputs, *(dims for dims in call.inputs if dims != ())]
        return call.batch_dims and all(dims is not None and dims[: len(axes)] == leading for dims in spanning)

    return axes if all(map(is_sliceable, calls)) else ()
