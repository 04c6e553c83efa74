"""Chooses a program for a step, keeps the choice while it holds, and takes the step."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradtx import compiler
from gradtx.core.devices import is_capturing, moved, traits
from gradtx.core.hyperparameters import Scalar
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.interpreter import Interpreter
from gradtx.execution.interrupts import signals_deferred
from gradtx.execution.metrics import Metrics, metric_names
from gradtx.execution.offloading import HostCopies, Offloader
from gradtx.execution.program import Program
from gradtx.execution.sparse_rows import Picked, Room, SparseRows
from gradtx.execution.tensor_inputs import Inputs, Layout, TensorInputs
from gradtx.tensors.collectives import Collectives, Disagreement
from gradtx.tensors.parameters import ParameterSet, StepTensors, by_stage

_MOST_CHOICES = 16  # Sparse gradients of many sizes each bring a program.
_MOST_TURNS = 256  # Sets of parameters that take turns, and whose programs are kept.
_NO_PROGRAM = "it would have to build its kernels. First take a step with the same parameters and inputs"


class Choice(NamedTuple):
    program: Program
    metric_positions: dict[str, int]


class _Programs:
    """Those for one parameter set. A step's tensor inputs and sparse rows make further sets of it."""

    def __init__(self, parameters: ParameterSet) -> None:
        self.parameters, self.inputs = parameters, TensorInputs(parameters)
        self.rows: dict[Layout, SparseRows] = {}
        self.choices: dict[tuple[ResolvedChain, tuple[str, ...], Layout, tuple[Room, ...]], Choice] = {}


class Stepper:
    """It serves `Optimizer` and `fuse` alike."""

    def __init__(
        self,
        compile: bool | None,
        shard_group: dist.ProcessGroup | None = None,
        replica_group: dist.ProcessGroup | None = None,
        warn: Callable[[str], None] | None = None,
        host_copies: HostCopies | None = None,
    ) -> None:
        """`warn` gets the reason if a step must do without kernels."""
        self.compile, self.shard_group = compile, shard_group
        self._warn = warn or warn_once("gradtx runs eagerly, which is slower")
        self.collectives, self.host_copies = Collectives(replica_group), host_copies or HostCopies()
        self._offloader = Offloader(self.host_copies, may_compile=compile is not False)
        self.metrics: Metrics | None = None
        self.last: tuple[ResolvedChain, dict[str, Any]] | None = None  # The last step's chain, and its inputs' forms.
        self.last_program: Program | None = None
        self._programs: _Programs | None = None
        self._waiting: list[_Programs] = []  # For their next turn.
        self._rows: SparseRows | None = None  # Of the last step.
        self._captured: set[Program] = set()
        self._damage: str | None = None

    def step(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        tensors: StepTensors,
        scalars: list[Scalar],
        inputs: Inputs,
        on_write: Callable[[], None] = lambda: None,
    ) -> Metrics:
        """Take a step, and call `on_write` as a part of it. It must follow `collectives.start_step`."""
        is_captured = is_capturing(parameters.metric_device)
        (program, positions), picked = self.choose(parameters, tensors, resolved, inputs, is_captured)
        self.last, self.last_program = (resolved, {name: _outline(each) for name, each in inputs.items()}), program
        if is_captured:
            # The graph will read this program's tables at every replay, whatever takes its place here.
            self._captured.add(program)
        numbers = [each for each in inputs.values() if not isinstance(each, dict)]
        with program.prepare(picked.tensors, [*scalars, *numbers]) as write:
            self.collectives.check_before_writing()
            with self.changing("a step"):
                on_device = picked.tensors.on_device
                with self._offloader.writing(on_device) if on_device else nullcontext():
                    values = write()
                    picked.put_back()
                self.metrics = Metrics(positions, moved(values, parameters.metric_device) if on_device else values)
                tensors.write_wrapped()
                self.collectives.end_step()
                on_write()
        return self.metrics

    def check_capture(self, device: torch.device) -> None:
        """It comes before state is made or an input crosses ranks, since either would spoil a capture."""
        if is_capturing(device) and (self.metrics is None or self.collectives.were_used):
            raise _capture_error("it has collectives" if self.metrics is not None else _NO_PROGRAM)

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

    def program_like_the_last(self, parameters: ParameterSet, tensors: StepTensors, resolved: ResolvedChain) -> Program:
        """For inputs like the last step's. Before the first, each required input is one number."""
        resolved, forms = self.last or (resolved, {name: 0.0 for name, needed in resolved.inputs.items() if needed})
        inputs = {
            name: {
                key: torch.empty(shape, dtype=dtype, device=parameters.device) for key, (shape, dtype) in form.items()
            }
            if isinstance(form, dict)
            else form
            for name, form in forms.items()
        }
        return self.choose(parameters, tensors, resolved, inputs)[0].program

    def explain_rows(self) -> list[str]:
        return self._rows.explain() if self._rows else []

    def require_whole(self) -> None:
        if self.collectives.last_step_disagreed():
            self._damage = "the ranks disagreed on which gradients were None"
            raise Disagreement("The last step was applied anyway, so the ranks now differ. Load a checkpoint.")
        if self._damage:
            raise self.damage_error()

    def choose(
        self,
        parameters: ParameterSet,
        tensors: StepTensors,
        resolved: ResolvedChain,
        inputs: Inputs,
        is_captured: bool = False,
    ) -> tuple[Choice, Picked]:
        """The program, and the tensors as it takes them."""
        if parameters.is_offloaded:
            if is_captured:
                raise _capture_error("offload=True takes it on the host")
            parameters, tensors = self._offloader.on_host(parameters, tensors)
        if is_captured and parameters.devices != [parameters.device]:
            raise _capture_error("the parameters are on several devices")
        if is_captured and (tensors.sparse or (self._rows and self._rows.rooms)):
            raise _capture_error("a gradient is sparse, and the host must count its rows")
        programs = self._programs_for(parameters)
        layout, tensors = programs.inputs.place(resolved, inputs, tensors)
        if layout not in programs.rows:
            _make_room(programs.rows)
            programs.rows[layout] = SparseRows(programs.inputs.parameters(layout), may_interpret=self.compile is False)
        rows = self._rows = programs.rows[layout]
        numbers = tuple(name for name, each in inputs.items() if not isinstance(each, dict))
        picked = rows.pick(resolved, numbers, tensors)
        choice = programs.choices.get(key := (resolved, numbers, layout, rows.rooms))
        if is_captured and (reason := choice.program.why_not_captured(tensors) if choice else _NO_PROGRAM):
            raise _capture_error(reason)
        if choice is None:
            names = metric_names(resolved, ((member.name, member.route) for member in parameters.tracked))
            program = self._build(rows.parameters(), resolved, numbers, names)
            found = program.metric_positions()
            _make_room(programs.choices)
            # An empty parameter's metrics read the zero at the end.
            choice = programs.choices[key] = Choice(program, {name: found.get(name, -1) for name in names})
        return choice, picked

    def _programs_for(self, parameters: ParameterSet) -> _Programs:
        programs = self._programs
        if programs is None or (parameters is not programs.parameters and parameters != programs.parameters):
            programs = next((each for each in self._waiting if each.parameters == parameters), None)
            programs = self._programs = programs or _Programs(parameters)
            others = [each for each in self._waiting if each is not programs][-_MOST_TURNS:]
            self._waiting = [*others, programs] if parameters.takes_turns else []
        programs.parameters = parameters
        return programs

    def _build(
        self, parameters: ParameterSet, resolved: ResolvedChain, inputs: tuple[str, ...], metrics: list[str]
    ) -> Program:
        if self.shard_group is None and not parameters.is_partial:
            check_watched_entries(resolved, parameters)
        only_planned = _only_planned(parameters)
        all_reduce_totals = partial(self.collectives.all_reduce_totals, self.shard_group) if self.shard_group else None

        def interpreted(reason: str) -> Program:
            if only_planned:
                raise ValueError(f"{only_planned} cannot be stepped here, because {reason}.")
            return Interpreter(resolved, parameters, metrics, inputs, all_reduce_totals, reason)

        if not parameters.members and not parameters.is_partial:
            return interpreted("no parameter has anything to train")
        if self.compile is False and not only_planned:
            return interpreted("compile is False")
        if parameters.fallback_reason:
            self._warn(parameters.fallback_reason)
            return interpreted(parameters.fallback_reason)
        if not only_planned and (opaque := [each.type for each in parameters.devices if not traits(each).pointers]):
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


def _only_planned(parameters: ParameterSet) -> str | None:
    """What the interpreter cannot step, since it knows only whole tensors whose gradients are at hand."""
    if parameters.is_sharded:
        return "DTensor parameters"
    if any(each.offloaded_from for each in parameters.members):
        return "Offloaded parameters"
    return "Sparse rows" if any(each.param.local_shape != each.param.shape for each in parameters.members) else None


def _make_room(known: dict[Any, Any]) -> None:
    if len(known) == _MOST_CHOICES:
        del known[next(iter(known))]


def _outline(given: Any) -> Any:
    """Without the caller's tensors."""
    return {name: (each.shape, each.dtype) for name, each in given.items()} if isinstance(given, dict) else 0.0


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
