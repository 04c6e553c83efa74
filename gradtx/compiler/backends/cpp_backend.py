"""Builds C++ kernels with the machine's compiler, caches them on disk, and runs them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from gradtx.compiler.codegen import cpp_printer
from gradtx.compiler.codegen.printing import Printed
from gradtx.compiler.runtime.backend import BackendError, Launch, NativeBackend

# Fused multiply-adds would round differently from torch, and memory traffic hides their gain anyway.
_FLAGS = (
    "-O3 -std=c++17 -shared -fPIC -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off"
)
_X86_FLAGS = "-march=native -mprefer-vector-width=512"
# Apple's clang lacks OpenMP's runtime, so the second choice vectorises on one thread.
_THREADING = ("-fopenmp", "-fopenmp-simd")
# Below this many elements, waking other threads costs more than they save.
_PARALLEL_ELEMENTS = 32768

_loaded: dict[str, ctypes.CDLL] = {}


class CppBackend(NativeBackend):
    name = "C++"
    fold_width = 1 << 40
    tile = staticmethod(cpp_printer.tile)
    print_kernel = staticmethod(cpp_printer.print_kernel)

    def build(self, kernels: list[Printed]) -> None:
        sources = dict.fromkeys(kernel.source for kernel in kernels)
        self._names = {source: f"kernel{position}" for position, source in enumerate(sources)}
        functions = [f'extern "C" void {name}{source}\n' for source, name in self._names.items()]
        source, compiler = "".join([cpp_printer.PRELUDE, *functions]), _find_compiler()
        command = [*compiler, *_FLAGS.split(), *(_X86_FLAGS.split() if platform.machine() == "x86_64" else [])]
        self._key = _digest(repr([source, command, os.stat(compiler[0]).st_mtime_ns, _processor()]).encode())
        library = _loaded.get(self._key) or _load_cached(self._key)
        self.is_verified = library is not None
        self._library = library or self._compile(source, command)

    def mark_verified(self) -> None:
        """Only a library that has passed the probe is cached. A cache that cannot be written is no error."""
        _loaded[self._key] = self._library
        with suppress(OSError):
            folder = cache_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                # Ranks race, so the file appears whole or not at all.
                draft = Path(scratch, "kernels")
                draft.write_bytes(self._binary)
                draft.replace(folder / f"{self._key}-{_digest(self._binary)}.so")

    def launcher(self, kernel: Printed | None, args: Tensor, count: int, elements: int) -> Launch:
        function = getattr(self._library, self._names[kernel.source] if kernel else "fold")
        function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64], None
        threads: Callable[[], int] = torch.get_num_threads if elements > _PARALLEL_ELEMENTS else lambda: 1
        return lambda: function(args.data_ptr(), count, threads())

    def _compile(self, source: str, command: list[str]) -> ctypes.CDLL:
        failures = []
        try:
            with tempfile.TemporaryDirectory(prefix="gradtx-") as scratch:
                path, binary = Path(scratch, "kernels.cpp"), Path(scratch, "kernels.so")
                path.write_text(source)
                for threading in _THREADING:
                    built = subprocess.run([*command, threading, path, "-o", binary], capture_output=True, timeout=600)
                    if built.returncode == 0:
                        self._binary = binary.read_bytes()
                        return ctypes.CDLL(str(binary))
                    failures.append(
                        built.stderr.decode(errors="replace").strip()[-400:] or f"status {built.returncode}"
                    )
        except (OSError, subprocess.TimeoutExpired) as error:
            failures.append(str(error))
        raise BackendError(f"the C++ compiler {command[0]} failed: {failures[0]}")


def cache_folder() -> Path:
    if chosen := os.environ.get("GRADTX_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gradtx")


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name in chosen[:1] or ["g++", "c++", "clang++"]:
        if found := shutil.which(name):
            return [found, *chosen[1:]]
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "install g++, or set CXX"
    raise BackendError(f"there is no C++ compiler: {missing}")


def _load_cached(key: str) -> ctypes.CDLL | None:
    with suppress(OSError):
        for path in cache_folder().glob(f"{key}-*.so"):
            # Loading a truncated library can kill the process, so each name carries a digest of the contents.
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return _loaded.setdefault(key, ctypes.CDLL(str(path.resolve())))
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def _processor() -> list[str]:
    """What -march=native depends on. A home folder may be shared between different machines."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    return [platform.machine(), platform.processor()]
