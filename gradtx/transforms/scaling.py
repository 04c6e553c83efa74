"""Stages that scale an update, and weight decay.

Each scaling stage offers `rate`: the product of the factors so far, with its sign.
"""

from typing import Any

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, each_tensor, factory, per_tensor, rms, within
from gradtx.core.hyperparameters import implicit


def scaled(grad: Tensor, factor: Tensor, rate: Tensor) -> Output:
    return Output(grad * factor, values={"rate": rate * factor})


def ascend(maximize: bool) -> Transform:
    """Negate the gradient where the param group, or else the argument, says `maximize`."""

    def update(state: Entries, grad: Tensor, param: Tensor, *, maximize: Tensor) -> Output:
        return Output(grad * torch.where(maximize != 0, -1.0, 1.0))

    return per_tensor("ascend", update, maximize=implicit(bool(maximize), "[0, 1]"))


@factory
def scale_by_lr(lr: Hyperparameter) -> Transform:
    """Multiply by `-lr`, which turns a gradient into a step downhill.

    >>> tx, p = gx.scale_by_lr(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """

    @each_tensor(offers=["rate"])
    def update(state: Entries, grad: Tensor, param: Tensor, *, lr: Tensor, rate: Tensor) -> Output:
        return scaled(grad, -lr, rate)

    return per_tensor("scale_by_lr", update, lr=within(lr, "[0, inf)"))


@factory
def scale(factor: Hyperparameter) -> Transform:
    """Multiply by `factor`, which may be negative.

    >>> tx, p = gx.scale(-2.0), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-6.,  8.])
    """

    @each_tensor(offers=["rate"])
    def update(state: Entries, grad: Tensor, param: Tensor, *, factor: Tensor, rate: Tensor) -> Output:
        return scaled(grad, factor, rate)

    return per_tensor("scale", update, factor=within(factor, "(-inf, inf)"))


def decay_moved_weights(weight_decay: Hyperparameter) -> Transform:
    """After the rate: the weights decay once they have moved, as in the code of SOAP's and GaLore's authors."""

    def decay(state: Entries, grad: Tensor, param: Tensor, *, weight_decay: Tensor, rate: Tensor) -> Output:
        return Output(grad + rate * weight_decay * (param + grad))

    return per_tensor("decay_moved_weights", decay, weight_decay=within(weight_decay, "[0, inf)"))


@factory
def scale_by_param_rms(floor: Hyperparameter = 1e-3) -> Transform:
    """Multiply each tensor's update by `max(floor, rms(param))`. Shazeer and Stern 2018, arXiv:1804.04235.

    >>> tx, p = gx.scale_by_param_rms(2.0), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 6., -8.])
    """

    @each_tensor(offers=["rate"])
    def update(state: Entries, grad: Tensor, param: Tensor, *, floor: Tensor, rate: Tensor) -> Output:
        return scaled(grad, torch.maximum(rms(param), floor), rate)

    return per_tensor("scale_by_param_rms", update, floor=within(floor, "[0, inf)"))


@factory
def add_decayed_weights(
    weight_decay: Hyperparameter = 1e-2,
    *,
    after_lr: bool = False,
    max_lr: float | Tensor | None = None,
    cautious: bool = False,
    proximal: bool = False,
) -> Transform:
    """Add `weight_decay * param`.

    Args:
        weight_decay: The factor by which the parameter is multiplied.
        after_lr: Set this if the stage comes after `scale_by_lr`. The decay is then multiplied by `-lr` too.
        max_lr: If given, the decay is divided by it, so that it follows the rate's schedule but not its size.
        cautious: Decay only the elements that the update moves toward zero, or leaves alone. arXiv:2510.12402.
        proximal: With `after_lr`, divide the moved weights by `1 + lr * weight_decay`, as Adan does.

    >>> tx, p = gx.add_decayed_weights(0.5), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 3.5000, -3.5000])
    """
    if proximal and (cautious or max_lr is not None or not after_lr):
        raise ValueError("proximal needs after_lr=True, and goes with neither max_lr nor cautious.")

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, weight_decay: Tensor, **factors: Tensor
    ) -> tuple[Tensor, Entries]:
        decay = weight_decay / factors.get("max_lr", 1.0) * param
        # Signs, because the product of two small numbers may underflow.
        return grad + (torch.where(grad.sign() * decay.sign() < 0, 0.0, decay) if cautious else decay), state

    def update_after_lr(
        state: Entries, grad: Tensor, param: Tensor, *, weight_decay: Tensor, rate: Tensor, **factors: Tensor
    ) -> tuple[Tensor, Entries]:
        decayed, _ = update(state, grad, param, weight_decay=weight_decay * rate, **factors)
        return decayed * (1 / (1 + weight_decay * rate.abs())) if proximal else decayed, state

    factors: dict[str, Any] = {} if max_lr is None else {"max_lr": within(max_lr, "(0, inf)")}
    rule = update_after_lr if after_lr else update
    return per_tensor("add_decayed_weights", rule, None, weight_decay=within(weight_decay, "[0, inf)"), **factors)
