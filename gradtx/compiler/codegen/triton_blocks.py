"""Chooses the shapes in which Triton kernels walk their members, so that few lanes are idle.

A program of four warps works on one tile. It takes a block of the tile at a turn, one element for each lane.
"""

import math
from collections import defaultdict

from gradtx.compiler.codegen.printing import Extents, keeps_columns, tile_grid
from gradtx.compiler.planning.planner import TileKernel

THREADS = 128
_MOST_LANES = 8 * THREADS  # One 128-bit access of 16-bit floats for each thread.
_REGISTERS = 48  # For a thread's loaded values and accumulators.
_TURNS = 16
# A tile's column sums are kept in float64 until the fold: half a percent of a float32 matrix.
_ROWS_OF_COLUMN_SUMS = 384
_FEW_LANES = 64 * _MOST_LANES  # Idle lanes up to here cost less than another launch.


def lanes(kernel: TileKernel) -> int:
    columns, body = set(kernel.loop.columns), kernel.body
    operands = [node for node in (*body.loads, *(target for target, _ in body.stores)) if columns & set(node.axes)]
    operands = [node for node in operands if not node.is_per_block]
    registers = sum(-(-node.dtype.itemsize // 4) for node in body.loads if node in operands) + 2 * len(body.reductions)
    # With eight elements for each thread, 32-bit operands would be laid out otherwise than narrower ones, and would be
    # shuffled through shared memory on every turn.
    # Rows that are not aligned would need too many registers for the addresses of eight bytes.
    sizes = {max(1 if kernel.loop.rows else 2, node.dtype.itemsize) for node in operands}
    count = _MOST_LANES if len(sizes) < 2 else _MOST_LANES // 2
    while count > THREADS and registers * count > _REGISTERS * THREADS:
        count //= 2
    return max(count, kernel.block_size)


def blocks(kernel: TileKernel, sizes: list[Extents]) -> dict[Extents, list[int]]:
    """A block for each class of widths, unless a launch for a larger class can take its members along."""
    count, classes = lanes(kernel), defaultdict(list)
    for member, size in enumerate(sizes):
        columns = min(count, _power_of_two(size.columns)) if kernel.loop.rows else count
        columns = max(columns, kernel.block_size)
        rows = min(count // columns, _power_of_two(size.rows)) if kernel.loop.batch else count // columns
        classes[Extents(count // columns // rows, rows, columns)].append(member)

    def elements(members: list[int]) -> int:
        return sum(math.prod(sizes[member]) for member in members)

    def takes(block: Extents, members: list[int]) -> bool:
        used = sum(lanes_taken(block, sizes[member]) for member in members)
        return used <= max(_FEW_LANES, 1.5 * elements(members))

    chosen: dict[Extents, list[int]] = {}
    for block, members in sorted(classes.items(), key=lambda item: -elements(item[1])):
        host = next((other for other, served in chosen.items() if takes(other, served + members)), block)
        chosen[host] = sorted(chosen.get(host, []) + members)
    return chosen


def lanes_taken(block: Extents, size: Extents) -> int:
    return math.prod(tile_grid(size, block)) * math.prod(block)


def tile(kernel: TileKernel, block: Extents, size: Extents) -> Extents:
    if not kernel.loop.rows:
        return Extents(1, 1, tile_columns(kernel, block))
    turns = max(_TURNS, _ROWS_OF_COLUMN_SUMS // block.rows) if keeps_columns(kernel) else _TURNS
    matrices = _TURNS // max(1, -(-size.rows // block.rows))
    return Extents(block.batch * max(1, matrices), block.rows * turns, block.columns)


def tile_columns(kernel: TileKernel, block: Extents) -> int:
    return block.columns * (1 if kernel.loop.rows else _TURNS)


def _power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()
