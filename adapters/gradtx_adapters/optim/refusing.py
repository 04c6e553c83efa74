"""Refusing a checkpoint, and the checks that any of its tensors must pass."""

from typing import Any

import torch
from torch import Tensor

from gradtx.tensors.memory import is_freed


def refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint cannot be loaded: {reason}. Nothing was changed.")


def check_values(entry: Tensor, description: str, device: torch.device) -> None:
    if (entry.is_meta and device.type != "meta") or entry.layout != torch.strided or is_freed(entry):
        raise refusal(f"{description} has no dense values in it: it is sparse, freed or on the meta device")


def check_entry(entry: Any, description: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(entry, Tensor) or entry.shape != shape:
        found = f"has shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else f"is {entry!r}"
        raise refusal(f"{description} {found} in it, but has shape {tuple(shape)} here")
    check_values(entry, description, device)
    return entry
