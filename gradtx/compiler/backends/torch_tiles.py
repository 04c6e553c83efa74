"""Runs a tile kernel as torch operations, on so many elements at a time that the intermediates stay in cache.

A large member is cut into slices, and small members of one shape are stacked. Every tensor here has a first dimension
for the stack, and then one for each axis of the kernel's loop.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import is_indirect
from gradtx.compiler.ir.nodes import SHARED, BlockReduce, Index, Node, Reduction
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.runtime.evaluating import Evaluator
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.axes import Axes, Shape
from gradtx.core.blocks import over_blocks
from gradtx.torch_internals import copy_each

SLICE = 1 << 18  # Elements.


class Buffers:
    """They last, because malloc would hand memory of this size back to the system after each operation."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._kept = device, dict[tuple[torch.dtype, int], Tensor]()

    def take(self, dtype: torch.dtype, number: int, shape: Shape) -> Tensor:
        size, kept = math.prod(shape), self._kept.get((dtype, number))
        if kept is None or len(kept) < size:
            with torch.inference_mode(False):
                kept = torch.empty(size, dtype=dtype, device=self.device)
            if size <= SLICE:  # More is needed only for one very long row.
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
    ) -> None:
        self._axes, self._extent, self._ranges, self._device = axes, extent, ranges, device
        self.shape = (count, *map(len, ranges))
        self._is_whole = self.shape[1:] == extent
        # A row, as blocks divide it, is one index of the first axis. A member with one axis is one row.
        self._rows = self.shape if len(axes) == 1 else (count, self.shape[1], math.prod(self.shape[2:]))
        self.buffer = buffers(self.shape)

    def of(self, node: Node, operand: Tensor) -> Tensor:
        """This slice's part of an operand."""
        if self._is_whole or not node.axes:
            return operand
        if node.is_per_block:
            start, stop, size = self._ranges[0].start, self._ranges[0].stop, node.block_size
            return operand[:, start:stop] if len(self._axes) > 1 else operand[:, start // size : -(-stop // size)]
        for dim, (axis, own, size) in enumerate(zip(self._axes, self._ranges, self._extent, strict=True), 1):
            if axis in node.axes and len(own) < size:
                operand = operand.narrow(dim, own.start, len(own))
        return operand

    def load(self, node: Node, operand: Tensor) -> Tensor:
        part = self.of(node, operand)
        return self._per_element(part, node.block_size) if node.is_per_block else part

    def store(self, node: Node, operand: Tensor, value: Tensor) -> None:
        self.of(node, operand).copy_(self.as_stored(node, value))

    def as_stored(self, node: Node, value: Tensor) -> Tensor:
        value = value.expand(self.shape)
        return value.reshape(self._rows)[..., :: node.block_size] if node.is_per_block else value

    def index(self, node: Index) -> Tensor:
        (outer, offset, stride), position = node.part, torch.zeros((), dtype=torch.int64, device=self._device)
        for size, own in zip(self._extent, self._ranges, strict=True):
            position = position[..., None] * size + torch.arange(own.start, own.stop, device=self._device)
        return (position + outer * math.prod(self._extent)) * stride + offset

    def reduce_blocks(self, node: BlockReduce, value: Tensor) -> Tensor:
        rows, combine = value.expand(self.shape).reshape(self._rows), torch.sum if node.is_sum else torch.amax
        numbers = torch.cat([combine(blocks, -1) for blocks in over_blocks(rows, node.size)], -1)
        return self._per_element(numbers, node.size)

    def _per_element(self, numbers: Tensor, size: int) -> Tensor:
        padded = numbers[..., None].expand(*numbers.shape, size).flatten(-2)
        return padded[..., : self._rows[-1]].reshape(self.shape)


class TileRunner:
    def __init__(self, kernel: TileKernel, workspace: Workspace, members: Iterable[int], buffers: Buffers) -> None:
        self._kernel, self._workspace, self._buffers = kernel, workspace, buffers
        is_flat = workspace.plan.step.families[kernel.family].is_flat
        self._axes = kernel.loop.axes[-1:] if is_flat else kernel.loop.axes
        by_extent: dict[Shape, list[int]] = defaultdict(list)
        for member in members:
            extent = workspace.extents[kernel.family][member]
            by_extent[tuple(extent[axis] for axis in self._axes) if not is_flat else (math.prod(extent),)].append(
                member
            )
        self._stacks = [
            (extent, alike[start : start + count])
            for extent, alike in by_extent.items()
            for count in [max(1, SLICE // max(1, math.prod(extent)))]
            for start in range(0, len(alike), count)
        ]
        self._evaluators: dict[tuple[bool, tuple[tuple[Node, bool], ...]], Evaluator] = {}

    def __call__(self) -> None:
        kernel, workspace = self._kernel, self._workspace
        scalars = cache(workspace.member_scalars)
        flags = cache(lambda node: scalars(node).tolist())
        for extent, stack in self._stacks:
            for has_gradient, body in ((True, kernel.body), (False, kernel.absent)):
                members = [each for each in stack if workspace.has_gradient(kernel.family, each) == has_gradient]
                if members and (body.stores or body.reductions):
                    self._run(body, self._evaluator(body, members, flags), extent, members, scalars)

    def _evaluator(self, body: Body, members: list[int], flags: Callable[[Node], list[bool]]) -> Evaluator:
        """On the CPU a gate can be read, so only the side that it selects is computed."""
        gates, device = dict[Node, bool](), self._workspace.device
        for node in body.loads if device.type == "cpu" else ():
            if node.dtype == torch.bool and not node.axes:
                first, *others = {flags(node)[0 if node.family == SHARED else member] for member in members}
                gates |= {} if others else {node: first}
        key = body is self._kernel.body, tuple(gates.items())
        if key not in self._evaluators:
            full = [node for node in body.loads if node.axes == self._kernel.loop.axes]
            self._evaluators[key] = Evaluator(body, device, full, gates)
        return self._evaluators[key]

    def _run(
        self, body: Body, evaluator: Evaluator, extent: Shape, members: list[int], scalars: Callable[[Node], Tensor]
    ) -> None:
        kept = {each for each in body.stores if each[0] in body.loads and evaluator.source_of(each[1]) is each[0]}
        stores = [each for each in body.stores if each not in kept]
        operands = {node: self._gathered(node, extent, members, scalars) for node in evaluator.loads}
        targets = {target: self._read(target, extent, members) for target, _ in stores}
        overwritten = targets.keys() & operands.keys()
        totals = {node: self._start(node, extent, len(members)) for node, _ in body.reductions}
        buffers = cache(self._buffers.of_shape)
        for ranges in _slices(extent, body.block_sizes):
            part = _Slice(self._axes, extent, ranges, len(members), buffers, self._workspace.device)
            value_of = evaluator.run({node: part.load(node, operand) for node, operand in operands.items()}, part)
            for node, value in body.reductions:
                dims = [dim for dim, axis in enumerate(self._axes, 1) if axis not in node.axes]
                total, own = part.of(node, totals[node]), reduced(node, value_of(value).expand(part.shape), dims)
                (torch.add if node.is_sum else torch.maximum)(total, own, out=total)
            # One store's value may be another's target.
            values = [
                value_of(each).clone() if evaluator.source_of(each) in overwritten else value_of(each)
                for _, each in stores
            ]
            for (target, _), result in zip(stores, values, strict=True):
                if len(members) == 1:
                    part.store(target, targets[target][0], result)
                else:
                    copy_each(targets[target], part.as_stored(target, result).split(1))
        for node, total in totals.items():
            copy_each(self._read(node, extent, members), total.split(1))

    def _gathered(self, node: Node, extent: Shape, members: list[int], scalars: Callable[[Node], Tensor]) -> Tensor:
        if is_indirect(node):
            parts = self._read(node, extent, members)
        elif node.family == SHARED or members == list(range(members[0], members[-1] + 1)):
            own = scalars(node) if node.family == SHARED else scalars(node)[members[0] : members[-1] + 1]
            return own.view(-1, *[1] * len(extent))
        else:
            parts = [scalars(node)[member].view(1, *[1] * len(extent)) for member in members]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, node: Node, extent: Shape, members: list[int]) -> list[Tensor]:
        workspace = self._workspace
        shape = (1, *(workspace.shape(node, members[0]) if node.is_per_block else self._shape(node, extent)))
        if is_indirect(node):
            return workspace.read_each(node, members, shape)
        return [workspace.scalars[node][member].view(shape) for member in members]

    def _start(self, node: Reduction, extent: Shape, count: int) -> Tensor:
        shape, device = (count, *self._shape(node, extent)), self._workspace.device
        return torch.full(shape, 0 if node.is_sum else -math.inf, dtype=node.dtype, device=device)

    def _shape(self, node: Node, extent: Shape) -> list[int]:
        return [size if axis in node.axes else 1 for axis, size in zip(self._axes, extent, strict=True)]


def _slices(extent: Shape, block_sizes: set[int]) -> Iterator[tuple[range, ...]]:
    """A range along each axis. No slice cuts a block, and where there are several axes no row of blocks."""
    if 0 in extent:
        return iter(())
    lengths, room = list[int](), SLICE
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
