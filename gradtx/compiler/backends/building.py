"""Chooses a back end for a plan, builds its kernels and tests them."""

import os

import torch

from gradtx.compiler.backends.cpp_backend import CppBackend
from gradtx.compiler.backends.self_test import self_test
from gradtx.compiler.backends.triton_backend import TritonBackend
from gradtx.compiler.planning.planner import Plan
from gradtx.compiler.runtime.backend import BackendError, NativeBackend
from gradtx.compiler.runtime.workspace import Geometry


def check_device(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"there is no back end for the device {device.type!r}")


def build(plan: Plan, geometry: list[Geometry], device: torch.device) -> NativeBackend:
    """Verified kernels for `plan`. Raises BackendError if there are none to be had."""
    interprets = os.environ.get("GRADTX_BACKEND") == "triton"
    if interprets and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise BackendError("GRADTX_BACKEND=triton runs on the CPU only with TRITON_INTERPRET=1")
    backend = (
        TritonBackend(plan, geometry, device) if interprets or device.type == "cuda" else CppBackend(plan, geometry)
    )
    if not backend.is_verified:
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                self_test(plan, backend, device)
        except BackendError:
            raise
        except Exception as error:  # Triton's failures have no common type.
            raise BackendError(f"a {backend.name} kernel failed to build or run: {error}") from error
        backend.mark_verified()
    return backend
