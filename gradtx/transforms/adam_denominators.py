"""Variants of Adam that divide by something else: AdaBelief, Yogi, ADOPT and Adam-atan2."""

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
    safe_sqrt,
    within,
)
from gradtx.core.hyperparameters import Interval
from gradtx.core.numerics import widen
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import descend
from gradtx.transforms.moments import (
    adam_moments,
    average,
    average_square,
    debiasing,
    denominator,
    zero_moments,
)


@factory
def scale_by_belief(betas: Betas = (0.9, 0.999), eps: Hyperparameter = 1e-16) -> Transform:
    """Give `m_hat / (sqrt(s_hat) + eps)`, where `s = beta2 * s + (1 - beta2) * (g - m)^2 + eps`.

    Zhuang et al. 2020, arXiv:2010.07468.

    >>> tx, p = gx.scale_by_belief(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.1111, -1.1111])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_var")

    def update(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        step, first = state["step"] + 1, average(state["exp_avg"], grad, betas[0])
        variance = average_square(state["exp_avg_var"], grad - first, betas[1]) + eps
        direction = first * debiasing(betas[0], step) / denominator(variance, betas[1], step, eps)
        return Output(direction, {"step": step, "exp_avg": first, "exp_avg_var": variance})

    return per_tensor("scale_by_belief", update, init, betas=within(betas, "[0, 1)", 2), eps=within(eps, "[0, inf)"))


@factory
def scale_by_yogi(
    betas: Betas = (0.9, 0.999), eps: Hyperparameter = 1e-3, initial_accumulator_value: float = 1e-6
) -> Transform:
    """Give `m_hat / (sqrt(v_hat) + eps)`, where `v -= (1 - beta2) * sign(v - g^2) * g^2`.

    Zaheer et al. 2018, Adaptive Methods for Nonconvex Optimization.

    >>> tx, p = gx.scale_by_yogi(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.9996, -0.9997])
    """
    start = Interval("[0, inf)").check("initial_accumulator_value", initial_accumulator_value)

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg") | {"exp_avg_sq": torch.full_like(param, start)}

    def update(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        step, first, square = state["step"] + 1, average(state["exp_avg"], grad, betas[0]), grad * grad
        second = state["exp_avg_sq"] - (1 - betas[1]) * (state["exp_avg_sq"] - square).sign() * square
        direction = first * debiasing(betas[0], step) / denominator(second, betas[1], step, eps)
        return Output(direction, {"step": step, "exp_avg": first, "exp_avg_sq": second})

    return per_tensor("scale_by_yogi", update, init, betas=within(betas, "[0, 1)", 2), eps=within(eps, "[0, inf)"))


@factory
def scale_by_adopt(betas: Betas = (0.9, 0.9999), eps: Hyperparameter = 1e-6) -> Transform:
    """Give the average of `g / max(sqrt(v), eps)`, clipped to `(t - 1) ** 0.25`, where `v` lacks the current `g`.

    The first gradient only seeds `v`. Taniguchi et al. 2024, arXiv:2411.02853.

    >>> tx, p, g = gx.scale_by_adopt(), torch.ones(2), torch.tensor([3.0, -4.0])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0]
    tensor([ 0.1000, -0.1000])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq")

    def update(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        limit = widen(state["step"]).sqrt().sqrt()
        normalized = (grad / safe_sqrt(state["exp_avg_sq"]).clamp(min=eps)).clamp(-limit, limit)
        first = average(state["exp_avg"], normalized, betas[0])
        second = average_square(state["exp_avg_sq"], grad, torch.where(state["step"] == 0, 0.0, betas[1]))
        return Output(first, {"step": state["step"] + 1, "exp_avg": first, "exp_avg_sq": second})

    return per_tensor("scale_by_adopt", update, init, betas=within(betas, "[0, 1)", 2), eps=within(eps, "[0, inf)"))


@factory
def scale_by_adam_atan2(
    betas: Betas = (0.9, 0.999), a: Hyperparameter = 4 / math.pi, b: Hyperparameter = 1.0
) -> Transform:
    """Give `a * atan2(m_hat, b * sqrt(v_hat))`, which is bounded and needs no epsilon.

    Everett et al. 2024, arXiv:2407.05872.

    >>> tx, p = gx.scale_by_adam_atan2(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0000, -1.0000])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq")

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], a: Tensor, b: Tensor
    ) -> Output:
        new = adam_moments(state, grad, *betas)
        root = safe_sqrt(new["exp_avg_sq"]) * (b * debiasing(betas[1], new["step"]).sqrt())
        return Output(a * torch.atan2(new["exp_avg"] * debiasing(betas[0], new["step"]), root), new)

    ranges: dict[str, Any] = {
        "betas": within(betas, "[0, 1)", 2),
        "a": within(a, "(0, inf)"),
        "b": within(b, "(0, inf)"),
    }
    return per_tensor("scale_by_adam_atan2", update, init, **ranges)


@factory
def adabelief(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-16,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """AdaBelief: `p -= lr * (scale_by_belief(g) + weight_decay * p)`.

    Zhuang et al. 2020, arXiv:2010.07468.

    >>> tx, p = gx.adabelief(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1111,  0.1111])
    """
    return descend(scale_by_belief(betas, eps), lr, weight_decay, True, maximize, state_dtype)


@factory
def yogi(
    lr: Hyperparameter = 1e-2,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.0,
    initial_accumulator_value: float = 1e-6,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Yogi: `p -= lr * (scale_by_yogi(g) + weight_decay * p)`.

    Zaheer et al. 2018, Adaptive Methods for Nonconvex Optimization.

    >>> tx, p = gx.yogi(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    rule = scale_by_yogi(betas, eps, initial_accumulator_value)
    return descend(rule, lr, weight_decay, True, maximize, state_dtype)


@factory
def adopt(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.9999),
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """ADOPT: `p -= lr * scale_by_adopt(g)`, which converges with any `beta2`.

    Taniguchi et al. 2024, arXiv:2411.02853.

    >>> tx, p, g = gx.adopt(0.1), torch.ones(2), torch.tensor([3.0, -4.0])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0]
    tensor([-0.0100,  0.0100])
    """
    return descend(scale_by_adopt(betas, eps), lr, weight_decay, decoupled_weight_decay, maximize, state_dtype)


@factory
def adam_atan2(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999),
    weight_decay: Hyperparameter = 0.0,
    a: Hyperparameter = 4 / math.pi,
    b: Hyperparameter = 1.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adam-atan2: `p -= lr * (a * atan2(m_hat, b * sqrt(v_hat)) + weight_decay * p)`.

    Everett et al. 2024, arXiv:2407.05872.

    >>> tx, p = gx.adam_atan2(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    return descend(scale_by_adam_atan2(betas, a, b), lr, weight_decay, True, maximize, state_dtype)
