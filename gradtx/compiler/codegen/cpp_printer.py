"""Prints kernels as C++ with OpenMP.

Where one plain loop would be slow, a row is strip-mined: several loops run over one short strip after another. Under a
codec with blocks, each block is a strip.
"""

import math

import torch

from gradtx.compiler.codegen.cpp_operands import MEMORY, REGISTER, RowOperands
from gradtx.compiler.codegen.cpp_segments import segments
from gradtx.compiler.codegen.printing import (
    Extents,
    Printed,
    Table,
    TableKind,
    is_indirect,
    keeps_columns,
    member_index,
    part_start,
    row_offset,
    size,
)
from gradtx.compiler.ir.nodes import (
    NARROW,
    Bitcast,
    BlockReduce,
    Cast,
    Constant,
    Elementwise,
    HasGradient,
    Index,
    Node,
)
from gradtx.compiler.ir.operations import OPERATIONS, filled
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import Kernel, LoopShape, ScalarKernel, TileKernel

_NARROW_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}

# While a kernel works on a strip's arrays it leaves the memory idle, so the next strip must soon follow.
_SPLIT_STRIP, _USUAL_STRIP = 32, 64
_TILE_ELEMENTS = 32768
# A tile's column sums are kept in float64 until the fold: 0.4% of a float32 matrix.
_ROWS_OF_COLUMN_SUMS = 512


def tile(kernel: TileKernel, size: Extents) -> Extents:
    columns = _tile_columns(kernel)
    rows = max(_ROWS_OF_COLUMN_SUMS * keeps_columns(kernel), _TILE_ELEMENTS // max(1, min(size.columns, columns)))
    return Extents(max(1, _TILE_ELEMENTS // max(1, size.rows * size.columns)), rows if kernel.loop.rows else 1, columns)


def _tile_columns(kernel: TileKernel) -> int:
    columns, block = 4096 if kernel.loop.rows or kernel.body.is_unrolled else _TILE_ELEMENTS, kernel.block_size or 1
    return max(1, columns // block) * block


def print_kernel(kernel: Kernel) -> Printed:
    """A function's parameter list and body, without its name."""
    printer = _Printer()
    lines = printer.tiles(kernel) if isinstance(kernel, TileKernel) else printer.scalars(kernel)
    printer.printed.source = "\n".join(["(const i64* args, i64 count, i64 threads) {", *lines, "}"])
    return printer.printed


class _Printer:
    def __init__(self) -> None:
        self.printed = Printed()
        self.names: dict[Node, str] = {}

    def scalars(self, kernel: ScalarKernel) -> list[str]:
        lines = []
        for family, body in kernel.bodies.items():
            lines.append(f"for (i64 t = 0; t < {self._array(Table('members', family), 'i64')}[0]; t++) {{")
            lines.append(f"const i64 zero = 0, group = {self._array(Table('group', family), 'i64')}[t];")
            lines += [self._define(node, self._scalar(node, family)) for node in body.loads]
            lines += [self._define(node, self._expression(node, args)) for node, args in body.computed]
            lines += [f"{self._scalar(target, family)} = {self.names[value]};" for target, value in body.stores]
            for node, value in body.reductions:
                lines.append(f"{self._array(Table('partial', family, node), 'double')}[t] = {self.names[value]};")
            lines.append("}")
        return lines

    def tiles(self, kernel: TileKernel) -> list[str]:
        family, loop, columns = kernel.family, kernel.loop, _tile_columns(kernel)

        def own(kind: TableKind, detail: int | None = None) -> str:
            return f"{self._array(Table(kind, family, detail), 'i64')}[t]"

        return [
            "#pragma omp parallel for num_threads(threads) schedule(dynamic, count / 512 + 1) if(threads > 1)",
            "for (i64 tile = 0; tile < count; tile++) {",
            f"const i64 t = {self._array(Table('tile_member', family), 'int')}[tile];",
            f"const i64 index = tile - {own('tile_first')}, zero = 0, group = {own('group')};",
            *(f"const i64 n{axis} = {own('extent', axis)};" for axis in loop.axes),
            f"const i64 B = {size(loop.batch)}, R = {size(loop.rows)}, C = {size(loop.columns)};",
            f"const i64 tile_batch = {own('tile_size', 0) if loop.batch else 1};",
            f"const i64 tile_rows = {own('tile_size', 1) if loop.rows else 1};",
            f"const i64 row_tiles = (R + tile_rows - 1) / tile_rows, column_tiles = (C + {columns - 1}) / {columns};",
            "const i64 column_tile = index % column_tiles, row_tile = index / column_tiles % row_tiles;",
            f"const i64 b0 = {'index / column_tiles / row_tiles * tile_batch' if loop.batch else 0};",
            f"const i64 b1 = least(B, b0 + tile_batch), c0 = column_tile * {columns};",
            "const i64 r0 = row_tile * tile_rows, r1 = least(R, r0 + tile_rows);",
            f"const int width = least(C - c0, {columns});",
            f"if ({own('present')}) {{",
            *self._tile_body(kernel, kernel.body),
            "} else {",
            *self._tile_body(kernel, kernel.absent),
            "}",
            "}",
        ]

    def _tile_body(self, kernel: TileKernel, body: Body) -> list[str]:
        if not body.stores and not body.reductions:
            return []
        family, loop = kernel.family, kernel.loop
        before_tile = [
            self._define(
                node, str(int(body is kernel.body)) if isinstance(node, HasGradient) else self._scalar(node, family)
            )
            for node in body.loads
            if not node.axes
        ]
        before_matrix, before_row, results, after_row, after_tile, clauses = (list[str]() for _ in range(6))
        loads: dict[Node, str] = {}
        operands = RowOperands(kernel, body, self._address)
        element = operands.element
        for node in body.loads:
            if set(node.axes) & set(loop.columns):
                loads[node] = self._define(node, element(node))
            elif node.axes:
                before_row.append(self._define(node, element(node)))
        computed = {
            node: self._define(node, self._element_expression(loop, node, args)) for node, args in body.computed
        }
        results += [f"{element(to)} = {self.names[value]};" for to, value in body.stores if not to.is_per_block]
        for position, (node, value) in enumerate(body.reductions):
            total, taken, is_max = f"a{position}", self.names[value], node.combination == "max"
            start = "-__builtin_inf()" if is_max else "0"
            partials = f"{self._array(Table('partial', family, node), 'double*')}[t]"
            if loop.reduces(node) == "rows":
                before_matrix.append(f"auto {total} = {partials} + (b * row_tiles + row_tile) * C + c0;")
                before_matrix.append(f"for (int j = 0; j < width; j++) {total}[j] = {start};")
                results.append(f"{total}[j] = greatest({total}[j], {taken});" if is_max else f"{total}[j] += {taken};")
                continue
            # OpenMP's max drops a NaN, so NaNs are summed beside it. Subtracting their 0.0 keeps a -0.0.
            declaration = f"double {total} = {start}, {total}_nan = 0;"
            clauses.append(f"reduction(max:{total}) reduction(+:{total}_nan)" if is_max else f"reduction(+:{total})")
            larger = (
                f"{total} = {taken} > {total} ? {taken} : {total}; {total}_nan += {taken} != {taken} ? {taken} : 0;"
            )
            results.append(larger if is_max else f"{total} += {taken};")
            if loop.reduces(node) == "all":
                before_tile.append(declaration)
                after_tile.append(f"{partials}[index] = {total} - {total}_nan;")
            else:
                before_row.append(declaration)
                after_row.append(f"{partials}[(b * column_tiles + column_tile) * R + r] = {total} - {total}_nan;")
        by_block = body.by_block if kernel.block_size else set()
        strip, strip_lines = self._strip(body, operands, by_block, loads | computed, results, clauses)

        def loops(is_usual: bool) -> list[str]:
            row = _strips(strip, strip_lines, is_usual and not body.is_unrolled)
            rows = ["for (i64 r = r0; r < r1; r++) {", *operands.pointers(), *before_row, *row, *after_row, "}"]
            return ["for (i64 b = b0; b < b1; b++) {", *before_matrix, *rows, "}"]

        rows = loops(is_usual=body is kernel.body)
        gates = [self.names[node] for node in body.loads if _is_gate(node)]
        if gates and not body.is_unrolled:
            # Gates are nearly always open, and a copy of the loop that knows it has far fewer selections.
            known = [f"const int {gate} = 1;" for gate in gates]
            rows = [f"if ({' & '.join(gates)}) {{", *known, *rows, "} else {", *loops(is_usual=False), "}"]
        return [*before_tile, *rows, *after_tile]

    def _element_expression(self, loop: LoopShape, node: Node, args: tuple[Node, ...]) -> str:
        if isinstance(node, BlockReduce):
            return _literal(node.neutral)  # Where its loop starts from.
        index = args[0] if isinstance(node, Cast) and node.dtype == torch.int32 else node
        if not isinstance(index, Index):
            return self._expression(node, args)
        # A position that is cut to 32 bits is counted in them, at twice as many to a vector.
        kind, stride = _register(node), index.part.stride
        first = f"({row_offset(loop, index.axes, '/')} + c0) * {stride} + {part_start(index)}"
        return f"({kind})({first}) + ({kind})j * {stride}"

    def _strip(
        self,
        body: Body,
        operands: RowOperands,
        by_block: set[Node],
        defining: dict[Node, str],
        results: list[str],
        clauses: list[str],
    ) -> tuple[int | None, list[str]]:
        """The size of a strip, if a row needs any, and a loop over it for each segment.

        Only the last loop writes, so each may load what it needs.
        """
        in_a_row = operands.in_a_row
        parts, arguments = segments(body, set(in_a_row), by_block, not body.is_unrolled), dict(body.computed)
        has_strips = len(parts) > 1 or parts[0].converted or by_block
        strip = _SPLIT_STRIP if operands.is_split else _USUAL_STRIP if has_strips else None
        strip = max(body.block_sizes) if by_block else strip
        definitions = {
            node: line for node, line in defining.items() if node not in arguments or isinstance(node, Constant)
        }
        lines = operands.splits(_SPLIT_STRIP)
        for node in [node for node in definitions if node in by_block or (by_block and isinstance(node, Constant))]:
            lines.append(definitions.pop(node))
        buffers, outcomes = dict(in_a_row), [value for _, value in (*body.stores, *body.reductions)]
        for segment in parts:
            for node in (*segment.converted, *segment.kept):
                buffers[node] = f"{self.names[node]}_strip"
                lines.append(f"{'u16' if node.dtype == torch.float16 else _register(node)} {buffers[node]}[{strip}];")
            for node in segment.converted:
                function = "to_f16" if node.dtype == torch.float16 else "from_f16"
                lines.append(f"{function}({buffers[arguments[node][0]]}, {buffers[node]}, j1 - j0);")
            definitions |= {node: self._define(node, f"{buffers[node]}[j - j0]") for node in segment.converted}
            is_last = segment is parts[-1]
            used = [arg for node in (*segment.computed, *segment.reduced) for arg in arguments[node]]
            reduced = [self._block_reduction(node, arguments[node][0]) for node in segment.reduced]
            lines += [*(defining[node] for node in segment.by_block), *(each[0] for each in reduced)]
            pragma = ["#pragma omp simd", *(each[1] for each in reduced), *clauses * is_last]
            lines += [" ".join(pragma), "for (i64 j = j0; j < j1; j++) {"]
            lines += [definitions[node] for node in dict.fromkeys(used + outcomes * is_last) if node in definitions]
            lines += [defining[node] for node in segment.computed]
            lines += [each[2] for each in reduced]
            lines += [
                *(f"{buffers[node]}[j - j0] = {self.names[node]};" for node in segment.kept),
                *results * is_last,
                "}",
            ]
            definitions |= {node: self._define(node, f"{buffers[node]}[j - j0]") for node in segment.kept}
        lines += [f"{operands.element(to)} = {self.names[value]};" for to, value in body.stores if to.is_per_block]
        return strip, [*lines, *operands.joins()]

    def _block_reduction(self, node: BlockReduce, arg: Node) -> tuple[str, str, str]:
        """Its declaration, its clause for OpenMP, and the statement that takes in one element."""
        name, taken = self.names[node], self.names[arg]
        declaration = f"{_register(node)} {name} = {_literal(node.neutral)};"
        if node.is_sum:
            return declaration, f"reduction(+:{name})", f"{name} += {taken};"
        return declaration, f"reduction(max:{name})", f"{name} = {taken} > {name} ? {taken} : {name};"

    def _array(self, operand: Node | Table, element: str) -> str:
        return f"(({element}*)args[{self.printed.position(operand)}])"

    def _address(self, node: Node) -> str:
        return f"{self._array(node, MEMORY[node.dtype] + '*')}[{member_index(node)}]"

    def _scalar(self, node: Node, family: int) -> str:
        if isinstance(node, HasGradient):
            return f"{self._array(Table('present', family), 'i64')}[t]"
        if is_indirect(node):
            return f"{self._address(node)}[{part_start(node)}]"
        return f"{self._array(node, MEMORY[node.dtype])}[{member_index(node)}]"

    def _define(self, node: Node, expression: str) -> str:
        name = self.names.setdefault(node, f"v{len(self.names)}")
        return f"const {_register(node)} {name} = {expression};"

    def _expression(self, node: Node, args: tuple[Node, ...]) -> str:
        names = [self.names[arg] for arg in args]
        if isinstance(node, Constant):
            return _literal(node.value)
        if isinstance(node, Bitcast):
            narrow = f"({MEMORY[node.dtype]}){names[0]}"
            return narrow if node.dtype.itemsize == 2 else f"bits<{MEMORY[node.dtype]}>({names[0]})"
        if isinstance(node, Cast):
            if node.dtype in NARROW:
                return f"to_{_NARROW_NAMES[node.dtype]}({names[0]})"
            return f"from_{_NARROW_NAMES[node.args[0].dtype]}({names[0]})" if node.args[0].dtype in NARROW else names[0]
        assert isinstance(node, Elementwise)
        return filled(OPERATIONS[node.op].cpp, names, node.dtype)


def _strips(size: int | None, lines: list[str], copies_for_full_strips: bool) -> list[str]:
    """Run `lines` on each strip of a row. A copy that knows its strip to be full needs no loops for remainders."""
    if size is None:
        return ["const i64 j0 = 0, j1 = width;", *lines]
    full = [f"for (; j0 + {size} <= width; j0 += {size}) {{", f"const i64 j1 = j0 + {size};", *lines, "}"]
    rest = [f"for (; j0 < width; j0 += {size}) {{", f"const i64 j1 = least(width, j0 + {size});", *lines, "}"]
    return ["i64 j0 = 0;", *full * copies_for_full_strips, *rest]


def _is_gate(node: Node) -> bool:
    return node.dtype == torch.bool and not node.axes and not isinstance(node, HasGradient)


def _register(node: Node) -> str:
    return REGISTER.get(node.dtype, "int")


def _literal(value: float) -> str:
    if not isinstance(value, float):
        return f"(i64){int(value) % 2**64}ULL"
    if math.isfinite(value):
        return repr(value)
    return '__builtin_nan("")' if math.isnan(value) else "__builtin_inf()" if value > 0 else "-__builtin_inf()"
