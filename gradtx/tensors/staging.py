"""Copies between the host and accelerators, through a few pinned buffers and on streams of their own."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.devices import HOST, current_stream, traits

BUFFER_BYTES = 16 << 20
_BUFFERS = 2  # For each direction: the host works on one while the other travels.
_ALIGNMENT = 64


class Piece(NamedTuple):
    """A run of a device tensor's elements, in row-major order."""

    tensor: Tensor
    start: int
    stop: int
    key: int = 0  # What the caller knows the tensor by.


Parcel: TypeAlias = list[Piece]  # They lie on one device, and fit into one buffer.


def pool_bytes() -> int:
    return 2 * _BUFFERS * BUFFER_BYTES


def room_for(count: int, dtype: torch.dtype) -> int:
    """The bytes of a buffer that so many elements take."""
    return -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def parcels_of(pieces: Iterable[Piece], unit: int = 1) -> list[Parcel]:
    """Only a piece that is larger than a buffer is cut, at multiples of `unit` elements."""
    parcels: list[Parcel] = []
    used = 0
    for tensor, start, stop, key in pieces:
        most = BUFFER_BYTES // tensor.itemsize // unit * unit
        for first in range(start, stop, most):
            piece = Piece(tensor, first, min(stop, first + most), key)
            size = room_for(piece.stop - first, tensor.dtype)
            if not parcels or used + size > BUFFER_BYTES or parcels[-1][0].tensor.device != tensor.device:
                parcels.append([])
                used = 0
            parcels[-1].append(piece)
            used += size
    return parcels


def whole_pieces(tensors: Iterable[tuple[int, Tensor]]) -> list[Piece]:
    return [Piece(tensor, 0, tensor.numel(), key) for key, tensor in tensors]


@dataclass
class _Buffer:
    memory: Tensor
    in_use: torch.Event | None = None  # Until this has passed.

    def wait(self) -> None:
        if self.in_use:
            self.in_use.synchronize()
            self.in_use = None

    def views(self, parcel: Parcel) -> list[Tensor]:
        sizes = [room_for(stop - start, tensor.dtype) for tensor, start, stop, _ in parcel]
        parts = self.memory[: sum(sizes)].split(sizes)
        return [
            part.view(each.tensor.dtype)[: each.stop - each.start] for part, each in zip(parts, parcel, strict=True)
        ]


class Pool:
    def __init__(self, device: torch.device) -> None:
        """`device` is of the kind that it serves."""
        is_pinned = traits(device).has_streams
        down, up = (
            [_Buffer(torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=HOST, pin_memory=is_pinned)) for _ in buffers]
            for buffers in [range(_BUFFERS)] * 2
        )
        self._down, self._up = itertools.cycle(down), itertools.cycle(up)
        self._streams: dict[torch.device, torch.Stream] = {}

    def arriving(self, parcels: Sequence[Parcel]) -> Iterator[list[Tensor]]:
        """Start to download. Each parcel's values are valid until the next are asked for."""
        started = self._start_download(parcels[0]) if parcels else None

        def in_turn(started: tuple[_Buffer, list[Tensor]] | None) -> Iterator[list[Tensor]]:
            for following in [*parcels[1:], None] if started else ():
                assert started is not None
                (buffer, values), started = started, self._start_download(following) if following else None
                buffer.wait()
                yield values

        return in_turn(started)

    def download(self, pieces: Iterable[Piece], targets: Callable[[int], Tensor]) -> None:
        """`targets` gives a contiguous tensor on the host for each key."""
        parcels = parcels_of(pieces)
        assemble(parcels, self.arriving(parcels), targets)

    def upload(self, pieces: Iterable[Piece], sources: Callable[[int], Tensor]) -> None:
        """The sources may change at once. The device has their values only after `join`."""
        for parcel in parcels_of(pieces):
            with self._copying(buffer := next(self._up), parcel) as views:
                for piece, view in zip(parcel, views, strict=True):
                    view.copy_(sources(piece.key).view(-1)[piece.start : piece.stop])
                    rows, dense, part = _located(piece)
                    part.copy_(view, non_blocking=buffer.memory.is_pinned())
                    if dense is not rows:
                        rows.copy_(dense)

    def join(self) -> None:
        """Make the devices' own work wait for the copies."""
        for device, stream in self._streams.items():
            torch.accelerator.current_stream(device).wait_stream(stream)

    def _start_download(self, parcel: Parcel) -> tuple[_Buffer, list[Tensor]]:
        with self._copying(buffer := next(self._down), parcel) as views:
            for piece, view in zip(parcel, views, strict=True):
                view.copy_(_located(piece)[2], non_blocking=buffer.memory.is_pinned())
        return buffer, views

    @contextmanager
    def _copying(self, buffer: _Buffer, parcel: Parcel) -> Iterator[list[Tensor]]:
        buffer.wait()
        device = parcel[0].tensor.device
        if (current := current_stream(device)) is None:
            yield buffer.views(parcel)
            return
        if device not in self._streams:
            self._streams[device] = torch.Stream(device)
        with self._streams[device] as stream:
            stream.wait_stream(current)
            try:
                yield buffer.views(parcel)
            finally:
                buffer.in_use = stream.record_event()


def assemble(parcels: Sequence[Parcel], arriving: Iterator[list[Tensor]], targets: Callable[[int], Tensor]) -> None:
    for parcel, values in zip(parcels, arriving, strict=False):
        for (_, start, stop, key), each in zip(parcel, values, strict=True):
            targets(key).view(-1)[start:stop].copy_(each)


def _located(piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that hold a piece, the same rows contiguous, and the piece in those. So a copy is never much larger."""
    tensor, start, stop, _ = piece
    if tensor.is_contiguous():
        return tensor, tensor, tensor.view(-1)[start:stop]
    length = math.prod(tensor.shape[1:])
    rows = tensor[start // length : -(-stop // length)]
    dense = rows.contiguous()
    return rows, dense, dense.view(-1)[start % length :][: stop - start]


@contextmanager
def host_memory(needed: int) -> Iterator[None]:
    """For allocations that take so many bytes in all. The caller must let go of them after an error."""
    problem = f"offload=True needs {needed / 1e6:,.0f} MB of the host's memory"
    advice = "Nothing was changed. gradtx.estimate_memory shows what a narrower state_dtype would need."
    # Linux would grant more than it has, and kill the process later.
    if hasattr(os, "sysconf") and needed > (total := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise torch.OutOfMemoryError(f"{problem}, but the machine has {total / 1e6:,.0f} MB. {advice}")
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "memory" not in str(error).lower():
            raise
        raise torch.OutOfMemoryError(f"{problem}, and could not get it. {advice}") from error
