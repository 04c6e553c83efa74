"""Builds the graph of a step. Equal nodes are one object, which is how a clip, a skip and a metric share one norm."""

import ctypes
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import torch

from gradtx.compiler.ir import byte_formats
from gradtx.compiler.ir.nodes import (
    BYTE_FORMATS,
    DTYPES,
    NARROW,
    SHARED,
    Bitcast,
    BlockReduce,
    Cast,
    Combination,
    Constant,
    Elementwise,
    Node,
    Reduce,
)
from gradtx.compiler.ir.operations import COMPARISONS, OPERATIONS, Op
from gradtx.core.axes import Axes
from gradtx.core.devices import HOST

N = TypeVar("N", bound=Node)


class Unfusable(Exception):
    """A rule does something that the kernels cannot. The message completes "it ..."."""


class Graph:
    def __init__(self, wide: torch.dtype = torch.float64) -> None:
        self.wide = wide  # Of hyperparameters and sums. It is float32 for a device that has no float64.
        self.nodes: list[Node] = []  # Arguments come before their users.
        self._known: dict[object, Node] = {}

    def add(self, node: N) -> N:
        """`node`, or the equal one that the graph already has."""
        key = (type(node), node.args, node.dtype, node.family, node.axes, node.details())
        if isinstance(known := self._known.get(key), type(node)):
            return known
        if node.dtype not in DTYPES and not node.is_opaque:
            raise Unfusable(f"uses {node.dtype}, which kernels do not have")
        if node.dtype == torch.float64 != self.wide and not node.is_opaque:
            raise Unfusable("has a formula that needs float64, which the device lacks")
        node.graph, node.id, self._known[key] = self, len(self.nodes), node
        self.nodes.append(node)
        return node

    def constant(self, value: float, dtype: torch.dtype) -> Node:
        if dtype in NARROW or dtype in BYTE_FORMATS:
            return self.constant(value, torch.float32).to(dtype)
        if dtype == torch.bool:
            value = bool(value)
        elif dtype.is_floating_point:
            value = ctypes.c_float(value).value if dtype == torch.float32 else float(value)
        else:
            half = 2 ** (8 * dtype.itemsize - 1)
            value = (int(value) + half) % (2 * half) - half
        return self.add(Constant(dtype, SHARED, value=value))

    def apply(self, op: Op, *args: Node) -> Node:
        if args[0].dtype in BYTE_FORMATS:
            raise Unfusable(f"computes in {args[0].dtype}, which kernels only store")
        is_logical = args[0].dtype == torch.bool
        for first, second in (args, args[::-1]) if op in (Op.MUL, Op.AND, Op.OR) else ():
            if (op is Op.MUL or is_logical) and first.equals(0 if op is Op.OR else 1):
                return second
            if is_logical and (first is second or isinstance(first, Constant)):
                return first
        if op is Op.DIV and args[1].equals(1):
            return args[0]
        if is_logical and op in (Op.LT, Op.LE):
            args = tuple(arg.to(torch.int32) for arg in args)
        if len(constants := [arg for arg in args if isinstance(arg, Constant)]) == len(args):
            result = OPERATIONS[op].torch(
                *(torch.tensor(each.value, dtype=each.dtype, device=HOST) for each in constants)
            )
            return self.constant(result.item(), result.dtype)
        return self.add(Elementwise(torch.bool if op in COMPARISONS else args[0].dtype, *_span(args), args, op=op))

    def where(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        if isinstance(condition, Constant):
            return if_true if condition.value else if_false
        if if_true.applies(Op.WHERE) and if_true.args[0] is condition:
            if_true = if_true.args[1]
        if if_true is if_false:
            return if_true
        args = condition, if_true, if_false
        family, axes = _span(args)
        axes = () if if_false.is_opaque else axes  # Even if an element gate selects.
        return self.add(Elementwise(if_false.dtype, family, axes, args, op=Op.WHERE, why_opaque=if_false.why_opaque))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.dtype == dtype:
            return node
        if node.dtype in BYTE_FORMATS:
            return self.cast(byte_formats.widened(node), dtype)
        if dtype in BYTE_FORMATS:
            return byte_formats.narrowed(node, dtype)
        is_widened = isinstance(node, Cast) and node.dtype == torch.float64
        if is_widened and node.args[0].dtype == dtype == torch.float32:
            return node.args[0]
        # The printers convert 16-bit floats from and to float32 only.
        if (node.dtype in NARROW or dtype in NARROW) and torch.float32 not in (node.dtype, dtype):
            return self.cast(self.cast(node, torch.float32), dtype)
        if (
            isinstance(node, Constant)
            and dtype not in NARROW
            and (dtype.is_floating_point or math.isfinite(node.value))
        ):
            return self.constant(node.value, dtype)
        if dtype == torch.bool:
            return node.ne(0)
        return self.add(Cast(dtype, node.family, node.axes, (node,)))

    def bitcast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.dtype.itemsize != dtype.itemsize:
            raise Unfusable("views a tensor as a dtype of another size")
        if node.dtype != dtype and torch.bool in (node.dtype, dtype):
            raise Unfusable("views booleans as bytes, or bytes as booleans")
        if isinstance(node, Bitcast):
            node = node.args[0]
        return node if node.dtype == dtype else self.add(Bitcast(dtype, node.family, node.axes, (node,)))

    def rebuilt(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The same operation on other arguments."""
        match node:
            case Elementwise(op=Op.WHERE):
                return self.where(*args)
            case Elementwise(op=op) if op is not Op.COPY:
                return self.apply(op, *args)
            case Cast():
                return self.cast(args[0], node.dtype)
            case Bitcast():
                return self.bitcast(args[0], node.dtype)
        return self.add(replace(node, args=args))

    def spread(self, node: Node, family: int, axes: Axes) -> Node:
        """A copy of `node` with a value for each element along `axes`."""
        return self.add(Elementwise(node.dtype, family, axes, (node,), op=Op.COPY))

    def reduce(self, combination: Combination, node: Node, family: int, domain: Axes, over: Iterable[int]) -> Node:
        """The wide sum or maximum of `node`, laid out along `domain`, over some of those axes."""
        node, remaining = node.to(self.wide), set(over)
        while remaining:
            # A kernel reduces adjacent axes only, so take the last such run first.
            run = [max(remaining)]
            while domain.index(run[-1]) and domain[domain.index(run[-1]) - 1] in remaining:
                run.append(domain[domain.index(run[-1]) - 1])
            kept = tuple(axis for axis in domain if axis not in run)
            node = self.add(Reduce(self.wide, family, kept, (node,), combination=combination, domain=domain))
            domain, remaining = kept, remaining - set(run)
        return node

    def reduce_blocks(self, combination: Combination, node: Node, family: int, axes: Axes, size: int) -> Node:
        """For each element, the wide sum or the maximum of `node` over its block. `axes` are all of a member's."""
        node = node if node.axes == axes else self.spread(node, family, axes)

        def reduced(taken: Node) -> Node:
            return self.add(BlockReduce(taken.dtype, family, axes, (taken,), is_sum=combination == "sum", size=size))

        if combination == "sum":
            return reduced(node.to(self.wide))
        if not node.dtype.is_floating_point:
            return reduced(node if node.dtype == torch.int64 else node.to(torch.int32))
        # A maximum of integers is vectorised everywhere, and these keys order floats by value, with NaN last.
        node = node if node.dtype == torch.float64 else node.to(torch.float32)
        bits = self.bitcast(node, torch.int64 if node.dtype == torch.float64 else torch.int32)
        if node.applies(Op.ABS):
            return self.bitcast(reduced(bits), node.dtype)
        largest = torch.iinfo(bits.dtype).max
        key = reduced(node.ne(node).select(largest, (bits < 0).select(bits ^ largest, bits)))
        return self.bitcast((key < 0).select(key ^ largest, key), node.dtype)


def _span(args: tuple[Node, ...]) -> tuple[int, Axes]:
    """The family and the axes of an element-wise result."""
    family = max(arg.family for arg in args)
    if any(arg.family != family and (arg.family != SHARED or arg.axes) for arg in args):
        raise Unfusable("mixes tensors of unrelated shapes")
    return family, tuple(sorted({axis for arg in args for axis in arg.axes}))


def reachable(
    roots: Iterable[Node], arguments: Callable[[Node], Iterable[Node]] = lambda node: node.args
) -> list[Node]:
    """The nodes that `roots` need, arguments first."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(arguments(node))
    return sorted(found, key=lambda node: node.id)
