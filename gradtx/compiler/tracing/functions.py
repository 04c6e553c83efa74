"""The real functions that Triton lacks, from those that it has. `pointwise.py` says which of them need float64."""

import math

import torch

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import Constant, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.tracing.arithmetic import (
    absolute,
    copysign,
    floor,
    has_sign_bit,
    is_nan,
    maximum,
    minimum,
    round_to_even,
)


def power(base: Node, exponent: Node) -> Node:
    if isinstance(exponent, Constant) and exponent.value in (1, 2, 3, 4):
        return math.prod([base] * (int(exponent.value) - 1), start=base)
    if not base.dtype.is_floating_point:
        raise Unfusable("raises a whole number to a whole power other than 1 to 4")
    base, exponent = base.to(base.graph.wide), exponent.to(base.graph.wide)
    size = (exponent * absolute(base).apply(Op.LOG2)).apply(Op.EXP2)
    is_whole, is_even = floor(exponent).eq(exponent), floor(exponent / 2).eq(exponent / 2)
    size = (is_whole & (exponent > 0) & floor(base).eq(base)).select(round_to_even(size), size)
    size = (is_whole & base.eq(-1)).select(1, size)
    has_no_root = (base < 0) & (base > -math.inf)
    signed = is_whole.select(is_even.select(size, copysign(size, base)), has_no_root.select(math.nan, size))
    return (exponent.eq(0) | base.eq(1)).select(1, exponent.eq(1).select(base, signed))


def power_by_number(base: Node, exponent: Node) -> Node:
    """torch takes shortcuts for some exponents that are Python numbers. They show at -0.0, -inf and overflows."""
    if not isinstance(exponent, Constant) or not base.dtype.is_floating_point:
        return power(base, exponent)
    if exponent.value in (-0.5, -1, -2):
        return 1 / power_by_number(base, base.like(-exponent.value))
    return base.apply(Op.SQRT) if exponent.value == 0.5 else power(base, exponent)


def log10(x: Node) -> Node:
    result = x.apply(Op.LOG) / math.log(10)
    # A power of ten must give its exponent exactly, because a floor may follow.
    whole = round_to_even(result)
    return (absolute(result - whole) < absolute(result) * 4e-16).select(whole, result)


def expm1(x: Node) -> Node:
    # Near 0, the logarithm undoes the rounding error of the exponential (Kahan).
    grown = x.apply(Op.EXP)
    return grown.eq(1).select(x, (absolute(x) < 1).select((grown - 1) * (x / grown.apply(Op.LOG)), grown - 1))


def log1p(x: Node) -> Node:
    # The same, for the rounding error of the sum.
    moved = x + 1
    return (moved.eq(1) | x.eq(math.inf)).select(x, moved.apply(Op.LOG) * (x / (moved - 1)))


def sinh(x: Node) -> Node:
    size = absolute(x)
    grown = expm1(size)
    # The exponential overflows a little before the result does, so a large one is taken in two halves.
    root = (size / 2).apply(Op.EXP)
    return copysign((size < 700).select((grown + grown / (grown + 1)) / 2, root / 2 * root), x)


def tanh(x: Node) -> Node:
    grown = expm1(minimum(x, x.like(30)) * 2)
    return grown / (grown + 2)


def hypot(a: Node, b: Node) -> Node:
    a, b = absolute(a), absolute(b)
    longer = maximum(a, b)
    # Scaling by a power of two is exact, and keeps the squares in range.
    scale = (longer > 2.0**500).select(a.like(2.0**-600), (longer < 2.0**-500).select(a.like(2.0**600), 1))
    length = (a * scale * (a * scale) + b * scale * (b * scale)).apply(Op.SQRT) / scale
    return (a.eq(math.inf) | b.eq(math.inf)).select(math.inf, length)


# Of (atan(t) / t - 1) / t^2 in powers of t^2, fitted on [0, 1] by least squares. The angle is off by 3e-9 of itself.
_ATAN = (
    -0.33333295584,
    0.1999848932,
    -0.14263646305,
    0.1094918251,
    -0.08394931257,
    0.05781536177,
    -0.03103915788,
    0.01084154379,
    -0.00177755882,
)


def _angle_in_float32(y: Node, x: Node) -> Node:
    """Of the point (|x|, |y|), with one division and no root."""
    y, x = absolute(y), absolute(x)
    is_steep = y > x
    # 0 / 0 and inf / inf are no number, but these angles are.
    tangent = y.eq(x).select(y.eq(0).select(x.like(0), 1), is_steep.select(x, y) / is_steep.select(y, x))
    square, series = tangent * tangent, x.like(_ATAN[-1])
    for coefficient in reversed(_ATAN[:-1]):
        series = series * square + coefficient
    angle = series * square * tangent + tangent
    return is_steep.select(-angle + math.pi / 2, angle)


def atan(x: Node) -> Node:
    if x.dtype == torch.float32:
        return copysign(_angle_in_float32(x, x.like(1)), x)
    tangent = minimum(absolute(x), x.like(1e100))
    # Three halvings of the angle leave it under 0.2, where the series converges fast.
    for _ in range(3):
        tangent = tangent / ((tangent * tangent + 1).apply(Op.SQRT) + 1)
    series = x.like(0)
    for exponent in range(21, 0, -2):
        series = -(series * tangent * tangent) + 1 / exponent
    return (absolute(x) < 1e-100).select(x, copysign(tangent * series * 8, x))


def atan2(y: Node, x: Node) -> Node:
    if x.dtype == torch.float32:
        angle = _angle_in_float32(y, x)
        return copysign(has_sign_bit(x).select(-angle + math.pi, angle), y)
    # 0 / 0 and inf / inf are no number, but these angles are.
    slope = (y.eq(0) & ~is_nan(x)).select(0, absolute(y).eq(absolute(x)).select(1, absolute(y / x)))
    return copysign(has_sign_bit(x).select(-atan(slope) + math.pi, atan(slope)), y)
