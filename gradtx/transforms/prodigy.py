"""Prodigy, which finds its own rate."""

import math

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
    once,
    safe_sqrt,
    stage,
    within,
)
from gradtx.core.hyperparameters import HyperparameterSpec, Interval
from gradtx.core.numerics import widen
from gradtx.transforms.adam import Betas
from gradtx.transforms.descending import ascending
from gradtx.transforms.moments import (
    adam_moments,
    debiasing,
    zero_moments,
)
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, scaled


@factory
def scale_by_prodigy(
    lr: Hyperparameter = 1.0,
    betas: Betas = (0.9, 0.999),
    beta3: Hyperparameter | None = None,
    eps: Hyperparameter = 1e-8,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: Hyperparameter = 1.0,
    growth_rate: Hyperparameter = math.inf,
) -> Transform:
    """Give `-lr * d * m / (sqrt(v) + d * eps)`, in the place of `scale_by_lr`. The moments are those of `d * g`.

    `d` estimates the distance to the solution. It grows to `d_coef * r / |s|_1`, where `r` and `s` are decaying sums
    of `<g, p0 - p>` and of `g`, over all tensors and ranks. It is the metric `prodigy_d`.
    Mishchenko and Defazio 2023, arXiv:2306.06101.

    Args:
        lr: Leave it at 1, or give it a schedule with that peak.
        betas: As in Adam.
        beta3: The decay rate of `r` and `s`. The default is the root of `betas[1]`, as it is given here.
        eps: Keeps the denominator from zero.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: The first `d`.
        d_coef: Scales the estimate.
        growth_rate: The largest factor by which `d` grows in one step.

    >>> tx, p = gx.scale_by_prodigy(d0=0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3162,  0.3162])
    """
    Interval("(0, inf)").check("d0", d0)
    pair = HyperparameterSpec("betas", within(betas, "[0, 1)", 2)).default

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg", "exp_avg_sq", "s", "p0")

    def init_shared(zero: Tensor) -> Entries:
        return {"d": widen(zero) + d0, "d_max": widen(zero) + d0, "numerator": widen(zero)}

    @once(offers=["last_d"])
    def begin(state: Entries) -> Output:
        return Output(values={"last_d": state["d"]})

    @each_tensor(offers=["d_lr", "prodigy_root"], totals={"progress": "sum", "s_l1": "sum"})
    def gather(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        lr: Tensor,
        betas: tuple[Tensor, Tensor],
        beta3: Tensor,
        last_d: Tensor,
    ) -> Output:
        new = adam_moments(state, last_d * grad, *betas)
        correction = debiasing(betas[0], new["step"]) * debiasing(betas[1], new["step"]).rsqrt()
        d_lr = last_d * lr * (correction if use_bias_correction else 1.0)
        new["p0"] = torch.where(state["step"] == 0, param, state["p0"])
        new["s"] = beta3 * state["s"] + last_d / d0 * (last_d if safeguard_warmup else d_lr) * grad
        sums = {"progress": last_d / d0 * d_lr * widen(grad * (new["p0"] - param)).sum(), "s_l1": new["s"].abs()}
        return Output(new["exp_avg"], new, {"d_lr": d_lr, "prodigy_root": safe_sqrt(new["exp_avg_sq"]), **sums})

    @once(offers=["prodigy_d"], metrics=["prodigy_d"])
    def estimate(
        state: Entries, *, progress: Tensor, s_l1: Tensor, beta3: Tensor, d_coef: Tensor, growth_rate: Tensor
    ) -> Output:
        numerator, is_blank = beta3 * state["numerator"] + progress, s_l1 == 0
        guess = torch.where(is_blank, 0.0, d_coef * numerator / torch.where(is_blank, 1.0, s_l1))
        d_max = torch.maximum(state["d_max"], guess)
        # The first rise is not held back.
        d = torch.where(state["d"] == d0, torch.maximum(state["d"], guess), state["d"])
        d = torch.minimum(d_max, d * growth_rate.clamp(max=1e30))
        return Output(state={"d": d, "d_max": d_max, "numerator": numerator}, values={"prodigy_d": d})

    @each_tensor(offers=["rate"], metrics=["applied_lr"])
    def move(
        state: Entries,
        grad: Tensor,
        param: Tensor,
        *,
        eps: Tensor,
        d_lr: Tensor,
        prodigy_root: Tensor,
        prodigy_d: Tensor,
        rate: Tensor,
    ) -> Output:
        output = scaled(grad / (prodigy_root + prodigy_d * eps), -d_lr, rate)
        output.values["applied_lr"] = d_lr
        return output

    return stage(
        "scale_by_prodigy",
        *(begin, gather, estimate, move),
        init=init,
        init_shared=init_shared,
        unmasked=["p0"],
        lr=within(lr, "[0, inf)"),
        betas=within(betas, "[0, 1)", 2),
        eps=within(eps, "[0, inf)"),
        beta3=within(pair[1] ** 0.5 if beta3 is None else beta3, "[0, 1]"),
        d_coef=within(d_coef, "(0, inf)"),
        growth_rate=within(growth_rate, "[1, inf]"),
    )


@factory
def prodigy(
    lr: Hyperparameter = 1.0,
    betas: Betas = (0.9, 0.999),
    beta3: Hyperparameter | None = None,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: Hyperparameter = 1.0,
    growth_rate: Hyperparameter = math.inf,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Prodigy, as in `prodigyopt`: `p -= lr * d * (m / (sqrt(v) + d * eps) + weight_decay * p)`.

    It finds `d` itself. See `scale_by_prodigy`. Mishchenko and Defazio 2023, arXiv:2306.06101.

    >>> tx, p = gx.prodigy(d0=0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3162,  0.3162])
    """
    rule = scale_by_prodigy(lr, betas, beta3, eps, use_bias_correction, safeguard_warmup, d0, d_coef, growth_rate)
    rule, decay = with_state_dtype(rule, state_dtype), add_decayed_weights(weight_decay, after_lr=decouple)
    return chain(*ascending(maximize), *((rule, decay) if decouple else (decay, rule)))
