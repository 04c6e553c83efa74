"""The host's copies of counts that lie on a device, from which it can tell a step's gates without waiting.

A copy belongs to the tensor, not to a program, because one program may write a count that another reads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradtx.core.devices import HOST, read_later
from gradtx.torch_internals import version


class _Copy(NamedTuple):
    version: int | None  # Of the count when it had this value. None if it may change unseen.
    values: Callable[[], list[int]]
    position: int


_copies = WeakIdKeyDictionary()


def is_count(dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or shape)


def on_host(counts: Sequence[Tensor]) -> Tensor:
    """Their values as a vector. The device is asked only at first, and after something else has changed one."""
    copies: list[_Copy] = [copy for each in counts if (copy := _copies.get(each)) and copy.version == version(each)]
    if len(copies) == len(counts):
        return torch.tensor([each.values()[each.position] for each in copies], dtype=counts[0].dtype, device=HOST)
    values = _joined(counts).to(HOST, copy=True)
    remember(counts, lambda: values)
    return values


def remember(counts: Sequence[Tensor], read: Callable[[], Tensor]) -> None:
    """`read` gives the values that they have now: a vector, or one for all."""
    length = len(counts)
    values = functools.cache(lambda: read().expand(length).tolist())
    for position, count in enumerate(counts):
        # A tensor that was made under `inference_mode` has no version.
        if not count.is_inference() and (count not in _copies or _copies[count].version is not None):
            _copies[count] = _Copy(version(count), values, position)


def fetch(counts: Sequence[Tensor]) -> None:
    """Start to copy them. A forward and a backward pass come before the next step, so that leaves no device idle."""
    remember(counts, read_later(_joined(counts)))


def is_followed(count: Tensor) -> bool:
    """Whether some program has asked for it, so that whoever writes it should `fetch` it."""
    return count in _copies and _copies[count].version is not None


def stop_following(counts: Sequence[Tensor]) -> None:
    """For good, since a captured graph advances them at every replay."""
    for count in (each for each in counts if not each.is_inference()):
        _copies[count] = _Copy(None, list, 0)


def _joined(counts: Sequence[Tensor]) -> Tensor:
    return counts[0].view(1) if len(counts) == 1 else torch.stack([each.view(()) for each in counts])
