"""Writes out the short axes of a family, such as a convolution's 3 x 3, as separate values.

A sum along such an axis becomes a few additions inside a kernel. It needs no pass and no memory of its own, and every
lane of a vector works on a matrix of its own. Axes of size 1 simply vanish.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeAlias

from gradtx.compiler.ir.graph import Graph, Node, Part, reachable
from gradtx.compiler.ir.operations import OPERATIONS
from gradtx.compiler.tracing.families import Family
from gradtx.compiler.tracing.formulas import POINTWISE
from gradtx.tensors.axes import Axes
from gradtx.tensors.parameters import Member

MOST_COPIES = 25  # Of a kernel's body, over all kinds of short axes. Building takes that much longer.
LONGEST_AXIS = 15  # A longer one fills a vector by itself.
LEAST_ELEMENTS = 1 << 16  # For each copy. Fewer do not pay for kernels of their own.

Position: TypeAlias = dict[int, int]  # An index along each unrolled axis.


class _Run(NamedTuple):
    """Adjacent axes that every value has all or none of."""

    axes: Axes
    is_reduced: bool  # Whether some value that has other axes lacks these.


def split_by_short_axes(graph: Graph, index: int, family: Family, members: list[Member]) -> list[Family]:
    """A family for each kind of short axes that is worth it, and one for the other members."""
    nodes = [node for node in graph.nodes if node.family == index]
    if any(node.op == "call" or node.boxed for node in nodes):
        return [family]
    spans = {node.axes for node in nodes if node.axes} | {node.attr[1] for node in nodes if node.op == "reduce"}
    grouped = itertools.groupby(range(len(family.sizes)), key=lambda axis: [axis in span for span in spans])
    runs = [_Run(tuple(axes), not all(is_in)) for is_in, axes in grouped]
    kinds = defaultdict(list)
    for position in family.members:
        kinds[_short_axes(runs, members[position])].append(position)
    elements = {kind: sum(math.prod(members[each].param.shape) for each in kinds[kind]) for kind in kinds if kind}
    spare = MOST_COPIES
    for kind in sorted(elements, key=lambda kind: -elements[kind]):
        copies = math.prod(size for _, size in kind)
        if elements[kind] < LEAST_ELEMENTS * copies or (copies > 1 and copies > spare):
            kinds[()] += kinds.pop(kind)
        elif copies > 1:
            spare -= copies
    return [replace(family, members=sorted(positions), unrolled=dict(kind)) for kind, positions in kinds.items()]


def _short_axes(runs: list[_Run], member: Member) -> tuple[tuple[int, int], ...]:
    """The axes to unroll, with their sizes. Only the first and the last leave the others evenly spaced in memory."""

    def size(run: _Run) -> float:
        # The part of a sharded axis that a rank holds differs between ranks, which must all make the same plan.
        is_sharded = member.shards and member.shards.mesh_dims(run.axes)
        return math.inf if is_sharded else math.prod(member.param.shape[axis] for axis in run.axes)

    ones, kept = [run for run in runs if size(run) == 1], [run for run in runs if size(run) > 1]
    chosen: list[_Run] = []
    for end in (-1, 0):
        while len(kept) > 1 and kept[end].is_reduced and size(kept[end]) <= LONGEST_AXIS:
            if math.prod(map(size, [*chosen, kept[end]])) > MOST_COPIES:
                break
            chosen.append(kept.pop(end))
    if not kept or size(kept[-1]) <= MOST_COPIES or not any(run.is_reduced for run in chosen + ones):
        return ()
    return tuple(sorted((axis, member.param.shape[axis]) for run in chosen + ones for axis in run.axes))


def unroll(roots: list[Node], families: list[Family]) -> list[list[Node]]:
    """For each root, its copies in a graph in which no node has an unrolled axis."""
    unroller = _Unroller(families)
    for node in reachable(roots):
        unroller.add(node)
    return [list(unroller.copies[root].values()) for root in roots]


class _Unroller:
    def __init__(self, families: list[Family]) -> None:
        self.families = families
        self.copies: dict[Node, dict[tuple[int, ...], Node]] = {}

    def add(self, node: Node) -> None:
        self.copies[node] = {tuple(at.values()): self._copy(node, at) for at in self._positions(node, node.axes)}

    def _positions(self, node: Node, axes: Axes) -> Iterator[Position]:
        sizes = {axis: size for axis, size in self.families[node.family].unrolled.items() if axis in axes}
        return (dict(zip(sizes, at, strict=True)) for at in itertools.product(*map(range, sizes.values())))

    def _at(self, node: Node, position: Position) -> Node:
        unrolled = self.families[node.family].unrolled
        return self.copies[node][tuple(position[axis] for axis in node.axes if axis in unrolled)]

    def _copy(self, node: Node, position: Position) -> Node:
        graph, unrolled = node.graph, self.families[node.family].unrolled
        axes = tuple(axis for axis in node.axes if axis not in unrolled)
        if node.op == "reduce":
            return self._reduce(node, position)
        if node.op == "count" and set(node.attr) <= unrolled.keys():
            return graph.constant(math.prod(unrolled[axis] for axis in node.attr), node.dtype)
        if node.op in ("external", "index") and position:
            whole = (node,) if node.op == "external" else ()
            part = _part(position, unrolled, len(self.families[node.family].sizes))
            return graph.node("part" if whole else "index", whole, node.dtype, node.family, axes, part)
        args = tuple(self._at(arg, position) for arg in node.args)
        if args == node.args and not position:
            return node
        if node.op == "where":
            return graph.where(*args)
        if node.op in OPERATIONS and node.op != "copy":
            return graph.apply(node.op, *args)
        if node.op in ("cast", "bitcast"):
            return (graph.cast if node.op == "cast" else graph.bitcast)(args[0], node.dtype)
        return graph.node(node.op, args, node.dtype, node.family, axes, node.attr, node.boxed)

    def _reduce(self, node: Node, position: Position) -> Node:
        (operation, domain), unrolled = node.attr, self.families[node.family].unrolled
        over = tuple(axis for axis in domain if axis not in node.axes)
        terms = [self._at(node.args[0], position | at) for at in self._positions(node, over)]
        combined = reduce(POINTWISE["add" if operation == "sum" else "maximum"], terms)
        remaining = tuple(axis for axis in domain if axis not in unrolled)
        return node.graph.reduce(operation, combined, node.family, remaining, set(over) - unrolled.keys())


def _part(position: Position, unrolled: dict[int, int], rank: int) -> Part:
    first_kept = min(set(range(rank)) - unrolled.keys())
    block, offset, stride = 0, 0, 1
    for axis, index in position.items():
        if axis < first_kept:
            block = block * unrolled[axis] + index
        else:
            offset, stride = offset * unrolled[axis] + index, stride * unrolled[axis]
    return Part(block, offset, stride)
