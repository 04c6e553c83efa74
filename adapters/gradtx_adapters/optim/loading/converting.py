"""Brings one parameter's saved entries into the form in which this chain stores them. It knows none by name."""

import torch
from torch import Tensor

from gradtx.core.axes import full_dims
from gradtx.core.blocks import FOUR_BITS, shape_of_blocks
from gradtx.core.codecs import extra_name, stored_shape
from gradtx.core.devices import HOST
from gradtx.core.entries import EntrySpec
from gradtx.core.numerics import working_dtype
from gradtx.core.placing import PlacedStage
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import local, own_part
from gradtx.tensors.subclasses import unwrapped
from gradtx_adapters.optim.entries import as_entry, decoded_on_shards, kept_by, stored_form, unpacked_on_shards
from gradtx_adapters.optim.loading.checkpoint import SavedEntry, SavedState, Target
from gradtx_adapters.optim.loading.committing import LoadedEntry
from gradtx_adapters.optim.loading.mismatches import Mismatches, refusal
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS


class Converter:
    def __init__(self, target: Target, saved: SavedState, mismatches: Mismatches) -> None:
        self._target, self._saved, self._mismatches = target, saved, mismatches
        # After eval() the parameter holds other weights than those that a remainder belongs to.
        self._weights = as_real(unwrapped(target.param.detach()))
        self.dropped: list[str] = []

    def entries(self) -> dict[str, LoadedEntry]:
        """By key, in the chain's order. A stage with an entry that does not fit starts afresh as a whole."""
        kept, stored, weights = self._target.kept, Entries(), self._train_weights()
        by_stage: dict[PlacedStage, list[str]] = {}
        for key in (key for key in kept if key in self._saved.entries):
            by_stage.setdefault(kept[key].placed, []).append(key)
        for keys in by_stage.values():
            forms = [self._stored(key, self._saved.entries[key]) for key in keys]
            if None in forms:
                self.dropped += [self._saved.entries[key].name for key in keys]
            else:  # The saved count for the noise comes last, and so replaces the fresh one.
                stored |= {key: entry for form in forms if form for key, entry in form.items()}
        return {key: self._loaded(key, stored[key]) for key in kept if key in stored} | weights

    def _loaded(self, key: str, tensor: Tensor) -> LoadedEntry:
        own = self._target.kept[key]
        return LoadedEntry(tensor, own.spec, self._target, own.strides)

    def _train_weights(self) -> dict[str, LoadedEntry]:
        name, param, weights = self._target.name, self._target.param, self._saved.train_weights
        if weights is None:
            return {}
        if not self._mismatches.has_shape(weights, f"{TRAIN_WEIGHTS} of {name!r}", param.shape, param.device):
            self.dropped.append(TRAIN_WEIGHTS)
            return {}
        self._check_dtype(TRAIN_WEIGHTS, weights, param.dtype, may_convert=False)
        self._weights = as_real(weights.detach().to(param.dtype))
        spec, strides = (
            EntrySpec(param.dtype, full_dims(param.ndim)),
            torch.empty_like(local(param), device="meta").stride(),
        )
        return {TRAIN_WEIGHTS: LoadedEntry(weights.to(param.dtype), spec, self._target, strides)}

    def _stored(self, key: str, saved: SavedEntry) -> Entries | None:
        """By key: an entry and its extras. None if it does not fit."""
        target, own = self._target, self._target.kept[key]
        tensor, (keys, coding) = as_entry(saved.tensor, own), kept_by(own.placed, target.kept)
        if saved.is_readable and not self._has_shape(key, tensor, stored_shape(saved.codec, own.value_shape)):
            return None
        if not saved.is_readable:
            self._mismatches.misfit(
                f"{key} of {target.name!r} holds {tensor.dtype} codes of shape {tuple(tensor.shape)}, which no codec "
                f"of this chain makes of {own.value_shape}"
            )
            return None
        if not own.spec.is_elementwise or not (own.spec.is_encoded or own.spec.dtype.is_floating_point):
            # A scalar such as a sum of rates is float64 only on a device that has it.
            is_wide = not own.shape and {tensor.dtype, own.spec.dtype} == {torch.float32, torch.float64}
            self._check_dtype(key, tensor, own.spec.dtype, saved.may_convert or is_wide)
            return {key: (tensor.to(HOST) if is_wide else tensor).to(own.spec.dtype)}
        codec, extra_keys = (
            coding.codec_of(own.name),
            {extra: keys[name] for extra, name in coding.extra_keys(own.name).items()},
        )
        is_own_form = (saved.codec, saved.name, tensor.dtype) == (codec, own.name, own.spec.dtype)
        for extra, each in saved.extras.items():
            if saved.codec and saved.codec.block:
                shape = shape_of_blocks(own.value_shape, saved.codec.block)
            else:
                shape = target.kept[keys[extra_name(own.name, extra)]].shape
            if not self._has_shape(f"{key}_{extra}", each, shape):
                return None
            is_own_form = is_own_form and each.dtype == target.kept[extra_keys[extra]].spec.dtype
        if is_own_form and not (own.spec.block and target.has_cut_rows):
            return {key: tensor} | {extra_keys[extra]: each for extra, each in saved.extras.items()}
        if saved.codec is None and not tensor.is_floating_point():
            raise refusal(f"{key} of {target.name!r} is {tensor.dtype} in it, but {own.spec.dtype} here")
        if not saved.may_convert:
            theirs = FOUR_BITS if saved.codec and saved.codec.packs else tensor.dtype
            ours = FOUR_BITS if own.spec.is_packed else own.spec.dtype
            self._mismatches.other_dtype(f"{saved.name} of {target.name!r} is {theirs} in it, but {ours} here")
        if saved.codec and saved.codec.packs:
            tensor = unpacked_on_shards(tensor, own.value_shape)
        value = decoded_on_shards(saved.codec, tensor.detach(), saved.extras) if saved.codec else tensor.detach()
        value = value.to(working_dtype(self._weights.dtype))
        if saved.name != own.name:
            value = self._as_other_remainder(own.placed, saved.name, own.name, value)
        stored = stored_form(key, value, target.kept, target.name, target.param)
        return {key: entry.to(target.kept[key].spec.dtype) for key, entry in stored.items()}

    def _as_other_remainder(self, placed: PlacedStage, old: str, new: str, value: Tensor) -> Tensor:
        remainders, shards = {each.entry: each for each in placed.stage.remainders}, self._target.shards
        weights, part = (own_part(each, shards).to(self._target.device) for each in (self._weights, value))
        part = remainders[new].write(remainders[old].read(part, weights, weights.dtype), weights, weights.dtype)
        return shards.join(part) if shards else part

    def _has_shape(self, key: str, entry: object, shape: tuple[int, ...]) -> bool:
        return self._mismatches.has_shape(entry, f"{key} of {self._target.name!r}", shape, self._target.param.device)

    def _check_dtype(self, key: str, entry: Tensor, dtype: torch.dtype, may_convert: bool) -> None:
        reason = f"{key} of {self._target.name!r} is {entry.dtype} in it, but {dtype} here"
        if (entry.is_floating_point(), entry.is_complex()) != (dtype.is_floating_point, dtype.is_complex):
            raise refusal(reason)
        if entry.dtype != dtype and not may_convert:
            self._mismatches.other_dtype(reason)
