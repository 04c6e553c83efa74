"""Chooses a program for a step, keeps the choice while it holds, and takes the step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from gradtx import compiler
from gradtx.core.devices import is_capturing, traits
from gradtx.core.hyperparameters import Scalar
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.interpreter import Interpreter
from gradtx.execution.interrupts import signals_deferred
from gradtx.execution.metrics import Metrics, metric_names
from gradtx.execution.program import Program
from gradtx.execution.sparse_rows import Picked, Room, SparseRows
from gradtx.tensors.collectives import Collectives, Disagreement
from gradtx.tensors.parameters import ParameterSet, StepTensors, by_stage

_MOST_CHOICES = 16  # Sparse gradients of many sizes each bring a program.
_MOST_TURNS = 256  # Sets of parameters that take turns, and whose programs are kept.
_NO_PROGRAM = "it would have to build its kernels. First take a step with the same parameters and inputs"


class Choice(NamedTuple):
    program: Program
    metric_positions: dict[str, int]


_Choices: TypeAlias = dict[tuple[ResolvedChain, tuple[str, ...], tuple[Room, ...]], Choice]


class Stepper:
    """It serves `Optimizer` and `fuse` alike."""

    def __init__(
        self,
        compile: bool | None,
        shard_group: dist.ProcessGroup | None = None,
        replica_group: dist.ProcessGroup | None = None,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        """`warn` gets the reason if a step must do without kernels."""
        self.compile, self.shard_group = compile, shard_group
        self._warn = warn or warn_once("gradtx runs eagerly, which is slower")
        self.collectives = Collectives(replica_group)
        self.metrics: Metrics | None = None
        self.last: tuple[ResolvedChain, tuple[str, ...]] | None = None  # The chain and the inputs of the last step.
        self.last_program: Program | None = None
        self._parameters: ParameterSet | None = None
        self._choices: _Choices = {}
        self._waiting: list[tuple[ParameterSet, _Choices, SparseRows]] = []  # For their next turn.
        self._rows: SparseRows | None = None
        self._captured: set[Program] = set()
        self._damage: str | None = None

    def step(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        tensors: StepTensors,
        scalars: list[Scalar],
        inputs: dict[str, Scalar],
        on_write: Callable[[], None] = lambda: None,
    ) -> Metrics:
        """Take a step, and call `on_write` as a part of it. It must follow `collectives.start_step`."""
        is_captured = is_capturing(parameters.metric_device)
        if is_captured and (reason := self._why_not_captured(parameters, tensors, resolved, tuple(inputs))):
            raise _capture_error(reason)
        self.last = resolved, tuple(inputs)
        (program, positions), picked = self.choose(parameters, tensors, *self.last)
        self.last_program = program
        if is_captured:
            # The graph will read this program's tables at every replay, whatever takes its place here.
            self._captured.add(program)
        with program.prepare(picked.tensors, [*scalars, *inputs.values()]) as write:
            self.collectives.check_before_writing()
            with self.changing("a step"):
                self.metrics = Metrics(positions, write())
                picked.put_back()
                tensors.write_wrapped()
                self.collectives.end_step()
                on_write()
        return self.metrics

    def check_capture(self, device: torch.device) -> None:
        """It comes before state is made or an input crosses ranks, since either would spoil a capture."""
        if is_capturing(device) and (self.metrics is None or self.collectives.were_used):
            raise _capture_error("it has collectives" if self.metrics is not None else _NO_PROGRAM)

    def _why_not_captured(
        self, parameters: ParameterSet, tensors: StepTensors, resolved: ResolvedChain, inputs: tuple[str, ...]
    ) -> str | None:
        if parameters.devices != [parameters.device]:
            return "the parameters are on several devices"
        if tensors.sparse or (self._rows and self._rows.rooms):
            return "a gradient is sparse, and the host must count its rows"
        choice = self._choices.get((resolved, inputs, ())) if parameters == self._parameters else None
        return choice.program.why_not_captured(tensors) if choice else _NO_PROGRAM

    @contextmanager
    def changing(self, what: str) -> Iterator[None]:
        """Change parameters or state as a whole. If that fails all the same, `require_whole` says so from then on."""
        with signals_deferred():
            self._damage = f"{what} failed midway"
            yield
            self._damage = None

    @property
    def is_damaged(self) -> bool:
        return self._damage is not None

    def damage_error(self) -> RuntimeError:
        return RuntimeError(
            f"The parameters and the optimizer's state do not fit together, because {self._damage}. "
            "Load a checkpoint of both."
        )

    def mark_damaged(self, reason: str) -> None:
        self._damage = reason

    def explain_rows(self) -> list[str]:
        return self._rows.explain() if self._rows else []

    def require_whole(self) -> None:
        if self.collectives.last_step_disagreed():
            self._damage = "the ranks disagreed on which gradients were None"
            raise Disagreement("The last step was applied anyway, so the ranks now differ. Load a checkpoint.")
        if self._damage:
            raise self.damage_error()

    def choose(
        self, parameters: ParameterSet, tensors: StepTensors, resolved: ResolvedChain, inputs: tuple[str, ...]
    ) -> tuple[Choice, Picked]:
        """The program, and the tensors as it takes them."""
        if self._rows is None or (parameters is not self._parameters and parameters != self._parameters):
            known = next((each for each in self._waiting if each[0] == parameters), None)
            known = known or (parameters, {}, SparseRows(parameters, may_interpret=self.compile is False))
            others = [each for each in self._waiting if each is not known][-_MOST_TURNS:]
            self._waiting = [*others, known] if parameters.takes_turns else []
            _, self._choices, self._rows = known
        self._parameters = parameters
        picked = self._rows.pick(resolved, inputs, tensors)
        key = resolved, inputs, self._rows.rooms
        if key not in self._choices:
            names = metric_names(resolved, ((member.name, member.route) for member in parameters.tracked))
            program = self._build(self._rows.parameters(), resolved, inputs, names)
            found = program.metric_positions()
            if len(self._choices) == _MOST_CHOICES:
                del self._choices[next(iter(self._choices))]
            # An empty parameter's metrics read the zero at the end.
            self._choices[key] = Choice(program, {name: found.get(name, -1) for name in names})
        return self._choices[key], picked

    def _build(
        self, parameters: ParameterSet, resolved: ResolvedChain, inputs: tuple[str, ...], metrics: list[str]
    ) -> Program:
        if self.shard_group is None and not parameters.is_partial:
            check_watched_entries(resolved, parameters)
        # The interpreter knows only whole tensors, so parts of them always take a plan.
        has_parts = parameters.is_sharded or any(
            each.param.local_shape != each.param.shape for each in parameters.members
        )
        all_reduce_totals = partial(self.collectives.all_reduce_totals, self.shard_group) if self.shard_group else None

        def interpreted(reason: str) -> Program:
            if has_parts:
                kind = "DTensor parameters" if parameters.is_sharded else "Sparse rows"
                raise ValueError(f"{kind} cannot be stepped here, because {reason}.")
            return Interpreter(resolved, parameters, metrics, inputs, all_reduce_totals, reason)

        if not parameters.members and not parameters.is_partial:
            return interpreted("no parameter has anything to train")
        if self.compile is False and not has_parts:
            return interpreted("compile is False")
        if parameters.fallback_reason:
            self._warn(parameters.fallback_reason)
            return interpreted(parameters.fallback_reason)
        if not has_parts and (opaque := [each.type for each in parameters.devices if not traits(each).pointers]):
            self._do_without_kernels(
                error := compiler.BackendError(f"there is no back end for the device {opaque[0]!r}")
            )
            return interpreted(str(error))
        try:
            return compiler.compile_step(
                resolved,
                parameters,
                inputs,
                self.collectives,
                all_reduce_totals,
                why_no_kernels="compile is False" if self.compile is False else None,
                on_failure=self._do_without_kernels,
            )
        except compiler.Unfusable as error:
            self._warn(reason := f"the model {error}")
            return interpreted(reason)

    def _do_without_kernels(self, error: compiler.BackendError) -> None:
        if self.compile:
            raise RuntimeError(f"compile=True, but {error}.") from error
        self._warn(str(error))


def _capture_error(reason: str) -> RuntimeError:
    return RuntimeError(f"A graph cannot capture this step, because {reason}. Nothing was changed.")


def warn_once(message: str) -> Callable[[str], None]:
    """The function takes a reason, and passes over all but the first."""
    reasons: list[str] = []

    def warn(reason: str) -> None:
        if not reasons:
            warnings.warn(f"{message}, because {reason}.", RuntimeWarning, stacklevel=2)
            reasons.append(reason)

    return warn


def check_watched_entries(resolved: ResolvedChain, parameters: ParameterSet) -> None:
    if parameters.tracked:
        resolved.check_watched_entries(item for member in parameters.tracked for item in by_stage(member.slots).items())
