"""Codecs: how a stage's element-wise state is stored, if not as its rules see it."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from gradtx.core.axes import Shape
from gradtx.core.blocks import map_blocks, packed, shape_of_blocks, unpacked
from gradtx.core.devices import HOST
from gradtx.core.limits import MOST_BLOCK, check_count
from gradtx.core.messages import brief
from gradtx.core.numerics import element_index
from gradtx.core.rules import Entries, signature_keywords

# The entry that a stage gains if its codec takes noise.
NOISE_COUNT = "rounding_step"
_KEY_SHIFT = 32


class Codec:
    """A storage format for state that has its parameter's shape, such as Adam's moments.

    Rules always see the decoded values. `encode` and `decode` are compiled into the step's kernels.

    Args:
        encode: `(value) -> stored`, of the same shape and any dtype. It may return `(stored, extras)`, where `extras`
            is a dict of more tensors, such as scales, which are kept as `<entry>_<name>`. If it takes the keyword
            `noise`, it gets whole numbers from 0 to 65,535, evenly spread, for stochastic rounding. They depend only
            on a count in the state and on the element's position, so a resume is exact. For the initial state
            it is None.
        decode: `(stored, **extras) -> value`. Where there are extras, masked elements are decoded and encoded again.
        block: Call both functions on one block at a time: a vector of up to this many elements. `value.amax()` is then
            the block's maximum, and each extra is one number. A block ends where its row does, and a row is one index
            of dimension 0. The state of a parameter with no dimensions is not encoded.
        suits: `(shape) -> bool`. State is encoded only for parameters whose shape it accepts. The default accepts all.
        wider: The codec for entries whose `min_state_bits` are more than this one stores. By default such entries are
            not encoded.
        packs: Store two codes in each byte. `encode` must give int8 codes from -8 to 7, and `block` must be even.
        encode_signed: Takes the place of `encode` for entries that can be negative, such as momentum. It must store the
            same dtypes and extras. gradtx finds those entries by running the stage's rules on a few numbers.

    Attributes:
        encode: Encodes a whole tensor, also if there are blocks.
        decode: Decodes one.

    >>> def encode(block):
    ...     scale = (block.abs().amax() / 127).clamp(min=1e-30)
    ...     return (block / scale).round().to(torch.int8), {"scale": scale}
    >>> absmax = gx.Codec(encode, lambda codes, *, scale: codes * scale, block=32)
    >>> tx = gx.map_stages(gx.trace(), lambda stage: stage.replace(codec=absmax))
    >>> state = tx.init(torch.ones(3, 64))["trace"]["params"]["param"]
    >>> state["momentum_buffer"].dtype, state["momentum_buffer_scale"].shape
    (torch.int8, torch.Size([3, 2]))
    """

    # A codec that was pickled in format 1 may lack these.
    block: int | None = None
    suits: Callable[[Shape], bool] | None = None
    wider: "Codec | None" = None
    signed: "Codec | None" = None
    packs = False

    def __init__(
        self,
        encode: Callable[..., Tensor | tuple[Tensor, Entries]],
        decode: Callable[..., Tensor],
        block: int | None = None,
        *,
        suits: Callable[[Shape], bool] | None = None,
        wider: "Codec | None" = None,
        packs: bool = False,
        encode_signed: Callable[..., Tensor | tuple[Tensor, Entries]] | None = None,
    ) -> None:
        if not callable(encode) or not callable(decode):
            raise TypeError(f"A codec takes two functions, but got {brief(encode)} and {brief(decode)}.")
        if not (suits is None or callable(suits)) or not isinstance(wider, Codec | None):
            raise TypeError(
                f"suits must be a function and wider a Codec, but they are {brief(suits)} and {brief(wider)}."
            )
        if block is not None:
            check_count("block", block, 1, MOST_BLOCK)
        self.block, self.suits, self.wider = block and int(block), suits, wider
        self.encode = partial(_encode_blocks, encode, self.block) if self.block else encode
        self.decode = partial(_decode_blocks, decode, self.block) if self.block else decode
        try:
            required, optional, _ = signature_keywords(encode, ("value",))
        except ValueError:  # A built-in function, such as `Tensor.half`, has no signature.
            required = optional = ()
        self.takes_noise, self.packs = "noise" in required + optional, bool(packs)
        if wider and wider.packs:
            raise ValueError(f"wider must store at least 8 bits, but {wider!r} packs its codes into 4.")
        if packs:
            self._check_packing(encode)
        if encode_signed is not None:
            self.signed = Codec(encode_signed, decode, block, suits=suits, wider=wider, packs=packs)
            if self.signed.takes_noise != self.takes_noise:
                raise ValueError(f"{_name(encode)} and {_name(encode_signed)} must both take noise, or neither.")

    def _check_packing(self, encode: Callable[..., Any]) -> None:
        if not self.block or self.block % 2:
            raise ValueError(f"packs=True needs an even block, but block is {self.block}.")
        probe = torch.linspace(-1, 1, self.block, dtype=torch.float32, device=HOST)
        codes, _ = _checked(encode, encode(probe, **{"noise": None} if self.takes_noise else {}), probe)
        if codes.dtype != torch.int8 or codes.min() < -8 or codes.max() > 7:
            raise ValueError(f"packs=True needs int8 codes from -8 to 7, but {_name(encode)} gives {brief(codes)}.")

    def __repr__(self) -> str:
        given: list[Any] = [self.encode, self.decode]
        names = [_name(function.args[0] if self.block else function) for function in given]
        return f"Codec({', '.join(names)}{f', block={self.block}' if self.block else ''})"


def is_suited(codec: Codec, shape: Shape) -> bool:
    """Whether it stores the entries of such a parameter. The others' stay as they are."""
    return (bool(shape) or not codec.block) and (codec.suits is None or codec.suits(shape))


def encoded(codec: Codec, value: Tensor, count: Tensor | None = None, salt: int = 0) -> tuple[Tensor, Entries]:
    """The stored tensor and the extras."""
    if not codec.block and not value.numel():
        # Reductions such as `amax` refuse an empty tensor, and only the dtypes matter.
        stored, extras = encoded(codec, value.new_zeros([max(1, size) for size in value.shape]))
        return stored.new_empty(value.shape), extras
    return encoded_elements(codec, value, count, salt)


def encoded_elements(codec: Codec, value: Tensor, count: Tensor | None, salt: int) -> tuple[Tensor, Entries]:
    """The same for a tensor that has elements. It reads no size, so one trace serves all shapes."""
    options = {"noise": None if count is None else rounding_noise(value, count, salt)} if codec.takes_noise else {}
    codes, extras = _checked(codec, codec.encode(value, **options), value)
    return packed(codes) if codec.packs else codes, extras


def decoded(codec: Codec, stored: Tensor, extras: Entries, like: Tensor) -> Tensor:
    """`like` has the value's shape, which packed codes do not tell."""
    return codec.decode(unpacked(stored, like) if codec.packs else stored, **extras)


def stored_shape(codec: Codec | None, shape: Shape) -> Shape:
    return shape_of_blocks(shape, 2) if codec and codec.packs else shape


def has_shape(tensor: Tensor, like: Tensor) -> bool:
    """The compiler knows this function, so the check does not count as a codec's use of sizes."""
    if has_torch_function((tensor, like)):
        is_same: bool = handle_torch_function(has_shape, (tensor, like), tensor, like)
        return is_same
    return tensor.shape == like.shape


def _checked(source: object, returned: Any, value: Tensor) -> tuple[Tensor, Entries]:
    stored, extras = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if not isinstance(extras, Mapping) or not all(isinstance(each, Tensor) for each in (stored, *extras.values())):
        raise TypeError(f"{_name(source)} must encode to a tensor, or to a tensor and a dict of tensors.")
    if not has_shape(stored, value):
        raise ValueError(
            f"{_name(source)} must keep the shape {tuple(value.shape)}, but encodes to {tuple(stored.shape)}."
        )
    return stored, dict(extras)


def _encode_blocks(
    encode: Callable[..., Any], size: int, value: Tensor, **options: Tensor | None
) -> tuple[Tensor, Entries]:
    def encode_block(vectors: Entries, scalars: Entries) -> "tuple[Tensor, Entries]":
        returned = encode(vectors["value"], **{name: vectors.get(name) for name in options})
        stored, extras = _checked(encode, returned, vectors["value"])
        return stored, {name: _as_scalar(encode, name, each) for name, each in extras.items()}

    noise = {name: each.expand_as(value) for name, each in options.items() if each is not None}
    return map_blocks(encode_block, size, {"value": value, **noise}, {})


def _as_scalar(encode: object, name: str, extra: Tensor) -> Tensor:
    if extra.ndim and not has_shape(extra, extra.new_empty([1] * extra.ndim)):
        raise ValueError(
            f"{_name(encode)} sees one block, so its extra {name!r} must be one number, but has shape "
            f"{tuple(extra.shape)}."
        )
    return extra.reshape(()) if extra.ndim else extra


def _decode_blocks(decode: Callable[..., Tensor], size: int, stored: Tensor, **extras: Tensor) -> Tensor:
    def decode_block(vectors: Entries, scalars: Entries) -> "tuple[Tensor, Entries]":
        return decode(vectors["stored"], **scalars), {}

    return map_blocks(decode_block, size, {"stored": stored}, extras)[0]


def _name(function: object) -> str:
    return getattr(function, "__name__", None) or repr(function)


def extra_name(entry: str, extra: str) -> str:
    return f"{entry}_{extra}"


def first_count(*names: str) -> int:
    """Where a count for `rounding_noise` starts. Its high bits are a key, so that tensors have noise of their own.

    Replicas agree on it, and checkpoints keep it with no further entry.
    """
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=4).digest()) >> 2 << _KEY_SHIFT


def rounding_noise(value: Tensor, count: Tensor, salt: int = 0) -> Tensor:
    """A whole number from 0 to 65,535 for each element."""
    mixed = (element_index(value).int() + 1) * 0x2C9277B5
    # The key chooses the last, odd multiplier, so that all of a kernel's entries share the work before it.
    start = (mixed ^ (mixed >> 15)) * (2 * (count >> _KEY_SHIFT) + 0x5F356495).int()
    # Each element's noise advances by the golden ratio, so its errors cancel far sooner than independent ones.
    return ((start + (((count * 40503 + salt * 27145) & 0xFFFF) << 16).int()) >> 16) & 0xFFFF
