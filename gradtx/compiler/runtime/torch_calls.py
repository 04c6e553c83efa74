"""Runs the stages that are not fused through torch, between the kernels, on whole tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import (
    SHARED,
    Call,
    CallResult,
    Node,
    Parameter,
    StateEntry,
    Stored,
)
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.planner import Round, bodies
from gradtx.compiler.runtime.operands import Operands
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.axes import Axes, DimAxes, axes_of, full_dims, shape_of
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.gathering import Piece, gather
from gradtx.tensors.memory import is_addressed, is_freed, materialized
from gradtx.tensors.parameters import TrackedParam
from gradtx.tensors.sharding import Shards

_GATHERED_ELEMENTS = 1 << 24  # Sharded members are gathered together, up to this size.


class TorchCalls:
    def __init__(self, workspace: Workspace, operands: Operands, collectives: Collectives) -> None:
        self.workspace, self.plan, self._operands, self._collectives = workspace, workspace.plan, operands, collectives
        self.written: Sequence[Tensor] = ()  # During a step.
        self._batches = {call: self._batches_of(call.family) for call in self.plan.calls}
        self._results = {
            call: [node for node in workspace.nodes if isinstance(node, CallResult) and node.args[0] is call]
            for call in self.plan.calls
        }
        self._outputs: dict[tuple[Node, int], list[Tensor | None]] = {}
        self._bound: list[Node] = []
        self._nothing = torch.empty(0, device=workspace.device)

    @property
    def gathers(self) -> int:
        """The collectives that gathering takes in a step."""
        return sum(
            len(shards.mesh_dims(None))
            for call, batches in self._batches.items()
            for batch in batches
            if any(self._sharded_arguments(call, member) for member in batch)
            and (shards := self._member(call.family, batch[0]).shards)
        )

    def temporaries(self, each: Round) -> list[Node]:
        targets = {target: None for kernel in each.kernels for body in bodies(kernel) for target, _ in body.stores}
        return [node for node in targets if not isinstance(node, Stored) and self.workspace.is_tensor_sized(node)]

    def allocate(self, nodes: list[Node]) -> None:
        for node in nodes:
            sizes = self.workspace.sizes(node.family, node.axes)
            needed = [size * self._runs(node, member) for member, size in enumerate(sizes)]
            self._bind(node, [self._nothing.new_empty(size, dtype=node.dtype) for size in needed])

    def call(self, call: Call) -> None:
        results = {node: [self._nothing] * len(self.workspace.extents[call.family]) for node in self._results[call]}
        for batch in self._batches[call]:
            gathered = self._gather(call, batch)
            for member in (member for member in batch if self._runs(call, member)):
                outputs = self._call_on(call, member, gathered)
                for node, tensors in results.items():
                    if node.axes:
                        tensors[member] = self._own_part(
                            call, member, outputs[node.position], call.outputs[node.position] or ()
                        )
                    else:
                        self.workspace.scalars[node][member].copy_(outputs[node.position].reshape(()))
        for node, tensors in results.items():
            if node.axes:
                self._bind(node, tensors)

    def _call_on(self, call: Call, member: int, gathered: dict[tuple[Node, int], Tensor | None]) -> list[Tensor]:
        inputs = [
            self._input(arg, dims, call.family, member, gathered.get((arg, member)))
            for arg, dims in zip(call.args, call.inputs, strict=True)
        ]
        outputs: list[Tensor] = call.function(inputs, self.workspace.device)
        for each in map(materialized, outputs):
            if not is_addressed(each) or is_freed(each):
                raise ValueError(f"{call.stage} returned a tensor that has no dense memory of its own.")
        # A result may be a view of a parameter or of state, which the kernels are about to change.
        changing = {
            each.untyped_storage()
            for each, arg in zip(inputs, call.args, strict=True)
            if isinstance(arg, Parameter | StateEntry)
        }
        outputs = [each.clone() if each.untyped_storage() in changing else each for each in map(materialized, outputs)]
        self._outputs[call, member] = [
            each if dims is None else None for each, dims in zip(outputs, call.outputs, strict=True)
        ]
        return outputs

    def _batches_of(self, family: int) -> list[list[int]]:
        """The members in the order in which they run. Those of one batch are gathered together."""
        batches: list[list[int]] = []
        last_kind, elements = None, 0
        for position in range(len(self.workspace.extents[family])):
            shards = self._member(family, position).shards if family != SHARED else None
            kind, size = shards and (shards.mesh, shards.mesh_dims(None)), math.prod(shards.shape) if shards else 0
            if not batches or kind != last_kind or elements + size > _GATHERED_ELEMENTS:
                batches.append([])
                last_kind, elements = kind, 0
            batches[-1].append(position)
            elements += size
        return batches

    def _gather(self, call: Call, batch: list[int]) -> dict[tuple[Node, int], Tensor | None]:
        """Members with no gradient take part too, or ranks that disagree about that would wait for each other."""
        pieces = {}
        for member in batch:
            for arg, shards, axes in self._sharded_arguments(call, member):
                shape = [self._member(call.family, member).param.local_shape[axis] for axis in axes]
                part = self.workspace.read(arg, member).view(shape) if self._runs(call, member) else None
                pieces[arg, member] = Piece(shards, axes, arg.dtype, part)
        wholes = gather(self._collectives, list(pieces.values()), self.workspace.device) if pieces else []
        return dict(zip(pieces, wholes, strict=True))

    def _sharded_arguments(self, call: Call, member: int) -> list[tuple[Node, Shards, Axes]]:
        if call.family == SHARED or (shards := self._member(call.family, member).shards) is None:
            return []
        spans = [axes_of(self._own_dims(dims or (), call.family, member)) for dims in call.inputs]
        return [(arg, shards, axes) for arg, axes in zip(call.args, spans, strict=True) if shards.mesh_dims(axes)]

    def _own_part(self, call: Call, member: int, output: Tensor, dims: DimAxes) -> Tensor:
        if call.family != SHARED and (shards := self._member(call.family, member).shards):
            axes = axes_of(self._own_dims(dims, call.family, member))
            # A view would keep the whole alive.
            part = shards.part(output.reshape([shards.shape[axis] for axis in axes]), axes)
            output = part.clone(memory_format=torch.contiguous_format)
        return output.contiguous()

    def opaque_writes(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs of a state entry that no kernel can write, and its new value."""
        writes = []
        for target, value in self.plan.opaque_stores:
            for member in range(len(self.workspace.extents[target.family])):
                old, new = self._owner(target, member), self._opaque(value, target.family, member)
                if new is not old:
                    writes.append((old, new.clone()))
        return writes

    def release(self) -> None:
        self._outputs.clear()
        self.written = ()
        while self._bound:
            self.workspace.tensors.pop(self._bound.pop(), None)

    def _runs(self, node: Node, member: int) -> bool:
        return self.workspace.has_gradient(node.family, member) or node in self.plan.needed_when_absent

    def _bind(self, node: Node, tensors: list[Tensor]) -> None:
        self._bound.append(node)
        self.workspace.bind(node, tensors)

    def _member(self, family: int, member: int) -> TrackedParam:
        return self.plan.step.members[self.plan.step.families[family].members[member]]

    def _owner(self, node: Node, member: int) -> Tensor:
        return self.written[self._operands.spec(node, member).position]

    def _shape(self, family: int, member: int) -> tuple[int, ...]:
        return self.plan.step.families[SHARED].sizes if family == SHARED else self._member(family, member).param.shape

    def _own_dims(self, dims: DimAxes, family: int, member: int) -> DimAxes:
        """A flat family was traced at one rank, but its members have their own."""
        is_flat = self.plan.step.families[family].is_flat
        return full_dims(len(self._shape(family, member))) if is_flat and dims else dims

    def _input(self, node: Node, dims: DimAxes | None, family: int, member: int, gathered: Tensor | None) -> Tensor:
        if dims is None:
            return self._opaque(node, family, member)
        tensor = self.workspace.read(node, member) if gathered is None else gathered
        return tensor.view(shape_of(self._own_dims(dims, family, member), self._shape(family, member)))

    def _opaque(self, node: Node, family: int, member: int) -> Tensor:
        if not self.workspace.has_gradient(family, member):
            node = self.plan.without_gradient(node)
        own = 0 if node.family == SHARED else member
        if node.applies(Op.WHERE):
            new, old = (self._opaque(arg, family, member) for arg in node.args[1:])
            return torch.where(self.workspace.read(node.args[0], member), new, old)
        found = (
            self._outputs[node.args[0], own][node.position] if isinstance(node, CallResult) else self._owner(node, own)
        )
        assert found is not None
        return found
