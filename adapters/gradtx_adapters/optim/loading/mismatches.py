"""Where a checkpoint does not fit the optimizer. The options of a load only say which mismatches are errors."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.core.messages import brief
from gradtx.tensors.memory import is_freed


def refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint cannot be loaded: {reason}. Nothing was changed.")


@dataclass(frozen=True)
class LoadReport:
    """What `load_state_dict(strict=False)` did. It prints as a summary.

    Each item is `<owner>: <what>`, such as "head.weight: scale_by_adam.exp_avg", "shared: skip_on_spike.loss_history"
    or "group 0: lr".

    Attributes:
        kept: Taken from the checkpoint.
        started: Missing from the checkpoint or unusable, and so initialized as in a new optimizer.
        dropped: In the checkpoint, but not loaded.
    """

    kept: list[str] = field(default_factory=list)
    started: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for verb, items in vars(self).items():
            owners: dict[str, list[str]] = {}
            for owner, _, what in (item.partition(": ") for item in items):
                owners.setdefault(what, []).append(owner)
            shown = [
                f"{what} ({each[0]}{f' and {len(each) - 1} more' * (len(each) > 1)})" for what, each in owners.items()
            ]
            lines.append(f"{verb.capitalize()}: {', '.join(shown) or 'nothing'}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Mismatches:
    """Each method raises if its kind is an error. Otherwise the load goes on, and `report` tells what it did."""

    allows_misfits: bool
    allows_other_dtypes: bool
    report: LoadReport = field(default_factory=LoadReport)

    def misfit(self, reason: str) -> None:
        """The checkpoint is sound, but of another chain or model."""
        if not self.allows_misfits:
            raise ValueError(
                f"{refusal(reason)} To load the state that matches and initialize the rest, call load_state_dict with "
                "strict=False, or where a framework loads, build the optimizer with strict_loading=False."
            )

    def other_dtype(self, reason: str) -> None:
        if not self.allows_other_dtypes:
            raise refusal(f"{reason}. Pass convert_dtypes=True to load_state_dict to convert it")

    def has_shape(self, entry: Any, description: str, shape: tuple[int, ...], device: torch.device) -> bool:
        """Anything but a tensor with values is damage, and always an error."""
        if not isinstance(entry, Tensor):
            raise refusal(f"{description} is {brief(entry)} in it, but a tensor of shape {tuple(shape)} here")
        if entry.shape != shape:
            self.misfit(f"{description} has shape {tuple(entry.shape)} in it, but has shape {tuple(shape)} here")
            return False
        check_values(entry, description, device)
        return True


def check_values(entry: Tensor, description: str, device: torch.device) -> None:
    if (entry.is_meta and device.type != "meta") or entry.layout != torch.strided or is_freed(entry):
        raise refusal(f"{description} has no dense values in it: it is sparse, freed or on the meta device")
