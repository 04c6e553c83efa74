"""Prints kernels as C++ with OpenMP. The source includes no header, which keeps a build near a second."""

import math

import torch

from gradtx.compiler.codegen.cpp_segments import BLOCK, segments
from gradtx.compiler.codegen.printing import (
    Printed,
    Table,
    Tile,
    column_offset,
    is_indirect,
    keeps_columns,
    member_index,
    row_offset,
    size,
)
from gradtx.compiler.ir.graph import NARROW, Node
from gradtx.compiler.ir.operations import OPERATIONS
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import Kernel, ScalarKernel, TileKernel

# In registers, booleans and the bits of 16-bit floats are 32 bits wide, like the floats that they are used with.
_REGISTER = {torch.float32: "float", torch.float64: "double", torch.int64: "i64", torch.int16: "short"}
_MEMORY = {**_REGISTER, torch.int32: "int", torch.bool: "unsigned char", **dict.fromkeys(NARROW, "unsigned short")}
_NARROW_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}

PRELUDE = """\
typedef long long i64;
#define INLINE static inline __attribute__((always_inline))
template <class To, class From> INLINE To bits(From x) { To y; __builtin_memcpy(&y, &x, sizeof y); return y; }
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE double greatest(double a, double b) { return (a < b) | (b != b) ? b : a; }
INLINE float from_bf16(int h) { return bits<float>((unsigned)h << 16); }
INLINE int to_bf16(float x) {
    unsigned u = bits<unsigned>(x);
    return x != x ? 0x7FC0 : (u + 0x7FFF + (u >> 16 & 1)) >> 16;
}
// Written with integers and selections because compilers do not vectorise _Float16.
INLINE float from_f16(int h) {
    int size = h & 0x7FFF;
    int normal = (size << 13) + (size >= 0x7C00 ? 224 << 23 : 112 << 23);
    int subnormal = bits<int>(size * 0x1p-24f);
    return bits<float>((size < 0x400 ? subnormal : normal) | (unsigned)(h & 0x8000) << 16);
}
INLINE int to_f16(float x) {
    int u = bits<int>(x), size = u & 0x7FFFFFFF;
    int normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    int subnormal = bits<int>(bits<float>(size) + 0.5f) - 0x3F000000;
    int half = size < 113 << 23 ? subnormal : normal;
    half = size >= 143 << 23 ? 0x7C00 : half;
    return (size > 0x7F800000 ? 0x7E00 : half) | (u >> 16 & 0x8000);
}
#ifdef _OPENMP
extern "C" int has_threads() { return 1; }
#else
extern "C" int has_threads() { return 0; }
#endif
extern "C" void fold(const i64* jobs, i64 count, i64) {
    for (const i64* job = jobs; job < jobs + 7 * count; job += 7) {
        const double* partials = (const double*)job[0];
        const i64 depth = job[2], inner = job[3], is_max = job[6];
        for (i64 j = job[4]; j < job[5]; j++) {
            const double* first = partials + (j / inner * depth * inner + j % inner);
            double total = is_max ? -__builtin_inf() : 0;
            for (i64 k = 0; k < depth; k++)
                total = is_max ? greatest(total, first[k * inner]) : total + first[k * inner];
            ((double*)job[1])[j] = total;
        }
    }
}
"""


def tile(kernel: TileKernel) -> Tile:
    if not kernel.view.rows:
        return Tile(1, 32768)
    return Tile(512 if keeps_columns(kernel) else 16, 4096)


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
        family, view, (rows, columns) = kernel.family, kernel.view, tile(kernel)
        return [
            "#pragma omp parallel for num_threads(threads) schedule(dynamic, count / 512 + 1) if(threads > 1)",
            "for (i64 tile = 0; tile < count; tile++) {",
            f"const i64 t = {self._array(Table('tile_member', family), 'int')}[tile];",
            f"const i64 index = {self._array(Table('tile_index', family), 'int')}[tile];",
            f"const i64 zero = 0, group = {self._array(Table('group', family), 'i64')}[t];",
            *(f"const i64 n{axis} = {self._array(Table('extent', family, axis), 'i64')}[t];" for axis in view.axes),
            f"const i64 R = {size(view.rows)}, C = {size(view.columns)};",
            f"const i64 row_tiles = (R + {rows - 1}) / {rows}, column_tiles = (C + {columns - 1}) / {columns};",
            "const i64 column_tile = index % column_tiles, row_tile = index / column_tiles % row_tiles;",
            "const i64 b = index / column_tiles / row_tiles;",
            f"const i64 r0 = row_tile * {rows}, r1 = least(R, r0 + {rows}), c0 = column_tile * {columns};",
            f"const int width = least(C - c0, {columns});",
            f"if ({self._array(Table('present', family), 'i64')}[t]) {{",
            *self._tile_body(kernel, kernel.body),
            "} else {",
            *self._tile_body(kernel, kernel.absent),
            "}",
            "}",
        ]

    def _tile_body(self, kernel: TileKernel, body: Body) -> list[str]:
        if not body.stores and not body.reductions:
            return []
        family, view = kernel.family, kernel.view
        before_tile = [self._define(node, self._scalar(node, family)) for node in body.loads if not node.axes]
        before_row, loads, results, after_row, after_tile, clauses = (list[str]() for _ in range(6))

        def element(node: Node) -> str:
            pointer = f"p{len(before_row)}"
            before_row.append(f"auto {pointer} = {self._address(node)} + {row_offset(view, node.axes, '/')};")
            return f"{pointer}[{column_offset(view, node.axes, '(c0 + j)', '/')}]"

        for node in body.loads:
            if node.axes:
                place = element(node)
                (loads if set(node.axes) & set(view.columns) else before_row).append(self._define(node, place))
        computed = {}
        for node, args in body.computed:
            index = f"{row_offset(view, node.axes, '/')} + c0 + j"
            computed[node] = self._define(node, index if node.op == "index" else self._expression(node, args))
        results += [f"{element(target)} = {self.names[value]};" for target, value in body.stores]
        for position, (node, value) in enumerate(body.reductions):
            total, taken, is_max = f"a{position}", self.names[value], node.attr[0] == "max"
            start, partial = "-__builtin_inf()" if is_max else "0", Table("partial", family, node)
            if view.reduces(node) == "rows":
                before_tile.append(
                    f"auto {total} = {self._array(partial, 'double*')}[t] + (b * row_tiles + row_tile) * C + c0;"
                )
                before_tile.append(f"for (int j = 0; j < width; j++) {total}[j] = {start};")
                results.append(f"{total}[j] = greatest({total}[j], {taken});" if is_max else f"{total}[j] += {taken};")
                continue
            # OpenMP's max drops a NaN, so NaNs are summed beside it.
            declaration = f"double {total} = {start}, {total}_nan = 0;"
            clauses.append(f"reduction(max:{total}) reduction(+:{total}_nan)" if is_max else f"reduction(+:{total})")
            larger = (
                f"{total} = {taken} > {total} ? {taken} : {total}; {total}_nan += {taken} != {taken} ? {taken} : 0;"
            )
            results.append(larger if is_max else f"{total} += {taken};")
            if view.reduces(node) == "all":
                before_tile.append(declaration)
                after_tile.append(f"{self._array(partial, 'double')}[tile] = {total} + {total}_nan;")
            else:
                before_row.append(declaration)
                place = f"{self._array(partial, 'double*')}[t][(b * column_tiles + column_tile) * R + r]"
                after_row.append(f"{place} = {total} + {total}_nan;")
        row = self._row(body, loads, computed, results, clauses)
        rows = ["for (i64 r = r0; r < r1; r++) {", *before_row, *row, *after_row, "}"]
        if gates := [self.names[node] for node in body.loads if node.dtype == torch.bool and not node.axes]:
            # Gates are nearly always open, and a copy of the loop that knows it has far fewer selections.
            known = [f"const int {gate} = 1;" for gate in gates]
            rows = [f"if ({' & '.join(gates)}) {{", *known, *rows, "} else {", *rows, "}"]
        return [*before_tile, *rows, *after_tile]

    def _row(
        self, body: Body, loads: list[str], computed: dict[Node, str], results: list[str], clauses: list[str]
    ) -> list[str]:
        """A loop over the row for each segment. Only the last one writes, so each may load what it needs."""
        *earlier, last = segments(body)
        block = BLOCK if earlier else "width"
        lines = [f"for (i64 j0 = 0; j0 < width; j0 += {block}) {{", f"const i64 j1 = least(width, j0 + {block});"]
        constants = [line for node, line in computed.items() if node.op == "const"]
        start = ["for (i64 j = j0; j < j1; j++) {", *loads, *constants]
        for segment in earlier:
            buffers = {node: f"{self.names[node]}_block" for node in segment.kept}
            lines += [f"{_register(node)} {buffer}[{BLOCK}];" for node, buffer in buffers.items()]
            lines += ["#pragma omp simd", *start, *(computed[node] for node in segment.computed)]
            lines += [*(f"{buffer}[j - j0] = {self.names[node]};" for node, buffer in buffers.items()), "}"]
            start += [self._define(node, f"{buffer}[j - j0]") for node, buffer in buffers.items()]
        lines += [" ".join(["#pragma omp simd", *clauses]), *start, *(computed[node] for node in last.computed)]
        return [*lines, *results, "}", "}"]

    def _array(self, operand: Node | Table, element: str) -> str:
        return f"(({element}*)args[{self.printed.slot(operand)}])"

    def _address(self, node: Node) -> str:
        return f"{self._array(node, _MEMORY[node.dtype] + '*')}[{member_index(node)}]"

    def _scalar(self, node: Node, family: int) -> str:
        if node.op == "present":
            return f"{self._array(Table('present', family), 'i64')}[t]"
        if is_indirect(node):
            return f"{self._address(node)}[0]"
        return f"{self._array(node, _MEMORY[node.dtype])}[{member_index(node)}]"

    def _define(self, node: Node, expression: str) -> str:
        name = self.names.setdefault(node, f"v{len(self.names)}")
        return f"const {_register(node)} {name} = {expression};"

    def _expression(self, node: Node, args: tuple[Node, ...]) -> str:
        names = [self.names[arg] for arg in args]
        if node.op == "const":
            return _literal(node.attr)
        if node.op == "bitcast":
            narrow = f"({_MEMORY[node.dtype]}){names[0]}"
            return narrow if node.dtype.itemsize == 2 else f"bits<{_MEMORY[node.dtype]}>({names[0]})"
        if node.op == "cast":
            if node.dtype in NARROW:
                return f"to_{_NARROW_NAMES[node.dtype]}({names[0]})"
            return f"from_{_NARROW_NAMES[node.args[0].dtype]}({names[0]})" if node.args[0].dtype in NARROW else names[0]
        return OPERATIONS[node.op].cpp.format(*names, f="f" if node.dtype == torch.float32 else "")


def _register(node: Node) -> str:
    return _REGISTER.get(node.dtype, "int")


def _literal(value: float) -> str:
    if not isinstance(value, float):
        return f"(i64){int(value) % 2**64}ULL"
    if math.isfinite(value):
        return repr(value)
    return '__builtin_nan("")' if math.isnan(value) else "__builtin_inf()" if value > 0 else "-__builtin_inf()"
