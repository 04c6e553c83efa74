"""torch's element-wise operations, in terms of the few that the printers know.

A formula gets each tensor or number among the arguments as a node of the dtype that torch computes in. It must give
torch's result for every value, or raise `Unfusable`.
"""

import math
from collections.abc import Callable

import torch

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import Constant, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.tracing import arithmetic, functions
from gradtx.compiler.tracing.arithmetic import absolute, is_nan, maximum, minimum

Formula = Callable[..., Node]


def _primitive(op: Op) -> Formula:
    return lambda first, *others: first.apply(op, *others)


def _widened(formula: Formula) -> Formula:
    """For formulas that lose a last digit, which a device with no float64 has to bear."""
    return lambda *args: formula(*(arg.to(arg.graph.wide) for arg in args))


def _in_float64(formula: Formula) -> Formula:
    """For formulas that are written for its range or its precision."""
    return lambda *args: formula(*(arg.to(torch.float64) for arg in args))


def _logical(op: Op) -> Formula:
    return lambda a, b: a.to(torch.bool).apply(op, b.to(torch.bool))


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _sign(x: Node) -> Node:
    return x if x.dtype == torch.bool else (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0))


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    # torch works from the nearer end, which makes weights 0 and 1 exact.
    is_near_start = absolute(weight) < 0.5
    return is_near_start.select(start, end) + is_near_start.select(weight, weight - 1) * (end - start)


def _nan_to_num(x: Node, nan: Node | None = None, posinf: Node | None = None, neginf: Node | None = None) -> Node:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    finite = x.eq(math.inf).select(posinf or largest, x.eq(-math.inf).select(neginf or -largest, x))
    return is_nan(x).select(nan or 0.0, finite)


def _shift(op: Op) -> Formula:
    def shift(x: Node, count: Node) -> Node:
        last_bit = 8 * x.dtype.itemsize - 1
        if x.dtype == torch.bool:
            raise Unfusable("shifts booleans")
        if isinstance(count, Constant) and 0 <= count.value <= last_bit:
            return x.apply(op, count)
        # Any other count moves all the bits out.
        emptied = x.apply(op, last_bit) if op is Op.SHR else 0
        return ((count < 0) | (count > last_bit)).select(emptied, x.apply(op, count))

    return shift


# By the name of the ATen operation. They compute in the dtype of their result.
POINTWISE: dict[str, Formula] = {
    **{op.value: _primitive(op) for op in (Op.SQRT, Op.EXP, Op.EXP2, Op.LOG, Op.LOG2, Op.SIN, Op.COS, Op.ERF)},
    **{f"bitwise_{op}": _primitive(op) for op in (Op.AND, Op.OR, Op.XOR)},
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], _shift(Op.SHL)),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], _shift(Op.SHR)),
    **dict.fromkeys(["sign", "sgn"], _sign),
    "abs": absolute,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "atan": functions.atan,
    "atan2": functions.atan2,
    "bitwise_not": lambda x: ~x,
    "ceil": arithmetic.ceil,
    "clamp": _clamp,
    "clamp_max": minimum,
    "clamp_min": maximum,
    "copysign": arithmetic.copysign,
    "div": arithmetic.divide,
    "expm1": _widened(functions.expm1),
    "floor": arithmetic.floor,
    "floor_divide": lambda a, b: arithmetic.divide(a, b, "floor"),
    "fmod": arithmetic.fmod,
    "hypot": _in_float64(functions.hypot),
    "lerp": _lerp,
    "log10": _in_float64(functions.log10),
    "log1p": _widened(functions.log1p),
    "maximum": maximum,
    "minimum": minimum,
    "mul": lambda a, b: a * b,
    "nan_to_num": _nan_to_num,
    "neg": lambda x: -x,
    "pow": functions.power,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: maximum(x, x.like(0)),
    "remainder": arithmetic.remainder,
    "round": arithmetic.round_to_even,
    "rsqrt": lambda x: 1 / x.apply(Op.SQRT),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "sigmoid": lambda x: 1 / ((-x).apply(Op.EXP) + 1),
    "sinh": _in_float64(functions.sinh),
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "tanh": _widened(functions.tanh),
    "trunc": arithmetic.trunc,
    "xlogy": lambda x, y: (x.eq(0) & ~is_nan(y)).select(0, x * y.apply(Op.LOG)),
}

# These give booleans, and compute in the dtype that their arguments promote to.
PREDICATES: dict[str, Formula] = {
    **{op.value: _primitive(op) for op in (Op.LT, Op.LE, Op.EQ, Op.NE)},
    **{f"logical_{op}": _logical(op) for op in (Op.AND, Op.OR, Op.XOR)},
    "ge": lambda a, b: b.apply(Op.LE, a),
    "gt": lambda a, b: a > b,
    "isinf": lambda x: absolute(x).eq(math.inf) if x.dtype.is_floating_point else x.ne(x),
    "isnan": is_nan,
    "logical_not": lambda x: x.eq(0),
}
