"""Runs a planned step on real tensors, in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import (
    SHARED,
)
from gradtx.compiler.ir.printing import print_graph
from gradtx.compiler.planning.planner import Plan
from gradtx.compiler.planning.printing import print_plan
from gradtx.compiler.runtime.backend import Backend
from gradtx.compiler.runtime.explaining import explain
from gradtx.compiler.runtime.launch_order import LaunchOrder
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
        self._order = LaunchOrder(self._calls, backend.launches(self.workspace), collectives)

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
        collectives = earlier_collectives + self._order.all_reduce_count + len(self.plan.step.all_reduces)
        return explain(self._calls, self.backend, self._order.launch_count, collectives, self._operands.copied_names())

    @contextmanager
    def prepare(self, tensors: StepTensors, scalars: Sequence[float | Tensor]) -> Iterator[Callable[[], Tensor]]:
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                copies = self._operands.bind(tensors)
                self.workspace.set_scalars(scalars)
                self.workspace.send()
                self._calls.written = tensors.written
                self._calls.gates.start_step(self._calls.entry)
                for action in self._order.reading:
                    action()
                yield partial(self._write, tensors, copies)
        finally:
            self._calls.release()
            self._operands.release()

    def _write(self, tensors: StepTensors, copies: list[Any]) -> Tensor:
        # Autograd must still notice a graph that used the old values.
        tensors.bump_versions(self._operands.version_pairs)
        for action in self._order.writing:
            action()
        self._calls.gates.end_step(self._calls.entry)
        self._operands.copy_back(tensors, copies)
        return self.workspace.metrics.clone()
