"""The trust ratio, and the optimizers for large batches that use it: LAMB and LARS."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Transform,
    chain,
    each_tensor,
    factory,
    map_stages,
    norm,
    per_tensor,
    within,
)
from gradtx.transforms.adam import Betas, scale_by_adam
from gradtx.transforms.descending import ascending
from gradtx.transforms.momentum import trace
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr, scaled


@factory
def scale_by_trust_ratio(
    min_norm: Hyperparameter = 0.0, trust_coefficient: Hyperparameter = 1.0, eps: Hyperparameter = 0.0
) -> Transform:
    """Multiply each tensor's update by `trust_coefficient * norm(p) / (norm(g) + eps)`, or by 1 if a norm is 0.

    Both norms count as at least `min_norm`. In param groups, `eps` is `trust_eps`. You et al. 2017, arXiv:1708.03888.

    >>> tx, p = gx.scale_by_trust_ratio(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.8485, -1.1314])
    """

    @each_tensor(offers=["rate"])
    def update(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        min_norm: Tensor,
        trust_coefficient: Tensor,
        trust_eps: Tensor,
        rate: Tensor,
    ) -> Output:
        weights, step = (torch.maximum(norm(each), min_norm) for each in (param, grad))
        is_zero = (weights == 0) | (step == 0)
        ratio = trust_coefficient * weights / torch.where(is_zero, 1.0, step + trust_eps)
        # Beside a tiny update the ratio can overflow float32, though their product does not.
        return scaled(grad, torch.where(is_zero, 1.0, ratio.clamp(max=torch.finfo(grad.dtype).max)), rate)

    given = {"min_norm": min_norm, "trust_coefficient": trust_coefficient, "trust_eps": eps}
    ranges: dict[str, Any] = {name: within(each, "[0, inf)") for name, each in given.items()}
    return per_tensor("scale_by_trust_ratio", update, **ranges)


@factory
def lamb(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """LAMB: `p -= lr * norm(p) * u / norm(u)`, where `u` is AdamW's direction with its decay.

    You et al. 2020, arXiv:1904.00962.

    >>> tx, p = gx.lamb(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    moments = with_state_dtype(scale_by_adam(betas, eps), state_dtype)
    return chain(
        *ascending(maximize), moments, add_decayed_weights(weight_decay), scale_by_trust_ratio(), scale_by_lr(lr)
    )


@factory
def lars(
    lr: Hyperparameter,
    momentum: Hyperparameter = 0.9,
    weight_decay: Hyperparameter = 0.0,
    trust_coefficient: Hyperparameter = 1e-3,
    eps: Hyperparameter = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """LARS: `b = momentum * b + lr * trust_coefficient * norm(p) * u / norm(u)`, and `p -= b`.

    `u` is the gradient with its decay. Biases and norms usually get `sgd` instead, through `partition`.
    You et al. 2017, arXiv:1708.03888.

    >>> tx, p = gx.lars(100.0), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.0849,  0.1131])
    """
    trust, buffer = scale_by_trust_ratio(0.0, trust_coefficient, eps), trace(momentum, nesterov)
    # This buffer holds steps, not gradients, so it must not pass for SGD's when a checkpoint is loaded.
    buffer = map_stages(buffer, lambda stage: stage.replace(name="trace_steps"))
    buffer = with_state_dtype(buffer, state_dtype)
    return chain(*ascending(maximize), add_decayed_weights(weight_decay), trust, scale_by_lr(lr), buffer)
