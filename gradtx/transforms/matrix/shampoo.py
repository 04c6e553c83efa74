"""Shampoo. Gupta et al. 2018, arXiv:1802.09568, with blocks and grafting."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Stage,
    Transform,
    chain,
    each_tensor,
    factory,
    map_stages,
    norm,
    per_tensor,
    stage,
    within,
)
from gradtx.core.limits import MOST_FACTOR_SIZE, check_count
from gradtx.transforms.adam import scale_by_rms
from gradtx.transforms.descending import descend
from gradtx.transforms.matrix.factors import averaged_factors, by_axis, decomposed, multiplied, named
from gradtx.transforms.momentum import trace


@factory
def shampoo(
    lr: Hyperparameter = 1e-3,
    momentum: Hyperparameter = 0.9,
    shampoo_beta: Hyperparameter = 0.99,
    ridge: Hyperparameter = 1e-6,
    weight_decay: Hyperparameter = 0.0,
    precondition_frequency: int = 10,
    block_size: int = 1024,
    *,
    graft: Transform | None = None,
    nesterov: bool = False,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """Step along `u = L^(-1/4) G R^(-1/4)`, as far as `graft` would. `L` and `R` average `G G^T` and `G^T G`.

    A tensor with `n` axes has a factor for each, with the power `-1 / 2n`. A vector takes the update of `graft` itself.
    A decomposition that fails keeps the old root, and the metric `failed_decompositions` counts those so far.
    Gupta et al. 2018, arXiv:1802.09568.

    Args:
        lr: The learning rate.
        momentum: The decay rate of a moving average of the grafted updates.
        shampoo_beta: The decay rate of the factors `L` and `R`.
        ridge: This share of a factor's largest eigenvalue is added to all of them.
        weight_decay: Decoupled, as in AdamW.
        precondition_frequency: The roots are taken at the first step, and then after every so many.
        block_size: A longer axis is cut into equal blocks of at most this size, which have factors of their own.
        graft: Any chain. It gets the gradient, and the norm of its update is used. The default is `scale_by_rms()`.
        nesterov: Look one step ahead.
        maximize: Climb the gradient.
        state_dtype: For the momentum and the state of `graft`. The factors stay in float32.

    >>> tx, p, g = gx.shampoo(0.1), torch.ones(2, 2), torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0].diagonal().sign()
    tensor([-1.,  1.])
    """
    check_count("precondition_frequency", precondition_frequency, 1)
    check_count("block_size", block_size, 1, MOST_FACTOR_SIZE)

    @each_tensor(offers=["grafted_gradient", "grafted_rate"])
    def remember(state: Entries, grad: Tensor, param: Tensor, *, rate: Tensor) -> Output:
        return Output(values={"grafted_gradient": grad, "grafted_rate": rate})

    def checked(inner: Stage) -> Stage:
        if any("grafted_gradient" in rule.offers for rule in inner.rules):
            raise ValueError("graft must not be Shampoo itself.")
        return inner

    tx = chain(
        per_tensor("remember_for_shampoo", remember),
        map_stages(scale_by_rms() if graft is None else graft, checked),
        _precondition(shampoo_beta, ridge, precondition_frequency, block_size),
        trace(momentum, nesterov, average=True),
    )
    return descend(tx, lr, weight_decay, True, maximize, state_dtype)


def _precondition(shampoo_beta: Hyperparameter, ridge: Hyperparameter, frequency: int, block_size: int) -> Transform:
    def init(param: Tensor) -> Entries:
        if param.ndim < 2:
            return {}
        counts, sizes = _blocking(param.shape, block_size)
        roots = {
            axis: torch.eye(size, dtype=param.dtype, device=param.device).repeat(math.prod(counts), 1, 1)
            for axis, size in enumerate(sizes)
        }
        factors = named("factor", {axis: torch.zeros_like(root) for axis, root in roots.items()})
        return factors | named("root", roots) | {"failures": param.new_zeros((), dtype=torch.int64)}

    @each_tensor(offers=["graft_norm", "rate"])
    def measure_graft(
        state: Entries, grad: Tensor, param: Tensor, *, grafted_gradient: Tensor, grafted_rate: Tensor, rate: Tensor
    ) -> Output:
        # A graft that is a whole optimizer has turned downhill already, which our own rate is about to do.
        sign = torch.where(rate.sign() * grafted_rate.sign() < 0, -1.0, 1.0)
        update = grafted_gradient if state else grad * sign
        return Output(update, values={"graft_norm": norm(grad), "rate": rate * sign})

    @each_tensor(in_buckets=True)
    def accumulate(state: Entries, grad: Tensor, param: Tensor, *, shampoo_beta: Tensor) -> Output:
        return Output(state=averaged_factors(state, _into_blocks(grad, block_size), shampoo_beta) if state else {})

    @each_tensor(every=frequency, in_buckets=True)
    def take_roots(state: Entries, grad: Tensor, param: Tensor, *, ridge: Tensor) -> Output:
        new: Entries = {}
        for axis, factor in by_axis(state, "factor").items():
            new[f"root_{axis}"], failed = _inverse_root(factor, 2 * grad.ndim, ridge, state[f"root_{axis}"])
            new["failures"] = new.get("failures", state["failures"]) + failed.sum()
        return Output(state=new)

    @each_tensor(in_buckets=True)
    def apply_roots(state: Entries, grad: Tensor, param: Tensor) -> Output:
        if not state:
            return Output()
        return Output(
            _from_blocks(multiplied(_into_blocks(grad, block_size), by_axis(state, "root")), grad.shape, block_size)
        )

    def rescale(state: Entries, grad: Tensor, param: Tensor, *, graft_norm: Tensor) -> Output:
        if not state:
            return Output()
        size = norm(grad)
        return Output(grad * (graft_norm / torch.where(size == 0, 1.0, size)))

    @each_tensor(totals={"failed_decompositions": "sum"}, metrics=["failed_decompositions"], always=True)
    def report(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(values={"failed_decompositions": state["failures"]} if state else {})

    return stage(
        "shampoo",
        *(measure_graft, accumulate, take_roots, apply_roots, rescale, report),
        init=init,
        shampoo_beta=within(shampoo_beta, "[0, 1)"),
        ridge=within(ridge, "(0, inf)"),
    )


def _inverse_root(factors: Tensor, degree: int, ridge: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's root, and whether that failed. A block that has seen only zeros keeps the old one too."""
    try:
        values, vectors = decomposed(factors)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return old, old.new_ones(len(old), dtype=torch.bool)
    largest = values[:, -1:]
    powers = (values.clamp(min=0) + ridge * torch.where(largest > 0, largest, 1.0)).to(old.dtype) ** (-1 / degree)
    roots = vectors * powers[:, None, :] @ vectors.mT
    failed = ~(factors.isfinite() & roots.isfinite()).flatten(1).all(1)
    return torch.where(failed[:, None, None] | (largest[:, None] <= 0), old, roots), failed


def _blocking(shape: Sequence[int], block_size: int) -> tuple[list[int], list[int]]:
    """The number of blocks along each axis, and their size. The last is padded with zeros, which change nothing."""
    counts = [max(1, -(-size // block_size)) for size in shape]
    return counts, [-(-size // count) for size, count in zip(shape, counts, strict=True)]


def _into_blocks(x: Tensor, block_size: int) -> Tensor:
    counts, sizes = _blocking(x.shape, block_size)
    padding = [each for axis in reversed(range(x.ndim)) for each in (0, counts[axis] * sizes[axis] - x.shape[axis])]
    grid = (pad(x, padding) if any(padding) else x).reshape(
        [each for pair in zip(counts, sizes, strict=True) for each in pair]
    )
    return grid.permute(*range(0, grid.ndim, 2), *range(1, grid.ndim, 2)).reshape(-1, *sizes)


def _from_blocks(blocks: Tensor, shape: Sequence[int], block_size: int) -> Tensor:
    counts, sizes = _blocking(shape, block_size)
    grid = blocks.reshape(*counts, *sizes).permute(
        [each for axis in range(len(shape)) for each in (axis, len(shape) + axis)]
    )
    return grid.reshape([count * size for count, size in zip(counts, sizes, strict=True)])[tuple(map(slice, shape))]
