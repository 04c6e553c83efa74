"""Reads the state that belongs to no parameter."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradtx.core.engine import State
from gradtx.core.placing import PlacedStage
from gradtx.core.rules import Entries
from gradtx_adapters.optim.loading.checkpoint import Checkpoint
from gradtx_adapters.optim.loading.mismatches import check_values, refusal
from gradtx_adapters.optim.loading.plausibility import Judged


def read_shared(checkpoint: Checkpoint, device: torch.device, judged: list[Judged]) -> State:
    """Fresh entries, into which all that fits has been copied."""
    (by_stage, unused), mismatches, shared = checkpoint.shared_state(), checkpoint.mismatches, State()
    for name in unused:
        mismatches.misfit(f"it has the shared state {name}, which this chain lacks")
    for placed in checkpoint.resolved.stages:
        fresh, saved = placed.initial_shared(device), by_stage.get(placed, {})
        for name in sorted(fresh.keys() | saved.keys()) if checkpoint.has_shared_state else ():
            theirs, ours = (tuple(each[name].shape) if name in each else "missing" for each in (saved, fresh))
            if theirs != ours:
                mismatches.misfit(f"the shape of {placed.name}.{name} is {theirs} in it, but {ours} here")
        fitting = _fitting(placed, saved, fresh, judged)
        for name, entry in fresh.items():
            (mismatches.report.kept if name in fitting else mismatches.report.started).append(
                f"shared: {placed.name}.{name}"
            )
            if name in fitting:
                entry.copy_(fitting[name])
        unused += [f"{placed.name}.{name}" for name in saved if name not in fitting]
        shared |= {placed.name: fresh} if fresh else {}
    mismatches.report.dropped.extend(f"shared: {name}" for name in unused)
    return shared


def _fitting(placed: PlacedStage, saved: Mapping[str, Tensor], fresh: Entries, judged: list[Judged]) -> Entries:
    """Those of a stage's shared entries that can be loaded. If shapes differ, only the stage can tell."""
    own = {name: entry for name, entry in saved.items() if name in fresh}
    for name, entry in own.items():
        description, like = f"{placed.name}.{name}", fresh[name]
        check_values(entry, description, like.device)
        if entry.is_floating_point() != like.is_floating_point() or entry.is_complex() != like.is_complex():
            raise refusal(f"{description} is {entry.dtype} in it, but {like.dtype} here")
        judged.append(Judged(name, description, entry, like.clone().detach))
    if all(entry.shape == fresh[name].shape for name, entry in own.items()):
        return own
    if placed.stage.refit is None:
        return {name: own[name] for name in placed.counts if name in own and not own[name].ndim}
    try:
        own |= placed.stage.refit(dict(own), {name: entry.clone() for name, entry in fresh.items()})
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(f"the shared state of {placed.name} cannot be carried over ({error!r})") from error
    return {name: entry for name, entry in own.items() if name in fresh and entry.shape == fresh[name].shape}
