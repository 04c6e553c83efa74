"""Sharded tensors: their local parts, and which rank holds which elements."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx import torch_internals
from gradtx.core.axes import DimAxes
from gradtx.core.devices import HOST, moved


def is_dtensor(tensor: object) -> bool:
    # Importing the module takes a second, and whoever holds a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    part: Tensor = torch_internals.local_shard(tensor) if is_dtensor(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """All of a tensor. A shard that was offloaded goes by way of the mesh's device, which its ranks can reach."""
    gathered: Tensor = on_mesh_device(tensor).full_tensor() if is_dtensor(tensor) else tensor
    return gathered


def on_mesh_device(tensor: Any) -> Any:
    kind = tensor.device_mesh.device_type
    return tensor if tensor.device.type in (kind, "meta") else tensor.to(kind)


class Split(NamedTuple):
    """How one axis is split between ranks."""

    mesh_dims: tuple[int, ...]
    parts: tuple[Tensor, ...]  # The indices that each rank holds, by its coordinates in row-major order.

    @property
    def longest(self) -> int:
        return max(map(len, self.parts))


@dataclass(frozen=True)
class Shards:
    """How one parameter, and whatever runs along its axes, is laid over a device mesh."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, param: Any) -> "Shards | None":
        if not is_dtensor(param):
            return None
        if param.is_complex() or any(each.is_partial() for each in param.placements):
            raise ValueError(f"The DTensor {name!r} must be real, and sharded or replicated: it is {param.placements}.")
        return cls(param.device_mesh, tuple(param.placements), tuple(param.shape))

    @property
    def cuts_rows(self) -> bool:
        """Whether some number of ranks would share a row. Blocks then end where a shard does, and so depend on it."""
        return any(not each.is_replicate() and (each.dim > 0 or len(self.shape) == 1) for each in self.placements)

    @property
    def first_index(self) -> int:
        """Of this rank's elements, if the shards are laid end to end. For shards of rows, that is their true place."""
        position = 0
        for dim in self.mesh_dims(None):
            position = position * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return position * math.prod(self.split(axis).longest for axis in range(len(self.shape)))

    def offset(self, axis: int) -> int:
        """The first index along `axis` that this rank holds."""
        split, position = self.split(axis), 0
        for dim in split.mesh_dims:
            position = position * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return int(split.parts[position][0]) if len(split.parts[position]) else 0

    def has_gaps(self, axis: int) -> bool:
        """Whether some rank holds indices along `axis` that are not one run."""
        return any(len(part) and int(part[-1] - part[0]) >= len(part) for part in self.split(axis).parts)

    def mesh_dims(self, axes: Sequence[int] | None) -> tuple[int, ...]:
        """The dimensions of the mesh over which any of `axes`, or any axis at all, is split."""
        return tuple(
            index
            for index, each in enumerate(self.placements)
            if not each.is_replicate() and self.mesh.size(index) > 1 and (axes is None or each.dim in axes)
        )

    def groups(self, axes: Sequence[int] | None) -> list[dist.ProcessGroup]:
        return [self.mesh.get_group(index) for index in self.mesh_dims(axes)]

    def split(self, axis: int) -> Split:
        dims = self.mesh_dims([axis])
        cuts = tuple((_along(self.placements[dim], 0), self.mesh.size(dim)) for dim in dims)
        return Split(dims, _parts(self.shape[axis], cuts))

    def of_entry(self, dims: DimAxes | None, shape: Sequence[int]) -> "Shards | None":
        """How a state entry of this shape lies. One that is not made of the axes is split by rows, if it has any."""
        from torch.distributed.tensor import Replicate, Shard

        if dims is None and len(shape) > 1:
            placements = tuple(each if each.is_replicate() else Shard(0) for each in self.placements)
            return Shards(self.mesh, placements, tuple(shape))
        if not (dim_of := {axes[0]: dim for dim, axes in enumerate(dims or ()) if axes}):
            return None
        placements = tuple(
            Replicate() if each.is_replicate() or each.dim not in dim_of else _along(each, dim_of[each.dim])
            for each in self.placements
        )
        return Shards(self.mesh, placements, tuple(shape))

    def distribute(self, tensor: Any) -> Tensor:
        """A DTensor that is laid out so, from a DTensor or from a tensor that every rank has."""
        from torch.distributed.tensor import distribute_tensor

        if is_dtensor(tensor) and tensor.device_mesh == self.mesh and tuple(tensor.placements) == self.placements:
            return tensor  # type: ignore[no-any-return]
        return distribute_tensor(whole(tensor).detach(), self.mesh, self.placements, src_data_rank=None)

    def join(self, part: Tensor) -> Tensor:
        """A DTensor that is laid out so, from this rank's part."""
        from torch.distributed.tensor import DTensor

        whole = torch.empty(self.shape, device="meta")
        joined = DTensor.from_local(
            part.contiguous(), self.mesh, self.placements, shape=whole.shape, stride=whole.stride()
        )
        return joined.to(part.device)


def own_part(tensor: Any, shards: Shards | None) -> Tensor:
    """The part of `tensor` that `shards` give this rank. With none, it is the whole."""
    return local(shards.distribute(tensor)) if shards else whole(tensor)


def take(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    """`index_select` by indices on the host, without waiting for the device."""
    first = int(indices[0]) if len(indices) else 0
    if torch.equal(indices, torch.arange(first, first + len(indices), device=HOST)):
        return tensor.narrow(dim, first, len(indices))
    return tensor.index_select(dim, moved(indices, tensor.device))


def _along(placement: Any, dim: int) -> Any:
    """The same kind of placement, for another dimension."""
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(dim, **strided)


@functools.lru_cache(maxsize=256)
def _parts(size: int, cuts: tuple[tuple[Any, int], ...]) -> tuple[Tensor, ...]:
    parts = [torch.arange(size, device=HOST)]
    for placement, count in cuts:
        parts = [piece for part in parts for piece in torch_internals.split_as_placed(placement, part, count)]
    return tuple(parts)
