"""The check of `checks.py` as one C++ loop over torch's own tensor objects.

It depends on torch's binary interface. So it is built against the installed headers, cached by the versions of torch
and Python, and tested whenever it is loaded.
"""

import ctypes
import functools
import itertools
import os
import sys
import sysconfig
from array import array
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradtx import toolchain, torch_internals
from gradtx.core import progress
from gradtx.core.devices import HOST
from gradtx.execution.checks import Check, Finding
from gradtx.tensors.memory import Span, reach
from gradtx.tensors.sharding import local

_OBJECT, _WORD = ctypes.py_object, ctypes.c_int64
_ARGUMENTS = {
    "start": [_OBJECT, _WORD],
    "remember": [_OBJECT, _OBJECT, _WORD, _WORD],
    "compare": [_OBJECT] * 4 + [_WORD] * 6,
    "bump_versions": [_OBJECT] * 2 + [_WORD] * 3,
}


class Walker:
    """The loaded library."""

    def __init__(self, library: toolchain.Library) -> None:
        self.functions = library.functions
        for name, arguments in _ARGUMENTS.items():
            function = getattr(self.functions, name)
            function.argtypes, function.restype = arguments, _WORD
        sample = torch.empty(0, device=HOST)
        self.fields: int = self.functions.start(
            sample, torch_internals.object_address(sample)
        )  # Of a record. 0 if it cannot find tensors.


class NativeCheck(Check):
    """Every tensor that it is to remember must be addressed, and a gradient must have its parameter's rank."""

    def __init__(self, walker: Walker, written: Sequence[Tensor], parameters: int, nowhere: int) -> None:
        self._functions = walker.functions
        ranks = [local(tensor).ndim for tensor in (*written, *written[:parameters])]
        self._offsets = array("q", itertools.accumulate((walker.fields + 2 * rank for rank in ranks), initial=0))
        self._records = array("q", bytes(8 * self._offsets[-1]))
        for offset, rank in zip(self._offsets, ranks, strict=False):
            self._records[offset] = rank
        self._specs: list[object] = [None] * len(ranks)
        self._classes: set[type] = set()  # Records hold their addresses.
        self._guarded = array("q"), array("q")
        super().__init__(written, parameters, nowhere)

    def guard(self, spans: Sequence[Span]) -> None:
        super().guard(spans)
        self._guarded = array("q", self.starts), array("q", self.ends)

    def remember(self, position: int, tensor: Any) -> None:
        part = local(tensor)
        assert part.ndim == self._records[self._offsets[position]]
        self._classes |= {type(tensor), type(part)}
        record = _address(self._records) + 8 * self._offsets[position]
        self._specs[position] = None if part is tensor else torch_internals.shard_spec(tensor)
        self._functions.remember(tensor, part, reach(part), record)

    def compare(self, written: list[Any], grads: list[Any]) -> tuple[Finding, list[int]]:
        assert (len(written), len(grads)) == (self.written_count, self.parameters)
        odd: list[int] = []
        tables = _address(self._records), _address(self.addresses), self.nowhere
        guarded = *map(_address, self._guarded), len(self._guarded[0])
        return Finding(self._functions.compare(written, grads, self._specs, odd, *tables, *guarded)), odd

    def bump_versions(self, written: list[Tensor], pairs: Tensor) -> None:
        self._functions.bump_versions(written, self._specs, _address(self.addresses), pairs.data_ptr(), len(pairs))


@functools.cache
def start_loading() -> Future[Walker | str]:
    """A build takes seconds, so it runs in a thread, beside the making of the state and of the kernels."""
    pool = ThreadPoolExecutor(1, "gradtx")
    try:
        return pool.submit(_load)
    finally:
        pool.shutdown(wait=False)


if hasattr(os, "register_at_fork"):  # A forked process has no thread to finish a build.
    os.register_at_fork(after_in_child=start_loading.cache_clear)


@progress.showing("building the check of tensors")
def load_walker() -> Walker | str:
    """The library, or why there is none."""
    return start_loading().result()


def _load() -> Walker | str:
    root = Path(torch.__file__).parent
    flags = [
        *["-O2", "-std=c++20", "-shared", "-fPIC", "-DNDEBUG"],
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *[f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}", f"-L{root / 'lib'}", "-lc10"],
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
    ]
    versions = torch.__version__, torch.version.git_version, sys.version
    try:
        library = toolchain.build(Path(__file__).with_suffix(".cpp").read_text(), [flags], versions, ctypes.PyDLL)
    except toolchain.BuildError as error:
        return str(error)
    walker = Walker(library)
    if not walker.fields or not _reads_tensors_right(walker):
        return "it misread a test tensor"
    if not library.is_kept:
        library.keep()
    return walker


def _reads_tensors_right(walker: Walker) -> bool:
    memory = torch.zeros(9, dtype=torch.float32, device=HOST)
    param, grad = memory[1:5].view(2, 2), memory[5:].view(2, 2)
    check = NativeCheck(walker, [param], 1, nowhere=8)
    check.remember(1, grad)
    check.guard([Span(param.data_ptr(), grad.data_ptr())])
    found = [check.compare([param], [each]) for each in (grad.T, memory[4:8].view(2, 2), grad.view(torch.int32), grad)]
    version, addresses = torch_internals.version(param), list(check.addresses)
    check.bump_versions([param], torch.tensor([[0, 2]], device=HOST))
    memory.untyped_storage().resize_(16)
    return (
        found == [(Finding.MOVED, [0]), (Finding.SAME, [0]), (Finding.SAME, [0]), (Finding.SAME, [])]
        and addresses == [check.starts[0], check.ends[0], 1, 1]
        and torch_internals.version(param) == version + 1
        and check.compare([param], [None])[0] == Finding.CHANGED
    )


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]
