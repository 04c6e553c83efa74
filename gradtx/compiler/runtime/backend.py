"""What a back end is: something that turns a plan's kernels into calls over one workspace."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.compiler.codegen.printing import Extents, Printed
from gradtx.compiler.planning.buckets import Bucket
from gradtx.compiler.planning.planner import Kernel, Plan, Round, TileKernel
from gradtx.compiler.runtime.tiling import Share, Tiling, loop_extents
from gradtx.compiler.runtime.workspace import Geometry, Workspace

Launch: TypeAlias = Callable[..., object]  # It needs no argument.
# For each kernel, and for the fold that ends each round. What is streamed has them for each bucket.
Launches: TypeAlias = dict[tuple[Kernel | Round, Bucket | None], list[Launch]]


class TileRun(NamedTuple):
    """Each so many of a member's tiles, in order, cover so many of its elements, in order."""

    tiles: int
    elements: int


class BackendError(RuntimeError):
    """A back end is missing, or its kernels did not build or did not give the right results."""


class Backend(ABC):
    name: str
    works_on_addresses = True
    shortcoming: str | None = None  # What slows it down on this machine.

    @abstractmethod
    def launches(self, workspace: Workspace) -> Launches: ...

    def tile_run(self, kernel: TileKernel, size: Extents) -> TileRun | None:
        """If there is one, the launch for one member of this size also takes a first tile and the one past the last."""
        return None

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
            if len(block_sizes := kernel.body.block_sizes) > 1:
                raise BackendError(f"a kernel takes blocks of one size, but one parameter's codecs have {block_sizes}")
            sizes = loop_extents(kernel, geometry[kernel.family].extents)
            for block, members in self.blocks(kernel, sizes).items():
                by_bucket = defaultdict(list)
                for member in members:
                    by_bucket[plan.bucket_of(kernel, member)].append((member, self.tile(kernel, block, sizes[member])))
                self.shares += [Share(kernel, block, tuple(tiles)) for tiles in by_bucket.values()]
        self.printed = {key: self.print_kernel(*key) for key in dict.fromkeys(share[:2] for share in self.shares)}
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
        """Other `shares` than its own are for other members than the plan's, so they are in no bucket."""
        bucket_of = (lambda *_: None) if shares else workspace.plan.bucket_of
        shares = shares or self.shares
        tiling = Tiling(workspace, shares)
        launches: Launches = {}
        for index, (kernel, block, tiles) in enumerate(shares):
            printed, bucket = self.printed[kernel, block], None
            args = workspace.upload([tiling.address(operand, index) for operand in printed.operands], torch.int64)
            if isinstance(kernel, TileKernel):
                copies = math.prod(workspace.plan.step.families[kernel.family].unrolled.values())
                count, elements, bucket = (
                    tiling.count(index),
                    copies * tiling.elements(index),
                    bucket_of(kernel, tiles[0][0]),
                )
            else:
                count, elements = self.programs(max(len(workspace.extents[family]) for family in kernel.bodies)), 0
            launches.setdefault((kernel, bucket), []).append(self.launcher(printed, args, count, elements))
        for each in workspace.plan.rounds:
            by_bucket = defaultdict(list)
            for node, member, job in tiling.fold_jobs(each, self.fold_width):
                by_bucket[bucket_of(node, member)].append(job)
            for bucket, jobs in by_bucket.items():
                partials = sum(job.depth * (job.end - job.first) for job in jobs)
                launches[each, bucket] = [self.launcher(None, workspace.upload(jobs, torch.int64), len(jobs), partials)]
        return launches
