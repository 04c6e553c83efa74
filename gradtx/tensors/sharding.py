"""Sharded tensors: their local parts, and the collectives that make a reduction mean the whole tensor."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.tracing.recorder import Labels, shape_of


def is_dtensor(tensor: object) -> bool:
    # Importing the module takes a second, and whoever holds a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part. Call it with gradients disabled."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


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

    def groups(self, axes: Sequence[int] | None) -> list[dist.ProcessGroup]:
        """The groups of ranks over which any of `axes`, or any axis at all, is split."""
        return [
            self.mesh.get_group(index)
            for index, each in enumerate(self.placements)
            if not each.is_replicate() and self.mesh.size(index) > 1 and (axes is None or each.dim in axes)
        ]

    def gather(self, part: Tensor, labels: Labels) -> Tensor:
        """The whole of a tensor, from this rank's part."""
        from torch.distributed.tensor import DTensor

        whole = torch.empty(shape_of(labels, self.shape), device="meta")
        wrapped = DTensor.from_local(part, self.mesh, self._placed(labels), shape=whole.shape, stride=whole.stride())
        return wrapped.full_tensor()

    def distribute(self, tensor: Any, labels: Labels) -> Tensor:
        """A DTensor that is laid out like the parameter, from a DTensor or from a tensor that every rank has."""
        from torch.distributed.tensor import distribute_tensor

        placements = self._placed(labels)
        if is_dtensor(tensor):
            if tensor.device_mesh == self.mesh and tuple(tensor.placements) == placements:
                return tensor  # type: ignore[no-any-return]
            tensor = tensor.full_tensor()
        return distribute_tensor(tensor.detach(), self.mesh, placements, src_data_rank=None)

    def _placed(self, labels: Labels) -> tuple[Any, ...]:
        from torch.distributed.tensor import Replicate

        placements = []
        for each in self.placements:
            dim = (
                None if each.is_replicate() else next((i for i, label in enumerate(labels) if each.dim in label), None)
            )
            if dim is None:
                placements.append(Replicate())
            elif labels[dim] != (each.dim,):
                raise ValueError(
                    "A stage that runs through torch cannot take a sharded axis that was merged with another."
                )
            else:
                strided = {"split_factor": each.split_factor} if hasattr(each, "split_factor") else {}
                placements.append(type(each)(dim, **strided))
        return tuple(placements)


def all_reduce(group: dist.ProcessGroup, sums: Tensor, maxima: Tensor) -> tuple[Tensor, Tensor]:
    """Sums and maxima in one collective: each rank's maxima are summed into slots of their own."""
    slots = maxima.new_zeros(dist.get_world_size(group), len(maxima))
    slots[dist.get_rank(group)] = maxima
    packed = torch.cat([sums, slots.flatten()])
    dist.all_reduce(packed, group=group)
    return packed[: len(sums)], packed[len(sums) :].view_as(slots).amax(0)


def exchange(group: dist.ProcessGroup, operations: list[str], values: list[Tensor]) -> list[Tensor]:
    """Combine the parts of totals with ranks that hold other parameters."""
    stacked = torch.stack(values)
    sums, maxima = all_reduce(group, stacked, stacked)
    return [(sums if operation == "sum" else maxima)[position] for position, operation in enumerate(operations)]
