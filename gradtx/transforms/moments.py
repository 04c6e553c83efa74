"""The averages that adaptive rules share."""

import torch
from torch import Tensor

from gradtx.core import Entries, safe_sqrt
from gradtx.core.numerics import widen


def zero_step(param: Tensor) -> Tensor:
    return param.new_zeros((), dtype=torch.int64)


def zero_moments(param: Tensor, *names: str) -> Entries:
    """With a count of steps."""
    return {"step": zero_step(param)} | dict.fromkeys(names, torch.zeros_like(param))


def average(old: Tensor, value: Tensor, beta: Tensor) -> Tensor:
    return beta * old + (1 - beta) * value


def average_square(old: Tensor, value: Tensor, beta: Tensor) -> Tensor:
    return beta * old + (1 - beta) * value * value


def adam_moments(state: Entries, grad: Tensor, beta1: Tensor, beta2: Tensor) -> Entries:
    first, second = average(state["exp_avg"], grad, beta1), average_square(state["exp_avg_sq"], grad, beta2)
    return {"step": state["step"] + 1, "exp_avg": first, "exp_avg_sq": second}


def debiasing(beta: Tensor, step: Tensor) -> Tensor:
    if beta.dtype == torch.float64:
        return 1 / (1 - beta**step)
    return -1 / (-step * _decay_rate(beta)).expm1()  # In float32 the difference would cancel.


def _decay_rate(beta: Tensor) -> Tensor:
    return -beta.clamp(min=torch.finfo(beta.dtype).tiny).log()


def denominator(second: Tensor, beta: Tensor, step: Tensor, eps: Tensor) -> Tensor:
    """`sqrt(v_hat) + eps`."""
    return safe_sqrt(second) * debiasing(beta, step).sqrt() + eps


def rectification(beta: Tensor, step: Tensor, least_length: float) -> tuple[Tensor, Tensor]:
    """Whether the second moment averages enough steps to be used, and RAdam's factor for its variance if so."""
    longest = 2 / (1 - beta) - 1
    length = longest - 2 * widen(step) * beta**step * debiasing(beta, step)
    if beta.dtype != torch.float64:
        # Early on, that difference cancels in float32. This is its series in `step * rate`.
        rate = _decay_rate(beta)
        shortfall = 2 / rate * (_coth_excess(step * rate) - _coth_excess(rate))
        length = torch.where(step * rate < 0.5, step - shortfall, length)
    is_usable = length > least_length
    length, longest = torch.where(is_usable, length, 6.0), torch.where(is_usable, longest, 6.0)
    return is_usable, ((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)).sqrt()


def _coth_excess(x: Tensor) -> Tensor:
    """`x / 2 * coth(x / 2) - 1`, for `x` under 0.5."""
    square = x.clamp(max=0.5).square()
    return square * (1 / 12 - square * (1 / 720 - square / 30240))


def sign(x: Tensor) -> Tensor:
    """`torch.sign` turns NaN into 0, which would hide a ruined state for good."""
    return torch.where(x.isnan(), x, x.sign())
