"""The variants of Adam that torch has: Adamax, NAdam and RAdam."""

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
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import descend
from gradtx.transforms.moments import (
    adam_moments,
    average,
    debiasing,
    denominator,
    rectification,
    zero_moments,
)


@factory
def scale_by_adamax(betas: Betas = (0.9, 0.999), eps: Hyperparameter = 1e-8) -> Transform:
    """Give `m_hat / u`, where `u = max(beta2 * u, |g| + eps)`. Kingma and Ba 2015, arXiv:1412.6980.

    >>> tx, p = gx.scale_by_adamax(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1., -1.])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_inf")

    def update(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        step, first = state["step"] + 1, average(state["exp_avg"], grad, betas[0])
        largest = torch.maximum(betas[1] * state["exp_inf"], grad.abs() + eps)
        return Output(first * debiasing(betas[0], step) / largest, {"step": step, "exp_avg": first, "exp_inf": largest})

    return per_tensor("scale_by_adamax", update, init, betas=within(betas, "[0, 1)", 2), eps=within(eps, "[0, inf)"))


@factory
def scale_by_nadam(
    betas: Betas = (0.9, 0.999), eps: Hyperparameter = 1e-8, momentum_decay: Hyperparameter = 4e-3
) -> Transform:
    """Adam with Nesterov's look ahead: give `(mu' m / (1 - P mu') + (1 - mu) g / (1 - P)) / (sqrt(v_hat) + eps)`.

    `mu = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)`, `mu'` is the next step's, and `P` is their product so far.
    Dozat 2016, Incorporating Nesterov Momentum into Adam.

    >>> tx, p = gx.scale_by_nadam(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0565, -1.0565])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq") | {"mu_product": param.new_ones(())}

    def update(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        betas: tuple[Tensor, Tensor],
        eps: Tensor,
        momentum_decay: Tensor,
    ) -> Output:
        new = adam_moments(state, grad, *betas)
        mu, next_mu = (betas[0] * (1 - 0.96 ** ((new["step"] + ahead) * momentum_decay) / 2) for ahead in (0, 1))
        product = new["mu_product"] = state["mu_product"] * mu
        mixture = next_mu / (1 - product * next_mu) * new["exp_avg"] + (1 - mu) / (1 - product) * grad
        return Output(mixture / denominator(new["exp_avg_sq"], betas[1], new["step"], eps), new)

    return per_tensor(
        "scale_by_nadam",
        update,
        init,
        betas=within(betas, "[0, 1)", 2),
        eps=within(eps, "[0, inf)"),
        momentum_decay=within(momentum_decay, "[0, inf)"),
    )


@factory
def scale_by_radam(betas: Betas = (0.9, 0.999), eps: Hyperparameter = 1e-8) -> Transform:
    """Give `m_hat` until `v` averages over 5 steps in effect, then Adam's update times a factor `r` that rises to 1.

    `r = sqrt((n - 4)(n - 2) N / ((N - 4)(N - 2) n))`, for that length `n` and its limit `N`.
    Liu et al. 2020, arXiv:1908.03265.

    >>> tx, p = gx.scale_by_radam(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 3., -4.])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq")

    def update(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        new = adam_moments(state, grad, *betas)
        is_usable, factor = rectification(betas[1], new["step"], least_length=5)
        adaptive = factor * debiasing(betas[1], new["step"]).rsqrt() / (safe_sqrt(new["exp_avg_sq"]) + eps)
        return Output(new["exp_avg"] * debiasing(betas[0], new["step"]) * torch.where(is_usable, adaptive, 1.0), new)

    return per_tensor("scale_by_radam", update, init, betas=within(betas, "[0, 1)", 2), eps=within(eps, "[0, inf)"))


@factory
def adamax(
    lr: Hyperparameter = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.Adamax`: `p -= lr * m_hat / u`, where `u` is a decaying maximum of `|g|`.

    Kingma and Ba 2015, arXiv:1412.6980.

    >>> tx, p = gx.adamax(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    return descend(scale_by_adamax(betas, eps), lr, weight_decay, False, maximize, state_dtype)


@factory
def nadam(
    lr: Hyperparameter = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    momentum_decay: Hyperparameter = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.NAdam`: `p -= lr * scale_by_nadam(g)`.

    Dozat 2016, Incorporating Nesterov Momentum into Adam.

    >>> tx, p = gx.nadam(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1056,  0.1056])
    """
    rule = scale_by_nadam(betas, eps, momentum_decay)
    return descend(rule, lr, weight_decay, decoupled_weight_decay, maximize, state_dtype)


@factory
def radam(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.RAdam`: `p -= lr * scale_by_radam(g)`, which warms up by itself.

    Liu et al. 2020, arXiv:1908.03265.

    >>> tx, p = gx.radam(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """
    return descend(scale_by_radam(betas, eps), lr, weight_decay, decoupled_weight_decay, maximize, state_dtype)
