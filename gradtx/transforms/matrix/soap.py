"""SOAP: Adam in the eigenbasis of Shampoo's factors. Vyas et al. 2024, arXiv:2409.11321."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Rule,
    Stage,
    Transform,
    chain,
    each_tensor,
    factory,
    map_stages,
    per_tensor,
    stage,
    within,
)
from gradtx.core.hyperparameters import HyperparameterSpec
from gradtx.core.limits import MOST_FACTOR_SIZE, MOST_STEPS, check_count
from gradtx.core.rules import names
from gradtx.transforms.adam import Betas, scale_by_adam
from gradtx.transforms.descending import ascending
from gradtx.transforms.matrix.factors import averaged_factors, by_axis, decomposed, finite, multiplied, named, symmetric
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import decay_moved_weights, scale_by_lr

_AXES = range(8)
_BASES, _OLD_BASES = (tuple(f"{kind}_{axis}" for axis in _AXES) for kind in ("basis", "old_basis"))


@factory
def in_eigenbasis(
    tx: Transform,
    shampoo_beta: Hyperparameter = 0.95,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10_000,
    *,
    rotated: Iterable[str] = ("exp_avg", "momentum_buffer"),
) -> Transform:
    """Run `tx` on `Q_L^T G Q_R`, and rotate its update back. `Q_L` and `Q_R` are eigenvectors of `G G^T` and `G^T G`.

    A tensor's first gradient only finds the bases, and moves nothing. The parameters that `tx` sees are not rotated, so
    put weight decay after it.
    Vyas et al. 2024, arXiv:2409.11321.

    Args:
        tx: Any chain.
        shampoo_beta: The decay rate of the moving averages of `G G^T` and `G^T G`.
        precondition_frequency: After so many steps, the bases take one step of a power iteration.
        max_precond_dim: A longer axis is not rotated, and neither is a vector. Each other axis has a basis.
        rotated: The entries of `tx` that are directions, and so follow a change of basis. Others stay with their
            eigenvectors, as a second moment should.

    >>> tx, p, g = gx.in_eigenbasis(gx.trace()), torch.ones(2, 2), torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0].diagonal().sign()
    tensor([ 1., -1.])
    """
    check_count("precondition_frequency", precondition_frequency, 1, MOST_STEPS - 1)
    check_count("max_precond_dim", max_precond_dim, 0)
    directions = names(rotated)

    def init(param: Tensor) -> Entries:
        if param.ndim > len(_AXES):
            raise ValueError(f"it has {param.ndim} dimensions, and the limit is {len(_AXES)}.")
        sizes = {axis: size for axis, size in enumerate(param.shape) if param.ndim > 1 and size <= max_precond_dim}
        check_count("The length of an axis with a factor", max(sizes.values(), default=0), 0, MOST_FACTOR_SIZE)
        bases = {axis: torch.eye(size, dtype=param.dtype, device=param.device) for axis, size in sizes.items()}
        factors = {axis: torch.zeros_like(basis) for axis, basis in bases.items()}
        return named("factor", factors) | named("basis", bases) | {"has_factors": param.new_zeros((), dtype=torch.bool)}

    def offered(state: Entries, kind: str) -> Entries:
        """An axis with no basis offers a scalar."""
        return named(kind, dict.fromkeys(_AXES, state["has_factors"]) | by_axis(state, "basis"))

    # A change of basis opens the next step, where the state of `tx` can still follow it.
    @each_tensor(every=precondition_frequency, start=precondition_frequency + 1, offers=_OLD_BASES, in_buckets=True)
    def refresh(state: Entries, grad: Tensor, param: Tensor) -> Output:
        bases = {axis: _power_step(factor, state[f"basis_{axis}"]) for axis, factor in by_axis(state, "factor").items()}
        return Output(state=named("basis", bases), values=offered(state, "old_basis"))

    @each_tensor(offers=_BASES, in_buckets=True, basis="enter")
    def rotate(state: Entries, grad: Tensor, param: Tensor, *, shampoo_beta: Tensor) -> Output:
        factors = averaged_factors(state, grad, shampoo_beta)
        return Output(multiplied(grad, by_axis(state, "basis")), factors, offered(state, "basis"))

    @each_tensor(every=MOST_STEPS, in_buckets=True)
    def find_bases(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(
            state=named(
                "basis",
                {axis: _eigenvectors(each, state[f"basis_{axis}"]) for axis, each in by_axis(state, "factor").items()},
            )
        )

    @each_tensor(gate="tensor")
    def wait_for_factors(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(state={"has_factors": torch.ones_like(state["has_factors"])}, open=state["has_factors"])

    @each_tensor(every=refresh.every, start=refresh.start, in_buckets=True)
    def follow(state: Entries, grad: Tensor, param: Tensor, **offers: Tensor) -> Output:
        following = [name for name in directions if name in state and state[name].shape == grad.shape]
        old, new = (_bases(offers, kind) if following else {} for kind in ("old_basis", "basis"))
        return Output(state={name: multiplied(multiplied(state[name], _inverted(old)), new) for name in following})

    @each_tensor(in_buckets=True, basis="leave")
    def rotate_back(state: Entries, grad: Tensor, param: Tensor, **offers: Tensor) -> Output:
        return Output(multiplied(grad, _inverted(_bases(offers, "basis"))))

    def following_the_basis(inner: Stage) -> Stage:
        if any(rule.basis for rule in inner.rules):
            raise ValueError(f"in_eigenbasis cannot hold {inner.name}, which changes the basis itself.")
        return inner.replace(rules=(_taking(follow, *_OLD_BASES, *_BASES), *inner.rules)) if inner.init else inner

    rules = refresh, rotate, find_bases, wait_for_factors
    return chain(
        stage("eigenbasis", *rules, init=init, shampoo_beta=within(shampoo_beta, "[0, 1)")),
        map_stages(tx, following_the_basis),
        per_tensor("leave_eigenbasis", _taking(rotate_back, *_BASES)),
    )


@factory
def soap(
    lr: Hyperparameter = 3e-3,
    betas: Betas = (0.95, 0.95),
    shampoo_beta: Hyperparameter | None = None,
    eps: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0.01,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10_000,
    *,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """SOAP, as its authors wrote it: `p -= lr * Q_L adam(Q_L^T g Q_R) Q_R^T`, and then the moved weights decay.

    See `in_eigenbasis`. `shampoo_beta=None` is the `betas[1]` that is given here. Vyas et al. 2024, arXiv:2409.11321.

    >>> tx, p, g = gx.soap(0.1), torch.ones(2, 2), torch.tensor([[3.0, 0.0], [0.0, -4.0]])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0].diagonal().sign()
    tensor([-1.,  1.])
    """
    HyperparameterSpec("betas", within(betas, "[0, 1)", 2))  # Refuses a bad pair under the name that the caller used.
    adam = with_state_dtype(scale_by_adam(betas, eps, debias_eps=True), state_dtype)
    beta = betas[1] if shampoo_beta is None else shampoo_beta
    return chain(
        *ascending(maximize),
        in_eigenbasis(adam, beta, precondition_frequency, max_precond_dim),
        scale_by_lr(lr),
        decay_moved_weights(weight_decay),
    )


def _taking(rule: Rule, *offers: str) -> Rule:
    return replace(rule, required=offers, takes_any=False)


def _bases(offers: Entries, kind: str) -> dict[int, Tensor]:
    return {axis: basis for axis, basis in by_axis(offers, kind).items() if basis.ndim}


def _inverted(bases: dict[int, Tensor]) -> dict[int, Tensor]:
    return {axis: basis.mT for axis, basis in bases.items()}


def _eigenvectors(factor: Tensor, old: Tensor) -> Tensor:
    """By falling eigenvalue. If they cannot be found, the power iteration has to start from the old basis."""
    try:
        vectors = decomposed(factor)[1].flip(-1)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return old.clone()
    return torch.where(vectors.isfinite().all(), vectors, old)


def _power_step(factor: Tensor, basis: Tensor) -> Tensor:
    """QR must take the columns by falling eigenvalue. They then go back to their places, so no state needs sorting."""
    product = finite(symmetric(factor) @ basis)
    order = (basis * product).sum(0).argsort(descending=True, stable=True)
    vectors: Tensor = torch.linalg.qr(product.index_select(1, order)).Q
    return vectors.index_select(1, order.argsort())
