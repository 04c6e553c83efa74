"""Runs the stages that are not fused through torch, between the kernels, on whole tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import SHARED, STORED, Node
from gradtx.compiler.planning.planner import Pass, bodies
from gradtx.compiler.runtime.operands import materialized
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.compiler.tracing.recorder import Labels, axes_of, full_labels, shape_of
from gradtx.compiler.tracing.tracer import GRAD
from gradtx.tensors.sharding import Shards, local


class Fallbacks:
    def __init__(
        self,
        workspace: Workspace,
        shapes: list[list[tuple[int, ...]]],
        shards: list[list[Shards | None]],
        owner: Callable[[Node, int], Tensor],
    ) -> None:
        """`shapes` are the members' own on this rank, and `owner` finds a member's parameter or state entry."""
        self.workspace, self.plan = workspace, workspace.plan
        self.shapes, self.shards, self.owner = shapes, shards, owner
        self._results = {
            call: [node for node in workspace.nodes if node.op == "result" and node.args[0] is call]
            for call in self.plan.calls
        }
        self._outputs: dict[tuple[Node, int], list[Tensor | None]] = {}
        self._bound: list[Node] = []
        self._nothing = torch.empty(0, device=workspace.device)

    def temporaries(self, each: Pass) -> list[Node]:
        targets = {target: None for kernel in each.kernels for body in bodies(kernel) for target, _ in body.stores}
        return [node for node in targets if node.op not in STORED and self.workspace.is_tensor_sized(node)]

    def allocate(self, nodes: list[Node]) -> None:
        for node in nodes:
            sizes = self.workspace.sizes(node.family, node.axes)
            needed = [size * self._runs(node, member) for member, size in enumerate(sizes)]
            self._bind(node, [self._nothing.new_empty(size, dtype=node.dtype) for size in needed])

    def call(self, call: Node) -> None:
        members = range(len(self.shapes[call.family]))
        results = {node: [self._nothing] * len(members) for node in self._results[call]}
        for member in (member for member in members if self._runs(call, member)):
            inputs = [
                self._input(arg, labels, call.family, member)
                for arg, labels in zip(call.args, call.attr.inputs, strict=True)
            ]
            outputs = call.attr.function(inputs, self.workspace.device)
            # A result may be a view of a parameter or of state, which the kernels are about to change.
            changing = {
                each.untyped_storage()
                for each, arg in zip(inputs, call.args, strict=True)
                if arg.op == "external" and arg.attr != GRAD
            }
            outputs = [each.clone() if materialized(each).untyped_storage() in changing else each for each in outputs]
            self._outputs[call, member] = [
                each if labels is None else None for each, labels in zip(outputs, call.attr.outputs, strict=True)
            ]
            for node, tensors in results.items():
                output, shards = outputs[node.attr], self.shards[call.family][member]
                if not node.axes:
                    self.workspace.scalars[node][member].copy_(output.reshape(()))
                    continue
                if shards:
                    output = local(
                        shards.distribute(output, self._labels(call.attr.outputs[node.attr], call.family, member))
                    )
                tensors[member] = materialized(output).contiguous()
        for node, tensors in results.items():
            if node.axes:
                self._bind(node, tensors)

    def boxed_writes(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs of a state entry that no kernel can write, and its new value."""
        writes = []
        for target, value in self.plan.boxed_stores:
            for member in range(len(self.shapes[target.family])):
                old, new = self.owner(target, member), self._boxed(value, target.family, member)
                if new is not old:
                    writes.append((old, new.clone()))
        return writes

    def release(self) -> None:
        self._outputs.clear()
        while self._bound:
            self.workspace.tensors.pop(self._bound.pop(), None)

    def _runs(self, node: Node, member: int) -> bool:
        return self.workspace.present[node.family][member] or node in self.plan.needed_when_absent

    def _bind(self, node: Node, tensors: list[Tensor]) -> None:
        self._bound.append(node)
        self.workspace.bind(node, tensors)

    def _labels(self, labels: Labels, family: int, member: int) -> Labels:
        """A flat family was traced at one rank, but its members have their own."""
        is_flat = self.plan.trace.families[family].is_flat
        return full_labels(len(self.shapes[family][member])) if is_flat and labels else labels

    def _input(self, node: Node, labels: Labels | None, family: int, member: int) -> Tensor:
        if labels is None:
            return self._boxed(node, family, member)
        labels = self._labels(labels, family, member)
        tensor = self.workspace.read(node, member).view(shape_of(labels, self.shapes[family][member]))
        shards = self.shards[family][member]
        return shards.gather(tensor, labels) if shards and axes_of(labels) else tensor

    def _boxed(self, node: Node, family: int, member: int) -> Tensor:
        if not self.workspace.present[family][member]:
            node = self.plan.without_gradient(node)
        own = 0 if node.family == SHARED else member
        if node.op == "where":
            new, old = (self._boxed(arg, family, member) for arg in node.args[1:])
            return torch.where(self.workspace.read(node.args[0], member), new, old)
        found = self.owner(node, own) if node.op == "external" else self._outputs[node.args[0], own][node.attr]
        assert found is not None
        return found
