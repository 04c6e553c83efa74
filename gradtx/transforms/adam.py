"""Adam, AdamW and StableAdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Schedule,
    Transform,
    chain,
    each_tensor,
    factory,
    per_tensor,
    safe_sqrt,
    within,
)
from gradtx.core.numerics import clip_factor, widen
from gradtx.transforms.descending import ascending, descend
from gradtx.transforms.moments import adam_moments, average_square, debiasing, denominator, zero_moments
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr, scaled

Betas = Sequence[Hyperparameter]


@factory
def scale_by_adam(
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    amsgrad: bool = False,
    *,
    offer_rms: bool = False,
    debias_eps: bool = False,
) -> Transform:
    """Replace the gradient by `m_hat / (sqrt(v_hat) + eps)`. Kingma and Ba 2015, arXiv:1412.6980.

    Args:
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Keeps the denominator from zero.
        amsgrad: Divide by the largest second moment so far.
        offer_rms: Offer `update_rms = sqrt(mean(g^2 / max(v_hat, eps^2)))` to `clip_by_update_rms`.
        debias_eps: Add `eps` to `sqrt(v)` before its bias correction, as the end of the paper's section 2 and SOAP do.

    >>> tx, p = gx.scale_by_adam(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0000, -1.0000])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * amsgrad)

    @each_tensor(offers=["update_rms"] if offer_rms else [])
    def update(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        beta1, beta2 = betas
        new = adam_moments(state, grad, beta1, beta2)
        step, first, second = new["step"], new["exp_avg"], new["exp_avg_sq"]
        if amsgrad:
            second = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], second)
        added = eps * debiasing(beta2, step).sqrt() if debias_eps else eps
        output = Output(first * debiasing(beta1, step) / denominator(second, beta2, step, added), new)
        if offer_rms:
            floor = eps.square().clamp(min=torch.finfo(grad.dtype).tiny)
            # Dividing first keeps a huge gradient from making inf / inf.
            ratios = grad / (second * debiasing(beta2, step)).clamp(min=floor) * grad
            output.values["update_rms"] = safe_sqrt(widen(ratios).mean())
        return output

    ranges = {"betas": within(betas, "[0, 1)", 2), "eps": within(eps, "[0, inf)")}
    # A maximum keeps every error that rounds up, in itself or in what it is the maximum of.
    # Over so fine a denominator, the errors of 4-bit momentum would be large updates.
    bits = {"exp_avg": 8, "exp_avg_sq": 16, "max_exp_avg_sq": 16} if amsgrad else {}
    return per_tensor("scale_by_adam", update, init, min_state_bits=bits, **ranges)


@factory
def scale_by_rms(beta2: Hyperparameter = 0.999, eps: Hyperparameter = 1e-8) -> Transform:
    """Replace the gradient by `g / (sqrt(v_hat) + eps)`: Adam with no first moment.

    Kingma and Ba 2015, arXiv:1412.6980.

    >>> tx, p = gx.scale_by_rms(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0000, -1.0000])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg_sq")

    def update(state: Entries, grad: Tensor, param: Tensor, *, beta2: Tensor, eps: Tensor) -> tuple[Tensor, Entries]:
        step, second = state["step"] + 1, average_square(state["exp_avg_sq"], grad, beta2)
        return grad / denominator(second, beta2, step, eps), {"step": step, "exp_avg_sq": second}

    return per_tensor("scale_by_rms", update, init, beta2=within(beta2, "[0, 1)"), eps=within(eps, "[0, inf)"))


@factory
def clip_by_update_rms() -> Transform:
    """Divide each tensor's update by `max(1, update_rms)`, which `scale_by_adam(offer_rms=True)` offers.

    Wortsman et al. 2023, arXiv:2304.13013.

    >>> tx, p = gx.chain(gx.scale_by_adam(offer_rms=True), gx.clip_by_update_rms()), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1.0000, -1.0000])
    """

    @each_tensor(offers=["rate"])
    def update(state: Entries, grad: Tensor, param: Tensor, *, update_rms: Tensor, rate: Tensor) -> Output:
        return scaled(grad, clip_factor(update_rms, torch.ones_like(update_rms)), rate)

    return per_tensor("clip_by_update_rms", update)


@factory
def adamw(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.AdamW`: `p -= lr * (m_hat / (sqrt(v_hat) + eps) + weight_decay * p)`.

    Loshchilov and Hutter 2019, arXiv:1711.05101.

    >>> tx, params = gx.adamw(0.1, weight_decay=0.0), torch.ones(2)
    >>> updates, state = tx(tx.init(params), torch.tensor([5.0, -5.0]), params)
    >>> gx.apply_updates(params, updates)
    tensor([0.9000, 1.1000])
    """
    return descend(scale_by_adam(betas, eps, amsgrad), lr, weight_decay, True, maximize, state_dtype)


@factory
def adam(
    lr: Hyperparameter = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.Adam`: `p -= lr * m_hat / (sqrt(v_hat) + eps)`, with the weight decay added to the gradient.

    Kingma and Ba 2015, arXiv:1412.6980.

    >>> tx, p = gx.adam(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    return descend(scale_by_adam(betas, eps, amsgrad), lr, weight_decay, decoupled_weight_decay, maximize, state_dtype)


@factory
def stable_adamw(
    lr: Hyperparameter,
    betas: Betas = (0.9, 0.99),
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 1e-2,
    decouple_lr: bool = False,
    max_lr: float | None = None,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """AdamW that lowers a tensor's rate while its second moment lags: `p -= lr * u / max(1, rms(g / sqrt(v_hat)))`.

    `u` is AdamW's direction with its decay. Wortsman et al. 2023, arXiv:2304.13013.

    With `decouple_lr` the decay is divided by `max_lr`, which defaults to the starting `lr` or a schedule's peak.

    >>> tx, p = gx.stable_adamw(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1010,  0.0990])
    """
    rate = scale_by_lr(lr)
    if decouple_lr and max_lr is None:
        max_lr = lr.peak if isinstance(lr, Schedule) else lr.clone() if isinstance(lr, Tensor) else lr  # type: ignore[assignment]
    return chain(
        *ascending(maximize),
        with_state_dtype(scale_by_adam(betas, eps, offer_rms=True), state_dtype),
        add_decayed_weights(weight_decay, max_lr=max_lr if decouple_lr else None),
        clip_by_update_rms(),
        rate,
    )
