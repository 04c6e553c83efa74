"""Muon: momentum, orthogonalized by a Newton-Schulz iteration. NorMuon then evens out its rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, chain, each_tensor, factory, stage, within
from gradtx.core.messages import brief
from gradtx.core.numerics import safe_sqrt, widen
from gradtx.core.wrapping import with_settings
from gradtx.transforms.descending import ascending
from gradtx.transforms.matrix.newton_schulz import TORCHS, Coefficients, NewtonSchulz
from gradtx.transforms.matrix.views import Matrices, Split, View
from gradtx.transforms.momentum import trace
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr

_SHAPE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


@factory
def orthogonalize(
    ns_coefficients: Coefficients = TORCHS,
    eps: Hyperparameter = 1e-7,
    ns_steps: int | None = None,
    adjust_lr_fn: str | None = None,
    *,
    view: View = None,
    split: Split = 1,
    gram: bool = False,
) -> Transform:
    """Push a matrix's singular values toward 1, then scale it by a factor that depends on its shape.

    From `X = G / max(norm(G), eps)`, each step takes `X = a X + (b A + c A A) X` with `A = X X^T`. The iteration runs
    in bfloat16, as torch's does. Jordan et al. 2024, Muon: An Optimizer for Hidden Layers in Neural Networks.

    Args:
        ns_coefficients: One triple `(a, b, c)`, a triple for each step, or "polar_express".
        eps: Keeps the norm from zero.
        ns_steps: How often one triple is used. The default is 5.
        adjust_lr_fn: The factor, as in torch: "original" (the default), "match_rms_adamw" or "spectral_unclamped".
        view: For more than two dimensions. "flatten" takes a convolution `(out, in, *k)` for one matrix with `out`
            rows. "batch" takes `(experts, out, in)` for a matrix for each expert.
        split: A number of equal blocks of rows, or their sizes. Each block counts as a matrix of its own.
        gram: Iterate on `A`, for a matrix with one side over 1.5 times the other. That takes fewer operations, but in
            float16 on a GPU and in float32 elsewhere.

    >>> tx, p, g = gx.orthogonalize(), torch.ones(2, 2), torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0].diagonal().sign()
    tensor([ 1., -1.])
    """
    iteration, matrices = NewtonSchulz(ns_coefficients, ns_steps, gram), Matrices(view, split)
    if adjust_lr_fn is not None and adjust_lr_fn not in _SHAPE_FACTORS:
        raise ValueError(f"adjust_lr_fn must be None or one of {list(_SHAPE_FACTORS)}, but is {brief(adjust_lr_fn)}.")
    shape_factor = _SHAPE_FACTORS[adjust_lr_fn or "original"]

    def init(param: Tensor) -> Entries:
        matrices.check(param.shape)
        return {}

    # The first and the last rule fuse, so only 16 bits lie in memory, and travel between ranks.
    @each_tensor(offers=["narrow_update"])
    def narrow(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(values={"narrow_update": grad.bfloat16()})

    @each_tensor(in_buckets=True, batch_dims=view != "flatten")
    def iterate(state: Entries, grad: Tensor, param: Tensor, *, narrow_update: Tensor, eps: Tensor) -> Output:
        def of_block(block: Tensor) -> Tensor:
            result = iteration(block, eps)
            return result.to(grad.dtype) * shape_factor(*block.shape[-2:]) if matrices.sizes else result

        return Output(matrices.map(of_block, narrow_update))

    def scale(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output() if matrices.sizes else Output(grad * shape_factor(*matrices.block_shape(grad.shape)))

    tx = stage("orthogonalize", narrow, iterate, scale, init=init, eps=within(eps, "(0, inf)"))
    steps = 5 if ns_steps is None else ns_steps
    return with_settings(tx, ns_coefficients=ns_coefficients, ns_steps=steps, adjust_lr_fn=adjust_lr_fn or "original")


@factory
def muon(
    lr: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    momentum: Hyperparameter = 0.95,
    nesterov: bool = True,
    ns_coefficients: Coefficients = TORCHS,
    eps: Hyperparameter = 1e-7,
    ns_steps: int | None = None,
    adjust_lr_fn: str | None = None,
    *,
    view: View = None,
    split: Split = 1,
    gram: bool = False,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`torch.optim.Muon`: `p -= lr * (orthogonalize(m) + weight_decay * p)`, with the options of `orthogonalize`.

    Jordan et al. 2024, Muon: An Optimizer for Hidden Layers in Neural Networks.

    It takes no vectors: send them elsewhere with `partition`, or use `muon_with_adamw`.

    >>> tx, p, g = gx.muon(0.1), torch.ones(2, 2), torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0].diagonal().sign()
    tensor([-1.,  1.])
    """
    return chain(
        *ascending(maximize),
        with_state_dtype(trace(momentum, nesterov, average=True), state_dtype),
        orthogonalize(ns_coefficients, eps, ns_steps, adjust_lr_fn, view=view, split=split, gram=gram),
        add_decayed_weights(weight_decay),
        scale_by_lr(lr),
    )


@factory
def normuon(
    lr: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    momentum: Hyperparameter = 0.95,
    nesterov: bool = True,
    ns_coefficients: Coefficients = TORCHS,
    eps: Hyperparameter = 1e-7,
    ns_steps: int | None = None,
    adjust_lr_fn: str | None = None,
    *,
    beta2: Hyperparameter = 0.95,
    row_eps: Hyperparameter = 1e-10,
    view: View = None,
    split: Split = 1,
    gram: bool = False,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Muon whose update takes `row = row / (sqrt(v) + row_eps)`, and is then scaled back to its old norm.

    `v` averages the row's mean square, with the decay rate `beta2`. Li et al. 2025, arXiv:2510.05491.

    >>> tx, p, g = gx.normuon(0.1), torch.ones(2, 2), torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0].diagonal().sign()
    tensor([-1.,  1.])
    """
    return chain(
        *ascending(maximize),
        with_state_dtype(trace(momentum, nesterov, average=True), state_dtype),
        orthogonalize(ns_coefficients, eps, ns_steps, adjust_lr_fn, view=view, split=split, gram=gram),
        _normalize_rows(beta2, row_eps, Matrices(view, split)),
        add_decayed_weights(weight_decay),
        scale_by_lr(lr),
    )


def _normalize_rows(beta2: Hyperparameter, row_eps: Hyperparameter, matrices: Matrices) -> Transform:
    def init(param: Tensor) -> Entries:
        return {"exp_avg_sq_row": param.new_zeros(matrices.rows_shape(param.shape))}

    def block_sums(by_row: Tensor) -> Tensor:
        """For each row, the sum over its block."""
        if matrices.count == 1:
            return by_row.sum(-1, keepdim=True)
        return matrices.map(lambda block: block.sum(-2, keepdim=True).expand_as(block), by_row[..., None])[..., 0]

    @each_tensor(in_buckets=True, batch_dims=matrices.view != "flatten")
    def update(state: Entries, grad: Tensor, param: Tensor, *, beta2: Tensor, row_eps: Tensor) -> Output:
        along_rows = tuple(range(state["exp_avg_sq_row"].ndim, grad.ndim))
        squares = widen(grad).square().mean(along_rows)
        average = beta2 * state["exp_avg_sq_row"] + (1 - beta2) * squares
        factor = 1 / (safe_sqrt(average) + row_eps)
        factor = factor * block_sums(squares).sqrt() / safe_sqrt(block_sums(squares * factor * factor))
        for dim in along_rows:
            factor = factor.unsqueeze(dim)
        return Output(grad * factor.to(grad.dtype), {"exp_avg_sq_row": average})

    return stage(
        "normalize_rows", update, init=init, beta2=within(beta2, "[0, 1)"), row_eps=within(row_eps, "(0, inf)")
    )
