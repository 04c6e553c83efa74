"""How state is stored in 16 and in 8 bits. Rounding is stochastic: to nearest, it would lose every small change."""

import math

import torch
from torch import Tensor

from gradtx.core import Codec, Entries
from gradtx.core.axes import Shape
from gradtx.core.blocks import block_max, per_element, row_length

_LEVELS = 127
_LEAST_ELEMENTS = 4096
_SHORTEST_ROW = 8  # Each row takes a scale of 4 bytes.
_SHORTEST_VECTOR = 65536  # So that the biases and norms of any model keep float32.
_LARGEST_SCALE = 2.0**31.9  # Its fourth power is finite.
# Noise keeps this far from 0 and 1, so that a number that was decoded, and is off by an ulp, gets its code back.
_MARGIN = 2.0**-15


def to_bfloat16(value: Tensor, *, noise: Tensor | None) -> Tensor:
    """Add 16 bits of noise to the bits that bfloat16 drops, and drop them."""
    if noise is None:
        return value.bfloat16()
    value = value.float()
    # Noise could carry the largest numbers to infinity, and a NaN to anything.
    noise = torch.where(value.abs() < torch.finfo(torch.bfloat16).max, noise, 0)
    return ((value.view(torch.int32) + noise) >> 16).short().view(torch.bfloat16)


class _FourthRoots(Codec):
    """For each block a scale `s = max |x|^(1/4)`, and for each element `sign(x) * round(127 * |x|^(1/4) / s)`.

    Nothing but zero becomes zero: a second moment that did, beside a first that did not, would blow the update up.
    """

    _in_blocks = True

    def _suits(self, shape: Shape) -> bool:
        shortest = _SHORTEST_ROW if len(shape) > 1 else _SHORTEST_VECTOR
        return math.prod(shape) >= _LEAST_ELEMENTS and row_length(shape) >= shortest


def _to_roots(value: Tensor, *, noise: Tensor | None) -> tuple[Tensor, Entries]:
    value = value.float()
    size = value.abs()
    # Their bits order sizes as their values do, and put a NaN last.
    scale = block_max(size.view(torch.int32)).view(torch.float32).sqrt().sqrt().clamp(max=_LARGEST_SCALE)
    level = size.sqrt().sqrt() * per_element(_LEVELS / scale, value) + _fraction(noise)
    level = _within(level, 1, _LEVELS)
    return torch.where(value < 0, -level, torch.where(value > 0, level, 0.0)).to(torch.int8), {"scale": scale}


def _from_roots(codes: Tensor, *, scale: Tensor) -> Tensor:
    # In this order a block's largest element gives its scale back exactly.
    root = codes.float() * (1 / _LEVELS) * per_element(scale, codes)
    return (root * root.abs()) * (root * root)


class _FixedPoint(Codec):
    """For numbers from -1/2 to 1/2. Both ends have a code, or a weight could never creep past a tie."""

    def _suits(self, shape: Shape) -> bool:
        return math.prod(shape) >= _LEAST_ELEMENTS


def _to_fixed_point(value: Tensor, *, noise: Tensor | None) -> Tensor:
    return _within((value.float() * (2 * _LEVELS) + _fraction(noise)).floor(), -_LEVELS, _LEVELS).to(torch.int8)


def _from_fixed_point(codes: Tensor) -> Tensor:
    return codes.float() * (1 / (2 * _LEVELS))


def _fraction(noise: Tensor | None) -> Tensor | float:
    """What to add before rounding down."""
    return 0.5 if noise is None else noise.float() * ((1 - 2 * _MARGIN) / 65535) + _MARGIN


def _within(level: Tensor, lowest: float, highest: float) -> Tensor:
    """Unlike `clamp` it leaves no NaN, which no integer could hold."""
    level = torch.where(level < highest, level, highest)
    return torch.where(level > lowest, level, lowest)


BFLOAT16 = Codec(to_bfloat16, Tensor.float)
INT8 = _FourthRoots(_to_roots, _from_roots)
INT8_FRACTION = _FixedPoint(_to_fixed_point, _from_fixed_point)
