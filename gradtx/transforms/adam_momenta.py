"""Variants of Adam with a second momentum: AdEMAMix and Adan."""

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
from gradtx.core.limits import check_count
from gradtx.core.numerics import widen
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import ascending, descend
from gradtx.transforms.moments import (
    adam_moments,
    average,
    average_square,
    debiasing,
    denominator,
    zero_moments,
)
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr


@factory
def scale_by_ademamix(
    betas: Betas = (0.9, 0.999, 0.9999), alpha: Hyperparameter = 5.0, eps: Hyperparameter = 1e-8, warmup_steps: int = 0
) -> Transform:
    """Give `(m_hat + alpha * slow) / (sqrt(v_hat) + eps)`, where `slow` averages `g` with decay `beta3`.

    Over `warmup_steps`, `alpha` rises evenly from 0, and the half-life of `slow` from that of `m`.
    Pagliardini et al. 2024, arXiv:2409.03137.

    >>> tx, p = gx.scale_by_ademamix(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0005, -1.0005])
    """
    check_count("warmup_steps", warmup_steps, 0)

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq", "exp_avg_slow")

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor, Tensor], alpha: Tensor, eps: Tensor
    ) -> Output:
        beta1, beta2, beta3 = betas
        new = adam_moments(state, grad, beta1, beta2)
        if warmup_steps:
            share = (widen(new["step"]) / warmup_steps).clamp(max=1)
            alpha, beta3 = share * alpha, (1 / ((1 - share) / beta1.log() + share / beta3.log())).exp()
        slow = new["exp_avg_slow"] = average(state["exp_avg_slow"], grad, beta3)
        mixture = new["exp_avg"] * debiasing(beta1, new["step"]) + alpha * slow
        return Output(mixture / denominator(new["exp_avg_sq"], beta2, new["step"], eps), new)

    return per_tensor(
        "scale_by_ademamix",
        update,
        init,
        min_state_bits={"exp_avg_slow": 16},  # Its rounding errors take 10,000 steps to fade.
        betas=within(betas, "[0, 1)", 3),
        eps=within(eps, "[0, inf)"),
        alpha=within(alpha, "[0, inf)"),
    )


@factory
def scale_by_adan(betas: Betas = (0.98, 0.92, 0.99), eps: Hyperparameter = 1e-8) -> Transform:
    """Give `(m_hat + beta2 * d_hat) / (sqrt(n_hat) + eps)`, as its authors' code does.

    With `c` the gradient's change since the last step, `d` averages `c`, and `n` averages `(g + beta2 * c)^2`.
    Xie et al. 2022, arXiv:2208.06677.

    >>> tx, p = gx.scale_by_adan(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0000, -1.0000])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq", "exp_avg_diff", "last_grad")

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor, Tensor], eps: Tensor
    ) -> Output:
        beta1, beta2, beta3 = betas
        step, change = state["step"] + 1, torch.where(state["step"] == 0, 0.0, grad - state["last_grad"])
        first, trend = average(state["exp_avg"], grad, beta1), average(state["exp_avg_diff"], change, beta2)
        second = average_square(state["exp_avg_sq"], grad + beta2 * change, beta3)
        mixture = first * debiasing(beta1, step) + trend * (beta2 * debiasing(beta2, step))
        new = {"step": step, "exp_avg": first, "exp_avg_sq": second, "exp_avg_diff": trend, "last_grad": grad}
        return Output(mixture / denominator(second, beta3, step, eps), new)

    return per_tensor("scale_by_adan", update, init, betas=within(betas, "[0, 1)", 3), eps=within(eps, "[0, inf)"))


@factory
def ademamix(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999, 0.9999),
    alpha: Hyperparameter = 5.0,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    warmup_steps: int = 0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """AdEMAMix: `p -= lr * (scale_by_ademamix(g) + weight_decay * p)`. The paper warms up over the whole run.

    Pagliardini et al. 2024, arXiv:2409.03137.

    >>> tx, p = gx.ademamix(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1001,  0.1000])
    """
    rule = scale_by_ademamix(betas, alpha, eps, warmup_steps)
    return descend(rule, lr, weight_decay, True, maximize, state_dtype)


@factory
def adan(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.98, 0.92, 0.99),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    proximal: bool = True,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adan: `p = (p - lr * scale_by_adan(g)) / (1 + lr * weight_decay)`. Unless `proximal`, the decay is AdamW's.

    Xie et al. 2022, arXiv:2208.06677.

    >>> tx, p = gx.adan(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    decay = add_decayed_weights(weight_decay, after_lr=True, proximal=proximal)
    rule = with_state_dtype(scale_by_adan(betas, eps), state_dtype)
    return chain(*ascending(maximize), rule, scale_by_lr(lr), decay)
