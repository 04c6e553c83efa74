"""Hands the caller's tensors to the kernels: in place where their layout allows, and through a copy otherwise."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import (
    SHARED,
    External,
    Gradient,
    Index,
    InSlot,
    Node,
)
from gradtx.compiler.planning.planner import Plan, TileKernel
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.axes import full_dims
from gradtx.core.devices import HOST
from gradtx.tensors.memory import Strides, contiguous_strides, is_dense, nowhere, plain, same_order, with_strides
from gradtx.tensors.parameters import ParameterSet, StepTensors, TensorSpec, TrackedParam


class Operands:
    """Where the parameters, gradients and state of a plan stand among a step's tensors."""

    def __init__(self, workspace: Workspace, parameters: ParameterSet, needs_tensors: bool) -> None:
        """Unless something `needs_tensors`, the workspace gets only their addresses."""
        self.workspace, self.parameters, self._needs_tensors = workspace, parameters, needs_tensors
        plan = workspace.plan
        self._members = list(map(plan.step.members_of, range(len(plan.step.families))))
        self._externals = [node for node in workspace.given if isinstance(node, Node)]
        self._sources = _indices([position for each in workspace.given for position in self._address_positions(each)])

        follows_params = [_ignores_order(plan, family) for family in range(len(self._members))]
        self._strides: dict[Node, list[Strides]] = {}
        self._misfits: list[tuple[Node, int]] = []
        self._gradients: dict[int, tuple[Node, int]] = {}  # By their parameters' positions.
        for node in self._externals:
            follows = follows_params[node.family] and workspace.is_tensor_sized(node)
            specs = self.specs(node)
            self._strides[node] = [
                _order_of(member.param) if follows else contiguous_strides(spec.local_shape)
                for member, spec in zip(self._members[node.family], specs, strict=True)
            ]
            for member, (spec, strides) in enumerate(zip(specs, self._strides[node], strict=True)):
                if not same_order(spec.local_shape, spec.strides, strides):
                    self._misfits.append((node, member))
                if isinstance(node, Gradient):
                    self._gradients[spec.position] = node, member
        self._copied = self._misfits

        self._is_always_written: dict[Node, bool] = {}  # Or only when there is a gradient.
        for target, value in (write.args for write in plan.step.writes):
            if isinstance(target.whole, External) and not target.is_opaque:
                always = plan.without_gradient(value) is not target
                self._is_always_written[target.whole] = always or self._is_always_written.get(target.whole, False)
        self.version_pairs = _indices(
            [
                (spec.position, parameters.presence_position(None if always or node.family == SHARED else member))
                for node, always in self._is_always_written.items()
                for member, spec in zip(self._members[node.family], self.specs(node), strict=True)
            ]
        )

    def specs(self, node: Node) -> list[TensorSpec]:
        """For a gradient, those of the parameters."""
        return [_spec_of(node, member, self.parameters) for member in self._members[node.family]]

    def bind(self, tensors: StepTensors) -> list[tuple[Node, int, Tensor]]:
        """Point the workspace at this step's tensors. Return the copies, which must live until the step is over."""
        workspace = self.workspace
        workspace.fill_given(tensors.addresses, self._sources)
        for node in self._externals if self._needs_tensors else ():
            workspace.tensors[node] = [self._find(tensors, node, spec) for spec in self.specs(node)]
        odd = [self._gradients[position] for position in tensors.odd_strides if position in self._gradients]
        copies = []
        for node, member in dict.fromkeys(self._misfits + odd):
            tensor, strides = self._find(tensors, node, self.spec(node, member)), self._strides[node][member]
            if (not isinstance(node, Gradient) or workspace.has_gradient(node.family, member)) and not same_order(
                tensor.shape, tensor.stride(), strides
            ):
                copies.append((node, member, with_strides(tensor, strides)))
                workspace.redirect(*copies[-1])
        self._copied = [(node, member) for node, member, _ in copies]
        return copies

    def copy_back(self, tensors: StepTensors, copies: list[tuple[Node, int, Tensor]]) -> None:
        for node, member, copy in copies:
            if self.is_written(node, member):
                self._find(tensors, node, self.spec(node, member)).copy_(copy)

    def is_written(self, node: Node, member: int) -> bool:
        """In this step, unless a gate holds it."""
        always = self._is_always_written.get(node)
        return always or (always is not None and self.workspace.has_gradient(node.family, member))

    def release(self) -> None:
        self.workspace.release(self._externals)

    def copied_names(self) -> list[str]:
        """The parameters of which a tensor was copied for the last step."""
        return sorted(
            {self._members[node.family][member].name for node, member in self._copied if node.family != SHARED}
        )

    def spec(self, node: Node, member: int) -> TensorSpec:
        return _spec_of(node, self._members[node.family][member], self.parameters)

    def _find(self, tensors: StepTensors, node: Node, spec: TensorSpec) -> Tensor:
        tensor = (tensors.grads if isinstance(node, Gradient) else tensors.written)[spec.position]
        return nowhere(self.workspace.device).view(node.dtype)[:1] if tensor is None else plain(tensor)

    def _address_positions(self, section: Node | int) -> list[int]:
        parameters = self.parameters
        if isinstance(section, int):
            return [
                parameters.presence_position(None if section == SHARED else each) for each in self._members[section]
            ]
        if isinstance(section, Gradient):
            return list(map(parameters.gradient_position, self._members[section.family]))
        return [spec.position for spec in self.specs(section)]


def _spec_of(node: Node, member: TrackedParam, parameters: ParameterSet) -> TensorSpec:
    if not isinstance(node, InSlot):
        return member.param
    slots = parameters.shared if node.family == SHARED else member.slots
    return next(itertools.islice(slots.values(), node.position, None)).tensor


def _indices(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=HOST)


def _order_of(param: TensorSpec) -> Strides:
    return param.strides if is_dense(param.local_shape, param.strides) else contiguous_strides(param.local_shape)


def _ignores_order(plan: Plan, index: int) -> bool:
    """Whether a family's elements may lie in memory in any order, if all of a member's tensors share it."""
    family = plan.step.families[index]
    tiles = [kernel for kernel in plan.kernels if isinstance(kernel, TileKernel) and kernel.family == index]
    return (
        family.is_flat
        and all(spec.dims in ((), full_dims(len(family.sizes))) and not spec.block for _, spec in family.slots)
        and not any(call.family == index for call in plan.calls)
        and not any(isinstance(node, Index) for kernel in tiles for node, _ in kernel.body.computed)
    )
