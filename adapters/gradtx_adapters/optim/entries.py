"""Each parameter's state as torch keeps it: one flat dict of tensors, on the parameter's device and mesh."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.tracing.families import Labeller
from gradtx.compiler.tracing.recorder import Labels, axes_of
from gradtx.core.layout import Layout, Route
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import Shards, is_dtensor


class Slot(NamedTuple):
    """What one key of a parameter's state must hold."""

    stage: str
    name: str
    shape: torch.Size
    dtype: torch.dtype
    labels: Labels | None  # Known only for a sharded parameter.


class EntryMaker:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._labeller = layout, Labeller(layout)
        self._slots: dict[object, dict[str, Slot]] = {}

    def slots(self, name: str, route: Route, param: Tensor) -> dict[str, Slot]:
        if _kind(route, param) not in self._slots:
            self.fresh(name, route, param)
        return self._slots[_kind(route, param)]

    def fresh(self, name: str, route: Route, param: Tensor) -> Entries:
        """The initial state. The last stage to use an entry's name owns it, and an earlier one is `<stage>.<name>`."""
        real = as_real(param.detach())
        places = self._layout.places_on(route)
        made = [(place.name, *item) for place in places for item in place.stage.initial_entries(name, real).items()]
        owners = {entry: stage for stage, entry, _ in made}
        slots, entries = {}, {}
        for stage, entry, tensor in made:
            key = entry if owners[entry] == stage else f"{stage}.{entry}"
            labels = self._labeller.labels(stage, entry, tensor, real.shape, real.dtype) if is_dtensor(param) else None
            slots[key] = Slot(stage, entry, tensor.shape, tensor.dtype, labels)
            entries[key] = placed(tensor, slots[key], name, param)
        self._slots[_kind(route, param)] = slots
        return entries

    def complete(self, name: str, route: Route, param: Tensor, state: dict[str, Any]) -> dict[str, Slot]:
        """Give `state` the entries that it lacks, and make the others follow the parameter."""
        kept = {
            key for key, entry in state.items() if not (isinstance(entry, Tensor) and entry.is_meta) or param.is_meta
        }
        if not kept or not kept >= self.slots(name, route, param).keys():
            state.update({key: entry for key, entry in self.fresh(name, route, param).items() if key not in kept})
        slots = self.slots(name, route, param)
        for key, slot in slots.items():
            if getattr(state[key], "shape", None) != slot.shape:
                raise ValueError(
                    f"The state {key!r} of {name!r} must be a tensor of shape {tuple(slot.shape)}, but is "
                    f"{getattr(state[key], 'shape', state[key])}. If the parameter changed shape, delete its state."
                )
            state[key] = placed(state[key], slot, name, param)
        return slots


def placed(entry: Any, slot: Slot, name: str, param: Tensor) -> Tensor:
    """`entry` in its slot's dtype, and where the parameter is. It is copied only if something differs."""
    shards = Shards.of(name, param)
    if shards and slot.labels and axes_of(slot.labels):
        return shards.distribute(entry.to(slot.dtype), slot.labels).to(param.device)
    whole: Tensor = entry.full_tensor() if is_dtensor(entry) else entry
    return whole.to(param.device, slot.dtype)


def _kind(route: Route, param: Tensor) -> object:
    return route, param.shape, param.dtype, param.device.type, is_dtensor(param)
