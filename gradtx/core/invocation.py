"""One call of one rule, with its result checked and put in a standard form."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.core import totals
from gradtx.core.messages import brief
from gradtx.core.numerics import wide_scalar, widen
from gradtx.core.rules import Entries, Output, Rule
from gradtx.torch_internals import version


class MutationError(RuntimeError):
    """A rule wrote into one of its arguments."""

    @classmethod
    def by(cls, stage: str) -> "MutationError":
        return cls(f"{stage} changed one of its arguments in place. Return new tensors instead.")


class EntryMismatch(ValueError):
    """A rule returned a state entry of another shape or kind than it got."""

    entry: str


@dataclass
class Result:
    update: Tensor | None = None
    state: Entries = field(default_factory=dict)
    offers: Entries = field(default_factory=dict)
    metrics: Entries = field(default_factory=dict)
    parts: dict[str, totals.Parts] = field(default_factory=dict)
    open: Tensor | None = None
    inputs: Entries = field(default_factory=dict)


@dataclass
class Invocation:
    stage: str
    rule: Rule
    device: torch.device
    state: Entries
    tensors: tuple[Tensor, ...]  # (grad, param), or none for a rule that runs once.
    keywords: dict[str, Any]
    has_blocks: bool = False  # Whether the rule is a codec's that works on blocks.
    sealed_by: str | None = None
    keeps_narrow: bool = False  # Whether a 16-bit update is left for the caller to widen.
    own_inputs: tuple[str, ...] = ()  # The keywords that are inputs with a tensor for this parameter.

    def run(self, users_code: Callable[[], AbstractContextManager[object]] = nullcontext) -> Result:
        """The user's function runs inside `users_code()`."""
        state, output = self.state, self._output(self.state, self.keywords, users_code)
        rule, values = self.rule, output.values
        for name in values:
            if name not in rule.offers and name not in rule.metrics and name not in rule.totals:
                raise ValueError(f"{self.stage} returned the value {name!r}, but declares no such offer or metric.")
        for name in rule.offers:
            if name not in values:
                raise ValueError(f"{self.stage} declares the offer {name!r}, but did not return it.")
        self._check_devices(output, state)
        new = {name: self._entry(name, entry, state) for name, entry in output.state.items()}
        return Result(
            update=self._update(output.update),
            state=new,
            offers={name: values[name] for name in rule.offers},
            metrics={name: self._metric(name, values.get(name)) for name in rule.metrics if name not in rule.totals},
            parts={name: self._parts(kind, values.get(name)) for name, kind in rule.totals.items()},
            open=self._gate(output.open),
            inputs={name: widen(value) for name, value in output.inputs.items()},
        )

    def _output(
        self, given: Entries, keywords: dict[str, Any], users_code: Callable[[], AbstractContextManager[object]]
    ) -> Output:
        state, tensors = dict(given), self.tensors
        floats = (name for name in self.own_inputs if keywords[name].is_floating_point())
        keywords = keywords | {name: keywords[name].to(tensors[0].dtype) for name in floats}
        if tensors and tensors[0].ndim == 0:
            # Hyperparameters promote a 0-dim tensor to their dtype, and ops such as lerp refuse the mixture.
            tensors = tuple(widen(each) for each in tensors)
            state = {name: widen(each) if each.dtype == torch.float32 else each for name, each in state.items()}
        arguments = [*tensors, *state.values(), *keywords.values()]
        arguments += keywords.get("next_state", {}).values()
        before = _versions(arguments)
        try:
            with users_code():
                returned = self.rule.function(state, *tensors, **keywords)
        except RuntimeError as error:  # Torch's message about shapes names no tensor.
            for name in self.own_inputs:
                error.add_note(
                    f"{self.stage} got the input {name!r} in the shape {tuple(keywords[name].shape)}, for a gradient "
                    f"of shape {tuple(tensors[0].shape)}."
                )
            raise
        if _versions(arguments) != before:
            raise MutationError.by(self.stage)
        if isinstance(returned, Output):
            return returned
        if not (tensors and isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)):
            expected = "(update, state) or an Output" if tensors else "an Output"
            raise TypeError(f"{self.stage} must return {expected}, but returned {type(returned).__name__}.")
        if not isinstance(returned[0], Tensor):
            raise TypeError(f"{self.stage} must return a tensor as its update, but returned {brief(returned[0])}.")
        for name in given:
            if name not in returned[1]:
                raise ValueError(f"{self.stage} changed the state's layout: it dropped the entry {name!r}.")
        return Output(returned[0], dict(returned[1]))

    def _check_devices(self, output: Output, given: Entries) -> None:
        update = None if self.tensors and output.update is self.tensors[0] else output.update
        changed = [entry for name, entry in output.state.items() if entry is not given.get(name)]
        for tensor in (update, output.open, *changed, *output.values.values()):
            # torch mixes scalars on the host with any device's tensors.
            if isinstance(tensor, Tensor) and tensor.device != self.device and (tensor.ndim or not tensor.is_cpu):
                raise ValueError(f"{self.stage} returned a tensor on {tensor.device}, but works on {self.device}.")

    def _update(self, update: Tensor | None) -> Tensor | None:
        if update is None:
            return None
        if not self.tensors:
            raise ValueError(f"{self.stage} returned an update from a rule that runs once a step.")
        grad = self.tensors[0]
        if self.sealed_by and not self.rule.final and update is not grad:
            raise ValueError(f"{self.stage} changes the update, so it must come before {self.sealed_by}.")
        if update.shape != grad.shape:
            raise ValueError(
                f"{self.stage} broke the updates' structure: it returned shape {tuple(update.shape)} for a "
                f"parameter of shape {tuple(grad.shape)}."
            )
        is_narrow = self.keeps_narrow and update.dtype in (torch.bfloat16, torch.float16)
        return update if is_narrow or update is grad else update.to(grad.dtype)

    def _entry(self, name: str, entry: Tensor, state: Entries) -> Tensor:
        if name not in state:
            raise ValueError(f"{self.stage} changed the state's layout: init made no entry {name!r}.")
        if entry is (old := state[name]):
            return old
        if not isinstance(entry, Tensor):
            raise TypeError(f"{self.stage} changed the state's layout: {name!r} is {brief(entry)}, not a tensor.")
        if entry.shape != old.shape or (entry.is_floating_point() and not old.is_floating_point()):
            error = EntryMismatch(
                f"{self.stage} changed the state's layout: {name!r} was {old.dtype} {tuple(old.shape)} and became "
                f"{entry.dtype} {tuple(entry.shape)}."
            )
            error.entry = name
            raise error
        # A matmul's rounding depends on the order in memory, which must not tell whether a gate has held the entry.
        entry = entry.contiguous() if old.is_contiguous() else entry
        # The caller may go on to write into a gradient or a parameter.
        return entry.to(old.dtype, copy=any(entry is tensor for tensor in self.tensors))

    def _metric(self, name: str, value: Tensor | None) -> Tensor:
        if value is not None and value.ndim:
            raise ValueError(f"{self.stage}: the metric {name!r} must be a scalar, but has shape {tuple(value.shape)}.")
        return wide_scalar(0.0 if value is None else value, self.device)

    def _parts(self, kind: str, value: Tensor | None) -> totals.Parts:
        if value is None:
            return {part: wide_scalar(totals.neutral(part), self.device) for part in totals.PARTS[kind]}
        return totals.measure(kind, value)

    def _gate(self, is_open: Tensor | None) -> Tensor | None:
        if self.rule.gate is None and is_open is None:
            return None
        shape = self.tensors[0].shape if self.rule.gate == "elements" else ()
        if self.rule.gate is None or is_open is None or is_open.dtype != torch.bool or is_open.shape != shape:
            raise ValueError(f"{self.stage}: a gate declares `gate=` and returns a boolean `open` of shape {shape}.")
        return is_open


def _versions(arguments: list[Any]) -> list[int]:
    if torch.compiler.is_compiling():
        return []
    return [version(each) for each in arguments if isinstance(each, Tensor) and not each.is_inference()]
