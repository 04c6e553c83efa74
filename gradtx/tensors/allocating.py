"""Fresh tensors, in memory that earlier ones have given back.

On the CPU torch returns a large allocation to the system when it is freed, and the first touch of a new one then costs
several times a pass over it. On other devices torch keeps such memory itself.
"""

import ctypes
import math
import mmap
import sys
import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from gradtx.core.devices import HOST

LEAST_BYTES = 1 << 20

Spares = dict[int, list[mmap.mmap]]  # By size.


class Recycler:
    def __init__(self) -> None:
        self._spares: Spares = defaultdict(list)

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """`strides` must be dense. A large tensor's storage cannot be resized."""
        size = math.prod(shape) * dtype.itemsize
        if size < LEAST_BYTES or device != HOST or sys.platform != "linux":
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        mapping = self._spares[size].pop() if self._spares[size] else _new_mapping(size)
        # The storage keeps this alive, so it ends with the last tensor, view or array that uses the memory.
        lease = (ctypes.c_char * size).from_buffer(mapping)
        weakref.finalize(lease, _give_back, weakref.ref(self), mapping).atexit = False
        storage = torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    def drop_spares(self) -> None:
        """Call it once a step has all its tensors, so that no more is kept than one step gives back."""
        self._spares.clear()


def _new_mapping(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # It is only advice, which a kernel may not know.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _give_back(owner: "weakref.ref[Recycler]", mapping: mmap.mmap) -> None:
    if recycler := owner():
        recycler._spares[len(mapping)].append(mapping)
