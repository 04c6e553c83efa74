"""Random numbers that are a pure function of a key and of each element's position, so that they fuse.

The generator is SplitMix64. Steele, Lea and Flood 2014, "Fast splittable pseudorandom number generators".
"""

import hashlib
import math
import re

import torch
from torch import Tensor

from gradtx.core.messages import brief
from gradtx.core.numerics import element_position, working_dtype
from gradtx.torch_internals import constant_when_compiled

RANDOM_KEY = "random_key"
SEED = "seed"
# As signed numbers.
INCREMENT, _FIRST, _SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_BITS = 24
# What DDP, torch.compile and activation checkpointing add to a parameter's name.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.")


def uniform(random_key: Tensor, like: Tensor) -> Tensor:
    """Numbers from 0 up to but not including 1, in the shape of `like`. The same key gives the same numbers.

    A rule gets a key by taking the keyword `random_key`. For several independent draws, see `fold_in`.

    >>> def drop_half(state, grad, param, *, random_key):
    ...     return torch.where(gx.uniform(random_key, grad) < 0.5, 0.0, 2 * grad), state
    >>> tx, p = gx.per_tensor("drop_half", drop_half), torch.ones(10_000)
    >>> tx(tx.init(p), p, p)[0].mean().round(decimals=1)
    tensor(1.)
    """
    return _fraction(_bits(random_key, like), 0, working_dtype(like.dtype))


def normal(random_key: Tensor, like: Tensor) -> Tensor:
    """Standard normal numbers in the shape of `like`, as `uniform` gives uniform ones.

    >>> gx.normal(torch.tensor(7), torch.empty(10_000)).std().round(decimals=1)
    tensor(1.)
    """
    return normal_from(_bits(random_key, like), working_dtype(like.dtype))


def fold_in(random_key: Tensor, number: int | Tensor) -> Tensor:
    """A further key for each whole number, whose draws are independent of all others.

    >>> first, second = (gx.uniform(gx.fold_in(torch.tensor(7), each), torch.empty(())) for each in (1, 2))
    >>> bool(first == second)
    False
    """
    if isinstance(number, float) or (isinstance(number, Tensor) and number.is_floating_point()):
        raise TypeError(f"fold_in takes a whole number, but got {brief(number)}.")
    return mixed(mixed(_checked(random_key) ^ _SECOND) + number)


@constant_when_compiled
def digest(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(WRAPPERS.sub("", name).encode(), digest_size=6).digest())


def mixed(x: Tensor) -> Tensor:
    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))

    return folded(folded(folded(x, 30) * _FIRST, 27) * _SECOND, 31)


def normal_from(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """By Box and Muller's method."""
    radius, angle = (_fraction(bits, shift, dtype) for shift in (0, 32))
    return torch.sqrt(-2 * (1 - radius).log()).mul(torch.cos(2 * math.pi * angle))


def _fraction(bits: Tensor, shift: int, dtype: torch.dtype) -> Tensor:
    return ((bits >> shift) & ((1 << _BITS) - 1)).int().to(dtype) * 2.0**-_BITS


def _bits(key: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, Tensor):
        raise TypeError(f"like must be a tensor in the shape of the numbers to draw, but is {brief(like)}.")
    return mixed((_checked(key) + INCREMENT) + element_position(like) * INCREMENT)


def _checked(key: Tensor) -> Tensor:
    if not isinstance(key, Tensor) or key.dtype != torch.int64:
        raise TypeError(f"A key must be a rule's keyword random_key, or come from fold_in, but this is {brief(key)}.")
    return key
