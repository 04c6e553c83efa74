"""The memory of a plan: scalars, small intermediates, and the one table that changes from step to step."""

import array
import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import is_indirect
from gradtx.compiler.ir.graph import N
from gradtx.compiler.ir.nodes import (
    SHARED,
    CallResult,
    Count,
    External,
    GivenScalar,
    HasGradient,
    MemberFact,
    Metric,
    Node,
    PerMember,
    Reduction,
    Stored,
)
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.ir.step import StepGraph
from gradtx.compiler.planning.planner import Plan, bodies
from gradtx.core.axes import Axes, Shape
from gradtx.core.blocks import shape_of_blocks
from gradtx.core.devices import HOST, is_capturing, moved, pinned, traits
from gradtx.core.numerics import wide_dtype
from gradtx.tensors.facts import FACTS
from gradtx.tensors.memory import address, contiguous_strides


@dataclass
class Geometry:
    """The members of one family."""

    extents: list[tuple[int, ...]]  # On this rank.
    whole_extents: list[tuple[int, ...]]
    groups: list[int]


def geometry_of(step: StepGraph, groups: int) -> list[Geometry]:
    """For each family. The shared one's scalars follow those of the last param group."""
    shared = step.families[SHARED].sizes
    geometry = [Geometry([shared], [shared], [groups])]
    for family in step.families[1:]:
        members = [step.members[position] for position in family.members]
        shapes = [[member.param.local_shape for member in members], [member.param.shape for member in members]]
        if family.is_flat:
            shapes = [[(*[1] * (len(family.sizes) - 1), math.prod(shape)) for shape in each] for each in shapes]
        geometry.append(Geometry(shapes[0], shapes[1], [member.group for member in members]))
    return geometry


class Workspace:
    """Holds every operand of a plan's kernels.

    A scalar operand is one array with an element for each member. Any other is a list of tensors, whose addresses
    stand in the table. The table also holds the hyperparameters and says which members have gradients, so a step
    uploads it and nothing else.
    """

    def __init__(self, plan: Plan, geometry: list[Geometry], device: torch.device) -> None:
        self.plan, self.geometry, self.device, self.row = plan, geometry, device, plan.step.group_width
        given_scalars = self.row * geometry[SHARED].groups[0] + plan.step.shared_width
        self.extents = [each.extents for each in geometry]
        self.kept: list[Tensor] = []  # A back end's own tables, of which kernels have only the addresses.
        touched: list[Sequence[Node]] = [
            [*body.loads, *(target for target, _ in body.stores)] for kernel in plan.kernels for body in bodies(kernel)
        ]
        touched += [
            *(each.reductions for each in plan.rounds),
            *(call.args for call in plan.calls),
            *plan.conditions.values(),
        ]
        on_device = (body for each in plan.rounds for kernel in each.on_device for body in bodies(kernel))
        touched += [[node for node in body.loads if not node.axes] for body in on_device]
        touched += [[arg for store in plan.opaque_stores for arg in store]]
        self.nodes = _without_opaque([node.whole for nodes in touched for node in nodes])

        self.node_set = set(self.nodes)
        # A number stands for a family's flags. What the caller's tensors decide comes first, to be filled in one go.
        self.given: list[Node | int] = [
            *range(len(geometry)),
            *(node for node in self.nodes if isinstance(node, External)),
        ]
        sections = [*self.given, *(node for node in self.nodes if is_indirect(node) and not isinstance(node, External))]
        lengths = [len(self.extents[each if isinstance(each, int) else each.family]) for each in sections]
        starts = list(itertools.accumulate(lengths, initial=given_scalars))
        self._spans = {each: slice(start, start + n) for each, start, n in zip(sections, starts, lengths, strict=False)}
        self._host = array.array("q", bytes(8 * starts[-1]))
        self.wide, self._has_streams = wide_dtype(device), traits(device).has_streams
        self._host_scalars = memoryview(self._host).cast("B").cast("d" if self.wide == torch.float64 else "f")
        self._host_table = torch.frombuffer(self._host, dtype=torch.int64)
        self.table = self._host_table if device == HOST else torch.empty_like(self._host_table, device=device)
        self._host_given = self._host_table[given_scalars : starts[len(self.given)]]
        self.given_scalars = self.table[:given_scalars].view(self.wide)[:given_scalars]
        self._device_scalars: list[tuple[int, Tensor]] = []
        self._spare = pinned(self._host_table) if self._has_streams else None
        self._captured: list[Tensor] = []

        self._row_starts = [self.upload([self.row * group for group in each.groups], torch.int64) for each in geometry]
        self.tensors: dict[Node, list[Tensor]] = {}
        self._nothing = torch.empty(0, device=device)
        self.scalars: dict[Node, Tensor] = {}
        self._allocate()

    def sizes(self, family: int, axes: Axes) -> list[int]:
        return [math.prod(extent[axis] for axis in axes) for extent in self.extents[family]]

    def shape(self, node: Node, member: int) -> Shape:
        """Of an operand as it lies in memory."""
        shape = tuple(self.extents[node.family][member][axis] for axis in node.axes)
        if not node.shared_by:
            return shape
        is_flat = self.plan.step.families[node.family].is_flat
        return shape_of_blocks((math.prod(shape),) if is_flat else shape, node.shared_by)

    def upload(self, values: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return moved(torch.tensor(values, dtype=dtype, device=HOST), self.device)

    def address(self, section: Node | int) -> int:
        """Where a kernel finds an operand, or a family's flags for having a gradient."""
        if section in self._spans:
            return address(self.table) + 8 * self._spans[section].start
        assert isinstance(section, Node)
        if isinstance(section, GivenScalar):
            return address(self.read(section, 0) if section.family == SHARED else self.given_scalars[section.position])
        return address(self.scalars[section])

    def bind(self, node: Node, tensors: Sequence[Tensor]) -> None:
        """Point an operand at a tensor for each member. Each must be laid out as the kernels expect."""
        self.tensors[node] = list(tensors)
        self._write(node, map(address, tensors))

    def bind_some(self, node: Node, tensors: dict[int, Tensor]) -> None:
        """The same for some members. Kernels do not follow the others' addresses."""
        if node not in self.tensors:
            self.tensors[node] = [self._nothing] * len(self.extents[node.family])
        for member, tensor in tensors.items():
            self.redirect(node, member, tensor)

    def unbind(self, node: Node, members: Iterable[int]) -> None:
        for member in members:
            self.tensors[node][member] = self._nothing

    def fill_given(self, addresses: Tensor, sources: Tensor) -> None:
        """Fill the sections in `given` from these positions of `addresses`."""
        torch.index_select(addresses, 0, sources, out=self._host_given)

    def redirect(self, node: Node, member: int, tensor: Tensor, first: int = 0) -> None:
        """Put another tensor in one member's place. It may hold only a run of the elements, from `first` on."""
        self._host[self._spans[node].start + member] = address(tensor) - first * tensor.itemsize
        if node in self.tensors:
            self.tensors[node][member] = tensor

    def has_gradient(self, family: int, member: int) -> bool:
        return bool(self._host[self._spans[family].start + member])

    def set_has_gradient(self, family: int, flags: list[bool]) -> None:
        self._write(family, flags)

    def _write(self, section: Node | int, values: Iterable[int]) -> None:
        span = self._spans[section]
        struct.pack_into(f"{span.stop - span.start}q", self._host, 8 * span.start, *values)

    def set_scalars(self, given_scalars: Sequence[float | Tensor]) -> None:
        self._device_scalars = []
        for position, number in enumerate(given_scalars):
            if isinstance(number, Tensor) and not number.is_cpu:
                self._device_scalars.append((position, moved(number.reshape(()), self.device)))
            else:
                self._host_scalars[position] = float(number)

    def send(self) -> None:
        """Bring the device's table up to date, without waiting for the device."""
        if self._has_streams:
            self.table.copy_(self._pinned_table(), non_blocking=True)
        elif self.table is not self._host_table:
            self.table.copy_(self._host_table)
        for position, number in self._device_scalars:
            self.given_scalars[position].copy_(number)

    def release(self, nodes: Iterable[Node]) -> None:
        """Let go of a step's tensors."""
        self._device_scalars = []
        for node in nodes:
            self.tensors.pop(node, None)

    def _pinned_table(self) -> Tensor:
        """A copy of the table that nothing will overwrite while the device may still read it."""
        if not is_capturing(self.device):
            if self._spare is None:
                self._spare = pinned(self._host_table)
            return pinned(self._host_table)
        # A graph reads the buffer at every replay. Allocating during a capture may be refused, so one was set aside.
        self._captured.append(pinned(self._host_table) if self._spare is None else self._spare.copy_(self._host_table))
        self._spare = None
        return self._captured[-1]

    def member_scalars(self, node: Node) -> Tensor:
        """The values of a scalar operand, one for each member."""
        if isinstance(node, HasGradient):
            return self.table[self._spans[node.family]] != 0
        if isinstance(node, GivenScalar):
            return self.given_scalars[node.position :][self._row_starts[node.family]]
        if isinstance(node.whole, External):
            return torch.stack(self.read_each(node, range(len(self.extents[node.family])), ()))
        return self.scalars[node]

    def read(self, node: Node, member: int) -> Tensor:
        """One member's part of an operand, in the order of its memory."""
        member = 0 if node.family == SHARED else member
        if isinstance(node, HasGradient):
            return self.table[self._spans[node.family]][member] != 0
        if isinstance(node, GivenScalar):
            return self.given_scalars[self.row * self.geometry[node.family].groups[member] + node.position]
        if not is_indirect(node):
            return self.scalars[node][member]
        return self.read_each(node, [member], self.shape(node, member))[0]

    def read_each(self, node: Node, members: Iterable[int], shape: Shape) -> list[Tensor]:
        """The same for several members of one size, in any shape that has it. The operand must have addresses."""
        tensors, (outer, offset, stride) = self.tensors[node.whole], node.part
        strides = [each * stride for each in contiguous_strides(shape)]
        start, is_shared = outer * math.prod(shape) * stride + offset, node.family == SHARED
        own = (tensors[0 if is_shared else member] for member in members)
        return [each.as_strided(shape, strides, each.storage_offset() + start) for each in own]

    def _allocate(self) -> None:
        reductions = [node for node in self.nodes if isinstance(node, Reduction)]
        # One buffer for all reductions lets a single collective carry any of them.
        self.reduced, self.reduced_starts = self._side_by_side(reductions, self.wide)
        metrics = [node for node in self.nodes if isinstance(node, Metric)]
        self.metrics, self.metric_starts = self._side_by_side(metrics, metrics[0].dtype if metrics else self.wide)
        for node in self.nodes:
            geometry = self.geometry[node.family]
            if isinstance(node, Count):
                counts = [math.prod(extent[axis] for axis in node.counted) for extent in geometry.whole_extents]
                self.scalars[node] = self.upload(counts, node.dtype)
            elif isinstance(node, MemberFact):
                facts = [FACTS[node.fact](each, node.axis) for each in self.plan.step.members_of(node.family)]
                count = len(geometry.extents)  # The self-test has other members than the plan.
                self.scalars[node] = self.upload((facts + [0] * count)[:count], node.dtype)
            elif isinstance(node, PerMember):
                self.scalars[node] = self.upload(node.values[: len(geometry.extents)], node.dtype)
            elif (isinstance(node, CallResult) and not node.axes) or (
                not isinstance(node, Stored | Metric) and not self.is_tensor_sized(node)
            ):
                self._side_by_side([node], node.dtype)

    def is_tensor_sized(self, node: Node) -> bool:
        """Such an intermediate exists only to be passed to torch, and only during a step."""
        return node.family != SHARED and 0 < len(node.axes) == len(self.extents[node.family][0])

    def _side_by_side(self, nodes: list[N], dtype: torch.dtype) -> tuple[Tensor, dict[N, int]]:
        """Allocate `nodes` side by side, and a spare zero. Return the buffer and where each node starts."""
        sizes = [self.sizes(node.family, node.axes) for node in nodes]
        buffer = torch.zeros(sum(map(sum, sizes)) + 1, dtype=dtype, device=self.device)
        starts = dict(zip(nodes, itertools.accumulate(map(sum, sizes), initial=0), strict=False))
        for node, each in zip(nodes, sizes, strict=True):
            part = buffer[starts[node] : starts[node] + sum(each)]
            if is_indirect(node):
                self.bind(node, part.split(each))
            else:
                self.scalars[node] = part
        return buffer, starts


def _without_opaque(nodes: list[Node]) -> list[Node]:
    """The operands among `nodes`, and the conditions on which opaque tensors are chosen."""
    found: dict[Node, None] = {}
    for node in nodes:
        if not node.is_opaque:
            found[node] = None
        elif node.applies(Op.WHERE):
            found |= dict.fromkeys(_without_opaque(list(node.args)))
    return list(found)
