"""Swapping the evaluation weights into the model, and the training weights back."""

from typing import Any

from torch import Tensor

from gradtx.compiler.operands import plain
from gradtx.compiler.sharding import local
from gradtx.core.transform import eval_weights
from gradtx_adapters.groups import Group
from gradtx_adapters.roster import Roster

# Arithmetic could not give the training weights back bit for bit, so a copy waits under this key of the state.
TRAIN_WEIGHTS = "train_weights"


def swap_in(roster: Roster, groups: list[Group], state: dict[Tensor, Any]) -> None:
    swaps = []
    for member in roster.members:
        for place in roster.layout.places:
            if place.stage.eval_weights and place.is_on(member.route):
                entries = {name: local(entry) for name, entry in member.state.get(place.name, {}).items()}
                weights = eval_weights(place, entries, plain(member.param), groups[member.group])
                swaps.append((member.param, member.param.detach().clone(), weights))
    for param, training, weights in swaps:
        state[param][TRAIN_WEIGHTS] = training
        plain(param).copy_(weights)


def swap_out(state: dict[Tensor, Any]) -> None:
    for param, entries in state.items():
        if TRAIN_WEIGHTS in entries:
            param.copy_(entries.pop(TRAIN_WEIGHTS))
