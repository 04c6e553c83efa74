"""Writes out the short axes of a family, such as a convolution's 3 x 3, as separate values.

A sum along such an axis becomes a few additions inside a kernel. It needs no pass and no memory of its own, and every
lane of a vector works on a matrix of its own. Axes of size 1 simply vanish.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeAlias

from gradtx.compiler.ir import nodes as kinds
from gradtx.compiler.ir.nodes import Node, Part
from gradtx.compiler.ir.step import Family, StepGraph
from gradtx.compiler.tracing.arithmetic import maximum
from gradtx.core.axes import Axes
from gradtx.tensors.parameters import TrackedParam

MOST_COPIES = 25  # Of a kernel's body, over all kinds of short axes. Building takes that much longer.
LONGEST_AXIS = 15  # A longer one fills a vector by itself.
LEAST_ELEMENTS = 1 << 16  # For each copy. Fewer do not pay for kernels of their own.

Position: TypeAlias = dict[int, int]  # An index along each unrolled axis.


class _Run(NamedTuple):
    """Adjacent axes that every value has all or none of."""

    axes: Axes
    is_reduced: bool  # Whether some value that has other axes lacks these.


def split_by_short_axes(nodes: list[Node], family: Family, members: list[TrackedParam]) -> list[Family]:
    """A family for each kind of short axes that is worth it, and one for the other members."""
    if family.has_blocks or any(isinstance(node, kinds.Call) or node.is_opaque for node in nodes):
        return [family]
    spans = {node.axes for node in nodes if node.axes} | {
        node.domain for node in nodes if isinstance(node, kinds.Reduce)
    }
    grouped = itertools.groupby(range(len(family.sizes)), key=lambda axis: [axis in span for span in spans])
    runs = [_Run(tuple(axes), not all(is_in)) for is_in, axes in grouped]
    by_kind = defaultdict(list)
    for position in family.members:
        by_kind[_short_axes(runs, members[position])].append(position)
    elements = {kind: sum(math.prod(members[each].param.shape) for each in by_kind[kind]) for kind in by_kind if kind}
    spare = MOST_COPIES
    for kind in sorted(elements, key=lambda kind: -elements[kind]):
        copies = math.prod(size for _, size in kind)
        if elements[kind] < LEAST_ELEMENTS * copies or (copies > 1 and copies > spare):
            by_kind[()] += by_kind.pop(kind)
        elif copies > 1:
            spare -= copies
    if list(by_kind) == [()]:
        return [family]
    return [replace(family, members=sorted(positions), unrolled=dict(kind)) for kind, positions in by_kind.items()]


def _short_axes(runs: list[_Run], member: TrackedParam) -> tuple[tuple[int, int], ...]:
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


def unroll(step: StepGraph) -> None:
    """Replace the step's writes by copies that need no node with an unrolled axis."""
    unroller = _Unroller(step.families)
    for node in step.nodes():
        unroller.add(node)
    copies = [copy for root in (*step.writes, *step.all_reduces) for copy in unroller.copies[root].values()]
    step.writes = [copy for copy in copies if isinstance(copy, kinds.Store)]
    step.all_reduces = [copy for copy in copies if isinstance(copy, kinds.Call)]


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
        if isinstance(node, kinds.Reduce):
            return self._reduce(node, position)
        if isinstance(node, kinds.Count) and set(node.counted) <= unrolled.keys():
            return graph.constant(math.prod(unrolled[axis] for axis in node.counted), node.dtype)
        if isinstance(node, kinds.External | kinds.Index) and position:
            part = _part(position, unrolled, len(self.families[node.family].sizes))
            if isinstance(node, kinds.Index):
                return graph.add(kinds.Index(node.dtype, node.family, axes, which=part))
            return graph.add(kinds.PartOf(node.dtype, node.family, axes, (node,), which=part))
        args = tuple(self._at(arg, position) for arg in node.args)
        if args == node.args and not position:
            return node
        return graph.rebuilt(replace(node, axes=axes), args)

    def _reduce(self, node: kinds.Reduce, position: Position) -> Node:
        domain, over, unrolled = node.domain, node.over, self.families[node.family].unrolled
        terms = [self._at(node.args[0], position | at) for at in self._positions(node, over)]
        combined = reduce(operator.add if node.combination == "sum" else maximum, terms)
        remaining = tuple(axis for axis in domain if axis not in unrolled)
        return node.graph.reduce(node.combination, combined, node.family, remaining, set(over) - unrolled.keys())


def _part(position: Position, unrolled: dict[int, int], rank: int) -> Part:
    first_kept = min(set(range(rank)) - unrolled.keys())
    outer, offset, stride = 0, 0, 1
    for axis, index in position.items():
        if axis < first_kept:
            outer = outer * unrolled[axis] + index
        else:
            offset, stride = offset * unrolled[axis] + index, stride * unrolled[axis]
    return Part(outer, offset, stride)
