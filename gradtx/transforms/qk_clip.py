"""Keeps attention logits from growing, by shrinking the heads that produce large ones."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, each_tensor, factory, per_tensor, within


@factory
def qk_clip(threshold: Hyperparameter = 100.0) -> Transform:
    """Multiply each head's rows of the stepped weight by `sqrt(min(1, threshold / max_logit))`.

    Put it after the optimizer. The input `max_logits` has a vector for each query or key weight, and for its bias, with
    the largest logit of each of its heads. Ranks, and calls of `observe`, take the maximum. A parameter with no such
    vector is left alone, and so is a head whose logit is not finite. Kimi Team 2025, arXiv:2507.20534.

    >>> tx, p = gx.qk_clip(100.0), torch.ones(4, 1)
    >>> (p + tx(tx.init(p), 0 * p, p, max_logits=torch.tensor([400.0, 50.0]))[0]).flatten()
    tensor([0.5000, 0.5000, 1.0000, 1.0000])
    """

    @each_tensor(maxima=["max_logits"], in_buckets=True)
    def shrink(
        state: Entries, grad: Tensor, param: Tensor, *, threshold: Tensor, max_logits: Tensor | None = None
    ) -> Output:
        if max_logits is None:
            return Output()
        heads, rows = max_logits.numel(), len(param) if param.ndim else 1
        if max_logits.ndim > 1 or not heads or rows % heads:
            shape = tuple(max_logits.shape)
            raise ValueError(
                f"max_logits must have one number for each head of its {rows} rows, but has shape {shape}."
            )
        logits = max_logits.reshape(heads, 1).to(grad.dtype)
        is_over = (logits > threshold) & logits.isfinite()
        factor = (threshold / torch.where(is_over, logits, 1.0)).sqrt()
        update, weight = (each.reshape(heads, -1) for each in (grad, param))
        return Output(torch.where(is_over, update + (factor - 1) * (weight + update), update).reshape(grad.shape))

    return per_tensor("qk_clip", shrink, threshold=within(threshold, "(0, inf]"))
