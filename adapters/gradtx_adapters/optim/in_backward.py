"""Steps the parameters while backward runs, a portion at a time, and frees their gradients.

The first step sorts the parameters into portions, in the order in which their gradients arrive. Later steps run each
portion when its last gradient is there, and whatever is left when backward ends.

Autograd has a thread for each device. A portion lies on one device, and during backward only that thread runs it.
"""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from gradtx import torch_internals
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.interrupts import signals_deferred
from gradtx.execution.metrics import Metrics, metric_names
from gradtx.execution.program import Level
from gradtx.execution.stepper import Stepper, check_watched_entries
from gradtx.tensors.parameters import ParameterSet, Role
from gradtx_adapters.optim.backward_hooks import Hooks, count_reentrant_checkpoints, is_in_nested_backward
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.portion_chains import combined_parts, portion_chains
from gradtx_adapters.optim.portions import MetricJoiner, Portion, Start
from gradtx_adapters.optim.streams import GradientStreams

# A portion is full at this share of all the elements. So launches stay few, and so do the gradients that are alive.
_SHARE, _LEAST_ELEMENTS = 1 / 32, 1 << 18
_SECOND_BACKWARD = (
    "With in_backward=True the weights change during backward, so step() must follow each backward. To add up "
    "microbatches, put gradtx.accumulate(k) first in the chain, and call step() after each."
)


def portion_elements(total: int) -> float:
    return max(_LEAST_ELEMENTS, _SHARE * total)


@dataclass
class _OpenStep:
    """Parameters are known by their positions among the tracked ones."""

    start: Start
    positions: dict[int, int]  # By `id`.
    arrivals: Counter[int] = field(default_factory=Counter)
    ready: dict[int, None] = field(default_factory=dict)  # Their gradients are whole, and wait.
    stepped: set[int] = field(default_factory=set)
    reports: dict[Portion, list[Metrics]] = field(default_factory=dict)
    waiting_elements: int = 0
    unsorted_elements: Counter[torch.device] = field(default_factory=Counter)  # Of the ready ones in no portion.
    streams: GradientStreams = field(default_factory=GradientStreams)
    backward: int | None = None
    is_running: bool = False  # Whether that backward has yet to end well.


class InBackward:
    def __init__(
        self, resolved: ResolvedChain, stepper: Stepper, maker: EntryMaker, start: Callable[[], Start]
    ) -> None:
        """`start` is the optimizer's method, and is held weakly. `stepper` is given the metrics, and any damage."""
        self._resolved, self._stepper, self._start = resolved, stepper, weakref.WeakMethod(start)
        self._chains = portion_chains(resolved)
        self._new_portion = partial(Portion, maker=maker, whole=stepper)
        self._last = self._new_portion(self._chains.last, [], Role.ENTRY)
        # Such a rule acts on a parameter with no gradient too, so its portion must run exactly once.
        self._runs_once = any(rule.always for placed in resolved.stages for rule in placed.stage.rules)
        self.hooks, self._lock = Hooks(self._arrived), threading.RLock()
        self.open: _OpenStep | None = None
        self.portions: list[Portion] = []
        self._parameters: ParameterSet | None = None
        self._portion_of: dict[int, Portion] = {}
        self._sizes: list[int] = []
        self._devices: list[torch.device] = []
        self._full = 0.0
        self._joiner: MetricJoiner | None = None
        # Under reentrant checkpoints a shared weight's gradient comes in parts, and nothing tells which is the last. So
        # a step with a new number of checkpoints waits and counts the parts. A weight that had several always waits.
        self._checkpoints: int | None = None  # In the graph of the latest loss.
        self._counted: set[int | None] = set()
        self._arrivals: dict[str, int] = {}

    def look_at(self, loss: object) -> None:
        if self._checkpoints != 0 and isinstance(loss, Tensor) and loss.grad_fn is not None:
            self._checkpoints = count_reentrant_checkpoints(loss)

    def require_closed(self, what: str) -> None:
        self._drop_failed_step()
        if self.open:
            raise RuntimeError(f"{what} was called between backward and step(). {_SECOND_BACKWARD}")

    def explain(self, level: Level | None) -> str:
        """Of the last step."""
        programs = [portion.stepper.last_program for portion in self.portions]
        if level is not None:
            return "\n\n".join(dict.fromkeys(program.show(level) for program in programs if program))
        largest = max(sum(self._sizes[each] for each in portion.members) for portion in self.portions)
        texts = [program.explain(0).splitlines() for program in programs if program]
        notes = [line for text in texts for line in text if line.startswith("Fallback")]
        notes += [line for portion in self.portions for line in portion.stepper.explain_rows()]
        head = f"Inside backward: {len(programs)} portions of up to {largest:,} elements. The first is:"
        first = [line for line in texts[0] if not (notes and line == "Every stage is fused")]
        return "\n".join(dict.fromkeys([head, *first, *notes]))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def finish(self, on_write: Callable[[ParameterSet], None]) -> None:
        """Step the parameters that backward has not, and write the shared state and the metrics."""
        if self.hooks.is_displaced:
            raise RuntimeError("A newer optimizer with in_backward=True has taken over this one's parameters.")
        self._drop_failed_step()
        step = self.open or self._open()
        start = step.start
        with self._changing(step), signals_deferred():
            if any(start.params[each].grad is not None for each in step.stepped):
                self._fail("a parameter got a gradient after it was stepped, as under DDP or in a second backward")
            self._sort([each for each in range(len(start.params)) if each not in self._portion_of])
            for portion in self.portions:
                if portion not in step.reports or any(start.params[each].grad is not None for each in portion.members):
                    self._run(step, portion)
            step.streams.join()
            parts = combined_parts(self._chains.parts, [each for runs in step.reports.values() for each in runs])
            step.reports[self._last] = [self._last.run(start, parts)]
            if self._joiner is None:
                names = metric_names(self._resolved, ((each.name, each.route) for each in start.parameters.tracked))
                self._joiner = MetricJoiner(names, step.reports)
            self._stepper.metrics = self._joiner.join(step.reports, start.parameters.metric_dtype)
            for position, count in step.arrivals.items():
                name = start.parameters.tracked[position].name
                self._arrivals[name] = max(count, self._arrivals.get(name, 0))
            self._counted.add(self._checkpoints)
            self.open = None
            on_write(start.parameters)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _arrived(self, param: Tensor) -> None:
        with self._lock:
            self._receive(param)

    def _receive(self, param: Tensor) -> None:
        backward, is_nested = torch_internals.current_backward(), is_in_nested_backward()
        is_outermost = not is_nested and backward >= 0
        try:
            if is_outermost:
                self._drop_failed_step(keeping=param)
            step = self.open or self._open()
            position = step.positions.get(id(param))
            if position is None:
                return
            if self._has_ended(step, position):
                raise RuntimeError(
                    f"A second backward came before step(), and nothing of it was applied. {_SECOND_BACKWARD}"
                )
        except BaseException:
            param.grad = None  # The loop needs no zero_grad(), so a later step would apply it.
            raise
        if is_outermost and step.backward is None:
            step.backward, step.is_running = backward, True
            torch_internals.at_end_of_backward(partial(self._backward_ended, step))
        name = step.start.parameters.tracked[position].name
        with self._changing(step):
            step.arrivals[position] += 1
            if position in step.stepped:
                self._fail(
                    f"more of the gradient of {name!r} came after it was stepped. Call step() after each backward, and "
                    "checkpoint with use_reentrant=False, or else pass the first loss to observe"
                )
            step.streams.note_arrival(param)
            is_counting = bool(self._checkpoints) and self._checkpoints not in self._counted
            parts = self._arrivals.get(name, 0 if is_nested or self._checkpoints else 1)
            if step.arrivals[position] == parts == 1 and not is_counting:
                self._take(step, position)

    def _has_ended(self, step: _OpenStep, position: int) -> bool:
        """Whether the backward that opened the step has. If it had only nested passes, its gradients must tell."""
        if step.backward is not None:
            return not step.is_running
        return position in step.stepped and step.arrivals.total() == sum(self._arrivals.values())

    def _drop_failed_step(self, keeping: Tensor | None = None) -> None:
        """A backward that raises never reports its end."""
        step, current = self.open, torch_internals.current_backward()
        if step and step.is_running and current != step.backward and not is_in_nested_backward():
            if step.reports:
                self._fail("backward failed, and only some parameters were stepped")
            self._drop(keeping)

    def _drop(self, keeping: Tensor | None = None) -> None:
        step, self.open = self.open, None
        for param in (step.start.params[each] for each in step.arrivals) if step else ():
            if param is not keeping:
                param.grad = None

    def _take(self, step: _OpenStep, position: int) -> None:
        step.ready[position] = None
        step.waiting_elements += self._sizes[position]
        device = self._devices[position]
        if position not in self._portion_of:
            step.unsorted_elements[device] += self._sizes[position]
            if step.unsorted_elements[device] >= self._full:
                step.unsorted_elements[device] = 0
                self._add_portion([each for each in self._on(device, step.ready) if each not in self._portion_of])
        portion = self._portion_of.get(position)
        if portion and all(each in step.ready or each in step.stepped for each in portion.members):
            self._run(step, portion)
        elif step.waiting_elements > 3 * self._full and not self._runs_once:
            # Some are waiting for parameters that this step does not use, such as experts that got no token.
            for portion in self._portions_with(self._on(device, step.ready)):
                if all(each in step.ready or step.start.params[each].grad is None for each in portion.members):
                    self._run(step, portion)

    @torch.no_grad()
    def _backward_ended(self, step: _OpenStep) -> None:
        if step is self.open:
            with self._changing(step):
                waiting = [each for each in step.arrivals if each not in step.stepped]
                self._sort([each for each in waiting if each not in self._portion_of])
                for portion in self._portions_with(waiting):
                    self._run(step, portion)
            step.is_running = False

    def _open(self) -> _OpenStep:
        method = self._start()
        assert method is not None
        start = method()
        if start.parameters is not self._parameters and start.parameters != self._parameters:
            check_watched_entries(self._resolved, start.parameters)
            self.portions, self._portion_of, self._joiner = [], {}, None
            self._sizes = [math.prod(member.param.shape) for member in start.parameters.tracked]
            self._devices = [member.param.device for member in start.parameters.tracked]
            self._full = portion_elements(sum(self._sizes))
        if start.parameters is not self._parameters:
            self.hooks.attach(start.params)
        self._parameters = start.parameters
        self.open = _OpenStep(start, {id(param): position for position, param in enumerate(start.params)})
        return self.open

    def _sort(self, positions: list[int]) -> None:
        """Into new portions. There is always one, to give the totals their parts."""
        for device in dict.fromkeys(self._devices[each] for each in positions):
            members, elements = [], 0
            for position in self._on(device, positions):
                members.append(position)
                if (elements := elements + self._sizes[position]) >= self._full:
                    self._add_portion(members)
                    members, elements = [], 0
            if members:
                self._add_portion(members)
        if not self.portions:
            self._add_portion([])

    def _on(self, device: torch.device, positions: Iterable[int]) -> list[int]:
        return [each for each in positions if self._devices[each] == device]

    def _add_portion(self, members: list[int]) -> None:
        self.portions.append(self._new_portion(self._chains.early, members, Role.OLD_ENTRY))
        self._portion_of |= dict.fromkeys(members, self.portions[-1])
        self._joiner = None

    def _portions_with(self, positions: Iterable[int]) -> list[Portion]:
        return list(dict.fromkeys(self._portion_of[each] for each in positions if each in self._portion_of))

    def _run(self, step: _OpenStep, portion: Portion) -> None:
        start = step.start
        step.streams.join()
        with signals_deferred():
            report = portion.run(start, {})
            step.reports.setdefault(portion, []).append(report)
            for position in portion.members:
                if self._runs_once or start.params[position].grad is not None:
                    step.stepped.add(position)
                if position in step.ready:
                    del step.ready[position]
                    step.waiting_elements -= self._sizes[position]
                step.streams.free_gradient(start.params[position])

    @contextmanager
    def _changing(self, step: _OpenStep) -> Iterator[None]:
        """An error gives the step up. If some of it was taken, the optimizer then refuses to go on."""
        try:
            yield
        except BaseException:
            if self.open and (step.reports or any(each.stepper.is_damaged for each in self.portions)):
                self.give_up("a step inside backward failed midway")
            self._drop()
            raise

    def give_up(self, reason: str) -> None:
        self._stepper.mark_damaged(reason)
        self.reset()

    def reset(self) -> None:
        """Forget the step that is open, and whatever it has left in the portions."""
        self._drop()
        self._parameters, self._last = None, self._new_portion(self._chains.last, [], Role.ENTRY)

    def _fail(self, reason: str) -> NoReturn:
        self.give_up(reason)
        raise self._stepper.damage_error()
