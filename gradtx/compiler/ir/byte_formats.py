"""Converts the dtypes of one byte that kernels lack, by formulas on their bits. So no printer need know them."""

import math
from functools import cache
from typing import NamedTuple

import torch

from gradtx.compiler.ir.nodes import Node
from gradtx.compiler.ir.operations import Op
from gradtx.core.devices import HOST

_INFINITY = 0x7F800000


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    has_negative_zero: bool  # Otherwise that code is the only NaN.
    # The codes that torch gives. Its releases differ in whether too large a number saturates.
    largest: int
    overflow: int
    infinity: int
    nan: int


@cache
def _format(dtype: torch.dtype) -> _Format:
    info = torch.finfo(dtype)
    samples = torch.tensor([-0.0, info.max, 1e30, math.inf, math.nan], dtype=torch.float32, device=HOST)
    negative_zero, *codes = samples.to(dtype).view(torch.uint8).tolist()
    mantissa_bits = 3 if "e4m3" in str(dtype) else 2
    return _Format(mantissa_bits, 1 - round(math.log2(info.tiny)), bool(negative_zero), *codes)


def widened(node: Node) -> Node:
    """The value, in int32 or in float32."""
    graph = node.graph
    code = graph.bitcast(node, torch.int8).to(torch.int32) & 0xFF
    if node.dtype == torch.uint8:
        return code
    own, size = _format(node.dtype), code & 0x7F
    normal = size.apply(Op.SHL, 23 - own.mantissa_bits) + ((127 - own.bias) << 23)
    subnormal = graph.bitcast(size.to(torch.float32) * 2.0 ** (1 - own.bias - own.mantissa_bits), torch.int32)
    bits = (size < 1 << own.mantissa_bits).select(subnormal, normal)
    bits = (size > own.largest if own.has_negative_zero else code.eq(0x80)).select(_INFINITY | 0x400000, bits)
    if own.infinity not in (own.nan, own.largest):
        bits = size.eq(own.infinity).select(_INFINITY, bits)
    return graph.bitcast(bits | (code & 0x80).apply(Op.SHL, 24), torch.float32)


def narrowed(node: Node, dtype: torch.dtype) -> Node:
    """A float is rounded to the nearest, with ties to the even code."""
    graph = node.graph
    if dtype == torch.uint8:
        return graph.bitcast(node.to(torch.int32).to(torch.int8), dtype)
    own, bits = _format(dtype), graph.bitcast(node.to(torch.float32), torch.int32)
    size, dropped = bits & 0x7FFFFFFF, 23 - own.mantissa_bits
    rounding = (size.apply(Op.SHR, dropped) & 1) + ((1 << dropped - 1) - 1 - ((127 - own.bias) << 23))
    # Adding this power of two leaves a subnormal's code in the lowest bits, and rounds it on the way.
    exponent = 1 - own.bias + dropped
    subnormal = graph.bitcast(graph.bitcast(size, torch.float32) + 2.0**exponent, torch.int32) - (
        (127 + exponent) << 23
    )
    code = (size < (128 - own.bias) << 23).select(subnormal, (size + rounding).apply(Op.SHR, dropped))
    code = (code > own.largest).select(own.overflow, code)
    code = (size > _INFINITY).select(own.nan, size.eq(_INFINITY).select(own.infinity, code))
    signed = code | (bits.apply(Op.SHR, 24) & 0x80)
    return graph.bitcast((signed if own.has_negative_zero else code.eq(0).select(0, signed)).to(torch.int8), dtype)
