"""Which matrices a weight is made of."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from gradtx.core.limits import MOST_VALUES, check_count, check_limit
from gradtx.core.messages import brief

View: TypeAlias = Literal["flatten", "batch"] | None
Split: TypeAlias = int | Sequence[int]


class Matrices:
    """A weight as one matrix or a batch of them, each cut into blocks of rows."""

    def __init__(self, view: View, split: Split) -> None:
        if view not in (None, "flatten", "batch"):
            raise ValueError(f'view must be None, "flatten" or "batch", but is {brief(view)}.')
        self.view, self.sizes = view, tuple(split) if isinstance(split, Sequence) and split else None
        if self.sizes is None:
            check_count("split", split, 1)
        check_limit("The number of sizes in split", len(self.sizes or ()), MOST_VALUES)
        for size in self.sizes or ():
            check_count("Each size in split", size, 1)
        self.count = len(split) if isinstance(split, Sequence) else split

    def check(self, shape: Sequence[int]) -> None:
        if len(shape) < 2:
            raise ValueError(
                f"it has shape {tuple(shape)}, and Muon takes only matrices. Use muon_with_adamw(model), or a "
                "partition."
            )
        if len(shape) > 2 and self.view is None:
            raise ValueError(
                f'it has shape {tuple(shape)}, and Muon takes only matrices. Pass view="flatten" for a convolution or '
                'view="batch" for stacked matrices, or use partition.'
            )
        rows = self.rows_shape(shape)[-1]
        if rows != sum(self.sizes) if self.sizes else rows % self.count:
            raise ValueError(f"it has {rows} rows, which split={self.sizes or self.count} does not fit.")

    def rows_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of a tensor with one value for each row."""
        return tuple(shape[:1] if self.view == "flatten" else shape[:-1])

    def block_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """Where the blocks are equal."""
        by_row = self.rows_shape(shape)
        return by_row[-1] // self.count, math.prod(shape[len(by_row) :])

    def map(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Apply to each block a function that takes matrices in the last two dimensions, and keeps their shape."""
        whole = tensor.flatten(1) if self.view == "flatten" else tensor
        if self.sizes:
            mapped = torch.cat([function(block) for block in whole.split_with_sizes(self.sizes, -2)], -2)
        else:
            mapped = function(whole.unflatten(-2, (self.count, -1)) if self.count > 1 else whole)
        return mapped.reshape(tensor.shape)
