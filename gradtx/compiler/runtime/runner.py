"""Runs a planned step on real tensors, in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.ir.graph import SHARED, STORED
from gradtx.compiler.planning.planner import Kernel, Pass, Plan, bodies
from gradtx.compiler.runtime.backend import Backend, Launch, Launches
from gradtx.compiler.runtime.explaining import explain
from gradtx.compiler.runtime.fallbacks import Fallbacks
from gradtx.compiler.runtime.operands import Operands
from gradtx.compiler.runtime.workspace import Workspace, geometry_of
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import ParameterSet, StepTensors


class Runner:
    """A plan with its kernels and its memory. It is a `Program`."""

    def __init__(
        self, plan: Plan, backend: Backend, parameters: ParameterSet, collectives: Collectives, row: int, inputs: int
    ) -> None:
        """`row` is the number of hyperparameters for each group."""
        self.plan, self.backend, self.device, groups = plan, backend, parameters.device, parameters.group_count
        families = plan.trace.families
        self._members = [[plan.trace.members[position] for position in family.members] for family in families]
        geometry = geometry_of(plan.trace, groups)
        self.workspace = Workspace(plan, geometry, self.device, row, row * (groups + 1) + inputs)
        needs_tensors = not backend.works_on_addresses or any(each.has_fallback for each in plan.passes)
        self._operands = Operands(self.workspace, parameters, needs_tensors or bool(plan.boxed_stores))
        self._fallbacks = Fallbacks(self.workspace, self._operands, collectives)
        self._collective_count = len(plan.trace.exchanges)
        launches = backend.launches(self.workspace)
        self._launch_count = sum(map(len, launches.values()))
        by_pass = [self._pass_actions(each, launches, collectives) for each in plan.passes]
        first_write = next(
            (index for index, each in enumerate(plan.passes) if any(map(_writes, each.kernels))), len(by_pass)
        )
        self._reading, self._writing = (
            [action for actions in some for action in actions]
            for some in (by_pass[:first_write], by_pass[first_write:])
        )

    def metric_positions(self) -> dict[str, int]:
        positions = {}
        for node, start in self.workspace.metric_starts.items():
            if node.family == SHARED:
                positions[node.attr] = start
                continue
            for position, member in enumerate(self._members[node.family], start):
                positions[node.attr.replace("{}", member.name, 1)] = position
        return positions

    def explain(self) -> str:
        counts = self._launch_count, self._collective_count
        return explain(self.workspace, self.backend, *counts, self._operands.copied_names())

    @contextmanager
    def prepare(self, tensors: StepTensors, numbers: Sequence[float | Tensor]) -> Iterator[Callable[[], Tensor]]:
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                copies = self._operands.bind(tensors)
                self.workspace.set_numbers(numbers)
                self.workspace.send()
                self._fallbacks.written = tensors.written
                for action in self._reading:
                    action()
                yield partial(self._write, tensors, copies)
        finally:
            self._fallbacks.release()
            self._operands.release()

    def _write(self, tensors: StepTensors, copies: list[Any]) -> Tensor:
        # Autograd must still notice a graph that used the old values.
        tensors.bump_versions(self._operands.version_pairs)
        for action in self._writing:
            action()
        for old, new in self._fallbacks.boxed_writes():
            old.copy_(new)
        self._operands.copy_back(tensors, copies)
        return self.workspace.metrics.clone()

    def _pass_actions(self, each: Pass, launches: Launches, collectives: Collectives) -> list[Launch]:
        actions: list[Launch] = []
        if temporaries := self._fallbacks.temporaries(each):
            actions += [partial(self._fallbacks.allocate, temporaries), self.workspace.send]
        actions += [launch for step in (*each.kernels, each) for launch in launches.get(step, ())]
        actions += self._all_reduces(each, collectives)
        actions += [partial(self._fallbacks.call, call) for call in each.calls]
        if each.has_fallback:
            actions.append(self.workspace.send)
        return actions

    def _all_reduces(self, each: Pass, collectives: Collectives) -> list[Launch]:
        """One for each group of ranks, over every reduction of the pass that its shards split."""
        positions: dict[dist.ProcessGroup, dict[str, list[int]]] = {}
        for node in each.reductions:
            if node.op != "reduce" or node.family == SHARED:
                continue
            is_flat = self.plan.trace.families[node.family].is_flat
            over = None if is_flat else [axis for axis in node.attr[1] if axis not in node.axes]
            start = self.workspace.reduced_starts[node]
            for member, size in zip(
                self._members[node.family], self.workspace.sizes(node.family, node.axes), strict=True
            ):
                for group in member.shards.groups(over) if member.shards else ():
                    positions.setdefault(group, {"sum": [], "max": []})[node.attr[0]] += range(start, start + size)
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
    else:
        reduced.index_copy_(0, sums, collectives.all_reduce(group, reduced.index_select(0, sums)))


def _writes(kernel: Kernel) -> bool:
    return any(target.op in STORED for body in bodies(kernel) for target, _ in body.stores)
