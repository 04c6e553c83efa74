"""What SOAP and Shampoo do along one axis of a tensor. Their matrices may have leading dimensions, for blocks."""

import torch
from torch import Tensor

from gradtx.core import Entries

_LEAST_STRIPE, _MOST_STRIPES = 192, 8


def by_axis(state: Entries, kind: str) -> dict[int, Tensor]:
    """The entries `<kind>_<axis>`."""
    return {int(name.rpartition("_")[2]): entry for name, entry in state.items() if name.rpartition("_")[0] == kind}


def named(kind: str, tensors: dict[int, Tensor]) -> Entries:
    return {f"{kind}_{axis}": tensor for axis, tensor in tensors.items()}


def averaged_factors(state: Entries, grad: Tensor, beta: Tensor) -> Entries:
    """Each entry `factor_<axis>`, moved toward the Gram matrix of the gradient along that axis.

    Only the upper triangle is sure to be kept.
    """
    factors = {}
    for axis, factor in by_axis(state, "factor").items():
        blocks = factor.ndim - 2
        rows = grad.movedim(blocks + axis, blocks).flatten(blocks + 1)
        factors[axis] = torch.lerp(_upper_gram(rows), factor, beta.to(factor.dtype))
    return named("factor", factors)


def _upper_gram(rows: Tensor) -> Tensor:
    """Stripes that start at the diagonal save up to 44% of the work. Below them are zeros."""
    count = rows.shape[-2]
    height = max(_LEAST_STRIPE, -(-count // _MOST_STRIPES))
    if count < 2 * height:
        return rows @ rows.mT
    gram = rows.new_zeros(*rows.shape[:-1], count)
    for first in range(0, count, height):
        gram[..., first : first + height, first:] = rows[..., first : first + height, :] @ rows[..., first:, :].mT
    return gram


def symmetric(factor: Tensor) -> Tensor:
    """From its upper triangle."""
    positions = torch.arange(factor.shape[-1], device=factor.device)
    return torch.where(positions[:, None] <= positions, factor, factor.mT)


def multiplied(x: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    """Along each axis, the sum over the matrix's first index: `A^T X B` for a matrix."""
    for axis, matrix in matrices.items():
        blocks = matrix.ndim - 2
        if axis == 0:
            x = (matrix.mT @ x.flatten(blocks + 1)).reshape(x.shape)
        else:
            moved = x.movedim(blocks + axis, -1)
            x = (moved.flatten(blocks, -2) @ matrix).reshape(moved.shape).movedim(-1, blocks + axis)
    return x


def decomposed(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, rising, and eigenvectors.

    With many rows of zeros, as unseen tokens leave, `eigh` can give NaN without raising. A small shift prevents that.
    """
    factor = finite(factor)
    shift = 1e-10 * factor.diagonal(0, -2, -1).abs().sum(-1, keepdim=True) / factor.shape[-1]
    values, vectors = torch.linalg.eigh(factor + torch.diag_embed(shift.expand(factor.shape[:-1])), "U")
    return values - shift, vectors


def finite(x: Tensor) -> Tensor:
    """Decompositions raise on NaN, and a rule may run behind a closed gate."""
    return x.nan_to_num(0.0, 0.0, 0.0)
