"""How the dimensions of a tensor relate to the axes of the parameter that it belongs to."""

import math
from collections.abc import Sequence
from typing import TypeAlias

Axes: TypeAlias = tuple[int, ...]
# For each dimension of a tensor, the parameter's axes that it runs along: none for a dimension of size 1.
Labels: TypeAlias = tuple[Axes, ...]


def axes_of(labels: Labels) -> Axes:
    return tuple(axis for label in labels for axis in label)


def full_labels(rank: int) -> Labels:
    return tuple((axis,) for axis in range(rank))


def shape_of(labels: Labels, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[axis] for axis in label) for label in labels)
