"""Tells which codec has stored an entry of one of our checkpoints, so that codes are never read as numbers.

The header lists the encoded entries. For a checkpoint from before that list, dtypes and shapes must tell.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradtx.core.axes import Shape
from gradtx.core.blocks import PACKED, shape_of_blocks
from gradtx.core.codecs import Codec, extra_name, is_suited
from gradtx.core.describing import encoded_form
from gradtx.core.migration import was_narrowed_by_shape
from gradtx.core.numerics import working_dtype
from gradtx.core.tree import as_real
from gradtx.tensors.sharding import local
from gradtx.transforms import formats, precision
from gradtx_adapters.optim.entries import kept_by
from gradtx_adapters.optim.fingerprints import fingerprint, is_same, stores_numbers
from gradtx_adapters.optim.loading.checkpoint import SavedEntry, Target

Branch = tuple[str, ...]
_PLAIN = (torch.float32, torch.float64)


class Unclaimed:
    """One parameter's saved entries that no stage has taken yet."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.saved = saved

    def key_of(self, stage: str, name: str) -> str | None:
        """An entry has its stage's name in its key only if a later stage used the same name."""
        return next((key for key in (f"{stage}.{name}", name) if key in self.saved), None)

    def extra(self, stage: str, name: str, extra: str, *, takes: bool) -> Any:
        key = self.key_of(stage, extra_name(name, extra)) or ""
        return self.saved.pop(key, None) if takes else self.saved.get(key)


class CodecRecognizer:
    def __init__(self, description: dict[str, Any], state: Mapping[Any, Mapping[str, Any]], with_state: int) -> None:
        self._state, self._has_list = state, "encoded" in description
        self._int8_count, self._with_state = description.get("int8", 0), with_state
        # Such a checkpoint has names for keys, where an optimizer's own has positions.
        self._is_distributed = any(isinstance(key, str) for key in state)
        self._listed: dict[tuple[Branch, str, tuple[int, ...]], list[dict[str, Any]]] = defaultdict(list)
        for each in description.get("encoded", ()):
            for shape in each["shapes"]:
                self._listed[tuple(each["branch"]), each["key"], tuple(shape)].append(each)

    def check_nothing_cast(self, params: list[tuple[Target, Branch, Any]]) -> None:
        """A distributed checkpoint copies into the tensors that it is given, in any dtype, and leaves scales out."""
        saved, found = Counter[str](), Counter[str]()
        for target, branch, param_key in params:
            shape = tuple(as_real(target.param.detach()).shape)
            for key, entry in self._state.get(param_key, {}).items():
                dtype = str(getattr(entry, "dtype", None))
                if not self._has_list:  # The codes in a widened entry are whole, with their scales beside them.
                    own = target.kept.get(key)
                    is_widened = own is not None and own.spec.widened and own.spec.narrowest == torch.int8
                    found["torch.int8"] += dtype == "torch.int8" or bool(is_widened)
                elif listed := self._listed.get((branch, key, shape)):
                    own_dtype = next((each for each in listed if each["dtype"] == dtype), listed[0])["dtype"]
                    if own_dtype not in map(str, _PLAIN) and not stores_numbers(listed[0]["codec"]):
                        saved[own_dtype] += 1
                        found[own_dtype] += own_dtype == dtype
        # State that was lost since, or that no parameter takes, is reported later.
        is_whole = sum(bool(self._state.get(key)) for _, _, key in params) >= self._with_state
        if not self._has_list and (is_whole or (self._is_distributed and not found["torch.int8"])):
            saved["torch.int8"] = self._int8_count
        for dtype in saved - found:
            raise ValueError(
                f"The checkpoint cannot be loaded: it was saved with {saved[dtype]} entries in "
                f"{dtype.removeprefix('torch.')}, but now has {found[dtype]}. If it is a distributed one, it has "
                "copied their codes into this optimizer's wider state, which is of no use now. Load it with the "
                "state_dtype and the sharded axes that it was saved with, and convert afterwards."
            )

    def read(
        self, entry: SavedEntry, saved_key: str, branch: Branch, stage: str, left: Unclaimed, key: str, target: Target
    ) -> SavedEntry:
        """`entry`, with its codec and the extras that it takes from `left`. `key` is this chain's for it."""
        own, tensor = target.kept[key], entry.tensor
        if not isinstance(tensor, Tensor):
            return entry
        if was_narrowed_by_shape(own.placed.stage, own.spec, tensor, as_real(target.param.detach())):
            return replace(entry, may_convert=not self._has_list)
        if not own.spec.is_elementwise or not (own.spec.is_encoded or own.spec.dtype.is_floating_point):
            return entry
        own_codecs = [
            each for each in (kept_by(own.placed, target.kept)[1].codec_of(own.name), own.placed.stage.codec) if each
        ]
        shipped = [*precision.CODECS.values(), *[formats.INT8_FRACTION] * bool(own.placed.stage.remainders)]
        is_packed = tensor.dtype == PACKED and bool(own.shape) and tensor.shape == shape_of_blocks(own.value_shape, 2)
        shape = own.value_shape if is_packed else tuple(tensor.shape)
        candidates = [each for each in (*own_codecs, *shipped) if is_suited(each, shape) and shape == own.value_shape]
        if listed := self._listed.get((branch, saved_key, shape)):
            entry = self._by_list(entry, shape, listed, candidates)
        else:
            # Before the list, only gradtx's own codecs had blocks.
            candidates = [each for each in candidates if self._has_list or not each.block or each in shipped]
            entry = self._by_layout(
                entry, [each for each in candidates if each.packs == is_packed], stage, left, key, target
            )
        if entry.codec:
            names = encoded_form(entry.codec, shape, _working(target))[1]
            entry.extras = {extra: left.extra(stage, entry.name, extra, takes=True) for extra in names}
        for extra in (*own.spec.idle_extras, *_unused_scales(entry, stage, left, target, shape)):
            left.extra(stage, entry.name, extra, takes=True)
        entry.may_convert |= entry.codec is not None and entry.codec in own_codecs
        entry.may_convert &= entry.name == own.name
        return entry

    def _by_list(
        self, entry: SavedEntry, shape: Shape, listed: list[dict[str, Any]], candidates: list[Codec]
    ) -> SavedEntry:
        tensor = entry.tensor
        found = next((each for each in listed if each["dtype"] == str(tensor.dtype)), listed[0])
        codec = next((each for each in candidates if is_same(found["codec"], fingerprint(each, len(shape)))), None)
        if found["codec"]["block"] and found["dtype"] in map(str, _PLAIN):  # It was saved decoded, for other shards.
            return replace(entry, may_convert=bool(codec) and codec is candidates[0])
        if codec and encoded_form(codec, shape, working_dtype(tensor.dtype))[0] == tensor.dtype:
            return replace(entry, codec=codec)
        return replace(entry, is_readable=stores_numbers(found["codec"]))

    def _by_layout(
        self, entry: SavedEntry, candidates: list[Codec], stage: str, left: Unclaimed, key: str, target: Target
    ) -> SavedEntry:
        own, tensor = target.kept[key], entry.tensor
        shape, narrow = own.value_shape, own.placed.stage.codec
        # One that was saved before it had `min_state_bits` may have had its codes copied into the wider tensor.
        is_copied = own.spec.widened and not self._has_list and (own.spec.idle_extras or self._is_distributed)
        beside = _small_neighbours(entry, stage, left, target)
        for codec in sorted(candidates, key=lambda each: not (is_copied and each is narrow)):
            dtype, names = encoded_form(codec, shape, _working(target))
            extras = [left.extra(stage, entry.name, extra, takes=False) for extra in names]
            has_extras = all(
                isinstance(each, Tensor) and (not codec.block or each.shape == shape_of_blocks(shape, codec.block))
                for each in extras
            )
            fits = dtype == tensor.dtype or (is_copied and codec is narrow)
            if fits and has_extras and beside <= {*names, *own.spec.idle_extras}:
                return replace(entry, tensor=tensor.to(dtype), codec=codec)
        if tensor.dtype in _PLAIN:  # Where shards cut the rows, it was saved decoded.
            return replace(entry, may_convert=bool(own.spec.block or own.spec.idle_extras) and target.has_cut_rows)
        return replace(entry, is_readable=tensor.is_floating_point() and not beside)


def _unused_scales(entry: SavedEntry, stage: str, left: Unclaimed, target: Target, shape: Shape) -> list[str]:
    """The zeros that stand beside an entry which `min_state_bits` kept wider than 8 or 4 bits."""
    block, ours = formats.INT8.block or 0, {own.name for own in target.kept.values() if not own.spec.belongs_to_codec}
    return [
        extra
        for extra in (encoded_form(formats.INT8, shape, _working(target))[1] if is_suited(formats.INT8, shape) else ())
        if isinstance(saved := left.extra(stage, entry.name, extra, takes=False), Tensor)
        and extra_name(entry.name, extra) not in ours
        and saved.shape == shape_of_blocks(shape, block)
        and not local(saved).any()
    ]


def _small_neighbours(entry: SavedEntry, stage: str, left: Unclaimed, target: Target) -> set[str]:
    """The extras that a codec seems to have stored beside the entry."""
    ours = {own.name for own in target.kept.values() if not own.spec.belongs_to_codec}
    prefix, endings = extra_name(entry.name, ""), set()
    for key, each in left.saved.items() if entry.tensor.dtype not in _PLAIN else ():
        name = key.removeprefix(f"{stage}.")
        if name.startswith(prefix) and name not in ours and getattr(each, "shape", None) != entry.tensor.shape:
            endings.add(name.removeprefix(prefix))
    return {each for each in endings if "_" not in each}  # With one, it may be a longer name's.


def _working(target: Target) -> torch.dtype:
    return working_dtype(target.param.dtype.to_real())
