"""Adagrad and its heirs, RMSprop and Adadelta."""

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
    safe_sqrt,
    within,
)
from gradtx.core.hyperparameters import Interval
from gradtx.transforms.descending import descend
from gradtx.transforms.moments import (
    average,
    average_square,
    zero_moments,
    zero_step,
)
from gradtx.transforms.momentum import trace


@factory
def scale_by_adagrad(
    lr_decay: Hyperparameter = 0.0, initial_accumulator_value: float = 0.0, eps: Hyperparameter = 1e-10
) -> Transform:
    """Give `g / (sqrt(sum of all g^2) + eps) / (1 + (t - 1) * lr_decay)`. Duchi et al. 2011, JMLR 12.

    >>> tx, p = gx.scale_by_adagrad(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1., -1.])
    """
    start = Interval("[0, inf)").check("initial_accumulator_value", initial_accumulator_value)

    def init(param: Tensor) -> Entries:
        return {"step": zero_step(param), "sum": torch.full_like(param, start)}

    def update(state: Entries, grad: Tensor, param: Tensor, *, lr_decay: Tensor, eps: Tensor) -> Output:
        total, slowing = state["sum"] + grad * grad, 1 / (1 + state["step"] * lr_decay)
        return Output(slowing * grad / (safe_sqrt(total) + eps), {"step": state["step"] + 1, "sum": total})

    return per_tensor(
        "scale_by_adagrad", update, init, lr_decay=within(lr_decay, "[0, inf)"), eps=within(eps, "[0, inf)")
    )


@factory
def scale_by_rmsprop(alpha: Hyperparameter = 0.99, eps: Hyperparameter = 1e-8, centered: bool = False) -> Transform:
    """Give `g / (sqrt(v) + eps)`, with no bias correction. If `centered`, `v` is the variance.

    Tieleman and Hinton 2012, lecture 6.5; Graves 2013, arXiv:1308.0850.

    >>> tx, p = gx.scale_by_rmsprop(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 10.0000, -10.0000])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "square_avg", *["grad_avg"] * centered)

    def update(state: Entries, grad: Tensor, param: Tensor, *, alpha: Tensor, eps: Tensor) -> Output:
        second = average_square(state["square_avg"], grad, alpha)
        new = {"step": state["step"] + 1, "square_avg": second}
        if centered:
            mean = new["grad_avg"] = average(state["grad_avg"], grad, alpha)
            # The variance is never less than this, but cancellation could make it so, and blow the update up.
            second = torch.maximum(second - mean * mean, (1 - alpha) * (grad - mean).square())
        return Output(grad / (safe_sqrt(second) + eps), new)

    ranges = {"alpha": within(alpha, "[0, 1]"), "eps": within(eps, "[0, inf)")}
    # The variance is a difference of the two, which may be far smaller than a rounding error of either.
    bits = {"square_avg": 32, "grad_avg": 32} if centered else {}
    return per_tensor("scale_by_rmsprop", update, init, min_state_bits=bits, **ranges)


@factory
def scale_by_adadelta(rho: Hyperparameter = 0.9, eps: Hyperparameter = 1e-6) -> Transform:
    """Give `d = g * sqrt((u + eps) / (v + eps))`, where `u` averages the earlier `d^2`.

    Zeiler 2012, arXiv:1212.5701.

    >>> tx, p = gx.scale_by_adadelta(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.0032, -0.0032])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "square_avg", "acc_delta")

    def update(state: Entries, grad: Tensor, param: Tensor, *, rho: Tensor, eps: Tensor) -> Output:
        second = average_square(state["square_avg"], grad, rho)
        delta = safe_sqrt(state["acc_delta"] + eps) / safe_sqrt(second + eps) * grad
        moved = average_square(state["acc_delta"], delta, rho)
        return Output(delta, {"step": state["step"] + 1, "square_avg": second, "acc_delta": moved})

    ranges = {"rho": within(rho, "[0, 1]"), "eps": within(eps, "[0, inf)")}
    bits = {"square_avg": 8, "acc_delta": 8}  # Each update sets the size of the next, so errors multiply.
    return per_tensor("scale_by_adadelta", update, init, min_state_bits=bits, **ranges)


@factory
def adagrad(
    lr: Hyperparameter = 1e-2,
    lr_decay: Hyperparameter = 0.0,
    weight_decay: Hyperparameter = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: Hyperparameter = 1e-10,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.Adagrad`: `p -= lr * g / (sqrt(sum of all g^2) + eps)`.

    Duchi et al. 2011, JMLR 12.

    >>> tx, p = gx.adagrad(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    rule = scale_by_adagrad(lr_decay, initial_accumulator_value, eps)
    return descend(rule, lr, weight_decay, False, maximize, state_dtype)


@factory
def rmsprop(
    lr: Hyperparameter = 1e-2,
    alpha: Hyperparameter = 0.99,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    momentum: Hyperparameter = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.RMSprop`: `p -= lr * g / (sqrt(v) + eps)`, through `trace` unless the momentum is 0.

    Tieleman and Hinton 2012, lecture 6.5.

    >>> tx, p = gx.rmsprop(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-1.0000,  1.0000])
    """
    has_momentum = not isinstance(momentum, int | float) or momentum != 0
    rule = chain(scale_by_rmsprop(alpha, eps, centered), *[trace(momentum)] * has_momentum)
    return descend(rule, lr, weight_decay, False, maximize, state_dtype)


@factory
def adadelta(
    lr: Hyperparameter = 1.0,
    rho: Hyperparameter = 0.9,
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.Adadelta`: `p -= lr * scale_by_adadelta(g)`.

    Zeiler 2012, arXiv:1212.5701.

    >>> tx, p = gx.adadelta(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.0032,  0.0032])
    """
    return descend(scale_by_adadelta(rho, eps), lr, weight_decay, False, maximize, state_dtype)
