"""Each parameter's state as torch keeps it: one flat dict of tensors, on the parameter's device and mesh."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.tracing.families import Labeller
from gradtx.core.engine import State
from gradtx.core.layout import Layout, Route
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.tensors.axes import Labels, axes_of
from gradtx.tensors.memory import is_lazy, require_memory
from gradtx.tensors.sharding import Shards, is_dtensor, whole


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
        self._keys: set[str] = set()  # All that it has made. Wrappers keep entries of their own beside them.

    def slots(self, name: str, route: Route, param: Tensor) -> dict[str, Slot]:
        if _kind(route, param) not in self._slots:
            self.fresh(name, route, param)
        return self._slots[_kind(route, param)]

    def fresh(self, name: str, route: Route, param: Tensor) -> Entries:
        """The initial state. The last stage to use an entry's name owns it, and an earlier one is `<stage>.<name>`."""
        require_memory(param, f"The parameter {name!r}")
        real = as_real(param.detach())
        places = self._layout.places_on(route)
        made = [(place.name, *item) for place in places for item in place.stage.initial_entries(name, real).items()]
        owners = {entry: stage for stage, entry, _ in made}
        slots, entries = {}, {}
        for stage, entry, tensor in made:
            key = entry if owners[entry] == stage else f"{stage}.{entry}"
            labels = self._labeller.labels(stage, entry, tensor, real.shape, real.dtype) if is_dtensor(param) else None
            slots[key] = Slot(stage, entry, tensor.shape, tensor.dtype, labels)
            entries[key] = placed(tensor, slots[key], name, param, param.device)
        self._slots[_kind(route, param)] = slots
        self._keys.update(slots)
        return entries

    def fill(self, name: str, route: Route, param: Tensor, state: dict[str, Any]) -> None:
        """Give `state` the entries that it lacks."""
        kept = {key for key, entry in state.items() if _has_values(entry, param.device)}
        if not kept or not kept >= self.slots(name, route, param).keys():
            state.update({key: entry for key, entry in self.fresh(name, route, param).items() if key not in kept})

    def fit(self, name: str, route: Route, param: Tensor, state: dict[str, Any], to_device: bool) -> None:
        """Make the entries follow the parameter."""
        slots = self.slots(name, route, param)
        for key, slot in slots.items():
            _check(
                state[key],
                slot.shape,
                f"The state {key!r} of {name!r}",
                "If the parameter changed shape, delete its state.",
            )
        for key, slot in slots.items():
            state[key] = placed(state[key], slot, name, param, param.device if to_device else state[key].device)
        for key in (state.keys() & self._keys) - slots.keys():
            del state[key]

    def fill_shared(self, shared: State, device: torch.device) -> None:
        for stage, name, fresh in self._initial_shared(device):
            if name not in shared.setdefault(stage, {}) or not _has_values(shared[stage][name], device):
                shared[stage][name] = fresh

    def fit_shared(self, shared: State, device: torch.device) -> None:
        for stage, name, fresh in self._initial_shared(device):
            _check(shared[stage][name], fresh.shape, f"The state {name!r} of {stage}", "Delete it to start it afresh.")
            shared[stage][name] = _writable(shared[stage][name].to(fresh.device, fresh.dtype))

    def _initial_shared(self, device: torch.device) -> list[tuple[str, str, Tensor]]:
        return [(place.name, *item) for place in self._layout.places for item in place.initial_shared(device).items()]


def placed(entry: Tensor, slot: Slot, name: str, param: Tensor, device: torch.device) -> Tensor:
    """`entry` in its slot's dtype, and sharded like the parameter. It is copied only if something differs."""
    shards = Shards.of(name, param)
    if shards and slot.labels and axes_of(slot.labels):
        return _writable(shards.distribute(entry.to(slot.dtype), slot.labels).to(device))
    return _writable(whole(entry).to(device, slot.dtype))


def _writable(entry: Tensor) -> Tensor:
    """A tensor that was made under `inference_mode` cannot be written outside it."""
    return entry.clone() if entry.is_inference() or is_lazy(entry) else entry


def _has_values(entry: Any, device: torch.device) -> bool:
    return not (isinstance(entry, Tensor) and entry.is_meta) or device.type == "meta"


def _check(entry: Any, shape: torch.Size, description: str, advice: str) -> None:
    if not isinstance(entry, Tensor) or entry.shape != shape or entry.layout != torch.strided:
        found = (
            f"{entry.layout} {tuple(entry.shape)}".removeprefix("torch.strided ")
            if isinstance(entry, Tensor)
            else repr(entry)
        )
        raise ValueError(f"{description} must be a dense tensor of shape {tuple(shape)}, but is {found}. {advice}")
    require_memory(entry, description)


def _kind(route: Route, param: Tensor) -> object:
    return route, param.shape, param.dtype, param.device.type, is_dtensor(param)
