"""Tries newly built kernels on a small input, so that a faulty compiler or driver never reaches a real model."""

import torch
from torch import Tensor

from gradtx.compiler.backends.torch_backend import torch_launch
from gradtx.compiler.backends.torch_tiles import Buffers
from gradtx.compiler.codegen.printing import Extents, is_indirect
from gradtx.compiler.ir.nodes import (
    SHARED,
    GivenScalar,
    Gradient,
    HasGradient,
    Node,
    Parameter,
    PerMember,
)
from gradtx.compiler.ir.step import Family
from gradtx.compiler.planning.planner import Kernel, Plan, TileKernel, bodies
from gradtx.compiler.runtime.backend import BackendError, NativeBackend
from gradtx.compiler.runtime.tiling import Share, loop_extents
from gradtx.compiler.runtime.workspace import Geometry, Workspace
from gradtx.compiler.scheduling.loops import schedule
from gradtx.core.devices import HOST

_MEMBERS, _TRIES = 4, 3


def self_test(plan: Plan, backend: NativeBackend, device: torch.device) -> None:
    """Run each version of each kernel, and the same operations in torch, on equal random operands."""
    spaces: dict[str, list[Workspace]] = {}
    by_source = {printed.source: key for key, printed in backend.printed.items()}
    for kernel, block in by_source.values():
        geometry = [_geometry(index, family) for index, family in enumerate(plan.step.families)]
        share = Share(kernel)
        if isinstance(kernel, TileKernel) and block:
            share = _spread_over_tiles(kernel, block, backend, geometry)
        if repr(geometry) not in spaces:
            spaces[repr(geometry)] = [_prepare(Workspace(plan, geometry, device)) for _ in "ab"]
        nests = schedule(kernel) if isinstance(kernel, TileKernel) else []
        # A last bit that tips a rounding is chance, which other operands do not repeat. A fault is not.
        for gates in [nest.version.known for nest in nests if nest.has_gradient] or [{}]:
            if not any(_passes(backend, share, spaces[repr(geometry)], gates, seed) for seed in range(_TRIES)):
                raise BackendError(f"a {backend.name} kernel disagreed with torch on a test input")


def _passes(
    backend: NativeBackend, share: Share, workspaces: list[Workspace], gates: dict[Node, bool], seed: int
) -> bool:
    kernel, (tried, reference) = share.kernel, workspaces
    for workspace in workspaces:
        _randomize(workspace, kernel, gates, seed)
    for launches in backend.launches(tried, [share]).values():
        launches[0]()
    torch_launch(kernel, reference, Buffers(reference.device))()
    return all(_agree(tried.read(*each), reference.read(*each)) for each in _results(kernel, tried))


def _geometry(index: int, family: Family) -> Geometry:
    if index == SHARED:
        return Geometry([family.sizes], [family.sizes], groups=[2])
    extents = [tuple(family.unrolled.get(axis, 1) for axis in range(len(family.sizes)))] * _MEMBERS
    return Geometry(extents, extents, groups=[0, 1, 0, 1])


def _spread_over_tiles(kernel: TileKernel, block: Extents, backend: NativeBackend, geometry: list[Geometry]) -> Share:
    """Size the family's members: aligned, over several tiles with ragged ends, under one vector, and absent."""
    own, loop = geometry[kernel.family], kernel.loop
    columns = backend.tile(kernel, block, block).columns
    sizes = [
        (2, 3, min(columns + 8, 1032) // 8 * 8),
        (block.batch + 1, block.rows + 1, columns + 3),
        (1, 2, 5),
        (1, 2, 8),
    ]
    for member, size in enumerate(sizes if kernel.family != SHARED else ()):
        extent = list(own.extents[member])
        for axes, length in zip(loop, size, strict=True):
            for axis in axes[-1:]:
                extent[axis] = length
        if member == 0:
            for axis in (axis for axes in loop for axis in axes[:-1]):
                extent[axis] = 2
        own.extents[member] = tuple(extent)
    # The least tiles that a block allows, so that a small member has many.
    tile = Extents(block.batch, block.rows, columns)
    tiles = [
        backend.tile(kernel, block, size) if member == 0 else tile
        for member, size in enumerate(loop_extents(kernel, own.extents))
    ]
    return Share(kernel, block, tuple(enumerate(tiles)))


def _prepare(workspace: Workspace) -> Workspace:
    given_scalars = len(workspace.given_scalars)
    for node in workspace.nodes:
        sizes = workspace.sizes(node.family, node.axes)
        if is_indirect(node) and node not in workspace.tensors:
            workspace.bind(node, [torch.zeros(size, dtype=node.dtype, device=workspace.device) for size in sizes])
        elif isinstance(node, PerMember):
            workspace.scalars[node] = torch.zeros(len(sizes), dtype=node.dtype, device=workspace.device)
    workspace.set_has_gradient(SHARED, [True])
    for family in range(1, len(workspace.extents)):
        workspace.set_has_gradient(family, [True] * (_MEMBERS - 1) + [False])
    workspace.set_scalars([0.1 + 0.8 * (position + 1) / given_scalars for position in range(given_scalars)])
    workspace.send()
    return workspace


def _randomize(workspace: Workspace, kernel: Kernel, gates: dict[Node, bool], seed: int) -> None:
    """The `gates` get these values, and so choose a version of the kernel."""
    generator = torch.Generator().manual_seed(seed)
    operands = [node for body in bodies(kernel) for node in (*body.loads, *(target for target, _ in body.stores))]
    for node in dict.fromkeys(operands):
        for member in range(
            len(workspace.extents[node.family]) if not isinstance(node, GivenScalar | HasGradient) else 0
        ):
            operand = workspace.read(node, member)
            values = torch.rand(operand.shape, generator=generator, dtype=torch.float32, device=HOST)
            if node in gates:
                values.fill_(gates[node])
            elif node.dtype == torch.bool:
                # Most gates must be open, or a kernel could pass by writing nothing.
                values = values < (0.8 if node.axes else 0.0 if member == 2 else 1.0)
            elif node.is_packed:
                values = (256 * values).int()
                values[..., -1:] &= 15  # The code that fills up an odd row is zero.
            elif isinstance(node.whole, Parameter | Gradient):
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
    if (
        got.itemsize == 1 and got.dtype != torch.bool
    ):  # Codes may hold the last bits of a result, which libraries vary in.
        got, expected = got.view(torch.int8), expected.view(torch.int8)
        return int(((got.int() - expected.int()).abs() > 1).sum()) <= got.numel() // 100
    tolerance = 2e-2 if got.dtype.itemsize == 2 else 1e-4
    close = torch.isclose(got.double(), expected.double(), rtol=tolerance, atol=1e-5, equal_nan=True)
    # Libraries differ in the last bit of exp, log or even sqrt, which can tip a comparison or a rounding now and then.
    return int((~close).sum()) <= got.numel() // 2000
