"""Gradient noise."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Transform,
    factory,
    per_tensor,
    within,
)
from gradtx.core.limits import check_count
from gradtx.core.numerics import widen
from gradtx.transforms.moments import (
    zero_step,
)

# SplitMix64's, as signed numbers.
_INCREMENT, _FIRST, _SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_BITS = 24


@factory
def add_noise(eta: Hyperparameter = 0.01, gamma: Hyperparameter = 0.55, seed: int = 0) -> Transform:
    """Give `g + sqrt(eta / t ** gamma) * z`, for standard normal `z`. Neelakantan et al. 2015, arXiv:1511.06807.

    `z` is a function of the seed, the parameter's name, the element's position and the step. So replicas stay equal,
    and a resume is exact, on other shards too. The state has a key of 8 bytes for each index of each dimension.

    >>> tx, p = gx.add_noise(1.0), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.9471, -2.6129])
    """
    check_count("seed", seed, 0, 2**63 - 1)

    def init(param: Tensor, *, param_name: str) -> Entries:
        keys = {"step": zero_step(param)}
        for dim, size in enumerate(param.shape or (1,)):
            digest = hashlib.blake2b(repr((seed, param_name, dim)).encode(), digest_size=7).digest()
            key = _mixed(torch.arange(size, device=param.device) + int.from_bytes(digest))
            keys[f"noise_key_{dim}"] = key if param.ndim else key[0]
        return keys

    def update(state: Entries, grad: Tensor, param: Tensor, *, eta: Tensor, gamma: Tensor) -> Output:
        step = state["step"] + 1
        key = step * _INCREMENT
        for dim in range(max(1, grad.ndim)):
            along = state[f"noise_key_{dim}"]
            for _ in range(dim + 1, grad.ndim):
                along = along.unsqueeze(-1)
            key = key + along
        return Output(grad + (eta / widen(step) ** gamma).sqrt() * _normal(_mixed(key), grad.dtype), {"step": step})

    ranges: dict[str, Any] = {"eta": within(eta, "[0, inf)"), "gamma": within(gamma, "[0, inf)")}
    return per_tensor("add_noise", update, init, **ranges)


def _mixed(x: Tensor) -> Tensor:
    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))

    return folded(folded(folded(x, 30) * _FIRST, 27) * _SECOND, 31)


def _normal(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """By Box and Muller's method."""
    radius, angle = (((bits >> shift) & (2**_BITS - 1)).int().to(dtype) * 2.0**-_BITS for shift in (0, 32))
    return torch.sqrt(-2 * (1 - radius).log()) * torch.cos(2 * math.pi * angle)
