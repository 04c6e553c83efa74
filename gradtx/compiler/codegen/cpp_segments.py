"""Cuts a long element-wise body into segments that run one after another on a block of elements.

A processor overlaps the iterations of a loop only as far as its scheduler reaches. When each iteration is one long
chain of dependent operations, as with 16-bit parameters, it waits on that chain instead of on memory.
"""

from typing import NamedTuple

from gradtx.compiler.ir.graph import NARROW, Node
from gradtx.compiler.planning.bodies import Body

BLOCK = 256  # The values that one segment leaves for the next must stay in the first-level cache.

# Rough latencies, in cycles.
_LONGEST_CHAIN = 50
_CYCLES = {"const": 0, "bitcast": 0, "copy": 0, "and": 1, "or": 1, "xor": 1, "where": 1, "div": 12, "sqrt": 15}


class Segment(NamedTuple):
    computed: list[Node]  # Without constants, which cost nothing to repeat.
    kept: list[Node]  # Those of them that a later segment, a store or a reduction takes from a buffer.


def segments(body: Body) -> list[Segment]:
    runs: list[list[Node]] = [[]]
    chains: dict[Node, int] = {}
    for node, args in body.computed:
        longest = max((chains.get(arg, 0) for arg in args), default=0)
        if longest > _LONGEST_CHAIN:
            runs.append([])
            chains, longest = {}, 0
        chains[node] = longest + _cycles(node)
        if node.op != "const":
            runs[-1].append(node)
    # A short last run would not pay for its buffers.
    if len(runs) > 1 and max(chains.values()) < _LONGEST_CHAIN / 2:
        runs[-2:] = [runs[-2] + runs[-1]]
    arguments = dict(body.computed)
    wanted = {value for _, value in (*body.stores, *body.reductions)}
    found: list[Segment] = []
    for run in reversed(runs):
        found.insert(0, Segment(run, [node for node in run if node in wanted] if found else []))
        wanted.update(arg for node in run for arg in arguments[node])
    return found


def _cycles(node: Node) -> int:
    return 8 if node.op == "cast" and node.dtype in NARROW else _CYCLES.get(node.op, 3)
