"""Momentum, and SGD."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Transform, chain, factory, per_tensor, within
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr


@factory
def trace(momentum: Hyperparameter = 0.9, nesterov: bool = False, *, average: bool = False) -> Transform:
    """Replace the gradient by `b = momentum * b + g`, or with `nesterov` by `momentum * b + g` of the new `b`.

    Args:
        momentum: The share of the old buffer that is kept.
        nesterov: Look one step ahead.
        average: Weigh `g` by `1 - momentum`, as Muon does.
    """

    def init(param: Tensor) -> Entries:
        return {"momentum_buffer": torch.zeros_like(param)}

    def update(state: Entries, grad: Tensor, param: Tensor, *, momentum: Tensor) -> tuple[Tensor, Entries]:
        old, fresh = state["momentum_buffer"], (1 - momentum) * grad if average else grad
        buffer = momentum * old + fresh
        direction = momentum * buffer + fresh if nesterov else buffer
        # torch.optim.SGD leaves its buffer alone while the momentum is 0.
        return direction, {"momentum_buffer": buffer if average else torch.where(momentum == 0, old, buffer)}

    return per_tensor("trace", update, init, momentum=within(momentum, "[0, 1]"))


@factory
def ema(beta1: Hyperparameter) -> Transform:
    """Replace the update by its moving average, `m = beta1 * m + (1 - beta1) * u`, with no bias correction."""

    def init(param: Tensor) -> Entries:
        return {"exp_avg": torch.zeros_like(param)}

    def update(state: Entries, grad: Tensor, param: Tensor, *, beta1: Tensor) -> tuple[Tensor, Entries]:
        average = beta1 * state["exp_avg"] + (1 - beta1) * grad
        return average, {"exp_avg": average}

    return per_tensor("ema", update, init, beta1=within(beta1, "[0, 1)"))


@factory
def sgd(
    lr: Hyperparameter,
    momentum: Hyperparameter | None = 0.0,
    nesterov: bool = False,
    weight_decay: Hyperparameter = 0.0,
    *,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """SGD, as in `torch.optim.SGD`.

    It keeps a buffer even at `momentum=0`, so that a scheduler can raise the momentum. `momentum=None` keeps none.
    """
    if momentum is None and nesterov:
        raise ValueError("nesterov needs a momentum, but momentum is None.")
    buffer = chain() if momentum is None else trace(momentum, nesterov)
    return chain(add_decayed_weights(weight_decay), with_state_dtype(buffer, state_dtype), scale_by_lr(lr))
