"""Training in few bits: rounding 16-bit weights, and storing state in 16, 8 or 4 bits."""

import dataclasses
import math

import torch
from torch import Tensor

from gradtx.core import Entries, Output, Stage, Transform, each_tensor, factory, map_stages, per_tensor
from gradtx.core.blocks import FOUR_BITS
from gradtx.core.codecs import first_count, rounding_noise
from gradtx.core.messages import brief
from gradtx.core.stages import Remainder
from gradtx.transforms.formats import BFLOAT16, INT4, INT8, INT8_FRACTION, is_large, to_bfloat16

CODECS = {torch.bfloat16: BFLOAT16, torch.int8: INT8, FOUR_BITS: INT4}
TIMES_ROUNDED = "times_rounded"
_EXPONENT = 0x7F800000  # Of a float32.
_LEAST_EXPONENT = -100  # Nearer to zero, bfloat16's gaps are denormal: slow, and with no reciprocal.


@factory
def kahan(*, state_dtype: torch.dtype | None = None) -> Transform:
    """Kahan summation: keep what rounding a 16-bit weight loses, and add it at the next step. Put it last.

    Other parameters pass through and get no state. With a `state_dtype` of int8 or int4, the entry `low_bits` holds
    eight more bits of each weight, in units of that weight's last place.
    Kahan 1965, Further Remarks on Reducing Truncation Errors.

    >>> tx, p = gx.kahan(), torch.ones(1, dtype=torch.bfloat16)
    >>> tx(tx.init(p), torch.tensor([0.002]), p)[1]["kahan"]["params"]["param"]
    {'compensation': tensor([0.0020])}
    """
    return with_state_dtype(_carrying(in_last_places=False), state_dtype)


@factory
def stochastic_round() -> Transform:
    """Round each 16-bit parameter up or down at random, so that it moves by its update on average.

    It goes last in a chain, in place of `kahan()`, and keeps only a count. The noise is a function of that count, of
    the parameter's name and of the element's position, so replicas stay equal and a resume is exact.
    Gupta et al. 2015, arXiv:1502.02551.

    >>> tx, params = gx.stochastic_round(), torch.ones(1000, dtype=torch.bfloat16)
    >>> updates, _ = tx(tx.init(params), torch.full_like(params, 0.002), params)
    >>> round(gx.apply_updates(params, updates).float().mean().item(), 3)
    1.002
    """

    def init(param: Tensor, *, stored_dtype: torch.dtype, param_name: str) -> Entries:
        count = param.new_full((), first_count(param_name), dtype=torch.int64)
        return {TIMES_ROUNDED: count} if stored_dtype.itemsize == 2 else {}

    @each_tensor(final=True)
    def update(state: Entries, grad: Tensor, param: Tensor, *, stored_dtype: torch.dtype) -> Output:
        if not state:
            return Output()
        # The salt keeps this noise apart from that of the state.
        wanted, noise = param + grad, rounding_noise(param, state[TIMES_ROUNDED], salt=-1)
        rounded = to_bfloat16(wanted, noise=noise) if stored_dtype == torch.bfloat16 else _to_float16(wanted, noise)
        return Output(rounded.to(param.dtype) - param, {TIMES_ROUNDED: state[TIMES_ROUNDED] + 1})

    return _rounding(per_tensor("stochastic_round", update, init), ())


@factory
def with_state_dtype(transform: Transform, state_dtype: torch.dtype | None) -> Transform:
    """Store the element-wise state in `torch.bfloat16`, `torch.int8` or `torch.int4`. Rules still see float32.

    Rounding is stochastic, because rounding to nearest would freeze a moment that changes slowly. The
    noise is a function of a count in the state and of the element's position, so a resume is exact.
    In int8 and int4, each block of 64 elements shares a scale, and small tensors keep float32.
    `None` and `torch.float32` change nothing.

    >>> tx = gx.with_state_dtype(gx.trace(), torch.bfloat16)
    >>> tx.init(torch.ones(2))["trace"]["params"]["param"]["momentum_buffer"]
    tensor([0., 0.], dtype=torch.bfloat16)
    """
    if state_dtype in (None, torch.float32):
        return transform
    if not isinstance(state_dtype, torch.dtype) or state_dtype not in CODECS:
        raise ValueError(
            "state_dtype must be None, torch.float32, torch.bfloat16, torch.int8 or torch.int4, but is "
            f"{brief(state_dtype)}."
        )

    def narrowed(stage: Stage) -> Stage:
        if stage.codec:
            return stage
        if state_dtype == torch.bfloat16 or not stage.remainders:
            return stage.replace(codec=CODECS[state_dtype])
        (placed,) = _carrying(in_last_places=True)._resolved.stages
        return placed.stage.replace(name=stage.name, codec=INT8_FRACTION)

    return map_stages(transform, narrowed)


def _carrying(in_last_places: bool) -> Transform:
    def init(param: Tensor, *, stored_dtype: torch.dtype) -> Entries:
        remainder = LOW_BITS if in_last_places and is_large(param.shape) else COMPENSATION
        return {remainder.entry: torch.zeros_like(param)} if stored_dtype.itemsize == 2 else {}

    @each_tensor(final=True)
    def update(state: Entries, grad: Tensor, param: Tensor, *, stored_dtype: torch.dtype) -> Output:
        if not state:
            return Output()
        remainder = LOW_BITS if LOW_BITS.entry in state else COMPENSATION
        wanted = grad + remainder.read(state[remainder.entry], param, stored_dtype)
        # With no update a weight stays, even if the remainder is left from another that the user has since replaced.
        rounded = torch.where(grad == 0, param, _to_nearest(param + wanted, stored_dtype))
        applied = rounded - param
        return Output(applied, {remainder.entry: remainder.write(wanted - applied, rounded, stored_dtype)})

    return _rounding(per_tensor("kahan", update, init), (COMPENSATION, LOW_BITS))


def _rounding(tx: Transform, remainders: tuple[Remainder, ...]) -> Transform:
    # It is optional, since a run without it has lost nothing that it could carry on.
    return map_stages(
        tx, lambda own: dataclasses.replace(own, is_optional=True, rounds_weights=True, remainders=remainders)
    )


def _to_nearest(value: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = value.to(dtype)
    if torch.compiler.is_compiling():
        # Inductor drops a cast down and up again, and a pair of views too, unless something works on the bits.
        bits = rounded.view(torch.int16)
        rounded = ((bits & 0x7FFF) | (bits & -0x8000)).view(dtype)
    return rounded.to(value.dtype)


def _to_float16(value: Tensor, noise: Tensor) -> Tensor:
    """The result is float32."""
    places = _to_last_places(value, value, torch.float16)
    below = places.floor()
    goes_up = (places - below) * 65536 > noise + 0.5
    rounded = _from_last_places(torch.where(goes_up, below + 1, below), value, torch.float16)
    return torch.where(value.abs() < torch.finfo(torch.float16).max, rounded, value)  # Noise must not reach infinity.


def _last_place_bits(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Of the float32 gap from a weight to the next larger one that `dtype` has."""
    info = torch.finfo(dtype)
    least = (127 + max(round(math.log2(info.tiny)), _LEAST_EXPONENT)) << 23
    return (weight.float().view(torch.int32) & _EXPONENT).clamp(min=least) + (round(math.log2(info.eps)) << 23)


def _from_last_places(places: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return places * _last_place_bits(weight, dtype).view(torch.float32)


def _to_last_places(value: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # Negating the exponent gives the reciprocal of a power of two, with no division.
    return value * ((254 << 23) - _last_place_bits(weight, dtype)).view(torch.float32)


def _as_it_is(value: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return value


def _unless_stale(value: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounding leaves half a last place at most. More is left from a weight that the user has since replaced."""
    return torch.where(value.abs() <= 0.51 * _last_place_bits(weight, dtype).view(torch.float32), value, 0.0)


def _from_low_bits(places: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A bfloat16 weight next to zero has finer gaps than its low bits count in, so any that it has are stale."""
    value = _from_last_places(places, weight, dtype)
    return torch.where(weight.abs() < 2.0**_LEAST_EXPONENT, 0.0, value) if dtype == torch.bfloat16 else value


COMPENSATION = Remainder("compensation", _unless_stale, _as_it_is)
LOW_BITS = Remainder("low_bits", _from_low_bits, _to_last_places)
