"""A stage's entries for one parameter while the stage runs: decoded before its rules, and encoded after them.

Each codec's function runs as a rule of its own. So no other rule sees codes, and the compiler fuses a codec even around
a rule that it cannot fuse.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from gradtx.core.axes import Shape
from gradtx.core.blocks import map_blocks, packed, unpacked
from gradtx.core.codecs import NOISE_COUNT, Codec, decoded, encoded_elements, extra_name
from gradtx.core.entries import Coding
from gradtx.core.invocation import Invocation, Result
from gradtx.core.numerics import working_dtype
from gradtx.core.rules import Entries, Output, each_tensor

Hold = Callable[[Tensor, Tensor, Tensor], Tensor]  # As `StepHooks.hold`.


class DecodedEntries:
    def __init__(
        self,
        stage: str,
        coding: Coding,
        stored: Entries,
        param: Tensor,
        invoke: Callable[[Invocation], Result],
        only: Collection[str] | None = None,
    ) -> None:
        self._stage, self._coding, self._stored, self._invoke = stage, coding, stored, invoke
        self._dtype = working_dtype(param.dtype)
        names = [name for name in stored if coding.is_shown(name) and (only is None or name in only)]
        self.entries = {name: self._decoded(name, param) for name in names}
        self._gates: dict[str, list[tuple[Tensor | None, Tensor | None]]] = {}

    def change(self, entries: Entries, is_open: Tensor | None, mask: Tensor | None) -> None:
        """Take the entries after a rule, in which the step's gate and the element gate have held what they hold."""
        for name in [name for name, entry in entries.items() if entry is not self.entries[name]]:
            self._gates.setdefault(name, []).append((is_open, mask))
        self.entries = entries

    def encode(self, hold: Hold) -> Entries:
        """What was held keeps its bits, unless it shares an extra with an element that has changed."""
        old, coding = self._stored, self._coding
        found = {name: coding.codec_of(name) for name in self.entries}
        codecs = {name: each for name, each in found.items() if each is not None}
        stored = old | {name: entry for name, entry in self.entries.items() if name not in codecs}
        for salt, (name, codec) in enumerate(codecs.items()):
            if name not in self._gates:
                continue
            value, count = self.entries[name], {NOISE_COUNT: old[NOISE_COUNT]} if codec.takes_noise else {}
            keywords = {"codec": codec, "entry": name, "salt": salt, "dtype": self._dtype}
            state, tensors = self._stored_form(name) | count, (value, value)
            has_blocks = bool(coding.specs[name].block)
            rule = _encode if coding.specs[name].dims is not None else _encode_opaque
            new = self._invoke(Invocation(self._stage, rule, value.device, state, tensors, keywords, has_blocks))
            for is_open, mask in self._gates[name]:
                masks = self._masks(name, codec, mask)
                for key, entry in (new.state | {key: each + 1 for key, each in count.items()}).items():
                    if key == name and key in masks and codec.packs:
                        entry = packed(hold(masks[key], unpacked(entry, value), unpacked(stored[key], value)))
                    elif key in masks:
                        entry = hold(masks[key], entry, stored[key])
                    stored[key] = entry if is_open is None else hold(is_open, entry, stored[key])
        return stored

    def _decoded(self, name: str, param: Tensor) -> Tensor:
        if (codec := self._coding.codec_of(name)) is None:
            return self._stored[name]
        like = torch.empty_like(param, dtype=self._dtype)  # Only its shape and its dtype count.
        state, spec = self._stored_form(name), self._coding.specs[name]
        keywords: dict[str, Any] = {"codec": codec, "entry": name}
        rule = _decode if spec.dims is not None else _decode_opaque
        if rule is _decode_opaque:
            keywords["shape_of"] = self._coding.shape_in_subspace
        result = self._invoke(
            Invocation(self._stage, rule, param.device, state, (like, like), keywords, bool(spec.block))
        )
        value = result.update if rule is _decode else result.offers["value"]
        assert value is not None
        return value

    def _stored_form(self, name: str) -> Entries:
        return {key: self._stored[key] for key in (name, *self._coding.extra_keys(name).values())}

    def _masks(self, name: str, codec: Codec, mask: Tensor | None) -> Entries:
        """Where the codes and the extras may change. What has no mask changes everywhere."""
        extras = self._coding.extra_keys(name).values()
        if mask is None or (extras and not codec.block):
            return {}
        if not extras or not codec.block:
            return {name: mask}
        elements, blocks = map_blocks(_is_any_open, codec.block, {"mask": mask}, {})
        return {name: elements} | dict.fromkeys(extras, blocks["is_open"])


@each_tensor()
def _decode(state: Entries, grad: Tensor, param: Tensor, *, codec: Codec, entry: str) -> Output:
    extras = {key.removeprefix(extra_name(entry, "")): each for key, each in state.items() if key != entry}
    return Output(decoded(codec, state[entry], extras, grad))


@each_tensor(offers=["value"], in_buckets=True)
def _decode_opaque(
    state: Entries, grad: Tensor, param: Tensor, *, codec: Codec, entry: str, shape_of: Callable[[Shape], Shape]
) -> Output:
    """For an entry in a subspace."""
    like = grad.new_empty(()).expand(shape_of(tuple(grad.shape)))
    value = _decode.function(state, like, like, codec=codec, entry=entry).update
    return Output(values={"value": value.to(grad.dtype)})


@each_tensor()
def _encode(
    state: Entries, grad: Tensor, param: Tensor, *, codec: Codec, entry: str, salt: int, dtype: torch.dtype
) -> Output:
    """`grad` is the value."""
    codes, extras = encoded_elements(codec, grad.to(dtype), state.get(NOISE_COUNT), salt)
    return Output(state={entry: codes} | {extra_name(entry, extra): each for extra, each in extras.items()})


_encode_opaque = dataclasses.replace(_encode, in_buckets=True)


def _is_any_open(vectors: Entries, scalars: Entries) -> tuple[Tensor, Entries]:
    is_open = vectors["mask"].any()
    return is_open.expand_as(vectors["mask"]), {"is_open": is_open}
