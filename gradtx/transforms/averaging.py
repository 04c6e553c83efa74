"""Averages of the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, each_tensor, factory, stage, within
from gradtx.core.numerics import widen
from gradtx.transforms.moments import zero_step


@factory
def average_weights(decay: Hyperparameter = 0.999, *, name: str = "average_weights") -> Transform:
    """Keep `avg = decay * avg + (1 - decay) * weights` of the weights after each step, for evaluation.

    Put it after the optimizer. The first step copies the weights, as `torch.optim.swa_utils.AveragedModel` does. The
    average also follows weights that are masked or have no gradient. `Optimizer.eval` and `eval_params` give it.
    A chain may keep several averages, and those functions then take the `name` of one.

    >>> tx, p = gx.chain(gx.sgd(0.5), gx.average_weights()), torch.ones(2)
    >>> gx.eval_params(tx, tx(tx.init(p), p, p)[1], p)
    tensor([0.5000, 0.5000])
    """

    def follow(state: Entries, grad: Tensor, param: Tensor, *, decay: Tensor) -> Output:
        return Output(state=_followed(state, param + grad, decay))

    return _averaging(name, follow, lambda param: {}, decay=within(decay, "[0, 1)"))


@factory
def power_average_weights(gamma: Hyperparameter = 6.94, *, name: str = "power_average_weights") -> Transform:
    """As `average_weights`, but step `t` has the weight `t ** gamma`, so the average lengthens with the run.

    The decay at step `t` is `(1 - 1 / t) ** (gamma + 1)`. A `gamma` of 6.94 spreads the average over about 10% of the
    run so far, and 16.97 over 5%. Karras et al. 2024, arXiv:2312.02696.

    >>> tx, p = gx.chain(gx.sgd(0.5), gx.power_average_weights(0.0)), torch.ones(2)
    >>> _, state = tx(tx.init(p), p, p)
    >>> gx.eval_params(tx, tx(state, p, p - 0.5)[1], p)
    tensor([0.2500, 0.2500])
    """

    def follow(state: Entries, grad: Tensor, param: Tensor, *, gamma: Tensor) -> Output:
        step = state["averaged_steps"] + 1
        decay = ((gamma + 1) * (-1 / widen(step)).log1p()).exp()
        return Output(state=_followed(state, param + grad, decay) | {"averaged_steps": step})

    return _averaging(name, follow, lambda param: {"averaged_steps": zero_step(param)}, gamma=within(gamma, "[0, inf)"))


def _followed(state: Entries, weights: Tensor, decay: Tensor) -> Entries:
    old = state["average"]
    average = torch.where(state["has_average"], old + (1 - decay) * (weights - old), weights)
    return {"average": average, "has_average": torch.ones_like(state["has_average"])}


def _averaging(name: str, follow: Callable[..., Output], more: Callable[[Tensor], Entries], **given: Any) -> Transform:
    def init(param: Tensor) -> Entries:
        return {"average": torch.zeros_like(param), "has_average": param.new_zeros((), dtype=torch.bool), **more(param)}

    def averaged(state: Entries, param: Tensor) -> Tensor:
        return torch.where(state["has_average"], state["average"], param)

    rule = each_tensor(always=True, final=True)(follow)
    # A step changes the average by far less than a 16-bit rounding does.
    return stage(name, rule, init=init, eval_weights=averaged, min_state_bits={"average": 32}, **given)
