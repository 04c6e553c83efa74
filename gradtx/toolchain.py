"""Builds C++ libraries with the machine's compiler, and caches them on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_loaded: dict[str, "Library"] = {}
# A library's file must outlive its use: Windows cannot delete it, and NFS takes its pages away.
_build_folders: list[tempfile.TemporaryDirectory[str]] = []


class BuildError(RuntimeError):
    """There is no compiler, or it failed. The message completes "because ..."."""


class Library:
    """A loaded library. It is cached, in this process and on disk, only once its user has tested and kept it."""

    def __init__(self, key: str, path: Path, loader: type[ctypes.CDLL], is_kept: bool) -> None:
        self._key, self._path, self.is_kept = key, path, is_kept
        self.functions = loader(str(path.resolve()))

    def keep(self) -> None:
        """A cache that cannot be written is no error."""
        _loaded[self._key], self.is_kept = self, True
        with suppress(OSError):
            folder = cache_folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Another process may have got there first, and have its file loaded.
            if _find_cached(self._key) is None:
                binary = self._path.read_bytes()
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    # Ranks race, so the file appears whole or not at all.
                    draft = Path(scratch, "library")
                    draft.write_bytes(binary)
                    draft.replace(folder / f"{self._key}-{_digest(binary)}.so")


def build(
    source: str, choices: Sequence[Sequence[str]], depends_on: object = None, loader: type[ctypes.CDLL] = ctypes.CDLL
) -> Library:
    """A library from the cache, or else from the first of the `choices` of flags that the compiler takes.

    `depends_on` describes whatever else the binary is valid for.
    """
    compiler = _find_compiler()
    key = _digest(
        repr([source, compiler, choices, depends_on, os.stat(compiler[0]).st_mtime_ns, _processor()]).encode()
    )
    if key in _loaded:
        return _loaded[key]
    with suppress(OSError):
        if path := _find_cached(key):
            return _loaded.setdefault(key, Library(key, path, loader, is_kept=True))
    failures = []
    try:
        _build_folders.append(tempfile.TemporaryDirectory(prefix="gradtx-", ignore_cleanup_errors=True))
        path, binary = (Path(_build_folders[-1].name, name) for name in ("library.cpp", "library.so"))
        path.write_text(source)
        for flags in choices:
            built = subprocess.run([*compiler, path, *flags, "-o", binary], capture_output=True, timeout=600)
            if built.returncode == 0:
                return Library(key, binary, loader, is_kept=False)
            failures.append(built.stderr.decode(errors="replace").strip()[-400:] or f"status {built.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        failures.append(str(error))
    raise BuildError(f"the C++ compiler {compiler[0]} failed: {failures[-1]}")


def cache_folder() -> Path:
    if chosen := os.environ.get("GRADTX_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gradtx")


def _find_compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(
            f"there is no C++ compiler: CXX is {os.environ['CXX']!r}, which is no command ({error})"
        ) from None
    for name in chosen[:1] or ["g++", "c++", "clang++"]:
        if found := shutil.which(name):
            return [found, *chosen[1:]]
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "install g++, or set CXX"
    raise BuildError(f"there is no C++ compiler: {missing}")


def _find_cached(key: str) -> Path | None:
    # Loading a truncated library can kill the process, so each name carries a digest of the contents.
    paths = cache_folder().glob(f"{key}-*.so")
    return next((path for path in paths if path.stem == f"{key}-{_digest(path.read_bytes())}"), None)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def _processor() -> list[str]:
    """What -march=native depends on. A home folder may be shared between different machines."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    return [platform.machine(), platform.processor()]
