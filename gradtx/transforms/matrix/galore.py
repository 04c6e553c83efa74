"""GaLore and APOLLO: Adam with its moments in a subspace."""

from typing import Literal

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
    safe_sqrt,
    within,
)
from gradtx.core.messages import brief
from gradtx.transforms.adam import Betas, scale_by_adam
from gradtx.transforms.descending import ascending
from gradtx.transforms.matrix.low_rank import is_projected, low_rank
from gradtx.transforms.moments import adam_moments, debiasing, zero_moments
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import decay_moved_weights, scale_by_lr

_TINY, _MOST_GROWTH = 1e-8, 1.01


@factory
def galore(
    lr: Hyperparameter = 1e-3,
    rank: int = 128,
    every: int = 200,
    scale: Hyperparameter = 0.25,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """GaLore: `p -= lr * scale * adam(g P) P^T`, where `P` holds the gradient's first singular vectors.

    See `low_rank`. A parameter that is not projected gets plain Adam, with no `scale`. The moved weights then decay.
    Zhao et al. 2024, arXiv:2403.03507.

    >>> tx, p = gx.galore(1.0, rank=1), torch.ones(2, 2)
    >>> tx(tx.init(p), torch.tensor([[3.0, 0.0], [0.0, 1.0]]), p)[0].abs()
    tensor([[0.2500, 0.0000],
            [0.0000, 0.0000]])
    """
    adam = with_state_dtype(scale_by_adam(betas, eps, debias_eps=True), state_dtype)
    projected = low_rank(adam, rank, every, scale=scale)
    return chain(*ascending(maximize), projected, scale_by_lr(lr), decay_moved_weights(weight_decay))


@factory
def apollo(
    lr: Hyperparameter = 1e-3,
    rank: int = 256,
    every: int = 200,
    scale: Hyperparameter = 1.0,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    *,
    scale_type: Literal["channel", "tensor"] = "channel",
    basis: Literal["svd", "random"] = "random",
    seed: int = 0,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """APOLLO: `p -= lr * sqrt(scale) * g * |adam(g P)| / |g P|`, with a random `P` and a norm for each channel.

    A channel is one index of the longer side. The update's norm may grow by at most 1% a step. See `low_rank` and
    `galore`. APOLLO-Mini has `rank=1`, `scale=128` and `scale_type="tensor"`. Zhu et al. 2025, arXiv:2412.05270.

    >>> tx, p = gx.apollo(1.0, rank=1), torch.ones(2, 2)
    >>> tx(tx.init(p), torch.tensor([[3.0, 0.0], [0.0, -1.0]]), p)[0].diagonal().sign()
    tensor([-1.,  1.])
    """
    if scale_type not in ("channel", "tensor"):
        raise ValueError(f'scale_type must be "channel" or "tensor", but is {brief(scale_type)}.')

    # The bias correction comes after the limit on growth, as in the authors' code.
    @each_tensor(offers=["bias_correction"])
    def adam(state: Entries, grad: Tensor, param: Tensor, *, betas: tuple[Tensor, Tensor], eps: Tensor) -> Output:
        new = adam_moments(state, grad, *betas)
        correction = debiasing(betas[0], new["step"]) * debiasing(betas[1], new["step"]).rsqrt()
        return Output(new["exp_avg"] / (safe_sqrt(new["exp_avg_sq"]) + eps), new, {"bias_correction": correction})

    def init(param: Tensor) -> Entries:
        return {"update_norm": param.new_zeros(())} if is_projected(param.shape, rank) else {}

    @each_tensor(in_buckets=True)
    def rescale(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        projected_grad: Tensor,
        projected_update: Tensor,
        bias_correction: Tensor,
        scale: Tensor,
    ) -> Output:
        if not state:
            return Output(grad * bias_correction)
        dim = (0, 1) if scale_type == "tensor" else int(grad.shape[0] >= grad.shape[1])
        after, before, whole = (_norms(each, dim) for each in (projected_update, projected_grad, grad))
        factor = after / (before + _TINY)
        size, last = (whole * factor).norm(), state["update_norm"]
        limit = torch.where(last > 0, (size / (last + _TINY) / _MOST_GROWTH).clamp(min=1), 1.0)
        factor = factor * (bias_correction * scale.sqrt() / limit).to(grad.dtype)
        return Output(grad * factor, {"update_norm": size / limit})

    ranges = {"betas": within(betas, "[0, 1)", 2), "eps": within(eps, "[0, inf)")}
    moments = per_tensor(
        "moments", adam, lambda param: zero_moments(param, "exp_avg", "exp_avg_sq"), min_state_bits=None, **ranges
    )
    return chain(
        *ascending(maximize),
        low_rank(with_state_dtype(moments, state_dtype), rank, every, basis=basis, seed=seed, project_back=False),
        per_tensor("scale_by_apollo", rescale, init, scale=within(scale, "[0, inf)")),
        scale_by_lr(lr),
        decay_moved_weights(weight_decay),
    )


def _norms(matrix: Tensor, dim: int | tuple[int, int]) -> Tensor:
    if dim == 1:
        rows: Tensor = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
        return rows
    squares = matrix.square().sum(dim, keepdim=True)  # Down the columns, the CPU's `norm` is five times slower.
    return torch.where(squares == 0, 0.0, safe_sqrt(squares))
