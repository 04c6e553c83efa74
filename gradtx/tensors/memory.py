"""Where a tensor's elements lie: its strides, whether its memory is there, and whether another tensor shares it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.devices import HOST, traits
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import local
from gradtx.torch_internals import is_zero_tensor

Strides: TypeAlias = tuple[int, ...]


class Span(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    start: int
    end: int


def plain(tensor: Tensor) -> Tensor:
    """The real numbers of `tensor` that this rank holds."""
    return as_real(local(tensor))


def contiguous_strides(shape: Sequence[int]) -> Strides:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(1, size))
    return tuple(strides[: len(shape)])


def same_order(shape: Sequence[int], first: Strides, second: Strides) -> bool:
    """Whether both strides put each element of a tensor in the same place."""
    return first == second or 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Sequence[int], strides: Strides) -> bool:
    """Whether the elements fill one block of memory, in any order of the axes."""
    filled = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != filled:
            return False
        filled *= size
    return True


def with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass decides what the tensor's values are, so that its address says nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_lazy(tensor: Tensor) -> bool:
    """Whether a flag changes what the memory means. Autograd hands out such gradients, and a zero one has no memory."""
    return tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor)


def materialized(tensor: Tensor) -> Tensor:
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def is_addressed(tensor: Tensor) -> bool:
    """Whether the tensor's elements are to be found at its address."""
    return (
        traits(tensor.device).pointers is not None
        and tensor.layout == torch.strided
        and not is_wrapper(tensor)
        and not is_zero_tensor(tensor)
    )


def reach(tensor: Tensor) -> int:
    """The number of bytes from the first element to the end of the last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_freed(tensor: Tensor) -> bool:
    """Whether the storage has shrunk under the tensor, as FSDP and offloading libraries make it do."""
    tensor = local(tensor)
    if not is_addressed(tensor) or not tensor.numel():
        return False
    return tensor.untyped_storage().nbytes() < int(tensor.storage_offset()) * tensor.itemsize + reach(tensor)


def require_memory(tensor: Tensor, description: str) -> None:
    """Even torch's own operations crash on a freed tensor."""
    if is_freed(tensor):
        raise ValueError(f"{description} has no memory of its own: its storage was freed or shrunk. Restore it first.")


def address(tensor: Tensor) -> int:
    """As a table of int64 holds it. On Intel's GPUs the highest bit is set."""
    pointer = tensor.data_ptr()
    return pointer - (pointer >> 63 << 64)


@cache
def nowhere(device: torch.device) -> Tensor:
    """Scalar kernels read a gradient's address whether or not there is one, and a CUDA graph may keep it for good."""
    with torch.inference_mode(False):
        return torch.zeros(2, dtype=torch.int64, device=device)


def origin(tensor: Tensor) -> int:
    """What a span adds to an address. Where pointers are handles, it sets each storage far from all the others."""
    if tensor.is_cpu or traits(tensor.device).pointers == "addresses":
        return 0
    return tensor.untyped_storage().data_ptr() << 64


def span(tensor: Tensor) -> Span:
    start = origin(tensor) + address(tensor)
    return Span(start, start + reach(tensor))


def repeats_elements(tensor: Tensor) -> bool:
    """Whether two elements lie at one address, as in an expanded tensor."""
    if tensor.is_contiguous() or not tensor.numel():
        return False
    reached = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reached:
            return not stride or (is_addressed(tensor) and _share_bytes([tensor]))
        reached += stride * (size - 1)
    return False


def merge_spans(tensors: Sequence[Tensor]) -> list[tuple[Span, list[int]]]:
    """The stretches of memory that the tensors reach over, in order, each with the positions of those that do."""
    merged: list[tuple[Span, list[int]]] = []
    spans = [(span(each), position) for position, each in enumerate(tensors) if is_addressed(each) and each.numel()]
    for own, position in sorted(spans):
        if merged and own.start < merged[-1][0].end:
            (start, end), positions = merged[-1]
            positions.append(position)
            merged[-1] = Span(start, max(end, own.end)), positions
        else:
            merged.append((own, [position]))
    return merged


def share_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether tensors of one stretch have a byte in common. Two column blocks of one matrix have none."""
    return len(tensors) > 1 and (all(is_dense(each.shape, each.stride()) for each in tensors) or _share_bytes(tensors))


def _share_bytes(tensors: Sequence[Tensor]) -> bool:
    spans = list(map(span, tensors))
    first = min(each.start for each in spans)
    is_used = torch.zeros(max(each.end for each in spans) - first, dtype=torch.bool, device=HOST)
    for tensor, own in zip(tensors, spans, strict=True):
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        is_used.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), own.start - first).fill_(True)
    return int(is_used.count_nonzero()) < sum(tensor.nbytes for tensor in tensors)
