"""Swapping the evaluation weights into the model, and the training weights back."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from gradtx.core.placing import PlacedStage
from gradtx.core.transform import eval_weights
from gradtx.tensors.memory import plain, require_memory
from gradtx.tensors.sharding import is_dtensor, local, whole
from gradtx.torch_internals import distributed_modules
from gradtx_adapters.optim.entries import EntryMaker, kept_by
from gradtx_adapters.optim.tracking import Holdings, ParamTracker, Trained

# Arithmetic could not give the training weights back bit for bit, so a copy waits under this key of the state.
TRAIN_WEIGHTS = "train_weights"


def prepare_swap_in(tracker: ParamTracker, holdings: Holdings, which: str | None) -> Callable[[], None]:
    """Change nothing yet, and return a function that does."""
    swaps = []
    for each in _trained(tracker, holdings):
        if placed := tracker.resolved.evaluated(each.route, which):
            training = each.param.detach().to(tracker.maker.device_of(each.param), copy=True)
            swaps.append((each.param, training, _eval_weights(placed, each, training, tracker.maker, holdings)))

    def swap() -> None:
        for param, training, weights in swaps:
            holdings.state[param][TRAIN_WEIGHTS] = training
            plain(param).copy_(weights)
        drop_gathered_weights(holdings)

    return swap


def prepare_swap_out(tracker: ParamTracker, holdings: Holdings) -> Callable[[], None]:
    _warn_of_lost_changes(tracker, holdings)

    def swap() -> None:
        for param, entries in holdings.state.items():
            if TRAIN_WEIGHTS in entries:
                param.copy_(entries.pop(TRAIN_WEIGHTS))
        drop_gathered_weights(holdings)

    return swap


def _trained(tracker: ParamTracker, holdings: Holdings) -> list[Trained]:
    trained = [each for each in tracker.make_state_fit(holdings, to_device=True) if each.param.numel()]
    for name, _, _, param in trained:
        require_memory(param, f"The parameter {name!r}")
        require_memory(holdings.state[param].get(TRAIN_WEIGHTS, param), f"The state {TRAIN_WEIGHTS!r} of {name!r}")
    return trained


def _eval_weights(placed: PlacedStage, own: Trained, training: Tensor, maker: EntryMaker, holdings: Holdings) -> Tensor:
    kept, state = maker.kept(own.name, own.route, own.param), holdings.state[own.param]
    keys, coding = kept_by(placed, kept)
    # An opaque entry has no part that goes with this rank's part of the weights.
    entries = {name: (whole if coding.specs[name].dims is None else local)(state[key]) for name, key in keys.items()}
    entries = {name: entry.to(training.device) for name, entry in entries.items()}
    shared = holdings.shared.get(placed.name, {})
    return eval_weights(placed, entries, coding, plain(training), shared, holdings.groups[own.group])


def _warn_of_lost_changes(tracker: ParamTracker, holdings: Holdings) -> None:
    """Values are compared, not versions, because a resume loads the very same evaluation weights."""
    for member in _trained(tracker, holdings):
        training, current = holdings.state[member.param].get(TRAIN_WEIGHTS), plain(member.param)
        if training is None or not current.numel():
            continue
        current = current.to(tracker.maker.device_of(member.param))
        like = training.to(current.device, member.param.dtype)
        stages = (placed for placed in tracker.resolved.stages_on(member.route) if placed.stage.eval_weights)
        choices = (_eval_weights(each, member, like, tracker.maker, holdings) for each in stages)
        # They may have been made on another device, or in another dtype.
        rounding = 4 * max(torch.finfo(each.dtype).eps for each in (current, training))
        if all((current - each).abs().max() > rounding * each.abs().max() for each in choices):
            warnings.warn(
                f"{member.name!r} changed while the evaluation weights were swapped in, and train() replaces it with "
                "its training weights. To train on from other weights, call train() before loading them.",
                stacklevel=5,
            )
            return


def drop_gathered_weights(holdings: Holdings) -> None:
    """After a forward pass with no backward, FSDP2 keeps the root's gathered weights, and would use them again."""
    if any(map(is_dtensor, holdings.state)):
        from torch.distributed.fsdp import FSDPModule

        # A parameter does not know its module. Resharding another model's costs that model one gather.
        for module in distributed_modules():
            if isinstance(module, FSDPModule):
                module.reshard()
