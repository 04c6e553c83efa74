"""Refusing a checkpoint, and the checks that any of its tensors must pass."""

from typing import Any

import torch
from torch import Tensor

from gradtx.tensors.memory import is_freed


def refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint cannot be loaded: {reason}. Nothing was changed.")


def misfit(reason: str) -> ValueError:
    """For a checkpoint that is sound, but of another chain or model."""
    return ValueError(
        f"{refusal(reason)} To keep all that fits and start the rest afresh, call load_state_dict with strict=False, "
        "or where a framework loads, build the optimizer with strict_loading=False."
    )


def check_values(entry: Tensor, description: str, device: torch.device) -> None:
    if (entry.is_meta and device.type != "meta") or entry.layout != torch.strided or is_freed(entry):
        raise refusal(f"{description} has no dense values in it: it is sparse, freed or on the meta device")


def check_entry(entry: Any, description: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(entry, Tensor):
        raise refusal(f"{description} is {entry!r:.80} in it, but a tensor of shape {tuple(shape)} here")
    if entry.shape != shape:
        raise misfit(f"{description} has shape {tuple(entry.shape)} in it, but has shape {tuple(shape)} here")
    check_values(entry, description, device)
    return entry
