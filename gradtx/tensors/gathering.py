"""Gathers many sharded tensors, of any dtypes and with uneven shards, in one collective for each mesh dimension."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.axes import Axes
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.sharding import Shards, take

_ALIGNMENT = 16


class Piece(NamedTuple):
    """This rank's part of a tensor that has a dimension for each of a parameter's `axes`."""

    shards: Shards
    axes: Axes
    dtype: torch.dtype
    part: Tensor | None  # Without one, this rank sends zeros and assembles nothing.

    @property
    def padded_shape(self) -> list[int]:
        return [self.shards.split(axis).longest for axis in self.axes]


def gather(collectives: Collectives, pieces: Sequence[Piece], device: torch.device) -> list[Tensor | None]:
    """The whole tensors. Their parameters must be split over the same dimensions of one mesh."""
    mesh, mesh_dims = pieces[0].shards.mesh, pieces[0].shards.mesh_dims(None)
    spans, end = [], 0
    for piece in pieces:
        size = math.prod(piece.padded_shape) * piece.dtype.itemsize
        spans.append(slice(end, end + size))
        end += -(-size // _ALIGNMENT) * _ALIGNMENT
    data = torch.zeros(end, dtype=torch.uint8, device=device)
    for piece, own in zip(pieces, spans, strict=True):
        if piece.part is not None:
            data[own].view(piece.dtype).view(piece.padded_shape)[tuple(map(slice, piece.part.shape))] = piece.part
    for dim in reversed(mesh_dims):
        data = collectives.all_gather(mesh.get_group(dim), data.flatten())
    rows = data.unflatten(1, (-1, end))
    return [
        None if piece.part is None else _assemble(piece, rows[..., own].view(piece.dtype), mesh_dims)
        for piece, own in zip(pieces, spans, strict=True)
    ]


def _assemble(piece: Piece, rows: Tensor, mesh_dims: tuple[int, ...]) -> Tensor:
    splits = [piece.shards.split(axis) for axis in piece.axes]
    stacked = rows.view(*map(piece.shards.mesh.size, mesh_dims), *piece.padded_shape)
    order = [
        dim
        for position, split in enumerate(splits, len(mesh_dims))
        for dim in (*map(mesh_dims.index, split.mesh_dims), position)
    ]
    # Ranks along a mesh dimension that splits none of the piece's axes all sent the same.
    copies = [dim for dim in range(len(mesh_dims)) if dim not in order]
    padded = stacked.permute(*copies, *order)[(0,) * len(copies)]
    tensor = padded.reshape([len(split.parts) * split.longest for split in splits])
    for dim, split in enumerate(splits):
        if split.mesh_dims:
            sources = torch.empty(sum(map(len, split.parts)), dtype=torch.int64, device="cpu")
            for rank, indices in enumerate(split.parts):
                sources[indices] = rank * split.longest + torch.arange(len(indices), device="cpu")
            tensor = take(tensor, dim, sources)
    return tensor.contiguous()
