"""PSGD with Kronecker factors. It learns a preconditioner that whitens the momentum, from random probes."""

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
    normal,
    per_tensor,
    stage,
    within,
)
from gradtx.core.limits import MOST_FACTOR_SIZE, MOST_STEPS, check_count
from gradtx.core.numerics import clip_factor, rms
from gradtx.transforms.descending import descend
from gradtx.transforms.matrix.factors import by_axis, named
from gradtx.transforms.moments import average, debiasing, zero_moments

_MOST_RMS = 1.1
_DAMPING = math.sqrt(torch.finfo(torch.float32).eps)


@factory
def kron(
    lr: Hyperparameter = 3e-4,
    beta1: Hyperparameter = 0.9,
    weight_decay: Hyperparameter = 0.0,
    precond_lr: Hyperparameter = 0.1,
    precondition_frequency: int = 1,
    max_size_triangular: int = 8192,
    *,
    seed: int = 0,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """PSGD Kron: `p -= lr * (Q_L^T Q_L m_hat Q_R^T Q_R + weight_decay * p)`, with the product's RMS clipped to 1.1.

    The factors `Q` are triangular, and learn to whiten `m_hat`. A tensor of more dimensions counts as a matrix with a
    row for each index of its first. Li 2018, arXiv:1512.04202, and Pooladzandi and Li 2024, arXiv:2402.04553.

    Args:
        lr: About a third of AdamW's is a good start.
        beta1: The decay rate of the momentum.
        weight_decay: It is decoupled.
        precond_lr: The rate at which the factors learn.
        precondition_frequency: They learn on one step in so many. That is most of a step's cost.
        max_size_triangular: A longer side gets a diagonal factor, and so does a vector.
        seed: For the probes.

    >>> tx, p = gx.kron(0.1), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0].sign()
    tensor([-1.,  1.])
    """
    check_count("precondition_frequency", precondition_frequency, 1, MOST_STEPS - 1)
    check_count("max_size_triangular", max_size_triangular, 0, MOST_FACTOR_SIZE)
    check_count("seed", seed, 0, 2**53)

    def smooth(state: Entries, grad: Tensor, param: Tensor, *, beta1: Tensor) -> Output:
        step, momentum = state["step"] + 1, average(state["exp_avg"], grad, beta1)
        return Output(momentum * debiasing(beta1, step), {"step": step, "exp_avg": momentum})

    def init(param: Tensor) -> Entries:
        if param.ndim < 2:
            return {"factor": torch.ones_like(param)}
        sizes = enumerate((param.shape[0], math.prod(param.shape[1:])))
        makers = {axis: (torch.eye if 1 < size <= max_size_triangular else torch.ones, size) for axis, size in sizes}
        return named(
            "factor",
            {axis: make(size, dtype=param.dtype, device=param.device) for axis, (make, size) in makers.items()},
        )

    @each_tensor(every=precondition_frequency, in_buckets=True)
    def learn(state: Entries, grad: Tensor, param: Tensor, *, precond_lr: Tensor, random_key: Tensor) -> Output:
        probe = normal(random_key, grad)
        damped = grad + _DAMPING * grad.abs().mean() * probe  # Or a factor would grow without end where it is zero.
        if "factor" in state:
            factor = state["factor"]
            return Output(
                state={"factor": _diagonal_step(factor, (factor * damped) ** 2, (probe / factor) ** 2, precond_lr)}
            )
        return Output(
            state=named("factor", _learned(by_axis(state, "factor"), damped, probe, precond_lr.to(grad.dtype)))
        )

    @each_tensor(in_buckets=True)
    def precondition(state: Entries, grad: Tensor, param: Tensor) -> Output:
        if "factor" in state:
            return Output(state["factor"] ** 2 * grad)
        left, right = state["factor_0"], state["factor_1"]
        whitened = _between(left, grad.flatten(1), right)
        return Output(_between(left.t(), whitened, right.t()).reshape(grad.shape))

    def clip(state: Entries, grad: Tensor, param: Tensor) -> Output:
        size = rms(grad)
        return Output(grad * clip_factor(size, torch.full_like(size, _MOST_RMS)))

    rates = {"precond_lr": within(precond_lr, "[0, 1)"), "seed": within(seed, "[0, inf)")}
    rule = chain(
        per_tensor("debiased_ema", smooth, lambda param: zero_moments(param, "exp_avg"), beta1=within(beta1, "[0, 1)")),
        stage("scale_by_kron", learn, precondition, clip, init=init, min_state_bits={"factor": 32}, **rates),  # type: ignore[arg-type]
    )
    return descend(rule, lr, weight_decay, True, maximize, state_dtype)


def _between(left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
    """`left @ matrix @ right.T`, where a vector stands for a diagonal matrix."""
    matrix = left @ matrix if left.ndim == 2 else left[:, None] * matrix
    return matrix @ right.mT if right.ndim == 2 else matrix * right


def _over(matrix: Tensor, factor: Tensor) -> Tensor:
    """`matrix @ inverse(factor)`."""
    solved: Tensor = (
        torch.linalg.solve_triangular(factor, matrix, upper=True, left=False) if factor.ndim == 2 else matrix / factor
    )
    return solved


def _learned(factors: dict[int, Tensor], grad: Tensor, probe: Tensor, rate: Tensor) -> dict[int, Tensor]:
    """One step on `|Q g|^2 + |Q^-T v|^2`, which is least where `Q^T Q g` is white."""
    # Only their product counts, so either could drift out of range.
    balance = (factors[1].abs().amax() / factors[0].abs().amax()).sqrt()
    left, right = factors[0] * balance, factors[1] / balance
    forward, backward = _between(left, grad.flatten(1), right), _over(_over(probe.flatten(1).mT, left).mT, right)
    return {0: _step(left, forward, backward, rate), 1: _step(right, forward.mT, backward.mT, rate)}


def _step(factor: Tensor, forward: Tensor, backward: Tensor, rate: Tensor) -> Tensor:
    if factor.ndim == 1:
        return _diagonal_step(factor, forward.square().sum(1), backward.square().sum(1), rate)
    first, second = forward @ forward.mT, backward @ backward.mT
    return factor - ((first - second).triu() * (rate / _spectral_bound(first + second))) @ factor


def _diagonal_step(factor: Tensor, first: Tensor, second: Tensor, rate: Tensor) -> Tensor:
    return factor - rate * (first - second) / _positive((first + second).amax()) * factor


def _spectral_bound(symmetric: Tensor) -> Tensor:
    """A lower bound on the largest eigenvalue, from two steps of a power iteration."""
    largest = _positive(symmetric.abs().amax())
    matrix = symmetric / largest
    longest = matrix.gather(1, matrix.square().sum(0).argmax().expand(len(matrix), 1))
    vector = matrix @ longest
    return _positive((matrix @ (vector / _positive(vector.norm()))).norm() * largest)


def _positive(x: Tensor) -> Tensor:
    return x.clamp(min=torch.finfo(x.dtype).tiny)
