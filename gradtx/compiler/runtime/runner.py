"""Runs a planned step on real tensors, in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.ir.nodes import (
    SHARED,
    Reduce,
    Stored,
)
from gradtx.compiler.ir.printing import print_graph
from gradtx.compiler.planning.planner import Kernel, Plan, Round, bodies
from gradtx.compiler.planning.printing import print_plan
from gradtx.compiler.runtime.backend import Backend, Launch, Launches
from gradtx.compiler.runtime.explaining import explain
from gradtx.compiler.runtime.operands import Operands
from gradtx.compiler.runtime.torch_calls import TorchCalls
from gradtx.compiler.runtime.workspace import Geometry, Workspace
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import ParameterSet, StepTensors


class Runner:
    """A plan with its kernels and its memory. It is a `Program`."""

    def __init__(
        self, plan: Plan, geometry: list[Geometry], backend: Backend, parameters: ParameterSet, collectives: Collectives
    ) -> None:
        self.plan, self.backend, self.device = plan, backend, parameters.device
        self._members = list(map(plan.step.members_of, range(len(plan.step.families))))
        self.workspace = Workspace(plan, geometry, self.device)
        needs_tensors = not backend.works_on_addresses or any(each.calls_a_rule for each in plan.rounds)
        self._operands = Operands(self.workspace, parameters, needs_tensors or bool(plan.opaque_stores))
        self._calls = TorchCalls(self.workspace, self._operands, collectives)
        self._collective_count = len(plan.step.exchanges) + self._calls.gathers
        launches = backend.launches(self.workspace)
        self._launch_count = sum(map(len, launches.values()))
        by_round = [self._round_actions(each, launches, collectives) for each in plan.rounds]
        first_write = next(
            (index for index, each in enumerate(plan.rounds) if any(map(_writes, each.kernels))), len(by_round)
        )
        self._reading, self._writing = (
            [action for actions in some for action in actions]
            for some in (by_round[:first_write], by_round[first_write:])
        )

    def metric_positions(self) -> dict[str, int]:
        positions = {}
        for node, start in self.workspace.metric_starts.items():
            if node.family == SHARED:
                positions[node.name] = start
                continue
            for position, member in enumerate(self._members[node.family], start):
                positions[node.name.replace("{}", member.name, 1)] = position
        return positions

    def show(self, level: Literal["graph", "plan", "source"]) -> str:
        if level == "source":
            return self.backend.source()
        return print_graph(self.plan.step) if level == "graph" else print_plan(self.plan)

    def explain(self, earlier_collectives: int) -> str:
        counts = self._launch_count, self._collective_count + earlier_collectives
        return explain(self.workspace, self.backend, *counts, self._operands.copied_names())

    @contextmanager
    def prepare(self, tensors: StepTensors, numbers: Sequence[float | Tensor]) -> Iterator[Callable[[], Tensor]]:
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                copies = self._operands.bind(tensors)
                self.workspace.set_numbers(numbers)
                self.workspace.send()
                self._calls.written = tensors.written
                for action in self._reading:
                    action()
                yield partial(self._write, tensors, copies)
        finally:
            self._calls.release()
            self._operands.release()

    def _write(self, tensors: StepTensors, copies: list[Any]) -> Tensor:
        # Autograd must still notice a graph that used the old values.
        tensors.bump_versions(self._operands.version_pairs)
        for action in self._writing:
            action()
        for old, new in self._calls.opaque_writes():
            old.copy_(new)
        self._operands.copy_back(tensors, copies)
        return self.workspace.metrics.clone()

    def _round_actions(self, each: Round, launches: Launches, collectives: Collectives) -> list[Launch]:
        actions: list[Launch] = []
        if temporaries := self._calls.temporaries(each):
            actions += [partial(self._calls.allocate, temporaries), self.workspace.send]
        actions += [launch for step in (*each.kernels, each) for launch in launches.get(step, ())]
        actions += self._all_reduces(each, collectives)
        actions += [partial(self._calls.call, call) for call in each.calls]
        if each.calls_a_rule:
            actions.append(self.workspace.send)
        return actions

    def _all_reduces(self, each: Round, collectives: Collectives) -> list[Launch]:
        """One for each group of ranks, over every reduction of the round that its shards split."""
        positions: dict[dist.ProcessGroup, dict[str, list[int]]] = {}
        for node in each.reductions:
            if not isinstance(node, Reduce) or node.family == SHARED:
                continue
            is_flat = self.plan.step.families[node.family].is_flat
            over = None if is_flat else node.over
            start = self.workspace.reduced_starts[node]
            for member, size in zip(
                self._members[node.family], self.workspace.sizes(node.family, node.axes), strict=True
            ):
                for group in member.shards.groups(over) if member.shards else ():
                    positions.setdefault(group, {"sum": [], "max": []})[node.combination] += range(start, start + size)
                start += size
        self._collective_count += len(positions)
        upload, reduced = partial(self.workspace.upload, dtype=torch.int64), self.workspace.reduced
        return [
            partial(_all_reduce, collectives, group, reduced, *map(upload, by_operation.values()))
            for group, by_operation in positions.items()
        ]


def _all_reduce(
    collectives: Collectives, group: dist.ProcessGroup, reduced: Tensor, sums: Tensor, maxima: Tensor
) -> None:
    if maxima.numel():
        reduced[sums], reduced[maxima] = collectives.sums_and_maxima(group, reduced[sums], reduced[maxima])
    else:  # The usual case, in fewer operations.
        reduced.index_copy_(0, sums, collectives.all_reduce(group, reduced.index_select(0, sums)))


def _writes(kernel: Kernel) -> bool:
    return any(isinstance(target, Stored) for body in bodies(kernel) for target, _ in body.stores)
