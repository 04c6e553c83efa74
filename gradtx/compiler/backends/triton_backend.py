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

# Fused multiply-adds would round differently from torch. With no register limit, ptxas picks a low one and spills.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False} | ({} if torch.version.hip else {"maxnreg": 255})

_verified: set[tuple[torch.device, str]] = set()


class TritonBackend(NativeBackend):
    name = "Triton"

    def __init__(self, plan: Plan, geometry: list[Geometry], device: torch.device) -> None:
        self._device = device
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
        return triton_printer.print_kernel(kernel, block, _rounds_to_bfloat16(self._device))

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
        return functools.partial(function[(count,)], args, **OPTIONS) if count else lambda: None


def _rounds_to_bfloat16(device: torch.device) -> bool:
    """Whether a cast does it. Cards before sm_80 have none, and that of Triton's interpreter does not round to even."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return False
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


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
