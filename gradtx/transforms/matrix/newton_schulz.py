"""The Newton-Schulz iteration, which pushes a matrix's singular values toward 1 with matmuls alone."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradtx.core import norm
from gradtx.core.devices import traits
from gradtx.core.limits import MOST_ITERATIONS, check_count
from gradtx.core.messages import brief

Triple: TypeAlias = tuple[float, float, float]
Coefficients: TypeAlias = Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"]

TORCHS = (3.4445, -4.7750, 2.0315)
# Of Amsel et al. 2025, arXiv:2505.16932, in the variant that modded-nanogpt and dion use.
_POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


class NewtonSchulz:
    def __init__(self, coefficients: Coefficients, steps: int | None, gram: bool) -> None:
        if steps is not None:
            check_count("ns_steps", steps, 0, MOST_ITERATIONS)
        self._is_polar, self._gram = isinstance(coefficients, str) and coefficients == "polar_express", gram
        given: Any = _POLAR_EXPRESS if self._is_polar else coefficients
        if _is_triple(given):
            given = [given] * (5 if steps is None else steps)
        elif not _is_list(given) or not len(given) or not all(map(_is_triple, given)):
            raise ValueError(
                'ns_coefficients must hold 3 finite numbers, or 3 for each step, or be "polar_express", but is '
                f"{brief(coefficients)}."
            )
        check_count("ns_steps", len(given), 0, MOST_ITERATIONS)
        if steps not in (None, len(given)):
            raise ValueError(f"ns_coefficients are for {len(given)} steps, but ns_steps is {steps}. Leave it out.")
        self._triples: list[Triple] = [(float(a), float(b), float(c)) for a, b, c in given]

    def __call__(self, matrices: Tensor, eps: Tensor) -> Tensor:
        """The matrices are in bfloat16, in the last two dimensions."""
        x = matrices.flatten(0, -3) if matrices.ndim > 3 else matrices
        short, long = sorted(x.shape[-2:])
        size = _frobenius_norms(x)
        # Polar Express diverges above 1, so it leaves room for rounding.
        size = 1.02 * size + eps if self._is_polar else size.clamp(min=eps)
        if not self._gram or 2 * long <= 3 * short:
            return _iterate(x / size.bfloat16(), self._triples).reshape(matrices.shape)
        # The Gram matrix squares the error, which bfloat16 cannot afford. float16 is slow on most CPUs.
        x = (x.float() / size.float()).to(torch.float16 if traits(x.device).has_fast_float16 else torch.float32)
        # Rounding leaves it with negative eigenvalues, which grow. So it is made anew after step 2, 5, 8 and so on.
        for first in range(-1, len(self._triples), 3):
            x = _iterate_on_gram(x, self._triples[max(0, first) : first + 3])
        return x.reshape(matrices.shape)


def _frobenius_norms(x: Tensor) -> Tensor:
    """As safe as `norm`, without a copy in float64: a power of two brings the squares into range."""
    largest = x.detach().abs().amax((-2, -1), keepdim=True).float()
    scale = (-largest.clamp(2.0**-120, 2.0**120).log2().floor()).exp2()
    by_row = torch.linalg.vector_norm(x * scale.to(x.dtype), dim=-1, keepdim=True, dtype=torch.float32)
    return norm(by_row, (-2,), keepdim=True) / scale


def _iterate(x: Tensor, triples: list[Triple]) -> Tensor:
    for a, b, c in triples:
        gram = _gram(x)
        x = _add_product(x, *_on_short_side(_add_product(gram, gram, gram, b, c), x), a)
    return x


def _iterate_on_gram(x: Tensor, triples: list[Triple]) -> Tensor:
    """The same steps. They all multiply `x` from one side, so their small product is taken first."""
    gram, product = _gram(x), None
    for step, (a, b, c) in enumerate(triples, 1):
        z = _add_product(gram, gram, gram, b, c)
        if product is None:
            product = z + a * torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)
        else:
            product = _add_product(product, product, z, a)
        if step < len(triples):
            half = _add_product(gram, gram, z, a)
            gram = _add_product(half, z, half, a)
    return x if product is None else torch.matmul(*_on_short_side(product, x))


def _gram(x: Tensor) -> Tensor:
    """The smaller of the two."""
    return x.mT @ x if x.shape[-2] > x.shape[-1] else x @ x.mT


def _on_short_side(symmetric: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return (x, symmetric) if x.shape[-2] > x.shape[-1] else (symmetric, x)


def _add_product(added: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    return (torch.addmm if added.ndim == 2 else torch.baddbmm)(added, left, right, beta=beta, alpha=alpha)


def _is_list(given: Any) -> bool:
    return hasattr(given, "__len__") and not isinstance(given, str) and getattr(given, "ndim", 1) > 0


def _is_triple(given: Any) -> bool:
    def is_number(each: Any) -> bool:
        return (isinstance(each, Real) or getattr(each, "ndim", 1) == 0) and math.isfinite(each)

    return _is_list(given) and len(given) == 3 and all(map(is_number, given))
