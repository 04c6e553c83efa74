"""The floor: read the gradient once for a norm, then read four flat arrays and write three, with no real maths."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from gradtx.compiler.backends.triton_backend import jit_function

_CPP = """
extern "C" void stream(const float* g, float* p, float* m, float* v, long n, int threads) {
    float total = 0;
    #pragma omp parallel for simd reduction(+:total) num_threads(threads)
    for (long i = 0; i < n; i++) total += g[i];
    #pragma omp parallel for simd num_threads(threads)
    for (long i = 0; i < n; i++) { float x = g[i]; p[i] += x; m[i] += x; v[i] += total; }
}
"""
_TRITON = """\
def kernel(g, p, m, v, n):
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    x = tl.load(g + i, mask=i < n)
    tl.store(p + i, tl.load(p + i, mask=i < n) + x, mask=i < n)
    tl.store(m + i, tl.load(m + i, mask=i < n) + x, mask=i < n)
    tl.store(v + i, tl.load(v + i, mask=i < n) + x, mask=i < n)
"""


def streaming_step(like: Tensor) -> Callable[[Tensor], object]:
    arrays, size = [torch.zeros_like(like) for _ in range(3)], like.numel()
    if like.is_cuda:
        launch = jit_function(_TRITON)[(-(-size // 1024),)]
        return lambda grad: (grad.sum(), launch(grad, *arrays, size))
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "stream.cpp"), Path(folder, "stream.so")
        source.write_text(_CPP)
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        stream = ctypes.CDLL(str(library)).stream
    stream.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_long, ctypes.c_int]
    return lambda grad: stream(*(each.data_ptr() for each in (grad, *arrays)), size, torch.get_num_threads())
