"""How a C++ kernel reaches the elements of one row: in place, or through arrays that hold a strip of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from gradtx.compiler.codegen.printing import block_offset, column_offset, row_offset, size
from gradtx.compiler.ir.nodes import (
    BYTE_FORMATS,
    NARROW,
    Node,
)
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import TileKernel

# In registers, booleans and the bits of 16-bit floats are 32 bits wide, like the floats that they are used with.
REGISTER = {torch.float32: "float", torch.float64: "double", torch.int64: "i64", torch.int16: "short"}
REGISTER |= dict.fromkeys((torch.int8, *BYTE_FORMATS), "signed char")
MEMORY = {**REGISTER, torch.int32: "int", torch.bool: "unsigned char", **dict.fromkeys(NARROW, "u16")}

_COLUMN = "(c0 + j)"


@dataclass
class _Row:
    """One row of one tensor, which holds a run of `stride` elements for each column."""

    name: str
    start: str
    dtype: torch.dtype
    stride: int
    column: str
    is_loaded: bool = False
    stored: set[int] = field(default_factory=set)  # Offsets in a run.

    @property
    def is_split(self) -> bool:
        return self.column == _COLUMN and self.stride > 1

    @property
    def strip_start(self) -> str:
        return f"{self.name} + (c0 + j0) * {self.stride}"


class RowOperands:
    """The variable `j` counts a row's columns from `c0`, and the current strip runs from `j0` to `j1`."""

    def __init__(self, kernel: TileKernel, body: Body, address: Callable[[Node], str]) -> None:
        loop = kernel.loop
        self._rows: dict[tuple[Node, int], _Row] = {}
        loads, targets = [node for node in body.loads if node.axes], [target for target, _ in body.stores]
        for node in (*loads, *targets):
            (outer, _, stride), block = node.part, node.block_size
            start = f"{address(node)} + ({row_offset(loop, node.axes, '/')} + {outer} * {size(node.axes)}) * {stride}"
            row = _Row(f"p{len(self._rows)}", start, node.dtype, stride, column_offset(loop, node.axes, _COLUMN, "/"))
            if node.is_per_block and kernel.block_size:
                row.start, row.column = f"{address(node)} + r * ((C + {block - 1}) / {block})", f"(c0 + j0) / {block}"
            elif node.is_per_block:
                element = f"{row_offset(loop, node.axes, '/')} + {_COLUMN}"
                row.start, row.column = address(node), f"({block_offset(node, element, '/')})"
            self._rows.setdefault((node.whole, outer), row)
        for node in targets:
            self._row(node).stored.add(node.part.offset)
        # The loads whose elements lie side by side, with the address of a strip's first.
        self.in_a_row: dict[Node, str] = {}
        for node in loads:
            row = self._row(node)
            row.is_loaded = True
            if row.column == _COLUMN:
                self.in_a_row[node] = f"{row.name}_split[{node.part.offset}]" if row.is_split else row.strip_start
        self.is_split = any(row.is_split for row in self._rows.values())

    def element(self, node: Node) -> str:
        row, offset = self._row(node), node.part.offset
        if row.is_split:
            return f"{row.name}_split[{offset}][j - j0]"
        return f"{row.name}[{row.column} * {row.stride} + {offset}]"

    def pointers(self) -> list[str]:
        return [f"auto {row.name} = {row.start};" for row in self._rows.values()]

    def splits(self, strip: int) -> list[str]:
        lines = []
        for row in (row for row in self._rows.values() if row.is_split):
            lines.append(f"alignas(64) {MEMORY[row.dtype]} {row.name}_split[{row.stride}][{strip}];")
            if row.is_loaded or len(row.stored) < row.stride:
                lines.append(f"split({row.strip_start}, {row.name}_split, j1 - j0);")
        return lines

    def joins(self) -> list[str]:
        rows = [row for row in self._rows.values() if row.is_split and row.stored]
        return [f"join({row.strip_start}, {row.name}_split, j1 - j0);" for row in rows]

    def _row(self, node: Node) -> _Row:
        return self._rows[node.whole, node.part.outer]
