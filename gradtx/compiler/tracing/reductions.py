"""torch's reductions, in terms of the two that kernels have: sums and maxima in the graph's wide dtype."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import Combination, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.tracing.arithmetic import absolute, maximum
from gradtx.compiler.tracing.functions import power_by_number
from gradtx.core.numerics import working_dtype

# Sums of this many bits at a time are exact in float64, over up to 2^37 elements.
_SUMMED_BITS = 16


class Reducer:
    """The reductions over one set of axes, for a result of `dtype`. Their results still have to be cast to it."""

    def __init__(self, reduce: Callable[[Combination, Node], Node], count: Node, dtype: torch.dtype) -> None:
        self._reduce, self._count, self._dtype = reduce, count, dtype

    def sum(self, x: Node) -> Node:
        _require_exact(x)
        if x.dtype.is_floating_point or x.dtype.itemsize <= 2:
            total = self._reduce("sum", x)
            return total if x.dtype.is_floating_point else total.to(torch.int64)
        # The highest piece keeps the sign. The pieces' sums are joined in int64, where they wrap as torch's do.
        *lower, highest = range(0, 8 * x.dtype.itemsize, _SUMMED_BITS)
        pieces = {shift: x.apply(Op.SHR, shift) & (2**_SUMMED_BITS - 1) for shift in lower}
        pieces[highest] = x.apply(Op.SHR, highest)
        first, *others = (self._reduce("sum", piece).to(torch.int64) * (1 << shift) for shift, piece in pieces.items())
        return sum(others, start=first)

    def max(self, x: Node) -> Node:
        if x.dtype.itemsize > 2:
            _require_exact(x)
        if x.dtype != torch.int64:
            return self._reduce("max", x)
        # float64 holds only half of the bits exactly: take the largest upper half, and then its largest lower half.
        upper = self._reduce("max", x.apply(Op.SHR, 32)).to(torch.int64)
        lower = self._reduce("max", x.apply(Op.SHR, 32).eq(upper).select(x & (2**32 - 1), 0))
        return upper * 2**32 + lower.to(torch.int64)

    def min(self, x: Node) -> Node:
        return ~self.max(~x) if x.dtype == torch.int64 else -self.max(-x.to(x.graph.wide))

    def mean(self, x: Node) -> Node:
        return self._as_torch_sums(x) / self._count

    def variance(self, x: Node, correction: float | None) -> Node:
        wide = x.to(x.graph.wide)
        mean = self.sum(wide) / self._count
        if x.dtype == x.graph.wide:  # The sum may overflow where the mean does not.
            mean = absolute(mean).eq(math.inf).select(self.sum(x * 2.0**-64) / self._count * 2.0**64, mean)
        deviation = wide - mean
        freedom = self._count - (1 if correction is None else correction)
        return self.sum(deviation * deviation) / maximum(freedom, freedom.like(0))

    def norm(self, x: Node, order: float) -> Node:
        x = x.to(x.graph.wide)
        if math.isinf(order):
            return self.max(absolute(x)) if order > 0 else self.min(absolute(x))
        if order == 0:
            return self.sum(x.ne(0))
        total = self._as_torch_sums(x * x if order == 2 else power_by_number(absolute(x), x.like(order)))
        return power_by_number(total, x.like(1 / order))

    def _as_torch_sums(self, x: Node) -> Node:
        """The sum, but overflowing and underflowing where that of torch does."""
        return self.sum(x).to(working_dtype(self._dtype)).to(x.graph.wide)


def _require_exact(x: Node) -> None:
    if not x.dtype.is_floating_point and x.graph.wide != torch.float64:
        raise Unfusable("reduces whole numbers, which is exact only on a device with float64")


# By the name of the ATen operation. Each takes a reducer, the input, and the operation's arguments by name.
REDUCTIONS: dict[str, Callable[[Reducer, Node, dict[str, Any]], Node]] = {
    **dict.fromkeys(["amax", "max"], lambda over, x, _: over.max(x)),
    **dict.fromkeys(["amin", "min"], lambda over, x, _: over.min(x)),
    "all": lambda over, x, _: over.max(x.eq(0)).eq(0),
    "any": lambda over, x, _: over.max(x.ne(0)),
    "count_nonzero": lambda over, x, _: over.sum(x.ne(0)),
    "linalg_vector_norm": lambda over, x, named: over.norm(x, named.get("ord", 2)),
    "mean": lambda over, x, _: over.mean(x),
    "std": lambda over, x, named: over.variance(x, named.get("correction")).apply(Op.SQRT),
    "sum": lambda over, x, _: over.sum(x),
    "var": lambda over, x, named: over.variance(x, named.get("correction")),
}
