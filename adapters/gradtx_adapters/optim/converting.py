"""Brings one parameter's state from the dtypes in which a checkpoint has it into those of this chain."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from gradtx.core.blocks import shape_of_blocks
from gradtx.core.codecs import NOISE_COUNT, extra_name
from gradtx.core.migration import from_narrowest
from gradtx.core.numerics import working_dtype
from gradtx.core.placing import PlacedStage
from gradtx.core.rules import Entries
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import Shards, is_dtensor, local, own_part
from gradtx.transforms import formats, precision
from gradtx_adapters.optim.entries import KeptEntry, encode_like, kept_by
from gradtx_adapters.optim.refusing import check_entry
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS

SCALE = "scale"
# What only a run in 16 bits keeps, to round its weights and its state.
_FOR_ROUNDING = (precision.COMPENSATION.entry, precision.LOW_BITS.entry, precision.TIMES_ROUNDED, NOISE_COUNT)


class Converter:
    def __init__(self, kept: dict[str, KeptEntry], name: str, param: Tensor) -> None:
        self._kept, self._name, self._param = kept, name, as_real(param.detach())
        self._shards = Shards.of(name, param)
        self._stages = list(dict.fromkeys(own.placed for own in kept.values()))

    def for_any_shards(self, state: dict[str, Any]) -> dict[str, Any]:
        """Blocks that depend on the sharding are saved decoded, in float32. The same shards get their codes back."""
        saved = dict(state)
        for key, scale in (pair for placed in self._cut_stages() for pair in self._scale_keys(placed).items()):
            scales = saved.pop(scale)
            saved[key] = saved[key] if self._kept[key].spec.widened else _from_blocks(saved[key], scales)
        return saved

    def for_these_shards(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The inverse. It also takes the blocks of whole tensors."""
        loaded = dict(saved)
        for placed in self._cut_stages():
            keys, scales = kept_by(placed, self._kept)[0], self._scale_keys(placed)
            if scales.keys() <= saved.keys() and keys[NOISE_COUNT] in saved:
                values = {self._kept[key].name: self._value(loaded, key, scale) for key, scale in scales.items()}
                loaded |= self.encoded(placed, values) | {keys[NOISE_COUNT]: saved[keys[NOISE_COUNT]]}
        return loaded

    def widened(self, saved: dict[str, Any], were_widened: Collection[str], is_distributed: bool) -> dict[str, Any]:
        """Decode the entries that were saved before they had `min_state_bits`, and store them wider.

        A distributed checkpoint has already copied their codes into this optimizer's wider tensors.
        """
        loaded = dict(saved)
        for key, own in self._kept.items():
            if not own.spec.widened or not isinstance(entry := saved.get(key), Tensor):
                continue
            keys, coding = kept_by(own.placed, self._kept)
            extras = {each: keys[each] for each in (extra_name(own.name, each) for each in own.spec.idle_extras)}
            is_copied = key not in were_widened and (bool(extras) or is_distributed)
            if not (entry.dtype == own.spec.narrowest or is_copied) or not saved.keys() >= set(extras.values()):
                continue
            codes = self._take(dict(saved), key, self._param.shape).to(own.spec.narrowest)
            if coding.in_blocks:
                value = self._value(saved | {key: codes}, key, *extras.values())
            else:
                stored = {name: saved[at] for name, at in extras.items()} | {own.name: codes}
                value = from_narrowest(coding, own.name, stored, working_dtype(self._param.dtype))
            loaded |= {
                at: each
                for at, each in self.encoded(own.placed, {own.name: value}).items()
                if at in (key, *extras.values())
            }
        return loaded

    def in_these_dtypes(self, saved: dict[str, Any]) -> dict[str, Any]:
        """What it cannot account for stays as it is, for the checks that follow."""
        left, loaded = dict(saved), dict[str, Any]()
        for placed in self._stages:
            (keys, coding), values = kept_by(placed, self._kept), Entries()
            for name in (name for name, spec in coding.specs.items() if not spec.belongs_to_codec):
                spec, key = coding.specs[name], _key_in(left, placed, name)
                if placed.stage.remainders:
                    values |= self._remainder(left, placed, name)
                elif key and spec.is_elementwise and (spec.is_encoded or spec.dtype.is_floating_point):
                    extras = [extra_name(name, each) for each in spec.extras or spec.idle_extras]
                    if coding.codec in (None, *precision.CODECS.values()) or _is_float(left[key], spec.dtype):
                        values[name] = self._value(left, key, _key_in(left, placed, extra_name(name, SCALE)))
                    else:  # A user's codec has stored it.
                        loaded |= {
                            keys[each]: left.pop(at) for each in (name, *extras) if (at := _key_in(left, placed, each))
                        }
                elif key:
                    loaded[keys[name]] = left.pop(key)
            loaded |= self.encoded(placed, values)
            # Starting the noise over would repeat it, which does no harm, but a resume would not be exact.
            if NOISE_COUNT in keys and (key := _key_in(saved, placed, NOISE_COUNT)):
                loaded[keys[NOISE_COUNT]] = saved[key]
        if isinstance(weights := left.get(TRAIN_WEIGHTS), Tensor) and weights.is_floating_point():
            left[TRAIN_WEIGHTS] = weights.to(self._param.dtype)
        # A user's rule may use such a name too. Then it has taken its entry above.
        return loaded | {key: entry for key, entry in left.items() if key.rpartition(".")[2] not in _FOR_ROUNDING}

    def encoded(self, placed: PlacedStage, values: Entries) -> dict[str, Tensor]:
        """Some of a stage's entries as they are stored, by key."""
        keys, coding = kept_by(placed, self._kept)
        coding = coding._replace(specs={name: coding.specs[name] for name in values})
        stored = encode_like(coding, values, self._param, self._name)
        return {keys[name]: entry.to(self._kept[keys[name]].spec.dtype) for name, entry in stored.items()}

    def _cut_stages(self) -> list[PlacedStage]:
        is_cut = self._shards is not None and self._shards.cuts_rows
        return [placed for placed in self._stages if is_cut and kept_by(placed, self._kept)[1].in_blocks]

    def _scale_keys(self, placed: PlacedStage) -> dict[str, str]:
        keys, coding = kept_by(placed, self._kept)
        return {
            keys[name]: keys[extra_name(name, SCALE)]
            for name, spec in coding.specs.items()
            if spec.is_encoded or spec.widened
        }

    def _value(self, saved: dict[str, Any], key: str, scale: str | None) -> Tensor:
        """Take an element-wise entry out of `saved`, decoded."""
        entry = self._take(saved, key, self._param.shape)
        if entry.dtype == torch.int8:
            entry = _from_blocks(
                entry, self._take(saved, scale or extra_name(key, SCALE), shape_of_blocks(entry.shape))
            )
        saved.pop(scale or "", None)  # A widened entry has scales too, which mean nothing.
        return entry.to(working_dtype(self._param.dtype))

    def _remainder(self, saved: dict[str, Any], placed: PlacedStage, name: str) -> Entries:
        remainders = {each.entry: each for each in placed.stage.remainders}
        for source in remainders.values():
            if key := _key_in(saved, placed, source.entry):
                # After eval() the parameter holds other weights than the remainder belongs to.
                swapped = self._take(dict(saved), TRAIN_WEIGHTS, self._param.shape) if TRAIN_WEIGHTS in saved else None
                weight = self._own_part(self._param if swapped is None else swapped)
                part = self._own_part(self._take(saved, key, self._param.shape))
                part = formats.INT8_FRACTION.decode(part) if part.dtype == torch.int8 else part.float()
                if source.entry != name:
                    part = remainders[name].write(source.read(part, weight, weight.dtype), weight, weight.dtype)
                return {name: self._shards.join(part) if self._shards else part}
        return {}

    def _own_part(self, tensor: Tensor) -> Tensor:
        return own_part(tensor, self._shards).to(self._param.device)

    def _take(self, saved: dict[str, Any], key: str, shape: tuple[int, ...]) -> Tensor:
        return check_entry(saved.pop(key, None), f"{key} of {self._name!r}", shape, self._param.device).detach()


def _key_in(saved: dict[str, Any], placed: PlacedStage, name: str) -> str | None:
    """Which stage owns a name depends on the dtypes, since codecs bring entries of their own."""
    return next((key for key in (f"{placed.name}.{name}", name) if key in saved), None)


def _is_float(entry: Any, stored_as: torch.dtype) -> bool:
    return isinstance(entry, Tensor) and entry.dtype in (torch.float32, torch.float64) and entry.dtype != stored_as


def _from_blocks(codes: Tensor, scale: Tensor) -> Tensor:
    value = formats.INT8.decode(local(codes), scale=local(scale))
    return shards.join(value) if is_dtensor(codes) and (shards := Shards.of("", codes)) else value
