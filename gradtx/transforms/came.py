"""CAME: Adafactor with a momentum that is scaled by how well it predicts the updates."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Transform,
    chain,
    factory,
    per_tensor,
    within,
)
from gradtx.core.hyperparameters import HyperparameterSpec
from gradtx.transforms.adafactor import over_factored_rms, scale_by_factored_rms, zero_factors
from gradtx.transforms.adam import Betas
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.descending import descend
from gradtx.transforms.moments import (
    average,
)


@factory
def scale_by_confidence(
    beta1: Hyperparameter = 0.9, beta3: Hyperparameter = 0.9999, confidence_eps: Hyperparameter = 1e-16
) -> Transform:
    """Give `m / sqrt(S)`, where `S` is a factored average of `(g - m)^2 + confidence_eps`. A vector gets `m`.

    Luo et al. 2023, arXiv:2307.02047.

    >>> tx, p = gx.scale_by_confidence(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.3000, -0.4000])
    """

    def init(param: Tensor) -> Entries:
        return {"exp_avg": torch.zeros_like(param)} | (zero_factors(param, "exp_avg_res") if param.ndim > 1 else {})

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, beta1: Tensor, beta3: Tensor, confidence_eps: Tensor
    ) -> Output:
        first = average(state["exp_avg"], grad, beta1)
        if grad.ndim < 2:
            return Output(first, {"exp_avg": first})
        direction, factors = over_factored_rms(first, grad - first, state, "exp_avg_res", 1 - beta3, confidence_eps)
        return Output(direction, {"exp_avg": first} | factors)

    betas: dict[str, Any] = {"beta1": within(beta1, "[0, 1)"), "beta3": within(beta3, "[0, 1)")}
    return per_tensor("scale_by_confidence", update, init, **betas, confidence_eps=within(confidence_eps, "[0, inf)"))


@factory
def came(
    lr: Hyperparameter = 2e-4,
    betas: Betas = (0.9, 0.999, 0.9999),
    eps: tuple[Hyperparameter, Hyperparameter] = (1e-30, 1e-16),
    clip_threshold: Hyperparameter = 1.0,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """CAME: `p -= lr * (scale_by_confidence(u) + weight_decay * p)`, where `u` is Adafactor's clipped direction.

    In param groups, `betas` is `beta1` to `beta3`, and `eps` is `eps` and `confidence_eps`.
    Luo et al. 2023, arXiv:2307.02047.

    >>> tx, p = gx.came(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.0100,  0.0100])
    """
    # These refuse a bad tuple under the name that the caller used.
    HyperparameterSpec("betas", within(betas, "[0, 1)", 3))
    HyperparameterSpec("eps", within(eps, "[0, inf)", 2))
    adafactors = scale_by_factored_rms(eps=eps[0], beta2=betas[1]), clip_by_block_rms(clip_threshold)
    rule = chain(*adafactors, scale_by_confidence(betas[0], betas[2], eps[1]))
    return descend(rule, lr, weight_decay, True, maximize, state_dtype)
