"""Runs a plan's kernels as plain torch operations.

It serves where no kernels can be built, and it is the reference that new kernels are tested against.
"""

from functools import partial

from gradtx.compiler.backends.torch_tiles import Buffers, TileRunner, reduced
from gradtx.compiler.ir.nodes import External
from gradtx.compiler.planning.planner import Kernel, TileKernel
from gradtx.compiler.runtime.backend import Backend, Launch, Launches
from gradtx.compiler.runtime.evaluating import Evaluator
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.torch_internals import copy_each


class TorchBackend(Backend):
    name = "torch"
    works_on_addresses = False

    def __init__(self, why_no_kernels: str | None = None) -> None:
        self.shortcoming = why_no_kernels and f"the plan runs eagerly, as torch operations: {why_no_kernels}"

    def launches(self, workspace: Workspace) -> Launches:
        plan, launches, buffers = workspace.plan, Launches(), Buffers(workspace.device)
        for kernel in plan.kernels:
            if not isinstance(kernel, TileKernel) or kernel not in plan.streamed:
                launches[kernel, None] = [torch_launch(kernel, workspace, buffers)]
                continue
            for bucket in (bucket for bucket in plan.buckets if bucket.family == kernel.family):
                launches[kernel, bucket] = [TileRunner(kernel, workspace, bucket.members, buffers)]
        return launches


def torch_launch(kernel: Kernel, workspace: Workspace, buffers: Buffers) -> Launch:
    """For all of the kernel's members."""
    if isinstance(kernel, TileKernel):
        return TileRunner(kernel, workspace, range(len(workspace.extents[kernel.family])), buffers)
    evaluators = {family: Evaluator(body, workspace.device) for family, body in kernel.bodies.items()}
    return partial(_run_scalars, workspace, evaluators)


def _run_scalars(workspace: Workspace, evaluators: dict[int, Evaluator]) -> None:
    for family, evaluator in evaluators.items():
        members, body = range(len(workspace.extents[family])), evaluator.body
        values = evaluator.run({node: workspace.member_scalars(node) for node in evaluator.loads})
        for target, value in body.stores:
            if isinstance(target.whole, External):
                copy_each(workspace.read_each(target, members, ()), values[value].expand(len(members)).unbind())
            else:
                workspace.scalars[target].copy_(values[value])
        for node, value in body.reductions:
            workspace.scalars[node].copy_(reduced(node, values[value].expand(len(members)), [0]))
