"""What ranks must agree on before a step."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Collection
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.devices import has_float64, moved
from gradtx.core.hyperparameters import Scalar
from gradtx.core.messages import brief
from gradtx.core.numerics import wide_scalar, working_dtype
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.execution.tensor_inputs import Inputs
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import ParameterSet
from gradtx.tensors.sharding import is_dtensor, whole
from gradtx_adapters.optim.callers import is_under_ddp
from gradtx_adapters.optim.partial_views import NEEDS_SHARD_GROUP


def _as_vector(value: Scalar, device: torch.device) -> Tensor:
    """Its dtype does not matter, since it is joined with wide numbers."""
    return (value if isinstance(value, Tensor) and value.device == device else wide_scalar(value, device)).view(1)


def _is_hybrid_sharded(param: Any) -> bool:
    if not is_dtensor(param) or param.device_mesh.ndim < 2:
        return False
    return bool(
        param.placements[0].is_replicate() and param.device_mesh.size(0) > 1 and not param.placements[1].is_replicate()
    )


class Ranks:
    def __init__(
        self, replica_group: dist.ProcessGroup | Literal[False] | None, shard_group: dist.ProcessGroup | None
    ) -> None:
        for name, group in (("replica_group", replica_group or None), ("shard_group", shard_group)):
            if group is not None and not isinstance(group, dist.ProcessGroup):
                raise TypeError(f"{name} must be a process group that this rank belongs to, but is {brief(group)}.")
        self.replica_group, self.shard_group = replica_group, shard_group
        self.all_log = replica_group is False  # Otherwise only the first rank logs a skip.
        self._checked: ParameterSet | None = None
        self._meshes: list[dist.ProcessGroup] = []
        self._spans_world = self._compares_models = False
        self._constants: dict[tuple[tuple[float, ...], torch.device], Tensor] = {}

    def __deepcopy__(self, memo: object) -> "Ranks":
        return Ranks(self.replica_group, self.shard_group)

    def __reduce__(self) -> tuple[object, ...]:
        if self.replica_group or self.shard_group:
            raise TypeError("An optimizer that was given a process group cannot be pickled. Save its state_dict().")
        return Ranks, (self.replica_group, None)

    def check_in_backward(self, params: list[Tensor]) -> None:
        """Only FSDP2 hands over a gradient that is already averaged."""
        if not (dist.is_available() and dist.is_initialized()):
            return
        is_alone = self.replica_group is False or dist.get_world_size(self.replica_group) == 1
        if is_under_ddp(params) or not (is_alone or any(map(is_dtensor, params))):
            raise ValueError(
                "in_backward=True does not work under DDP, which averages gradients after they arrive. "
                "Use FSDP2 (fully_shard), or pass replica_group=False if this rank trains a model of its own."
            )
        if any(map(_is_hybrid_sharded, params)):
            warnings.warn(
                "in_backward=True saves almost no memory under HSDP, because torch holds every gradient's buffer until "
                "backward ends. It does save it under FSDP2 with no replicas.",
                stacklevel=2,
            )

    def combine(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        collectives: Collectives,
        given: Inputs,
    ) -> Inputs:
        """Inputs on which the ranks agree, so that replicas stay equal."""
        numbers = {name: each for name, each in given.items() if not isinstance(each, dict)}
        combined: Inputs = dict(self._average(resolved, parameters, collectives, numbers))
        for name, tensors in given.items():
            if isinstance(tensors, dict):
                combined[name] = self._combine_tensors(parameters, collectives, tensors, resolved.combination(name))
        return {name: combined[name] for name in resolved.inputs if name in combined}

    def _combine_tensors(
        self, parameters: ParameterSet, collectives: Collectives, tensors: Entries, combination: str
    ) -> Entries:
        """Over the ranks that hold each parameter. A DTensor on the parameter's mesh is one tensor already."""
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return tensors
        is_replicated = self.replica_group is None and self.shard_group is None
        combined, alike = dict(tensors), defaultdict(list)
        for member in (member for member in parameters.members if member.name in tensors):
            tensor: Any = tensors[member.name]
            if member.shards and is_dtensor(tensor) and tensor.device_mesh == member.shards.mesh:
                continue
            own = member.shards.mesh.get_all_groups() if member.shards else [dist.group.WORLD] * is_replicated
            groups: tuple[Any, ...] = tuple(dict.fromkeys([*own, *filter(None, [self.replica_group])]))
            combined[member.name] = as_real(moved(whole(tensor), member.param.device))
            alike[groups, member.param.device, working_dtype(combined[member.name].dtype)].append(member.name)
        for (groups, _, dtype), names in alike.items():
            if not groups:
                continue
            packed = torch.cat([combined[name].flatten().to(dtype) for name in names])
            for group in groups:
                collectives.reduce_in_place(group, packed, combination)
            for name, part in zip(names, packed.split([combined[name].numel() for name in names]), strict=True):
                is_exact = combination == "max"  # A mask or a count then keeps its dtype.
                combined[name] = part.view(combined[name].shape).to(combined[name].dtype if is_exact else dtype)
        return combined

    def _average(
        self, resolved: ResolvedChain, parameters: ParameterSet, collectives: Collectives, given: dict[str, Scalar]
    ) -> dict[str, Scalar]:
        """Each input's mean over the ranks that have it, so that all of them decide alike on a skip."""
        if self.shard_group is None:
            resolved.require_inputs(given)
        groups = self.groups_for(resolved, parameters, given)
        if not groups:
            resolved.require_inputs(given)
            return given
        device = parameters.metric_device
        # The sum of these digests and of their squares shows whether all ranks have the same.
        shapes = [member.param.shape for member in parameters.tracked] if self._compares_models else []
        model = float(zlib.crc32(repr(shapes).encode()) % (4096 if has_float64(device) else 64))
        known_here = (*(float(name in given) for name in resolved.inputs), model, model * model, 1.0)
        if (known_here, device) not in self._constants:
            self._constants[known_here, device] = torch.stack([wide_scalar(each, device) for each in known_here])
        values = [_as_vector(given.get(name, 0.0), device) for name in resolved.inputs]
        packed = collectives.all_reduce(groups[0], *values, self._constants[known_here, device])
        for group in groups[1:]:
            packed = collectives.all_reduce(group, packed)
        sums, counts, models = packed.split_with_sizes((len(values), len(values), 3))
        if self._compares_models and self.shard_group is None:
            total, squares, count = models.tolist()
            if total * total == squares * count:
                collectives.hold_replicas(groups)
            elif resolved.has_totals:
                raise ValueError(f"The ranks hold different parameters, {NEEDS_SHARD_GROUP}, or replica_group=False.")
        self._compares_models = False
        lacks_some = self.shard_group is not None and len(given) < len(resolved.inputs)
        known = counts.tolist() if lacks_some else [name in given for name in resolved.inputs]
        means: dict[str, Scalar] = {
            name: mean
            for name, mean, count in zip(resolved.inputs, (sums / counts).unbind(), known, strict=True)
            if count
        }
        resolved.require_inputs(means)
        return means

    def groups_for(
        self, resolved: ResolvedChain, parameters: ParameterSet, given: Collection[str]
    ) -> list[dist.ProcessGroup]:
        """Those over which these inputs are averaged, each in one collective."""
        if not given and not (self.shard_group and resolved.inputs):
            return []
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return []
        if parameters is not self._checked:
            # Only the first step may wait for the device to compare the ranks' models.
            self._compares_models = self._checked is None
            self._checked = parameters
            meshes = list(dict.fromkeys(member.shards.mesh for member in parameters.members if member.shards))
            self._meshes = list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))
            self._spans_world = any(mesh.size() == dist.get_world_size() for mesh in meshes)
            self._compares_models &= not meshes
        is_default = self.replica_group is None and (not self._meshes or self.shard_group is not None)
        if is_default or self._spans_world:
            return [dist.group.WORLD]  # type: ignore[list-item]
        return list(dict.fromkeys([*self._meshes, *filter(None, [self.shard_group, self.replica_group or None])]))
