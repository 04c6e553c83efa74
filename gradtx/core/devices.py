"""What each kind of device can do. No other module names one."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradtx.torch_internals import constant_when_compiled, is_transformed

HOST = torch.device("cpu")


class Traits(NamedTuple):
    """The defaults are for a device such as XLA's, whose tensors only describe a computation."""

    is_accelerator: bool = False  # It works through a queue, so reading a value makes the host wait.
    # What `data_ptr()` is. A handle names a storage, and so tells nothing of where that lies among the others.
    pointers: Literal["addresses", "handles"] | None = None
    kernels: Literal["C++", "Triton"] | None = None
    has_float64: bool | None = False  # None if the device must be asked.
    has_streams: bool = False  # With events and pinned memory, so that copies need not wait.
    has_fast_float16: bool = False  # In matmuls.


_TRITONS = Traits(True, "addresses", "Triton", has_float64=True, has_streams=True, has_fast_float16=True)
_OTHER_ACCELERATOR = Traits(True, "handles", has_float64=None, has_streams=True)
KINDS = {
    "cpu": Traits(False, "addresses", "C++", has_float64=True),
    "cuda": _TRITONS,  # ROCm's cards too.
    "xpu": _TRITONS._replace(has_float64=None),
    "mps": Traits(True, "handles"),
    "meta": Traits(has_float64=True),
}

_meta_has_float64 = ContextVar("meta_has_float64", default=True)


def traits(device: torch.device) -> Traits:
    if known := KINDS.get(device.type):
        return known
    return _OTHER_ACCELERATOR if device.type == _accelerator().type else Traits()


def _accelerator() -> torch.device:
    """The kind that torch was built for, whether or not the machine has one."""
    return torch.accelerator.current_accelerator() or HOST


def fastest() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or HOST


@constant_when_compiled
def has_float64(device: torch.device) -> bool:
    if device.type == "meta":
        return _meta_has_float64.get()
    if (known := traits(device).has_float64) is not None:
        return known
    return _asked_for_float64(device)


@cache
def _asked_for_float64(device: torch.device) -> bool:
    if device.type == "xpu":  # It makes such a tensor in any case, and fails only in a kernel.
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    with ThreadPoolExecutor(1) as thread:  # No tracer or fake mode of this thread may answer in the device's place.
        return thread.submit(lambda: torch.empty(0, dtype=torch.float64, device=device)).exception() is None


@contextmanager
def meta_standing_for(device: torch.device) -> Iterator[None]:
    """Meanwhile a rule sees on the meta device the dtypes that it would see on `device`."""
    token = _meta_has_float64.set(has_float64(device))
    try:
        yield
    finally:
        _meta_has_float64.reset(token)


def kernel_language(device: torch.device) -> Literal["C++", "Triton"] | None:
    """Kernels take their sums in float64, so a device without it has none."""
    return traits(device).kernels if has_float64(device) else None


class TritonTarget(NamedTuple):
    lanes: int = 32  # Of a warp.
    is_nvidia: bool = True
    rounds_to_bfloat16: bool = True  # Whether a cast is known to, to the nearest even number.


def triton_target(device: torch.device) -> TritonTarget:
    if device.type == "xpu":
        return TritonTarget(is_nvidia=False, rounds_to_bfloat16=False)
    if device.type != "cuda":
        return TritonTarget()
    card = torch.cuda.get_device_properties(device)
    return TritonTarget(card.warp_size, not torch.version.hip, rounds_to_bfloat16=card.major >= 8)


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, whatever its arguments lie on."""
    return torch.accelerator.device_index(device.index) if traits(device).has_streams else nullcontext()


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device) if traits(device).has_streams else None


def can_capture(device: torch.device) -> bool:
    """Whether it has graphs, as CUDA does."""
    return traits(device).has_streams and hasattr(torch.get_device_module(device), "is_current_stream_capturing")


def is_capturing(device: torch.device) -> bool:
    return can_capture(device) and bool(torch.get_device_module(device).is_current_stream_capturing())


@contextmanager
def without_autocast(*devices: torch.device) -> Iterator[None]:
    """A rule's matmuls must keep the dtype that it chose, wherever it is called from."""
    with ExitStack() as stack:
        for kind in {device.type for device in devices}:
            if _has_autocast(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@constant_when_compiled
def _has_autocast(kind: str) -> bool:
    return bool(torch.amp.is_autocast_available(kind))


def keeping_random_state(device: torch.device) -> AbstractContextManager[object]:
    is_accelerator = traits(device).is_accelerator
    kept: AbstractContextManager[object] = (
        torch.random.fork_rng([device], device_type=device.type) if is_accelerator else torch.random.fork_rng([])
    )
    return kept


def pinned(tensor: Tensor) -> Tensor:
    """Always a copy. Its allocator uses the memory again only once a copy from it is done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=True).copy_(tensor)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, in float32 if the device has no float64. The host waits only if it is the receiver."""
    if tensor.device == device:
        return tensor
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    other = device if tensor.is_cpu else tensor.device if device == HOST else HOST
    if torch.compiler.is_compiling() or is_transformed() or not traits(other).has_streams or is_capturing(other):
        return tensor.to(device)
    return pinned(tensor).to(device, non_blocking=True) if tensor.is_cpu else read_later(tensor)()


def read_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start to copy a tensor to the host. The function gives the copy, and waits for nothing that was queued later."""
    if (stream := current_stream(tensor.device)) is None:
        kept = tensor.clone()
        return lambda: kept.to(HOST)
    copy, arrived = tensor.to(HOST, non_blocking=True), stream.record_event()

    def read() -> Tensor:
        arrived.synchronize()
        return copy

    return read
