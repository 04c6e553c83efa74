"""Places each value of a body in a nest of loops: for the tile, for each row, for each strip, or for each element.

A strip is a short run of a row's elements. Under a codec with blocks, it is a block. A strip goes through one loop
after another, which are its segments. A segment ends at a reduction over the block, or where a chain of dependent
operations grows so long that a processor would wait on it, and could not overlap the loop's turns.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field

from gradtx.compiler.ir.nodes import NARROW, Bitcast, BlockReduce, Constant, Elementwise, Index, Node, Reduction
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.bodies import Body, Write
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.scheduling.simplifying import simplified
from gradtx.compiler.scheduling.versions import Version, versions_of

# A strip is short if it passes through arrays, so that those stay in the first cache and memory is never idle for long.
_LONG_STRIP, _SHORT_STRIP, _GATHERED_STRIP = 512, 64, 32
_MOST_UNROLLED = 256  # Operations.
# Rough latencies, in cycles.
_LONGEST_CHAIN = 50
_CYCLES = {Op.ADD: 3, Op.SUB: 3, Op.MUL: 3, Op.DIV: 12, Op.SQRT: 15}


@dataclass
class Segment:
    for_block: list[Node] = field(default_factory=list)  # Loaded or computed once, before the loop.
    restored: list[Node] = field(default_factory=list)  # What earlier segments have kept.
    values: list[Node] = field(default_factory=list)  # Loaded or computed for each element.
    block_reductions: list[BlockReduce] = field(default_factory=list)  # The following segments can use them.
    stores: list[Write] = field(default_factory=list)
    reductions: list[tuple[Reduction, Node]] = field(default_factory=list)
    kept: list[Node] = field(default_factory=list)


@dataclass
class Nest:
    """One version of a kernel. A constant is in none of its lists, since it is printed where it is used."""

    has_gradient: bool
    version: Version
    arguments: dict[Node, tuple[Node, ...]]  # Of each computed value. The others are loaded.
    strip: int
    for_tile: list[Node]
    for_row: list[Node]
    segments: list[Segment]
    block_stores: list[Write]  # After the last segment.

    @property
    def body(self) -> Body:
        return self.version.body

    @property
    def is_strip_unrolled(self) -> bool:
        """Then what a block keeps between its segments can stay in registers. It takes longer to build."""
        return any(each.block_reductions for each in self.segments) and len(self.arguments) <= _MOST_UNROLLED


_schedules = weakref.WeakKeyDictionary[TileKernel, list[Nest]]()


def schedule(kernel: TileKernel) -> list[Nest]:
    """At most one of the nests runs for a member."""
    if kernel not in _schedules:
        nests = [_nest(kernel, version, has_gradient=True) for version in versions_of(kernel.body)]
        if (absent := simplified(kernel.absent)).results:
            nests.append(_nest(kernel, Version({}, {}, absent), has_gradient=False))
        _schedules[kernel] = nests
    return _schedules[kernel]


def _nest(kernel: TileKernel, version: Version, has_gradient: bool) -> Nest:
    body, columns = version.body, set(kernel.loop.columns)
    arguments = {node: args for node, args in body.computed if not isinstance(node, Constant)}
    values = [*body.loads, *arguments]
    varying = [node for node in values if columns & set(node.axes)]
    block_stores = [store for store in body.stores if store[0].is_per_block]
    operands = [*(node for node in varying if node not in arguments), *(target for target, _ in body.stores)]
    segments = _segments(body, varying, arguments, body.by_block if kernel.block_size else set())
    is_gathered = any(node.part.stride > 1 or node.shared_by or not columns <= set(node.axes) for node in operands)
    strip = _GATHERED_STRIP if is_gathered else _SHORT_STRIP if len(segments) > 1 else _LONG_STRIP
    return Nest(
        has_gradient,
        version,
        arguments,
        strip=kernel.block_size or strip,
        for_tile=[node for node in values if not node.axes],
        for_row=[node for node in values if node.axes and not columns & set(node.axes)],
        segments=segments,
        block_stores=block_stores,
    )


def _segments(
    body: Body, varying: list[Node], arguments: dict[Node, tuple[Node, ...]], by_block: set[Node]
) -> list[Segment]:
    place = _earliest(varying, arguments, by_block, cuts_chains=not body.is_unrolled)
    per_element = dict.fromkeys(node for node in varying if node not in by_block)
    block_reductions = [node for node in varying if isinstance(node, BlockReduce)]
    # The segments that use each value.
    uses: dict[Node, set[int]] = defaultdict(set)
    for block in block_reductions:
        uses[arguments[block][0]].add(place[block] - 1)
    for _, value in body.reductions:
        uses[value].add(place.get(value, 0))
    stores = [store for store in body.stores if not store[0].is_per_block]
    for _, value in stores:
        uses[value].add(place.get(value, 0))
    for node in reversed(per_element):
        # Computed later, it need not be kept. That pays unless two of its arguments must then be.
        later, args = min(uses[node], default=place[node]), set(arguments.get(node, ()))
        if sum(arg in per_element and max(uses[arg], default=0) < later for arg in args) <= 1:
            place[node] = later
        for arg in args:
            uses[arg].add(place[node])
    segments = [Segment() for _ in range(max(place.values(), default=0) + 1)]
    for target, value in stores:
        # A store must not overtake the load of what it overwrites.
        number = max(place.get(value, 0), place.get(target, 0))
        segments[number].stores.append((target, value))
        uses[value].add(number)
    for reduction in body.reductions:
        segments[place.get(reduction[1], 0)].reductions.append(reduction)
    for block in block_reductions:
        segments[place[block] - 1].block_reductions.append(block)
    for node in varying:
        if node in per_element:
            segments[place[node]].values.append(node)
            later_uses = sorted(uses[node] - {place[node]})
            segments[place[node]].kept += [node] * bool(later_uses)
            for number in later_uses:
                segments[number].restored.append(node)
        elif not isinstance(node, BlockReduce):
            segments[place[node]].for_block.append(node)
    return segments


def _earliest(
    varying: list[Node], arguments: dict[Node, tuple[Node, ...]], by_block: set[Node], cuts_chains: bool
) -> dict[Node, int]:
    """The first segment that can use each value. A body with written-out axes has many chains to overlap already."""
    ready: dict[Node, tuple[int, int]] = {}  # With the length of the chain that leads to the value in that segment.
    for node in varying:
        number, chain = max((ready.get(arg, (0, 0)) for arg in arguments.get(node, ())), default=(0, 0))
        if isinstance(node, BlockReduce) or (cuts_chains and chain > _LONGEST_CHAIN):
            number, chain = number + 1, 0
        ready[node] = number, 0 if node in by_block or node not in arguments else chain + _cycles(node)
    last, chain = max(ready.values(), default=(0, 0))
    must_follow = any(isinstance(node, BlockReduce) and ready[node][0] == last for node in varying)
    if last and chain < _LONGEST_CHAIN / 2 and not must_follow:  # So short a segment would not pay for its arrays.
        last -= 1
    return {node: min(number, last) for node, (number, _) in ready.items()}


def _cycles(node: Node) -> int:
    if isinstance(node, Elementwise):
        return _CYCLES.get(node.op, 1)
    return 0 if isinstance(node, Bitcast | Index) else 8 if node.dtype in NARROW else 3
