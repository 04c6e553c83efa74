"""Runs a planned step on real tensors, in place."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.compiler.ir.graph import SHARED, Node
from gradtx.compiler.planning.planner import Pass, Plan, TileKernel
from gradtx.compiler.runtime.backend import Backend, Launch
from gradtx.compiler.runtime.fallbacks import Fallbacks
from gradtx.compiler.runtime.operands import (
    Column,
    GradientColumn,
    Gradients,
    Strides,
    contiguous_strides,
    is_dense,
    plain,
)
from gradtx.compiler.runtime.workspace import Geometry, Workspace
from gradtx.compiler.tracing.families import Member
from gradtx.compiler.tracing.recorder import full_labels
from gradtx.compiler.tracing.tracer import GRAD, PARAM
from gradtx.core.engine import State
from gradtx.tensors.sharding import Shards, all_reduce


class Runner:
    """A plan, bound to members of given shapes, dtypes and strides. `bind` follows them when only their memory moves.

    The numbers of a step are a row of hyperparameters for each group, a row for the shared rules, and the inputs.
    """

    def __init__(
        self, plan: Plan, backend: Backend, members: list[Member], shared: State, row: int, groups: int, inputs: int
    ) -> None:
        self.plan, self.backend, self.members, self.shared = plan, backend, members, shared
        self.device = members[0].param.device
        families = plan.trace.families
        self._shapes = [[families[SHARED].sizes], *self._by_family(lambda member: tuple(plain(member.param).shape))]
        self._shards = [[None], *self._by_family(lambda member: Shards.of(member.name, member.param))]
        geometry = [Geometry(self._shapes[SHARED], self._shapes[SHARED], [groups])]
        for index, family in enumerate(families[1:], 1):
            own = [members[position] for position in family.members]
            extents, whole = self._shapes[index], [member.shape for member in own]
            if family.is_flat:
                extents, whole = (_as_vectors(shapes, len(family.sizes)) for shapes in (extents, whole))
            geometry.append(Geometry(extents, whole, [member.group for member in own]))
        self.workspace = Workspace(plan, geometry, self.device, row, row * (groups + 1) + inputs)
        self._fallbacks = Fallbacks(self.workspace, self._shapes, self._shards, self._owner)
        self._externals = [node for node in self.workspace.nodes if node.op == "external"]
        self._follows_params = [self._ignores_order(index) for index in range(len(families))]
        self._orders = [self._order(index) for index in range(len(families))]
        self._stores = {write.args[0]: write.args[1] for write in plan.trace.writes}
        self.grad_columns = [
            GradientColumn(self.workspace, node, families[node.family].members, self._orders[node.family])
            for node in self._externals
            if node.attr == GRAD
        ]
        self.collectives = 0
        launches = backend.launches(self.workspace)
        self.launch_count = len(launches)
        by_pass = [self._pass_actions(each, launches) for each in plan.passes]
        # As soon as nothing can raise any more, while the tensors' headers are still in the processor's cache.
        safe = max((index for index, each in enumerate(plan.passes, 1) if each.has_fallback), default=0)
        by_pass.insert(safe, [self._bump_versions])
        self._actions = [action for actions in by_pass for action in actions]
        self.bind(members, shared)

    def bind(self, members: list[Member], shared: State) -> None:
        self.members, self.shared = members, shared
        self._pattern: object = None
        self.columns = []
        for node in self._externals:
            if node.attr != GRAD:
                owners = [self._owner(node, member) for member in range(len(self._shapes[node.family]))]
                follows = self._follows_params[node.family] and self.workspace.is_tensor_sized(node)
                self.columns.append(
                    Column(self.workspace, node, owners, self._orders[node.family] if follows else None)
                )
        self._copied = [column for column in self.columns if column.copied]
        self._written = [
            (column, self.plan.without_gradient(self._stores[column.node]) is not column.node)
            for column in self.columns
            if column.node in self._stores
        ]

    def metric_positions(self) -> dict[str, int]:
        """Where each metric stands in the tensor that `step` returns. Its last element is a zero."""
        positions = {}
        for node, start in self.workspace.metric_starts.items():
            if node.family == SHARED:
                positions[node.attr] = start
                continue
            for position, member in enumerate(self.plan.trace.families[node.family].members, start):
                positions[node.attr.replace("{}", self.members[member].name, 1)] = position
        return positions

    def step(self, grads: Gradients, numbers: Sequence[float | Tensor]) -> Tensor:
        """Take a step and return the metrics."""
        if self.device.type != "cuda":
            return self._step(grads, numbers)
        with torch.cuda.device(self.device):
            return self._step(grads, numbers)

    def _step(self, grads: Gradients, numbers: Sequence[float | Tensor]) -> Tensor:
        workspace = self.workspace
        try:
            if grads.pattern is not self._pattern:
                self._inspect(grads)
            for grad_column in self.grad_columns:
                grad_column.bind(grads)
            for column in self._copied:
                column.copy_in()
            workspace.set_numbers(numbers)
            workspace.send()
            for action in self._actions:
                action()
            for old, new in self._fallbacks.boxed_writes():
                old.copy_(new)
            for column, is_written in self._written_members() if self._copied else ():
                column.copy_out(is_written)
            return workspace.metrics.clone()
        finally:
            self._fallbacks.release()
            for column in self._copied:
                column.release()
            for grad_column in self.grad_columns:
                grad_column.release()

    def _written_members(self) -> list[tuple[Column, list[bool]]]:
        present = self.workspace.present
        return [
            (column, [True] * len(column.owners) if when_absent else present[column.node.family])
            for column, when_absent in self._written
        ]

    def _bump_versions(self) -> None:
        """Autograd must still notice a graph that used the old values."""
        torch.autograd.graph.increment_version(self._changing)

    def _inspect(self, grads: Gradients) -> None:
        """Work out what depends only on which members have gradients, and on their strides."""
        self._pattern = None
        for index, family in enumerate(self.plan.trace.families[1:], 1):
            self.workspace.set_present(index, [grads.tensors[position] is not None for position in family.members])
        for grad_column in self.grad_columns:
            grad_column.inspect(grads)
        self._changing: list[Tensor] = []
        for column, is_written in self._written_members():
            for tensors in column.versioned:
                self._changing += itertools.compress(tensors, is_written)
        self._pattern = grads.pattern

    def _pass_actions(self, each: Pass, launches: dict[Any, Launch]) -> list[Launch]:
        actions: list[Launch] = []
        if temporaries := self._fallbacks.temporaries(each):
            actions += [partial(self._fallbacks.allocate, temporaries), self.workspace.send]
        actions += [launches[step] for step in (*each.kernels, each) if step in launches]
        actions += self._collectives(each)
        actions += [partial(self._fallbacks.call, call) for call in each.calls]
        if each.has_fallback:
            actions.append(self.workspace.send)
        return actions

    def _collectives(self, each: Pass) -> list[Launch]:
        """One all-reduce for each group of ranks, over every reduction of the pass that its shards split."""
        positions: dict[dist.ProcessGroup, dict[str, list[int]]] = {}
        for node in each.reductions:
            if node.op != "reduce" or not any(self._shards[node.family]):
                continue
            is_flat = self.plan.trace.families[node.family].is_flat
            over = None if is_flat else [axis for axis in node.attr[1] if axis not in node.axes]
            start = self.workspace.reduced_starts[node]
            for shards, size in zip(
                self._shards[node.family], self.workspace.sizes(node.family, node.axes), strict=True
            ):
                for group in shards.groups(over) if shards else ():
                    positions.setdefault(group, {"sum": [], "max": []})[node.attr[0]] += range(start, start + size)
                start += size
        self.collectives += len(positions)
        return [
            partial(
                self._all_reduce, group, *(self.workspace.upload(where, torch.int64) for where in by_operation.values())
            )
            for group, by_operation in positions.items()
        ]

    def _all_reduce(self, group: dist.ProcessGroup, sums: Tensor, maxima: Tensor) -> None:
        reduced = self.workspace.reduced
        reduced[sums], reduced[maxima] = all_reduce(group, reduced[sums], reduced[maxima])

    def _by_family(self, describe: Callable[[Member], Any]) -> list[list[Any]]:
        return [
            [describe(self.members[position]) for position in family.members] for family in self.plan.trace.families[1:]
        ]

    def _owner(self, node: Node, member: int) -> Tensor:
        if node.family == SHARED:
            return self.shared[node.attr[0]][node.attr[1]]
        own = self.members[self.plan.trace.families[node.family].members[member]]
        return own.param if node.attr == PARAM else own.state[node.attr[0]][node.attr[1]]

    def _ignores_order(self, index: int) -> bool:
        """Whether a family's elements may lie in memory in any order, if all of a member's tensors share it."""
        family = self.plan.trace.families[index]
        tiles = [kernel for kernel in self.plan.kernels if isinstance(kernel, TileKernel) and kernel.family == index]
        return (
            family.is_flat
            and all(entry.labels in ((), full_labels(len(family.sizes))) for entry in family.entries)
            and not any(call.family == index for call in self.plan.calls)
            and not any(node.op == "index" for kernel in tiles for node, _ in kernel.body.computed)
        )

    def _order(self, index: int) -> list[Strides]:
        """The strides that each member's tensors must share."""
        if not self._follows_params[index]:
            return [contiguous_strides(shape) for shape in self._shapes[index]]
        family = self.plan.trace.families[index]
        params = [plain(self.members[position].param) for position in family.members]
        return [param.stride() if is_dense(param) else contiguous_strides(param.shape) for param in params]


def _as_vectors(shapes: list[tuple[int, ...]], rank: int) -> list[tuple[int, ...]]:
    return [(*[1] * (rank - 1), torch.Size(shape).numel()) for shape in shapes]
