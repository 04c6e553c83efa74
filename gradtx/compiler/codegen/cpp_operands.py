"""How a C++ kernel reaches one strip of a row: in place, or through a buffer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gradtx.compiler.codegen.cpp_values import MEMORY
from gradtx.compiler.codegen.printing import block_offset, code_shift, column_offset, row_offset, size
from gradtx.compiler.ir.nodes import Node
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.scheduling.loops import Nest

_COLUMN = "(c0 + j0 + j)"
_PREFETCH_DISTANCE = 2048  # In elements.


@dataclass
class _Row:
    """One row of one tensor, which holds a run of `stride` elements for each column."""

    name: str
    element: str  # Its type.
    start: str
    column: str = _COLUMN  # The position of a column's run.
    stride: int = 1
    is_streamed: bool = False  # Whether it has every axis, so that each element is used once.
    is_prefetched: bool = False
    is_packed: bool = False  # Each of its bytes holds two columns.
    shift: str = ""  # For packed codes that are gathered.
    loaded: set[int] = field(default_factory=set)  # Offsets in a run.
    stored: set[int] = field(default_factory=set)

    @property
    def strip_start(self) -> str:
        return f"{self.name} + {self.length('(c0 + j0)')}"

    def length(self, columns: str) -> str:
        """In its own elements."""
        return f"({columns} >> 1)" if self.is_packed else f"{columns} * {self.stride}"


class StripOperands:
    """A tile's columns start at `c0`. Of those, the strip has `n` from `j0` on, and `j` counts them."""

    def __init__(self, kernel: TileKernel, nest: Nest, address: Callable[[Node], str]) -> None:
        loop, self._strip, self._has_blocks = kernel.loop, nest.strip, bool(kernel.block_size)
        self._is_unrolled = nest.is_strip_unrolled
        self._rows: dict[object, _Row] = {}
        loads, targets = [node for node in nest.body.loads if node.axes], [target for target, _ in nest.body.stores]
        for node in (*loads, *targets):
            (outer, _, stride), block = node.part, node.block_size
            start = f"{address(node)} + ({row_offset(loop, node.axes, '/')} + {outer} * {size(node.axes)}) * {stride}"
            column = column_offset(loop, node.axes, _COLUMN, "/")
            row = _Row(f"p{len(self._rows)}", MEMORY[node.dtype], start, column, stride, node.axes == loop.axes)
            if node.is_per_block and kernel.block_size:
                row.start, row.column = f"{address(node)} + r * ((C + {block - 1}) / {block})", f"(c0 + j0) / {block}"
            elif node.is_packed and kernel.block_size:
                row.start, row.element, row.is_packed = f"(pair*){address(node)} + r * ((C + 1) / 2)", "pair", True
            elif node.shared_by:
                element = f"{row_offset(loop, node.axes, '/')} + {_COLUMN}"
                row.start, row.column = address(node), f"({block_offset(node, element, '/')})"
                row.shift = f" << {code_shift(node, element)} >> 28" * node.is_packed
            self._rows.setdefault((node.whole, outer), row)
        in_loops = {node for each in nest.segments for node in each.values}
        for node in (node for node in loads if node in in_loops):
            self._row(node).loaded.add(node.part.offset)
        for node in (node for node in targets if not node.is_per_block):
            self._row(node).stored.add(node.part.offset)

    def add_accumulator(self, node: Node, start: str) -> None:
        """A row of sums or maxima, one for each column."""
        self._rows[node, 0] = _Row(f"p{len(self._rows)}", "double", start, loaded={0}, stored={0})

    def number(self, node: Node) -> str:
        """Of an operand that has one for the whole strip."""
        row = self._row(node)
        return f"{row.name}[{row.column} * {row.stride} + {node.part.offset}]"

    def vector(self, node: Node) -> str:
        """The address of the vector at `j`."""
        row = self._row(node)
        if row.is_packed:
            return f"{row.name}_strip + (j >> 1)"
        return f"{row.name}_strip + j" if _is_in_place(row) else f"{row.name}_buffer[{node.part.offset}] + j"

    def before_tile(self) -> list[str]:
        lines = []
        for row in self._in_loops():
            length = -(-self._strip // 64) * 64 if self._has_blocks else 64 if _is_in_place(row) else self._strip
            lines.append(f"alignas(64) {row.element} {row.name}_buffer[{row.stride}][{length}] = {{}};")
        return lines

    def prefetches(self, nodes: Iterable[Node]) -> list[str]:
        """For one turn of a loop that uses these operands. Each row is prefetched by the first loop that asks."""
        lines = []
        for row in map(self._row, nodes):
            if row.is_streamed and row.column == _COLUMN and not row.is_prefetched:
                row.is_prefetched = True
                once_for_a_line = f"if (j * sizeof *{row.name} % 64 == 0) " * self._is_unrolled
                lines.append(f"{once_for_a_line}prefetch<{row.length('LANES')}>({row.name}_ahead + {row.length('j')});")
        return lines

    def before_row(self) -> list[str]:
        return [f"const auto {row.name} = {row.start};" for row in self._rows.values()]

    def before_strip(self) -> list[str]:
        # A strip that is no block ends with a whole vector, if it can. Then few elements go through buffers.
        whole = "rest" if self._has_blocks else "rest < LANES ? rest : rest & -LANES"
        lines, rest = [f"const int rest = least({self._strip}, width - j0);", f"n = {whole};"], []
        # Past the tile's last column comes its next row.
        lines.append(f"const i64 ahead = j0 + {_PREFETCH_DISTANCE} < width ? 0 : skipped;")
        for row in self._in_loops():
            buffer = f"{row.name}_buffer"
            if row.is_streamed and row.column == _COLUMN:
                distance = f"{row.length('ahead')} + {_PREFETCH_DISTANCE // (1 + row.is_packed)}"
                lines.append(f"const auto {row.name}_ahead = {row.strip_start} + {distance};")
            if _is_in_place(row):
                lines.append(f"auto {row.name}_strip = {row.strip_start};")
                rest.append(f"{row.name}_strip = copy_in({buffer}[0], {row.name}_strip, n);")
            elif row.column != _COLUMN:
                for offset in sorted(row.loaded):
                    element = f"{row.name}[{row.column} * {row.stride} + {offset}]{row.shift}"
                    lines.append(f"for (int j = 0; j < n; j++) {buffer}[{offset}][j] = {element};")
            elif row.loaded or len(row.stored) < row.stride:
                lines.append(f"split({row.strip_start}, {buffer}, n);")
        return [*lines, *_if_ragged(rest)]

    def after_strip(self) -> list[str]:
        stored = [row for row in self._in_loops() if row.stored]
        joins = [f"join({row.strip_start}, {row.name}_buffer, n);" for row in stored if not _is_in_place(row)]
        return joins + _if_ragged(
            [f"copy_out({row.strip_start}, {row.name}_strip, n);" for row in stored if _is_in_place(row)]
        )

    def _in_loops(self) -> list[_Row]:
        return [row for row in self._rows.values() if row.loaded or row.stored]

    def _row(self, node: Node) -> _Row:
        return self._rows[node.whole, node.part.outer]


def _is_in_place(row: _Row) -> bool:
    return row.column == _COLUMN and row.stride == 1


def _if_ragged(lines: list[str]) -> list[str]:
    return ["if (RARELY(n % LANES)) {", *lines, "}"] if lines else []
