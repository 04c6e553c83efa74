"""Rprop, which gives each element a step size of its own."""

from typing import Any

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
    per_tensor,
    within,
)
from gradtx.core.messages import brief
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import ascending
from gradtx.transforms.moments import (
    sign,
    zero_moments,
)
from gradtx.transforms.precision import with_state_dtype


@factory
def scale_by_rprop(lr: Hyperparameter = 1e-2, etas: Betas = (0.5, 1.2), step_sizes: Betas = (1e-6, 50.0)) -> Transform:
    """Give `-sign(g) * size`, in the place of `scale_by_lr`. Each element's size starts at `lr`.

    It grows by `etas[1]` while the sign holds. Where that flips it shrinks by `etas[0]`, and the element rests.
    Riedmiller and Braun 1993, A Direct Adaptive Method for Faster Backpropagation Learning.

    >>> tx, p = gx.scale_by_rprop(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.0100,  0.0100])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "prev", "step_size")

    @each_tensor(offers=["rate"])
    def update(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        lr: Tensor,
        etas: tuple[Tensor, Tensor],
        step_sizes: tuple[Tensor, Tensor],
        rate: Tensor,
    ) -> Output:
        agreement, size = grad * state["prev"], torch.where(state["step_size"] == 0, lr, state["step_size"])
        size = torch.where(agreement > 0, size * etas[1], torch.where(agreement < 0, size * etas[0], size))
        size, kept = size.clamp(*step_sizes), torch.where(agreement < 0, 0.0, grad)
        return Output(-sign(kept) * size, {"step": state["step"] + 1, "prev": kept, "step_size": size}, {"rate": -rate})

    pairs: dict[str, Any] = {"etas": within(etas, "(0, inf)", 2), "step_sizes": within(step_sizes, "[0, inf]", 2)}
    bits = {"prev": 8, "step_size": 8}  # Only the sign of one counts, and the other spans many powers of ten.
    tx = per_tensor("scale_by_rprop", update, init, min_state_bits=bits, lr=within(lr, "[0, inf)"), **pairs)
    if isinstance(etas[0], int | float) and isinstance(etas[1], int | float) and not etas[0] < 1 < etas[1]:
        raise ValueError(f"etas must lie on either side of 1, the smaller first, but are {brief(etas)}.")
    return tx


@factory
def rprop(
    lr: Hyperparameter = 1e-2,
    etas: Betas = (0.5, 1.2),
    step_sizes: Betas = (1e-6, 50.0),
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.Rprop`: `p -= sign(g) * size`, for full batches. As there, `lr` only sets the first size.

    Riedmiller and Braun 1993, A Direct Adaptive Method for Faster Backpropagation Learning.

    >>> tx, p = gx.rprop(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    return chain(*ascending(maximize), with_state_dtype(scale_by_rprop(lr, etas, step_sizes), state_dtype))
