"""What ranks must agree on before a step, and the ways of splitting a model that must be refused."""

import inspect
import sys
import zlib
from collections.abc import Sequence
from typing import Literal

import torch
import torch.distributed as dist

from gradtx.compiler.sharding import is_dtensor
from gradtx.compiler.tracing import trace
from gradtx.core.hyperparameters import Scalar
from gradtx.core.layout import Layout
from gradtx.core.numerics import wide_scalar
from gradtx_adapters.roster import Roster

_NEEDS_SHARD_GROUP = "so a norm or a total over all parameters would cover this rank's part alone. Pass shard_group="


class Ranks:
    def __init__(
        self, replica_group: dist.ProcessGroup | Literal[False] | None, shard_group: dist.ProcessGroup | None
    ) -> None:
        for name, group in (("replica_group", replica_group or None), ("shard_group", shard_group)):
            if group is not None and not isinstance(group, dist.ProcessGroup):
                raise TypeError(f"{name} must be a process group that this rank belongs to, but is {group!r}.")
        self.replica_group, self.shard_group = replica_group, shard_group
        self._checked_signature: object = None
        self._meshes: list[dist.ProcessGroup] = []
        self._has_plain_tensors = self._compares_models = False

    def __deepcopy__(self, memo: object) -> "Ranks":
        return Ranks(self.replica_group, self.shard_group)

    def __reduce__(self) -> tuple[object, ...]:
        if self.replica_group or self.shard_group:
            raise TypeError("An optimizer that was given a process group cannot be pickled. Save its state_dict().")
        return Ranks, (self.replica_group, None)

    def average(self, layout: Layout, roster: Roster, given: dict[str, Scalar]) -> dict[str, Scalar]:
        """Each input's mean over the ranks that have it, so that all of them decide alike on a skip."""
        if self.shard_group is None:
            layout.require_inputs(given)
        groups = self._groups(roster) if given or (self.shard_group and layout.inputs) else []
        if not groups:
            layout.require_inputs(given)
            return given
        model = (
            float(zlib.crc32(repr([member.shape for member in roster.active]).encode()) % 4096)
            if self._compares_models
            else 0.0
        )
        numbers = [*(given.get(name, 0.0) for name in layout.inputs), *(float(name in given) for name in layout.inputs)]
        packed = torch.stack([wide_scalar(number, roster.device) for number in (*numbers, model, model * model, 1.0)])
        for group in groups:
            dist.all_reduce(packed, group=group)
        if self._compares_models and self.shard_group is None and has_totals(layout):
            total, squares, count = packed[-3:].tolist()
            if total * total != squares * count:
                raise ValueError(f"The ranks hold different parameters, {_NEEDS_SHARD_GROUP}, or replica_group=False.")
        self._compares_models = False
        sums, counts = packed[:-3].view(2, -1)
        lacks_some = self.shard_group is not None and len(given) < len(layout.inputs)
        known = counts.tolist() if lacks_some else [name in given for name in layout.inputs]
        means: dict[str, Scalar] = {
            name: mean for name, mean, count in zip(layout.inputs, sums / counts, known, strict=True) if count
        }
        layout.require_inputs(means)
        return means

    def _groups(self, roster: Roster) -> list[dist.ProcessGroup]:
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return []
        if roster.signature is not self._checked_signature:
            # Only the first step may wait for the device to compare the ranks' models.
            self._compares_models = self._checked_signature is None
            self._checked_signature = roster.signature
            meshes = list(dict.fromkeys(m.param.device_mesh for m in roster.members if is_dtensor(m.param)))  # type: ignore[attr-defined]
            self._meshes = list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))
            self._spans_world = any(mesh.size() == dist.get_world_size() for mesh in meshes)
            self._has_plain_tensors = not meshes
            self._compares_models &= not meshes
        is_default = self.replica_group is None and (self._has_plain_tensors or self.shard_group is not None)
        if is_default or self._spans_world:
            return [dist.group.WORLD]  # type: ignore[list-item]
        return list(dict.fromkeys([*self._meshes, *filter(None, [self.shard_group, self.replica_group or None])]))


def has_totals(layout: Layout) -> bool:
    return any(rule.totals for place in layout.places for rule in place.stage.rules)


def check_zero_redundancy(layout: Layout, shard_group: dist.ProcessGroup | None) -> None:
    """ZeroRedundancyOptimizer leaves no mark on the parameters, so look for it among the constructor's callers."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe()
    while module and frame and shard_group is None and has_totals(layout):
        if frame.f_globals is vars(module) and dist.get_world_size() > 1:
            raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, {_NEEDS_SHARD_GROUP}.")
        frame = frame.f_back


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
        raise ValueError(f"FSDP1 gives each rank a slice of the parameters, {_NEEDS_SHARD_GROUP}.")
