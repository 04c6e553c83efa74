"""Builds and launches Triton kernels. Triton keeps its own cache on disk."""

import functools
import hashlib
import linecache
import os
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.codegen import triton_blocks, triton_fold, triton_printer
from gradtx.compiler.codegen.printing import Extents, Printed
from gradtx.compiler.planning.planner import Kernel, Plan, TileKernel
from gradtx.compiler.runtime.backend import BackendError, Launch, NativeBackend
from gradtx.compiler.runtime.workspace import Geometry
from gradtx.core.devices import TritonTarget, triton_target

_THREADS = 128  # Of a program.

_verified: set[tuple[torch.device, str]] = set()


class TritonBackend(NativeBackend):
    name = "Triton"

    def __init__(self, plan: Plan, geometry: list[Geometry], device: torch.device) -> None:
        self._device, self._target = device, triton_target(device)
        super().__init__(plan, geometry)

    def blocks(self, kernel: TileKernel, sizes: list[Extents]) -> dict[Extents, list[int]]:
        if kernel.block_size.bit_count() > 1:
            raise BackendError(f"Triton needs a power of two for a codec's block, but it is {kernel.block_size}")
        return triton_blocks.blocks(kernel, sizes)

    def tile(self, kernel: TileKernel, block: Extents, size: Extents) -> Extents:
        return triton_blocks.tile(kernel, block, size)

    def fold_width(self, results: int, depth: int) -> int:
        return triton_fold.fold_width(results, depth)

    def print_kernel(self, kernel: Kernel, block: Extents | None) -> Printed:
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Its cast does not round to even.
        return triton_printer.print_kernel(kernel, block, self._target.rounds_to_bfloat16 and not is_interpreted)

    def named(self, source: str, name: str) -> str:
        return "@triton.jit\n" + source.replace("kernel", name, 1).rstrip()

    def build(self, kernels: list[Printed]) -> None:
        # Triton compiles at the first launch. The self-test in every process makes that happen before any real step.
        self._keys = {(self._device, kernel.source) for kernel in kernels}
        self.is_verified = self._keys <= _verified

    def mark_verified(self) -> None:
        _verified.update(self._keys)

    def programs(self, members: int) -> int:
        return -(-members // triton_printer.MEMBERS)

    def launcher(self, kernel: Printed | None, args: Tensor, count: int, elements: int) -> Launch:
        function = jit_function(kernel.source if kernel else triton_fold.FOLD)
        return functools.partial(function[(count,)], args, **options(self._target)) if count else lambda: None


def options(target: TritonTarget) -> dict[str, int]:
    # Fused multiply-adds would round differently from torch. With no register limit, ptxas picks a low one and spills.
    return {"num_warps": _THREADS // target.lanes, "enable_fp_fusion": False} | (
        {"maxnreg": 255} if target.is_nvidia else {}
    )


@functools.cache
def jit_function(source: str) -> Any:
    try:
        import triton
        import triton.language
    except ImportError as error:
        raise BackendError(f"Triton cannot be imported ({error})") from error
    # Triton reads a function's source through `inspect`, which looks in this cache before it looks for a file.
    name = f"<gradtx kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return triton.jit(namespace["kernel"])
