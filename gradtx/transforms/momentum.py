"""Momentum, and SGD."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, chain, factory, per_tensor, within
from gradtx.core.wrapping import with_settings
from gradtx.transforms import moments
from gradtx.transforms.descending import descend


@factory
def trace(
    momentum: Hyperparameter = 0.9, nesterov: bool = False, *, average: bool = False, dampening: Hyperparameter = 0.0
) -> Transform:
    """Replace the gradient by `b = momentum * b + g`, or with `nesterov` by `momentum * b + g` of the new `b`.

    Polyak 1964; Sutskever et al. 2013, PMLR 28(3).

    Args:
        momentum: The decay rate of the buffer.
        nesterov: Look one step ahead.
        average: Weigh `g` by `1 - momentum`, as Muon does.
        dampening: Weigh every `g` but the first by `1 - dampening`, as torch does. If it is 0, param groups cannot set
            it.

    >>> tx, p, g = gx.trace(0.5), torch.ones(2), torch.tensor([3.0, -4.0])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0]
    tensor([ 4.5000, -6.0000])
    """
    is_damped = not isinstance(dampening, int | float) or dampening != 0
    if is_damped and (nesterov or average):
        raise ValueError("dampening goes with neither nesterov nor average.")

    def init(param: Tensor) -> Entries:
        flag = {"has_momentum": param.new_zeros((), dtype=torch.bool)} if is_damped else {}
        return {"momentum_buffer": torch.zeros_like(param), **flag}

    def update(state: Entries, grad: Tensor, param: Tensor, *, momentum: Tensor, **damped: Tensor) -> Output:
        old, fresh, new = state["momentum_buffer"], (1 - momentum) * grad if average else grad, {}
        if is_damped:
            fresh = torch.where(state["has_momentum"] & (momentum != 0), 1 - damped["dampening"], 1.0) * grad
            new["has_momentum"] = state["has_momentum"] | (momentum != 0)
        buffer = momentum * old + fresh
        # torch.optim.SGD leaves its buffer alone while the momentum is 0.
        new["momentum_buffer"] = buffer if average else torch.where(momentum == 0, old, buffer)
        return Output(momentum * buffer + fresh if nesterov else buffer, new)

    damped: dict[str, Any] = {"dampening": within(dampening, "[0, 1]")} if is_damped else {}
    tx = per_tensor("trace", update, init, momentum=within(momentum, "[0, 1]"), **damped)
    return with_settings(tx, nesterov=nesterov, average=average)


@factory
def ema(beta1: Hyperparameter) -> Transform:
    """Replace the update by its moving average, `m = beta1 * m + (1 - beta1) * u`, with no bias correction.

    >>> tx, p = gx.ema(0.9), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.3000, -0.4000])
    """

    def init(param: Tensor) -> Entries:
        return {"exp_avg": torch.zeros_like(param)}

    def update(state: Entries, grad: Tensor, param: Tensor, *, beta1: Tensor) -> tuple[Tensor, Entries]:
        average = moments.average(state["exp_avg"], grad, beta1)
        return average, {"exp_avg": average}

    return per_tensor("ema", update, init, beta1=within(beta1, "[0, 1)"))


@factory
def sgd(
    lr: Hyperparameter = 1e-3,
    momentum: Hyperparameter | None = 0.0,
    nesterov: bool = False,
    weight_decay: Hyperparameter = 0.0,
    *,
    dampening: Hyperparameter = 0.0,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.SGD`: `b = momentum * b + g`, and `p -= lr * b`. Sutskever et al. 2013, PMLR 28(3).

    It keeps a buffer even at `momentum=0`, so that a scheduler can raise the momentum. `momentum=None` keeps none.

    >>> tx, p = gx.sgd(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """
    if momentum is None and nesterov:
        raise ValueError("nesterov needs a momentum, but momentum is None.")
    buffer = chain() if momentum is None else trace(momentum, nesterov, dampening=dampening)
    return descend(buffer, lr, weight_decay, False, maximize, state_dtype)
