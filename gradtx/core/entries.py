"""The one description of a state entry. Gates, codecs, shards, checkpoints and the compiler all read it."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.axes import DimAxes
from gradtx.core.codecs import NOISE_COUNT, Codec, encoded, extra_name
from gradtx.core.rules import Entries


class EntrySpec(NamedTuple):
    dtype: torch.dtype  # As it is stored.
    dims: DimAxes | None  # The parameter's axes that it runs along. None if it is opaque: not made of them, in order.
    is_elementwise: bool = False  # Each element belongs to one of the parameter's, so an element gate holds it.
    is_encoded: bool = False  # By the stage's codec.
    extras: tuple[str, ...] = ()  # The names of what the codec stores beside it.
    belongs_to_codec: bool = False  # It is such an extra, or the count for the noise. No rule sees it.
    is_optional: bool = False  # A checkpoint may lack it, and it then starts afresh.


EntrySpecs: TypeAlias = Mapping[str, EntrySpec]  # Of one stage, for one parameter.


class Coding(NamedTuple):
    """Turns one stage's entries for one parameter from their stored form into what rules see, and back."""

    codec: Codec | None
    specs: EntrySpecs

    def decode(self, stored: Entries, dtype: torch.dtype) -> Entries:
        if self.codec is None:
            return dict(stored)
        entries = {name: entry for name, entry in stored.items() if not self.specs[name].belongs_to_codec}
        for name in [name for name in entries if self.specs[name].is_encoded]:
            extras = {extra: stored[extra_name(name, extra)] for extra in self.specs[name].extras}
            entries[name] = self.codec.decode(stored[name], **extras).to(dtype)
        return entries

    def encode(self, new: Entries, decoded: Entries, stored: Entries, mask: Tensor | None) -> Entries:
        """The stored form of the entries that a rule returned. `mask` holds elements before they are encoded."""
        if self.codec is None or not new:
            return new
        entries, count = dict(new), stored.get(NOISE_COUNT) if self.codec.takes_noise else None
        names = [name for name, spec in self.specs.items() if spec.is_encoded]
        for salt, name in enumerate(names):
            if name in new and new[name] is decoded[name]:
                entries[name] = stored[name]
            elif name in new:
                value = new[name] if mask is None else torch.where(mask, new[name], decoded[name])
                entries[name], extras = encoded(self.codec, value, count, salt)
                entries |= {extra_name(name, extra): tensor for extra, tensor in extras.items()}
        return entries | ({NOISE_COUNT: count + 1} if names and count is not None else {})

    def encode_initial(self, entries: Entries, like: Tensor) -> Entries:
        names = [name for name, spec in self.specs.items() if spec.is_encoded]
        if self.codec is None or not names:
            return entries
        stored, added = dict(entries), Entries()
        for name in names:
            if not entries[name].is_floating_point():
                raise ValueError(f"its entry {name!r} could not be told from one that {self.codec!r} has encoded.")
            stored[name], extras = encoded(self.codec, entries[name])
            added |= {extra_name(name, extra): tensor.clone() for extra, tensor in extras.items()}
        if self.codec.takes_noise:
            added[NOISE_COUNT] = like.new_zeros((), dtype=torch.int64)
        if taken := sorted(added.keys() & stored.keys()):
            raise ValueError(f"{self.codec!r} needs the names {taken}, which its entries already have.")
        return stored | added

    def only(self, stored: Entries, names: tuple[str, ...]) -> Entries:
        """These entries, as far as there are such, with all that decoding them takes."""
        found = [name for name in names if name in stored]
        extras = [extra_name(name, extra) for name in found if self.codec for extra in self.specs[name].extras]
        return {name: stored[name] for name in (*found, *extras)}
