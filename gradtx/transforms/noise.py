"""Gradient noise."""

import hashlib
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
from gradtx.core.randomness import INCREMENT, mixed, normal_from
from gradtx.transforms.moments import (
    zero_step,
)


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
            key = mixed(torch.arange(size, device=param.device) + int.from_bytes(digest))
            keys[f"noise_key_{dim}"] = key if param.ndim else key[0]
        return keys

    def update(state: Entries, grad: Tensor, param: Tensor, *, eta: Tensor, gamma: Tensor) -> Output:
        step = state["step"] + 1
        key = step * INCREMENT
        for dim in range(max(1, grad.ndim)):
            along = state[f"noise_key_{dim}"]
            for _ in range(dim + 1, grad.ndim):
                along = along.unsqueeze(-1)
            key = key + along
        return Output(grad + (eta / widen(step) ** gamma).sqrt() * normal_from(mixed(key), grad.dtype), {"step": step})

    ranges: dict[str, Any] = {"eta": within(eta, "[0, inf)"), "gamma": within(gamma, "[0, inf)")}
    return per_tensor("add_noise", update, init, **ranges)
