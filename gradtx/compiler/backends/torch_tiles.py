"""Runs a tile kernel as torch operations, on so many elements at a time that the intermediates stay small.

A large member is cut into slices, and small members are stacked. Vectors of different lengths share a stack too, padded
to the longest. Every tensor here has a first dimension for the stack, and then one for each axis of the kernel's loop.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import is_indirect
from gradtx.compiler.ir.nodes import SHARED, BlockReduce, HasGradient, Index, Node, Reduction
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.runtime.evaluating import Evaluator
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.axes import Axes, Shape
from gradtx.core.blocks import over_blocks, packed_rows, unpacked_rows
from gradtx.core.devices import HOST
from gradtx.torch_internals import copy_each

SLICE = 1 << 18  # Elements. On the CPU the intermediates then stay in cache.
# An accelerator pays for each launch instead. Its intermediates may take 4 bytes for each parameter, as those of
# torch's AdamW do, within these bounds.
_BYTES_EACH, _LEAST_BYTES, _MOST_BYTES = 4, 96 << 20, 1 << 30
_OFFLOADED_BYTES = 64 << 20  # Such a device is short of memory.
_MOST_PADDING = 1 / 8  # Of a full stack.


class Buffers:
    """On the CPU they last, because malloc would hand memory of this size back to the system after each operation."""

    def __init__(self, device: torch.device, most_elements: int | None = None) -> None:
        self.device, self._kept = device, dict[tuple[torch.dtype, int], Tensor]()
        self._most_elements = most_elements or SLICE

    def take(self, dtype: torch.dtype, number: int, shape: Shape) -> Tensor:
        size, kept = math.prod(shape), self._kept.get((dtype, number))
        if kept is None or len(kept) < size:
            with torch.inference_mode(False):
                kept = torch.empty(size, dtype=dtype, device=self.device)
            if size <= self._most_elements:  # More is needed only for one very long row.
                self._kept[dtype, number] = kept
        return kept[:size].view(shape)

    def of_shape(self, shape: Shape) -> Callable[[torch.dtype, int], Tensor]:
        return cache(partial(self.take, shape=shape))


class _Slice:
    """Some elements of one member, or all those of a stack. It serves an `Evaluator`."""

    def __init__(
        self,
        axes: Axes,
        extent: Shape,
        ranges: tuple[range, ...],
        count: int,
        buffers: Callable[[Shape], Callable[[torch.dtype, int], Tensor]],
        device: torch.device,
        padding: Callable[[], Tensor] | None,
    ) -> None:
        self._axes, self._extent, self._ranges, self._device = axes, extent, ranges, device
        self._padding = padding
        self.shape = (count, *map(len, ranges))
        self._is_whole = self.shape[1:] == extent
        # A row, as blocks divide it, is one index of the first axis. A member with one axis is one row.
        self._rows = self.shape if len(axes) == 1 else (count, self.shape[1], math.prod(self.shape[2:]))
        self.buffer = buffers(self.shape)

    def of(self, node: Node, operand: Tensor) -> Tensor:
        """This slice's part of an operand."""
        if self._is_whole or not node.axes:
            return operand
        if node.shared_by:
            start, stop, size = self._ranges[0].start, self._ranges[0].stop, node.shared_by
            return operand[:, start:stop] if len(self._axes) > 1 else operand[:, start // size : -(-stop // size)]
        for dim, (axis, own, size) in enumerate(zip(self._axes, self._ranges, self._extent, strict=True), 1):
            if axis in node.axes and len(own) < size:
                operand = operand.narrow(dim, own.start, len(own))
        return operand

    def load(self, node: Node, operand: Tensor) -> Tensor:
        part = self.of(node, operand)
        if node.is_packed:
            return unpacked_rows(part, self._rows[-1]).reshape(self.shape)
        return self._per_element(part, node.block_size) if node.is_per_block else part

    def store(self, node: Node, operand: Tensor, value: Tensor) -> None:
        self.of(node, operand).copy_(self.as_stored(node, value))

    def as_stored(self, node: Node, value: Tensor) -> Tensor:
        if node.is_packed:  # The code that fills up an odd row must be zero.
            return packed_rows(self.for_reducing(value, is_sum=True).reshape(self._rows))
        value = value.expand(self.shape)
        return value.reshape(self._rows)[..., :: node.block_size] if node.is_per_block else value

    def index(self, node: Index) -> Tensor:
        (outer, offset, stride), position = node.part, torch.zeros((), dtype=torch.int64, device=self._device)
        for size, own in zip(self._extent, self._ranges, strict=True):
            position = position[..., None] * size + torch.arange(own.start, own.stop, device=self._device)
        return (position + outer * math.prod(self._extent)) * stride + offset

    def reduce_blocks(self, node: BlockReduce, value: Tensor) -> Tensor:
        value = self.for_reducing(value, node.is_sum)
        rows, combine = value.reshape(self._rows), torch.sum if node.is_sum else torch.amax
        numbers = torch.cat([combine(blocks, -1) for blocks in over_blocks(rows, node.size)], -1)
        return self._per_element(numbers, node.size)

    def for_reducing(self, value: Tensor, is_sum: bool) -> Tensor:
        if self._padding is None:
            return value.expand(self.shape)
        least = -math.inf if value.is_floating_point() else torch.iinfo(value.dtype).min
        return value.expand(self.shape).masked_fill(self._padding(), 0 if is_sum else least)

    def _per_element(self, numbers: Tensor, size: int) -> Tensor:
        padded = numbers[..., None].expand(*numbers.shape, size).flatten(-2)
        return padded[..., : self._rows[-1]].reshape(self.shape)


class TileRunner:
    def __init__(self, kernel: TileKernel, workspace: Workspace, members: Iterable[int], buffers: Buffers) -> None:
        self._kernel, self._workspace, self._buffers = kernel, workspace, buffers
        family, extents = workspace.plan.step.families[kernel.family], workspace.extents[kernel.family]
        self._axes = kernel.loop.axes[-1:] if family.is_flat else kernel.loop.axes
        self._extents = {
            each: (math.prod(extents[each]),) if family.is_flat else tuple(extents[each][axis] for axis in self._axes)
            for each in members
        }
        self._evaluators: dict[tuple[bool, bool, tuple[tuple[Node, bool], ...]], Evaluator] = {}
        self._is_on_host = workspace.device == HOST
        self._capacity = SLICE if self._is_on_host else self._capacity_of_device()
        self._stacks = _stacks(self._extents, self._capacity, may_pad=len(self._axes) == 1 and not family.unrolled)
        self._lengths = lru_cache(2 * len(self._stacks))(partial(workspace.upload, dtype=torch.int64))

    def __call__(self) -> None:
        kernel, workspace = self._kernel, self._workspace
        scalars = cache(workspace.member_scalars)
        flags = cache(lambda node: scalars(node).tolist())
        for stack in self._stacks:
            for has_gradient, body in ((True, kernel.body), (False, kernel.absent)):
                members = [each for each in stack if workspace.has_gradient(kernel.family, each) == has_gradient]
                if members and (body.stores or body.reductions):
                    gates = self._read_gates(body, members, flags) if self._is_on_host else {}
                    self._run(self._evaluator(body, len(members) > 1, gates), members, scalars)

    def _capacity_of_device(self) -> int:
        body, members = self._kernel.body, self._workspace.plan.step.members
        room = _BYTES_EACH * sum(math.prod(member.param.local_shape) for member in members)
        # Beside the buffers: the mask of the padding and a masked copy, positions, and numbers spread over blocks.
        each = max(self._evaluator(own, True, {}).bytes_for_each_element for own in (body, self._kernel.absent))
        computed = [node for node, _ in body.computed]
        each += 9 * bool(body.reductions) + 16 * any(isinstance(node, Index) for node in computed)
        each += sum(node.dtype.itemsize for node in body.loads if node.shared_by)
        each += 3 * sum(node.is_packed for node in body.loads)
        each += sum(node.dtype.itemsize for node in computed if isinstance(node, BlockReduce))
        is_offloaded = any(member.offloaded_from for member in members)
        return (_OFFLOADED_BYTES if is_offloaded else min(max(room, _LEAST_BYTES), _MOST_BYTES)) // max(1, each)

    def _read_gates(self, body: Body, members: list[int], flags: Callable[[Node], list[bool]]) -> dict[Node, bool]:
        """Those on which the members agree. Only the side that such a gate selects is computed."""
        gates: dict[Node, bool] = {}
        for node in body.gates:
            first, *others = {flags(node)[0 if node.family == SHARED else member] for member in members}
            gates |= {} if others else {node: first}
        return gates

    def _evaluator(self, body: Body, is_stacked: bool, gates: dict[Node, bool]) -> Evaluator:
        has_gradient = body is self._kernel.body
        if (key := (has_gradient, is_stacked, tuple(gates.items()))) not in self._evaluators:
            gates = gates | {node: has_gradient for node in body.loads if isinstance(node, HasGradient)}
            full = [node for node in body.loads if node.axes == self._kernel.loop.axes]
            copied = [node for node in full if is_stacked and not node.shared_by]
            self._evaluators[key] = Evaluator(body, self._workspace.device, full, gates, copied)
        return self._evaluators[key]

    def _run(self, evaluator: Evaluator, members: list[int], scalars: Callable[[Node], Tensor]) -> None:
        if not (body := evaluator.body).results:
            return
        extent, device, count = self._extents[members[0]], self._workspace.device, len(members)
        # A device's allocator keeps freed memory, and the forward pass can use it meanwhile.
        buffers = cache((self._buffers if self._is_on_host else Buffers(device, self._capacity)).of_shape)
        stores, operands = body.stores, {}
        for node in evaluator.loads:
            out = buffers((count, *extent))(node.dtype, evaluator.buffers[node]) if node in evaluator.buffers else None
            operands[node] = self._gathered(node, members, scalars, out)
        targets = {target: self._read(target, members) for target, _ in stores}
        overwritten = targets.keys() & operands.keys() if count == 1 else set()
        totals = {node: self._start(node, extent, count) for node, _ in body.reductions}
        padding = cache(partial(self._padding, members)) if self._extents[members[-1]] != extent else None
        for ranges in _slices(extent, body.block_sizes, self._capacity):
            part = _Slice(self._axes, extent, ranges, count, buffers, device, padding)
            found = evaluator.run({node: part.load(node, operand) for node, operand in operands.items()}, part)
            for node, value in body.reductions:
                dims = [dim for dim, axis in enumerate(self._axes, 1) if axis not in node.axes]
                total, own = (
                    part.of(node, totals[node]),
                    reduced(node, part.for_reducing(found[value], node.is_sum), dims),
                )
                (torch.add if node.is_sum else torch.maximum)(total, own, out=total)
            # One store's value may be another's target.
            values = [
                found[each].clone() if evaluator.source_of(each) in overwritten else found[each] for _, each in stores
            ]
            for (target, _), result in zip(stores, values, strict=True):
                if count == 1:
                    part.store(target, targets[target][0][None], result)
                else:
                    copy_each(targets[target], _rows(part.as_stored(target, result).contiguous(), targets[target]))
        for node, total in totals.items():
            copy_each(self._read(node, members), total.unbind())

    def _gathered(
        self, node: Node, members: list[int], scalars: Callable[[Node], Tensor], out: Tensor | None
    ) -> Tensor:
        if is_indirect(node):
            parts = self._read(node, members)
        elif node.family == SHARED or members == list(range(members[0], members[-1] + 1)):
            own = scalars(node) if node.family == SHARED else scalars(node)[members[0] : members[-1] + 1]
            return own.view(-1, *[1] * len(self._axes))
        else:
            parts = [scalars(node)[member].view([1] * len(self._axes)) for member in members]
        if len(parts) == 1:
            return parts[0][None]
        if parts[0].shape == parts[-1].shape:
            return torch.stack(parts, out=out)
        out = parts[0].new_empty(len(parts), len(parts[0])) if out is None else out
        copy_each(_rows(out, parts), parts)
        return out

    def _read(self, node: Node, members: list[int]) -> list[Tensor]:
        workspace, parts = self._workspace, []
        for extent, run in itertools.groupby(members, self._extents.__getitem__):
            alike = list(run)
            shape = workspace.shape(node, alike[0]) if node.shared_by else tuple(self._shape(node, extent))
            if is_indirect(node):
                parts += workspace.read_each(node, alike, shape)
            else:
                parts += [workspace.scalars[node][member].view(shape) for member in alike]
        return parts

    def _padding(self, members: list[int]) -> Tensor:
        """Whether each place of a stack lies past its member's end. Values there may be anything."""
        lengths = tuple(self._extents[each][0] for each in members)
        return torch.arange(lengths[0], device=self._workspace.device) >= self._lengths(lengths)[:, None]

    def _start(self, node: Reduction, extent: Shape, count: int) -> Tensor:
        shape, device = (count, *self._shape(node, extent)), self._workspace.device
        return torch.full(shape, 0 if node.is_sum else -math.inf, dtype=node.dtype, device=device)

    def _shape(self, node: Node, extent: Shape) -> list[int]:
        return [size if axis in node.axes else 1 for axis, size in zip(self._axes, extent, strict=True)]


def _stacks(extents: dict[int, Shape], capacity: int, may_pad: bool) -> list[list[int]]:
    """Each has its largest member first."""
    stacks: list[list[int]] = []
    padding = 0
    for member in sorted(extents, key=lambda each: (-math.prod(extents[each]), extents[each])):
        extent, largest = extents[member], extents[stacks[-1][0]] if stacks else ()
        padding += math.prod(largest) - math.prod(extent)
        fits = extent == largest or (may_pad and 0 not in extent and padding <= _MOST_PADDING * capacity)
        if stacks and fits and (len(stacks[-1]) + 1) * math.prod(largest) <= capacity:
            stacks[-1].append(member)
        else:
            stacks.append([member])
            padding = 0
    return stacks


def _rows(stack: Tensor, like: list[Tensor]) -> Sequence[Tensor]:
    """Without their padding."""
    rows = stack.unbind()
    return rows if like[0].shape == like[-1].shape else [row[: len(each)] for row, each in zip(rows, like, strict=True)]


def _slices(extent: Shape, block_sizes: set[int], capacity: int) -> Iterator[tuple[range, ...]]:
    """A range along each axis. No slice cuts a block, and where there are several axes no row of blocks."""
    if 0 in extent:
        return iter(())
    lengths, room = list[int](), capacity
    for axis in reversed(range(len(extent))):
        unit = math.lcm(*block_sizes) if len(extent) == 1 else extent[axis] if block_sizes and axis else 1
        lengths.insert(0, min(extent[axis], max(unit, room // unit * unit)))
        room //= extent[axis]
    along = (
        [range(start, min(size, start + length)) for start in range(0, size, length)]
        for size, length in zip(extent, lengths, strict=True)
    )
    return itertools.product(*along)


def reduced(node: Reduction, value: Tensor, dims: list[int]) -> Tensor:
    return value.sum(dims, keepdim=True) if node.is_sum else value.amax(dims, keepdim=True)
