"""Training in 16 bits: compensated updates, and state that is stored in bfloat16."""

import torch
from torch import Tensor

from gradtx.core import Codec, Entries, Output, Transform, each_tensor, factory, map_stages, per_tensor


@factory
def kahan(*, state_dtype: torch.dtype | None = None) -> Transform:
    """Carry to the next step whatever rounding to a 16-bit parameter would lose. It goes last in a chain.

    Other parameters pass through and get no state.
    """

    def init(param: Tensor, *, stored_dtype: torch.dtype) -> Entries:
        return {"compensation": torch.zeros_like(param)} if stored_dtype.itemsize == 2 else {}

    @each_tensor(final=True)
    def update(state: Entries, grad: Tensor, param: Tensor, *, stored_dtype: torch.dtype) -> Output:
        if not state:
            return Output()
        wanted = grad + state["compensation"]
        rounded = (param + wanted).to(stored_dtype)
        if torch.compiler.is_compiling():
            # Inductor drops a cast down and up again, and a pair of views too, unless something works on the bits.
            bits = rounded.view(torch.int16)
            rounded = ((bits & 0x7FFF) | (bits & -0x8000)).view(stored_dtype)
        applied = rounded.to(param.dtype) - param
        return Output(applied, {"compensation": wanted - applied})

    # A run that had no compensation has lost nothing that it could carry on.
    tx = map_stages(per_tensor("kahan", update, init), lambda own: own.replace(is_optional=True, rounds_weights=True))
    return with_state_dtype(tx, state_dtype)


@factory
def with_state_dtype(transform: Transform, state_dtype: torch.dtype | None) -> Transform:
    """Store the element-wise state of `transform` in bfloat16. Its rules still see float32.

    Rounding to nearest would freeze a moment whose steps are under half a unit, so rounding is stochastic. The
    noise is a function of a count in the state and of the element's position, so a resume is exact.
    `None` and `torch.float32` change nothing.
    """
    if state_dtype in (None, torch.float32):
        return transform
    if state_dtype != torch.bfloat16:
        raise ValueError(f"state_dtype must be None, torch.float32 or torch.bfloat16, but is {state_dtype}.")
    return map_stages(transform, lambda stage: stage if stage.codec else stage.replace(codec=BFLOAT16))


def _round_stochastically(value: Tensor, *, noise: Tensor | None) -> Tensor:
    """Add 16 bits of noise to the bits that bfloat16 drops, and drop them."""
    if noise is None:
        return value.bfloat16()
    value = value.float()
    # Noise could carry the largest numbers to infinity, and a NaN to anything.
    noise = torch.where(value.abs() < torch.finfo(torch.bfloat16).max, noise, 0)
    return ((value.view(torch.int32) + noise) >> 16).short().view(torch.bfloat16)


BFLOAT16 = Codec(_round_stochastically, Tensor.float)
