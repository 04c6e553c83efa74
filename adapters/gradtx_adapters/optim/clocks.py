"""Saves and loads how far each parameter has caught up with the periodic rules.

A distributed checkpoint must have every key that the optimizer's `state_dict()` has, and those of format 1 have no such
entry. So it travels in the header's JSON, and only for the parameters that are behind.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradtx.core.placing import PERIOD_COUNT, PlacedStage
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx_adapters.optim.entries import KeptEntry


def counters(resolved: ResolvedChain, kept: Mapping[str, KeptEntry]) -> dict[str, PlacedStage]:
    """For the key of each of a parameter's clocks, the stage whose count it follows."""
    return {key: placed for placed in resolved.counters for key, own in kept.items() if own.placed is placed.clock}


def take_out(
    state: dict[str, Any], counters: Mapping[str, PlacedStage], shared: Mapping[str, Entries]
) -> dict[str, int]:
    """Remove the clocks from one parameter's state, and give those that are behind. It waits for the device."""
    clocks: dict[str, Tensor] = {key: state.pop(key) for key in counters}
    counts = {key: shared[placed.name][PERIOD_COUNT].to(clocks[key].device) for key, placed in counters.items()}
    return {key: int(clock) for key, clock in clocks.items() if not clock.is_meta and clock != counts[key]}
