"""Takes an offloaded step's early reductions, such as a global norm, on the device that has the gradients."""

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import SHARED, External, Gradient, Index
from gradtx.compiler.planning.planner import Plan, Round, bodies
from gradtx.compiler.runtime.backend import Backend
from gradtx.compiler.runtime.workspace import Geometry, Workspace
from gradtx.core import devices
from gradtx.tensors.memory import is_dense, nowhere
from gradtx.tensors.parameters import OnDevice


class Measurer:
    def __init__(self, plan: Plan, geometry: list[Geometry], backend: Backend, device: torch.device) -> None:
        """`plan` has the device's kernels alone, and a round for each of the host's."""
        self.plan, self._workspace = plan, Workspace(plan, geometry, device)
        self._launches = backend.launches(self._workspace)
        self._externals = [node for node in self._workspace.nodes if isinstance(node, External)]
        computed = [node for kernel in plan.kernels for body in bodies(kernel) for node, _ in body.computed]
        # Sums over one whole tensor do not depend on where its elements lie.
        self._is_in_any_order = {
            node: plan.step.families[node.family].is_flat
            and [each for each in self._externals if each.family == node.family] == [node]
            and not any(isinstance(each, Index) for each in computed)
            for node in self._externals
        }

    def run(self, each: Round, host: Workspace, tensors: OnDevice) -> None:
        """Put the round's results into the host's workspace. It waits for the device."""
        own = self._workspace
        with devices.current(own.device):
            try:
                self._bind(host, tensors)
                loads = {node for kernel in each.kernels for body in bodies(kernel) for node in body.loads}
                for node in loads & own.scalars.keys():
                    own.scalars[node].copy_(devices.moved(host.scalars[node], own.device))
                for work in (*each.kernels, each):
                    for launch in self._launches.get((work, None), ()):
                        launch()
                results = devices.moved(own.reduced, devices.HOST)
            finally:
                own.release(self._externals)
        for node in each.reductions:
            count = sum(own.sizes(node.family, node.axes))
            host.reduced.narrow(0, host.reduced_starts[node], count).copy_(results[own.reduced_starts[node] :][:count])

    def _bind(self, host: Workspace, tensors: OnDevice) -> None:
        own, step = self._workspace, self.plan.step
        for family in (SHARED, *step.offloaded):
            own.set_has_gradient(family, [host.has_gradient(family, each) for each in range(len(own.extents[family]))])
        for node in self._externals:
            given = tensors.grads if isinstance(node, Gradient) else tensors.weights
            parts = (given[member.param.position] for member in step.members_of(node.family))
            own.bind(node, [self._laid_out(node, each) for each in parts])
        own.set_scalars(host.given_scalars.tolist())
        own.send()

    def _laid_out(self, node: External, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return nowhere(self._workspace.device).view(node.dtype)[:1]
        return (
            tensor if self._is_in_any_order[node] and is_dense(tensor.shape, tensor.stride()) else tensor.contiguous()
        )
