"""One portion of a step inside backward: some of the parameters, with a tracker and a program of their own."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.devices import moved, without_autocast
from gradtx.core.hyperparameters import Scalar
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.metrics import MetricLister, Metrics
from gradtx.execution.stepper import Stepper
from gradtx.execution.tensor_inputs import Inputs
from gradtx.tensors.parameters import ParameterSet, Role
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.tracking import Holdings, ParamTracker


class Start(NamedTuple):
    """What is settled when the first gradient of a step arrives."""

    holdings: Holdings
    parameters: ParameterSet
    params: list[Tensor]  # The tracked ones.
    scalars: list[Scalar]
    inputs: Inputs


class Portion:
    def __init__(
        self, resolved: ResolvedChain, members: list[int], shared_role: Role, maker: EntryMaker, whole: Stepper
    ) -> None:
        """`members` are positions among the tracked parameters. `whole` is the optimizer's own stepper."""
        self.resolved, self.members = resolved, sorted(members)
        self.stepper = Stepper(whole.compile, host_copies=whole.host_copies)
        self._tracker, self._shared_role = ParamTracker(resolved, whole.compile is not False, maker), shared_role
        self._described: tuple[ParameterSet, ParameterSet] | None = None  # By the tracker, and for the stepper.
        self._listed = MetricLister()

    def run(self, start: Start, more_inputs: dict[str, Tensor]) -> Metrics:
        """Step the members. The metrics lie in the order of their names, whatever program has made them."""
        self.stepper.require_whole()
        tracked, tensors = self._tracker.read(self._holdings(start))
        if self._described is None or self._described[0] is not tracked:
            shared = {slot._replace(role=self._shared_role): operand for slot, operand in tracked.shared.items()}
            self._described = tracked, dataclasses.replace(tracked, shared=shared, is_partial=True)
        parameters, inputs = self._described[1], {**start.inputs, **more_inputs}
        self.stepper.collectives.start_step(parameters, tensors.grads)
        with without_autocast(*parameters.devices):
            metrics = self._listed(self.stepper.step(self.resolved, parameters, tensors, start.scalars, inputs))
        return Metrics(metrics.positions, moved(metrics.vector, start.parameters.metric_device))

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


class MetricJoiner:
    """Makes one step's metrics of those of its portions."""

    def __init__(self, names: list[str], reports: dict[Portion, list[Metrics]]) -> None:
        """Of the metrics that all portions have, the last portion's count."""
        self.portions = list(reports)
        found = {name: at for at, name in enumerate(name for runs in reports.values() for name in runs[0])}
        self._positions = {name: found[name] for name in names}

    def join(self, reports: dict[Portion, list[Metrics]], dtype: torch.dtype) -> Metrics:
        # A parameter's metrics are 0 in the runs that it had no gradient for.
        runs = ([run.vector for run in reports[each]] for each in self.portions)
        return Metrics(self._positions, torch.cat([sum(others, start=first) for first, *others in runs]).to(dtype))
