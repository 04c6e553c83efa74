"""Puts a plan's launches, collectives and calls in the order in which a step makes them."""

import itertools
import math
from functools import partial
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.ir.nodes import SHARED, Call, Reduce, Stored
from gradtx.compiler.planning.buckets import Bucket
from gradtx.compiler.planning.offloading import needs_transfers
from gradtx.compiler.planning.planner import Kernel, Round, ScalarKernel, TileKernel, bodies
from gradtx.compiler.runtime.backend import Backend, Launch, TileRun
from gradtx.compiler.runtime.offloading import Fetch, Traffic
from gradtx.compiler.runtime.tiling import loop_extents
from gradtx.compiler.runtime.torch_calls import TorchCalls
from gradtx.tensors import staging
from gradtx.tensors.collectives import Collectives

# At a call the step pauses, to join its totals with others. A number stands for the devices' part of that round.
Action: TypeAlias = Launch | Call | int


class LaunchOrder:
    """The actions that only read, and then those from the first write on."""

    def __init__(self, calls: TorchCalls, backend: Backend, collectives: Collectives, traffic: Traffic) -> None:
        self._backend, self._traffic = backend, traffic
        self._calls, self._launches, self._collectives = calls, backend.launches(calls.workspace), collectives
        self._workspace, self._plan = calls.workspace, calls.plan
        # After new tensors have been bound.
        self._resend: list[Launch] = [self._workspace.send] * backend.works_on_addresses
        self._members = list(map(self._plan.step.members_of, range(len(self._plan.step.families))))
        self._starts = {
            node: list(itertools.accumulate(self._workspace.sizes(node.family, node.axes), initial=start))
            for node, start in self._workspace.reduced_starts.items()
        }
        self.reading: list[Action] = []
        self.writing: list[Action] = []
        self._actions = self.reading
        self.launch_count = self.all_reduce_count = 0
        self._whole = [each for each in self._plan.buckets if each.family not in self._plan.streamed_families]
        streamed = [each for each in self._plan.rounds if each.is_streamed]
        waiting = [
            Fetch(traffic, family, list(range(len(self._members[family]))))
            for family in self._plan.step.offloaded
            if family not in self._plan.staged
        ]
        self.reading += waiting
        for each in self._plan.rounds:
            if streamed and each is streamed[0]:
                self._stream(streamed)
            self._round(each)
        self.writing += [partial(traffic.finish, each) for each in waiting]
        self.fetches = [each for each in (*self.reading, *self.writing) if isinstance(each, Fetch)]

    def _round(self, each: Round) -> None:
        """All of it, or what streaming has left of it."""
        buckets = self._whole if each.is_streamed else self._plan.buckets
        if each.is_writing:
            self._actions = self.writing
        self._allocate(each, buckets)
        for kernel in each.kernels:
            self._launch(kernel, None)
        self._actions += [self._plan.rounds.index(each)] * bool(each.on_device)
        self._fold(each, None)
        for call in each.calls:
            if not call.stage:
                self._actions.append(call)
            own = [bucket for bucket in buckets if call.stage and bucket.family == call.family]
            starts: list[list[Action]] = [[partial(self._calls.start, call, bucket)] for bucket in own]
            finishes: list[list[Action]] = [[partial(self._calls.finish, call, bucket)] for bucket in own]
            self._actions += _overlapped(own, starts, finishes) + self._resend * bool(own)
        if each.is_writing:
            self._actions += [
                partial(self._calls.write_opaque, bucket) for bucket in buckets if self._plan.opaque_stores
            ]

    def _stream(self, rounds: list[Round]) -> None:
        # These run again once the buckets are done. Until then, their values that span the members mean nothing.
        for kernel in (kernel for each in rounds for kernel in each.kernels if _only_prepares(kernel)):
            self._launch(kernel, None)
        buckets = [each for each in self._plan.buckets if each not in self._whole]
        parts = [self._bucket(rounds, bucket) for bucket in buckets]
        first_write = parts[0][2][0]
        actions = _overlapped(buckets, [each[0] for each in parts], [each[1] + each[2] for each in parts])
        self.reading += actions[: actions.index(first_write)]
        self.writing += actions[actions.index(first_write) :]
        self._actions = self.writing

    def _bucket(self, rounds: list[Round], bucket: Bucket) -> tuple[list[Action], list[Action], list[Action]]:
        """Its actions up to the first wait for other ranks, those up to its writes, and the rest."""
        parts: tuple[list[Action], list[Action], list[Action]] = [], [], []
        has_calls = any(call.family == bucket.family for each in rounds for call in each.calls)
        self._actions = parts[not has_calls]
        for each in rounds:
            if each.is_writing:
                self._actions = parts[2]
            self._allocate(each, [bucket])
            for kernel in each.kernels:
                if not isinstance(kernel, ScalarKernel):
                    self._launch(kernel, bucket)
                elif _only_prepares(kernel) and self._is_late(kernel, bucket.family):
                    self._launch(kernel, None)
            self._fold(each, bucket)
            for call in (call for call in each.calls if call.family == bucket.family):
                self._actions.append(partial(self._calls.start, call, bucket))
                self._actions = parts[1]
                self._actions += [partial(self._calls.finish, call, bucket), *self._resend]
        self._actions += [partial(self._calls.write_opaque, bucket), partial(self._calls.free, bucket)]
        if bucket.family in self._plan.staged:
            fetch = Fetch(self._traffic, bucket.family, bucket.members, may_borrow=not has_calls)
            fetch.launch = None if has_calls else self._launch_to_cut(rounds, bucket)
            if fetch.launch:
                parts[2][parts[2].index(fetch.launch[0])] = fetch
            else:
                parts[not has_calls].insert(0, fetch)
            parts[2].append(partial(self._traffic.finish, fetch))
        return parts

    def _launch_to_cut(self, rounds: list[Round], bucket: Bucket) -> tuple[Launch, TileRun] | None:
        """A member that is too large for a buffer is stepped in pieces, if it takes only one pass, which writes."""
        tiles = [(each, kernel) for each in rounds for kernel in each.kernels if isinstance(kernel, TileKernel)]
        own = [pair for pair in tiles if pair[1].family == bucket.family and needs_transfers(bodies(pair[1]))]
        if len(bucket.members) > 1 or len(own) != 1 or not own[0][0].is_writing:
            return None
        kernel, member = own[0][1], bucket.members[0]
        (size,) = loop_extents(kernel, [self._workspace.extents[bucket.family][member]])
        room = staging.BUFFER_BYTES // self._members[bucket.family][member].grad_dtype.itemsize
        run = self._backend.tile_run(kernel, size) if math.prod(size) > room else None
        return (self._launches[kernel, bucket][0], run) if run and run.elements <= room else None

    def _is_late(self, kernel: ScalarKernel, family: int) -> bool:
        return family in kernel.bodies and not self._plan.late.isdisjoint(kernel.bodies[family].loads)

    def _allocate(self, each: Round, buckets: list[Bucket]) -> None:
        intermediates = {
            family: self._calls.intermediates(each, family) for family in {each.family for each in buckets}
        }
        if needing := [bucket for bucket in buckets if intermediates[bucket.family]]:
            self._actions += [partial(self._calls.allocate, intermediates[bucket.family], bucket) for bucket in needing]
            self._actions += self._resend

    def _launch(self, work: Kernel | Round, bucket: Bucket | None) -> None:
        launches = self._launches.get((work, bucket), [])
        self._actions += launches
        self.launch_count += len(launches)

    def _fold(self, each: Round, bucket: Bucket | None) -> None:
        """With one collective for each group of ranks, over every reduction that its shards split."""
        self._launch(each, bucket)
        positions: dict[dist.ProcessGroup, dict[str, list[int]]] = {}
        for node in each.reductions:
            if not isinstance(node, Reduce) or node.family == SHARED or (node in self._plan.streamed) != bool(bucket):
                continue
            members, starts = self._members[node.family], self._starts[node]
            over = None if self._plan.step.families[node.family].is_flat else node.over
            for member in range(len(members)) if bucket is None else bucket.members * (bucket.family == node.family):
                for group in shards.groups(over) if (shards := members[member].shards) else ():
                    by_operation = positions.setdefault(group, {"sum": [], "max": []})
                    by_operation[node.combination] += range(starts[member], starts[member + 1])
        self.all_reduce_count += len(positions)
        upload, reduced = partial(self._workspace.upload, dtype=torch.int64), self._workspace.reduced
        self._actions += [
            partial(_all_reduce, self._collectives, group, reduced, *map(upload, by_operation.values()))
            for group, by_operation in positions.items()
        ]


def _overlapped(buckets: list[Bucket], starts: list[list[Action]], rests: list[list[Action]]) -> list[Action]:
    """A bucket that has to travel starts before the one in front of it is computed."""
    actions: list[Action] = []
    for position, rest in enumerate(rests):
        if position == 0 or not buckets[position].rank_group.mesh:
            actions += starts[position]
        if position + 1 < len(buckets) and buckets[position + 1].rank_group.mesh:
            actions += starts[position + 1]
        actions += rest
    return actions


def _only_prepares(kernel: Kernel) -> bool:
    """Whether it computes scalars and changes no state, so that it can run any number of times."""
    targets = [target for body in bodies(kernel) for target, _ in body.stores]
    return isinstance(kernel, ScalarKernel) and not any(isinstance(target, Stored) for target in targets)


def _all_reduce(
    collectives: Collectives, group: dist.ProcessGroup, reduced: Tensor, sums: Tensor, maxima: Tensor
) -> None:
    if maxima.numel():
        reduced[sums], reduced[maxima] = collectives.sums_and_maxima(group, reduced[sums], reduced[maxima])
    else:  # The usual case, in fewer operations.
        reduced.index_copy_(0, sums, collectives.all_reduce(group, reduced.index_select(0, sums)))
