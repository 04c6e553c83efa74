"""Cuts the graph of a step into rounds, and each round into kernels.

A round ends at the reductions and the calls through torch that the next one waits for. Each kernel recomputes the
element-wise values it needs, so nothing tensor-sized is kept between rounds. Parameters and state are written
after every call and every other read of them, which is why a step that raises has changed nothing.

The exception is a rule that allows it. The rounds from its call to the writes are then streamed: they run for one
bucket of members after another. The writes of offloaded members are streamed too, as `offloading.py` describes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import (
    SHARED,
    Call,
    CallResult,
    Gradient,
    HasGradient,
    Metric,
    Node,
    Reduce,
    Reduction,
    Store,
    Stored,
    Total,
)
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.ir.step import StepGraph
from gradtx.compiler.planning.bodies import Body, Write, body_of
from gradtx.compiler.planning.buckets import Bucket, buckets_of, staged_buckets
from gradtx.compiler.planning.conditions import conditions_of_calls
from gradtx.compiler.planning.offloading import can_run_on_device, needs_transfers
from gradtx.core.axes import Axes

# The scalars of up to so many families take one launch. More get a kernel each, so that equal ones are built once.
_FAMILIES_IN_A_KERNEL = 16


class LoopShape(NamedTuple):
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
    loop: LoopShape
    body: Body
    absent: Body  # For a member with no gradient.
    # If the loop's rows are those that blocks divide, and the body uses blocks: their size. Otherwise it is 0.
    block_size: int = 0


@dataclass(eq=False)
class ScalarKernel:
    """Computes scalars, for each member of each family."""

    bodies: dict[int, Body]


Kernel: TypeAlias = TileKernel | ScalarKernel


@dataclass(eq=False)
class Round:
    kernels: list[Kernel] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)  # Folded after the kernels.
    calls: list[Call] = field(default_factory=list)
    is_streamed: bool = False
    is_writing: bool = False
    on_device: list[TileKernel] = field(default_factory=list)  # Under offload. They run after the others.

    @property
    def calls_a_rule(self) -> bool:
        return any(call.stage for call in self.calls)


@dataclass
class Plan:
    step: StepGraph
    rounds: list[Round]
    opaque_stores: list[Write]
    needed_when_absent: set[Node]
    without_gradient: Callable[[Node], Node]
    conditions: dict[Call, tuple[Node, ...]]  # A call is left out where one of these is false.
    buckets: list[Bucket]
    late: set[Node]  # The streamed calls and reductions, and all that comes of them.
    staged: set[int]  # The offloaded families whose gradients pass through the host a bucket at a time.

    @cached_property
    def streamed_families(self) -> set[int]:
        return self.staged | _families_with_calls(self.late)

    def on(self, device: torch.device) -> "Plan":
        """The part of an offloaded step that a device takes."""
        rounds = []
        for each in self.rounds:
            own = [kernel for kernel in each.on_device if self.step.families[kernel.family].offloaded_from == device]
            rounds.append(Round(list(own), [node for kernel in own for node, _ in kernel.body.reductions]))
        return Plan(self.step, rounds, [], self.needed_when_absent, self.without_gradient, {}, [], set(), set())

    def bucket_of(self, work: Kernel | Reduction, member: int) -> Bucket | None:
        """The bucket with which a kernel or a fold runs for this member, unless it runs for all members at once."""
        return (
            self._buckets[work.family, member] if work in self.streamed and not isinstance(work, ScalarKernel) else None
        )

    @cached_property
    def streamed(self) -> set[Kernel | Reduction]:
        rounds = [each for each in self.rounds if each.is_streamed]
        tiles = [kernel for each in rounds for kernel in each.kernels if isinstance(kernel, TileKernel)]
        # Only metrics need the reductions that go with the writes, so those are folded together at the end.
        folds = [node for each in rounds if not each.is_writing for node in each.reductions]
        work: list[TileKernel | Reduction] = [*tiles, *folds]
        return {each for each in work if each.family in self.streamed_families}

    @cached_property
    def _buckets(self) -> dict[tuple[int, int], Bucket]:
        return {(bucket.family, member): bucket for bucket in self.buckets for member in bucket.members}

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for each in self.rounds for kernel in each.kernels]

    @property
    def calls(self) -> list[Call]:
        return [call for each in self.rounds for call in each.calls]


def bodies(kernel: Kernel) -> list[Body]:
    return [kernel.body, kernel.absent] if isinstance(kernel, TileKernel) else list(kernel.bodies.values())


def _families_with_calls(nodes: Iterable[Node]) -> set[int]:
    return {node.family for node in nodes if isinstance(node, Call) and node.stage}


def plan(step: StepGraph, replicas: dist.ProcessGroup | None = None) -> Plan:
    """`replicas` are ranks that hold the same plain tensors, and share the work of calls."""
    return _Planner(step).plan(replicas)


@dataclass
class _Work:
    stores: list[Write] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)


class _Planner:
    def __init__(self, step: StepGraph) -> None:
        self.step = step
        self.nodes = step.nodes()
        self.without_gradient = cache(self._without_gradient)
        for node in self.nodes:  # In this order, no call recurses deeply.
            self.without_gradient(node)
        self.needed = self._needed_when_absent()
        self.conditions = conditions_of_calls(self.nodes)
        self.late = self._late(self._reductions_by_bucket()) or self._late(set())
        self.levels, self.write_level = self._levels()
        # Keyed by (level, whether it writes parameters or state, family, axes).
        self.work: dict[tuple[int, bool, int, Axes], _Work] = defaultdict(_Work)
        self.intermediates: dict[Node, int] = {}

    def plan(self, replicas: dist.ProcessGroup | None) -> Plan:
        first_streamed = min([self.write_level, *(self.levels[node] - isinstance(node, Reduce) for node in self.late)])
        rounds = [
            Round(is_streamed=first_streamed <= level <= self.write_level, is_writing=level == self.write_level)
            for level in range(max(self.write_level, *self.levels.values()) + 1)
        ]
        commit: dict[int, list[Write]] = defaultdict(list)
        opaque_stores = []
        for node in self.nodes:
            level = self.levels[node]
            if isinstance(node, Call):
                rounds[level].calls.append(node)
                self._keep(self._inputs(node), level)
            elif isinstance(node, Total):
                rounds[level - 1].reductions.append(node)
                self.work[level - 1, False, node.of_family, ()].reductions.append(node)
            elif isinstance(node, Reduce):
                rounds[level - 1].reductions.append(node)
                self.work[level - 1, level - 1 == self.write_level, node.family, node.domain].reductions.append(node)
            elif isinstance(node, Store):
                target, value = node.args
                if target.is_opaque:
                    opaque_stores.append((target, value))
                    self._keep([value], self.write_level)
                elif isinstance(target, Metric):
                    self.work[len(rounds) - 1, False, node.family, ()].stores.append((target, value))
                elif target.axes:
                    self.work[self.write_level, True, node.family, node.axes].stores.append((target, value))
                else:
                    # Scalars are read by many threads, so they change last, in a kernel that only copies.
                    kept = node.graph.spread(value, node.family, ())
                    self._keep([kept], len(rounds) - 1)
                    commit[node.family].append((target, kept))
        self._keep_smaller_operands()
        for level, each in enumerate(rounds):
            each.kernels = self._kernels(level)
        copies = {family: Body([value for _, value in stores], [], stores, []) for family, stores in commit.items()}
        rounds[-1].kernels += _packed(copies)
        rounds = [each for each in rounds if each.kernels or each.calls or each.is_writing]
        staged = {family for family in self.step.offloaded if self._stage(family, rounds)}
        buckets = buckets_of(self.step, list(self.conditions), replicas)
        for family in sorted(staged - _families_with_calls(self.conditions)):
            buckets += staged_buckets(self.step, family)
        for each in () if staged or _families_with_calls(self.late) else rounds:
            each.is_streamed = False
        return Plan(
            self.step,
            rounds,
            opaque_stores,
            self.needed,
            self.without_gradient,
            self.conditions,
            buckets,
            self.late,
            staged,
        )

    def _stage(self, family: int, rounds: list[Round]) -> bool:
        """Hand the family's early kernels to its device, if that leaves none of its gradients needed on the host."""
        kernels = [(each, kernel) for each in rounds for kernel in each.kernels]
        scalars = [own.bodies[family] for _, own in kernels if isinstance(own, ScalarKernel) and family in own.bodies]
        early = [
            (each, kernel)
            for each, kernel in kernels
            if isinstance(kernel, TileKernel) and kernel.family == family and not each.is_streamed
            if needs_transfers([kernel.body])
        ]
        if needs_transfers(scalars) or family in _families_with_calls(self.conditions.keys() - self.late):
            return False
        if not all(can_run_on_device(kernel.body, self.step.families[family]) for _, kernel in early):
            return False
        for each, kernel in early:
            each.kernels.remove(kernel)
            each.on_device.append(kernel)
        return True

    def _reductions_by_bucket(self) -> set[Node]:
        """Those of offloaded members that need the host's state, and that only each member's own step waits for."""
        if not self.step.offloaded:
            return set()
        needed = reachable([node for node in self.step.writes if not isinstance(node.target, Metric)], self._inputs)
        barriers = [
            node for node in needed if node.family == SHARED or (isinstance(node, Call) and not node.in_buckets)
        ]
        return {
            node
            for node in set(needed).difference(reachable(barriers, self._inputs))
            if isinstance(node, Reduce) and (family := self.step.families[node.family]).offloaded_from
            if not can_run_on_device(body_of([], [node], node.domain), family)
        }

    def _inputs(self, node: Node) -> tuple[Node, ...]:
        return node.args + self.conditions.get(node, ()) if isinstance(node, Call) else node.args

    def _late(self, reductions: set[Node]) -> set[Node]:
        """Nothing, if some bucket would have to wait for all the others, or a rule might fail after a write."""
        late: set[Node] = set()
        for node in self.nodes:
            is_by_bucket = node in reductions or (isinstance(node, Call) and node.in_buckets)
            if is_by_bucket or not late.isdisjoint(self._inputs(node)):
                late.add(node)
        calls = [node for node in late if isinstance(node, Call) and node.stage]
        writes = [node for node in self.step.writes if not isinstance(node.target, Metric)]
        needed = reachable([*writes, *calls, *(node for node in late if isinstance(node, Reduce))], self._inputs)
        spans_members = any(node.family == SHARED and node in late for node in needed)
        return late if all(call.in_buckets for call in calls) and not spans_members else set()

    def _levels(self) -> tuple[dict[Node, int], int]:
        """The first round that can use each node, and the round that writes."""
        state_writes = [node for node in self.step.writes if not isinstance(node.args[0], Metric)]
        waits = [node.args[0] for node in self.nodes if isinstance(node, Reduce)]
        waited_for = set(reachable([*state_writes, *waits, *(node for node in self.nodes if isinstance(node, Call))]))

        def assign(metrics_level: int, streamed_level: int) -> dict[Node, int]:
            levels: dict[Node, int] = {}
            for node in self.nodes:
                level = max((levels[arg] for arg in self._inputs(node)), default=0)
                if node in self.late:
                    level = max(level, streamed_level)
                if isinstance(node, Reduce) and node not in waited_for:
                    level = max(level, metrics_level)
                levels[node] = level + (isinstance(node, Reduce | Total | CallResult))
            return levels

        earliest = assign(0, 0)
        # Streaming starts once all that spans the members, and every other call, is done.
        early = [earliest[node] + isinstance(node, Call) for node in waited_for - self.late]
        streamed_level = max(early, default=0)
        earliest = assign(0, streamed_level)
        after_calls = [earliest[node] + 1 for node in self.nodes if isinstance(node, Call) and node.stage]
        write_level = max([0, *after_calls, *(earliest[node] for node in (*state_writes, *waits))])
        # Reductions that only metrics need ride along with the writes, which read those tensors anyway.
        return assign(write_level, streamed_level), write_level

    def _keep(self, nodes: Iterable[Node], level: int) -> None:
        """Have these values in memory by the end of a round."""
        for node in nodes:
            if node.is_opaque:
                self._keep(node.args if node.applies(Op.WHERE) else (), level)
            elif not isinstance(node, Stored):
                self.intermediates[node] = min(level, self.intermediates.get(node, level))

    def _keep_smaller_operands(self) -> None:
        """Keep a value that has fewer axes than a kernel that uses it, so that no element recomputes it."""

        def keep_operands(values: Iterable[Node], axes: Axes, level: int) -> None:
            if axes:
                self._keep(body_of([(value, value) for value in values], [], axes).loads, level)

        for (level, _, _, axes), work in self.work.items():
            keep_operands([value for _, value in work.stores] + [node.args[0] for node in work.reductions], axes, level)
        for size in range(max((len(node.axes) for node in self.intermediates), default=0), 0, -1):
            for node, level in list(self.intermediates.items()):
                if len(node.axes) == size:
                    keep_operands([node], node.axes, level)
        for node, level in self.intermediates.items():
            self.work[level, False, node.family, node.axes].stores.append((node, node))

    def _kernels(self, level: int) -> list[Kernel]:
        here = {key[1:]: work for key, work in self.work.items() if key[0] == level}
        scalars = {family: work for (_, family, axes), work in here.items() if not axes}
        kernels = self._scalar_kernels(scalars)
        # Small intermediates come before the kernels that read them, and small state after those that read it.
        for writes, family, axes in sorted(here, key=lambda key: (key[0], -len(key[2]) if key[0] else len(key[2]))):
            if axes:
                kernels += self._tile_kernels(family, axes, here[writes, family, axes])
        return kernels

    def _scalar_kernels(self, work: dict[int, _Work]) -> list[Kernel]:
        if len(work) <= _FAMILIES_IN_A_KERNEL:
            return _packed({family: body_of(own.stores, own.reductions, ()) for family, own in work.items()})
        # A total has a term for each family, so it would take quadratic work for each to compute it again.
        shared = work.pop(SHARED, _Work())
        own = {family: body_of(each.stores, each.reductions, (), loads_shared=True) for family, each in work.items()}
        loads = (node for body in own.values() for node in body.loads if node.family == SHARED)
        stores = list(
            dict.fromkeys([*shared.stores, *((node, node) for node in loads if not isinstance(node, Stored))])
        )
        return [*_packed({SHARED: body_of(stores, [], ())} if stores else {}), *_packed(own)]

    def _tile_kernels(self, family: int, axes: Axes, work: _Work) -> list[TileKernel]:
        loops, by_rows = _loop_shapes(axes, work), None
        if body_of(work.stores, work.reductions, axes).block_sizes:
            is_one_row = self.step.families[family].is_flat or len(axes) == 1
            by_rows = LoopShape((), (), axes) if is_one_row else LoopShape((), axes[:1], axes[1:])
            # Any loop can read a block's number, but only this one can make it.
            loops = {loop: reductions for loop, reductions in loops.items() if reductions}
            if work.stores or not loops:
                loops[by_rows] = loops.pop(by_rows, [])
        shares = {loop: _Work(reductions=reductions) for loop, reductions in loops.items()}
        last = next(reversed(shares.values()))
        last.stores = work.stores
        last.reductions += [node for node in work.reductions if not node.axes]
        kernels = []
        for loop, share in shares.items():
            stores = [store for store in share.stores if self._is_written_when_absent(*store)]
            absent = body_of(
                stores, [node for node in share.reductions if node in self.needed], axes, self.without_gradient
            )
            body = body_of(share.stores, share.reductions, axes)
            kernels.append(TileKernel(family, loop, body, absent, max(body.block_sizes, default=0) * (loop == by_rows)))
        return kernels

    def _is_written_when_absent(self, target: Node, value: Node) -> bool:
        return value in self.needed if target is value else self.without_gradient(value) is not target

    def _without_gradient(self, node: Node) -> Node:
        """What `node` comes to for a member with no gradient, as far as selections decide it."""
        if isinstance(node, HasGradient) or isinstance(node.whole, Gradient):
            return node.graph.constant(0, torch.float32 if node.dtype.itemsize == 2 else node.dtype)
        if node.applies(Op.AND) and node.dtype == torch.bool:
            return next((arg for arg in map(self.without_gradient, node.args) if arg.equals(0)), node)
        if node.applies(Op.WHERE) and self.without_gradient(node.args[0]).equals(0):
            return self.without_gradient(node.args[2])
        return node

    def _needed_when_absent(self) -> set[Node]:
        def arguments(node: Node) -> tuple[Node, ...]:
            simpler = self.without_gradient(node)
            return node.args if simpler is node else (simpler,)

        # Totals are roots: members that have gradients may need one that this member's own writes do not.
        roots = [*self.step.writes, *(node for node in self.nodes if isinstance(node, Total))]
        return set(reachable(roots, arguments))


def _packed(scalars: dict[int, Body]) -> list[Kernel]:
    if len(scalars) <= _FAMILIES_IN_A_KERNEL:
        return [ScalarKernel(scalars)] if scalars else []
    return [ScalarKernel({family: body}) for family, body in scalars.items()]


def _loop_shapes(axes: Axes, work: _Work) -> dict[LoopShape, list[Reduction]]:
    """The loops that the reductions over only some axes need. A row and a column reduction can share one."""
    loops: dict[LoopShape, list[Reduction]] = {}
    for node in sorted((node for node in work.reductions if node.axes), key=lambda node: axes[-1] not in node.axes):
        over = tuple(axis for axis in axes if axis not in node.axes)
        before, after = axes[: axes.index(over[0])], axes[axes.index(over[-1]) + 1 :]
        loop = LoopShape(before, over, after) if after else LoopShape((), before, over)
        loop = loop if after else next((known for known in loops if known.columns == over), loop)
        loops.setdefault(loop, []).append(node)
    if loops:
        return loops
    loads = body_of(work.stores, work.reductions, axes).loads
    runs: list[Axes] = [(), (), ()]
    for axis in axes:
        if runs[-1] and all((axis in node.axes) == (runs[-1][-1] in node.axes) for node in loads):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return {LoopShape(sum(runs[:-2], ()), runs[-2], runs[-1]): []}
