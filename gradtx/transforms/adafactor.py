"""Adafactor. Shazeer and Stern 2018, arXiv:1804.04235."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, chain, each_tensor, factory, per_tensor, within
from gradtx.core.hyperparameters import HyperparameterSpec, implicit
from gradtx.core.numerics import safe_sqrt, widen
from gradtx.transforms.adam import zero_step
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.momentum import ema
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scale_by_lr, scale_by_param_rms, scaled


@factory
def scale_by_factored_rms(decay_rate: Hyperparameter = -0.8, eps: Hyperparameter = 1e-30) -> Transform:
    """Divide by the root of a second moment that is stored as row and column means of the last two dimensions.

    The moments keep the share `1 - step ** decay_rate`. A vector's moment is stored whole.
    """

    def init(param: Tensor) -> Entries:
        if param.ndim < 2:
            return {"step": zero_step(param), "exp_avg_sq": torch.zeros_like(param)}
        rows, columns = param.new_zeros(param.shape[:-1]), param.new_zeros(param.shape[:-2] + param.shape[-1:])
        return {"step": zero_step(param), "exp_avg_sq_row": rows, "exp_avg_sq_col": columns}

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, decay_rate: Tensor, eps: Tensor
    ) -> tuple[Tensor, Entries]:
        step = state["step"] + 1
        share = step**decay_rate

        def average(name: str, square: Tensor) -> Tensor:
            # Saturate: an infinite moment would never decay, and would make inf / inf below.
            average = (1 - share) * state[name] + (share * (square + eps)).to(grad.dtype)
            return average.clamp(max=torch.finfo(grad.dtype).max)

        if grad.ndim < 2:
            second = average("exp_avg_sq", grad.square())
            return grad / safe_sqrt(second), {"step": step, "exp_avg_sq": second}
        squares = widen(grad).square()
        rows, columns = average("exp_avg_sq_row", squares.mean(-1)), average("exp_avg_sq_col", squares.mean(-2))
        # Take roots before dividing: a row's share of the mean can underflow to zero.
        by_row = safe_sqrt(widen(rows).mean(-1, keepdim=True).to(grad.dtype)) / safe_sqrt(rows)
        by_column = 1 / safe_sqrt(columns)
        new = {"step": step, "exp_avg_sq_row": rows, "exp_avg_sq_col": columns}
        return grad * by_column.unsqueeze(-2) * by_row.unsqueeze(-1), new

    return per_tensor(
        "scale_by_factored_rms", update, init, decay_rate=within(decay_rate, "(-inf, 0]"), eps=within(eps, "[0, inf)")
    )


@factory
def scale_by_relative_step(warmup_init: bool = False) -> Transform:
    """Multiply by `-min(0.01, 1 / sqrt(step))`. With `warmup_init`, `1e-6 * step` takes the place of 0.01."""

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
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Adafactor, as in `transformers`. `lr=None` is its `relative_step`.

    In param groups, the two numbers of `eps` are `eps` and `floor`.
    """
    if warmup_init and lr is not None:
        raise ValueError("warmup_init shapes the relative step, so it needs lr=None.")
    HyperparameterSpec("eps", within(eps, "[0, inf)", 2))  # Refuses a bad pair under the name that the caller used.
    parts = [scale_by_factored_rms(decay_rate, eps[0]), clip_by_block_rms(clip_threshold)]
    parts.append(scale_by_relative_step(warmup_init) if lr is None else scale_by_lr(lr))
    if scale_parameter:
        parts.append(scale_by_param_rms(eps[1]))
    if beta1 is not None:
        parts.append(ema(beta1))
    return with_state_dtype(chain(*parts, add_decayed_weights(weight_decay, after_lr=True)), state_dtype)
