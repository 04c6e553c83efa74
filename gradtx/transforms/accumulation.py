"""Gradient accumulation."""

import torch
from torch import Tensor

from gradtx.core import Entries, Output, Transform, each_tensor, factory, once, stage
from gradtx.core.limits import check_count


@factory
def accumulate(k: int) -> Transform:
    """Accumulate gradients: run the later stages on every `k`-th call, with the mean gradient and mean inputs.

    A gradient that is `None` on some calls counts as zero there. One that is `None` on all `k` leaves its
    parameter alone. The calls in between do not count as skipped.

    >>> tx, p, g = gx.accumulate(2), torch.ones(2), torch.tensor([3.0, -4.0])
    >>> _, state = tx(tx.init(p), g, p)
    >>> tx(state, g, p)[0]
    tensor([ 3., -4.])
    """
    check_count("k", k, 1)

    def init(param: Tensor) -> Entries:
        return {"accumulated": torch.zeros_like(param), "has_accumulated": param.new_zeros((), dtype=torch.bool)}

    def init_shared(zero: Tensor, *, inputs: tuple[str, ...]) -> Entries:
        return {"calls": zero.long()} | {f"{name}_{part}": zero for name in inputs for part in ("sum", "count")}

    @once(offers=["window_ends"])
    def count(state: Entries, *, inputs: Entries) -> Output:
        ends = state["calls"] + 1 >= k
        sums = dict(state, calls=state["calls"] + 1)
        for name, value in inputs.items():
            sums |= {f"{name}_sum": state[f"{name}_sum"] + value, f"{name}_count": state[f"{name}_count"] + 1}
        means = {name: sums[f"{name}_sum"] / sums[f"{name}_count"] for name in inputs}
        new = {name: torch.where(ends, 0, value) for name, value in sums.items()}
        return Output(state=new, values={"window_ends": ends}, inputs=means)

    @each_tensor(gate="tensor", always=True)
    def add(state: Entries, grad: Tensor, param: Tensor, *, window_ends: Tensor, has_gradient: Tensor) -> Output:
        # Dividing each term keeps a sum of huge gradients finite.
        mean, seen = state["accumulated"] + grad / k, state["has_accumulated"] | has_gradient
        new = {"accumulated": torch.where(window_ends, 0.0, mean), "has_accumulated": seen & ~window_ends}
        return Output(mean, new, open=seen)

    @once(gate="wait")
    def wait(state: Entries, *, window_ends: Tensor) -> Output:
        return Output(open=window_ends)

    bits = {"accumulated": 8}  # In 4, the rounding errors of a long window would outweigh the mean.
    return stage("accumulate", count, add, wait, init=init, init_shared=init_shared, min_state_bits=bits)
