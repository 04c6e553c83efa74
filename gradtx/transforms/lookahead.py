"""Lookahead."""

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
    within,
)
from gradtx.core.limits import check_count
from gradtx.transforms.moments import (
    zero_moments,
)


@factory
def lookahead(tx: Transform, k: int = 5, alpha: Hyperparameter = 0.5) -> Transform:
    """Run `tx`, and after every `k` steps pull the weights back to `p = slow + alpha * (p - slow)`.

    In param groups, `alpha` is `lookahead_alpha`. Zhang et al. 2019, arXiv:1907.08610.

    >>> tx, p = gx.lookahead(gx.sgd(0.1), k=1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1500,  0.2000])
    """
    check_count("k", k, 1)

    def init(param: Tensor) -> Entries:
        # The state is p - slow rather than slow, so that it stays right if weights are loaded after it was made.
        return zero_moments(param, "way")

    def update(state: Entries, grad: Tensor, param: Tensor, *, lookahead_alpha: Tensor) -> Output:
        step, way = state["step"] + 1, state["way"] + grad
        is_due = step % k == 0
        move = torch.where(is_due, grad - (1 - lookahead_alpha) * way, grad)
        return Output(move, {"step": step, "way": torch.where(is_due, 0.0, way)})

    return chain(tx, per_tensor("lookahead", update, init, lookahead_alpha=within(alpha, "[0, 1]")))
