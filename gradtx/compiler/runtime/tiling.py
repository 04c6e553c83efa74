"""Cuts members into tiles, and lays out the partial results that tiles leave for the fold.

Each tile writes its own partial results, and the fold adds them in a fixed order. So no result depends on the
number of threads or on timing.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import Table, Tile
from gradtx.compiler.ir.graph import Node
from gradtx.compiler.planning.planner import Kernel, Pass, ScalarKernel, TileKernel
from gradtx.compiler.runtime.workspace import Workspace


class _Partials(NamedTuple):
    """One member's partial results for one reduction, as an array of shape `(outer, depth, inner)`."""

    outer: int
    depth: int
    inner: int


class _Grid(NamedTuple):
    batch: int
    rows: int
    columns: int
    row_tiles: int
    column_tiles: int

    @property
    def tiles(self) -> int:
        return self.batch * self.row_tiles * self.column_tiles

    def partials(self, reduces: str) -> _Partials:
        if reduces == "all":
            return _Partials(1, self.tiles, 1)
        if reduces == "rows":
            return _Partials(self.batch, self.row_tiles, self.columns)
        return _Partials(self.batch, self.column_tiles, self.rows)


class Tiling:
    def __init__(self, workspace: Workspace, tile: Callable[[TileKernel], Tile]) -> None:
        self.workspace = workspace
        self._grids: dict[Kernel, list[_Grid]] = {}
        self._partials: dict[Node, list[tuple[int, _Partials]]] = {}  # With their addresses.
        self.tables: dict[object, Tensor] = {}
        for kernel in workspace.plan.kernels:
            if isinstance(kernel, ScalarKernel):
                for family, body in kernel.bodies.items():
                    for node, _ in body.reductions:
                        self._allocate(node, [_Partials(1, len(workspace.extents[family]), 1)])
                continue
            rows, columns = tile(kernel)
            sizes = zip(*(workspace.sizes(kernel.family, axes) for axes in kernel.view), strict=True)
            grids = self._grids[kernel] = [_Grid(b, r, c, -(-r // rows), -(-c // columns)) for b, r, c in sizes]
            for node, _ in kernel.body.reductions:
                self._allocate(node, [grid.partials(kernel.view.reduces(node)) for grid in grids])

    def count(self, kernel: TileKernel) -> int:
        return sum(grid.tiles for grid in self._grids[kernel])

    def address(self, operand: Node | Table, kernel: Kernel) -> int:
        if isinstance(operand, Node) or operand.kind == "present":
            return self.workspace.address(operand if isinstance(operand, Node) else operand.family)
        if isinstance(operand.detail, Node) and not operand.detail.axes:
            return self.tables[operand.detail].data_ptr()
        tiles = tuple(grid.tiles for grid in self._grids[kernel]) if operand.kind.startswith("tile") else ()
        if (operand, tiles) not in self.tables:
            self.tables[operand, tiles] = self._table(operand, tiles)
        return self.tables[operand, tiles].data_ptr()

    def fold_jobs(self, each: Pass, width: int) -> list[tuple[int, ...]]:
        """Rows of (partials, results, depth, inner, first result, end of results, whether it is a maximum)."""
        jobs: list[tuple[int, ...]] = []
        for node in each.reductions:
            results = self.workspace.reduced.data_ptr() + 8 * self.workspace.reduced_starts[node]
            for address, (outer, depth, inner) in self._partials[node]:
                count = outer * inner
                for first in range(0, count, width):
                    jobs.append(
                        (address, results, depth, inner, first, min(count, first + width), node.attr[0] == "max")
                    )
                results += 8 * count
        return jobs

    def _allocate(self, node: Node, shapes: list[_Partials]) -> None:
        starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        block = self.tables[node] = torch.zeros(starts[-1], dtype=torch.float64, device=self.workspace.device)
        base = block.data_ptr()
        self._partials[node] = [(base + 8 * start, shape) for start, shape in zip(starts, shapes, strict=False)]

    def _table(self, table: Table, tiles: tuple[int, ...]) -> Tensor:
        workspace, geometry = self.workspace, self.workspace.geometry[table.family]
        if table.kind == "tile_member":
            return workspace.upload([member for member, count in enumerate(tiles) for _ in range(count)], torch.int32)
        if table.kind == "tile_index":
            return workspace.upload([index for count in tiles for index in range(count)], torch.int32)
        if isinstance(table.detail, Node):
            values = [address for address, _ in self._partials[table.detail]]
        elif isinstance(table.detail, int):
            values = [extent[table.detail] for extent in geometry.extents]
        elif table.kind == "group":
            values = [workspace.row * group for group in geometry.groups]
        else:
            values = [len(geometry.extents)]
        return workspace.upload(values, torch.int64)
