"""Ways to bound a gradient or an update."""

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Transform,
    each_tensor,
    factory,
    norm,
    once,
    per_tensor,
    rms,
    stage,
    within,
)
from gradtx.core.numerics import clip_factor
from gradtx.transforms.skipping import guard_finite_norm, measure_grad_norm

_CLIPPING_RATE = {"clipping_rate": "mean"}


@factory
def clip_by_global_norm(max_norm: Hyperparameter) -> Transform:
    """Scale by `min(1, max_norm / norm)`, with one norm over all tensors, groups and ranks.

    A step whose norm is not finite is skipped. Reports `total_grad_norm` and `clipping_rate`.
    Pascanu et al. 2013, arXiv:1211.5063.

    >>> tx, params = gx.clip_by_global_norm(1.0), torch.zeros(2)
    >>> tx(tx.init(params), torch.tensor([3e20, 4e20]), params)[0]
    tensor([0.6000, 0.8000])
    """

    @once(metrics=["total_grad_norm"])
    def report(state: Entries, *, total_grad_norm: Tensor) -> Output:
        return Output(values={"total_grad_norm": total_grad_norm})

    @each_tensor(totals=_CLIPPING_RATE, metrics=["clipping_rate"])
    def clip(state: Entries, grad: Tensor, param: Tensor, *, total_grad_norm: Tensor, max_norm: Tensor) -> Output:
        factor = clip_factor(total_grad_norm, max_norm)
        return Output(grad * factor, values={"clipping_rate": total_grad_norm > max_norm})

    rules = measure_grad_norm, report, guard_finite_norm, clip
    return stage("clip_by_global_norm", *rules, max_norm=within(max_norm, "(0, inf]"))


@factory
def clip_by_norm_history(ratio: Hyperparameter, beta: Hyperparameter = 0.95, *, guard: bool = True) -> Transform:
    """Scale each tensor by `min(1, ratio * avg / norm)`, where `avg` follows its clipped norm (OLMo).

    The first non-zero norm seeds `avg`, a zero norm leaves it alone, and a non-finite one skips the step.
    With `guard=False` no step is skipped, so the tensors are independent and `in_backward=True` works.
    Reports `grad_norm_exp_avg/<parameter>` and `clipping_rate`.

    >>> tx, p = gx.clip_by_norm_history(2.0), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 3., -4.])
    """

    def init(param: Tensor) -> Entries:
        return {"grad_norm_exp_avg": param.new_zeros(())}

    @each_tensor(totals=_CLIPPING_RATE, metrics=["clipping_rate"])
    def clip(state: Entries, grad: Tensor, param: Tensor, *, ratio: Tensor, beta: Tensor) -> Output:
        old, size = state["grad_norm_exp_avg"], norm(grad)
        avg = torch.where(old > 0, old, size)
        factor = clip_factor(size, ratio * avg)
        avg = torch.where(size > 0, beta * avg + (1 - beta) * size * factor, old)
        # A norm can be finite and yet too large for the state.
        new = {"grad_norm_exp_avg": avg.clamp(max=torch.finfo(old.dtype).max)}
        return Output(grad * factor, new, {"clipping_rate": factor < 1})

    @each_tensor(metrics=["grad_norm_exp_avg"], always=True)
    def report(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(values=state)

    return stage(
        "clip_by_norm_history",
        *(measure_grad_norm, guard_finite_norm) * guard,
        *(clip, report),
        init=init,
        ratio=within(ratio, "(0, inf)"),
        beta=within(beta, "[0, 1)"),
    )


@factory
def clip(max_delta: Hyperparameter) -> Transform:
    """Clamp every element to `[-max_delta, max_delta]`. A NaN stays a NaN.

    >>> tx, p = gx.clip(3.5), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 3.0000, -3.5000])
    """

    def update(state: Entries, grad: Tensor, param: Tensor, *, max_delta: Tensor) -> tuple[Tensor, Entries]:
        return grad.clamp(-max_delta, max_delta), state

    return per_tensor("clip", update, max_delta=within(max_delta, "(0, inf]"))


@factory
def clip_by_block_rms(clip_threshold: Hyperparameter = 1.0) -> Transform:
    """Scale each tensor by `min(1, clip_threshold / rms)`: Adafactor's update clipping.

    Shazeer and Stern 2018, arXiv:1804.04235.

    >>> tx, p = gx.clip_by_block_rms(), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.8485, -1.1314])
    """

    def update(state: Entries, grad: Tensor, param: Tensor, *, clip_threshold: Tensor) -> tuple[Tensor, Entries]:
        return grad * clip_factor(rms(grad), clip_threshold), state

    return per_tensor("clip_by_block_rms", update, clip_threshold=within(clip_threshold, "(0, inf]"))


@factory
def adaptive_grad_clip(clipping: Hyperparameter, floor: Hyperparameter = 1e-3) -> Transform:
    """Bound each unit's gradient norm by `clipping * max(floor, its weight norm)`.

    A unit is one index of dimension 0, where torch keeps a layer's outputs. A vector is one unit.
    Brock et al. 2021, arXiv:2102.06171.

    >>> tx, p = gx.adaptive_grad_clip(1.0), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([ 0.8485, -1.1314])
    """

    def update(
        state: Entries, grad: Tensor, param: Tensor, *, clipping: Tensor, floor: Tensor
    ) -> tuple[Tensor, Entries]:
        inputs = tuple(range(1, param.ndim)) or None
        limit = clipping * norm(param, inputs, keepdim=True).clamp(min=floor)
        return grad * clip_factor(norm(grad, inputs, keepdim=True), limit).to(grad.dtype), state

    return per_tensor(
        "adaptive_grad_clip", update, clipping=within(clipping, "(0, inf)"), floor=within(floor, "[0, inf)")
    )
