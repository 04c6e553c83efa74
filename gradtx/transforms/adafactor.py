"""Adafactor. Shazeer and Stern 2018, arXiv:1804.04235."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, chain, each_tensor, factory, per_tensor, within
from gradtx.core.hyperparameters import HyperparameterSpec, implicit
from gradtx.core.numerics import safe_sqrt, widen
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.descending import ascending
from gradtx.transforms.moments import zero_step
from gradtx.transforms.momentum import ema
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr, scale_by_param_rms, scaled


def zero_factors(param: Tensor, name: str) -> Entries:
    """A mean square that is stored as row and column means of the last two dimensions. A vector's is stored whole."""
    if param.ndim < 2:
        return {name: torch.zeros_like(param)}
    rows, columns = param.new_zeros(param.shape[:-1]), param.new_zeros(param.shape[:-2] + param.shape[-1:])
    return {f"{name}_row": rows, f"{name}_col": columns}


def over_factored_rms(
    x: Tensor, of: Tensor, state: Entries, name: str, share: Tensor, eps: Tensor
) -> tuple[Tensor, Entries]:
    """Give the square of `of` that share of the entries of `zero_factors`, and divide `x` by their root."""

    def average(key: str, square: Tensor) -> Tensor:
        # Saturate: an infinite moment would never decay, and would make inf / inf below.
        average = (1 - share) * state[key] + (share * (square + eps)).to(x.dtype)
        return average.clamp(max=torch.finfo(x.dtype).max)

    if x.ndim < 2:
        second = average(name, of.square())
        return x / safe_sqrt(second), {name: second}
    squares = widen(of).square()
    rows, columns = average(f"{name}_row", squares.mean(-1)), average(f"{name}_col", squares.mean(-2))
    # Take roots before dividing: a row's share of the mean can underflow to zero.
    by_row = safe_sqrt(widen(rows).mean(-1, keepdim=True).to(x.dtype)) / safe_sqrt(rows)
    by_column = 1 / safe_sqrt(columns)
    return x * by_column.unsqueeze(-2) * by_row.unsqueeze(-1), {f"{name}_row": rows, f"{name}_col": columns}


@factory
def scale_by_factored_rms(
    decay_rate: Hyperparameter = -0.8, eps: Hyperparameter = 1e-30, *, beta2: Hyperparameter | None = None
) -> Transform:
    """Give `g / sqrt(R C / mean(R))`, where `R` and `C` average the row and column means of `g^2 + eps`.

    Rows and columns are the last two dimensions, and a vector's moment is stored whole. The averages decay at the rate
    `1 - t ** decay_rate`, or `beta2` if that is given.
    Shazeer and Stern 2018, arXiv:1804.04235.

    >>> tx, p = gx.scale_by_factored_rms(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 1., -1.])
    """

    def init(param: Tensor) -> Entries:
        return {"step": zero_step(param)} | zero_factors(param, "exp_avg_sq")

    def update(state: Entries, grad: Tensor, param: Tensor, *, eps: Tensor, **decay: Tensor) -> tuple[Tensor, Entries]:
        step = state["step"] + 1
        share = step ** decay["decay_rate"] if beta2 is None else 1 - decay["beta2"]
        scaled, moments = over_factored_rms(grad, grad, state, "exp_avg_sq", share, eps)
        return scaled, {"step": step} | moments

    decay: dict[str, Any] = (
        {"decay_rate": within(decay_rate, "(-inf, 0]")} if beta2 is None else {"beta2": within(beta2, "[0, 1)")}
    )
    return per_tensor("scale_by_factored_rms", update, init, **decay, eps=within(eps, "[0, inf)"))


@factory
def scale_by_relative_step(warmup_init: bool = False) -> Transform:
    """Multiply by `-min(0.01, 1 / sqrt(step))`. With `warmup_init`, `1e-6 * step` takes the place of 0.01.

    Shazeer and Stern 2018, arXiv:1804.04235.

    >>> tx, p = gx.scale_by_relative_step(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.0300,  0.0400])
    """

    def init(param: Tensor) -> Entries:
        return {"step": zero_step(param)}

    @each_tensor(offers=["rate"], metrics=["applied_lr"])
    def update(state: Entries, grad: Tensor, param: Tensor, *, rate: Tensor, lr_multiplier: Tensor) -> Output:
        step = widen(state["step"] + 1)
        lr = torch.minimum(step.rsqrt(), 1e-6 * step) if warmup_init else step.rsqrt().clamp(max=1e-2)
        output = scaled(grad, -lr * lr_multiplier, rate)
        output.state["step"], output.values["applied_lr"] = state["step"] + 1, lr * lr_multiplier
        return output

    return per_tensor("scale_by_relative_step", update, init, lr_multiplier=implicit(1.0, "[0, inf)"))


@factory
def adafactor(
    lr: Hyperparameter | None = None,
    eps: tuple[Hyperparameter, Hyperparameter] = (1e-30, 1e-3),
    clip_threshold: Hyperparameter = 1.0,
    decay_rate: Hyperparameter = -0.8,
    beta1: Hyperparameter | None = None,
    weight_decay: Hyperparameter = 0.0,
    scale_parameter: bool = True,
    warmup_init: bool = False,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adafactor, as in `transformers`: `p -= lr * max(eps[1], rms(p)) * u / max(1, rms(u) / clip_threshold)`.

    `u` is `scale_by_factored_rms(g)`, and `lr=None` is `scale_by_relative_step`.
    Shazeer and Stern 2018, arXiv:1804.04235.

    In param groups, the two numbers of `eps` are `eps` and `floor`.

    >>> tx, p = gx.adafactor(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    if warmup_init and lr is not None:
        raise ValueError("warmup_init shapes the relative step, so it needs lr=None.")
    HyperparameterSpec("eps", within(eps, "[0, inf)", 2))  # Refuses a bad pair under the name that the caller used.
    parts = [*ascending(maximize), scale_by_factored_rms(decay_rate, eps[0]), clip_by_block_rms(clip_threshold)]
    parts.append(scale_by_relative_step(warmup_init) if lr is None else scale_by_lr(lr))
    if scale_parameter:
        parts.append(scale_by_param_rms(eps[1]))
    if beta1 is not None:
        parts.append(ema(beta1))
    return with_state_dtype(chain(*parts, add_decayed_weights(weight_decay, after_lr=True)), state_dtype)
