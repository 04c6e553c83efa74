"""Cuts members into tiles, and lays out the partial results that tiles leave for the fold.

Each tile writes its own partial results, and the fold adds them in a fixed order. So no result depends on the
number of threads or on timing. A result that one tile computes alone is written straight to its place.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import Extents, Table, tile_grid
from gradtx.compiler.ir.nodes import (
    Node,
    Reduction,
    Total,
)
from gradtx.compiler.planning.planner import Kernel, Round, ScalarKernel, TileKernel
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.devices import HOST
from gradtx.tensors.memory import address


class Share(NamedTuple):
    """One launch of a kernel."""

    kernel: Kernel
    block: Extents | None = None  # The shape of the elements that a back end takes at a time, if it has to know.
    tiles: tuple[tuple[int, Extents], ...] = ()  # Each member that it serves, with the size of its tiles.


class FoldJob(NamedTuple):
    """Adds up, or takes the maximum of, the middle axis of an `(outer, depth, inner)` array for some results."""

    partials: int
    results: int
    depth: int
    inner: int
    first: int
    end: int
    is_max: bool


class _Partials(NamedTuple):
    """One member's partial results for one reduction."""

    outer: int
    depth: int
    inner: int


class Tiling:
    def __init__(self, workspace: Workspace, shares: list[Share]) -> None:
        self.workspace = workspace
        self._counts: list[dict[int, int]] = []  # For each share, the number of tiles of each member.
        self._shares = shares
        shapes: dict[Reduction, dict[int, _Partials]] = {}
        kernels = {share.kernel for share in shares if isinstance(share.kernel, TileKernel)}
        self._sizes = {kernel: loop_extents(kernel, workspace.extents[kernel.family]) for kernel in kernels}
        for kernel, _, tiles in shares:
            self._counts.append({})
            if isinstance(kernel, ScalarKernel):
                for family, body in kernel.bodies.items():
                    shapes |= {
                        node: {0: _Partials(1, len(workspace.extents[family]), 1)} for node, _ in body.reductions
                    }
                continue
            sizes = self._sizes[kernel]
            for member, tile in tiles:
                grid = tile_grid(sizes[member], tile)
                self._counts[-1][member] = math.prod(grid)
                for node, _ in kernel.body.reductions:
                    shapes.setdefault(node, {})[member] = _partials(kernel.loop.reduces(node), sizes[member], grid)
        self._partials = {node: self._allocate(node, by_member) for node, by_member in shapes.items()}
        # Kernels that cut their members alike share their tables.
        cuts: dict[object, int] = {}
        self._cuts = [
            cuts.setdefault((share.tiles, *counts.values()), len(cuts))
            for share, counts in zip(shares, self._counts, strict=True)
        ]
        # A member is in one share of a kernel, so one table of members can serve all its shares.
        self._shares_of: dict[Kernel, list[int]] = {}
        for index, share in enumerate(shares):
            self._shares_of.setdefault(share.kernel, []).append(index)
        self._kernel_cuts = {
            kernel: cuts.setdefault(tuple(self._cuts[each] for each in own), len(cuts))
            for kernel, own in self._shares_of.items()
        }
        self._tables: dict[object, Tensor] = {}

    def count(self, share: int) -> int:
        return sum(self._counts[share].values())

    def elements(self, share: int) -> int:
        kernel, _, tiles = self._shares[share]
        assert isinstance(kernel, TileKernel)
        return sum(math.prod(self._sizes[kernel][member]) for member, _ in tiles)

    def address(self, operand: Node | Table, share: int) -> int:
        if isinstance(operand, Node) or operand.kind == "present":
            return self.workspace.address(operand if isinstance(operand, Node) else operand.family)
        if isinstance(operand.detail, Total):
            return self._partials[operand.detail][0][0]
        cut = self._cuts[share] if operand.kind == "tile_member" else self._kernel_cuts[self._shares[share].kernel]
        key = operand, cut if operand.kind.startswith("tile") else None
        if key not in self._tables:
            self._tables[key] = self._table(operand, share)
            self.workspace.kept.append(self._tables[key])
        return address(self._tables[key])

    def fold_jobs(self, each: Round, width: Callable[[int, int], int]) -> list[tuple[Reduction, int, FoldJob]]:
        """Each with its reduction and member. `width` gives the most results of a job, from their number and depth."""
        return [(node, *job) for node in each.reductions if node in self._partials for job in self._jobs(node, width)]

    def _jobs(self, node: Reduction, width: Callable[[int, int], int]) -> Iterator[tuple[int, FoldJob]]:
        places = zip(self._partials[node], self._results(node), strict=True)
        for member, ((partials, (outer, depth, inner)), results) in enumerate(places):
            count = outer * inner
            for first in range(0, count, width(count, depth)) if count and depth != 1 else ():
                end = min(count, first + width(count, depth))
                yield member, FoldJob(partials, results, depth, inner, first, end, node.combination == "max")

    def _results(self, node: Reduction) -> list[int]:
        start = address(self.workspace.reduced) + 8 * self.workspace.reduced_starts[node]
        sizes = self.workspace.sizes(node.family, node.axes)
        return [start + 8 * offset for offset in itertools.accumulate(sizes[:-1], initial=0)]

    def _allocate(self, node: Reduction, by_member: dict[int, _Partials]) -> list[tuple[int, _Partials]]:
        """Each member's partial results, with their address."""
        shapes = [shape for _, shape in sorted(by_member.items())]
        starts = list(itertools.accumulate((math.prod(shape) * (shape.depth != 1) for shape in shapes), initial=0))
        self.workspace.kept.append(torch.zeros(starts[-1], dtype=torch.float64, device=self.workspace.device))
        base = address(self.workspace.kept[-1])
        return [
            (results if shape.depth == 1 else base + 8 * start, shape)
            for shape, start, results in zip(shapes, starts, self._results(node), strict=False)
        ]

    def _table(self, table: Table, share: int) -> Tensor:
        geometry, counts = self.workspace.geometry[table.family], self._counts[share]
        if table.kind == "tile_member":
            members, repeats = (
                torch.tensor(list(each), dtype=torch.int32, device=HOST) for each in (counts, counts.values())
            )
            return members.repeat_interleave(repeats).to(self.workspace.device)
        if table.kind.startswith("tile"):
            sizes: dict[int, int] = {}
            for index in self._shares_of[self._shares[share].kernel]:
                firsts = itertools.accumulate(self._counts[index].values(), initial=0)
                for (member, tile), first in zip(self._shares[index].tiles, firsts, strict=False):
                    sizes[member] = tile[table.detail] if isinstance(table.detail, int) else first
            values = [sizes.get(member, 0) for member in range(len(geometry.extents))]
        elif isinstance(table.detail, Reduction):
            values = [address for address, _ in self._partials[table.detail]]
        elif isinstance(table.detail, int):
            values = [extent[table.detail] for extent in geometry.extents]
        elif table.kind == "group":
            values = [self.workspace.row * group for group in geometry.groups]
        else:
            values = [len(geometry.extents)]
        return self.workspace.upload(values, torch.int64)


def loop_extents(kernel: TileKernel, extents: list[tuple[int, ...]]) -> list[Extents]:
    """Each member's size as the kernel sees it."""
    return [Extents(*(math.prod(extent[axis] for axis in axes) for axes in kernel.loop)) for extent in extents]


def _partials(reduces: str, size: Extents, grid: Extents) -> _Partials:
    if reduces == "all":
        return _Partials(1, math.prod(grid), 1)
    if reduces == "rows":
        return _Partials(size.batch, grid.rows, size.columns)
    return _Partials(size.batch, grid.columns, size.rows)
