"""Puts a plan's launches, collectives and calls in the order in which a step makes them."""

import itertools
from functools import partial
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.ir.nodes import SHARED, Call, Reduce, Stored
from gradtx.compiler.planning.buckets import Bucket
from gradtx.compiler.planning.planner import Kernel, Round, ScalarKernel, bodies
from gradtx.compiler.runtime.backend import Backend, Launch
from gradtx.compiler.runtime.torch_calls import TorchCalls
from gradtx.tensors.collectives import Collectives

Action: TypeAlias = Launch | Call  # At a call the step pauses, to join its totals with others.


class LaunchOrder:
    """The actions that only read, and then those from the first write on."""

    def __init__(self, calls: TorchCalls, backend: Backend, collectives: Collectives) -> None:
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
        for each in self._plan.rounds:
            if streamed and each is streamed[0]:
                self._stream(streamed)
            self._round(each)

    def _round(self, each: Round) -> None:
        """All of it, or what streaming has left of it."""
        buckets = self._whole if each.is_streamed else self._plan.buckets
        if each.is_writing:
            self._actions = self.writing
        self._allocate(each, buckets)
        for kernel in each.kernels:
            self._launch(kernel, None)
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
        self._actions = parts[0]
        for each in rounds:
            if each.is_writing:
                self._actions = parts[2]
            self._allocate(each, [bucket])
            for kernel in each.kernels:
                if not isinstance(kernel, ScalarKernel):
                    self._launch(kernel, bucket)
                elif _only_prepares(kernel) and self._follows_a_call(kernel, bucket.family):
                    self._launch(kernel, None)
            self._fold(each, bucket)
            for call in (call for call in each.calls if call.family == bucket.family):
                self._actions.append(partial(self._calls.start, call, bucket))
                self._actions = parts[1]
                self._actions += [partial(self._calls.finish, call, bucket), *self._resend]
        self._actions += [partial(self._calls.write_opaque, bucket), partial(self._calls.free, bucket)]
        return parts

    def _follows_a_call(self, kernel: ScalarKernel, family: int) -> bool:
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
