"""Turns tensors of any dtypes, with uneven shards, into rows of bytes that are equally long on all ranks, and back."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from gradtx.core.devices import HOST
from gradtx.tensors.sharding import Split, take

_ALIGNMENT = 16


class Piece:
    """One kind of tensor in a row. Each rank's part is padded to the shape of the largest.

    Args:
        splits: How each of its dimensions is split.
        dtype: Of its elements.
        mesh: For each mesh dimension that splits the parameter, in order, its size and this rank's coordinate.
    """

    def __init__(self, splits: Sequence[Split], dtype: torch.dtype, mesh: Mapping[int, tuple[int, int]]) -> None:
        self.splits, self.dtype, self._mesh = splits, dtype, mesh
        self.is_split = any(split.mesh_dims for split in splits)
        self.shape = [sum(map(len, split.parts)) for split in splits]
        self.own_shape = [len(split.parts[self._own_position(split)]) for split in splits]
        self._padded = [split.longest for split in splits]
        self._bytes = math.prod(self._padded) * dtype.itemsize
        self.width = -(-self._bytes // _ALIGNMENT) * _ALIGNMENT
        # Rows have a first dimension, then one for each of the mesh's, and then the tensor's.
        position_of = {dim: position for position, dim in enumerate(mesh, 1)}
        self._order = [
            each
            for at, split in enumerate(splits, 1 + len(mesh))
            for each in (*map(position_of.__getitem__, split.mesh_dims), at)
        ]
        self._copies = [position for position in position_of.values() if position not in self._order]

    def own_parts(self, rows: Tensor) -> Tensor:
        """A view of this rank's parts in `(tensors, width)` bytes."""
        return self._typed(rows)[(slice(None), *map(slice, self.own_shape))]

    def assemble(self, rows: Tensor) -> Tensor:
        """Whole tensors, from `(tensors, *mesh, width)` bytes."""
        # Ranks along a mesh dimension that splits none of this piece's dimensions all sent the same.
        padded = self._typed(rows).permute(*self._copies, 0, *self._order)[(0,) * len(self._copies)]
        tensors = padded.reshape(len(rows), *(len(split.parts) * split.longest for split in self.splits))
        for dim, (sources, _) in self._places.items():
            tensors = take(tensors, dim, sources)
        return tensors.contiguous()

    def cut(self, tensor: Tensor, row: Tensor) -> None:
        """Write every rank's part of a whole tensor into `(*mesh, width)` bytes."""
        tensors = tensor.reshape(1, *self.shape)
        for dim, (_, padded) in self._places.items():
            tensors = take(tensors, dim, padded)
        target = self._typed(row[None]).permute(*self._copies, 0, *self._order)
        target.copy_(tensors.reshape(target.shape[len(self._copies) :]))

    def _typed(self, rows: Tensor) -> Tensor:
        return rows[..., : self._bytes].view(self.dtype).view((*rows.shape[:-1], *self._padded))

    def _own_position(self, split: Split) -> int:
        position = 0
        for size, coordinate in map(self._mesh.__getitem__, split.mesh_dims):
            position = position * size + coordinate
        return position

    @cached_property
    def _places(self) -> dict[int, tuple[Tensor, Tensor]]:
        """For each split dimension: where each index stands among the padded parts, and which index stands where."""
        found = {}
        for dim, (split, size) in enumerate(zip(self.splits, self.shape, strict=True), 1):
            if split.mesh_dims:
                sources = torch.empty(size, dtype=torch.int64, device=HOST)
                for rank, indices in enumerate(split.parts):
                    sources[indices] = rank * split.longest + torch.arange(len(indices), device=HOST)
                padded = sources.new_zeros(len(split.parts) * split.longest)
                padded[sources] = torch.arange(size, device=HOST)
                found[dim] = sources, padded
        return found


def columns(rows: Tensor, pieces: Sequence[Piece]) -> Sequence[Tensor]:
    """The bytes of each piece."""
    return rows.split_with_sizes([piece.width for piece in pieces], -1)
