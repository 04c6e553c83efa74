"""Small rewrites that make a value cheaper and keep each of its bits. Only a NaN may become another NaN.

A rewrite gets a node whose arguments are already simplified. It returns a better node, or None. To add one, list it in
`REWRITES`, and give it an example in `tests/compiler/test_rewrites.py`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch

from gradtx.compiler.ir.nodes import NARROW, Bitcast, Cast, Constant, Elementwise, Index, Node
from gradtx.compiler.ir.operations import Op

Rewrite: TypeAlias = Callable[[Node], Node | None]

_COMMUTATIVE = (Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE)


def constant_last(node: Node) -> Node | None:
    """`2 + x` is `x + 2`, so that the other rewrites need look for one order only."""
    match node:
        case Elementwise(op=op, args=(Constant() as constant, x)) if op in _COMMUTATIVE:
            return x.apply(op, constant)
    return None


def without_effect(node: Node) -> Node | None:
    """`x + 0` is `x`. Among floats that takes -0.0, since `-0.0 + 0.0` is 0.0."""
    match node:
        case Elementwise(op=Op.COPY, args=(x,)):
            return x
        case Elementwise(op=Op.ADD | Op.SUB | Op.OR | Op.XOR | Op.SHL | Op.SHR, args=(x, Constant(value=0) as zero)):
            is_neutral = not x.dtype.is_floating_point or _is_negative_zero(zero) == node.applies(Op.ADD)
            return x if is_neutral else None
    return None


def negation(node: Node) -> Node | None:
    """`x * -1` is `-x`, and `y + -x` is `y - x`."""
    match node:
        case Elementwise(op=Op.MUL, args=(x, Constant(value=-1))):
            return x.apply(Op.NEG)
        case Elementwise(op=Op.NEG, args=(Elementwise(op=Op.NEG, args=(x,)),)):
            return x
        case Elementwise(
            op=Op.ADD, args=(Elementwise(op=Op.NEG, args=(x,)), y) | (y, Elementwise(op=Op.NEG, args=(x,)))
        ):
            return y - x
    return None


def joined_constants(node: Node) -> Node | None:
    """`(x + 1) + 2` is `x + 3`, and `5 - (x + 1)` is `4 - x`. That holds only for integers."""
    match node if not node.dtype.is_floating_point else None:
        case Elementwise(op=Op.SUB, args=(x, Constant(value=value))):
            return x + -value
        case Elementwise(op=Op.ADD, args=(Elementwise(op=Op.ADD, args=(x, Constant() as first)), Constant() as second)):
            return x + (first + second)
        case Elementwise(op=Op.SUB, args=(Constant() as first, Elementwise(op=Op.ADD, args=(x, Constant() as second)))):
            return (first - second) - x
    return None


def division_by_a_power_of_two(node: Node) -> Node | None:
    """`x / 4` is `x * 0.25`."""
    match node:
        case Elementwise(op=Op.DIV, args=(x, Constant(value=value))) if 2.0**-100 < abs(value) < 2.0**100:
            return x * (1 / value) if abs(math.frexp(value)[0]) == 0.5 else None
    return None


def bound(node: Node) -> Node | None:
    """`c if x < c else x` is `max(x, c)`. Processors disagree on the maximum of two zeros, and on a NaN for `c`."""
    match node:
        case Elementwise(op=Op.WHERE, args=(Elementwise(op=Op.LT, args=pair), limit, x)):
            if not x.dtype.is_floating_point or (isinstance(limit, Constant) and abs(limit.value) > 0):
                op = {(x, limit): Op.MAX, (limit, x): Op.MIN}.get((pair[0], pair[1]))
                return x.apply(op, limit) if op else None
    return None


def high_bits(node: Node) -> Node | None:
    """`(x >> 16) & 0xFFFF` is one shift that brings in zeros."""
    match node:
        case Elementwise(
            op=Op.AND, args=(Elementwise(op=Op.SHR, args=(x, Constant(value=count))), Constant(value=mask))
        ):
            if x.dtype == torch.int32 and 0 < count < 32 and mask == 2 ** (32 - count) - 1:
                return x.apply(Op.SHR_ZEROS, count)
    return None


def narrow_index(node: Node) -> Node | None:
    """A position that is cut to 32 bits is counted in 32 bits."""
    match node:
        case Cast(dtype=torch.int32, args=(Index() as index,)):
            return node.graph.add(replace(index, dtype=torch.int32))
    return None


def round_trip(node: Node) -> Node | None:
    """A 16-bit float that is widened and rounded again is itself."""
    match node:
        case Cast(args=(Cast(args=(x,)),)) if x.dtype == node.dtype in NARROW:
            return x
    return None


def masked_update(node: Node) -> Node | None:
    """Where a mask holds the update at -0.0, the weight is not computed, but kept."""
    match node:
        case Elementwise(op=Op.ADD, args=(x, Elementwise(op=Op.WHERE, args=(mask, update, zero)))):
            return mask.select(x + update, x) if _is_negative_zero(zero) else None
        case Cast(args=(Elementwise(op=Op.WHERE, args=(mask, new, Cast(args=(old,)))),)):
            return mask.select(new.to(old.dtype), old) if old.dtype == node.dtype in NARROW else None
    return None


def round_once(node: Node) -> Node | None:
    """A rule that rounds a weight `p` to `r` returns the update `r - p`. Rounding `p + (r - p)` gives `r` again.

    The sum differs in two ways, which are kept: it is never -0.0, and it is not finite if `p` or `r - p` is not.
    """
    match node:
        case Cast(dtype=torch.bfloat16, args=(Elementwise(op=Op.ADD, args=(p, Elementwise(op=Op.SUB) as update)),)):
            rounded, total = update.args[0], node.args[0]
            if update.args[1] is p and _is_bfloat16(p) and _rounds_a_step(rounded, p):
                exact = (total.apply(Op.ABS) < math.inf).select(rounded + 0.0, total)
                bits = node.graph.bitcast(exact, torch.int32).apply(Op.SHR, 16)
                return node.graph.bitcast(bits.to(torch.int16), torch.bfloat16)
    return None


def _rounds_a_step(node: Node, p: Node) -> bool:
    """Whether it is `p`, or `p + something` rounded to bfloat16. A value far smaller than `p` then survives `- p`."""
    match node:
        case Elementwise(op=Op.WHERE, args=(_, first, second)):
            return _rounds_a_step(first, p) and _rounds_a_step(second, p)
        case Cast(args=(Cast(dtype=torch.bfloat16, args=(Elementwise(op=Op.ADD, args=terms),)),)):
            return p in terms
        case Cast(args=(Bitcast(dtype=torch.bfloat16, args=(Cast(args=(Elementwise(op=Op.SHR) as shifted,)),)),)):
            match shifted.args:  # Stochastic rounding.
                case Elementwise(op=Op.ADD, args=(Bitcast(args=(total,)), noise)), Constant(value=16):
                    is_sum = total.dtype == torch.float32 and total.applies(Op.ADD) and p in total.args
                    return is_sum and _fits_16_bits(noise)
    return node is p


def _fits_16_bits(node: Node) -> bool:
    if node.applies(Op.WHERE):
        return all(map(_fits_16_bits, node.args[1:]))
    return node.equals(0) or (node.applies(Op.SHR_ZEROS) and node.args[1].equals(16))


def _is_bfloat16(node: Node) -> bool:
    return isinstance(node, Cast) and node.args[0].dtype == torch.bfloat16


def _is_negative_zero(node: Node) -> bool:
    return isinstance(node, Constant) and node.value == 0 and math.copysign(1, node.value) < 0


# These also save operations when torch runs a body. The others pay only in a kernel.
EAGER_REWRITES: tuple[Rewrite, ...] = (constant_last, without_effect, negation, joined_constants, bound, round_trip)
REWRITES = (*EAGER_REWRITES, division_by_a_power_of_two, high_bits, narrow_index, masked_update, round_once)
