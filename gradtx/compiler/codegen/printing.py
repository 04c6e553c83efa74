"""What the C++ and Triton printers share: the table of a kernel's operands, and where an element lies.

A kernel takes one argument, an array with an address for each operand. No name, size or count is printed, so one
kernel serves any model, and no text of the user's reaches a compiler.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradtx.compiler.ir.nodes import (
    SHARED,
    External,
    GivenScalar,
    Node,
)
from gradtx.compiler.planning.planner import Kernel, LoopShape, TileKernel
from gradtx.core.axes import Axes

TableKind = Literal["members", "group", "present", "extent", "tile_member", "tile_first", "tile_size", "partial"]


class Table(NamedTuple):
    """An operand that describes the members instead of holding their values."""

    kind: TableKind
    family: int
    detail: Node | int | None = None  # The reduction, the axis, or the part of the loop.


class Extents(NamedTuple):
    """A size along each part of a loop."""

    batch: int
    rows: int
    columns: int


def tile_grid(size: Extents, tile: Extents) -> Extents:
    """How many tiles cover a member, along each part."""
    return Extents(*(-(-whole // part) for whole, part in zip(size, tile, strict=True)))


@dataclass
class Printed:
    source: str = ""
    operands: dict[Node | Table, int] = field(default_factory=dict)  # With their positions in the kernel's argument.

    def position(self, operand: Node | Table) -> int:
        return self.operands.setdefault(operand.whole if isinstance(operand, Node) else operand, len(self.operands))


def is_indirect(node: Node) -> bool:
    """Whether the operand is an array of addresses, one for each member, rather than an array of scalars."""
    return isinstance(node.whole, External) or bool(node.axes)


def member_index(node: Node) -> str:
    """The variable that picks a member's element of the operand: `t`, its `group`, or `zero` for a shared value."""
    if node.family == SHARED:
        return "zero"
    return "group" if isinstance(node, GivenScalar) else "t"


def keeps_columns(kernel: Kernel) -> bool:
    """Whether the kernel sums down its rows, which needs an accumulator for each column of a tile."""
    return isinstance(kernel, TileKernel) and any(
        kernel.loop.reduces(node) == "rows" for node, _ in kernel.body.reductions
    )


def size(axes: Axes) -> str:
    return "(" + " * ".join(f"n{axis}" for axis in axes) + ")" if len(axes) > 1 else f"n{axes[0]}" if axes else "1"


def part_start(node: Node) -> str:
    """Where the first element of an operand lies in its tensor."""
    outer, offset, stride = node.part
    return f"{size(node.axes)} * {outer * stride} + {offset}" if outer and node.axes else str(outer * stride + offset)


def row_offset(loop: LoopShape, axes: Axes, divide: str, matrix: str = "b", row: str = "r") -> str:
    """Where a row of a matrix starts, in an operand that has only `axes`."""
    batch, rows = _part(matrix, loop.batch, axes, divide), _part(row, loop.rows, axes, divide)
    row = f"({batch} * {size(_among(loop.rows, axes))} + {rows})"
    return f"{row} * {size(_among(loop.columns, axes))}"


def column_offset(loop: LoopShape, axes: Axes, column: str, divide: str) -> str:
    return _part(column, loop.columns, axes, divide)


def block_offset(node: Node, element: str, divide: str) -> str:
    """Where an element's shared number lies in a tensor with rows, for loops that do not follow those."""
    length, block = size(node.axes[1:]), node.shared_by
    blocks = f"(({length} + {block - 1}) {divide} {block})"
    return f"({element}) {divide} {length} * {blocks} + ({element}) % {length} {divide} {block}"


def code_shift(node: Node, element: str) -> str:
    """For the same loops: the shift to the left that brings an element's packed code to the top of 32 bits."""
    return f"(28 - ({element}) % {size(node.axes[1:])} % 2 * 4)"


def _among(run: Axes, axes: Axes) -> Axes:
    return tuple(axis for axis in run if axis in axes)


def _part(index: str, run: Axes, axes: Axes, divide: str) -> str:
    """From an index over all the axes in `run`, the index over those of them that are in `axes`."""
    kept = _among(run, axes)
    if not kept or kept == run:
        return index if kept else "0"
    terms = [
        f"{index} {divide} {size(run[run.index(axis) + 1 :])} % n{axis} * {size(kept[position + 1 :])}"
        for position, axis in enumerate(kept)
    ]
    return "(" + " + ".join(terms) + ")"
