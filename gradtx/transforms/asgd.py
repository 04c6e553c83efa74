"""Averaged SGD."""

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
    stage,
    within,
)
from gradtx.transforms.descending import ascending
from gradtx.transforms.moments import (
    zero_moments,
)
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights


@factory
def scale_by_asgd(
    lr: Hyperparameter = 1e-2, lambd: Hyperparameter = 1e-4, alpha: Hyperparameter = 0.75, t0: Hyperparameter = 1e6
) -> Transform:
    """Give `-eta * (g + lambd * p)`, where `eta = lr / (1 + lambd * lr * (t - 1)) ** alpha`, in the place of the rate.

    From step `t0` on, the entry `ax` averages the weights. Polyak and Juditsky 1992, SIAM J. Control Optim. 30(4).

    >>> tx, p = gx.scale_by_asgd(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.0300,  0.0400])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "ax") | {"eta": param.new_zeros(()), "mu": param.new_ones(())}

    @each_tensor(final=True, metrics=["applied_lr"])
    def update(
        state: Entries, grad: Tensor, param: Tensor, *, lr: Tensor, lambd: Tensor, alpha: Tensor, t0: Tensor
    ) -> Output:
        # As in torch, each step sets the next one's rate and share.
        step, eta, share = state["step"] + 1, torch.where(state["step"] == 0, lr, state["eta"]), state["mu"]
        move = -eta * (grad + lambd * param)
        new = {"step": step, "eta": lr / (1 + lambd * lr * step) ** alpha, "mu": 1 / (step - t0).clamp(min=1)}
        return Output(move, new | {"ax": state["ax"] + share * (param + move - state["ax"])}, {"applied_lr": eta})

    return stage(
        "scale_by_asgd",
        update,
        init=init,
        unmasked=["ax"],
        lr=within(lr, "[0, inf)"),
        lambd=within(lambd, "[0, inf)"),
        alpha=within(alpha, "[0, inf)"),
        t0=within(t0, "[0, inf]"),
    )


@factory
def asgd(
    lr: Hyperparameter = 1e-2,
    lambd: Hyperparameter = 1e-4,
    alpha: Hyperparameter = 0.75,
    t0: Hyperparameter = 1e6,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.ASGD`: `p -= eta * (g + lambd * p)`. As there, the average stays in the state, as `ax`.

    Polyak and Juditsky 1992, SIAM J. Control Optim. 30(4).

    >>> tx, p = gx.asgd(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """
    rule = with_state_dtype(scale_by_asgd(lr, lambd, alpha, t0), state_dtype)
    return chain(*ascending(maximize), add_decayed_weights(weight_decay), rule)
