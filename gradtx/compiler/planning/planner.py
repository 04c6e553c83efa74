"""Cuts the graph of a step into passes, and each pass into kernels.

A pass ends at the reductions and the calls through torch that the next one waits for. Each kernel recomputes the
element-wise values it needs, so nothing tensor-sized is kept between passes. Parameters and state are written
after every call and every other read of them, which is why a step that raises has changed nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeAlias

import torch

from gradtx.compiler.ir.graph import STORED, Node, reachable
from gradtx.compiler.planning.bodies import Body, Store, body_of
from gradtx.compiler.tracing.tracer import GRAD, Trace
from gradtx.tensors.axes import Axes


class View(NamedTuple):
    """How a kernel walks a family's axes: as a batch of matrices. With only columns, a tensor is one vector."""

    batch: Axes
    rows: Axes
    columns: Axes

    @property
    def axes(self) -> Axes:
        return self.batch + self.rows + self.columns

    def reduces(self, reduction: Node) -> str:
        """Whether `reduction` runs over "all" of a member, along its "columns" or down its "rows"."""
        if not reduction.axes:
            return "all"
        return "rows" if self.columns[-1] in reduction.axes else "columns"


@dataclass(eq=False)
class TileKernel:
    """Runs over the elements of all members of a family, a tile at a time."""

    family: int
    view: View
    body: Body
    absent: Body  # For a member with no gradient.


@dataclass(eq=False)
class ScalarKernel:
    """Computes scalars, for each member of each family."""

    bodies: dict[int, Body]


Kernel: TypeAlias = TileKernel | ScalarKernel


@dataclass(eq=False)
class Pass:
    kernels: list[Kernel] = field(default_factory=list)
    reductions: list[Node] = field(default_factory=list)  # Folded after the kernels.
    calls: list[Node] = field(default_factory=list)

    @property
    def has_fallback(self) -> bool:
        return any(call.attr.stage for call in self.calls)


@dataclass
class Plan:
    trace: Trace
    passes: list[Pass]
    boxed_stores: list[Store]
    needed_when_absent: set[Node]
    without_gradient: Callable[[Node], Node]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for each in self.passes for kernel in each.kernels]

    @property
    def calls(self) -> list[Node]:
        return [call for each in self.passes for call in each.calls]


def bodies(kernel: Kernel) -> list[Body]:
    return [kernel.body, kernel.absent] if isinstance(kernel, TileKernel) else list(kernel.bodies.values())


def plan(trace: Trace) -> Plan:
    return _Planner(trace).plan()


@dataclass
class _Work:
    stores: list[Store] = field(default_factory=list)
    reductions: list[Node] = field(default_factory=list)


class _Planner:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes = reachable([*trace.writes, *trace.exchanges])
        self.without_gradient = cache(self._without_gradient)
        self.needed = self._needed_when_absent()
        self.levels, self.write_level = self._levels()
        # Keyed by (level, whether it writes parameters or state, family, axes).
        self.work: dict[tuple[int, bool, int, Axes], _Work] = defaultdict(_Work)
        self.temporaries: dict[Node, int] = {}

    def plan(self) -> Plan:
        passes = [Pass() for _ in range(max(self.write_level, *self.levels.values()) + 1)]
        commit: dict[int, list[Store]] = defaultdict(list)
        boxed_stores = []
        for node in self.nodes:
            level = self.levels[node]
            if node.op == "call":
                passes[level].calls.append(node)
                self._keep(node.args, level)
            elif node.op == "total":
                passes[level - 1].reductions.append(node)
                self.work[level - 1, False, node.attr[1], ()].reductions.append(node)
            elif node.op == "reduce":
                passes[level - 1].reductions.append(node)
                self.work[level - 1, level - 1 == self.write_level, node.family, node.attr[1]].reductions.append(node)
            elif node.op == "store":
                target, value = node.args
                if target.boxed:
                    boxed_stores.append((target, value))
                    self._keep([value], self.write_level)
                elif target.op == "metric":
                    self.work[len(passes) - 1, False, node.family, ()].stores.append((target, value))
                elif target.axes:
                    self.work[self.write_level, True, node.family, node.axes].stores.append((target, value))
                else:
                    # Scalars are read by many threads, so they change last, in a kernel that only copies.
                    staged = node.graph.spread(value, node.family, ())
                    self._keep([staged], len(passes) - 1)
                    commit[node.family].append((target, staged))
        self._keep_smaller_operands()
        for level, each in enumerate(passes):
            each.kernels = self._kernels(level)
        if commit:
            copies = {family: Body([value for _, value in stores], [], stores, []) for family, stores in commit.items()}
            passes[-1].kernels.append(ScalarKernel(copies))
        passes = [each for each in passes if each.kernels or each.calls]
        return Plan(self.trace, passes, boxed_stores, self.needed, self.without_gradient)

    def _levels(self) -> tuple[dict[Node, int], int]:
        """The first pass that can use each node, and the pass that writes."""
        state_writes = [node for node in self.trace.writes if node.args[0].op != "metric"]
        waits = [node.args[0] for node in self.nodes if node.op == "reduce"]
        waited_for = set(reachable([*state_writes, *waits, *(node for node in self.nodes if node.op == "call")]))

        def assign(metrics_level: int) -> dict[Node, int]:
            levels: dict[Node, int] = {}
            for node in self.nodes:
                level = max((levels[arg] for arg in node.args), default=0)
                if node.op == "reduce" and node not in waited_for:
                    level = max(level, metrics_level)
                levels[node] = level + (node.op in ("reduce", "total", "result"))
            return levels

        earliest = assign(0)
        fallbacks = [earliest[node] + 1 for node in self.nodes if node.op == "call" and node.attr.stage]
        write_level = max([0, *fallbacks, *(earliest[node] for node in (*state_writes, *waits))])
        # Reductions that only metrics need ride along with the writes, which read those tensors anyway.
        return assign(write_level), write_level

    def _keep(self, nodes: Iterable[Node], level: int) -> None:
        """Have these values in memory by the end of a pass."""
        for node in nodes:
            if node.boxed:
                self._keep(node.args if node.op == "where" else (), level)
            elif node.op not in STORED:
                self.temporaries[node] = min(level, self.temporaries.get(node, level))

    def _keep_smaller_operands(self) -> None:
        """Keep a value that has fewer axes than a kernel that uses it, so that no element recomputes it."""

        def keep_operands(values: Iterable[Node], axes: Axes, level: int) -> None:
            if axes:
                self._keep(body_of([(value, value) for value in values], [], axes).loads, level)

        for (level, _, _, axes), work in self.work.items():
            keep_operands([value for _, value in work.stores] + [node.args[0] for node in work.reductions], axes, level)
        for size in range(max((len(node.axes) for node in self.temporaries), default=0), 0, -1):
            for node, level in list(self.temporaries.items()):
                if len(node.axes) == size:
                    keep_operands([node], node.axes, level)
        for node, level in self.temporaries.items():
            self.work[level, False, node.family, node.axes].stores.append((node, node))

    def _kernels(self, level: int) -> list[Kernel]:
        here = {key[1:]: work for key, work in self.work.items() if key[0] == level}
        scalars = {
            family: body_of(work.stores, work.reductions, ()) for (_, family, axes), work in here.items() if not axes
        }
        kernels: list[Kernel] = [ScalarKernel(scalars)] if scalars else []
        # Small temporaries come before the kernels that read them, and small state after those that read it.
        for writes, family, axes in sorted(here, key=lambda key: (key[0], -len(key[2]) if key[0] else len(key[2]))):
            if axes:
                kernels += self._tile_kernels(family, axes, here[writes, family, axes])
        return kernels

    def _tile_kernels(self, family: int, axes: Axes, work: _Work) -> list[TileKernel]:
        shares = {view: _Work(reductions=reductions) for view, reductions in _views(axes, work).items()}
        last = next(reversed(shares.values()))
        last.stores = work.stores
        last.reductions += [node for node in work.reductions if not node.axes]
        kernels = []
        for view, share in shares.items():
            stores = [store for store in share.stores if self._is_written_when_absent(*store)]
            absent = body_of(
                stores, [node for node in share.reductions if node in self.needed], axes, self.without_gradient
            )
            kernels.append(TileKernel(family, view, body_of(share.stores, share.reductions, axes), absent))
        return kernels

    def _is_written_when_absent(self, target: Node, value: Node) -> bool:
        return value in self.needed if target is value else self.without_gradient(value) is not target

    def _without_gradient(self, node: Node) -> Node:
        """What `node` comes to for a member with no gradient, as far as selections decide it."""
        if node.op == "present" or (node.whole.op == "external" and node.whole.attr == GRAD):
            return node.graph.constant(0, torch.float32 if node.dtype.itemsize == 2 else node.dtype)
        if node.op == "and" and node.dtype == torch.bool:
            return next((arg for arg in map(self.without_gradient, node.args) if arg.equals(0)), node)
        if node.op == "where" and self.without_gradient(node.args[0]).equals(0):
            return self.without_gradient(node.args[2])
        return node

    def _needed_when_absent(self) -> set[Node]:
        def arguments(node: Node) -> tuple[Node, ...]:
            simpler = self.without_gradient(node)
            return node.args if simpler is node else (simpler,)

        # Totals are roots: members that have gradients may need one that this member's own writes do not.
        roots = [*self.trace.writes, *(node for node in self.nodes if node.op == "total")]
        return set(reachable(roots, arguments))


def _views(axes: Axes, work: _Work) -> dict[View, list[Node]]:
    """The views that the reductions over only some axes need. A row and a column reduction can share one."""
    views: dict[View, list[Node]] = {}
    for node in sorted((node for node in work.reductions if node.axes), key=lambda node: axes[-1] not in node.axes):
        over = tuple(axis for axis in axes if axis not in node.axes)
        before, after = axes[: axes.index(over[0])], axes[axes.index(over[-1]) + 1 :]
        view = View(before, over, after) if after else View((), before, over)
        view = view if after else next((known for known in views if known.columns == over), view)
        views.setdefault(view, []).append(node)
    if views:
        return views
    loads = body_of(work.stores, work.reductions, axes).loads
    runs: list[Axes] = [(), (), ()]
    for axis in axes:
        if runs[-1] and all((axis in node.axes) == (runs[-1][-1] in node.axes) for node in loads):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return {View(sum(runs[:-2], ()), runs[-2], runs[-1]): []}
