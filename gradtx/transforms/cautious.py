"""Cautious updates. Liang et al. 2024, arXiv:2411.16085."""

import torch
from torch import Tensor

from gradtx.core import Entries, Output, Transform, chain, each_tensor, factory, per_tensor
from gradtx.core.numerics import widen

_LEAST_SHARE = 1e-3


@factory
def cautious(tx: Transform) -> Transform:
    """Zero the elements of the update of `tx` that point uphill, and divide the rest by the fraction that is left.

    The value `rate`, which `scale_by_lr` offers, tells it whether the update has been negated yet. So `tx` must not
    negate the update in any other way. The paper's C-AdamW leaves weight decay out of it:
    `chain(cautious(scale_by_adam()), add_decayed_weights(), scale_by_lr(lr))`.
    Liang et al. 2024, arXiv:2411.16085.

    >>> tx, p = gx.cautious(gx.adamw(0.1)), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1010,  0.0990])
    """

    @each_tensor(offers=["gradient_sign"])
    def remember(state: Entries, grad: Tensor, param: Tensor, *, rate: Tensor) -> Output:
        return Output(values={"gradient_sign": grad.sign() * rate.sign()})

    def keep(state: Entries, grad: Tensor, param: Tensor, *, gradient_sign: Tensor, rate: Tensor) -> Output:
        agrees = grad.sign() * rate.sign() * gradient_sign > 0
        return Output(torch.where(agrees, grad, 0.0) * (1 / widen(agrees).mean().clamp(min=_LEAST_SHARE)))

    return chain(per_tensor("remember_gradient", remember), tx, per_tensor("cautious", keep))
