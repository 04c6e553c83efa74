"""Cuts a long element-wise body into segments that run one after another on a strip of elements.

A processor overlaps the iterations of a loop only as far as its scheduler reaches. When each iteration is one long
chain of dependent operations, as with 16-bit parameters, it waits on that chain instead of on memory. And conversions
from and to float16 work on whole strips, so they stand between segments. So do reductions over blocks.
"""

from dataclasses import dataclass, field

import torch

from gradtx.compiler.ir.nodes import (
    NARROW,
    Bitcast,
    BlockReduce,
    Cast,
    Constant,
    Elementwise,
    Index,
    Node,
)
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.bodies import Body

# Rough latencies, in cycles.
_LONGEST_CHAIN = 50
_CYCLES = {Op.COPY: 0, Op.AND: 1, Op.OR: 1, Op.XOR: 1, Op.WHERE: 1, Op.DIV: 12, Op.SQRT: 15}


@dataclass
class Segment:
    converted: list[Node] = field(default_factory=list)  # From buffer to buffer, before the loop.
    by_block: list[Node] = field(default_factory=list)  # Computed once, before the loop.
    reduced: list[BlockReduce] = field(default_factory=list)  # Over the block, which the loop takes.
    computed: list[Node] = field(default_factory=list)  # Without constants, which cost nothing to repeat.
    kept: list[Node] = field(default_factory=list)  # What the loop leaves in buffers.


def segments(body: Body, in_a_row: set[Node], by_block: set[Node], cuts_chains: bool) -> list[Segment]:
    """`in_a_row` are the loads whose elements lie side by side, like a buffer's.

    A body with written-out axes has many chains to overlap already, and needs no more buffers.
    """
    found, arguments = [Segment()], dict(body.computed)
    # The first segment whose loop can use each value, and the length of the chain that leads to it there.
    ready: dict[Node, tuple[int, int]] = {}
    in_buffers = set(in_a_row)
    varying = {node for node in body.loads if node.axes}
    for node, args in body.computed:
        if isinstance(node, Constant):
            continue
        number, chain = max((ready.get(arg, (0, 0)) for arg in args), default=(0, 0))
        if isinstance(node, BlockReduce):
            found[number].reduced.append(node)
            found += [Segment()] * (number + 1 == len(found))
            ready[node] = number + 1, 0
        elif node in by_block:
            found[number].by_block.append(node)
            ready[node] = number, 0
        if node in by_block:
            continue
        if isinstance(node, Index) or varying.intersection(args):
            varying.add(node)
        is_conversion = isinstance(node, Cast) and torch.float16 in (node.dtype, args[0].dtype) and node in varying
        if is_conversion and args[0] not in arguments and args[0] not in in_a_row:
            is_conversion = False
        if (cuts_chains and chain > _LONGEST_CHAIN) or (is_conversion and args[0] not in in_buffers):
            number, chain = number + 1, 0
        found += [Segment()] * (number == len(found))
        if is_conversion:
            in_buffers.add(node)
        (found[number].converted if is_conversion else found[number].computed).append(node)
        ready[node] = number, 0 if is_conversion else chain + _cycles(node)
    # A short last run would not pay for its buffers.
    must_follow = len(found) > 1 and (found[-1].converted or found[-2].reduced)
    if len(found) > 1 and not must_follow and max(ready.values())[1] < _LONGEST_CHAIN / 2:
        last = found.pop()
        found[-1].computed += last.computed
    wanted = {value for _, value in (*body.stores, *body.reductions)}
    for segment in reversed(found):
        segment.kept = [node for node in segment.computed if node in wanted and segment is not found[-1]]
        wanted.update(
            arg for node in (*segment.converted, *segment.computed, *segment.reduced) for arg in arguments[node]
        )
    return found


def _cycles(node: Node) -> int:
    if isinstance(node, Elementwise):
        return _CYCLES.get(node.op, 3)
    return 0 if isinstance(node, Bitcast) else 8 if node.dtype in NARROW else 3
