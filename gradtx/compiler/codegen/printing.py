"""What the C++ and Triton printers share: the table of a kernel's operands, and where an element lies.

A kernel takes one argument, an array with an address for each operand. No name, size or count is printed, so one
kernel serves any model, and no text of the user's reaches a compiler.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gradtx.compiler.ir.graph import SHARED, Node
from gradtx.compiler.planning.planner import Kernel, TileKernel, View
from gradtx.tensors.axes import Axes


class Table(NamedTuple):
    """An operand that describes the members instead of holding their values."""

    kind: str  # "members", "group", "present", "extent", "tile_member", "tile_first", "tile_size" or "partial"
    family: int
    detail: object = None


class Extents(NamedTuple):
    """A size along each part of a view."""

    batch: int
    rows: int
    columns: int


@dataclass
class Printed:
    source: str = ""
    operands: list[Node | Table] = field(default_factory=list)

    def slot(self, operand: Node | Table) -> int:
        operand = operand.whole if isinstance(operand, Node) else operand
        if operand not in self.operands:
            self.operands.append(operand)
        return self.operands.index(operand)


def is_indirect(node: Node) -> bool:
    """Whether the operand is an array of addresses, one for each member, rather than an array of scalars."""
    return node.whole.op == "external" or bool(node.axes)


def member_index(node: Node) -> str:
    """The variable that picks a member's element of the operand: `t`, its `group`, or `zero` for a shared value."""
    if node.family == SHARED:
        return "zero"
    return "group" if node.op == "number" else "t"


def keeps_columns(kernel: Kernel) -> bool:
    """Whether the kernel sums down its rows, which needs an accumulator for each column of a tile."""
    return isinstance(kernel, TileKernel) and any(
        kernel.view.reduces(node) == "rows" for node, _ in kernel.body.reductions
    )


def size(axes: Axes) -> str:
    return "(" + " * ".join(f"n{axis}" for axis in axes) + ")" if len(axes) > 1 else f"n{axes[0]}" if axes else "1"


def part_start(node: Node) -> str:
    """Where the first element of an operand lies in its tensor."""
    block, offset, stride = node.part
    return f"{size(node.axes)} * {block * stride} + {offset}" if block and node.axes else str(block * stride + offset)


def row_offset(view: View, axes: Axes, divide: str, matrix: str = "b", row: str = "r") -> str:
    """Where a row of a matrix starts, in an operand that has only `axes`."""
    batch, rows = _part(matrix, view.batch, axes, divide), _part(row, view.rows, axes, divide)
    row = f"({batch} * {size(_among(view.rows, axes))} + {rows})"
    return f"{row} * {size(_among(view.columns, axes))}"


def column_offset(view: View, axes: Axes, column: str, divide: str) -> str:
    return _part(column, view.columns, axes, divide)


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
