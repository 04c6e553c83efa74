"""Schedule-free learning. Defazio et al. 2024, arXiv:2405.15682."""

import torch
from torch import Tensor

from gradtx.core import Entries, Hyperparameter, Output, Transform, chain, each_tensor, factory, stage, within
from gradtx.core.hyperparameters import HyperparameterSpec
from gradtx.core.limits import check_count
from gradtx.core.numerics import widen
from gradtx.transforms.adam import Betas, scale_by_rms, zero_step
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights


@factory
def schedule_free(
    lr: Hyperparameter,
    beta1: Hyperparameter = 0.9,
    warmup_steps: int = 0,
    r: Hyperparameter = 0.0,
    weight_lr_power: Hyperparameter = 2.0,
) -> Transform:
    """Take the place of both momentum and `scale_by_lr`.

    `z` steps by `-lr * g`. The evaluation weights `x` average it, with weights `step^r * max_lr^weight_lr_power`.
    The parameters are the training weights, `y = beta1 * x + (1 - beta1) * z`.
    """
    check_count("warmup_steps", warmup_steps, 0)

    def init(param: Tensor) -> Entries:
        # The state is z - y rather than z, so that it stays right if weights are loaded after it was made.
        scalars = dict.fromkeys(["lr_max", "weight_sum", "last_beta1"], widen(param.new_zeros(())))
        return {"step": zero_step(param), "z_offset": torch.zeros_like(param), **scalars}

    @each_tensor(final=True, metrics=["applied_lr"])
    def update(
        state: Entries, grad: Tensor, param: Tensor, *, lr: Tensor, beta1: Tensor, r: Tensor, weight_lr_power: Tensor
    ) -> Output:
        step = state["step"] + 1
        lr = lr * (widen(step) / max(1, warmup_steps)).clamp(max=1)
        lr_max = torch.maximum(state["lr_max"], lr)
        weight = step**r * lr_max**weight_lr_power
        weight_sum = state["weight_sum"] + weight
        share = weight / torch.where(weight_sum == 0, 1.0, weight_sum)
        move = share * state["z_offset"] + lr * (beta1 * (1 - share) - 1) * grad
        offset = state["z_offset"] - lr * grad - move
        new = {"step": step, "z_offset": offset, "lr_max": lr_max, "weight_sum": weight_sum, "last_beta1": beta1}
        return Output(move, new, {"applied_lr": lr})

    def averaged(state: Entries, param: Tensor) -> Tensor:
        beta1 = torch.where(state["step"] > 0, state["last_beta1"], 1.0)
        return param + (1 - 1 / beta1) * state["z_offset"]

    return stage(
        "schedule_free",
        update,
        init=init,
        eval_weights=averaged,
        lr=within(lr, "[0, inf)"),
        beta1=within(beta1, "(0, 1)"),
        r=within(r, "[0, inf)"),
        weight_lr_power=within(weight_lr_power, "[0, inf)"),
    )


@factory
def schedule_free_adamw(
    lr: Hyperparameter = 2.5e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    warmup_steps: int = 0,
    r: Hyperparameter = 0.0,
    weight_lr_power: Hyperparameter = 2.0,
    *,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Schedule-free AdamW, as in the `schedulefree` package. In param groups, `betas` is `beta1` and `beta2`."""
    HyperparameterSpec("betas", within(betas, "[0, 1)", 2))  # Refuses a bad pair under the name that the caller used.
    tx = chain(
        scale_by_rms(betas[1], eps),
        add_decayed_weights(weight_decay),
        schedule_free(lr, betas[0], warmup_steps, r, weight_lr_power),
    )
    return with_state_dtype(tx, state_dtype)
