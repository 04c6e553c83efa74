"""Prints kernels as Triton, for CUDA."""

import struct

import torch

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
from gradtx.compiler.ir.graph import Node, reachable
from gradtx.compiler.ir.operations import OPERATIONS
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import Kernel, ScalarKernel, TileKernel

BLOCK = 1024  # Eight elements for each thread of four warps: one 128-bit access of 16-bit floats.
UNALIGNED_BLOCK = 256  # Such accesses need an address each, and a larger block would set the register count.
MEMBERS = 128
FOLD_WIDTH = 32

# bfloat16 is handled as its bits, which Triton's interpreter rounds just as a GPU does.
_REGISTER = {
    torch.bool: "tl.int1",
    torch.bfloat16: "tl.int16",
    **{dtype: str(dtype).replace("torch", "tl") for dtype in (torch.float16, torch.float32, torch.float64)},
    **{dtype: str(dtype).replace("torch", "tl") for dtype in (torch.int16, torch.int32, torch.int64)},
}
_MEMORY = {**_REGISTER, torch.bool: "tl.int8"}
_LOWEST = 'float("-inf")'

FOLD = f"""\
def kernel(args):
    job = args + 7 * tl.program_id(0).to(tl.int64)
    partials = tl.load(job).to(tl.pointer_type(tl.float64))
    results = tl.load(job + 1).to(tl.pointer_type(tl.float64))
    depth = tl.load(job + 2)
    inner = tl.load(job + 3)
    j = tl.load(job + 4) + tl.arange(0, {FOLD_WIDTH})
    is_result = j < tl.load(job + 5)
    is_max = tl.load(job + 6) != 0
    first = partials + (j // inner * depth * inner + j % inner)
    total = tl.zeros([32, {FOLD_WIDTH}], tl.float64)
    largest = tl.full([32, {FOLD_WIDTH}], {_LOWEST}, tl.float64)
    done = depth * 0
    while done < depth:
        k = done + tl.arange(0, 32)
        mask = (k < depth)[:, None] & is_result[None, :]
        value = tl.load(first[None, :] + (k * inner)[:, None], mask=mask, other=0.0)
        total += tl.where(is_max & (value == value), 0.0, value)
        largest = tl.where(mask & (value > largest), value, largest)
        done += 32
    tl.store(results + j, tl.sum(total, 0) + tl.where(is_max, tl.max(largest, 0), 0.0), mask=is_result)
"""


def tile(kernel: TileKernel) -> Tile:
    if not kernel.view.rows:
        return Tile(1, 16 * BLOCK)
    return Tile(384 if keeps_columns(kernel) else 16, BLOCK)


def print_kernel(kernel: Kernel) -> Printed:
    printer = _Printer()
    lines = printer.tiles(kernel) if isinstance(kernel, TileKernel) else printer.scalars(kernel)
    printer.printed.source = "\n".join(["def kernel(args):", *_indented(lines), ""])
    return printer.printed


class _Printer:
    def __init__(self) -> None:
        self.printed = Printed()
        self.names: dict[Node, str] = {}
        self._variables = 0

    def scalars(self, kernel: ScalarKernel) -> list[str]:
        lines = [f"t = tl.program_id(0).to(tl.int64) * {MEMBERS} + tl.arange(0, {MEMBERS})", "zero = t * 0"]
        for family, body in kernel.bodies.items():
            lines.append(f"mask = t < tl.load({self._array(Table('members', family), 'tl.int64')})")
            lines.append(f"group = tl.load({self._array(Table('group', family), 'tl.int64')} + t, mask=mask, other=0)")
            lines += [
                self._load(node, self._pointer(node, family, ", mask=mask"), ", mask=mask") for node in body.loads
            ]
            lines += [self._define(node, self._expression(node, args)) for node, args in body.computed]
            lines += [
                self._store(self._pointer(target, family, ", mask=mask"), target, value)
                for target, value in body.stores
            ]
            for node, value in body.reductions:
                lines.append(
                    self._store(f"{self._array(Table('partial', family, node), 'tl.float64')} + t", node, value)
                )
        return lines

    def tiles(self, kernel: TileKernel) -> list[str]:
        family, view, (rows, columns) = kernel.family, kernel.view, tile(kernel)
        return [
            "tile = tl.program_id(0).to(tl.int64)",
            f"t = tl.load({self._array(Table('tile_member', family), 'tl.int32')} + tile).to(tl.int64)",
            f"index = tl.load({self._array(Table('tile_index', family), 'tl.int32')} + tile).to(tl.int64)",
            "zero = t * 0",
            f"group = tl.load({self._array(Table('group', family), 'tl.int64')} + t)",
            *(f"n{axis} = tl.load({self._array(Table('extent', family, axis), 'tl.int64')} + t)" for axis in view.axes),
            f"R = zero + {size(view.rows)}",
            f"C = {size(view.columns)}",
            f"row_tiles = (R + {rows - 1}) // {rows}",
            f"column_tiles = (C + {columns - 1}) // {columns}",
            "column_tile = index % column_tiles",
            "row_tile = index // column_tiles % row_tiles",
            "b = index // column_tiles // row_tiles",
            f"c0 = column_tile * {columns}",
            f"width = tl.minimum(C - c0, {columns}).to(tl.int32)",
            f"lane = tl.arange(0, {BLOCK})",
            f"if tl.load({self._array(Table('present', family), 'tl.int64')} + t) != 0:",
            *_indented(self._either_alignment(kernel, kernel.body)),
            "else:",
            *_indented(self._either_alignment(kernel, kernel.absent)),
        ]

    def _either_alignment(self, kernel: TileKernel, body: Body) -> list[str]:
        """The body twice: with 128-bit accesses where every row is aligned, and with plain ones otherwise."""
        if not body.stores and not body.reductions:
            return ["pass"]
        family, view = kernel.family, kernel.view
        lines = [self._load(node, self._pointer(node, family)) for node in body.loads if not node.axes]
        addresses = {}
        for node in dict.fromkeys([*body.loads, *(target for target, _ in body.stores)]):
            if node.axes:
                addresses[node] = self._variable()
                lines.append(f"{addresses[node]} = tl.load({self._array(node, 'tl.int64')} + t)")
        # Small operands lie side by side in one block, so only those with every axis are likely to be aligned.
        wide = [node for node in addresses if node.axes == view.axes and node.dtype.itemsize > 1]
        misaligned = " | ".join([f"{'C' if view.rows else 'width'} % 8", *(f"{addresses[node]} % 16" for node in wide)])
        return [
            *lines,
            f"if ({misaligned}) == 0:",
            *_indented(self._loop(kernel, body, addresses, wide, "width // 8 * 8")),
            "else:",
            *_indented(self._loop(kernel, body, addresses, [], "width")),
        ]

    def _loop(
        self, kernel: TileKernel, body: Body, addresses: dict[Node, str], aligned: list[Node], width: str
    ) -> list[str]:
        family, view, (rows, _) = kernel.family, kernel.view, tile(kernel)
        # Triton wants a name to keep its type across branches, so each copy of the loop has its own.
        step, limit = self._variable(), self._variable()
        before, after = [f"{step} = width * 0", f"{limit} = {width}"], []
        block = BLOCK if aligned or view.rows else UNALIGNED_BLOCK
        inner = [f"r = row_tile * {rows} + {step}", "j = lane"]
        steps = f"tl.minimum(R - row_tile * {rows}, {rows})"
        if not view.rows:
            inner, steps = [f"j = {step} * {block} + tl.arange(0, {block})"], f"(width + {block - 1}) // {block}"
        inner.append(f"mask = j < {limit}")

        def pointer(node: Node) -> str:
            column, kind = column_offset(view, node.axes, "(c0 + j)", "//"), f"tl.pointer_type({_MEMORY[node.dtype]})"
            start = f"{row_offset(view, node.axes, '//')}{' + c0' if column == '(c0 + j)' else ''}"
            row = f"({addresses[node]} + ({start}) * {node.dtype.itemsize}).to({kind})"
            row = f"tl.multiple_of({row}, 16)" if node in aligned else row
            return row if column == "0" else f"{row} + {'j' if column == '(c0 + j)' else column}"

        for node in body.loads:
            if node.axes:
                inner.append(
                    self._load(node, pointer(node), ", mask=mask" if set(node.axes) & set(view.columns) else "")
                )
        for node, args in body.computed:
            index = f"{row_offset(view, node.axes, '//')} + c0 + j"
            inner.append(self._define(node, index if node.op == "index" else self._expression(node, args)))
        # Threads may load and store different elements. A store that depends on the load waits for it anyway.
        if any(target in body.loads and target not in reachable([value]) for target, value in body.stores):
            inner.append("tl.debug_barrier()")
        inner += [self._store(pointer(target), target, value) for target, value in body.stores]
        for node, value in body.reductions:
            total, taken, is_max = self._variable(), self._variable(), node.attr[0] == "max"
            start, reduces = _LOWEST if is_max else "0.0", view.reduces(node)
            partial = Table("partial", family, node)
            partials = f"tl.load({self._array(partial, 'tl.int64')} + t).to(tl.pointer_type(tl.float64))"
            inner.append(f"{taken} = tl.where(mask, {self.names[value]}, {start})")
            if reduces != "rows":
                # tl.max drops a NaN, so NaNs are summed beside it.
                largest = f"tl.max({taken}, 0) + tl.sum(tl.where({taken} == {taken}, 0.0, {taken}), 0)"
                inner.append(f"{taken}_all = {largest if is_max else f'tl.sum({taken}, 0)'}")
                taken += "_all"
            if reduces == "columns":
                inner.append(f"tl.store({partials} + (b * column_tiles + column_tile) * R + r, {taken})")
                continue
            before.append(f"{total} = tl.full({[BLOCK] if reduces == 'rows' else []}, {start}, tl.float64)")
            larger = f"tl.where(({total} < {taken}) | ({taken} != {taken}), {taken}, {total})"
            inner.append(f"{total} = {larger if is_max else f'{total} + {taken}'}")
            if reduces == "rows":
                place = f"{partials} + (b * row_tiles + row_tile) * C + c0 + lane"
                after.append(f"tl.store({place}, {total}, mask=lane < {limit})")
            else:
                after.append(f"tl.store({self._array(partial, 'tl.float64')} + tile, {total})")
        return [*before, f"while {step} < {steps}:", *_indented([*inner, f"{step} += 1"]), *after]

    def _variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def _array(self, operand: Node | Table, element: str) -> str:
        return f"tl.load(args + {self.printed.slot(operand)}).to(tl.pointer_type({element}))"

    def _pointer(self, node: Node, family: int, mask: str = "") -> str:
        """To a member's scalar."""
        if node.op == "present":
            return f"{self._array(Table('present', family), 'tl.int64')} + t"
        index, element = member_index(node), _MEMORY[node.dtype]
        if is_indirect(node):
            return f"tl.load({self._array(node, 'tl.int64')} + {index}{mask}).to(tl.pointer_type({element}))"
        return f"{self._array(node, element)} + {index}"

    def _load(self, node: Node, pointer: str, mask: str = "") -> str:
        return self._define(node, f"tl.load({pointer}{mask})" + (" != 0" if node.dtype == torch.bool else ""))

    def _store(self, pointer: str, target: Node, value: Node) -> str:
        return f"tl.store({pointer}, {self.names[value]}.to({_MEMORY[target.dtype]}), mask=mask)"

    def _define(self, node: Node, expression: str) -> str:
        self.names[node] = self._variable()
        return f"{self.names[node]} = {expression}"

    def _expression(self, node: Node, args: tuple[Node, ...]) -> str:
        names, register = [self.names[arg] for arg in args], _REGISTER[node.dtype]
        if node.op == "const":
            return _constant(node)
        if node.op == "bitcast":
            return f"{names[0]}.to({register}, bitcast=True)"
        if node.op == "cast" and node.dtype == torch.bfloat16:
            bits = f"{names[0]}.to(tl.int32, bitcast=True)"
            return (
                f"tl.where({names[0]} != {names[0]}, 0x7FC0, ({bits} + 0x7FFF + ({bits} >> 16 & 1)) >> 16).to(tl.int16)"
            )
        if node.op == "cast" and node.args[0].dtype == torch.bfloat16:
            return f"({names[0]}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
        if node.op == "cast":
            return f"{names[0]}.to({register})"
        operation = OPERATIONS[node.op]
        template = operation.triton_float32 if node.dtype == torch.float32 else None
        return (template or operation.triton).format(*names)


def _constant(node: Node) -> str:
    if not node.dtype.is_floating_point:
        return f"tl.full([], {int(node.attr)}, {_REGISTER[node.dtype]})"
    # Triton would read a literal as float32, and would drop the sign of -0.0.
    (bits,) = struct.unpack("q", struct.pack("d", node.attr))
    return f"tl.full([], {bits}, tl.int64).to(tl.float64, bitcast=True).to({_REGISTER[node.dtype]})"


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
