"""The one description of a state entry. Gates, codecs, shards, checkpoints and the compiler all read it."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.axes import DimAxes
from gradtx.core.blocks import block_max, per_element
from gradtx.core.codecs import NOISE_COUNT, Codec, encoded, extra_name, first_count
from gradtx.core.rules import Entries

_PIECE = 1 << 20  # Elements: a whole number of blocks.


class EntrySpec(NamedTuple):
    dtype: torch.dtype  # As it is stored.
    dims: DimAxes | None  # The parameter's axes that it runs along. None if it is opaque: not made of them, in order.
    is_elementwise: bool = False  # Each element belongs to one of the parameter's, so an element gate holds it.
    is_encoded: bool = False  # By the stage's codec.
    extras: tuple[str, ...] = ()  # The names of what the codec stores beside it.
    belongs_to_codec: bool = False  # It is such an extra, or the count for the noise. No rule sees it.
    is_optional: bool = False  # A checkpoint may lack it, and it then starts afresh.
    in_blocks: bool = False  # It is an extra with a number for each block. Its `dims` name the rows alone.
    # How many steps wider than by the stage's codec it is stored, for `min_state_bits`. It keeps that codec's extras,
    # unused, since only through them can a distributed checkpoint that has the narrow form be read.
    widened: int = 0
    idle_extras: tuple[str, ...] = ()
    stored_as: torch.dtype | None = None  # Under a codec, the dtype that it should have.
    narrowest: torch.dtype | None = None  # The one that the stage's own codec gives.


EntrySpecs: TypeAlias = Mapping[str, EntrySpec]  # Of one stage, for one parameter.


class Coding(NamedTuple):
    """Turns one stage's entries for one parameter from their stored form into what rules see, and back."""

    codec: Codec | None
    specs: EntrySpecs

    @property
    def in_blocks(self) -> bool:
        return self.codec is not None and any(each.in_blocks for each in self.specs.values())

    def codec_of(self, name: str) -> Codec:
        """Of an entry that is encoded."""
        codec = self.codec
        for _ in range(self.specs[name].widened):
            codec = codec and codec._wider
        assert codec is not None
        return codec

    def decode(self, stored: Entries, dtype: torch.dtype) -> Entries:
        if self.codec is None:
            return dict(stored)
        entries = {name: entry for name, entry in stored.items() if not self.specs[name].belongs_to_codec}
        for name in [name for name in entries if self.specs[name].is_encoded]:
            if missing := [each for each in self.specs[name].extras if extra_name(name, each) not in stored]:
                raise ValueError(f"The state {name!r} lacks its {missing[0]}. Make it with this chain's init.")
            extras = {extra: stored[extra_name(name, extra)] for extra in self.specs[name].extras}
            entries[name] = self.codec_of(name).decode(stored[name], **extras).to(dtype)
        return entries

    def encode(self, new: Entries, decoded: Entries, stored: Entries, mask: Tensor | None) -> Entries:
        """The stored form of the entries that a rule returned. Elements outside `mask` are held."""
        if self.codec is None or not new:
            return new
        entries, count = dict(new), stored.get(NOISE_COUNT) if self.codec.takes_noise else None
        names = [name for name, spec in self.specs.items() if spec.is_encoded]
        for salt, name in enumerate(names):
            if name in new and new[name] is decoded[name]:
                entries[name] = stored[name]
            elif name in new:
                # Extras, such as a scale, must serve the held elements too.
                holds_first = mask is not None and bool(self.specs[name].extras)
                value = _where(mask if holds_first else None, new[name], decoded[name])
                codes, extras = encoded(self.codec_of(name), value, count, salt)
                entries[name] = _where(None if holds_first else mask, codes, stored[name])
                entries |= {extra_name(name, extra): tensor for extra, tensor in extras.items()}
        return entries | ({NOISE_COUNT: count + 1} if names and count is not None else {})

    def encode_initial(self, entries: Entries, like: Tensor, param_name: str = "") -> Entries:
        names = [name for name, spec in self.specs.items() if spec.is_encoded or spec.widened]
        if self.codec is None or not names:
            return entries
        stored = dict(entries)
        added: Entries = {}
        for name in names:
            if not entries[name].is_floating_point():
                raise ValueError(f"its entry {name!r} could not be told from one that {self.codec!r} has encoded.")
            spec, extras = self.specs[name], {}
            if spec.idle_extras:
                extras = encoded(self.codec, torch.empty_like(entries[name], device="meta"))[1]
                extras = {extra: torch.zeros_like(tensor, device=like.device) for extra, tensor in extras.items()}
            if spec.is_encoded:
                stored[name], used = _encoded_in_pieces(self.codec_of(name), entries[name])
                extras |= used
            added |= {extra_name(name, extra): tensor.clone() for extra, tensor in extras.items()}
        if self.codec.takes_noise:
            added[NOISE_COUNT] = like.new_full((), first_count(param_name, *names), dtype=torch.int64)
        if taken := sorted(added.keys() & stored.keys()):
            raise ValueError(f"{self.codec!r} needs the names {taken}, which its entries already have.")
        return stored | added

    def only(self, stored: Entries, names: tuple[str, ...]) -> Entries:
        """These entries, as far as there are such, with all that decoding them takes."""
        found = [name for name in names if name in stored]
        extras = [extra_name(name, extra) for name in found if self.codec for extra in self.specs[name].extras]
        return {name: stored[name] for name in (*found, *extras)}


class DecodedBlocks:
    """One parameter's entries in blocks, while their stage runs: decoded before its rules, and encoded after them.

    So no rule depends on where blocks end, and the compiler fuses the codec even around a rule that it cannot fuse.
    """

    def __init__(self, coding: Coding, stored: Entries, dtype: torch.dtype) -> None:
        self._coding, self._stored = coding, stored
        self.entries = coding.decode(stored, dtype)
        self.specs = {name: coding.specs[name]._replace(is_encoded=False) for name in self.entries}
        self._gates: dict[str, list[tuple[Tensor | None, Tensor | None]]] = {}

    def change(self, entries: Entries, is_open: Tensor | None, mask: Tensor | None) -> None:
        """Take the entries after a rule, in which the step's gate and the element gate have held what they hold."""
        for name in [name for name, entry in entries.items() if entry is not self.entries[name]]:
            self._gates.setdefault(name, []).append((is_open, mask))
        self.entries = entries

    def encode(self) -> Entries:
        """A block in which every element was held keeps its bits."""
        old = self._stored
        names = [name for name, spec in self._coding.specs.items() if spec.is_encoded]
        stored = old | {name: entry for name, entry in self.entries.items() if name not in names}
        for salt, name in enumerate(names):
            if name not in self._gates:
                continue
            codes, extras = encoded(self._coding.codec_of(name), self.entries[name], old[NOISE_COUNT], salt)
            for is_open, mask in self._gates[name]:
                touched = None if mask is None or not extras else block_max(mask.int()) != 0
                elements = mask if touched is None else per_element(touched, codes)
                stored[name] = _where(is_open, _where(elements, codes, stored[name]), stored[name])
                for key, extra in ((extra_name(name, each), extra) for each, extra in extras.items()):
                    stored[key] = _where(is_open, _where(touched, extra, stored[key]), stored[key])
                stored[NOISE_COUNT] = _where(is_open, old[NOISE_COUNT] + 1, stored[NOISE_COUNT])
        return stored


def _where(condition: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    return new if condition is None else torch.where(condition, new, old)


def _encoded_in_pieces(codec: Codec, value: Tensor) -> tuple[Tensor, Entries]:
    """Where blocks allow it, so that making or loading the state takes few temporaries."""
    if not codec._in_blocks or value.numel() <= _PIECE:
        return encoded(codec, value)
    pieces = [encoded(codec, piece) for piece in value.split(max(1, _PIECE // value[0].numel()))]
    extras = {name: torch.cat([each[name] for _, each in pieces]) for name in pieces[0][1]}
    return torch.cat([codes for codes, _ in pieces]), extras
