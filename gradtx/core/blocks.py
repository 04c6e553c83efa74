"""Blocks: runs of up to 64 consecutive elements that share a number, such as a scale.

A block ends where its row does: a row is one index of dimension 0, and a vector is one row. So blocks stay the same
however the rows are sharded or picked. The compiler knows these two functions, and fuses them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from gradtx.core.axes import Shape

BLOCK = 64


def row_length(shape: Sequence[int]) -> int:
    return math.prod(shape[1:]) if len(shape) > 1 else shape[0]


def shape_of_blocks(shape: Sequence[int]) -> Shape:
    """Of a tensor that has a number for each block."""
    return (*_rows(shape), -(-row_length(shape) // BLOCK))


def block_max(x: Tensor) -> Tensor:
    """The largest element of each block. `x` is int32, and not negative."""
    if has_torch_function_unary(x):
        largest: Tensor = handle_torch_function(block_max, (x,), x)
        return largest
    rows = x.reshape(*_rows(x.shape), length := row_length(x.shape))
    padded = torch.nn.functional.pad(rows, (0, -length % BLOCK)) if length % BLOCK else rows
    return padded.reshape(*shape_of_blocks(x.shape), BLOCK).amax(-1)


def per_element(numbers: Tensor, like: Tensor) -> Tensor:
    """From a number for each block of `like`, one for each of its elements."""
    if has_torch_function_unary(numbers):
        spread: Tensor = handle_torch_function(per_element, (numbers,), numbers, like)
        return spread
    padded = numbers.unsqueeze(-1).expand(*numbers.shape, BLOCK).flatten(-2)
    return padded[..., : row_length(like.shape)].reshape(like.shape)


def first_of_blocks(x: Tensor) -> Tensor:
    """The inverse of `per_element`."""
    return x.reshape(*_rows(x.shape), row_length(x.shape))[..., ::BLOCK]


def _rows(shape: Sequence[int]) -> Shape:
    return (shape[0],) if len(shape) > 1 else ()
