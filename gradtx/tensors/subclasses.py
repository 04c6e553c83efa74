"""Plain tensors that stand for parameters of a subclass, such as torchao's weights, so that kernels can step them.

A step reads a plain tensor, and then gives it back with the subclass's own `copy_`. If the subclass only wraps a plain
tensor, that very tensor is stepped, and `copy_` has nothing to move. It still tells the subclass of the change.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx import torch_internals
from gradtx.core.devices import HOST
from gradtx.tensors.memory import is_wrapper
from gradtx.tensors.sharding import is_dtensor, local


class Unwrapping(NamedTuple):
    """How to read and write one tensor of a subclass."""

    kind: type
    attribute: str | None  # It holds the values as they are. With none, they must be copied out.

    @classmethod
    def of(cls, tensor: Tensor) -> "Unwrapping | None":
        """None if there is nothing to unwrap. Under a fake mode there is no plain tensor to be had."""
        if not is_wrapper(part := local(tensor)) or is_wrapper(torch.empty(0, device=HOST)):
            return None
        return cls(type(part), _attribute_with_values(part))

    def fits(self, tensor: Tensor) -> bool:
        return type(local(tensor)) is self.kind

    def read(self, tensor: Any) -> Tensor:
        """Plain values, sharded as `tensor` is."""
        part = local(tensor)
        values = getattr(part, self.attribute).detach() if self.attribute else _copied_out(part)
        return torch_internals.with_shard(tensor, values) if is_dtensor(tensor) else values

    def write(self, tensor: Tensor, values: Tensor) -> None:
        # A subclass that quantizes might round the same values differently, and a skipped step must change nothing.
        if self.attribute or not torch.equal(local(values), _copied_out(local(tensor))):
            local(tensor).copy_(local(values))
            torch.autograd.graph.increment_version(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    """For reading only: `tensor` itself, or a plain copy if it is of a subclass."""
    if not is_wrapper(part := local(tensor)):
        return tensor
    return Unwrapping(type(part), None).read(tensor)


def _copied_out(part: Tensor) -> Tensor:
    values = torch.empty(part.shape, dtype=part.dtype, device=part.device)
    values.copy_(part.detach())
    return values


def _attribute_with_values(part: Any) -> str | None:
    """An inner tensor of the right shape may still be scaled or shifted, so a small instance is tried."""
    try:
        names, metadata = part.__tensor_flatten__()
        name = next(name for name in names if _is_plain_like(getattr(part, name), part))
        shape = [min(size, 3) for size in getattr(part, name).shape]
        sample = torch.linspace(-1.7, 2.3, torch.Size(shape).numel(), device=part.device).to(part.dtype).view(shape)
        small = type(part).__tensor_unflatten__({name: sample.clone()}, metadata, sample.shape, sample.stride())
        reads_right = torch.equal(_copied_out(small), sample)
        small.copy_(sample / 3)
        return name if reads_right and torch.equal(getattr(small, name), sample / 3) else None
    except Exception:  # It has no such tensor, or needs more than that one. A subclass may say so in any way.
        return None


def _is_plain_like(inner: Tensor, part: Tensor) -> bool:
    return not is_wrapper(inner) and (inner.shape, inner.dtype, inner.device) == (part.shape, part.dtype, part.device)
