"""Stages that bring gradients, or weights, into a wanted form."""

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Output,
    Transform,
    each_tensor,
    factory,
    per_tensor,
)
from gradtx.core.numerics import widen

LOWEST_WEIGHT = "lowest_weight"


@factory
def centralize() -> Transform:
    """Give `g[i] - mean(g[i])` for each index of dimension 0. Vectors are unchanged.

    Yong et al. 2020, arXiv:2004.01461.

    >>> tx, p = gx.centralize(), torch.ones(1, 2)
    >>> tx(tx.init(p), torch.tensor([[3.0, -4.0]]), p)[0]
    tensor([[ 3.5000, -3.5000]])
    """

    def update(state: Entries, grad: Tensor, param: Tensor) -> Output:
        if grad.ndim < 2:
            return Output()
        return Output(grad - widen(grad).mean(tuple(range(1, grad.ndim)), keepdim=True).to(grad.dtype))

    return per_tensor("centralize", update)


@factory
def zero_nans() -> Transform:
    """Give `where(isnan(g), 0, g)`. Infinity passes, as in Optax. `skip_nonfinite` drops the whole step instead.

    >>> tx, p = gx.zero_nans(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, torch.nan]), p)[0]
    tensor([3., 0.])
    """

    def update(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(torch.where(grad.isnan(), 0.0, grad))

    return per_tensor("zero_nans", update)


@factory
def keep_params_nonnegative() -> Transform:
    """Give `max(g, -p)`, so that no weight falls below 0. It follows the optimizer, and any rounding that you add.

    >>> tx, p = gx.keep_params_nonnegative(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 3., -1.])
    """

    @each_tensor(final=True, offers=[LOWEST_WEIGHT])
    def update(state: Entries, grad: Tensor, param: Tensor) -> Output:
        zero = grad.new_zeros(())
        return Output(_at_least(zero, grad, param), values={LOWEST_WEIGHT: zero})

    return per_tensor("keep_params_nonnegative", update)


def keep_bounds() -> Transform:
    """After a `kahan` that follows a bound, since its carry could take a weight past that."""

    @each_tensor(final=True)
    def update(state: Entries, grad: Tensor, param: Tensor, *, lowest_weight: Tensor | None = None) -> Output:
        return Output() if lowest_weight is None else Output(_at_least(lowest_weight, grad, param))

    return per_tensor("keep_bounds", update)


def _at_least(lowest: Tensor, update: Tensor, param: Tensor) -> Tensor:
    return torch.where(param + update < lowest, lowest - param, update)
