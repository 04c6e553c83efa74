"""Runs a chain on a projection of each matrix, which makes its state small."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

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
    normal,
    stage,
    within,
)
from gradtx.core.axes import Shape
from gradtx.core.limits import MOST_STEPS, check_count
from gradtx.core.messages import brief
from gradtx.core.subspaces import PROJECTED_GRAD, PROJECTED_PARAM, PROJECTED_UPDATE
from gradtx.transforms.matrix.factors import finite


@factory
def low_rank(
    inner: Transform,
    rank: int,
    every: int = 200,
    *,
    basis: Literal["svd", "random"] = "svd",
    scale: Hyperparameter = 1.0,
    seed: int = 0,
    project_back: bool = True,
) -> Transform:
    """Run `inner` on each matrix's projection along its shorter side, and project the update back.

    An `m x n` matrix with `m >= n` has a basis `P` of `n x rank`. `inner` sees `G P` and `W P`, and keeps its state in
    that shape, also when the basis changes. Its update `U` becomes `scale * U P^T`. Other parameters, and matrices
    whose shorter side is no longer than `rank`, pass through `inner` whole. Zhao et al. 2024, arXiv:2403.03507.

    Args:
        inner: Any chain that does not concern the weights themselves. Put weight decay, averages and `accumulate`
            outside.
        rank: The length of the shorter side, once it is projected.
        every: The basis is chosen anew after so many steps.
        basis: "svd" takes the gradient's first singular vectors. "random" takes normal numbers of variance `1 / rank`,
            and stores only their key.
        scale: Multiplies the updates that are projected back.
        seed: For a random basis.
        project_back: If false, a projected matrix's gradient goes on unchanged. A later rule can then make its update
            from the keywords `projected_grad`, `projected_update` and `projection`, which is `P`. For a parameter that
            is not projected, `projection` is a scalar.

    >>> tx, p = gx.low_rank(gx.trace(), rank=1), torch.ones(3, 2)
    >>> updates, state = tx(tx.init(p), torch.tensor([[3.0, 0.0], [0.0, 1.0], [0.0, 0.0]]), p)
    >>> updates.abs()[:2], state["trace"]["params"]["param"]["momentum_buffer"].shape
    (tensor([[3., 0.],
            [0., 0.]]), torch.Size([3, 1]))
    """
    check_count("rank", rank, 1)
    check_count("every", every, 1, MOST_STEPS - 1)
    check_count("seed", seed, 0, 2**53)
    if basis not in ("svd", "random"):
        raise ValueError(f'basis must be "svd" or "random", but is {brief(basis)}.')

    def projected_shape(shape: Shape) -> Shape:
        if not is_projected(shape, rank):
            return shape
        return (shape[0], rank) if shape[0] >= shape[1] else (rank, shape[1])

    def init(param: Tensor) -> Entries:
        if not is_projected(param.shape, rank):
            return {}
        if basis == "random":
            return {"basis_key": param.new_zeros((), dtype=torch.int64)}
        return {"basis": torch.zeros(min(param.shape), rank, dtype=param.dtype, device=param.device)}

    @each_tensor(every=every, in_buckets=True)
    def decompose(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return Output(state={"basis": _singular_vectors(grad, rank)} if state else {})

    @each_tensor(every=every)
    def draw(state: Entries, grad: Tensor, param: Tensor, *, random_key: Tensor) -> Output:
        return Output(state={"basis_key": random_key} if state else {})

    @each_tensor(offers=["projection"], in_buckets=True)
    def offer(state: Entries, grad: Tensor, param: Tensor) -> Output:
        if "basis_key" in state:
            like = torch.empty(min(grad.shape), rank, dtype=grad.dtype, device=grad.device)
            return Output(values={"projection": normal(state["basis_key"], like) * rank**-0.5})
        return Output(values={"projection": state["basis"] if state else grad.new_zeros(())})

    # It is a rule of its own, so that a compiled step leaves it out if nothing reads the weights.
    @each_tensor(offers=[PROJECTED_PARAM], in_buckets=True)
    def project_param(state: Entries, grad: Tensor, param: Tensor, *, projection: Tensor) -> Output:
        return Output(values={PROJECTED_PARAM: _projected(param, projection) if state else param})

    @each_tensor(offers=[PROJECTED_GRAD, PROJECTED_UPDATE], in_buckets=True)
    def project(state: Entries, grad: Tensor, param: Tensor, *, projection: Tensor) -> Output:
        # The engine offers the update again, when the inner stages have run.
        values = {PROJECTED_GRAD: _projected(grad, projection) if state else grad}
        return Output(values=values | {PROJECTED_UPDATE: grad.new_zeros(())})

    @each_tensor(in_buckets=True)
    def expand(
        state: Entries, grad: Tensor, param: Tensor, *, projection: Tensor, projected_update: Tensor, scale: Tensor
    ) -> Output:
        if not projection.ndim:
            return Output()
        update = projected_update * scale.to(grad.dtype)
        return Output(update @ projection.mT if _is_tall(grad) else projection @ update)

    def in_subspace(own: Stage) -> Stage:
        if own.shape_in_subspace or any(rule.basis == "project" for rule in own.rules):
            raise ValueError("low_rank cannot hold another low_rank.")
        if own.eval_weights or own.rounds_weights or any(rule.always or rule.final for rule in own.rules):
            raise ValueError(
                f"low_rank cannot hold {own.name}, which follows the weights themselves or runs without a gradient. "
                "Put it before or after low_rank."
            )
        # Otherwise every matrix's whole update would be kept until the last is done.
        rules = tuple(dataclasses.replace(rule, in_buckets=rule.per_tensor) for rule in own.rules)
        return dataclasses.replace(own, rules=rules, shape_in_subspace=projected_shape)

    choose, seeds = (decompose, {}) if basis == "svd" else (draw, {"seed": within(seed, "[0, inf)")})
    rules = choose, offer, project_param, dataclasses.replace(project, basis="project")
    restore = dataclasses.replace(each_tensor()(_unchanged), basis="restore")
    back = {"scale": within(scale, "(-inf, inf)")} if project_back else {}
    if not project_back and scale != 1:
        raise ValueError("scale applies to updates that are projected back, so it needs project_back=True.")
    return chain(
        stage("low_rank", *rules, init=init, **seeds),  # type: ignore[arg-type]
        map_stages(inner, in_subspace),
        stage("leave_low_rank", restore, *[expand] * project_back, **back),  # type: ignore[arg-type]
    )


def is_projected(shape: Shape, rank: int) -> bool:
    return len(shape) == 2 and min(shape) > rank


def _unchanged(state: Entries, grad: Tensor, param: Tensor) -> Output:
    return Output()


def _is_tall(matrix: Tensor) -> bool:
    return matrix.shape[0] >= matrix.shape[1]


def _projected(matrix: Tensor, basis: Tensor) -> Tensor:
    return matrix @ basis if _is_tall(matrix) else basis.mT @ matrix


def _singular_vectors(matrix: Tensor, rank: int) -> Tensor:
    left, _, right = torch.linalg.svd(finite(matrix), full_matrices=False)
    vectors: Tensor = right[:rank].mT if _is_tall(matrix) else left[:, :rank]
    return vectors
