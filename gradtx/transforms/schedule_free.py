"""Schedule-free learning. Defazio et al. 2024, arXiv:2405.15682."""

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
    stage,
    within,
)
from gradtx.core.hyperparameters import HyperparameterSpec
from gradtx.core.limits import check_count
from gradtx.core.numerics import widen
from gradtx.transforms.adam import Betas, scale_by_rms
from gradtx.transforms.descending import ascending
from gradtx.transforms.moments import average_square, denominator, rectification, zero_moments, zero_step
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights


@factory
def schedule_free(
    lr: Hyperparameter,
    beta1: Hyperparameter = 0.9,
    warmup_steps: int = 0,
    r: Hyperparameter = 0.0,
    weight_lr_power: Hyperparameter = 2.0,
    *,
    rectified: bool = False,
) -> Transform:
    """Schedule-free averaging. In a chain it replaces both the momentum and `scale_by_lr`.

    `z` steps by `-lr * g`. The evaluation weights `x` average it, with weights `step^r * max_lr^weight_lr_power`.
    The parameters are the training weights, `y = beta1 * x + (1 - beta1) * z`. If `rectified`, the rate is
    multiplied by the factor that `scale_by_rectified_rms` offers.
    Defazio et al. 2024, arXiv:2405.15682.

    >>> tx, p = gx.schedule_free(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """
    check_count("warmup_steps", warmup_steps, 0)

    def init(param: Tensor) -> Entries:
        # The state is z - y rather than z, so that it stays right if weights are loaded after it was made.
        scalars = dict.fromkeys(["lr_max", "weight_sum", "last_beta1"], widen(param.new_zeros(())))
        return {"step": zero_step(param), "z_offset": torch.zeros_like(param), **scalars}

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

    def update_rectified(
        state: Entries, grad: Tensor, param: Tensor, *, lr: Tensor, rectification: Tensor, **others: Tensor
    ) -> Output:
        return update(state, grad, param, lr=lr * rectification, **others)

    def averaged(state: Entries, param: Tensor) -> Tensor:
        beta1 = torch.where(state["step"] > 0, state["last_beta1"], 1.0)
        return param + (1 - 1 / beta1) * state["z_offset"]

    return stage(
        "schedule_free",
        each_tensor(final=True, metrics=["applied_lr"])(update_rectified if rectified else update),
        init=init,
        eval_weights=averaged,
        min_state_bits={"z_offset": 16},  # It is a running sum, whose rounding errors hardly fade.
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
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Schedule-free AdamW: `z -= lr * (g / (sqrt(v_hat) + eps) + weight_decay * p)`, in `schedule_free`.

    In param groups, `betas` is `beta1` and `beta2`. Defazio et al. 2024, arXiv:2405.15682.

    >>> tx, p = gx.schedule_free_adamw(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    HyperparameterSpec("betas", within(betas, "[0, 1)", 2))  # Refuses a bad pair under the name that the caller used.
    tx = chain(
        *ascending(maximize),
        scale_by_rms(betas[1], eps),
        add_decayed_weights(weight_decay),
        schedule_free(lr, betas[0], warmup_steps, r, weight_lr_power),
    )
    return with_state_dtype(tx, state_dtype)


@factory
def scale_by_rectified_rms(
    beta2: Hyperparameter = 0.999, eps: Hyperparameter = 1e-8, silent_sgd_phase: bool = True
) -> Transform:
    """Give `g` until `v` averages over 4 steps in effect, and then `g / (sqrt(v_hat) + eps)`.

    It offers RAdam's factor as `rectification`. Until then that is 0, or 1 without `silent_sgd_phase`.
    Liu et al. 2020, arXiv:1908.03265.

    >>> tx, p = gx.scale_by_rectified_rms(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 3., -4.])
    """

    def init(param: Tensor) -> Entries:
        return zero_moments(param, "exp_avg_sq")

    @each_tensor(offers=["rectification"])
    def update(state: Entries, grad: Tensor, param: Tensor, *, beta2: Tensor, eps: Tensor) -> Output:
        step, second = state["step"] + 1, average_square(state["exp_avg_sq"], grad, beta2)
        is_usable, factor = rectification(beta2, step, least_length=4)
        direction = torch.where(is_usable, grad / denominator(second, beta2, step, eps), grad)
        offers = {"rectification": torch.where(is_usable, factor, float(not silent_sgd_phase))}
        return Output(direction, {"step": step, "exp_avg_sq": second}, offers)

    return per_tensor(
        "scale_by_rectified_rms", update, init, beta2=within(beta2, "[0, 1)"), eps=within(eps, "[0, inf)")
    )


@factory
def schedule_free_sgd(
    lr: Hyperparameter = 1.0,
    momentum: Hyperparameter = 0.9,
    weight_decay: Hyperparameter = 0.0,
    warmup_steps: int = 0,
    r: Hyperparameter = 0.0,
    weight_lr_power: Hyperparameter = 2.0,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Schedule-free SGD: `z -= lr * (g + weight_decay * p)`, in `schedule_free`.

    In param groups, `momentum` is `beta1`. Defazio et al. 2024, arXiv:2405.15682.

    >>> tx, p = gx.schedule_free_sgd(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """
    HyperparameterSpec("momentum", within(momentum, "(0, 1)"))  # Refuses it under the name that the caller used.
    rule = with_state_dtype(schedule_free(lr, momentum, warmup_steps, r, weight_lr_power), state_dtype)
    return chain(*ascending(maximize), add_decayed_weights(weight_decay), rule)


@factory
def schedule_free_radam(
    lr: Hyperparameter = 2.5e-3,
    betas: Betas = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.0,
    r: Hyperparameter = 0.0,
    weight_lr_power: Hyperparameter = 2.0,
    silent_sgd_phase: bool = True,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Schedule-free RAdam: `z -= lr * r * g / (sqrt(v_hat) + eps)`, with RAdam's factor `r` in place of a warm-up.

    In param groups, `betas` is `beta1` and `beta2`. Defazio et al. 2024, arXiv:2405.15682.

    >>> tx, p = gx.schedule_free_radam(0.1, silent_sgd_phase=False), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.3000,  0.4000])
    """
    HyperparameterSpec("betas", within(betas, "[0, 1)", 2))  # Refuses a bad pair under the name that the caller used.
    tx = chain(
        *ascending(maximize),
        scale_by_rectified_rms(betas[1], eps, silent_sgd_phase),
        add_decayed_weights(weight_decay),
        schedule_free(lr, betas[0], 0, r, weight_lr_power, rectified=True),
    )
    return with_state_dtype(tx, state_dtype)
