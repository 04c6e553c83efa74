"""Runs a plan's kernels as plain torch operations, member by member.

It is the reference that new kernels are probed against, and it steps sharded parameters when nothing is compiled.
"""

import math
from functools import partial

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import Node
from gradtx.compiler.ir.operations import OPERATIONS
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.planning.planner import Kernel, Pass, ScalarKernel, TileKernel
from gradtx.compiler.runtime.backend import Backend, Launch
from gradtx.compiler.runtime.workspace import Workspace


class TorchBackend(Backend):
    name = "torch"
    works_on_addresses = False

    def launches(self, workspace: Workspace) -> dict[Kernel | Pass, Launch]:
        return {
            kernel: partial(_run_tiles, kernel, workspace)
            if isinstance(kernel, TileKernel)
            else partial(_run_scalars, kernel, workspace)
            for kernel in workspace.plan.kernels
        }


def _run_scalars(kernel: ScalarKernel, workspace: Workspace) -> None:
    for family, body in kernel.bodies.items():
        count = len(workspace.extents[family])
        values = _evaluate(body, {node: workspace.member_scalars(node) for node in body.loads}, workspace.device, [])
        for target, value in body.stores:
            if target.op == "external":
                for tensor, each in zip(workspace.tensors[target], values[value].expand(count), strict=True):
                    tensor.copy_(each)
            else:
                workspace.scalars[target].copy_(values[value])
        for node, value in body.reductions:
            workspace.scalars[node].copy_(_reduce(node, values[value].expand(count), [0]))


def _run_tiles(kernel: TileKernel, workspace: Workspace) -> None:
    axes = kernel.view.axes
    for member, extent in enumerate(workspace.extents[kernel.family]):
        body = kernel.body if workspace.has_gradient(kernel.family, member) else kernel.absent
        shape = [extent[axis] for axis in axes]
        loaded = {
            node: workspace.read(node, member).view([extent[axis] if axis in node.axes else 1 for axis in axes])
            for node in body.loads
        }
        values = _evaluate(body, loaded, workspace.device, shape)
        for node, value in body.reductions:
            dims = [position for position, axis in enumerate(axes) if axis not in node.axes]
            workspace.read(node, member).copy_(_reduce(node, values[value].expand(shape), dims))
        # One store's value may be another's target.
        results = [values[value].clone() if value in loaded else values[value] for _, value in body.stores]
        for (target, _), result in zip(body.stores, results, strict=True):
            workspace.read(target, member).copy_(result)


def _evaluate(body: Body, loaded: dict[Node, Tensor], device: torch.device, shape: list[int]) -> dict[Node, Tensor]:
    values = dict(loaded)
    for node, args in body.computed:
        given = [values[arg] for arg in args]
        if node.op == "const":
            wide = torch.float64 if node.dtype.is_floating_point else node.dtype
            values[node] = torch.full((), node.attr, dtype=wide, device=device).to(node.dtype)
        elif node.op == "index":
            values[node] = torch.arange(math.prod(shape), device=device).view(shape)
        elif node.op in ("cast", "bitcast"):
            values[node] = (
                given[0].to(node.dtype, copy=True) if node.op == "cast" else given[0].clone().view(node.dtype)
            )
        else:
            values[node] = OPERATIONS[node.op].torch(*given)
    return values


def _reduce(node: Node, value: Tensor, dims: list[int]) -> Tensor:
    if node.attr[0] == "sum":
        return value.sum(dims)
    return value.amax(dims) if value.numel() else value.sum(dims) - math.inf
