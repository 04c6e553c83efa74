"""Gates that leave elements or tensors alone."""

import torch
from torch import Tensor

from gradtx.core import Entries, Output, Transform, each_tensor, factory, per_tensor


@factory
def mask_zero_grads() -> Transform:
    """Leave every element whose gradient is exactly 0 alone: no decay, and no change to its moments.

    Step counts still advance. These are OLMo's selective updates, which stop unseen embedding rows from drifting.

    >>> tx, p = gx.chain(gx.mask_zero_grads(), gx.adamw(0.1)), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, 0.0]), p)[0]
    tensor([-0.1010, -0.0000])
    """

    @each_tensor(gate="elements")
    def mask(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(open=grad != 0)

    return per_tensor("mask_zero_grads", mask)


@each_tensor(gate="tensor")
def close_gate(state: Entries, grad: Tensor, param: Tensor) -> Output:
    return Output(open=torch.zeros((), dtype=torch.bool, device=grad.device))


@factory
def freeze() -> Transform:
    """Leave every parameter alone, as if it had no gradient. It is meant for a branch of `partition`.

    >>> tx, p = gx.freeze(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0., -0.])
    """
    return per_tensor("freeze", close_gate)
