"""The input of a law, and ways to run a transform on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import optree
import torch
from torch import Tensor

import gradtx as gx
from gradtx.core.transform import TreeState
from gradtx.core.tree import Flattened, PyTree


@dataclass
class Example:
    """A tree of parameters, and a tree of gradients for each step. It prints as the code that makes it.

    `inputs` may have, for each step, the inputs that have a tensor for each parameter, by the parameters' dotted names.
    """

    params: PyTree
    grads: list[PyTree]
    inputs: list[dict[str, dict[str, Tensor]]] = field(default_factory=list)

    def __repr__(self) -> str:
        params, *grads = (map_tensors(_Source, tree) for tree in (self.params, *self.grads))
        lines = ["Example(", f"    params={params},", "    grads=[", *(f"        {each}," for each in grads), "    ],"]
        return "\n".join([*lines, *[f"    inputs={map_tensors(_Source, self.inputs)},"] * bool(self.inputs), ")"])

    def inputs_at(self, tx: gx.Transform, index: int) -> dict[str, Any]:
        """The step's own, and a calm number for each other input that the transform requires."""
        return step_inputs(tx, index) | (self.inputs[index % len(self.inputs)] if self.inputs else {})

    def steps(self, tx: gx.Transform) -> Iterator[tuple[PyTree, TreeState]]:
        """The updates and the state after each pure step."""
        params, state = self.params, tx.init(self.params)
        for index, grads in enumerate(self.grads):
            updates, state = tx(state, grads, params, **self.inputs_at(tx, index))
            yield updates, state
            params = gx.apply_updates(params, updates)

    def parameters(self) -> dict[str, Tensor]:
        """Copies of the parameters for an optimizer to write, with the same strides."""
        return {name: copy_of(param).requires_grad_() for name, param in Flattened(self.params).tensors.items()}

    def set_grads(self, parameters: dict[str, Tensor], index: int) -> None:
        for name, grad in Flattened(self.params).match(self.grads[index], "grads").items():
            parameters[name].grad = None if grad is None else copy_of(grad)


def step_inputs(tx: gx.Transform, index: int) -> dict[str, float]:
    """A calm value for each input that the transform requires."""
    return {name: 1 + 0.1 * math.cos(index) for name, is_required in tx._resolved.inputs.items() if is_required}


def map_tensors(function: Any, tree: PyTree) -> PyTree:
    return optree.tree_map(function, tree)


def copy_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Source:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __repr__(self) -> str:
        tensor = self.tensor
        values = repr(tensor.tolist()).replace("nan", "torch.nan").replace("inf", "torch.inf")
        source = f"torch.tensor({values}, dtype={tensor.dtype})"
        if not tensor.numel():
            return f"torch.empty({tuple(tensor.shape)}, dtype={tensor.dtype})"
        if tensor.is_contiguous():
            return source
        return f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, dtype={tensor.dtype}).copy_({source})"
