"""Swapping the evaluation weights into the model, and the training weights back."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.runtime.operands import plain
from gradtx.compiler.tracing.families import Member
from gradtx.core.layout import Place
from gradtx.core.transform import eval_weights
from gradtx.tensors.sharding import is_dtensor, local
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.roster import Roster

# Arithmetic could not give the training weights back bit for bit, so a copy waits under this key of the state.
TRAIN_WEIGHTS = "train_weights"


def swap_in(roster: Roster, groups: list[Group], state: dict[Tensor, Any]) -> None:
    swaps = [
        (member.param, member.param.detach().clone(), _eval_weights(place, member, member.param, groups))
        for place, member in _swapped(roster)
    ]
    for param, training, weights in swaps:
        state[param][TRAIN_WEIGHTS] = training
        plain(param).copy_(weights)
    _drop_gathered_weights(roster)


def swap_out(roster: Roster, groups: list[Group], state: dict[Tensor, Any]) -> None:
    _warn_of_lost_changes(roster, groups, state)
    for param, entries in state.items():
        if TRAIN_WEIGHTS in entries:
            param.copy_(entries.pop(TRAIN_WEIGHTS))
    _drop_gathered_weights(roster)


def _swapped(roster: Roster) -> Iterator[tuple[Place, Member]]:
    for place in roster.layout.places:
        if place.stage.eval_weights:
            yield from ((place, member) for member in roster.members if place.is_on(member.route))


def _eval_weights(place: Place, member: Member, training: Tensor, groups: list[Group]) -> Tensor:
    entries = {name: local(entry) for name, entry in member.state.get(place.name, {}).items()}
    return eval_weights(place, entries, plain(training), groups[member.group])


def _warn_of_lost_changes(roster: Roster, groups: list[Group], state: dict[Tensor, Any]) -> None:
    """Values are compared, not versions, because a resume loads the very same evaluation weights."""
    for place, member in _swapped(roster):
        training, current = state[member.param].get(TRAIN_WEIGHTS), plain(member.param)
        if training is None or not current.numel():
            continue
        expected = _eval_weights(place, member, training.to(member.param), groups)
        # They may have been made on another device, or in another dtype.
        rounding = 4 * max(torch.finfo(each.dtype).eps for each in (current, training))
        if (current - expected).abs().max() > rounding * expected.abs().max():
            warnings.warn(
                f"{member.name!r} changed while the evaluation weights were swapped in, and train() replaces it with "
                "its training weights. To train on from other weights, call train() before loading them.",
                stacklevel=5,
            )
            return


def _drop_gathered_weights(roster: Roster) -> None:
    """After a forward pass with no backward, FSDP2 keeps the root's gathered weights, and would use them again."""
    registry = sys.modules.get("torch.distributed._composable_state")
    if registry and any(is_dtensor(member.param) for member in roster.active):
        from torch.distributed.fsdp import FSDPModule

        # A parameter does not know its module. Resharding another model's costs that model one gather.
        for module in list(registry._module_state_mapping):
            if isinstance(module, FSDPModule):
                module.reshard()
