"""Blocks: the runs of consecutive elements that a codec encodes together, such as those that share a scale.

A block ends where its row does: a row is one index of dimension 0, and a vector is one row. So blocks stay the same
however the rows are sharded or picked.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_unary

from gradtx.core.axes import Shape
from gradtx.core.rules import Entries
from gradtx.torch_internals import let_vmap_view_bits

# From one block's vectors and scalars, a vector and scalars.
BlockFunction: TypeAlias = Callable[[Entries, Entries], tuple[Tensor, Entries]]

PACKED = torch.uint8  # The dtype of two 4-bit codes.
FOUR_BITS: torch.dtype = torch.int4  # type: ignore[attr-defined]  # What users call them. torch's stubs lack it.

let_vmap_view_bits()


def row_length(shape: Sequence[int]) -> int:
    return math.prod(shape[1:]) if len(shape) > 1 else shape[0]


def shape_of_blocks(shape: Sequence[int], size: int) -> Shape:
    """Of a tensor that has a number for each block."""
    return (*shape[: int(len(shape) > 1)], -(-row_length(shape) // size))


def packed(codes: Tensor) -> Tensor:
    """Each two int8 codes of a row in one byte, the first in the low bits. An odd row is filled up with a zero.

    To the compiler this and `unpacked` change nothing, since kernels pack as they store.
    """
    if has_torch_function_unary(codes):
        same: Tensor = handle_torch_function(packed, (codes,), codes)
        return same
    return packed_rows(codes.flatten(min(1, codes.ndim - 1)))


def packed_rows(rows: Tensor) -> Tensor:
    """Along the last dimension."""
    rows = torch.nn.functional.pad(rows, (0, 1)) if rows.shape[-1] % 2 else rows
    return ((rows[..., ::2] & 15) | (rows[..., 1::2] << 4)).view(PACKED)


def unpacked(pairs: Tensor, like: Tensor) -> Tensor:
    """The int8 codes, in the shape of `like`."""
    if has_torch_function((pairs, like)):
        same: Tensor = handle_torch_function(unpacked, (pairs, like), pairs, like)
        return same
    return unpacked_rows(pairs, row_length(like.shape)).reshape(like.shape)


def unpacked_rows(pairs: Tensor, length: int) -> Tensor:
    signed = pairs.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)[..., :length]


def over_blocks(rows: Tensor, size: int) -> list[Tensor]:
    """Each row's full blocks, and then its last, shorter one. Both have dimensions for blocks and for elements."""
    count, rest = divmod(rows.shape[-1], size)
    full = [rows[..., : count * size].unflatten(-1, (count, size))] if count else []
    return full + ([rows[..., count * size :].unsqueeze(-2)] if rest else [])


def map_blocks(function: BlockFunction, size: int, elements: Entries, numbers: Entries) -> tuple[Tensor, Entries]:
    """Call `function` on each block. The compiler knows this function, and fuses it.

    `elements` have one shape, and `numbers` a number for each of its blocks. So do the two results.
    """
    if has_torch_function(given := tuple(elements.values())):
        mapped: tuple[Tensor, Entries] = handle_torch_function(map_blocks, given, function, size, elements, numbers)
        return mapped
    shape = given[0].shape
    of_blocks, length = shape_of_blocks(shape, size), row_length(shape)
    if not given[0].numel():  # Reductions such as `amax` refuse an empty tensor, and only the dtypes matter.
        vector, scalars = function(
            {name: each.new_zeros(size) for name, each in elements.items()},
            {name: each.new_zeros(()) for name, each in numbers.items()},
        )
        return vector.new_empty(shape), {name: each.new_empty(of_blocks) for name, each in scalars.items()}
    for name, each in numbers.items():
        if each.shape != of_blocks:
            raise ValueError(f"{name!r} must have a number for each block, {of_blocks}, but has {tuple(each.shape)}.")
    blocks = {name: over_blocks(each.reshape(-1, length), size) for name, each in elements.items()}
    vectors: list[Tensor] = []
    found: list[Entries] = []
    start = 0
    for position, like in enumerate(next(iter(blocks.values()))):
        rows, count, _ = like.shape
        vector, scalars = torch.vmap(function, randomness="different")(
            {name: each[position].flatten(0, 1) for name, each in blocks.items()},
            {name: each.reshape(rows, -1)[:, start : start + count].flatten() for name, each in numbers.items()},
        )
        vectors.append(vector.reshape(rows, -1))
        found.append({name: each.reshape(rows, count) for name, each in scalars.items()})
        start += count
    joined = {name: _joined([each[name] for each in found]).reshape(of_blocks) for name in found[0]}
    return _joined(vectors).reshape(shape), joined


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
