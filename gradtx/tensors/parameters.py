"""The tensors of a step: a description that lasts and holds no memory, and the tensors themselves for one step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from gradtx.core.axes import full_dims
from gradtx.core.devices import HOST
from gradtx.core.entries import EntrySpec
from gradtx.core.numerics import wide_dtype
from gradtx.core.placing import Route
from gradtx.tensors.memory import Span, Strides, address, contiguous_strides, plain
from gradtx.tensors.sharding import Shards
from gradtx.tensors.staging import Pool
from gradtx.tensors.subclasses import Unwrapping


class TensorSpec(NamedTuple):
    """Describes one of a step's tensors. Complex numbers count as pairs of real ones."""

    position: int  # In `StepTensors.written`.
    dtype: torch.dtype
    shape: tuple[int, ...]  # Unsharded.
    local_shape: tuple[int, ...]
    strides: Strides
    device: torch.device = HOST

    @classmethod
    def of(cls, position: int, tensor: Tensor) -> "TensorSpec":
        part = plain(tensor)
        shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
        return cls(position, part.dtype, shape, tuple(part.shape), part.stride(), part.device)


class Role(Enum):
    """What a step does with a tensor other than the parameter and its gradient."""

    ENTRY = auto()  # State, which it reads and overwrites.
    OLD_ENTRY = auto()  # State that it only reads.
    NEW_ENTRY = auto()  # It writes the new value of the `OLD_ENTRY` of the same name here.
    UPDATE = auto()  # It writes the update here, and leaves the parameter alone.
    NEW_PARAM = auto()  # It writes the moved parameter here, and leaves the parameter alone.
    INPUT = auto()  # The parameter's own tensor of one of the step's inputs, which it only reads.
    POSITIONS = auto()  # If it steps only some rows, it reads here where each element lies in the whole parameter.


class Slot(NamedTuple):
    """Names one of a parameter's tensors, or a shared one."""

    role: Role
    stage: str = ""
    name: str = ""

    @property
    def is_state(self) -> bool:
        """Whether rules find it in their `state`."""
        return self.role in (Role.ENTRY, Role.OLD_ENTRY)

    @property
    def target(self) -> "Slot":
        """The slot that takes this entry's new value. If a step has no such slot, the value is dropped."""
        return self._replace(role=Role.NEW_ENTRY) if self.role is Role.OLD_ENTRY else self


class Operand(NamedTuple):
    """What a slot holds."""

    tensor: TensorSpec
    spec: EntrySpec

    @classmethod
    def like_param(cls, tensor: TensorSpec) -> "Operand":
        return cls(tensor, EntrySpec(tensor.dtype, full_dims(len(tensor.shape))))

    @classmethod
    def shared(cls, tensor: TensorSpec) -> "Operand":
        return cls(tensor, EntrySpec(tensor.dtype, None))


Slots: TypeAlias = dict[Slot, Operand]
T = TypeVar("T")


def by_stage(values: Mapping[Slot, T]) -> dict[str, dict[str, T]]:
    """The values of the slots that are state, as the engine takes them."""
    state: dict[str, dict[str, T]] = {}
    for slot in (slot for slot in values if slot.is_state):
        state.setdefault(slot.stage, {})[slot.name] = values[slot]
    return state


def inputs_among(values: Mapping[Slot, T]) -> dict[str, T]:
    return {slot.name: value for slot, value in values.items() if slot.role is Role.INPUT}


def can_stay_with_owner(spec: EntrySpec, shape: Sequence[int]) -> bool:
    """Whether no rank can use a shard of this entry, as with a preconditioner."""
    return spec.dims is None and len(shape) > 1 and 0 not in shape


class TrackedParam(NamedTuple):
    """The description of a parameter that has state."""

    name: str
    route: Route
    group: int
    param: TensorSpec
    grad_dtype: torch.dtype
    slots: Slots
    shards: Shards | None
    # If one rank keeps all the entries that `can_stay_with_owner`: its position among the ranks of the mesh.
    owner: int | None = None
    # If the host has its state and takes its step: the device on which the user's parameter and gradient lie.
    offloaded_from: torch.device | None = None

    def operand(self, position: int) -> Operand:
        return list(self.slots.values())[position]


@dataclass(frozen=True)
class ParameterSet:
    """All that a program depends on. It stays equal while tensors only move in memory."""

    tracked: tuple[TrackedParam, ...]
    shared: Slots
    group_count: int
    device: torch.device  # Of the shared state.
    fallback_reason: str | None  # Why kernels cannot work on these tensors.
    is_partial: bool = False  # Other programs take the rest of the same step, and their metrics are added up.
    takes_turns: bool = False  # Other calls step other parameters, as under DeepSpeed, so this set will come again.
    is_for_one_device: bool = False  # The parameters on other devices are then no members.

    @cached_property
    def members(self) -> list[TrackedParam]:
        """The tracked parameters that have elements."""
        own = (each for each in self.tracked if not self.is_for_one_device or each.param.device == self.device)
        return [member for member in own if math.prod(member.param.shape)]

    @cached_property
    def devices(self) -> list[torch.device]:
        """Those that have work in a step. That of the shared state is the first, if it is among them."""
        found = dict.fromkeys(member.param.device for member in self.members)
        return sorted(found, key=lambda each: each != self.device) or [self.device]

    @cached_property
    def metric_device(self) -> torch.device:
        """The host is avoided, since it would have to wait for the other devices' metrics."""
        return next((each for each in self.devices if each != HOST), HOST)

    def on(self, device: torch.device) -> "ParameterSet":
        """One device's part of the step. Away from the shared state, it reads a copy of that and writes none."""
        if self.devices == [device] == [self.device]:
            return self
        shared = self.shared
        if device != self.device:
            shared = {slot._replace(role=Role.OLD_ENTRY): _copy_on(device, own.tensor) for slot, own in shared.items()}
        return replace(self, shared=shared, device=device, is_for_one_device=True)

    @cached_property
    def is_sharded(self) -> bool:
        return any(member.shards for member in self.members)

    @cached_property
    def is_offloaded(self) -> bool:
        return any(member.offloaded_from for member in self.tracked)

    @cached_property
    def metric_dtype(self) -> torch.dtype:
        is_wide = self.is_partial or any(each.param.dtype == torch.float64 for each in self.tracked)
        return wide_dtype(self.metric_device) if is_wide else torch.float32

    @cached_property
    def written_count(self) -> int:
        return len(self.shared) + sum(1 + len(member.slots) for member in self.tracked)

    def describe(self, position: int) -> str:
        """What a tensor of `StepTensors.written` is to the user."""
        if position < len(self.tracked):
            return f"the parameter {self.tracked[position].name!r}"
        owners = [*((repr(member.name), member.slots) for member in self.tracked), (None, self.shared)]
        return next(
            f"the state {slot.name!r} of {owner or slot.stage}"
            for owner, slots in owners
            for slot, operand in slots.items()
            if operand.tensor.position == position
        )

    # Positions in `StepTensors.addresses`, after those of the written tensors.

    def gradient_position(self, member: TrackedParam) -> int:
        return self.written_count + member.param.position

    def presence_position(self, member: TrackedParam | None) -> int:
        """Of a flag that is 1 if the member has a gradient. For no member, it is always 1."""
        return self.written_count + len(self.tracked) + (member.param.position if member else len(self.tracked))


def _copy_on(device: torch.device, tensor: TensorSpec) -> Operand:
    dtype = wide_dtype(device) if tensor.dtype == torch.float64 else tensor.dtype
    return Operand.shared(tensor._replace(dtype=dtype, strides=contiguous_strides(tensor.shape), device=device))


class OnDevice(NamedTuple):
    """The plain tensors of the offloaded parameters, by position, and the way to them."""

    weights: dict[int, Tensor]
    grads: Sequence[Tensor | None]
    pool: Pool


class StepTensors(NamedTuple):
    """The tensors of one step, which have passed their check. Nothing may keep them after it."""

    written: Sequence[Tensor]  # The tracked parameters, and then whatever the slots hold.
    grads: Sequence[Tensor | None]  # By their parameters' positions. None is ever written, or overlaps one that is.
    addresses: Tensor  # On the host: of `written`, of `grads`, and then the flags.
    odd_strides: frozenset[int]  # The positions of gradients that lie in memory unlike their parameters.
    # Takes pairs of positions, of a tensor and of a flag, and tells autograd that those with a set flag change.
    bump_versions: Callable[[Tensor], None]
    overlaps: Callable[[Span], bool]  # Whether that memory is written.
    sparse: tuple[int, ...] = ()  # The positions of gradients that are still sparse, by rows, and so have no address.
    # The parameters of a subclass, by position. Plain tensors stand for them in `written`.
    wrapped: Sequence[tuple[int, Tensor, Unwrapping]] = ()
    on_device: OnDevice | None = None  # Under offload. Copies on the host then stand for the parameters in `written`.

    def with_more(self, tensors: Sequence[Tensor]) -> "StepTensors":
        """For slots that only this step has, and that it does not write."""
        if not tensors:
            return self
        count, added = len(self.written), self.addresses.new_tensor(list(map(address, tensors)))

        def bump_versions(pairs: Tensor) -> None:
            self.bump_versions(pairs - pairs.new_tensor([0, len(tensors)]) if len(pairs) else pairs)

        addresses = torch.cat([self.addresses[:count], added, self.addresses[count:]])
        return self._replace(written=[*self.written, *tensors], addresses=addresses, bump_versions=bump_versions)

    def params(self, count: int) -> list[Tensor]:
        """The tracked parameters, as the user has them."""
        params = list(self.written[:count])
        for position, param, _ in self.wrapped:
            params[position] = param
        return params

    def write_wrapped(self) -> None:
        for position, param, unwrapping in self.wrapped:
            if self.grads[position] is not None:
                unwrapping.write(param, self.written[position])
