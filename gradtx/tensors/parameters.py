"""The tensors of a step: a description that lasts and holds no memory, and the tensors themselves for one step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.entries import EntrySpec
from gradtx.core.numerics import wide_dtype
from gradtx.core.placing import Route
from gradtx.tensors.memory import Strides, plain
from gradtx.tensors.sharding import Shards


class TensorSpec(NamedTuple):
    """A parameter or a state entry. Complex numbers count as pairs of real ones."""

    position: int  # In `StepTensors.written`.
    dtype: torch.dtype
    shape: tuple[int, ...]  # Unsharded.
    local_shape: tuple[int, ...]
    strides: Strides

    @classmethod
    def of(cls, position: int, tensor: Tensor) -> "TensorSpec":
        part = plain(tensor)
        shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
        return cls(position, part.dtype, shape, tuple(part.shape), part.stride())


StateSpec: TypeAlias = dict[str, dict[str, TensorSpec]]  # By stage and entry.
# In place of a stage, which cannot have this name: where the elements of some rows lie in the whole parameter.
POSITIONS = ""
# For a step that changes no argument. Before a stage's name: the entries that take its new state. Alone: the entry that
# takes the "update", or the moved "param".
FRESH = "\0"


class TrackedParam(NamedTuple):
    """The description of a parameter that has state."""

    name: str
    route: Route
    group: int
    param: TensorSpec
    grad_dtype: torch.dtype
    state: StateSpec
    specs: dict[str, dict[str, EntrySpec]]  # Of the same entries.
    shards: Shards | None

    @property
    def entry_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(spec.shape for entries in self.state.values() for spec in entries.values())

    def entry(self, position: int) -> tuple[TensorSpec, EntrySpec]:
        """One of its entries, counted through all stages."""
        stage, name = [(stage, name) for stage, entries in self.state.items() for name in entries][position]
        return self.state[stage][name], self.specs[stage][name]


@dataclass(frozen=True)
class ParameterSet:
    """All that a program depends on. It stays equal while tensors only move in memory."""

    tracked: tuple[TrackedParam, ...]
    shared: StateSpec
    group_count: int
    device: torch.device  # Of the shared state and the metrics.
    why_eager: str | None  # Why kernels cannot work on these tensors.
    has_wide_metrics: bool = False  # They are added up further.
    takes_turns: bool = False  # Other calls step other parameters, as under DeepSpeed, so this set will come again.

    @cached_property
    def members(self) -> list[TrackedParam]:
        """The tracked parameters that have elements."""
        return [member for member in self.tracked if math.prod(member.param.shape)]

    @cached_property
    def is_sharded(self) -> bool:
        return any(member.shards for member in self.members)

    @cached_property
    def metric_dtype(self) -> torch.dtype:
        if self.has_wide_metrics:
            return wide_dtype(self.device)
        return torch.float64 if any(each.param.dtype == torch.float64 for each in self.tracked) else torch.float32

    @cached_property
    def written_count(self) -> int:
        states = (*(member.state for member in self.tracked), self.shared)
        return len(self.tracked) + sum(len(entries) for state in states for entries in state.values())

    def describe(self, position: int) -> str:
        """What a tensor of `StepTensors.written` is to the user."""
        if position < len(self.tracked):
            return f"the parameter {self.tracked[position].name!r}"
        owners = [*((repr(member.name), member.state) for member in self.tracked), (None, self.shared)]
        return next(
            f"the state {name!r} of {owner or stage}"
            for owner, state in owners
            for stage, entries in state.items()
            for name, entry in entries.items()
            if entry.position == position
        )

    # Positions in `StepTensors.addresses`, after those of the written tensors.

    def gradient_position(self, member: TrackedParam) -> int:
        return self.written_count + member.param.position

    def presence_position(self, member: TrackedParam | None) -> int:
        """Of a flag that is 1 if the member has a gradient. For no member, it is always 1."""
        return self.written_count + len(self.tracked) + (member.param.position if member else len(self.tracked))


class StepTensors(NamedTuple):
    """The tensors of one step, which have passed their check. Nothing may keep them after it."""

    written: Sequence[Tensor]  # The tracked parameters, their state, and the shared state.
    grads: Sequence[Tensor | None]  # By their parameters' positions. None is ever written, or overlaps one that is.
    addresses: Tensor  # On the host: of `written`, of `grads`, and then the flags.
    odd_strides: frozenset[int]  # The positions of gradients that lie in memory unlike their parameters.
    # Takes pairs of positions, of a tensor and of a flag, and tells autograd that those with a set flag change.
    bump_versions: Callable[[Tensor], None]
    sparse: tuple[int, ...] = ()  # The positions of gradients that are still sparse, by rows, and so have no address.
