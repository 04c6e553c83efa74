"""Builds C++ kernels and runs them."""

import ctypes
import platform
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from gradtx import toolchain
from gradtx.compiler.codegen import cpp_printer
from gradtx.compiler.codegen.printing import Extents, Printed, tile_grid
from gradtx.compiler.planning.planner import Kernel, TileKernel
from gradtx.compiler.runtime.backend import BackendError, Launch, NativeBackend, TileRun

# Fused multiply-adds would round differently from torch.
_FLAGS = (
    "-O2 -w -std=c++17 -shared -fPIC -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off"
)
_X86_FLAGS = "-march=native -mprefer-vector-width=512"
# Apple's clang lacks OpenMP's runtime, so the second choice vectorises on one thread.
_THREADING = ("-fopenmp", "-fopenmp-simd")
# Below this many elements, waking other threads costs more than they save.
_PARALLEL_ELEMENTS = 32768


class CppBackend(NativeBackend):
    name = "C++"

    def blocks(self, kernel: TileKernel, sizes: list[Extents]) -> dict[Extents, list[int]]:
        return {Extents(1, 1, 1): list(range(len(sizes)))}  # Loops fit any shape.

    def tile(self, kernel: TileKernel, block: Extents, size: Extents) -> Extents:
        return cpp_printer.tile(kernel, size)

    def tile_run(self, kernel: TileKernel, size: Extents) -> TileRun | None:
        if kernel.body.is_unrolled:
            return None
        tile = cpp_printer.tile(kernel, size)
        grid = tile_grid(size, tile)
        if kernel.loop.batch:
            return TileRun(grid.rows * grid.columns, tile.batch * size.rows * size.columns)
        return TileRun(grid.columns, tile.rows * size.columns) if kernel.loop.rows else TileRun(1, tile.columns)

    def fold_width(self, results: int, depth: int) -> int:
        return 4096

    def print_kernel(self, kernel: Kernel, block: Extents | None) -> Printed:
        return cpp_printer.print_kernel(kernel)

    def named(self, source: str, name: str) -> str:
        return f'extern "C" void {name}{source}'

    def build(self, kernels: list[Printed]) -> None:
        sources = dict.fromkeys(kernel.source for kernel in kernels)
        self._names = {source: f"kernel{position}" for position, source in enumerate(sources)}
        flags = [*_FLAGS.split(), *(_X86_FLAGS.split() if platform.machine() == "x86_64" else [])]
        try:
            self._library = toolchain.build(
                f"{cpp_printer.PRELUDE}{self.source()}\n", [[*flags, each] for each in _THREADING]
            )
        except toolchain.BuildError as error:
            raise BackendError(str(error)) from None
        self.is_verified = self._library.is_kept
        if not self._library.functions.has_threads():
            self.shortcoming = (
                "the C++ compiler has no OpenMP, so kernels use one thread. Set CXX to one that has, such as g++"
            )
            if torch.get_num_threads() > 1:
                warnings.warn(
                    f"gradtx is slower than it could be, because {self.shortcoming}.", RuntimeWarning, stacklevel=2
                )

    def mark_verified(self) -> None:
        self._library.keep()

    def launcher(self, kernel: Printed | None, args: Tensor, count: int, elements: int) -> Launch:
        function = getattr(self._library.functions, self._names[kernel.source] if kernel else "fold")
        function.argtypes, function.restype = [ctypes.c_void_p, *[ctypes.c_int64] * 3], None
        threads: Callable[[], int] = torch.get_num_threads if elements > _PARALLEL_ELEMENTS else lambda: 1
        return lambda first=0, end=count: function(args.data_ptr(), first, end, threads())
