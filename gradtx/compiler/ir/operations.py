"""The element-wise operations that kernels are made of, in each of the three languages.

Each must be defined for any operands: values behind a closed gate may be anything, and so may the self-test's.
"""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Op(StrEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    QUOTIENT = auto()
    NEG = auto()
    MAX = auto()
    MIN = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    SHR_ZEROS = auto()
    SQRT = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    FLOOR = auto()
    ABS = auto()
    WHERE = auto()
    COPY = auto()


COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)

Takes = Literal["floats", "integers", "numbers", "anything"]  # Booleans count as integers, but not as numbers.


class Operation(NamedTuple):
    """In a template `{0}` is the first operand. C++'s functions are in `codegen/cpp_prelude/operations.cpp`."""

    takes: Takes
    cpp: str
    triton: str
    torch: Callable[..., Tensor]  # It must take `out=`.
    triton_float32: str | None = None  # Where Triton's own is approximate, or takes denormals for zero.

    @property
    def arity(self) -> int:
        return sum(f"{{{position}}}" in self.cpp for position in (0, 1, 2, "count"))


def filled(template: str, operands: list[str], dtype: torch.dtype, count: float | None = None) -> str:
    """A shift takes its `{count}` modulo the number of bits. It is printed as a number, if it is known."""
    bits = 8 * dtype.itemsize
    count = count if "{count}" in template else None
    return template.format(*operands, count=f"({operands[-1]} & {bits - 1})" if count is None else int(count) % bits)


def _infix(takes: Takes, symbol: str, function: Callable[..., Tensor], triton_float32: str | None = None) -> Operation:
    return Operation(takes, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", function, triton_float32)


def _function(name: str, triton_float32: str | None = None) -> Operation:
    """A function that C++, Triton and torch all have under one name."""
    in_float64 = f"tl.{name}({{0}}.to(tl.float64)).to(tl.float32)"
    cpp, triton = f"{name}({{0}})", f"tl.{name}({{0}})"
    return Operation("floats", cpp, triton, getattr(torch, name), triton_float32 or in_float64)


def _quotient(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.div(a, torch.where((b == 0) | (b == -1), 1, b), rounding_mode="trunc", out=out)


def _shift(symbol: str, function: Callable[..., Tensor]) -> Operation:
    template = f"{{0}} {symbol} {{count}}"
    return Operation("integers", template, template, lambda a, b, out=None: function(a, b % (8 * a.itemsize), out=out))


def _shift_in_zeros(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.bitwise_and(a >> b, ~(-1 << (32 - b)), out=out)


def _bound(name: str) -> Operation:
    """Among floats the second operand is a constant other than zero or NaN, so that all processors agree."""
    in_triton = f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)"
    return Operation("numbers", f"{name}({{0}}, {{1}})", in_triton, getattr(torch, name))


OPERATIONS = {
    Op.ADD: _infix("numbers", "+", torch.add),
    Op.SUB: _infix("numbers", "-", torch.sub),
    Op.MUL: _infix("numbers", "*", torch.mul),
    Op.DIV: _infix("floats", "/", torch.div, "tl.div_rn({0}, {1})"),
    # It rounds toward zero. The divisors 0 and -1 can trap, so they count as 1.
    Op.QUOTIENT: Operation(
        "integers",
        "quotient({0}, {1})",
        "{0} // tl.where(({1} == 0) | ({1} == -1), 1, {1}).to({1}.dtype)",
        _quotient,
    ),
    # Triton's minus sign subtracts from zero, which would lose the sign of -0.0.
    Op.NEG: Operation("numbers", "-{0}", "{0} * -1", torch.neg),
    Op.MAX: _bound("maximum"),
    Op.MIN: _bound("minimum"),
    Op.LT: _infix("numbers", "<", torch.lt),
    Op.LE: _infix("numbers", "<=", torch.le),
    Op.EQ: _infix("anything", "==", torch.eq),
    Op.NE: _infix("anything", "!=", torch.ne),
    Op.AND: _infix("integers", "&", torch.bitwise_and),
    Op.OR: _infix("integers", "|", torch.bitwise_or),
    Op.XOR: _infix("integers", "^", torch.bitwise_xor),
    Op.SHL: _shift("<<", torch.bitwise_left_shift),
    Op.SHR: _shift(">>", torch.bitwise_right_shift),
    # Only for int32, and a constant count from 1 to 31.
    Op.SHR_ZEROS: Operation(
        "integers",
        "shift_in_zeros({0}, {count})",
        "({0}.to(tl.uint32, bitcast=True) >> {count}).to(tl.int32, bitcast=True)",
        _shift_in_zeros,
    ),
    Op.SQRT: _function("sqrt", "tl.sqrt_rn({0})"),
    Op.EXP: _function("exp"),
    Op.EXP2: _function("exp2"),
    Op.LOG: _function("log"),
    Op.LOG2: _function("log2"),
    Op.SIN: _function("sin"),
    Op.COS: _function("cos"),
    Op.ERF: _function("erf"),
    Op.FLOOR: _function("floor", "tl.where(({0} < 0) & ({0} > -1), -1.0, tl.floor({0}))"),
    Op.ABS: Operation("floats", "fabs({0})", "tl.abs({0})", torch.abs),
    Op.WHERE: Operation("anything", "select({0}, {1}, {2})", "tl.where({0}, {1}, {2})", torch.where),
    Op.COPY: Operation("anything", "{0}", "{0}", lambda a, out=None: a if out is None else out.copy_(a)),
}
