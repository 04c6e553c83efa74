"""Finds values in a checkpoint that no run reaches."""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.core.codecs import NOISE_COUNT
from gradtx.tensors.sharding import local
from gradtx_adapters.optim.loading.mismatches import refusal

_COUNTS = ("step", "calls", "run_length", "times_rounded", NOISE_COUNT)


class Judged(NamedTuple):
    name: str
    description: str
    entry: Tensor
    initial: Callable[[], Tensor]


def check_plausible(entries: Iterable[Judged]) -> None:
    """Refuse a negative count, and warn of state that is not finite, unless the entry starts out so."""
    ruined = []
    for name, description, entry, initial in entries:
        if (values := local(entry)).is_meta or not values.numel():
            continue
        is_count = not values.ndim and not values.is_complex() and (name in _COUNTS or name.endswith("_count"))
        if is_count and not values >= 0 and initial() >= 0:
            raise refusal(f"it is damaged: {description} is a count, but is {values.item()}")
        if not _is_finite(values) and _is_finite(local(initial())):
            ruined.append(description)
    if ruined:
        warnings.warn(
            f"The checkpoint has NaN or infinity in {', '.join(ruined[:3])}{' and more' * (len(ruined) > 3)}, which "
            "will spread to the weights. Load an earlier one, or delete those parameters' state.",
            stacklevel=2,
        )


def _is_finite(values: Tensor) -> bool:
    """With no temporary of the tensor's size."""
    can_tell = values.is_floating_point() and values.itemsize > 1
    return not can_tell or bool(torch.stack(torch.aminmax(values)).isfinite().all())
