"""The boundary between the caller's pytrees and the flat, real, dense tensors that rules see."""

from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradtx.core.messages import shortened

PyTree: TypeAlias = Any


class Flattened:
    """A tree of parameters as `{dotted name: tensor}`."""

    def __init__(self, params: PyTree) -> None:
        leaves, self._structure = optree.tree_flatten(params)
        self.tensors: dict[str, Tensor] = {}
        for accessor, leaf in zip(self._structure.accessors(), leaves, strict=True):
            name = dotted_name(accessor)
            if name in self.tensors:
                raise ValueError(f"params has two tensors with the dotted name {name!r}. Rename one.")
            check_parameter(name, leaf)
            self.tensors[name] = leaf

    def match(self, tree: PyTree, what: str) -> dict[str, Tensor | None]:
        """Flatten a tree that has a tensor of the same shape, or None, for each parameter."""
        try:
            leaves = self._structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{what} must have the structure of params: {shortened(error)}") from None
        matched = dict(zip(self.tensors, leaves, strict=True))
        for name, leaf in matched.items():
            if leaf is not None:
                check_match(name, self.tensors[name], leaf, what)
        return matched  # type: ignore[return-value]

    def rebuild(self, leaves: list[Tensor | None]) -> PyTree:
        return self._structure.unflatten(leaves)


def dotted_name(accessor: optree.PyTreeAccessor) -> str:
    return ".".join([str(getattr(step, "field", step.entry)) for step in accessor]) or "param"


def check_parameter(name: str, param: object) -> None:
    if not isinstance(param, Tensor):
        raise TypeError(f"The parameter {name!r} must be a tensor, but is {type(param).__name__}.")
    if not (param.is_floating_point() or param.is_complex()) or param.layout != torch.strided:
        raise TypeError(f"The parameter {name!r} must be a dense floating tensor, but is {param.layout} {param.dtype}.")


def check_match(name: str, param: Tensor, other: object, what: str) -> None:
    if not isinstance(other, Tensor):
        raise TypeError(f"{what} must hold a tensor or None for {name!r}, but holds {type(other).__name__}.")
    if (other.shape, other.device, other.is_complex()) != (param.shape, param.device, param.is_complex()):
        raise ValueError(f"{what} holds {describe(other)} for {name!r}, which is {describe(param)}.")


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"


def as_real(tensor: Tensor) -> Tensor:
    """A dense, real tensor. Complex numbers become pairs, as in torch.optim."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_given(real: Tensor, param: Tensor) -> Tensor:
    """Undo `as_real` for a tensor that is shaped like `param`."""
    return torch.complex(real[..., 0], real[..., 1]) if param.is_complex() else real
