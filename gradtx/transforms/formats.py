"""How state is stored in 16, 8 and 4 bits. Rounding is stochastic: to nearest, it would lose every small change."""

import math

import torch
from torch import Tensor

from gradtx.core import Codec, Entries

_LEVELS, _BLOCK = 127, 64
_LEAST_ELEMENTS = 4096
_SHORTEST_ROW = 8  # Each row takes a scale of 4 bytes.
_SHORTEST_VECTOR = 65536  # So that the biases and norms of any model keep float32.
_ROOT_OFFSET = 0x3F800000 // 4 * 3  # So that the root of 1 is 1.
_SIGN, _INFINITY = -0x80000000, 0x7F800000
_LEAST_RANGE = 0x03000000  # The bits of a number whose fifteenth still has a reciprocal.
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


def _to_roots(block: Tensor, *, noise: Tensor | None) -> tuple[Tensor, Entries]:
    """A scale `s = root(max |x|)`, and for each element `sign(x) * round(127 * root(|x|) / s)`.

    `root` divides a float's bits by four, which is within 6% of the fourth root. It costs a shift in place of two
    square roots, gives the same bits on any device, and has an exact inverse, for infinity and NaN too.
    Nothing but zero becomes zero: a second moment that did, beside a first that did not, would blow the update up.
    """
    bits = block.float().view(torch.int32)
    root = ((bits & 0x7FFFFFFF) >> 2) + _ROOT_OFFSET  # These bits order sizes as their values do, and put a NaN last.
    scale = root.amax().view(torch.float32)
    # The margin of the noise keeps the largest at 127.
    level = (root.view(torch.float32) * (_LEVELS / scale) + _fraction(noise)).clamp(min=1)
    signed = (level.view(torch.int32) | (bits & _SIGN)).view(torch.float32)
    return torch.where(block.float() != 0, signed.int(), 0).to(torch.int8), {"scale": scale}


def _from_roots(codes: Tensor, *, scale: Tensor) -> Tensor:
    # In this order a block's largest element gives its scale back exactly.
    bits = (codes.float() * (1 / _LEVELS) * scale).view(torch.int32)
    size = ((bits & 0x7FFFFFFF) - _ROOT_OFFSET).clamp(min=0) << 2
    return (size | (bits & _SIGN)).view(torch.float32)


def _to_steps(block: Tensor, *, noise: Tensor | None) -> tuple[Tensor, Entries]:
    """Equal steps up to the largest size: 7 each way, or 15 if no element is negative. The scale's sign tells which.

    A second moment must not reach zero, so in a block with no negative element only zero does.
    """
    bits = block.float().view(torch.int32)
    most_negative = (bits ^ _SIGN).amax()
    is_signed, largest = most_negative > 0, torch.maximum(bits.amax(), most_negative)
    steps, scale = _in_steps(block, largest, torch.where(is_signed, -1 / 7, 1 / 15).float(), noise)
    codes = steps - torch.where(is_signed, 128, 136).int()
    return torch.where(bits > 0, codes.clamp(min=-7), codes).to(torch.int8), {"scale": scale}


def _to_signed_steps(block: Tensor, *, noise: Tensor | None) -> tuple[Tensor, Entries]:
    """Always 7 each way. Momentum must be able to reach zero, or a weight with no gradient would move for good."""
    steps, scale = _in_steps(block, (block.float().view(torch.int32) & 0x7FFFFFFF).amax(), -1 / 7, noise)
    return (steps - 128).to(torch.int8), {"scale": scale}


def _in_steps(block: Tensor, largest: Tensor, share: Tensor | float, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """128 plus each element's number of steps, and the step: that share of the size whose bits are `largest`."""
    step = largest.clamp(_LEAST_RANGE, _INFINITY).view(torch.float32) * share
    # With four bits to spare, every multiple of the step is exact, and gives the step back.
    scale = ((step.view(torch.int32) + 8) & -16).view(torch.float32)
    return (block.float() * (1 / scale) + _fraction_past_128(noise)).int(), scale


def _from_steps(codes: Tensor, *, scale: Tensor) -> Tensor:
    return (codes.float() + torch.where(scale < 0, 0, 8).float()) * scale


def is_large(shape: tuple[int, ...]) -> bool:
    """Whether 8 bits would save enough to be worth their errors."""
    return math.prod(shape) >= _LEAST_ELEMENTS


def _has_long_rows(shape: tuple[int, ...]) -> bool:
    return is_large(shape) and (
        math.prod(shape[1:]) >= _SHORTEST_ROW if len(shape) > 1 else shape[0] >= _SHORTEST_VECTOR
    )


def _to_fixed_point(value: Tensor, *, noise: Tensor | None) -> Tensor:
    """For numbers from -1/2 to 1/2. Both ends have a code, or a weight could never creep past a tie."""
    if noise is None:  # In place, since this makes the state, of whole tensors.
        return (value * (2 * _LEVELS)).round_().nan_to_num_().clamp_(-_LEVELS, _LEVELS).to(torch.int8)
    level = value.float() * (2 * _LEVELS) + _fraction_past_128(noise)
    level = torch.where(level < 255, level, 255)  # Unlike `clamp` it leaves no NaN, which no integer holds.
    return (level.clamp(min=1).int() - 128).to(torch.int8)


def _from_fixed_point(codes: Tensor) -> Tensor:
    return codes.float() * (1 / (2 * _LEVELS))


def _fraction(noise: Tensor | None) -> Tensor | float:
    """What to add before rounding down."""
    return 0.5 if noise is None else noise.float() * ((1 - 2 * _MARGIN) / 65535) + _MARGIN


def _fraction_past_128(noise: Tensor | None) -> Tensor | float:
    """The same plus 128, since a cast rounds down only above zero. These bits keep the margin too."""
    return 128.5 if noise is None else ((noise.int() & 0xFFFC) | 0x43000002).view(torch.float32)


def _widened(stored: Tensor) -> Tensor:
    """Dynamo of torch 2.11 cannot call `Tensor.float` through an attribute."""
    return stored.float()


BFLOAT16 = Codec(to_bfloat16, _widened)
INT8 = Codec(_to_roots, _from_roots, _BLOCK, suits=_has_long_rows, wider=BFLOAT16)
INT4 = Codec(
    _to_steps, _from_steps, _BLOCK, suits=_has_long_rows, wider=INT8, packs=True, encode_signed=_to_signed_steps
)
INT8_FRACTION = Codec(_to_fixed_point, _from_fixed_point, suits=is_large)
