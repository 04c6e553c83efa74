"""Prints kernels as C++, with OpenMP's threads and the vectors of `cpp_prelude`."""

import math
from collections.abc import Iterable
from importlib import resources

import torch

from gradtx.compiler.codegen.cpp_operands import StripOperands
from gradtx.compiler.codegen.cpp_values import MEMORY, Numbers, Vectors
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
from gradtx.compiler.ir.nodes import Constant, HasGradient, Index, Node, Reduction
from gradtx.compiler.planning.planner import Kernel, ScalarKernel, TileKernel
from gradtx.compiler.scheduling.loops import Nest, Segment, schedule
from gradtx.compiler.scheduling.simplifying import simplified

PRELUDE = "".join(
    (resources.files(__package__) / "cpp_prelude" / f"{name}.cpp").read_text()
    for name in ("vectors", "operations", "strips", "fold")
)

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
    printer.printed.source = "\n".join(["(const i64* args, i64 first, i64 end, i64 threads) {", *lines, "}"])
    return printer.printed


class _Printer:
    def __init__(self) -> None:
        self.printed = Printed()

    def scalars(self, kernel: ScalarKernel) -> list[str]:
        lines, values = [], Numbers()
        for family, given in kernel.bodies.items():
            body = simplified(given)
            lines.append(f"for (i64 t = 0; t < {self._array(Table('members', family), 'i64')}[0]; t++) {{")
            lines.append(f"const i64 zero = 0, group = {self._array(Table('group', family), 'i64')}[t];")
            lines += [values.define(node, self.scalar(node, family)) for node in body.loads]
            computed = [(node, args) for node, args in body.computed if not isinstance(node, Constant)]
            lines += [values.define(node, values.expression(node, args)) for node, args in computed]
            lines += [f"{self.scalar(target, family)} = {values.name(value)};" for target, value in body.stores]
            for node, value in body.reductions:
                lines.append(f"{self._array(Table('partial', family, node), 'double')}[t] = {values.name(value)};")
            lines.append("}")
        return lines

    def tiles(self, kernel: TileKernel) -> list[str]:
        family, loop, columns = kernel.family, kernel.loop, _tile_columns(kernel)

        def own(kind: TableKind, detail: int | None = None) -> str:
            return f"{self._array(Table(kind, family, detail), 'i64')}[t]"

        nests: list[str] = []
        for nest in schedule(kernel):
            tests = [f"{'!' * (not nest.has_gradient)}{own('present')}"]
            tests += [
                f"{'!' * (not is_open)}{self.scalar(gate, family)}" for gate, is_open in nest.version.tests.items()
            ]
            nests += [
                f"{'else ' * bool(nests)}if ({' && '.join(tests)}) {{",
                *_NestPrinter(self, kernel, nest).lines(),
                "}",
            ]
        return [
            "#pragma omp parallel for num_threads(threads) schedule(dynamic, (end - first) / 512 + 1) if(threads > 1)",
            "for (i64 tile = first; tile < end; tile++) {",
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
            f"const i64 skipped = {'C - width' if loop.rows else 0};",
            *nests,
            "}",
        ]

    def partials(self, node: Reduction, family: int) -> str:
        return f"{self._array(Table('partial', family, node), 'double*')}[t]"

    def _array(self, operand: Node | Table, element: str) -> str:
        return f"(({element}*)args[{self.printed.position(operand)}])"

    def address(self, node: Node) -> str:
        return f"{self._array(node, MEMORY[node.dtype] + '*')}[{member_index(node)}]"

    def scalar(self, node: Node, family: int) -> str:
        if isinstance(node, HasGradient):
            return f"{self._array(Table('present', family), 'i64')}[t]"
        if is_indirect(node):
            return f"{self.address(node)}[{part_start(node)}]"
        return f"{self._array(node, MEMORY[node.dtype])}[{member_index(node)}]"


class _NestPrinter:
    def __init__(self, printer: _Printer, kernel: TileKernel, nest: Nest) -> None:
        self._printer, self._kernel, self._nest = printer, kernel, nest
        self._values, self._operands = Vectors(nest.arguments), StripOperands(kernel, nest, printer.address)
        self._totals = {node: f"total{number}" for number, (node, _) in enumerate(nest.body.reductions)}

    def lines(self) -> list[str]:
        nest, operands, values = self._nest, self._operands, self._values
        before_tile, before_matrix, before_row, after_row, after_tile = (list[str]() for _ in range(5))
        for node, value in nest.body.reductions:
            partials, total = self._printer.partials(node, self._kernel.family), self._totals[node]
            declaration = f"auto {total} = {self._neutral(node, value)};"
            result = f"first_lane({'sum' if node.is_sum else 'greatest'}_of_lanes({total}))"
            match self._kernel.loop.reduces(node):
                case "rows":
                    start = f"{partials} + (b * row_tiles + row_tile) * C"
                    operands.add_accumulator(node, start)
                    neutral = Numbers().literal(0.0 if node.is_sum else -math.inf, torch.float64)
                    before_matrix.append(f"for (int j = 0; j < width; j++) ({start})[c0 + j] = {neutral};")
                case "columns":
                    before_row.append(declaration)
                    after_row.append(f"{partials}[(b * column_tiles + column_tile) * R + r] = {result};")
                case _:
                    before_tile.append(declaration)
                    after_tile.append(f"{partials}[index] = {result};")
        strip = [
            *operands.before_strip(),
            *(line for segment in nest.segments for line in self._segment(segment)),
            *(f"{operands.number(to)} = first_lane({values.name(value)});" for to, value in nest.block_stores),
            *operands.after_strip(),
        ]
        row = [*operands.before_row(), *self._once(nest.for_row), *before_row]
        row += ["for (int j0 = 0, n; j0 < width; j0 += n) {", *strip, "}", *after_row]
        matrix = [*before_matrix, "for (i64 r = r0; r < r1; r++) {", *row, "}"]
        tile = [*self._once(nest.for_tile), *operands.before_tile(), *before_tile]
        return [*tile, "for (i64 b = b0; b < b1; b++) {", *matrix, "}", *after_tile]

    def _once(self, nodes: Iterable[Node]) -> list[str]:
        """Values that are the same in all lanes."""
        values, lines = self._values, []
        for node in nodes:
            if node in self._nest.arguments:
                lines.append(values.define(node, values.expression(node, self._nest.arguments[node])))
            else:
                number = self._operands.number(node) if node.axes else self._printer.scalar(node, self._kernel.family)
                lines.append(values.define(node, values.spread(number, node.dtype)))
        return lines

    def _segment(self, segment: Segment) -> list[str]:
        values, operands, nest = self._values, self._operands, self._nest
        before = self._once(segment.for_block)
        before += [
            f"{values.type(node.dtype)} {values.name(node)}_kept[({nest.strip} + LANES - 1) / LANES];"
            for node in segment.kept
        ]
        loads = [node for node in segment.values if node not in nest.arguments]
        turn = operands.prefetches([*loads, *(target for target, _ in segment.stores)])
        turn += [values.define(node, f"{values.name(node)}_kept[k]") for node in segment.restored]
        turn += [values.define(node, self._for_each_element(node)) for node in segment.values]
        turn += [f"{values.name(node)}_kept[k] = {values.name(node)};" for node in segment.kept]
        turn += [f"store({operands.vector(target)}, {values.name(value)});" for target, value in segment.stores]
        after = []
        # Each is an accumulator, how it combines, the value that it takes in, and one that would not change it.
        taken: list[tuple[str, str, Node, str]] = []
        for block in segment.block_reductions:
            lanes, neutral = f"{values.name(block)}_lanes", values.literal(block.neutral, block.dtype)
            before.append(f"auto {lanes} = {neutral};")
            taken.append((lanes, "sum" if block.is_sum else "maximum", nest.arguments[block][0], neutral))
            after.append(values.define(block, f"{taken[-1][1]}_of_lanes({lanes})"))
        for node, value in segment.reductions:
            combine = "sum" if node.is_sum else "greatest"
            if self._kernel.loop.reduces(node) == "rows":
                wide = values.name(value) if value.dtype == torch.float64 else f"to_doubles({values.name(value)})"
                turn.append(f"store({operands.vector(node)}, {combine}(load({operands.vector(node)}), {wide}));")
            else:
                taken.append((self._totals[node], combine, value, self._neutral(node, value)))
        if taken:
            turn += [f"auto {total}_term = {values.name(value)};" for total, _, value, _ in taken]
            turn += ["if (RARELY(j + LANES > n)) {", "const ints is_inside = LANE_NUMBERS < n - j;"]
            turn += [f"{total}_term = select(is_inside, {total}_term, {neutral});" for total, _, _, neutral in taken]
            turn += ["}", *(f"{total} = {combine}({total}, {total}_term);" for total, combine, _, _ in taken)]
        head = ["for (int j = 0, k = 0; j < n; j += LANES, k++) {"]
        if nest.is_strip_unrolled:
            head = ["#pragma GCC unroll 4", f"for (int j = 0, k = 0; j < {nest.strip}; j += LANES, k++) {{"]
            head.append("if (k && RARELY(j >= n)) break;")
        return [*before, *([*head, *turn, "}"] if turn else []), *after]

    def _for_each_element(self, node: Node) -> str:
        if node not in self._nest.arguments:
            return f"load({self._operands.vector(node)})"
        if not isinstance(node, Index):
            return self._values.expression(node, self._nest.arguments[node])
        stride, row = node.part.stride, row_offset(self._kernel.loop, node.axes, "/")
        first = f"{MEMORY[node.dtype]}(({row} + c0 + j0 + j) * {stride} + {part_start(node)})"
        lanes = f"LANE_NUMBERS * {stride}"
        return f"splat({first}) + {lanes if node.dtype == torch.int32 else f'to_longs({lanes})'}"

    def _neutral(self, node: Reduction, value: Node) -> str:
        return self._values.literal(0.0 if node.is_sum else -math.inf, value.dtype)
