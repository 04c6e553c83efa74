"""Sophia, which divides the momentum by a curvature that the training loop estimates."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, factory, per_tensor, within
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import descend
from gradtx.transforms.moments import average


@factory
def sophia(
    lr: Hyperparameter = 1e-4,
    betas: Betas = (0.965, 0.99),
    rho: Hyperparameter = 0.04,
    eps: Hyperparameter = 1e-15,
    weight_decay: Hyperparameter = 0.1,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Sophia: `p -= lr * (clip(m / max(rho * h, eps), 1) + weight_decay * p)`. Liu et al. 2023, arXiv:2305.14342.

    `h` averages the input `hessian`, on the steps that have one: an estimate of the Hessian's diagonal for each
    parameter. The authors give one every ten steps. It is the square of the gradient on labels that are drawn from the
    model, times the number of labels in the batch. Until the first, each element moves by `lr`. An element of
    `hessian` that is not finite is left out, since guards do not look at this input.

    >>> tx, p, g = gx.sophia(0.1, (0.0, 0.0), rho=1.0, weight_decay=0.0), torch.ones(2), torch.tensor([3.0, -4.0])
    >>> tx(tx.init(p), g, p, hessian=torch.tensor([1.0, 8.0]))[0]
    tensor([-0.1000,  0.0500])
    """

    def init(param: Tensor) -> Entries:
        return dict.fromkeys(["exp_avg", "hessian"], torch.zeros_like(param))

    def update(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        betas: tuple[Tensor, Tensor],
        rho: Tensor,
        eps: Tensor,
        hessian: Tensor | None = None,
    ) -> Output:
        new = {"exp_avg": average(state["exp_avg"], grad, betas[0])}
        if hessian is not None:
            old = state["hessian"]
            new["hessian"] = torch.where(hessian.isfinite(), average(old, hessian, betas[1]), old)
        return Output((new["exp_avg"] / (rho * (state | new)["hessian"]).clamp(min=eps)).clamp(-1, 1), new)

    ranges = {"betas": within(betas, "[0, 1)", 2), "rho": within(rho, "[0, inf)"), "eps": within(eps, "(0, inf)")}
    rule = per_tensor("scale_by_sophia", update, init, min_state_bits=None, **ranges)
    return descend(rule, lr, weight_decay, True, maximize, state_dtype)
