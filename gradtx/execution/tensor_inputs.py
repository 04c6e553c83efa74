"""Puts the inputs that have a tensor for each parameter into slots, which last for one step."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.axes import DimAxes, Shape, full_dims
from gradtx.core.devices import moved
from gradtx.core.entries import EntrySpec
from gradtx.core.hyperparameters import Scalar
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.tensors import memory
from gradtx.tensors.parameters import Operand, ParameterSet, Role, Slot, StepTensors, TensorSpec, TrackedParam
from gradtx.tensors.sharding import own_part
from gradtx.tensors.subclasses import unwrapped

Inputs: TypeAlias = dict[str, Scalar | Entries]  # One number, or tensors by their parameters' names.


class _Placed(NamedTuple):
    """One parameter's tensor of one input."""

    member: int
    name: str
    operand: Operand  # Its position is yet to be set.


Layout: TypeAlias = tuple[_Placed, ...]  # All that a program depends on. New values leave it as it is.


class TensorInputs:
    """For one parameter set."""

    def __init__(self, parameters: ParameterSet) -> None:
        self._parameters = parameters
        self._last: dict[tuple[int, str], Operand] = {}

    def place(self, resolved: ResolvedChain, inputs: Inputs, tensors: StepTensors) -> tuple[Layout, StepTensors]:
        """It refuses a step that lacks a tensor."""
        members, grads = self._parameters.members, tensors.grads
        resolved.require_own_inputs(
            inputs, lambda: ((each.name, each.route, grads[each.param.position] is not None) for each in members)
        )
        layout, parts = [], []
        for name, is_required in resolved.inputs.items():
            given = inputs.get(name, {} if is_required else None)
            for member in members if isinstance(given, Mapping) else ():
                assert isinstance(given, Mapping)
                at = member.param.position
                if not resolved.taker(name, member.route, True):
                    continue
                if member.name in given:
                    part, self._last[at, name] = _local(member, name, given[member.name], tensors)
                elif resolved.taker(name, member.route, grads[at] is not None):
                    continue  # The rule takes its default.
                elif is_required or (at, name) in self._last:
                    # Nothing reads it, but the program stays the one for a parameter with a gradient.
                    spec = self._last.setdefault(
                        (at, name), Operand.like_param(member.param._replace(position=0))
                    ).tensor
                    part = torch.empty_strided(spec.local_shape, spec.strides, dtype=spec.dtype, device=spec.device)
                    part.zero_()
                else:
                    continue
                layout.append(_Placed(at, name, self._last[at, name]))
                parts.append(part)
        return tuple(layout), tensors.with_more(parts)

    def parameters(self, layout: Layout) -> ParameterSet:
        """The description of what `place` gives."""
        tracked = list(self._parameters.tracked)
        for position, (at, name, (tensor, spec)) in enumerate(layout, self._parameters.written_count):
            slot = {Slot(Role.INPUT, name=name): Operand(tensor._replace(position=position), spec)}
            tracked[at] = tracked[at]._replace(slots=tracked[at].slots | slot)
        return dataclasses.replace(self._parameters, tracked=tuple(tracked)) if layout else self._parameters


def _local(member: TrackedParam, name: str, given: Tensor, tensors: StepTensors) -> tuple[Tensor, Operand]:
    """This rank's part of a tensor that broadcasts to the parameter, or else all of it, in memory of its own."""
    memory.require_memory(given, f"The input {name!r} of {member.name!r}")
    given = as_real(memory.materialized(unwrapped(given.detach())))
    shape, param = tuple(given.shape), member.param
    dims = _dims(shape, param.shape)
    shards = member.shards.of_entry(dims, shape) if member.shards and dims else None
    part = moved(own_part(given, shards), param.device)
    if part.stride() != param.strides or not memory.is_dense(part.shape, part.stride()):
        part = part.contiguous()
    if memory.is_addressed(part) and tensors.overlaps(memory.span(part)):
        part = part.clone()
    spec = TensorSpec(0, part.dtype, shape, tuple(part.shape), part.stride(), part.device)
    return part, Operand(spec, EntrySpec(part.dtype, dims))


def _dims(shape: Shape, param_shape: Shape) -> DimAxes | None:
    if shape == param_shape:
        return full_dims(len(shape))
    first = len(param_shape) - len(shape)
    if first < 0 or any(size not in (1, own) for size, own in zip(shape, param_shape[first:], strict=True)):
        return None
    return tuple(() if size == 1 else (axis,) for axis, size in enumerate(shape, first))
