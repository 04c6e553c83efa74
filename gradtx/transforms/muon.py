"""Muon: momentum, orthogonalized by a Newton-Schulz iteration."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Transform, chain, factory, norm, per_tensor, within
from gradtx.core.limits import MOST_ITERATIONS, check_count
from gradtx.transforms.momentum import trace
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_SHAPE_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


@factory
def orthogonalize(
    ns_coefficients: tuple[float, float, float] = _COEFFICIENTS,
    eps: Hyperparameter = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> Transform:
    """Push a matrix's singular values toward 1, then scale it by a factor that depends on its shape.

    From `X = G / max(norm(G), eps)`, each of `ns_steps` steps takes `X = a X + (b A + c A A) X` with `A = X X^T`.
    The iteration runs in bfloat16, as torch's does.
    """
    check_count("ns_steps", ns_steps, 0, MOST_ITERATIONS)
    if len(ns_coefficients) != 3 or not all(map(math.isfinite, ns_coefficients)):
        raise ValueError(f"ns_coefficients must hold 3 finite numbers, but is {ns_coefficients!r}.")
    if adjust_lr_fn is not None and adjust_lr_fn not in _SHAPE_FACTORS:
        raise ValueError(f"adjust_lr_fn must be None or one of {list(_SHAPE_FACTORS)}, but is {adjust_lr_fn!r}.")
    a, b, c = ns_coefficients
    shape_factor = _SHAPE_FACTORS[adjust_lr_fn or "original"]

    def init(param: Tensor) -> Entries:
        if param.ndim != 2:
            raise ValueError(f"it has shape {tuple(param.shape)}, and Muon takes only matrices. Use partition.")
        return {}

    def update(state: Entries, grad: Tensor, param: Tensor, *, eps: Tensor) -> tuple[Tensor, Entries]:
        rows, columns = grad.shape
        # The Gram matrix of the wide form is the smaller one.
        x = grad.bfloat16().T if rows > columns else grad.bfloat16()
        x = x / torch.maximum(norm(x), eps).bfloat16()
        for _ in range(ns_steps):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return (x.T if rows > columns else x).to(grad.dtype) * shape_factor(rows, columns), state

    return per_tensor("orthogonalize", update, init, eps=within(eps, "(0, inf)"))


@factory
def muon(
    lr: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    momentum: Hyperparameter = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = _COEFFICIENTS,
    eps: Hyperparameter = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Muon, as in `torch.optim.Muon`. It takes only matrices: send the other parameters elsewhere with `partition`."""
    return chain(
        with_state_dtype(trace(momentum, nesterov, average=True), state_dtype),
        orthogonalize(ns_coefficients, eps, ns_steps, adjust_lr_fn),
        add_decayed_weights(weight_decay),
        scale_by_lr(lr),
    )
