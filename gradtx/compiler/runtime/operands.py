"""Hands the caller's tensors to the kernels: in place where their layout allows, and through a copy otherwise."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import Node
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import local

Strides = tuple[int, ...]


def plain(tensor: Tensor) -> Tensor:
    """The real numbers of `tensor` that this rank holds."""
    return as_real(local(tensor))


def contiguous_strides(shape: Sequence[int]) -> Strides:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(1, size))
    return tuple(strides[: len(shape)])


def has_strides(tensor: Tensor, strides: Strides) -> bool:
    actual = tensor.stride()
    return actual == strides or all(
        size <= 1 or a == b for size, a, b in zip(tensor.shape, actual, strides, strict=True)
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the axes."""
    return (
        tensor.is_contiguous()
        or tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
    )


def with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class Column:
    """A parameter or a state entry, for each member of a family."""

    def __init__(self, workspace: Workspace, node: Node, owners: list[Tensor], orders: list[Strides] | None) -> None:
        """`orders` are the strides that all of a member's operands must share, if not contiguous ones."""
        self.workspace, self.node, self.owners = workspace, node, owners
        self.tensors = [plain(owner) for owner in owners]
        self.strides = orders or [contiguous_strides(tensor.shape) for tensor in self.tensors]
        self.copied = [i for i, tensor in enumerate(self.tensors) if not has_strides(tensor, self.strides[i])]
        # A DTensor and its local part count their versions apart.
        self.versioned = [owners] if all(map(operator.is_, owners, self.tensors)) else [owners, self.tensors]
        workspace.bind(node, self.tensors)

    def copy_in(self) -> None:
        tensors = list(self.tensors)
        for member in self.copied:
            tensors[member] = with_strides(tensors[member], self.strides[member])
        self.workspace.bind(self.node, tensors)

    def copy_out(self, is_written: Sequence[bool]) -> None:
        for member in self.copied:
            if is_written[member]:
                self.tensors[member].copy_(self.workspace.tensors[self.node][member])

    def release(self) -> None:
        self.workspace.tensors[self.node] = self.tensors


class Gradients(NamedTuple):
    tensors: list[Tensor | None]  # For each member: dense, real and local, with its shape.
    pattern: object  # The same object only while the same members have gradients, with the same strides.


class GradientColumn:
    """The gradient, for each member of a family."""

    def __init__(self, workspace: Workspace, node: Node, positions: list[int], strides: list[Strides]) -> None:
        self.workspace, self.node, self.positions, self.strides = workspace, node, positions, strides
        self.copied: list[int] = []
        self._absent: list[int] = []
        self._nothing = torch.zeros(1, dtype=node.dtype, device=workspace.device)

    def inspect(self, grads: Gradients) -> None:
        own = list(map(grads.tensors.__getitem__, self.positions))
        self._absent = [member for member, grad in enumerate(own) if grad is None]
        self.copied = [
            member
            for member, grad in enumerate(own)
            if grad is not None and not has_strides(grad, self.strides[member])
        ]

    def bind(self, grads: Gradients) -> None:
        """`grads` must have the pattern that was last inspected."""
        own: list[Any] = list(map(grads.tensors.__getitem__, self.positions))
        for member in self._absent:
            own[member] = self._nothing
        for member in self.copied:
            own[member] = with_strides(own[member], self.strides[member])
        self.workspace.bind(self.node, own)

    def release(self) -> None:
        self.workspace.tensors.pop(self.node, None)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass decides what the tensor's values are, so that its address says nothing."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_lazy(tensor: Tensor) -> bool:
    """Whether a flag changes what the memory means. Autograd hands out such gradients, and a zero one has no memory."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def materialized(tensor: Tensor) -> Tensor:
    return (
        torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if tensor._is_zerotensor()
        else tensor.resolve_neg()
    )
