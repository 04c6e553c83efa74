"""Runs a plan's kernels as plain torch operations, member by member.

It is the reference that new kernels are tested against, and it steps sharded parameters when nothing is compiled.
"""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import (
    External,
    Node,
    Reduction,
)
from gradtx.compiler.planning.planner import Kernel, ScalarKernel, TileKernel
from gradtx.compiler.runtime.backend import Backend, Launches
from gradtx.compiler.runtime.evaluating import evaluate
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.blocks import first_of_blocks, per_element


class TorchBackend(Backend):
    name = "torch"
    works_on_addresses = False

    def launches(self, workspace: Workspace) -> Launches:
        plan, launches = workspace.plan, Launches()
        for kernel in plan.kernels:
            if not isinstance(kernel, TileKernel) or kernel not in plan.streamed:
                launches[kernel, None] = [partial(run_kernel, kernel, workspace)]
                continue
            for bucket in (bucket for bucket in plan.buckets if bucket.family == kernel.family):
                launches[kernel, bucket] = [partial(_run_tiles, kernel, workspace, bucket.members)]
        return launches


def run_kernel(kernel: Kernel, workspace: Workspace) -> None:
    if isinstance(kernel, TileKernel):
        _run_tiles(kernel, workspace, range(len(workspace.extents[kernel.family])))
    else:
        _run_scalars(kernel, workspace)


def _run_scalars(kernel: ScalarKernel, workspace: Workspace) -> None:
    for family, body in kernel.bodies.items():
        count = len(workspace.extents[family])
        values = evaluate(body, {node: workspace.member_scalars(node) for node in body.loads}, workspace.device, [])
        for target, value in body.stores:
            if isinstance(target.whole, External):
                for member, each in enumerate(values[value].expand(count)):
                    workspace.read(target, member).copy_(each)
            else:
                workspace.scalars[target].copy_(values[value])
        for node, value in body.reductions:
            workspace.scalars[node].copy_(_reduce(node, values[value].expand(count), [0]))


def _run_tiles(kernel: TileKernel, workspace: Workspace, members: Iterable[int]) -> None:
    for member in members:
        axes, extent = kernel.loop.axes, workspace.extents[kernel.family][member]
        if workspace.plan.step.families[kernel.family].is_flat:
            axes, extent = (0,), (math.prod(extent),)
        body = kernel.body if workspace.has_gradient(kernel.family, member) else kernel.absent
        shape = [extent[axis] for axis in axes]
        loaded = {node: _along(node, workspace.read(node, member), axes, shape) for node in body.loads}
        values = evaluate(body, loaded, workspace.device, shape)
        for node, value in body.reductions:
            dims = [position for position, axis in enumerate(axes) if axis not in node.axes]
            workspace.read(node, member).copy_(_reduce(node, values[value].expand(shape), dims))
        # One store's value may be another's target.
        results = [values[value].clone() if value in loaded else values[value] for _, value in body.stores]
        for (target, _), result in zip(body.stores, results, strict=True):
            stored, result = workspace.read(target, member), result.expand(shape)
            stored.copy_((first_of_blocks(result) if target.is_in_blocks else result).reshape(stored.shape))


def _along(node: Node, operand: Tensor, axes: tuple[int, ...], shape: list[int]) -> Tensor:
    """An operand with a dimension for each of `axes`."""
    if node.is_in_blocks:
        return per_element(operand, torch.empty(shape, device="meta"))
    return operand.view([size if axis in node.axes else 1 for axis, size in zip(axes, shape, strict=True)])


def _reduce(node: Reduction, value: Tensor, dims: list[int]) -> Tensor:
    if node.combination == "sum":
        return value.sum(dims)
    return value.amax(dims) if value.numel() else value.sum(dims) - math.inf
