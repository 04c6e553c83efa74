"""torch's element-wise operations and reductions, in terms of the few that the printers know."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gradtx.compiler.ir.graph import Node, Unfusable


def _is_nan(x: Node) -> Node:
    return x.apply("ne", x)


def _maximum(a: Node, b: Node) -> Node:
    return ((a < b) if b.op == "const" and b.attr == b.attr else (a < b) | _is_nan(b)).select(b, a)


def _minimum(a: Node, b: Node) -> Node:
    return ((a > b) if b.op == "const" and b.attr == b.attr else (a > b) | _is_nan(b)).select(b, a)


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _abs(x: Node) -> Node:
    return x.apply("abs") if x.dtype.is_floating_point else _maximum(x, x * -1)


def _floor(x: Node) -> Node:
    return x.apply("floor") if x.dtype.is_floating_point else x


def _trunc(x: Node) -> Node:
    return (x < 0).select(_floor(x * -1) * -1, _floor(x))


def _round(x: Node) -> Node:
    below = _floor(x)
    is_odd = (_floor(below / 2) * 2).apply("ne", below)
    return ((x - below > 0.5) | ((x - below).apply("eq", 0.5) & is_odd)).select(below + 1, below)


def _in_float64(formula: Callable[..., Node]) -> Callable[..., Node]:
    """For formulas that lose digits to cancellation."""
    return lambda *args: formula(*(arg.to(torch.float64) for arg in args))


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / b
    if a.dtype.is_floating_point:
        if a.dtype == torch.float64 and not (b.op == "const" and b.attr.is_integer()):
            raise Unfusable("takes a whole quotient in float64, which a rounded division would miss")
        quotient = a.to(torch.float64) / b.to(torch.float64)
        return _floor(quotient) if rounding_mode == "floor" else _trunc(quotient)
    # Values behind a closed gate may be anything, and these two divisors can trap.
    truncated = (b.apply("eq", 0) | b.apply("eq", -1)).select(a * b, a.apply("quotient", (_abs(b) < 2).select(1, b)))
    is_too_high = (truncated * b).apply("ne", a) & (a < 0).apply("xor", b < 0)
    return is_too_high.select(truncated - 1, truncated) if rounding_mode == "floor" else truncated


def _remainder(a: Node, b: Node) -> Node:
    quotient = _divide(a, b, "floor")
    return a.to(quotient.dtype) - quotient * b.to(quotient.dtype)


def _logarithm(x: Node, base: int) -> Node:
    result = x.to(torch.float64).apply("log") / math.log(base)
    # A power of the base must give its exponent exactly, because a floor may follow.
    return (_abs(result - _round(result)) < _abs(result) * 4e-16).select(_round(result), result)


def _power(base: Node, exponent: Node) -> Node:
    if exponent.op == "const" and exponent.attr in (1, 2, 3, 4):
        return math.prod([base] * (int(exponent.attr) - 1), start=base)
    if not base.dtype.is_floating_point:
        raise Unfusable("raises a whole number to a whole power")
    if exponent.op == "const" and exponent.attr in (0.5, -0.5, -1, -2):
        return base.apply("sqrt") if exponent.attr == 0.5 else 1 / _power(base, base.like(-exponent.attr))
    base, exponent = base.to(torch.float64), exponent.to(torch.float64)
    size = (exponent * _abs(base).apply("log")).apply("exp")
    is_whole, is_even = (_floor(each).apply("eq", each) for each in (exponent, exponent / 2))
    size = (is_whole & (exponent > 0) & _floor(base).apply("eq", base)).select(_round(size), size)
    signed = is_whole.select(is_even.select(size, _copysign(size, base)), (base < 0).select(math.nan, size))
    return (exponent.apply("eq", 0) | base.apply("eq", 1)).select(1, signed)


def _expm1(x: Node) -> Node:
    return (_abs(x) < 1e-4).select(x + x * x * (x / 6 + 0.5), x.apply("exp") - 1)


def _log1p(x: Node) -> Node:
    return (_abs(x) < 1e-4).select(x + x * x * (x / 3 - 0.5), (x + 1).apply("log"))


def _tanh(x: Node) -> Node:
    grown = _expm1(_minimum(x, x.like(30)) * 2)
    return grown / (grown + 2)


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    # torch works from the nearer end, which makes weights 0 and 1 exact.
    is_near_start = _abs(weight) < 0.5
    return is_near_start.select(start, end) + is_near_start.select(weight, weight - 1) * (end - start)


def _nan_to_num(x: Node, nan: Node | None = None, posinf: Node | None = None, neginf: Node | None = None) -> Node:
    largest = torch.finfo(x.dtype).max
    x = _is_nan(x).select(nan or 0.0, x)
    return x.apply("eq", math.inf).select(posinf or largest, x.apply("eq", -math.inf).select(neginf or -largest, x))


def _copysign(size: Node, sign: Node) -> Node:
    is_negative = sign.graph.bitcast(sign, torch.int32 if sign.dtype == torch.float32 else torch.int64) < 0
    return is_negative.select(_abs(size) * -1, _abs(size))


def _atan(x: Node) -> Node:
    x = _clamp(x, x.like(-1e100), x.like(1e100))
    # Three halvings of the angle leave it under 0.2, where the series converges fast.
    for _ in range(3):
        x = x / ((x * x + 1).apply("sqrt") + 1)
    series = x.like(0)
    for power in range(21, 0, -2):
        series = series * x * x * -1 + 1 / power
    return x * series * 8


def _atan2(y: Node, x: Node) -> Node:
    angle = _atan(y.apply("eq", 0).select(0, _abs(y / x)))
    return _copysign((_copysign(x.like(1), x) < 0).select(angle * -1 + math.pi, angle), y)


def _primitive(op: str) -> Callable[..., Node]:
    return lambda first, *others: first.apply(op, *others)


def _logical(op: str) -> Callable[..., Node]:
    return lambda a, b: a.to(torch.bool).apply(op, b.to(torch.bool))


# Every tensor or number among the arguments arrives as a node of the dtype that the operation computes in.
POINTWISE: dict[str, Callable[..., Node]] = {
    **{op: _primitive(op) for op in ("sqrt", "exp", "log", "sin", "cos", "erf")},
    **{f"bitwise_{op}": _primitive(op) for op in ("and", "or", "xor")},
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], _primitive("shl")),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], _primitive("shr")),
    **dict.fromkeys(["sign", "sgn"], lambda x: (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0))),
    "abs": _abs,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "atan": _in_float64(_atan),
    "atan2": _in_float64(_atan2),
    "bitwise_not": lambda x: x.apply("xor", -1),
    "ceil": lambda x: _floor(x * -1) * -1,
    "clamp": _clamp,
    "clamp_max": _minimum,
    "clamp_min": _maximum,
    "copysign": _copysign,
    "div": _divide,
    "exp2": lambda x: _power(x.like(2), x),
    "expm1": _in_float64(_expm1),
    "floor": _floor,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "hypot": _in_float64(lambda a, b: (a * a + b * b).apply("sqrt")),
    "lerp": _lerp,
    "log10": lambda x: _logarithm(x, 10),
    "log1p": _in_float64(_log1p),
    "log2": lambda x: _logarithm(x, 2),
    "maximum": _maximum,
    "minimum": _minimum,
    "mul": lambda a, b: a * b,
    "nan_to_num": _nan_to_num,
    "neg": lambda x: x * -1,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: _maximum(x, x.like(0)),
    "remainder": _remainder,
    "round": _round,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "sigmoid": lambda x: 1 / ((x * -1).apply("exp") + 1),
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "tanh": _in_float64(_tanh),
    "trunc": _trunc,
}

# These give booleans, and compute in the dtype that their arguments promote to.
PREDICATES: dict[str, Callable[..., Node]] = {
    **{op: _primitive(op) for op in ("lt", "le", "eq", "ne")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "ge": lambda a, b: b.apply("le", a),
    "gt": lambda a, b: a > b,
    "isinf": lambda x: _abs(x.to(torch.float64) if not x.dtype.is_floating_point else x).apply("eq", math.inf),
    "isnan": _is_nan,
    "logical_not": lambda x: x.apply("eq", 0),
}


class Reducer:
    """The reductions over one set of axes. Each takes and gives float64."""

    def __init__(self, reduce: Callable[[str, Node], Node], count: Node) -> None:
        self.reduce, self.count = reduce, count

    def sum(self, x: Node) -> Node:
        return self.reduce("sum", x)

    def mean(self, x: Node) -> Node:
        return self.sum(x) / self.count

    def max(self, x: Node) -> Node:
        return self.reduce("max", x)

    def min(self, x: Node) -> Node:
        return self.max(x * -1) * -1

    def variance(self, x: Node, correction: float | None) -> Node:
        deviation = x - self.mean(x)
        freedom = self.count - (1 if correction is None else correction)
        return self.sum(deviation * deviation) / _maximum(freedom, freedom.like(0))

    def norm(self, x: Node, order: float) -> Node:
        if math.isinf(order):
            return self.max(_abs(x)) if order > 0 else self.min(_abs(x))
        if order == 0:
            return self.sum(x.apply("ne", 0))
        return _power(self.sum(x * x if order == 2 else _power(_abs(x), x.like(order))), x.like(1 / order))


# Each takes a reducer, the float64 input and the operation's arguments by name.
REDUCTIONS: dict[str, Callable[[Reducer, Node, dict[str, Any]], Node]] = {
    **dict.fromkeys(["amax", "max"], lambda over, x, _: over.max(x)),
    **dict.fromkeys(["amin", "min"], lambda over, x, _: over.min(x)),
    "all": lambda over, x, _: over.max(x.apply("eq", 0)).apply("eq", 0),
    "any": lambda over, x, _: over.max(x.apply("ne", 0)),
    "count_nonzero": lambda over, x, _: over.norm(x, 0),
    "linalg_vector_norm": lambda over, x, named: over.norm(x, named.get("ord", 2)),
    "mean": lambda over, x, _: over.mean(x),
    "std": lambda over, x, named: over.variance(x, named.get("correction")).apply("sqrt"),
    "sum": lambda over, x, _: over.sum(x),
    "var": lambda over, x, named: over.variance(x, named.get("correction")),
}
