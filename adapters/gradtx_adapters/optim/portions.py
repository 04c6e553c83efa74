"""One portion of a step inside backward: some of the parameters, with a tracker and a program of their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.hyperparameters import Scalar
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.metrics import MetricLister, Metrics
from gradtx.execution.stepper import Stepper
from gradtx.tensors.parameters import ParameterSet
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.tracking import Holdings, ParamTracker


class Start(NamedTuple):
    """What is settled when the first gradient of a step arrives."""

    holdings: Holdings
    parameters: ParameterSet
    params: list[Tensor]  # The tracked ones.
    numbers: list[Scalar]
    inputs: dict[str, Scalar]


class Portion:
    def __init__(self, resolved: ResolvedChain, members: list[int], maker: EntryMaker, compile: bool | None) -> None:
        """`members` are positions among the tracked parameters."""
        self.resolved, self.members, self.stepper = resolved, sorted(members), Stepper(compile, None, None)
        self.metric_names: list[str] = []  # From the first run on.
        self._tracker = ParamTracker(resolved, compile is not False, maker)
        self._listed = MetricLister()

    def run(self, start: Start, more_inputs: dict[str, Tensor]) -> Tensor:
        """Step the members, and give the metrics in the order of their names."""
        self.stepper.require_whole()
        parameters, tensors = self._tracker.read(self._holdings(start))
        self.stepper.collectives.start_step(parameters, tensors.grads)
        inputs = {**start.inputs, **more_inputs}
        self.stepper.step(self.resolved, parameters, tensors, start.numbers, inputs, on_write=lambda: None)
        metrics = self.stepper.metrics
        assert metrics is not None
        self.metric_names = self.metric_names or list(metrics)
        return self._listed(metrics)

    def _holdings(self, start: Start) -> Holdings:
        groups: list[Group] = [
            {"params": [], "param_names": [], "branch": group.get("branch", ())} for group in start.holdings.groups
        ]
        for position in self.members:
            member = start.parameters.tracked[position]
            groups[member.group]["params"].append(start.params[position])
            groups[member.group]["param_names"].append(member.name)
        state = {param: start.holdings.state[param] for group in groups for param in group["params"]}
        return Holdings(groups, state, start.holdings.shared, start.parameters.device)


def combined_parts(operations: dict[str, str], reports: list[Tensor]) -> dict[str, Tensor]:
    """The parts of the totals, from the metrics of every run of an early portion."""
    if not operations:
        return {}
    parts = torch.stack([each[: len(operations)] for each in reports])
    by_operation = {"sum": parts.sum(0), "max": parts.amax(0)}
    return {name: by_operation[operation][at] for at, (name, operation) in enumerate(operations.items())}


class MetricJoiner:
    """Makes one step's metrics of those of its portions."""

    def __init__(self, names: list[str], portions: list[Portion]) -> None:
        self.portions = portions
        found = {name: at for at, name in enumerate(name for each in portions for name in each.metric_names)}
        self._positions = {name: found[name] for name in names}

    def join(self, reports: dict[Portion, list[Tensor]], dtype: torch.dtype) -> Metrics:
        # A parameter's metrics are 0 in the runs that it had no gradient for.
        values = [sum(reports[each][1:], start=reports[each][0]) for each in self.portions]
        return Metrics(self._positions, torch.cat(values).to(dtype))
