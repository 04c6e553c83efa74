"""Each parameter's state as torch keeps it: one flat dict of tensors, on the parameter's device and mesh."""

from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.axes import Shape, full_dims
from gradtx.core.blocks import shape_of_blocks, unpacked
from gradtx.core.codecs import NOISE_COUNT, Codec
from gradtx.core.devices import HOST, moved, traits
from gradtx.core.entries import Coding, EntrySpec, encoded_in_pieces
from gradtx.core.migration import holds_values
from gradtx.core.numerics import working_dtype
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.reporting import initial_counts
from gradtx.core.resolving import CHAIN, ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.transform import home_device
from gradtx.core.tree import as_real, check_parameter
from gradtx.tensors.memory import is_lazy, require_memory
from gradtx.tensors.parameters import can_stay_with_owner
from gradtx.tensors.sharding import Shards, is_dtensor, local, whole
from gradtx.tensors.subclasses import unwrapped

OWNER = "gradtx_owner"  # In the state of a parameter whose preconditioners lie with one rank. See `owners.py`.


class KeptEntry(NamedTuple):
    """What one key of a parameter's state must hold."""

    placed: PlacedStage
    name: str
    shape: torch.Size
    spec: EntrySpec
    strides: tuple[int, ...]  # Of the initial entry. A matmul's rounding depends on them.
    value_shape: Shape  # As rules see it. Only packed codes are stored in another.


def keys_of(entries: Sequence[tuple[PlacedStage, str]]) -> list[str]:
    """The last stage to use an entry's name owns it, and an earlier one's key is `<stage>.<name>`."""
    owners = {name: placed for placed, name in entries}
    return [name if owners[name] is placed else f"{placed.name}.{name}" for placed, name in entries]


class EntryMaker:
    def __init__(self, resolved: ResolvedChain, added_rounding: str | None = None, offloads: bool = False) -> None:
        """`added_rounding` names the stage that rounds only those parameters that no other stage does."""
        self._resolved, self._added_rounding, self._offloads = resolved, added_rounding, offloads
        self._kept: dict[object, dict[str, KeptEntry]] = {}
        self._needless: dict[object, set[str]] = {}
        self._keys: set[str] = set()  # All that it has made. Wrappers keep entries of their own beside them.
        self._reads_names = any(placed.stage.reads_name for placed in resolved.stages)

    def is_offloaded(self, param: Tensor) -> bool:
        if not self._offloads or param.is_cpu or param.is_meta:
            return False
        if not traits(param.device).is_accelerator:
            raise ValueError(f"offload=True does not work on the device {param.device.type!r}.")
        return True

    def device_of(self, param: Tensor) -> torch.device:
        """That of its state."""
        return HOST if self.is_offloaded(param) else param.device

    def home(self, params: Sequence[Tensor]) -> torch.device:
        """The device of the shared state."""
        return HOST if any(map(self.is_offloaded, params)) else home_device(params)

    def state_bytes(self, name: str, route: Route, param: Tensor) -> int:
        """On this rank. It allocates nothing, so `init` must work on the meta device."""
        like = torch.empty(param.shape, dtype=param.dtype, device="meta")
        size = sum(own.shape.numel() * own.spec.dtype.itemsize for own in self.kept(name, route, like).values())
        return size * local(param).numel() // param.numel() if param.numel() else size

    def kept(self, name: str, route: Route, param: Tensor) -> dict[str, KeptEntry]:
        if (kind := self._kind(name, route, param)) not in self._kept:
            self.fresh(name, route, param)
        return self._kept[kind]

    def needless_keys(self, name: str, route: Route, param: Tensor) -> set[str]:
        """Of the added rounding, where another stage rounds. Format 1 may have them, with nothing but zeros."""
        self.kept(name, route, param)
        return self._needless[self._kind(name, route, param)]

    def fresh(self, name: str, route: Route, param: Tensor) -> Entries:
        """The initial state."""
        check_parameter(name, param)
        require_memory(param, f"The parameter {name!r}")
        real, stages = as_real(unwrapped(param.detach())), self._resolved.stages_on(route)
        if self.is_offloaded(param):
            real = real.to(HOST).contiguous()
        needless = self._added_rounding if sum(placed.stage.rounds_weights for placed in stages) > 1 else None
        made = []
        for placed in stages:
            # The needless entries still take part in choosing the keys, which distributed checkpoints go by.
            like = torch.empty(real.shape, dtype=real.dtype, device="meta") if placed.name == needless else real
            initial = placed.stage.initial_entries(name, like, partial(encoded_on_shards, Shards.of(name, like)))
            specs = placed.stage.describe(like, initial, name)
            for entry, each in initial.items():
                seen = placed.stage.seen_shape(like) or like.shape if specs[entry].is_packed else each.shape
                made.append((KeptEntry(placed, entry, each.shape, specs[entry], each.stride(), tuple(seen)), each))
        keys, kept, entries = keys_of([own[:2] for own, _ in made]), {}, {}
        for key, (own, tensor) in zip(keys, made, strict=True):
            if own.placed.name != needless:
                kept[key], entries[key] = own, fitted(tensor, own.spec, name, param, self.device_of(param))
        kind = self._kind(name, route, param)
        self._kept[kind], self._needless[kind] = kept, set(keys) - kept.keys()
        self._keys.update(keys)
        return entries

    def _kind(self, name: str, route: Route, param: Tensor) -> object:
        """All that the layout of the state depends on."""
        shard = (Shards.of(name, param), local(param).shape) if is_dtensor(param) else None
        return route, param.shape, param.stride(), param.dtype, param.device.type, shard, self._reads_names and name

    def fill(self, name: str, route: Route, param: Tensor, state: dict[str, Any]) -> None:
        """Give `state` the entries that it lacks."""
        filled = {key for key, entry in state.items() if _has_values(entry, param.device)}
        if not filled or not filled >= self.kept(name, route, param).keys():
            state.update({key: entry for key, entry in self.fresh(name, route, param).items() if key not in filled})

    def fit(self, name: str, route: Route, param: Tensor, state: dict[str, Any], to_device: bool) -> None:
        """Make the entries follow the parameter."""
        every, device = self.kept(name, route, param), self.device_of(param)
        kept = {key: own for key, own in every.items() if not is_with_owner(state, key, own, param)}
        for key in every.keys() - kept.keys():
            state[key] = _writable(state[key].to(device if to_device else state[key].device, every[key].spec.dtype))
        for key, own in kept.items():
            state[key] = as_entry(state[key], own)
            _check(
                state[key],
                own.value_shape if isinstance(state[key], Tensor) and holds_values(own.spec, state[key]) else own.shape,
                f"The state {key!r} of {name!r}",
                "If the parameter changed shape, delete its state.",
            )
        for key, own in kept.items():
            if holds_values(own.spec, state[key]):
                state |= _encoded_anew(key, state[key], every, name, param)
        for key, own in kept.items():
            state[key] = fitted(state[key], own.spec, name, param, device if to_device else state[key].device)
        for key in (state.keys() & self._keys) - every.keys():
            del state[key]

    def foreign_keys(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key not in self._keys]

    def fill_shared(self, shared: MutableMapping[str, Entries], device: torch.device) -> None:
        for stage, name, fresh in self._initial_shared(device):
            if name not in shared.setdefault(stage, {}) or not _has_values(shared[stage][name], device):
                shared[stage][name] = fresh

    def fit_shared(self, shared: MutableMapping[str, Entries], device: torch.device) -> None:
        for stage, name, fresh in self._initial_shared(device):
            _check(shared[stage][name], fresh.shape, f"The state {name!r} of {stage}", "Delete it to start it afresh.")
            shared[stage][name] = _writable(moved(shared[stage][name], fresh.device).to(fresh.dtype))

    def _initial_shared(self, device: torch.device) -> list[tuple[str, str, Tensor]]:
        states = {placed.name: placed.initial_shared(device) for placed in self._resolved.stages}
        states[CHAIN] = initial_counts(self._resolved.draws, device)
        return [(stage, *item) for stage, entries in states.items() for item in entries.items()]


def is_with_owner(state: dict[str, Any], key: str, own: KeptEntry, param: Tensor) -> bool:
    """Whether the entry is whole on one rank, and empty on the others."""
    if OWNER not in state or not is_dtensor(param) or not can_stay_with_owner(own.spec, own.shape):
        return False
    return type(state[key]) is Tensor and state[key].shape in (own.shape, (0,))


def as_entry(value: Any, own: KeptEntry) -> Any:
    """torch lets a count be a Python number. Anything else stays as it is, for the checks that follow."""
    if own.shape or not isinstance(value, int | float) or isinstance(value, bool):
        return value
    if not own.spec.dtype.is_floating_point and not (abs(value) < 2**62 and value == int(value)):
        return value
    return torch.tensor(value, dtype=own.spec.dtype, device=HOST)


def fitted(entry: Tensor, spec: EntrySpec, name: str, param: Tensor, device: torch.device) -> Tensor:
    """`entry` in its spec's dtype, and sharded like the parameter. It is copied only if something differs."""
    entry, shards = unwrapped(entry), Shards.of(name, param)
    if spec.is_per_block and shards and shards.cuts_rows:  # Each rank has blocks of its own.
        return _writable(entry.to(device, spec.dtype))
    if own := shards and shards.of_entry(spec.dims, entry.shape):
        return _writable(own.distribute(entry.to(spec.dtype)).to(device))
    return _writable(whole(entry).to(device, spec.dtype))


def encoded_on_shards(shards: Shards | None, codec: Codec, value: Tensor) -> tuple[Tensor, Entries]:
    """Blocks are those of this rank's shard."""
    if shards and value.shape != shards.shape:  # It lies in a subspace, and its blocks are those of the whole.
        return encoded_in_pieces(codec, whole(value))
    if not shards or not codec.block:
        return encoded_in_pieces(codec, value)
    codes, extras = encoded_in_pieces(codec, local(shards.distribute(value)))

    def by_rows(part: Tensor, size: int) -> Tensor:
        rows = shards.of_entry(((0,), ()), shape_of_blocks(shards.shape, size))
        return rows.join(part) if rows and value.ndim > 1 and not shards.cuts_rows else part

    extras = {name: by_rows(each, codec.block) for name, each in extras.items()}
    return by_rows(codes, 2) if codec.packs else shards.join(codes), extras


def unpacked_on_shards(pairs: Tensor, shape: Shape) -> Tensor:
    """From packed codes that are whole, or sharded by rows."""
    if (shards := Shards.of("", pairs)) is None:
        return unpacked(pairs, torch.empty(shape, device="meta"))
    return replace(shards, shape=shape).join(unpacked_on_shards(local(pairs), (len(local(pairs)), *shape[1:])))


def decoded_on_shards(codec: Codec, codes: Tensor, extras: Entries) -> Tensor:
    """`codes` are not packed."""
    if not codec.block or (shards := Shards.of("", codes)) is None:
        return codec.decode(codes, **extras)
    return shards.join(codec.decode(local(codes), **{name: local(each) for name, each in extras.items()}))


def stored_form(key: str, value: Tensor, kept: dict[str, KeptEntry], name: str, param: Tensor) -> Entries:
    """By key: what the state holds for one entry's numbers, with its extras and a fresh count for the noise."""
    keys, coding = kept_by(kept[key].placed, kept)
    encoder = partial(encoded_on_shards, Shards.of(name, param))
    stored = coding.encode({kept[key].name: value}, as_real(unwrapped(param.detach())), name, encoder)
    return {keys[entry]: tensor for entry, tensor in stored.items()}


def kept_by(placed: PlacedStage, kept: dict[str, KeptEntry]) -> tuple[dict[str, str], Coding]:
    """The key of each of one stage's entries, and how they are stored."""
    keys = {own.name: key for key, own in kept.items() if own.placed is placed}
    return keys, Coding(placed.stage.codec, {name: kept[key].spec for name, key in keys.items()})


def _encoded_anew(key: str, value: Tensor, kept: dict[str, KeptEntry], name: str, param: Tensor) -> Entries:
    """For numbers that the user has put in an encoded entry's place."""
    spec = kept[key].spec._replace(dtype=working_dtype(param.dtype.to_real()))
    if spec.is_per_block:
        spec = spec._replace(dims=full_dims(value.ndim), is_packed=False)
    stored = stored_form(key, fitted(value, spec, name, param, value.device), kept, name, param)
    return {key: entry for key, entry in stored.items() if kept[key].name != NOISE_COUNT}


def _writable(entry: Tensor) -> Tensor:
    """A tensor that was made under `inference_mode` cannot be written outside it."""
    return entry.clone() if entry.is_inference() or is_lazy(entry) else entry


def _has_values(entry: Any, device: torch.device) -> bool:
    return not (isinstance(entry, Tensor) and entry.is_meta) or device.type == "meta"


def _check(entry: Any, shape: Shape, description: str, advice: str) -> None:
    if not isinstance(entry, Tensor) or entry.shape != shape or entry.layout != torch.strided:
        found = (
            f"{entry.layout} {tuple(entry.shape)}".removeprefix("torch.strided ")
            if isinstance(entry, Tensor)
            else repr(entry)
        )
        raise ValueError(f"{description} must be a dense tensor of shape {tuple(shape)}, but is {found}. {advice}")
    require_memory(entry, description)
