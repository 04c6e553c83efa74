"""Arithmetic on 16-bit floats. torch does it in float32, but rounds some scalars to 16 bits first and others not."""

from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import Unfusable
from gradtx.core.devices import HOST

_SUMS = ("add", "sub", "rsub")
_COMPARING = ("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max", "nan_to_num")


def check_operation(name: str, named: dict[str, Any]) -> None:
    if name == "floor_divide" or named.get("rounding_mode"):
        raise Unfusable("takes a whole quotient of 16-bit floats, which torch rounds on the way")


def has_shortcuts(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch takes `x ** 0.5` for a square root, and so on."""
    return dtype != torch.float16 or device != HOST


def rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device=HOST).to(dtype).item()


def is_rounded(name: str, argument: str, given: Tensor | float, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch rounds this argument of the operation `name` to `dtype` before it computes."""
    is_factor = name in ("mul", "div") and argument == "other"
    if isinstance(given, Tensor):
        return not (is_factor and given.ndim == 0 and device == HOST)
    if is_factor or (name, argument) in (("addcmul", "value"), ("addcdiv", "value"), ("lerp", "weight")):
        return False
    if name in (*_SUMS, "mul", "div"):
        return device == HOST
    if name not in _COMPARING and rounded(given, dtype) != given:
        raise Unfusable(f"gives {name} 16-bit floats and a number that they cannot hold")
    return True
