"""Runs one device's plan on real tensors, in place."""

from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from gradtx.compiler.ir.nodes import SHARED, Call
from gradtx.compiler.ir.printing import print_graph
from gradtx.compiler.planning.planner import Plan
from gradtx.compiler.planning.printing import print_plan
from gradtx.compiler.runtime.backend import Backend
from gradtx.compiler.runtime.explaining import explain
from gradtx.compiler.runtime.launch_order import Action, LaunchOrder
from gradtx.compiler.runtime.measuring import Measurer
from gradtx.compiler.runtime.offloading import Traffic
from gradtx.compiler.runtime.operands import Operands
from gradtx.compiler.runtime.torch_calls import TorchCalls
from gradtx.compiler.runtime.workspace import Geometry, Workspace
from gradtx.compiler.scheduling.printing import print_loops
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import ParameterSet, StepTensors


class OwnTotals(NamedTuple):
    """One runner's parts of some totals."""

    operations: tuple[str, ...]
    values: list[Tensor]


# It pauses with its parts of totals, and is sent the joined ones. It pauses with None before its first write.
Run: TypeAlias = Generator[OwnTotals | None, Sequence[Tensor], Tensor]


class Runner:
    """A plan with its kernels and its memory."""

    def __init__(
        self,
        plan: Plan,
        geometry: list[Geometry],
        backend: Backend,
        parameters: ParameterSet,
        collectives: Collectives,
        measurers: list[Measurer],
    ) -> None:
        self._measurers = measurers
        self.plan, self.backend, self.device = plan, backend, parameters.device
        self._members = list(map(plan.step.members_of, range(len(plan.step.families))))
        self.workspace = Workspace(plan, geometry, self.device)
        needs_tensors = not backend.works_on_addresses or any(each.calls_a_rule for each in plan.rounds)
        self._operands = Operands(self.workspace, parameters, needs_tensors or bool(plan.opaque_stores))
        self._calls = TorchCalls(self.workspace, self._operands, collectives)
        self._traffic = Traffic(self.workspace, self._operands)
        self._order = LaunchOrder(self._calls, backend, collectives, self._traffic)

    def metric_positions(self) -> dict[str, int]:
        positions = {}
        for node, start in self.workspace.metric_starts.items():
            if node.family == SHARED:
                positions[node.name] = start
                continue
            for position, member in enumerate(self._members[node.family], start):
                positions[node.name.replace("{}", member.name, 1)] = position
        return positions

    def show(self, level: Literal["graph", "plan", "loops", "source"]) -> str:
        if level == "source":
            return self.backend.source()
        if level == "loops":
            return print_loops(self.plan)
        return print_graph(self.plan.step) if level == "graph" else print_plan(self.plan)

    def explain(self, earlier_collectives: int) -> str:
        collectives = earlier_collectives + self._order.all_reduce_count
        return explain(self._calls, self.backend, self._order.launch_count, collectives, self._operands.copied_names())

    def why_not_captured(self, tensors: StepTensors) -> str | None:
        return self._calls.why_not_captured(tensors.grads)

    def run(self, tensors: StepTensors, scalars: Sequence[float | Tensor]) -> Run:
        """It ends with the metrics."""
        try:
            copies = self._operands.bind(tensors)
            self.workspace.set_scalars(scalars)
            self.workspace.send()
            self._calls.written = tensors.written
            self._calls.gates.start_step(self._calls.entry)
            self._traffic.start(tensors, self._order.fetches)
            yield from self._act(self._order.reading, tensors)
            yield None
            # Autograd must still notice a graph that used the old values.
            tensors.bump_versions(self._operands.version_pairs)
            yield from self._act(self._order.writing, tensors)
            self._calls.gates.end_step(self._calls.entry)
            self._operands.copy_back(tensors, copies)
            return self.workspace.metrics.clone()
        finally:
            self._traffic.release()
            self._calls.release()
            self._operands.release()

    def _act(self, actions: list[Action], tensors: StepTensors) -> Generator[OwnTotals, Sequence[Tensor], None]:
        for action in actions:
            if isinstance(action, Call):
                self._calls.take_totals(action, (yield OwnTotals(action.operations, self._calls.own_totals(action))))
            elif isinstance(action, int):
                assert tensors.on_device is not None
                for measurer in (each for each in self._measurers if each.plan.rounds[action].kernels):
                    measurer.run(measurer.plan.rounds[action], self.workspace, tensors.on_device)
            else:
                action()
