"""Fresh tensors for kernels to fill."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def fresh(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On Linux a large one asks for huge pages. Touching new memory 4 kB at a time costs more than a whole step."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if _LIBC and tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
