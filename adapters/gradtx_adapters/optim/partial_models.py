"""Refuses chains that would be wrong on a rank that holds only part of the model in plain tensors."""

import inspect
import sys
from collections.abc import Sequence

import torch.distributed as dist

from gradtx.compiler.tracing.tracer import trace
from gradtx.core.layout import Layout
from gradtx_adapters.optim.roster import Roster

NEEDS_SHARD_GROUP = "so a norm or a total over all parameters would cover this rank's part alone. Pass shard_group="


def has_totals(layout: Layout) -> bool:
    return any(rule.totals for place in layout.places for rule in place.stage.rules)


def check_zero_redundancy(layout: Layout, shard_group: dist.ProcessGroup | None, split_into: int) -> None:
    """ZeroRedundancyOptimizer leaves no mark on the parameters, so look for it among the callers that add a group."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if module else None
    while module and frame and frame.f_globals is not vars(module):
        frame = frame.f_back
    if frame and shard_group is None and has_totals(layout) and dist.get_world_size() > 1:
        raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, {NEEDS_SHARD_GROUP}.")
    if frame and split_into > 1:
        raise ValueError(
            "ZeroRedundancyOptimizer must keep its param groups, but partition splits one. Pass one for each branch."
        )


def check_flat_slices(
    layout: Layout, roster: Roster, inputs: Sequence[str], shard_group: dist.ProcessGroup | None
) -> None:
    """FSDP1 shows an optimizer flat slices of tensors, where a sum over one tensor has no meaning."""
    slices = [
        m
        for m in roster.active
        if getattr(m.param, "_fsdp_flattened", False) or getattr(m.param, "_is_flat_param", False)
    ]
    if not slices:
        return
    if stages := trace(layout, slices, roster.shared, inputs, None).whole_tensor_stages:
        raise ValueError(
            f"FSDP1 shows the optimizer flat slices of the parameters, but {', '.join(dict.fromkeys(stages))} must see "
            "whole tensors. Use FSDP2 (fully_shard), or for a record pass totals_only=True."
        )
    if shard_group is None and has_totals(layout) and dist.get_world_size() > 1:
        raise ValueError(f"FSDP1 gives each rank a slice of the parameters, {NEEDS_SHARD_GROUP}.")
