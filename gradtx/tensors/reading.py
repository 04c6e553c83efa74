"""Reads a device's value on the host a step later."""

from collections.abc import Callable

import torch
from torch import Tensor


def read_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start to copy it. The function gives the copy."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
    if not tensor.is_cuda:
        return lambda: copy
    arrived = torch.cuda.Event()
    arrived.record(torch.cuda.current_stream(tensor.device))

    def read() -> Tensor:
        # A whole forward and backward pass were queued after the copy, so this never leaves the device idle.
        arrived.synchronize()
        return copy

    return read
