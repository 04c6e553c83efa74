"""The element-wise operations that kernels are made of, in each of the three languages."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Operation(NamedTuple):
    cpp: str  # `{f}` is "f" in float32.
    triton: str
    torch: Callable[..., Tensor]
    triton_float32: str | None = None  # Where the default is approximate.


def _infix(symbol: str, function: Callable[..., Tensor], triton_float32: str | None = None) -> Operation:
    return Operation(f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", function, triton_float32)


def _function(name: str, triton_float32: str | None = None) -> Operation:
    return Operation(f"__builtin_{name}{{f}}({{0}})", f"tl.{name}({{0}})", getattr(torch, name), triton_float32)


OPERATIONS = {
    "add": _infix("+", torch.add),
    "sub": _infix("-", torch.sub),
    "mul": _infix("*", torch.mul),
    "div": _infix("/", torch.div, "tl.div_rn({0}, {1})"),
    "quotient": Operation("{0} / {1}", "{0} // {1}", partial(torch.div, rounding_mode="trunc")),
    "lt": _infix("<", torch.lt),
    "le": _infix("<=", torch.le),
    "eq": _infix("==", torch.eq),
    "ne": _infix("!=", torch.ne),
    "and": _infix("&", torch.bitwise_and),
    "or": _infix("|", torch.bitwise_or),
    "xor": _infix("^", torch.bitwise_xor),
    "shl": _infix("<<", torch.bitwise_left_shift),
    "shr": _infix(">>", torch.bitwise_right_shift),
    "sqrt": _function("sqrt", "tl.sqrt_rn({0})"),
    **{name: _function(name) for name in ("exp", "log", "sin", "cos", "erf")},
    # tl.floor takes a denormal for zero.
    "floor": _function("floor", "tl.where(({0} < 0) & ({0} > -1), -1.0, tl.floor({0}))"),
    "abs": Operation("__builtin_fabs{f}({0})", "tl.abs({0})", torch.abs),
    "where": Operation("{0} ? {1} : {2}", "tl.where({0}, {1}, {2})", torch.where),
    "copy": Operation("{0}", "{0}", torch.clone),
}
