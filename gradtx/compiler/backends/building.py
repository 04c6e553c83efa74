"""Chooses a back end for a plan, builds its kernels and tests them."""

import os

import torch

from gradtx.compiler.backends.cpp_backend import CppBackend
from gradtx.compiler.backends.self_test import self_test
from gradtx.compiler.backends.triton_backend import TritonBackend
from gradtx.compiler.planning.planner import Plan
from gradtx.compiler.runtime.backend import BackendError, NativeBackend
from gradtx.compiler.runtime.workspace import Geometry
from gradtx.core import progress
from gradtx.core.devices import kernel_language


@progress.showing("building kernels")
def build(plan: Plan, geometry: list[Geometry], device: torch.device) -> NativeBackend:
    """Verified kernels for `plan`. Raises BackendError if there are none to be had."""
    language = kernel_language(device)
    if language is None:
        raise BackendError(f"there is no back end for the device {device.type!r}")
    if os.environ.get("GRADTX_BACKEND") == "triton" and language != "Triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise BackendError("GRADTX_BACKEND=triton runs on the CPU only with TRITON_INTERPRET=1")
        language = "Triton"
    backend = TritonBackend(plan, geometry, device) if language == "Triton" else CppBackend(plan, geometry)
    if not backend.is_verified:
        try:
            self_test(plan, backend, device)
        except BackendError:
            raise
        except Exception as error:  # Triton's failures have no common type.
            raise BackendError(f"a {backend.name} kernel failed to build or run: {error}") from error
        backend.mark_verified()
    return backend
