"""Reads state that is stored otherwise than the chain stores it: by an earlier release, or by the user's hand."""

from typing import Any

import torch
from torch import Tensor

from gradtx.core.codecs import NOISE_COUNT, extra_name
from gradtx.core.entries import Coding, EntrySpec
from gradtx.core.numerics import working_dtype
from gradtx.core.placing import CAUGHT_UP_TO, PERIOD_COUNT, Route
from gradtx.core.resolving import CHAIN, ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.stages import Stage


def was_narrowed_by_shape(stage: Stage, spec: EntrySpec, entry: Tensor, param: Tensor) -> bool:
    """Format 1 may hold in bfloat16 an entry that has its parameter's shape only by chance, and is now kept wide."""
    is_plain = stage.codec is not None and not (spec.is_encoded or spec.widened or spec.belongs_to_codec)
    return is_plain and entry.dtype == torch.bfloat16 and entry.shape == param.shape


def holds_values(spec: EntrySpec, entry: Tensor) -> bool:
    """Whether plain numbers stand where codes should. Casting them would make codes of them."""
    if not spec.is_encoded or spec.stored_as is None or entry.dtype == spec.stored_as or not entry.is_floating_point():
        return False
    # A codec that stores floats of 32 bits or more may follow the parameter's dtype.
    return not spec.stored_as.is_floating_point or spec.stored_as.itemsize < 4


def from_narrowest(coding: Coding, name: str, stored: Entries, dtype: torch.dtype) -> Tensor:
    """The value of an entry that is now widened, from the codes of the stage's own codec that format 1 may hold."""
    spec = coding.specs[name]
    assert coding.codec is not None
    extras = {extra: stored[extra_name(name, extra)] for extra in spec.idle_extras}
    return coding.codec.decode(stored[name].to(spec.narrowest), **extras).to(dtype)


def upgraded(stage: Stage, name: str, param: Tensor, entries: Entries) -> Entries:
    """A pure state's entries for one parameter, in today's dtypes."""
    coding, dtype = stage.coding(param, entries, name), working_dtype(param.dtype)
    values: Entries = {}
    if any(was_narrowed_by_shape(stage, spec, entries[key], param) for key, spec in coding.specs.items()):
        return {key: entries[key].to(fresh.dtype) for key, fresh in stage.initial_entries(name, param).items()}
    for key, spec in coding.specs.items():
        if any(extra_name(key, extra) not in entries for extra in (*spec.extras, *spec.idle_extras)):
            raise ValueError(
                f"The state {key!r} lacks its {(spec.extras or spec.idle_extras)[0]}. Make it with this chain's init."
            )
        if spec.widened and entries[key].dtype == spec.narrowest:
            values[key] = from_narrowest(coding, key, entries, dtype)
        elif holds_values(spec, entries[key]):
            values[key] = entries[key].to(dtype)
    if not values:
        return entries
    stored = coding.encode(values, param)
    return entries | {key: entry for key, entry in stored.items() if key != NOISE_COUNT}


def with_clocks(resolved: ResolvedChain, state: dict[str, Any], routes: dict[str, Route]) -> dict[str, Any]:
    """A pure state of format 1 may lack them. Its parameters then count as having missed nothing."""
    for counter in resolved.counters:
        if counter.clock and counter.clock.name not in state and "shared" in state.get(counter.name, ()):
            count = state[counter.name]["shared"][PERIOD_COUNT]
            own = {name: {CAUGHT_UP_TO: count.clone()} for name, route in routes.items() if counter.is_on(route)}
            state = state | ({counter.clock.name: {"params": own}} if own else {})
    return state


def with_draws(resolved: ResolvedChain, state: dict[str, Any]) -> dict[str, Any]:
    """In format 1 a rule's `random_key` could only be an input, so its pure state has no counts for the keys."""
    if not resolved.draws or "shared" in state[CHAIN]:
        return state
    zero = state[CHAIN]["metrics"]["skipped"].new_zeros((), dtype=torch.int64)
    return state | {CHAIN: state[CHAIN] | {"shared": {name: zero.clone() for name in resolved.draws}}}
