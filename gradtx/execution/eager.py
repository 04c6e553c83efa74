"""Steps the parameters in place by running the chain's own torch code.

Small tensors of one kind run as a batch, which saves launches. For large ones on the CPU, operations are deferred and
then run in slices, which saves memory and its traffic.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from gradtx.core.engine import Exchange, ParamInFlight, State, Step, StepHooks
from gradtx.core.hyperparameters import Scalar
from gradtx.core.invocation import Invocation, Result
from gradtx.core.numbers import HyperparameterValues
from gradtx.core.numerics import wide_scalar
from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.execution import slicing
from gradtx.execution.deferred import Notebook
from gradtx.execution.deferring import Deferrer
from gradtx.execution.eager_writes import Writes
from gradtx.execution.program import Level
from gradtx.tensors.parameters import ParameterSet, StateSpec, StepTensors, TrackedParam
from gradtx.tensors.vmapping import Watcher, loops_allowed
from gradtx.torch_internals import Batching

LEAST_BATCH = 8  # Tensors.


class _Hooks(StepHooks):
    leaves_out_closed = True

    def __init__(self, exchange: Exchange | None) -> None:
        self._exchange = exchange
        self.deferrers: dict[ParamInFlight | None, Deferrer] = {}  # Of the large parameters.
        self.batching: Batching | None = None
        self.counts: dict[ParamInFlight, int] = {}  # Of the batches.

    def is_true(self, condition: Tensor) -> bool:
        return condition.is_cpu and bool(condition)

    def invoke(self, invocation: Invocation, own: ParamInFlight | None) -> Result:
        if deferrer := self.deferrers.get(own):
            return deferrer.run(invocation)
        if own not in self.counts:
            return invocation.run()
        with Watcher() as watcher, loops_allowed():
            result = invocation.run()
        if watcher.failure:
            raise RuntimeError(f"{invocation.stage} caught an error that only one of a batch may have had.")
        return result

    def combine(self, operation: str, values: list[tuple[ParamInFlight, Tensor]]) -> Tensor:
        if not self.counts:
            return super().combine(operation, values)
        joined = torch.cat([self.stacked(own, value) for own, value in values])
        return joined.sum() if operation == "sum" else joined.amax()

    def stacked(self, own: ParamInFlight, value: Tensor) -> Tensor:
        """With a first dimension for the batch, which may be of one."""
        return self.batching.stacked(value, self.counts[own]) if self.batching and own in self.counts else value[None]

    def apart(self, own: ParamInFlight, value: Tensor) -> Sequence[Tensor]:
        return self.stacked(own, value).unbind() if own in self.counts else (value,)

    def exchange(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        return self._exchange(operations, values) if self._exchange else values


class EagerProgram:
    def __init__(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        metrics: list[str],
        inputs: Sequence[str],
        exchange: Exchange | None,
        reason: str,
    ) -> None:
        self.resolved, self.parameters, self.metrics = resolved, parameters, metrics
        self.inputs, self.reason = inputs, reason
        self._hooks, self._slicer = _Hooks(exchange), slicing.Slicer()
        # A codec's noise takes whole tensors.
        self._deferring = {each.name for each in resolved.stages if not (each.stage.codec or each.stage.watch)}
        self._may_defer = parameters.device.type == "cpu" and not parameters.why_eager
        self._may_defer &= any(map(_is_large, parameters.members))
        # An exchange that was made could not be repeated after a batch has failed.
        self._may_batch = exchange is None and not parameters.why_eager
        # A batch of matmuls rounds otherwise than its members do alone, and has one answer to whether a rule is due.
        rules = [rule for placed in resolved.stages for rule in placed.stage.rules]
        self._may_batch &= not any(rule.in_buckets or rule.is_periodic for rule in rules)

    def metric_positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.metrics)}

    def explain(self, earlier_collectives: int = 0) -> str:
        return f"Fallback: the whole chain runs eagerly, because {self.reason}"

    def show(self, level: Level) -> str:
        return f"There is no {level}. {self.explain()}"

    @contextmanager
    def prepare(self, tensors: StepTensors, numbers: Sequence[Scalar]) -> Iterator[Callable[[], Tensor]]:
        members, write, notebooks = self.parameters.members, None, list[Notebook]()
        if self._may_batch and len(batches := self._batches(tensors)) < len(members):
            try:
                write = self._prepare(tensors, numbers, batches, Batching(), notebooks)
            except Exception:  # A rule may draw random numbers or read a value. A real fault shows again below.
                self._may_batch = False
        write = write or self._prepare(tensors, numbers, [[member] for member in members], None, notebooks)
        for notebook in notebooks:  # Only now, when the step itself holds no deferred tensor.
            notebook.close()
        yield write

    def _batches(self, tensors: StepTensors) -> list[list[TrackedParam]]:
        """In the parameters' order, as far as batches allow."""
        kinds: dict[object, list[TrackedParam]] = {}
        for member in self.parameters.members:
            has_gradient = tensors.grads[member.param.position] is not None
            is_complex = tensors.written[member.param.position].is_complex()
            kind = member.group, member.param.shape, member.param.dtype, member.grad_dtype, has_gradient, is_complex
            kinds.setdefault((kind, member.entry_shapes, repr(member.specs)), []).append(member)
        batches = []
        for members in kinds.values():
            most = slicing.SLICE // _size(members[0])
            size = most if min(most, len(members)) >= LEAST_BATCH else 1
            batches += [members[start : start + size] for start in range(0, len(members), size)]
        return sorted(batches, key=lambda batch: batch[0].param.position)

    def _prepare(
        self,
        tensors: StepTensors,
        numbers: Sequence[Scalar],
        batches: list[list[TrackedParam]],
        batching: Batching | None,
        notebooks: list[Notebook],
    ) -> Callable[[], Tensor]:
        resolved, device, first_input = self.resolved, self.parameters.device, len(numbers) - len(self.inputs)
        hooks, written = self._hooks, tensors.written
        defers = self._may_defer and not torch.is_inference_mode_enabled()
        changing = {each.untyped_storage() for each in written if defers}

        @cache
        def hyperparameters(group: int, route: Route, device: torch.device) -> HyperparameterValues:
            row = resolved.group_row
            own = numbers[group * row.width : (group + 1) * row.width]
            return row.values(resolved.hyperparameters_on(route), own, device)

        def joined(some: list[Tensor]) -> Tensor:
            return batching.batched(torch.stack(some)) if batching and len(some) > 1 else some[0]

        def in_flight_of(batch: list[TrackedParam]) -> ParamInFlight:
            first = batch[0]
            # Without its Python attributes, which a traced rule cannot see either.
            param = joined([as_real(written[each.param.position].detach()) for each in batch])
            grads = [as_real(grad) for each in batch if (grad := tensors.grads[each.param.position]) is not None]
            state = {
                stage: {name: joined([written[each.state[stage][name].position] for each in batch]) for name in names}
                for stage, names in first.state.items()
            }
            grad, given = joined(grads) if grads else None, hyperparameters(first.group, first.route, param.device)
            own = ParamInFlight(first.name, first.route, param, grad, state, first.specs, given)
            if defers and _is_large(first):
                notebooks.append(Notebook(self._slicer))
                hooks.deferrers[own] = Deferrer(notebooks[-1], changing, self._deferring)
                hooks.deferrers[own].take_in(own)
            return own

        shared = state_of(self.parameters.shared, written)
        step = Step(hooks, device, shared, resolved.shared_values(numbers[:first_input], device))
        inputs = {
            name: wide_scalar(value, device) for name, value in zip(self.inputs, numbers[first_input:], strict=True)
        }
        writes, values = Writes(self._slicer), Entries()
        try:
            with batching or nullcontext():
                in_flight = list(map(in_flight_of, batches))
                before = [own.state for own in in_flight]
                hooks.batching = batching
                hooks.counts = {own: len(each) for own, each in zip(in_flight, batches, strict=True) if len(each) > 1}
                step.run(resolved, in_flight, inputs)
                for own, batch, old in zip(in_flight, batches, before, strict=True):
                    entries, updates = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
                    for stage, name in _changed(old, own.state):
                        targets = (written[each.state[stage][name].position] for each in batch)
                        entries += zip(targets, hooks.apart(own, own.state[stage][name]), strict=True)
                    if own.update is not None:
                        targets = (as_real(written[each.param.position].detach()) for each in batch)
                        updates += zip(targets, hooks.apart(own, own.update), strict=True)
                    writes.add(entries, updates)
                    for template, value in own.metrics.items():
                        names = (template.replace("{}", each.name, 1) for each in batch)
                        values.update(zip(names, hooks.apart(own, value.to(device)), strict=True))
        finally:
            hooks.batching, hooks.counts, hooks.deferrers = None, {}, {}
        writes.add((shared[stage][name], step.shared[stage][name]) for stage, name in _changed(shared, step.shared))
        writes.copy_views()
        values, zero = step.metrics | values, wide_scalar(0.0, device)
        metrics = torch.stack([*(values.get(name, zero) for name in self.metrics), zero])
        return partial(_write, writes, metrics.to(self.parameters.metric_dtype))


def _is_large(member: TrackedParam) -> bool:
    return _size(member) > 2 * slicing.SLICE


def _size(member: TrackedParam) -> int:
    return math.prod(member.param.shape)


def _changed(old: State, new: State) -> list[tuple[str, str]]:
    return [(stage, name) for stage in old for name, entry in old[stage].items() if new[stage][name] is not entry]


def state_of(spec: StateSpec, written: Sequence[Tensor]) -> State:
    return {stage: {name: written[each.position] for name, each in entries.items()} for stage, entries in spec.items()}


def _write(writes: Writes, metrics: Tensor) -> Tensor:
    writes.write()
    return metrics
