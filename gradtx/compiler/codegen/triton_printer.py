"""Prints kernels as Triton, for CUDA."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from gradtx.compiler.codegen.printing import (
    Extents,
    Printed,
    Table,
    TableKind,
    block_offset,
    code_shift,
    column_offset,
    is_indirect,
    member_index,
    part_start,
    row_offset,
    size,
)
from gradtx.compiler.codegen.triton_blocks import THREADS, tile_columns
from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import (
    BYTE_FORMATS,
    Bitcast,
    BlockReduce,
    Cast,
    Constant,
    Elementwise,
    HasGradient,
    Index,
    Node,
    Reduction,
)
from gradtx.compiler.ir.operations import OPERATIONS, Op, filled
from gradtx.compiler.planning.planner import Kernel, ScalarKernel, TileKernel
from gradtx.compiler.scheduling.loops import Nest, schedule
from gradtx.compiler.scheduling.simplifying import simplified

MEMBERS = 128
_UNALIGNED_LANES = 256  # Such accesses need an address each, and a larger block would set the register count.

# bfloat16 is handled as its bits, since Triton's interpreter and older cards cannot compute with it.
_REGISTER = {
    torch.bool: "tl.int1",
    torch.bfloat16: "tl.int16",
    **dict.fromkeys(BYTE_FORMATS, "tl.int8"),
    **{dtype: str(dtype).replace("torch", "tl") for dtype in (torch.float16, torch.float32, torch.float64)},
    **{dtype: str(dtype).replace("torch", "tl") for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)},
}
_MEMORY = {**_REGISTER, torch.bool: "tl.int8"}
_LOWEST = 'float("-inf")'
_BATCH, _ROWS, _COLUMNS = range(3)


def print_kernel(kernel: Kernel, block: Extents | None, rounds_to_bfloat16: bool) -> Printed:
    printer = _Printer(rounds_to_bfloat16)
    if isinstance(kernel, TileKernel):
        assert block is not None
        lines = printer.tiles(kernel, block)
    else:
        lines = printer.scalars(kernel)
    printer.printed.source = "\n".join(["def kernel(args):", *_indented(lines), ""])
    return printer.printed


@dataclass
class _Loops:
    """One copy of a tile's loops: over its matrices, and within them over the rows, or the columns of a vector."""

    kernel: TileKernel
    block: Extents
    addresses: dict[Node, str]
    aligned: list[Node]
    unit: int  # Each row of an aligned operand starts at a multiple of this many elements.
    suffix: str  # Triton wants a name to keep its type across branches, so each copy has its own.
    before_tile: list[str] = field(default_factory=list)
    before_matrix: list[str] = field(default_factory=list)
    turn: list[str] = field(default_factory=list)
    after_matrix: list[str] = field(default_factory=list)
    after_tile: list[str] = field(default_factory=list)

    @property
    def dims(self) -> list[int]:
        """The parts of the loop along which a block has lanes."""
        return [part for part in (_BATCH, _ROWS) if self.block[part] > 1] + [_COLUMNS]

    @property
    def shape(self) -> list[int]:
        return [self.block[part] for part in self.dims]

    def lanes(self, part: int) -> str:
        if part not in self.dims:
            return "0"
        spread = ", ".join(":" if each == part else "None" for each in self.dims)
        return f"tl.arange(0, {self.block[part]})" + f"[{spread}]" * (len(self.dims) > 1)

    def mask(self, *parts: int) -> str:
        return " & ".join(f"is_in{part}{self.suffix}" for part in parts if part in self.dims)

    def index(self, part: int) -> str:
        return "brj"[part] + self.suffix

    def row(self, node: Node) -> str:
        """Where the rows of this turn start, in an operand."""
        batch, rows = self.index(_BATCH), self.index(_ROWS)
        if node not in self.aligned:
            return row_offset(self.kernel.loop, node.axes, "//", batch, rows)
        # Rounding what is a multiple anyway tells Triton so.
        return f"({batch} * R + {rows}) * (C // {self.unit} * {self.unit})" if self.kernel.loop.rows else "0"

    def pointer(self, node: Node) -> str:
        base = f"{self.addresses[node]}.to(tl.pointer_type({_MEMORY[node.dtype]}))"
        column = column_offset(self.kernel.loop, node.axes, f"(c0 + {self.index(_COLUMNS)})", "//")
        if node.is_per_block and self.kernel.block_size:
            row = f"{self.index(_ROWS)} * ((C + {self.kernel.block_size - 1}) // {self.kernel.block_size})"
            return f"{base} + ({row} + c0 // {self.kernel.block_size}) + {self._numbers(node.block_size)}"
        if node.shared_by and not self.kernel.block_size:
            return f"{base} + ({block_offset(node, self._element(node), '//')})"
        base = f"tl.multiple_of({base}, 16)" if node in self.aligned else base
        if node.is_packed:
            row = f"{self.index(_ROWS)} * {self._pairs('C')} + " * bool(self.kernel.loop.rows)
            return f"{base} + ({row}c0 // 2) + {self._numbers(2)}"
        if column == f"(c0 + {self.index(_COLUMNS)})":
            stride = node.part.stride
            return f"{base} + ({self.row(node)} + c0) * {stride} + {self.index(_COLUMNS)} * {stride}"
        return f"{base} + ({self.row(node)} + {column}) * {node.part.stride}"

    def _element(self, node: Node) -> str:
        column = column_offset(self.kernel.loop, node.axes, f"(c0 + {self.index(_COLUMNS)})", "//")
        return f"{self.row(node)} + {column}"

    def _numbers(self, size: int) -> str:
        """Within the tile's row, of the runs of `size` elements that this turn takes."""
        count = self.block.columns // size
        first = "0" if self.kernel.loop.rows else f"step{self.suffix} * {count}"
        return f"({first} + tl.arange(0, {count}){'[None, :]' * (len(self.dims) > 1)})"

    def _pairs(self, length: str) -> str:
        return f"({length} // {self.unit} * {self.unit // 2})" if self.unit > 1 else f"(({length} + 1) // 2)"

    def _in_rows(self, condition: str) -> str:
        return " & ".join(filter(None, [f"({condition})", self.mask(_ROWS)]))

    @property
    def block_mask(self) -> str:
        return self._in_rows(f"{self._numbers(self.kernel.block_size)} * {self.kernel.block_size} < width")

    def load_codes(self, node: Node, name: str) -> list[str]:
        """Packed ones."""
        if not self.kernel.block_size:
            pairs = f"tl.load({self.pointer(node)}, mask={self.mask(_BATCH, _ROWS, _COLUMNS)}).to(tl.int32)"
            return [f"{name} = ({pairs} << {code_shift(node, self._element(node))}.to(tl.int32) >> 28).to(tl.int8)"]
        mask = self._in_rows(f"{self._numbers(2)} < {self._pairs('width')}")
        return [
            f"{name}_pairs = tl.load({self.pointer(node)}, mask={mask}).to(tl.int32)",
            f"{name} = tl.reshape(tl.join({name}_pairs << 28 >> 28, {name}_pairs >> 4), {self.shape}).to(tl.int8)",
        ]

    def store_codes(self, node: Node, value: str, name: str) -> list[str]:
        """The code that fills up an odd row must be zero."""
        codes = f"tl.where({self.mask(_ROWS, _COLUMNS)}, {value}.to(tl.int32), 0)"
        mask = self._in_rows(f"{self._numbers(2)} < {self._pairs('width')}")
        return [
            f"{name}_low, {name}_high = tl.split(tl.reshape({codes}, {self._shape_in_runs(2)}))",
            f"tl.store({self.pointer(node)}, ({name}_low & 15 | {name}_high << 4).to(tl.int8), mask={mask})",
        ]

    def reduce_blocks(self, node: BlockReduce, value: str) -> str:
        inside = (
            f"tl.where({self.mask(_ROWS, _COLUMNS)}, {value}, tl.full([], {node.neutral}, {_REGISTER[node.dtype]}))"
        )
        return f"tl.{'sum' if node.is_sum else 'max'}(tl.reshape({inside}, {self._shape_by_block}), {len(self.dims)})"

    def per_element(self, numbers: str) -> str:
        spread = f"tl.broadcast_to(tl.expand_dims({numbers}, {len(self.dims)}), {self._shape_by_block})"
        return f"tl.reshape({spread}, {self.shape})"

    @property
    def _shape_by_block(self) -> list[int]:
        return self._shape_in_runs(self.kernel.block_size)

    def _shape_in_runs(self, size: int) -> list[int]:
        return [*self.shape[:-1], self.block.columns // size, size]

    def lines(self) -> list[str]:
        loop, block, suffix = self.kernel.loop, self.block, self.suffix
        matrix, step = f"matrix{suffix}", f"step{suffix}"
        width = f"width // {self.unit} * {self.unit}"
        positions = [(_BATCH, f"{matrix} + {self.lanes(_BATCH)}", "b0", "depth")]
        if loop.rows:
            positions += [
                (_ROWS, f"{step} + {self.lanes(_ROWS)}", "r0", "height"),
                (_COLUMNS, self.lanes(_COLUMNS), "0", width),
            ]
        else:
            positions += [
                (_ROWS, "0", "r0", "height"),
                (_COLUMNS, f"{step} * {block.columns} + {self.lanes(_COLUMNS)}", "0", width),
            ]
        batch, rows, columns = (
            [f"{self.index(part)} = {start} + ({within})", f"is_in{part}{suffix} = ({within}) < {limit}"]
            for part, within, start, limit in positions
        )
        steps = "height" if loop.rows else f"(width + {block.columns - 1}) // {block.columns}"
        turn = [*rows, *([] if loop.rows else columns), *self.turn, f"{step} += {block.rows}"]
        inner = [
            *batch,
            *self.before_matrix,
            f"{step} = width * 0",
            f"while {step} < {steps}:",
            *_indented(turn),
            *self.after_matrix,
        ]
        if loop.batch:
            inner = [f"while {matrix} < depth:", *_indented([*inner, f"{matrix} += {block.batch}"])]
        return [*(columns if loop.rows else []), *self.before_tile, f"{matrix} = width * 0", *inner, *self.after_tile]


class _Printer:
    def __init__(self, rounds_to_bfloat16: bool) -> None:
        self.printed = Printed()
        self.names: dict[Node, str] = {}
        self._by_block: dict[Node, str] = {}  # With a lane for each block. `names` have one for each element.
        self._variables = 0
        self._rounds_to_bfloat16 = rounds_to_bfloat16

    def scalars(self, kernel: ScalarKernel) -> list[str]:
        lines = [f"t = tl.program_id(0).to(tl.int64) * {MEMBERS} + tl.arange(0, {MEMBERS})", "zero = t * 0"]
        for family, given in kernel.bodies.items():
            body = simplified(given)
            lines.append(f"mask = t < tl.load({self._array(Table('members', family), 'tl.int64')})")
            lines.append(f"group = tl.load({self._array(Table('group', family), 'tl.int64')} + t, mask=mask, other=0)")
            lines += [
                self._load(node, self._pointer(node, family, ", mask=mask"), ", mask=mask") for node in body.loads
            ]
            computed = [(node, args) for node, args in body.computed if not isinstance(node, Constant)]
            lines += [self._define(node, self._expression(node, args)) for node, args in computed]
            lines += [
                self._store(self._pointer(target, family, ", mask=mask"), target, value)
                for target, value in body.stores
            ]
            for node, value in body.reductions:
                lines.append(
                    self._store(f"{self._array(Table('partial', family, node), 'tl.float64')} + t", node, value)
                )
        return lines

    def tiles(self, kernel: TileKernel, block: Extents) -> list[str]:
        family, loop, columns = kernel.family, kernel.loop, tile_columns(kernel, block)

        def own(kind: TableKind, detail: int | None = None) -> str:
            return f"tl.load({self._array(Table(kind, family, detail), 'tl.int64')} + t)"

        nests: list[str] = []
        for nest in schedule(kernel):
            tests = [f"({own('present')} {'!=' if nest.has_gradient else '=='} 0)"]
            for gate, is_open in nest.version.tests.items():
                tests.append(f"(tl.load({self._pointer(gate, family)}) {'!=' if is_open else '=='} 0)")
            nests += [
                f"{'el' * bool(nests)}if {' & '.join(tests)}:",
                *_indented(self._either_alignment(kernel, block, nest)),
            ]
        return [
            "tile = tl.program_id(0)",
            f"t = tl.load({self._array(Table('tile_member', family), 'tl.int32')} + tile).to(tl.int64)",
            f"index = tile - {own('tile_first')}",
            "zero = t * 0",
            f"group = {own('group')}",
            *(f"n{axis} = {own('extent', axis)}" for axis in loop.axes),
            *(f"{name} = zero + {size(axes)}" for name, axes in zip("BRC", loop, strict=True)),
            f"tile_batch = {own('tile_size', _BATCH) if loop.batch else 1}",
            f"tile_rows = {own('tile_size', _ROWS) if loop.rows else 1}",
            f"row_tiles = {'(R + tile_rows - 1) // tile_rows' if loop.rows else 1}",
            f"column_tiles = (C + {columns - 1}) // {columns}",
            f"column_tile = {'index % column_tiles' if loop.rows else 'index'}",
            f"row_tile = {'index // column_tiles % row_tiles' if loop.rows else 'zero'}",
            f"b0 = {'index // column_tiles // row_tiles * tile_batch' if loop.batch else 'zero'}",
            "r0 = row_tile * tile_rows",
            f"c0 = column_tile * {columns}",
            "depth = tl.minimum(B - b0, tile_batch).to(tl.int32)",
            "height = tl.minimum(R - r0, tile_rows).to(tl.int32)",
            f"width = tl.minimum(C - c0, {columns}).to(tl.int32)",
            *nests,
        ]

    def _either_alignment(self, kernel: TileKernel, block: Extents, nest: Nest) -> list[str]:
        """The loops twice: with wide accesses where every row is aligned, and with plain ones otherwise."""
        family, loop, body = kernel.family, kernel.loop, nest.body
        lines = [
            self._define(node, self._expression(node, nest.arguments[node]))
            if node in nest.arguments
            else self._load(node, self._pointer(node, family))
            for node in nest.for_tile
        ]
        tensors, addresses = {}, {}
        for node in dict.fromkeys([*body.loads, *(target for target, _ in body.stores)]):
            if node.axes and node.whole not in tensors:
                tensors[node.whole] = self._variable()
                lines.append(f"{tensors[node.whole]} = tl.load({self._array(node, 'tl.int64')} + t)")
            if node.axes:
                addresses[node] = f"({tensors[node.whole]} + ({part_start(node)}) * {node.dtype.itemsize})"
        # Small operands lie side by side in one block, so only those with every axis are likely to be aligned.
        wide = [node for node in addresses if node.axes == loop.axes and node.part.stride == 1]
        wide = [node for node in wide if node.dtype != torch.bool and not node.is_per_block]
        wide = [node for node in wide if kernel.block_size or not node.is_packed]
        unit = min(
            block.columns, math.prod(block) // THREADS, 16 // min((node.dtype.itemsize for node in wide), default=16)
        )

        def loops(block: Extents, aligned: list[Node], unit: int) -> list[str]:
            return self._loops(_Loops(kernel, block, addresses, aligned, unit, f"_{self._variable()}"), nest)

        if unit == 1:
            return [*lines, *loops(block, [], 1)]
        misaligned = " | ".join(
            [f"{'C' if loop.rows else 'width'} % {unit}", *(f"{addresses[node]} % 16" for node in wide)]
        )
        narrower = block if loop.rows else Extents(1, 1, min(block.columns, max(_UNALIGNED_LANES, kernel.block_size)))
        return [
            *lines,
            f"if ({misaligned}) == 0:",
            *_indented(loops(block, wide, unit)),
            "else:",
            *_indented(loops(narrower, [], 1)),
        ]

    def _loops(self, loops: _Loops, nest: Nest) -> list[str]:
        """A turn takes a whole block of the tile at once, so the segments only give the order."""
        body, turn = nest.body, loops.turn
        self._by_block = {}
        self._define_each(loops, nest, nest.for_row)
        for segment in nest.segments:
            self._define_each(loops, nest, segment.for_block, is_by_block=True)
            self._define_each(loops, nest, segment.values)
            self._define_each(loops, nest, segment.block_reductions, is_by_block=True)
        # Threads may load and store different elements. A store that depends on the load waits for it anyway.
        overwritten = [(target, value) for target, value in body.stores if target in body.loads]
        if any(
            target.shared_by or target not in reachable([value], lambda node: nest.arguments.get(node, ()))
            for target, value in overwritten
        ):
            turn.append("tl.debug_barrier()")
        for target, value in nest.block_stores:
            numbers = f"{self._name(value, is_by_block=True)}.to({_MEMORY[target.dtype]})"
            turn.append(f"tl.store({loops.pointer(target)}, {numbers}, mask={loops.block_mask})")
        for segment in nest.segments:
            for target, value in segment.stores:
                if target.is_packed:
                    turn += loops.store_codes(target, self._name(value), self._variable())
                else:
                    turn.append(self._store(loops.pointer(target), target, value, loops.mask(_BATCH, _ROWS, _COLUMNS)))
            for node, value in segment.reductions:
                self._reduce(loops, node, value, nest.arguments)
        return loops.lines()

    def _define_each(self, loops: _Loops, nest: Nest, nodes: Iterable[Node], is_by_block: bool = False) -> None:
        for node in nodes:
            if node.is_packed:
                self.names[node] = self._variable()
                loops.turn += loops.load_codes(node, self.names[node])
            elif node not in nest.arguments:
                mask = loops.mask(*(part for part, axes in enumerate(loops.kernel.loop) if set(axes) & set(node.axes)))
                mask = loops.block_mask if is_by_block else mask
                loops.turn.append(self._load(node, loops.pointer(node), mask and f", mask={mask}"))
            elif isinstance(node, Index):
                position = (
                    f"({loops.row(node)} + c0 + {loops.index(_COLUMNS)}) * {node.part.stride} + {part_start(node)}"
                )
                loops.turn.append(self._define(node, f"({position}).to({_REGISTER[node.dtype]})"))
            elif isinstance(node, BlockReduce):
                loops.turn.append(self._define(node, loops.reduce_blocks(node, self._name(nest.arguments[node][0]))))
            else:
                loops.turn.append(self._define(node, self._expression(node, nest.arguments[node], is_by_block)))
            if is_by_block:
                self._by_block[node] = self.names[node]
                self.names[node] = loops.per_element(self._by_block[node])

    def _reduce(self, loops: _Loops, node: Reduction, value: Node, arguments: dict[Node, tuple[Node, ...]]) -> None:
        """Each lane keeps a result of its own for as long as it can, since combining lanes takes a barrier."""
        total, is_max, reduces = self._variable(), node.combination == "max", loops.kernel.loop.reduces(node)
        start, mask = _LOWEST if is_max else "0.0", loops.mask(_BATCH, _ROWS, _COLUMNS)
        table = self._array(Table("partial", loops.kernel.family, node), "tl.int64")
        partials = f"tl.load({table} + t).to(tl.pointer_type(tl.float64))"
        batch, row, column = map(loops.index, (_BATCH, _ROWS, _COLUMNS))

        def combined(lanes: str, axis: int, keep_dims: bool = len(loops.dims) > 1) -> str:
            along = f"{axis}, {keep_dims=}"
            # tl.max drops a NaN, so NaNs are summed beside it. Subtracting their 0.0 keeps a -0.0.
            nans = f"tl.sum(tl.where({lanes} == {lanes}, 0.0, {lanes}), {along})"
            return f"tl.max({lanes}, {along}) - {nans}" if is_max else f"tl.sum({lanes}, {along})"

        taken = f"{total}_taken"
        root = None if is_max or reduces == "columns" else _float32_root(value, arguments)
        loops.turn.append(f"{taken} = tl.where({mask}, {self._name(root or value)}, {start}).to(tl.float64)")
        if reduces == "columns":
            place, own = f"({batch} * column_tiles + column_tile) * R + {row}", loops.mask(_BATCH, _ROWS)
            loops.turn.append(
                f"tl.store({partials} + ({place}), {combined(taken, len(loops.dims) - 1)}{own and f', mask={own}'})"
            )
            return
        before = loops.before_matrix if reduces == "rows" else loops.before_tile
        before.append(f"{total} = tl.full({loops.shape}, {start}, tl.float64)")
        larger = f"tl.where(({total} < {taken}) | ({taken} != {taken}), {taken}, {total})"
        # The square of a float32 is exact in float64, so fusing changes no bit.
        added = f"tl.fma({taken}, {taken}, {total})" if root else f"{total} + {taken}"
        loops.turn.append(f"{total} = {larger if is_max else added}")
        if reduces == "rows":
            result = combined(total, loops.dims.index(_ROWS)) if _ROWS in loops.dims else total
            place = f"({batch} * row_tiles + row_tile) * C + c0 + {column}"
            loops.after_matrix.append(
                f"tl.store({partials} + ({place}), {result}, mask={loops.mask(_BATCH, _COLUMNS)})"
            )
            return
        for axis in reversed(range(len(loops.dims))):
            loops.after_tile.append(f"{total}_{axis} = {combined(total, axis, keep_dims=False)}")
            total = f"{total}_{axis}"
        loops.after_tile.append(f"tl.store({partials} + index, {total})")

    def _variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def _array(self, operand: Node | Table, element: str) -> str:
        return f"tl.load(args + {self.printed.position(operand)}).to(tl.pointer_type({element}))"

    def _pointer(self, node: Node, family: int, mask: str = "") -> str:
        """To a member's scalar."""
        if isinstance(node, HasGradient):
            return f"{self._array(Table('present', family), 'tl.int64')} + t"
        index, element = member_index(node), _MEMORY[node.dtype]
        if is_indirect(node):
            address = f"tl.load({self._array(node, 'tl.int64')} + {index}{mask})"
            return f"{address}.to(tl.pointer_type({element})) + {part_start(node)}"
        return f"{self._array(node, element)} + {index}"

    def _load(self, node: Node, pointer: str, mask: str = "") -> str:
        return self._define(node, f"tl.load({pointer}{mask})" + (" != 0" if node.dtype == torch.bool else ""))

    def _store(self, pointer: str, target: Node, value: Node, mask: str = "mask") -> str:
        return f"tl.store({pointer}, {self._name(value)}.to({_MEMORY[target.dtype]}), mask={mask})"

    def _define(self, node: Node, expression: str) -> str:
        self.names[node] = self._variable()
        return f"{self.names[node]} = {expression}"

    def _name(self, node: Node, is_by_block: bool = False) -> str:
        if isinstance(node, Constant):
            return _constant(node)
        return self._by_block[node] if is_by_block and node in self._by_block else self.names[node]

    def _expression(self, node: Node, args: tuple[Node, ...], is_by_block: bool = False) -> str:
        names, register = [self._name(arg, is_by_block) for arg in args], _REGISTER[node.dtype]
        if isinstance(node, Bitcast):
            return f"{names[0]}.to({register}, bitcast=True)"
        if isinstance(node, Cast) and node.dtype == torch.bfloat16 and self._rounds_to_bfloat16:
            return f"{names[0]}.to(tl.bfloat16).to(tl.int16, bitcast=True)"
        if isinstance(node, Cast) and node.dtype == torch.bfloat16:
            bits = f"{names[0]}.to(tl.int32, bitcast=True)"
            return (
                f"tl.where({names[0]} != {names[0]}, 0x7FC0, ({bits} + 0x7FFF + ({bits} >> 16 & 1)) >> 16).to(tl.int16)"
            )
        if isinstance(node, Cast) and node.args[0].dtype == torch.bfloat16:
            return f"({names[0]}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
        if isinstance(node, Cast):
            return f"{names[0]}.to({register})"
        assert isinstance(node, Elementwise)
        operation = OPERATIONS[node.op]
        template = operation.triton_float32 if node.dtype == torch.float32 else None
        count = args[-1].value if isinstance(args[-1], Constant) else None
        return filled(template or operation.triton, names, node.dtype, count)


def _float32_root(value: Node, arguments: dict[Node, tuple[Node, ...]]) -> Node | None:
    """The float32 number of which `value` is the square in float64, if it is one."""
    first, *others = arguments.get(value) or (value,)
    is_square = value.applies(Op.MUL) and others == [first] and isinstance(first, Cast) and first in arguments
    return arguments[first][0] if is_square and arguments[first][0].dtype == torch.float32 else None


def _constant(node: Constant) -> str:
    if not node.dtype.is_floating_point:
        return f"tl.full([], {int(node.value)}, {_REGISTER[node.dtype]})"
    if node.dtype == torch.float32 and 1e-30 < abs(node.value) < 1e30:
        return f"tl.full([], {node.value!r}, tl.float32)"
    # Triton would read a literal as float32, and would drop the sign of -0.0.
    (bits,) = struct.unpack("q", struct.pack("d", node.value))
    return f"tl.full([], {bits}, tl.int64).to(tl.float64, bitcast=True).to({_REGISTER[node.dtype]})"


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
