"""A moving average of the weights."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, each_tensor, factory, stage, within


@factory
def average_weights(decay: Hyperparameter = 0.999) -> Transform:
    """Keep `avg = decay * avg + (1 - decay) * weights` of the weights after each step, for evaluation.

    Put it after the optimizer. The first step copies the weights, as `torch.optim.swa_utils.AveragedModel` does. The
    average also follows weights that are masked or have no gradient. `Optimizer.eval` and `eval_params` give it.

    >>> tx, p = gx.chain(gx.sgd(0.5), gx.average_weights()), torch.ones(2)
    >>> gx.eval_params(tx, tx(tx.init(p), p, p)[1], p)
    tensor([0.5000, 0.5000])
    """

    def init(param: Tensor) -> Entries:
        return {"average": torch.zeros_like(param), "has_average": param.new_zeros((), dtype=torch.bool)}

    @each_tensor(always=True, final=True)
    def follow(state: Entries, grad: Tensor, param: Tensor, *, decay: Tensor) -> Output:
        old, weights = state["average"], param + grad
        average = torch.where(state["has_average"], old + (1 - decay) * (weights - old), weights)
        return Output(state={"average": average, "has_average": torch.ones_like(state["has_average"])})

    def averaged(state: Entries, param: Tensor) -> Tensor:
        return torch.where(state["has_average"], state["average"], param)

    return stage(
        "average_weights",
        follow,
        init=init,
        eval_weights=averaged,
        min_state_bits={"average": 32},  # A step changes it by far less than a 16-bit rounding does.
        decay=within(decay, "[0, 1)"),
    )
