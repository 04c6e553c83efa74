"""Infers what each state entry is, by running `init` on stand-ins for the parameter.

An entry's shape alone cannot tell: a square weight's factor `G @ G.T` has the weight's shape. On a stand-in whose sizes
all differ, it has not.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.axes import STAND_IN_SIZES, DimAxes, Shape, full_dims, is_in_order
from gradtx.core.blocks import PACKED
from gradtx.core.codecs import NOISE_COUNT, Codec, encoded, extra_name, is_suited, stored_shape
from gradtx.core.entries import EntrySpec
from gradtx.core.messages import brief
from gradtx.core.numerics import working_dtype
from gradtx.core.rules import Entries

Outline: TypeAlias = tuple[tuple[str, Shape, torch.dtype], ...]  # Entries, without their values.


class _Found(NamedTuple):
    dims: DimAxes | None
    is_elementwise: bool
    dtype: torch.dtype | None  # As it was made, before any encoding. None if no stand-in showed the entry.


class StandIns:
    """What a function makes of stand-ins. They lie on the meta device, so this takes no memory and no random number."""

    def __init__(self, make: Callable[[Tensor], Entries]) -> None:
        self._make = make
        self.made = functools.lru_cache(maxsize=256)(self._made)

    def _made(self, sizes: Shape, dtype: torch.dtype) -> dict[str, tuple[Shape, torch.dtype]]:
        try:
            with torch.device("meta"):
                entries = self._make(torch.empty(sizes, dtype=dtype))
        except Exception:  # The user's function may need real values, or refuse these sizes.
            return {}
        return {name: (tuple(entry.shape), entry.dtype) for name, entry in entries.items()}

    def find(self, name: str, entry_shape: Shape, shape: Shape, dtype: torch.dtype) -> _Found:
        """What the entry `name` is for a parameter of `shape`, by the first stand-in that accounts for its shape."""
        for sizes in _stand_in_sizes(shape):
            made_shape, made_dtype = self.made(sizes, dtype).get(name, (None, None))
            if made_shape == sizes and entry_shape == shape:
                return _Found(full_dims(len(shape)), True, made_dtype)
            if made_shape is None or len(made_shape) != len(entry_shape):
                continue
            real = dict(zip(sizes, shape or (1,), strict=True))
            if tuple(real.get(size, size) for size in made_shape) == entry_shape:
                dims = tuple((sizes.index(size),) if size in sizes and shape else () for size in made_shape)
                is_made_of_axes = all(size in sizes or size == 1 for size in made_shape) and is_in_order(dims)
                return _Found(dims if is_made_of_axes else None, False, made_dtype)
        # Only the shape is left to go by.
        if entry_shape == shape:
            return _Found(full_dims(len(shape)), True, None)
        return _Found(None if entry_shape else (), False, None)


def _stand_in_sizes(shape: Shape) -> Iterator[Shape]:
    """First sizes that serve every parameter of this rank, and then, for an `init` that looks at sizes, nearby ones."""
    if len(shape) <= len(STAND_IN_SIZES):
        yield STAND_IN_SIZES[: max(1, len(shape))]
    nearby: list[int] = []
    for size in shape:
        candidates = itertools.chain(range(size - 1, 1, -1), itertools.count(max(2, size + 1)))
        nearby.append(next(each for each in candidates if each not in nearby and each not in shape))
    if nearby:
        yield tuple(nearby)


class Describer:
    """Describes one stage's entries, whether they are encoded yet or not."""

    def __init__(
        self,
        init: Callable[[Tensor], Entries],
        codec: Codec | None,
        unmasked: tuple[str, ...],
        min_bits: Mapping[str, int],
        is_optional: bool,
        signed: Callable[[int], Collection[str]] = lambda ndim: (),  # A stage pickled in format 1 gives none.
    ) -> None:
        self.initial, self._signed = StandIns(init), signed
        self._codec, self._unmasked, self._min_bits, self._is_optional = codec, unmasked, min_bits, is_optional
        self.describe = functools.lru_cache(maxsize=4096)(self._describe)

    def _describe(self, shape: Shape, dtype: torch.dtype, outline: Outline) -> dict[str, EntrySpec]:
        specs, working = {}, working_dtype(dtype)
        codec = self._codec if self._codec and is_suited(self._codec, shape) else None
        stored_as, extras = encoded_form(codec, shape, working) if codec else (None, ())
        shapes = {name: entry_shape for name, entry_shape, _ in outline}
        dtypes = {name: entry_dtype for name, _, entry_dtype in outline}
        codecs_own: dict[str, EntrySpec] = {}
        if codec and (unknown := self._min_bits.keys() - shapes.keys()):
            self._warn_unless_made(unknown, dtype)
        for name, entry_shape, entry_dtype in outline:
            is_packed = (
                codec and codec.packs and entry_dtype == PACKED and self._is_packed(name, entry_shape, shape, dtype)
            )
            value_shape = shape if is_packed else entry_shape
            dims, is_elementwise, made_dtype = self.initial.find(name, value_shape, shape, dtype)
            is_elementwise &= name not in self._unmasked
            is_floating = (made_dtype or entry_dtype).is_floating_point or (not made_dtype and entry_dtype == stored_as)
            specs[name] = EntrySpec(entry_dtype, dims, is_elementwise)
            if codec is None or not is_elementwise or not is_floating:
                continue
            own, widened = _wide_enough(codec, shape, working, self._min_bits.get(name, 0))
            specs[name] = specs[name]._replace(
                dims=_dims_of_blocks(shape) if own and own.packs else dims,
                is_packed=bool(own and own.packs),
                is_encoded=own is not None,
                is_signed=bool(own and own.signed) and name in self._signed(len(shape)),
                extras=encoded_form(own, shape, working)[1] if own else (),
                block=own.block or 0 if own else 0,
                widened=widened,
                idle_extras=extras if widened else (),
                stored_as=encoded_form(own, shape, working)[0] if own else made_dtype or working,
                narrowest=stored_as,
            )
            for each in (each for each in (codec, own) if each):
                for extra in encoded_form(each, shape, working)[1]:
                    if (key := extra_name(name, extra)) in shapes:
                        dims = _dims_of_extra(each, extra, shapes[key], shape, working)
                        codecs_own[key] = EntrySpec(dtypes[key], dims, block=each.block or 0, is_idle=each is not own)
                if each.takes_noise and NOISE_COUNT in shapes:
                    codecs_own[NOISE_COUNT] = EntrySpec(dtypes[NOISE_COUNT], ())
        specs |= {name: spec._replace(belongs_to_codec=True) for name, spec in codecs_own.items()}
        return {name: spec._replace(is_optional=self._is_optional) for name, spec in specs.items()}

    def _is_packed(self, name: str, entry_shape: Shape, shape: Shape, dtype: torch.dtype) -> bool:
        """Whether bytes are codes, and not what `init` made. Their shape may be that of one rank's shard."""
        made = (self.initial.made(sizes, dtype).get(name) for sizes in _stand_in_sizes(shape))
        found = next(filter(None, made), None)
        return found[1] != PACKED if found else entry_shape == stored_shape(self._codec, shape)

    def _warn_unless_made(self, names: set[str], dtype: torch.dtype) -> None:
        """It is no error, since `init` may make an entry only for some parameters."""
        made = {name for rank in range(5) for name in self.initial.made(STAND_IN_SIZES[:rank], dtype)}
        if unknown := sorted(names - made):
            warnings.warn(
                f"min_state_bits names {brief(unknown)}, but init makes the entries {sorted(made)}.", stacklevel=2
            )


def _dims_of_extra(codec: Codec, name: str, extra_shape: Shape, shape: Shape, dtype: torch.dtype) -> DimAxes | None:
    if codec.block:
        return _dims_of_blocks(shape)
    return _extras_of(codec).find(name, extra_shape, shape, dtype).dims


def _dims_of_blocks(shape: Shape) -> DimAxes:
    return ((0,), ()) if len(shape) > 1 else ((),)


@functools.lru_cache(maxsize=256)
def _extras_of(codec: Codec) -> StandIns:
    return StandIns(lambda value: encoded(codec, value)[1])


def _wide_enough(codec: Codec, shape: Shape, dtype: torch.dtype, min_bits: int) -> tuple[Codec | None, int]:
    """The first of a codec and its wider ones that stores so many bits, and how many came before it."""
    found: Codec | None = codec
    steps = 0
    while found and (not is_suited(found, shape) or _bits(found, shape, dtype) < min_bits):
        found, steps = found.wider, steps + 1
    return found, steps


def _bits(codec: Codec, shape: Shape, dtype: torch.dtype) -> int:
    return 4 if codec.packs else 8 * encoded_form(codec, shape, dtype)[0].itemsize


@functools.lru_cache(maxsize=4096)
def encoded_form(codec: Codec, shape: Shape, dtype: torch.dtype) -> tuple[torch.dtype, tuple[str, ...]]:
    """The dtype that the codec stores, and the names of its extras."""
    try:
        with torch.device("meta"):
            stored, extras = encoded(codec, torch.empty(shape, dtype=dtype))
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"{codec!r} fails on a meta tensor of shape {shape}: {error}") from error
    return stored.dtype, tuple(extras)
