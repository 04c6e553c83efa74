"""Steps only the rows that a sparse gradient names, where the chain leaves the others alone.

Those rows of the parameter and of its state are copied out, stepped as if they were a shard, and copied back. A program
serves one size, so the copies are filled up to a capacity with rows whose gradient is zero.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx import compiler
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.memory import address, contiguous_strides
from gradtx.tensors.parameters import (
    Operand,
    ParameterSet,
    Role,
    Slot,
    StepTensors,
    TensorSpec,
    TrackedParam,
    inputs_among,
)
from gradtx.torch_internals import sparse_parts

_LEAST_CAPACITY = 16
# A capacity serves until it is this many times too large, so that programs are seldom built anew.
_SLACK = 8


class Room(NamedTuple):
    position: int  # Of the parameter.
    capacity: int
    needs_positions: bool


class Picked(NamedTuple):
    """A step's tensors, in which some parameters and their state are some of their rows."""

    tensors: StepTensors
    copies: list[tuple[Tensor, int, Tensor, Tensor]]  # Each a whole tensor, its dimension of rows, the rows, the copy.

    def put_back(self) -> None:
        for whole, dim, rows, copy in self.copies:
            dtype = torch.int8 if whole.itemsize == 1 else whole.dtype  # torch has no such copy for float8.
            whole.view(dtype).index_copy_(dim, rows, copy.view(dtype).narrow(dim, 0, len(rows)))


class SparseRows:
    """For one parameter set."""

    def __init__(self, parameters: ParameterSet, may_interpret: bool) -> None:
        # A room that outlasts a step with no gradient saves a program. But where a step with no room is interpreted,
        # its last bits would then depend on earlier steps, and a resume would not be exact.
        self._parameters, self._keeps_idle_rooms = parameters, not may_interpret
        self._rooms: dict[int, Room] = {}
        self._uses: dict[tuple[ResolvedChain, int], compiler.RowUse] = {}
        self._why_dense: dict[int, str] = {}

    @property
    def rooms(self) -> tuple[Room, ...]:
        """As the last call of `pick` has left them."""
        return tuple(sorted(self._rooms.values()))

    def pick(self, resolved: ResolvedChain, inputs: tuple[str, ...], tensors: StepTensors) -> Picked:
        """Gradients that cannot stay sparse are made dense."""
        if not tensors.sparse and not self._rooms:
            return Picked(tensors, [])
        parameters, written, grads = self._parameters, list(tensors.written), list(tensors.grads)
        addresses, copies, positions = tensors.addresses.clone(), [], []
        for position in sorted({*tensors.sparse, *self._rooms}):
            member, grad = parameters.tracked[position], grads[position]
            rows = torch.zeros(0, dtype=torch.int64, device=member.param.device)
            if not self._keeps_idle_rooms if grad is None else not grad.is_sparse:
                del self._rooms[position]
                continue
            if grad is not None:
                rows, dense = self._rows_of(resolved, inputs, member, grad)
                grads[position], addresses[parameters.gradient_position(member)] = dense, address(dense)
            if room := self._rooms.get(position):
                padded = torch.nn.functional.pad(rows, (0, room.capacity - len(rows)))
                only_read = {operand.tensor.position for operand in inputs_among(member.slots).values()}
                for spec, dim in _by_row(member):
                    whole, at = written[spec.position], spec.position
                    written[at] = whole.index_select(dim, padded).contiguous()
                    addresses[at] = address(written[at])
                    copies += [(whole, dim, rows, written[at])] * (grad is not None and at not in only_read)
                positions += [_positions(padded, member.param.shape)] if room.needs_positions else []

        misfits = tensors.odd_strides.union(tensors.sparse)
        picked = tensors._replace(written=written, grads=grads, addresses=addresses, odd_strides=misfits, sparse=())
        return Picked(picked.with_more(positions), copies)

    def parameters(self) -> ParameterSet:
        """The description of what `pick` gives."""
        tracked, following = list(self._parameters.tracked), self._parameters.written_count
        for room in self.rooms:
            tracked[room.position] = _narrowed(tracked[room.position], room, following)
            following += room.needs_positions
        return dataclasses.replace(self._parameters, tracked=tuple(tracked)) if self._rooms else self._parameters

    def explain(self) -> list[str]:
        tracked = self._parameters.tracked
        lines = [
            f"Sparse rows: {tracked[position].name} steps {capacity:,} of its {tracked[position].param.shape[0]:,} rows"
            for position, capacity, _ in self.rooms
        ]
        reasons = self._why_dense.items()
        return lines + [
            f"Dense: {tracked[at].name} has a sparse gradient, but steps every row, because {why}"
            for at, why in reasons
        ]

    def _rows_of(
        self, resolved: ResolvedChain, inputs: tuple[str, ...], member: TrackedParam, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The distinct rows, and their gradients in a tensor that fills the room. With no room, it is all rows."""
        position, use = member.param.position, self._use(resolved, inputs, member)
        if use.why_dense:
            return self._all_rows(position, grad, use.why_dense)
        # A GPU could add repeated rows up in any order, and replicas would drift apart.
        (indices,), values = sparse_parts(grad if grad.is_cpu else grad.coalesce())
        rows, places = indices.unique(return_inverse=True)
        capacity = self._rooms[position].capacity if position in self._rooms else 0
        fitting = max(_LEAST_CAPACITY, 1 << (len(rows) * 5 // 4).bit_length())
        if 2 * fitting > len(grad):
            return self._all_rows(position, grad, "it has too few other rows for copying to pay")
        if not len(rows) < capacity <= _SLACK * max(len(rows), _LEAST_CAPACITY):
            capacity = fitting
        self._why_dense.pop(position, None)
        self._rooms[position] = Room(position, capacity, use.needs_positions)
        # In 16 bits, any other way to add repeated rows up would round otherwise than the dense gradient does.
        compact = torch.sparse_coo_tensor(places[None], values, (capacity, *grad.shape[1:]), check_invariants=False)
        return rows, compact.to_dense()

    def _all_rows(self, position: int, grad: Tensor, reason: str) -> tuple[Tensor, Tensor]:
        self._why_dense[position] = reason
        self._rooms.pop(position, None)
        return torch.zeros(0, dtype=torch.int64, device=grad.device), grad.to_dense()

    def _use(self, resolved: ResolvedChain, inputs: tuple[str, ...], member: TrackedParam) -> compiler.RowUse:
        key = resolved, member.param.position
        if key not in self._uses:
            try:
                self._uses[key] = compiler.rows_needed(
                    resolved, self._parameters.on(member.param.device), member, inputs
                )
            except compiler.Unfusable as error:
                self._uses[key] = compiler.RowUse(f"the model {error}")
        return self._uses[key]


def _by_row(member: TrackedParam) -> Iterator[tuple[TensorSpec, int]]:
    """The parameter and the entries that run along its rows, each with the dimension that does."""
    yield member.param, 0
    for tensor, spec in member.slots.values():
        if spec.dims and (0,) in spec.dims:
            yield tensor, spec.dims.index((0,))


def _narrowed(member: TrackedParam, room: Room, positions_at: int) -> TrackedParam:
    narrowed = {}
    for spec, dim in _by_row(member):
        shape = (*spec.shape[:dim], room.capacity, *spec.shape[dim + 1 :])
        narrowed[spec] = spec._replace(local_shape=shape, strides=contiguous_strides(shape))
    param = narrowed[member.param]
    slots = {slot: Operand(narrowed.get(tensor, tensor), spec) for slot, (tensor, spec) in member.slots.items()}
    if room.needs_positions:
        slots[Slot(Role.POSITIONS)] = Operand.like_param(param._replace(position=positions_at, dtype=torch.int64))
    return member._replace(param=param, slots=slots)


def _positions(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    length = math.prod(shape[1:])
    return (rows[:, None] * length + torch.arange(length, device=rows.device)).view(len(rows), *shape[1:])
