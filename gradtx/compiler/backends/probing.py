"""Tries newly built kernels on a small input, so that a faulty compiler or driver never reaches a real model."""

import torch
from torch import Tensor

from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.codegen.printing import is_indirect
from gradtx.compiler.ir.graph import SHARED, Node
from gradtx.compiler.planning.planner import Kernel, Plan, TileKernel, bodies
from gradtx.compiler.runtime.backend import BackendError, NativeBackend
from gradtx.compiler.runtime.workspace import Geometry, Workspace
from gradtx.compiler.tracing.families import Family
from gradtx.compiler.tracing.tracer import GRAD, PARAM

# Aligned, several tiles with a ragged end, less than one vector, and a member that will have no gradient.
_SIZES = (1032, 33003, 5, 24)
_ROW_SIZES = (40, 1029, 5, 8)


def probe(plan: Plan, backend: NativeBackend, device: torch.device, row: int, inputs: int) -> None:
    """Run each kernel, and the same operations in torch, on equal random operands."""
    geometry = [_geometry(index, family) for index, family in enumerate(plan.trace.families)]
    numbers = 3 * row + inputs
    spaces = [Workspace(plan, geometry, device, row, numbers) for _ in range(2)]
    for workspace in spaces:
        _prepare(workspace, numbers)
    launches = [backend.launches(spaces[0]), TorchBackend().launches(spaces[1])]
    for each in plan.passes:
        for kernel in each.kernels:
            for workspace, launch in zip(spaces, launches, strict=True):
                _randomize(workspace, kernel)
                launch[kernel]()
                if each in launch:
                    launch[each]()
            for node, member in _results(kernel, spaces[0]):
                if not _agree(*(workspace.read(node, member) for workspace in spaces)):
                    raise BackendError(f"a {backend.name} kernel disagreed with torch on a test input")


def _geometry(index: int, family: Family) -> Geometry:
    rank = len(family.sizes)
    if index == SHARED:
        return Geometry([family.sizes], [family.sizes], groups=[2])
    if family.is_flat:
        extents = [(*[1] * (rank - 1), size) for size in _SIZES]
    else:
        leading = (2, *[1] * (rank - 3), 3) if rank > 2 else (3,) * (rank - 1)
        extents = [(*leading, size) if rank else () for size in _ROW_SIZES]
    return Geometry(extents, extents, groups=[0, 1, 0, 1])


def _prepare(workspace: Workspace, numbers: int) -> None:
    for node in workspace.nodes:
        sizes = workspace.sizes(node.family, node.axes)
        if is_indirect(node) and node not in workspace.tensors:
            workspace.bind(node, [torch.zeros(size, dtype=node.dtype, device=workspace.device) for size in sizes])
        elif node.op == "column":
            workspace.scalars[node] = torch.zeros(len(sizes), dtype=node.dtype, device=workspace.device)
    workspace.set_has_gradient(SHARED, [True])
    for family in range(1, len(workspace.extents)):
        workspace.set_has_gradient(family, [True] * (len(_SIZES) - 1) + [False])
    workspace.set_numbers([0.1 + 0.8 * (position + 1) / numbers for position in range(numbers)])
    workspace.send()


def _randomize(workspace: Workspace, kernel: Kernel) -> None:
    generator = torch.Generator().manual_seed(0)
    operands = [node for body in bodies(kernel) for node in (*body.loads, *(target for target, _ in body.stores))]
    for node in dict.fromkeys(operands):
        for member in range(len(workspace.extents[node.family]) if node.op not in ("number", "present") else 0):
            operand = workspace.read(node, member)
            values = torch.rand(operand.shape, generator=generator, dtype=torch.float32, device="cpu")
            if node.dtype == torch.bool:
                # Most gates must be open, or a kernel could pass by writing nothing.
                values = values < (0.8 if node.axes else 0.0 if member == 2 else 1.0)
            elif node.op == "external" and node.attr in (PARAM, GRAD):
                values = values - 0.5
            else:
                values = 0.1 + values * (0.8 if node.dtype.is_floating_point else 100)
            operand.copy_(values)


def _results(kernel: Kernel, workspace: Workspace) -> list[tuple[Node, int]]:
    results = []
    for body in bodies(kernel):
        for node, _ in (*body.stores, *body.reductions):
            for member in range(len(workspace.extents[node.family])):
                is_present = workspace.has_gradient(node.family, member)
                if not isinstance(kernel, TileKernel) or is_present == (body is kernel.body):
                    results.append((node, member))
    return results


def _agree(got: Tensor, expected: Tensor) -> bool:
    tolerance = 2e-2 if got.dtype.itemsize == 2 else 1e-4
    close = torch.isclose(got.double(), expected.double(), rtol=tolerance, atol=1e-5, equal_nan=True)
    # Libraries differ in the last bit of exp or log, which can tip a comparison or a rounding now and then.
    return int((~close).sum()) <= got.numel() // 2000
