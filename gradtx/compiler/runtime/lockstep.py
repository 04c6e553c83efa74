"""Runs the plans of a step's devices side by side, and joins their totals and their metrics.

As ranks do, every device takes the decisions of the whole step for itself, from the same totals and shared state.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from gradtx.compiler.runtime.runner import OwnTotals, Run, Runner
from gradtx.core import devices
from gradtx.core.engine import AllReduce
from gradtx.tensors import counts
from gradtx.tensors.memory import address, nowhere
from gradtx.tensors.parameters import ParameterSet, StepTensors


class _Progress:
    """How far one runner has come."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.device = run, device
        self.totals: OwnTotals | None = None  # If it waits for others' parts of them.
        self.metrics: Tensor | None = None  # Once it has ended.

    def advance(self, joined: Sequence[Tensor] | None = None) -> None:
        with devices.current(self.device):
            try:
                self.totals = next(self.run) if joined is None else self.run.send(joined)
            except StopIteration as end:
                self.totals, self.metrics = None, end.value


class Lockstep:
    """A `Program`, with a runner for each device."""

    def __init__(self, runners: list[Runner], parameters: ParameterSet, all_reduce_totals: AllReduce | None) -> None:
        """`all_reduce_totals` combines totals further, with other ranks."""
        self.runners, self._parameters, self._all_reduce_totals = runners, parameters, all_reduce_totals

    def metric_positions(self) -> dict[str, int]:
        """Of the metrics that all runners have, the first one's count."""
        positions, start = dict[str, int](), 0
        for runner in self.runners:
            positions = {name: start + at for name, at in runner.metric_positions().items()} | positions
            start += len(runner.workspace.metrics)
        return positions

    def show(self, level: Literal["graph", "plan", "loops", "source"]) -> str:
        return "\n\n".join(dict.fromkeys(runner.show(level) for runner in self.runners))

    def explain(self, earlier_collectives: int) -> str:
        first, *others = self.runners
        earlier_collectives += len(first.plan.step.all_reduces) if self._all_reduce_totals else 0
        return "\n".join([first.explain(earlier_collectives), *(runner.explain(0) for runner in others)])

    def why_not_captured(self, tensors: StepTensors) -> str | None:
        return self.runners[0].why_not_captured(tensors)

    @contextmanager
    def prepare(self, tensors: StepTensors, scalars: Sequence[float | Tensor]) -> Iterator[Callable[[], Tensor]]:
        runs = [
            _Progress(each.run(self._tensors_on(each.device, tensors), scalars), each.device) for each in self.runners
        ]
        try:
            for each in runs:
                each.advance()
            while all(each.totals for each in runs):
                self._join(runs)
            yield partial(self._write, runs)
        finally:
            for each in runs:
                each.run.close()

    def _write(self, runs: list[_Progress]) -> Tensor:
        while any(each.metrics is None for each in runs):
            for each in (each for each in runs if each.totals is None and each.metrics is None):
                each.advance()
            while all(each.totals for each in runs):
                self._join(runs)
        vectors = [
            devices.moved(each.metrics, self._parameters.metric_device) for each in runs if each.metrics is not None
        ]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors)

    def _join(self, runs: list[_Progress]) -> None:
        parts = [each.totals for each in runs if each.totals]
        operations, joined = parts[0].operations, parts[0].values
        if len(parts) > 1:
            rows = torch.stack(
                [devices.moved(torch.stack(each.values), self._parameters.metric_device) for each in parts]
            )
            sums, maxima = rows.sum(0), rows.amax(0)
            joined = [(sums if each == "sum" else maxima)[at] for at, each in enumerate(operations)]
        vector = torch.stack(self._all_reduce_totals(list(operations), joined) if self._all_reduce_totals else joined)
        # The host is last, so that the devices have their work before it waits for them.
        for each in sorted(runs, key=lambda each: each.device == devices.HOST):
            each.advance(devices.moved(vector, each.device).unbind())

    def _tensors_on(self, device: torch.device, tensors: StepTensors) -> StepTensors:
        """With copies of the shared state, if that lies elsewhere."""
        parameters = self._parameters
        if device == parameters.device:
            return tensors
        written, addresses = list(tensors.written), tensors.addresses.clone()
        addresses[addresses == address(nowhere(parameters.device))] = address(nowhere(device))
        for at in (operand.tensor.position for operand in parameters.shared.values()):
            entry, written[at] = written[at], devices.moved(written[at], device).contiguous()
            addresses[at] = address(written[at])
            if counts.is_count(entry.dtype, entry.shape):
                counts.remember([written[at]], partial(counts.on_host, [entry]))
        return tensors._replace(written=written, addresses=addresses)
