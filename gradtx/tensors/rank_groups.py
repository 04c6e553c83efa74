"""Ranks that share the work on some tensors. Each tensor has an owner, who gets all its parts and hands out the result.

Data moves along one dimension of the mesh after another, so no new process group is needed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.axes import Axes
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.sharding import Shards


class Hop(NamedTuple):
    group: dist.ProcessGroup
    size: int
    coordinate: int
    mesh_dim: int | None  # None if its ranks hold the same data.


class RankGroup(NamedTuple):
    hops: tuple[Hop, ...]

    @classmethod
    def of(cls, shards: Shards | None, local_axes: Axes, replicas: dist.ProcessGroup | None) -> "RankGroup":
        """Ranks that hold different slices along `local_axes` are in different groups."""
        if shards is None:
            groups = [(replicas, None)] if replicas else []
        else:
            splitting, apart = shards.mesh_dims(None), shards.mesh_dims(local_axes)
            dims = [dim for dim in range(shards.mesh.ndim) if dim not in apart]
            groups = [(shards.mesh.get_group(dim), dim if dim in splitting else None) for dim in dims]  # type: ignore[misc]
        return cls(tuple(Hop(group, group.size(), group.rank(), dim) for group, dim in groups if group.size() > 1))

    @property
    def size(self) -> int:
        return math.prod(hop.size for hop in self.hops)

    @property
    def position(self) -> int:
        """This rank's, with the last hop's coordinate running fastest."""
        return sum(hop.coordinate * RankGroup(self.hops[at:]).size for at, hop in enumerate(self.hops, 1))

    @property
    def mesh(self) -> dict[int, tuple[int, int]]:
        """The size, and this rank's coordinate, of each mesh dimension along which ranks hold different parts."""
        return {hop.mesh_dim: (hop.size, hop.coordinate) for hop in self.hops if hop.mesh_dim is not None}

    def collect(self, collectives: Collectives, rows: Tensor, owners: list[int]) -> Callable[[], Tensor]:
        """Start to send `(tensors, width)` bytes to their sorted `owners`. The function gives `(own, *mesh, width)`."""

        def ready(rows: Tensor) -> Callable[[], Tensor]:
            return lambda: rows

        def send(hop: Hop, counts: list[int], rows: Tensor) -> Callable[[], Tensor]:
            own, shape = counts[hop.coordinate], rows.shape[1:]
            if hop.mesh_dim is None:
                return ready(rows.split(counts)[hop.coordinate])
            sizes = [count * shape.numel() for count in counts]
            arrived = collectives.all_to_all(hop.group, rows.flatten(), sizes, [sizes[hop.coordinate]] * hop.size)
            return lambda: arrived().view(hop.size, own, *shape).movedim(0, -2)

        pending = ready(rows)
        for hop, counts in zip(self.hops, self._counts(owners), strict=True):
            pending = send(hop, counts, pending())
        return pending

    def hand_out(self, collectives: Collectives, rows: Tensor, owners: list[int]) -> Tensor:
        """The way back: from `(own, *mesh, width)` bytes to this rank's `(tensors, width)`."""
        for hop, counts in reversed(list(zip(self.hops, self._counts(owners), strict=True))):
            if hop.mesh_dim is None:
                padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
                gathered = collectives.all_gather(hop.group, padded.flatten()).unflatten(1, padded.shape)
                rows = torch.cat([each[:count] for each, count in zip(gathered, counts, strict=True)])
                continue
            shape = torch.Size([*rows.shape[1:-2], rows.shape[-1]])
            sizes = [count * shape.numel() for count in counts]
            data = rows.movedim(-2, 0).flatten()
            rows = collectives.all_to_all(hop.group, data, [sizes[hop.coordinate]] * hop.size, sizes)().view(
                sum(counts), *shape
            )
        return rows

    def _counts(self, owners: list[int]) -> list[list[int]]:
        """For each hop, how many of the tensors that have come this way go on to each of its ranks."""
        found, block = [], self.size
        for hop in self.hops:
            block //= hop.size
            coordinates = [owner // block for owner in owners]
            found.append([coordinates.count(each) for each in range(hop.size)])
            owners = [owner % block for owner in owners if owner // block == hop.coordinate]
        return found
