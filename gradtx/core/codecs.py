"""Codecs: how a stage's element-wise state is stored, if not as its rules see it."""

import hashlib
from collections.abc import Callable, Mapping

from torch import Tensor

from gradtx.core.axes import Shape
from gradtx.core.blocks import shape_of_blocks
from gradtx.core.numerics import element_index
from gradtx.core.rules import Entries, signature_keywords

# The entry that a stage gains if its codec takes noise.
NOISE_COUNT = "rounding_step"
_KEY_SHIFT = 32


class Codec:
    """A way to store the floating-point state entries that have an element for each of the parameter's.

    Rules, `eval_weights` and watchers see decoded entries. Both functions fuse, as far as a rule's would.

    Args:
        encode: `(value) -> stored`, of the same shape and any dtype. It may return `(stored, extras)`, where `extras`
            is a dict of more tensors, such as scales, which are kept as `<entry>_<name>`. If it takes the keyword
            `noise`, it gets whole numbers from 0 to 65,535, evenly spread, for stochastic rounding. They depend only
            on a count in the state and on the element's position, so a resume is exact. For the initial state
            it is None.
        decode: `(stored, **extras) -> value`. Where there are extras, masked elements are decoded and encoded again.

    >>> half = gx.Codec(encode=lambda value: value.half(), decode=lambda stored: stored.float())
    >>> tx = gx.map_stages(gx.trace(), lambda stage: stage.replace(codec=half))
    >>> tx.init(torch.ones(2))["trace"]["params"]["param"]
    {'momentum_buffer': tensor([0., 0.], dtype=torch.float16)}
    """

    _in_blocks = False  # Whether each extra has a number for each block, as `blocks.py` defines them.
    _wider: "Codec | None" = None  # For the entries that need more bits. With none, they are stored as they are.

    def __init__(self, encode: Callable[..., Tensor | tuple[Tensor, Entries]], decode: Callable[..., Tensor]) -> None:
        if not callable(encode) or not callable(decode):
            raise TypeError(f"A codec takes two functions, but got {encode!r} and {decode!r}.")
        self.encode, self.decode = encode, decode
        try:
            required, optional, _ = signature_keywords(encode, ("value",))
        except ValueError:  # A built-in function, such as `Tensor.half`, has no signature.
            required = optional = ()
        self.takes_noise = "noise" in required + optional

    def __repr__(self) -> str:
        names = (getattr(function, "__name__", repr(function)) for function in (self.encode, self.decode))
        return f"Codec({', '.join(names)})"

    def _suits(self, shape: Shape) -> bool:
        """Whether it stores the entries of such a parameter. The others' stay as they are."""
        return True


def encoded(codec: Codec, value: Tensor, count: Tensor | None = None, salt: int = 0) -> tuple[Tensor, Entries]:
    """The stored tensor and the extras."""
    if not value.numel():
        # Reductions such as `amax` refuse an empty tensor, and only the dtypes matter.
        stored, extras = encoded(codec, value.new_zeros([max(1, size) for size in value.shape]))
        if codec._in_blocks:
            extras = {name: each.new_empty(shape_of_blocks(value.shape)) for name, each in extras.items()}
        return stored.new_empty(value.shape), extras
    options = {"noise": None if count is None else rounding_noise(value, count, salt)} if codec.takes_noise else {}
    returned = codec.encode(value, **options)
    stored, extras = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
    if not isinstance(extras, Mapping) or not all(isinstance(each, Tensor) for each in (stored, *extras.values())):
        raise TypeError(f"{codec!r} must encode to a tensor, or to a tensor and a dict of tensors.")
    if stored.shape != value.shape:
        raise ValueError(f"{codec!r} must keep the shape {tuple(value.shape)}, but encodes to {tuple(stored.shape)}.")
    return stored, dict(extras)


def extra_name(entry: str, extra: str) -> str:
    return f"{entry}_{extra}"


def first_count(*names: str) -> int:
    """Where a count for `rounding_noise` starts. Its high bits are a key, so that tensors have noise of their own.

    Replicas agree on it, and checkpoints keep it with no further entry.
    """
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=4).digest()) >> 2 << _KEY_SHIFT


def rounding_noise(value: Tensor, count: Tensor, salt: int = 0) -> Tensor:
    """A whole number from 0 to 65,535 for each element."""
    mixed = (element_index(value).int() + ((count >> _KEY_SHIFT) + 1).int()) * 0x2C9277B5
    start = ((mixed ^ (mixed >> 15)) * 0x5F356495) >> 16
    # Each element's noise advances by the golden ratio, so its errors cancel far sooner than independent ones.
    return (start + ((count * 40503 + salt * 27145) & 0xFFFF).int()) & 0xFFFF
