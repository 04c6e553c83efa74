"""Formulas that give torch's result to the last bit: extremes, signs, roundings and whole division."""

import ctypes
import math

import torch

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import Constant, Node
from gradtx.compiler.ir.operations import Op

# With a divisor of 24 bits, a quotient of this many has a product that is exact in float64.
_QUOTIENT_BITS = 28


def is_nan(x: Node) -> Node:
    return x.ne(x)


def _may_be_nan(x: Node) -> bool:
    return x.dtype.is_floating_point and not (isinstance(x, Constant) and not math.isnan(x.value))


def maximum(a: Node, b: Node) -> Node:
    return ((a < b) | is_nan(b) if _may_be_nan(b) else a < b).select(b, a)


def minimum(a: Node, b: Node) -> Node:
    return ((a > b) | is_nan(b) if _may_be_nan(b) else a > b).select(b, a)


def absolute(x: Node) -> Node:
    return x.apply(Op.ABS) if x.dtype.is_floating_point else maximum(x, -x)


def has_sign_bit(x: Node) -> Node:
    return x.graph.bitcast(x, torch.int32 if x.dtype == torch.float32 else torch.int64) < 0


def copysign(size: Node, sign: Node) -> Node:
    return has_sign_bit(sign).select(-absolute(size), absolute(size))


def floor(x: Node) -> Node:
    return x.apply(Op.FLOOR) if x.dtype.is_floating_point else x


def ceil(x: Node) -> Node:
    return -floor(-x) if x.dtype.is_floating_point else x


def trunc(x: Node) -> Node:
    return (x < 0).select(ceil(x), floor(x))


def round_to_even(x: Node) -> Node:
    if not x.dtype.is_floating_point:
        return x
    below = floor(absolute(x))
    rest, is_odd = absolute(x) - below, (floor(below / 2) * 2).ne(below)
    return copysign(((rest > 0.5) | (rest.eq(0.5) & is_odd)).select(below + 1, below), x)


def divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return trunc(a / b) if a.dtype.is_floating_point else _quotient(a, b)
    rest = fmod(a, b)
    if not a.dtype.is_floating_point:
        return _quotient(a, b) - _differs_in_sign(rest, b).to(a.dtype)
    # As in Python, it is the quotient that goes with the exact remainder: 1 // 0.1 is 9.
    nearly = (a - rest) / b - _differs_in_sign(rest, b).to(a.dtype)
    whole = (nearly - floor(nearly) > 0.5).select(floor(nearly) + 1, floor(nearly))
    return b.eq(0).select(a / b, nearly.eq(0).select(copysign(a.like(0), a / b), whole))


def remainder(a: Node, b: Node) -> Node:
    """With the sign of `b`."""
    rest = fmod(a, b)
    return _differs_in_sign(rest, b).select(rest + b, rest)


def fmod(a: Node, b: Node) -> Node:
    """The exact remainder, with the sign of `a`. Floats take a long division, some bits at a time."""
    if not a.dtype.is_floating_point:
        return a - _quotient(a, b) * b
    rest, size = (absolute(each).to(torch.float64) for each in (a, b))
    for shift in _long_division_shifts(b):
        divisor = size * 2.0 ** (shift // 2) * 2.0 ** (shift - shift // 2)
        rest = rest - floor(rest / divisor) * divisor
        rest = (rest < 0).select(rest + divisor, rest)  # The quotient was rounded up to a whole number.
    return (absolute(a) < absolute(b)).select(a, copysign(rest.to(a.dtype), a))


def _long_division_shifts(b: Node) -> range:
    """The powers of two by which to scale the divisor, from the largest down."""
    info = torch.finfo(b.dtype)
    is_known = isinstance(b, Constant) and 0 < abs(b.value) < math.inf
    least = abs(b.value) if isinstance(b, Constant) and is_known else info.tiny * info.eps
    if b.dtype == torch.float64 and not (is_known and ctypes.c_float(least).value == least):
        raise Unfusable("takes a remainder or a whole quotient in float64, by other than a float32 constant")
    if is_known and least >= 1 and math.frexp(least)[0] == 0.5:
        return range(1)  # Dividing by a power of two is exact.
    gap = max(0, math.frexp(info.max)[1] - math.frexp(least)[1])
    return range(gap // _QUOTIENT_BITS * _QUOTIENT_BITS, -1, -_QUOTIENT_BITS)


def _quotient(a: Node, b: Node) -> Node:
    """Of integers, rounded toward zero. Dividing by 0 gives 0, since a kernel cannot raise."""
    return (b.eq(0) | b.eq(-1)).select(a * b, a.apply(Op.QUOTIENT, b))


def _differs_in_sign(rest: Node, b: Node) -> Node:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))
