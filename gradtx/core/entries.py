"""The one description of a state entry. Gates, codecs, shards, checkpoints and the compiler all read it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.axes import DimAxes, Shape
from gradtx.core.codecs import NOISE_COUNT, Codec, decoded, encoded, extra_name, first_count
from gradtx.core.messages import brief
from gradtx.core.numerics import working_dtype
from gradtx.core.rules import Entries

_PIECE = 1 << 20  # Elements.

# Gives the stored tensor and the extras, with no noise.
Encoder: TypeAlias = Callable[[Codec, Tensor], tuple[Tensor, Entries]]


class EntrySpec(NamedTuple):
    dtype: torch.dtype  # As it is stored.
    dims: DimAxes | None  # The parameter's axes that it runs along. None if it is opaque: not made of them, in order.
    is_elementwise: bool = False  # Each element belongs to one of the parameter's, so an element gate holds it.
    is_encoded: bool = False  # By the stage's codec, or by a wider one.
    extras: tuple[str, ...] = ()  # The names of what the codec stores beside it.
    belongs_to_codec: bool = False  # It is such an extra, or the count for the noise. No rule sees it.
    is_optional: bool = False  # A checkpoint may lack it, and it then starts afresh.
    block: int = 0  # The size of its codec's blocks, if that has any.
    # How many steps wider than by the stage's codec it is stored, for `min_state_bits`. It keeps that codec's extras,
    # unused, since only through them can a distributed checkpoint that has the narrow form be read.
    widened: int = 0
    idle_extras: tuple[str, ...] = ()
    is_idle: bool = False  # It is such an unused extra.
    stored_as: torch.dtype | None = None  # Under a codec, the dtype that it should have.
    narrowest: torch.dtype | None = None  # The one that the stage's own codec gives.
    is_packed: bool = False  # It has a byte for each two elements of a row.
    is_signed: bool = False  # It can be negative. That is known only under a codec with `encode_signed`.

    @property
    def is_per_block(self) -> bool:
        """Whether it is an extra with a number for each block, or is packed. Its `dims` then name the rows alone."""
        return (self.belongs_to_codec or self.is_packed) and bool(self.block)


EntrySpecs: TypeAlias = Mapping[str, EntrySpec]  # Of one stage, for one parameter.


def encoded_in_pieces(codec: Codec, value: Tensor) -> tuple[Tensor, Entries]:
    """Where blocks allow it, so that making or loading the state takes few temporaries."""
    if not codec.block or value.numel() <= _PIECE or value.is_meta:
        return encoded(codec, value)
    length = _PIECE // value[0].numel() if value.ndim > 1 else _PIECE // codec.block * codec.block
    pieces = [encoded(codec, piece) for piece in value.split(max(1, length))]
    extras = {name: torch.cat([each[name] for _, each in pieces]) for name in pieces[0][1]}
    return torch.cat([codes for codes, _ in pieces]), extras


class Coding(NamedTuple):
    """How one stage's entries for one parameter are stored."""

    codec: Codec | None
    specs: EntrySpecs
    shape_in_subspace: Callable[[Shape], Shape] | None = None

    def codec_of(self, name: str) -> Codec | None:
        """None if the entry is not encoded."""
        if self.codec is None or not self.specs[name].is_encoded:
            return None
        codec: Codec | None = self.codec
        for _ in range(self.specs[name].widened):
            codec = codec and codec.wider
        return codec.signed if codec and self.specs[name].is_signed else codec

    def is_shown(self, name: str) -> bool:
        """To the rules."""
        return self.codec is None or not self.specs[name].belongs_to_codec

    def extra_keys(self, name: str) -> dict[str, str]:
        """For each extra of an entry, the entry that holds it."""
        return {extra: extra_name(name, extra) for extra in self.specs[name].extras}

    def decode(self, stored: Entries, param: Tensor) -> Entries:
        """Outside a step. Inside one, the engine does it through its hooks."""
        entries = {name: entry for name, entry in stored.items() if self.is_shown(name)}
        for name, entry in entries.items():
            if codec := self.codec_of(name):
                extras = {extra: stored[key] for extra, key in self.extra_keys(name).items()}
                entries[name] = decoded(codec, entry, extras, param).to(working_dtype(param.dtype))
        return entries

    def encode(
        self, entries: Entries, like: Tensor, param_name: str = "", encoder: Encoder = encoded_in_pieces
    ) -> Entries:
        """The stored form of some entries, outside a step. The count for the noise is the initial one."""
        names = [name for name in entries if self.codec and (self.specs[name].is_encoded or self.specs[name].widened)]
        if self.codec is None or not names:
            return entries
        stored = dict(entries)
        added: Entries = {}
        for name in names:
            if not entries[name].is_floating_point():
                raise ValueError(f"its entry {name!r} could not be told from one that {brief(self.codec)} has encoded.")
            idle = encoder(self.codec, entries[name])[1] if self.specs[name].idle_extras else {}
            extras = {extra: torch.zeros_like(tensor) for extra, tensor in idle.items()}
            if codec := self.codec_of(name):
                stored[name], used = encoder(codec, entries[name])
                extras |= used
            added |= {extra_name(name, extra): tensor.clone() for extra, tensor in extras.items()}
        if any(codec and codec.takes_noise for codec in (self.codec, *map(self.codec_of, names))):
            added[NOISE_COUNT] = like.new_full((), first_count(param_name, *names), dtype=torch.int64)
        if taken := sorted(added.keys() & stored.keys()):
            raise ValueError(f"{brief(self.codec)} needs the names {taken}, which its entries already have.")
        return stored | added
