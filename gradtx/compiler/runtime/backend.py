"""What a back end is: something that turns a plan's kernels into calls over one workspace."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import Printed, Tile
from gradtx.compiler.planning.planner import Kernel, Pass, Plan, TileKernel
from gradtx.compiler.runtime.tiling import Tiling
from gradtx.compiler.runtime.workspace import Workspace

Launch: TypeAlias = Callable[[], object]


class BackendError(RuntimeError):
    """A back end is missing, or its kernels did not build or did not give the right results."""


class Backend(ABC):
    name: str
    works_on_addresses = True
    shortcoming: str | None = None  # What slows it down on this machine.

    @abstractmethod
    def launches(self, workspace: Workspace) -> dict[Kernel | Pass, Launch]:
        """A launch for each kernel, and for each pass that has partial reductions to fold."""


class NativeBackend(Backend):
    """A back end that prints source and builds it."""

    fold_width: int  # The most results that one job of the fold kernel gives.
    is_verified: bool

    def __init__(self, plan: Plan) -> None:
        self.printed = {kernel: self.print_kernel(kernel) for kernel in plan.kernels}
        self.build(list(self.printed.values()))

    @staticmethod
    @abstractmethod
    def tile(kernel: TileKernel) -> Tile: ...

    @staticmethod
    @abstractmethod
    def print_kernel(kernel: Kernel) -> Printed: ...

    @abstractmethod
    def build(self, kernels: list[Printed]) -> None: ...

    @abstractmethod
    def mark_verified(self) -> None: ...

    @abstractmethod
    def launcher(self, kernel: Printed | None, args: Tensor, count: int, elements: int) -> Launch:
        """Launch `count` tiles of a kernel, or with no kernel `count` jobs of the fold."""

    def programs(self, members: int) -> int:
        """How many instances of a scalar kernel serve that many members."""
        return 1

    def launches(self, workspace: Workspace) -> dict[Kernel | Pass, Launch]:
        tiling = workspace.tiling = Tiling(workspace, self.tile)
        launches: dict[Kernel | Pass, Launch] = {}
        for kernel, printed in self.printed.items():
            args = workspace.upload([tiling.address(operand, kernel) for operand in printed.operands], torch.int64)
            if isinstance(kernel, TileKernel):
                count, elements = tiling.count(kernel), sum(workspace.sizes(kernel.family, kernel.view.axes))
            else:
                count, elements = self.programs(max(len(workspace.extents[family]) for family in kernel.bodies)), 0
            launches[kernel] = self.launcher(printed, args, count, elements)
        for each in workspace.plan.passes:
            if jobs := tiling.fold_jobs(each, self.fold_width):
                launches[each] = self.launcher(None, workspace.upload(jobs, torch.int64), len(jobs), 0)
        return launches
