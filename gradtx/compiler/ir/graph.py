"""The graph of one step: scalar and element-wise operations, cut by reductions.

Every node belongs to a family of tensors that take the same path through the chain, and varies along some of
their axes. Family 0 has one member, and holds whatever belongs to no parameter. Equal nodes are one object, which
is how a clip, a skip and a metric come to share one norm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from gradtx.tensors.axes import Axes

Operand: TypeAlias = "Node | float"

SHARED = 0
NARROW = (torch.bfloat16, torch.float16)
DTYPES = (*NARROW, torch.float32, torch.float64, torch.bool, torch.int16, torch.int32, torch.int64)

# Nodes that are read from memory wherever they are used.
STORED = {
    "external",  # A parameter, gradient or state entry. attr: its key.
    "part",  # Of an external, at one position along its unrolled axes. attr: a `Part`.
    "number",  # A hyperparameter or an input. attr: its position.
    "present",  # Whether a member has a gradient.
    "count",  # The unsharded number of elements along the axes in attr.
    "column",  # A constant that differs between members. attr: the values.
    "reduce",  # Over axes of one member. attr: (operation, the axes before the reduction).
    "total",  # Over a family's members. attr: (operation, family).
    "result",  # Of a call through torch. attr: its position.
}
_COMPARISONS = ("lt", "le", "eq", "ne")


class Unfusable(Exception):
    """A rule does something that the kernels cannot. The message completes "it ..."."""


class Part(NamedTuple):
    """Some of a tensor's elements. Of `n` in all, element `i` is the tensor's `(block * n + i) * stride + offset`."""

    block: int = 0
    offset: int = 0
    stride: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    graph: Graph
    id: int
    op: str
    args: tuple[Node, ...]
    dtype: torch.dtype
    family: int
    axes: Axes
    attr: Any = None
    boxed: bool = False  # A tensor of unknown shape, which only calls through torch can use.

    def __repr__(self) -> str:
        return f"%{self.id}={self.op}{[arg.id for arg in self.args]}"

    @property
    def whole(self) -> Node:
        """The operand that has an address: for a part, the tensor that it is taken from."""
        return self.args[0] if self.op == "part" else self

    @property
    def part(self) -> Part:
        return self.attr if isinstance(self.attr, Part) else Part()

    def apply(self, op: str, *others: Operand) -> Node:
        return self.graph.apply(op, self, *map(self.like, others))

    def like(self, other: Operand) -> Node:
        return other if isinstance(other, Node) else self.graph.constant(other, self.dtype)

    def to(self, dtype: torch.dtype) -> Node:
        return self.graph.cast(self, dtype)

    def select(self, if_true: Operand, if_false: Operand) -> Node:
        typed = if_true if isinstance(if_true, Node) else if_false
        assert isinstance(typed, Node)
        return self.graph.where(self, typed.like(if_true), typed.like(if_false))

    def equals(self, value: float) -> bool:
        return self.op == "const" and self.attr == value

    def __add__(self, other: Operand) -> Node:
        return self.apply("or" if self.dtype == torch.bool else "add", other)

    def __sub__(self, other: Operand) -> Node:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Node:
        return self.apply("and" if self.dtype == torch.bool else "mul", other)

    def __truediv__(self, other: Operand) -> Node:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Node:
        return self.like(other) / self

    def __lt__(self, other: Operand) -> Node:
        return self.apply("lt", other)

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __and__(self, other: Node) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Node) -> Node:
        return self.apply("or", other)


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)  # Arguments come before their users.
    _known: dict[Hashable, Node] = field(default_factory=dict)

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: torch.dtype,
        family: int,
        axes: Axes = (),
        attr: Hashable = None,
        boxed: bool = False,
    ) -> Node:
        # repr tells -0.0 from 0.0, and makes NaN equal to itself.
        key = (op, args, dtype, family, axes, repr(attr) if op == "const" else attr)
        if key not in self._known:
            if dtype not in DTYPES and not boxed:
                raise Unfusable(f"uses {dtype}")
            self._known[key] = Node(self, len(self.nodes), op, args, dtype, family, axes, attr, boxed)
            self.nodes.append(self._known[key])
        return self._known[key]

    def constant(self, value: float, dtype: torch.dtype) -> Node:
        if dtype in NARROW:
            return self.constant(value, torch.float32).to(dtype)
        if dtype == torch.bool:
            value = bool(value)
        elif dtype.is_floating_point:
            value = float(value)
        else:
            half = 2 ** (8 * dtype.itemsize - 1)
            value = (int(value) + half) % (2 * half) - half
        return self.node("const", (), dtype, SHARED, attr=value)

    def elementwise(self, op: str, args: tuple[Node, ...], dtype: torch.dtype, boxed: bool = False) -> Node:
        family = max(arg.family for arg in args)
        if any(arg.family != family and (arg.family != SHARED or arg.axes) for arg in args):
            raise Unfusable("mixes tensors of unrelated shapes")
        axes = tuple(sorted({axis for arg in args for axis in arg.axes}))
        return self.node(op, args, dtype, family, axes, boxed=boxed)

    def apply(self, op: str, *args: Node) -> Node:
        is_logical = args[0].dtype == torch.bool
        for first, second in (args, args[::-1]) if op in ("mul", "and", "or") else ():
            if (op == "mul" or is_logical) and first.equals(0 if op == "or" else 1):
                return second
            if is_logical and (first is second or first.op == "const"):
                return first
        if op == "div" and args[1].equals(1):
            return args[0]
        if is_logical and op in ("lt", "le"):
            args = tuple(arg.to(torch.int32) for arg in args)
        return self.elementwise(op, args, torch.bool if op in _COMPARISONS else args[0].dtype)

    def where(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        if condition.op == "const":
            return if_true if condition.attr else if_false
        if if_true.op == "where" and if_true.args[0] is condition:
            if_true = if_true.args[1]
        if if_true is if_false:
            return if_true
        return self.elementwise("where", (condition, if_true, if_false), if_true.dtype, boxed=if_true.boxed)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.dtype == dtype:
            return node
        if node.op == "cast" and (node.args[0].dtype, node.dtype, dtype) == (
            torch.float32,
            torch.float64,
            torch.float32,
        ):
            return node.args[0]
        # The printers convert 16-bit floats from and to float32 only.
        if (node.dtype in NARROW or dtype in NARROW) and torch.float32 not in (node.dtype, dtype):
            return self.cast(self.cast(node, torch.float32), dtype)
        if node.op == "const" and dtype not in NARROW and node.dtype != torch.float32 and math.isfinite(node.attr):
            return self.constant(node.attr, dtype)
        if dtype == torch.bool:
            return node.apply("ne", 0)
        return self.elementwise("cast", (node,), dtype)

    def bitcast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.dtype.itemsize != dtype.itemsize:
            raise Unfusable("views a tensor as a dtype of another size")
        if node.op == "bitcast":
            node = node.args[0]
        return node if node.dtype == dtype else self.elementwise("bitcast", (node,), dtype)

    def spread(self, node: Node, family: int, axes: Axes) -> Node:
        """A copy of `node` with a value for each element along `axes`."""
        return self.node("copy", (node,), node.dtype, family, axes)

    def reduce(self, operation: str, node: Node, family: int, domain: Axes, over: Iterable[int]) -> Node:
        """The float64 "sum" or "max" of `node`, laid out along `domain`, over some of those axes."""
        node, remaining = node.to(torch.float64), set(over)
        while remaining:
            # A kernel reduces adjacent axes only, so take the last such run first.
            run = [max(remaining)]
            while domain.index(run[-1]) and domain[domain.index(run[-1]) - 1] in remaining:
                run.append(domain[domain.index(run[-1]) - 1])
            kept = tuple(axis for axis in domain if axis not in run)
            node = self.node("reduce", (node,), torch.float64, family, kept, (operation, domain))
            domain, remaining = kept, remaining - set(run)
        return node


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
