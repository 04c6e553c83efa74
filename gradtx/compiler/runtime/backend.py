"""What a back end is: something that turns a plan's kernels into calls over one workspace."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import Extents, Printed
from gradtx.compiler.planning.planner import Kernel, Plan, Round, TileKernel
from gradtx.compiler.runtime.tiling import Share, Tiling, loop_extents
from gradtx.compiler.runtime.workspace import Geometry, Workspace

Launch: TypeAlias = Callable[[], object]
Launches: TypeAlias = dict[Kernel | Round, list[Launch]]  # For each kernel, and for the fold that ends each round.


class BackendError(RuntimeError):
    """A back end is missing, or its kernels did not build or did not give the right results."""


class Backend(ABC):
    name: str
    works_on_addresses = True
    shortcoming: str | None = None  # What slows it down on this machine.

    @abstractmethod
    def launches(self, workspace: Workspace) -> Launches: ...

    def source(self) -> str:
        """The text of the kernels."""
        return "There is no source: the plan runs as torch operations"


class NativeBackend(Backend):
    """A back end that prints source and builds it."""

    is_verified: bool

    def __init__(self, plan: Plan, geometry: list[Geometry]) -> None:
        self.shares: list[Share] = []
        for kernel in plan.kernels:
            if not isinstance(kernel, TileKernel):
                self.shares.append(Share(kernel))
                continue
            sizes = loop_extents(kernel, geometry[kernel.family].extents)
            for block, members in self.blocks(kernel, sizes).items():
                tiles = tuple((member, self.tile(kernel, block, sizes[member])) for member in members)
                self.shares.append(Share(kernel, block, tiles))
        self.printed = {(kernel, block): self.print_kernel(kernel, block) for kernel, block, _ in self.shares}
        self.build(list(self.printed.values()))

    @abstractmethod
    def blocks(self, kernel: TileKernel, sizes: list[Extents]) -> dict[Extents, list[int]]:
        """Sort members of these sizes by the shape of block that suits them. Each shape is a launch of its own."""

    @abstractmethod
    def tile(self, kernel: TileKernel, block: Extents, size: Extents) -> Extents:
        """The size of a member's tiles. Its columns must not depend on the member."""

    @abstractmethod
    def fold_width(self, results: int, depth: int) -> int:
        """The most results that one job of the fold gives."""

    @abstractmethod
    def print_kernel(self, kernel: Kernel, block: Extents | None) -> Printed: ...

    @abstractmethod
    def build(self, kernels: list[Printed]) -> None: ...

    @abstractmethod
    def mark_verified(self) -> None: ...

    @abstractmethod
    def launcher(self, kernel: Printed | None, args: Tensor, count: int, elements: int) -> Launch:
        """Launch `count` tiles of a kernel, or with no kernel `count` jobs of the fold."""

    def source(self) -> str:
        sources = dict.fromkeys(kernel.source for kernel in self.printed.values())
        return "\n\n".join(self.named(source, f"kernel{position}") for position, source in enumerate(sources))

    @abstractmethod
    def named(self, source: str, name: str) -> str:
        """A printed kernel as a whole function."""

    def programs(self, members: int) -> int:
        """How many instances of a scalar kernel serve that many members."""
        return 1

    def launches(self, workspace: Workspace, shares: list[Share] | None = None) -> Launches:
        shares = shares or self.shares
        tiling = Tiling(workspace, shares)
        launches: Launches = {}
        for index, (kernel, block, _) in enumerate(shares):
            printed = self.printed[kernel, block]
            args = workspace.upload([tiling.address(operand, index) for operand in printed.operands], torch.int64)
            if isinstance(kernel, TileKernel):
                copies = math.prod(workspace.plan.step.families[kernel.family].unrolled.values())
                count, elements = tiling.count(index), copies * sum(workspace.sizes(kernel.family, kernel.loop.axes))
            else:
                count, elements = self.programs(max(len(workspace.extents[family]) for family in kernel.bodies)), 0
            launches.setdefault(kernel, []).append(self.launcher(printed, args, count, elements))
        for each in workspace.plan.rounds:
            if jobs := tiling.fold_jobs(each, self.fold_width):
                partials = sum(job.depth * (job.end - job.first) for job in jobs)
                launches[each] = [self.launcher(None, workspace.upload(jobs, torch.int64), len(jobs), partials)]
        return launches
