"""How the dimensions of a tensor relate to the axes of the parameter that it belongs to."""

import math
from collections.abc import Sequence
from typing import TypeAlias

Axes: TypeAlias = tuple[int, ...]
Shape: TypeAlias = tuple[int, ...]
# For each dimension of a tensor, the parameter's axes that it runs along: none for a dimension of size 1.
DimAxes: TypeAlias = tuple[Axes, ...]

# The sizes of a stand-in for a parameter. They are distinct primes, so that a size tells which axes it is made of.
STAND_IN_SIZES = (101, 103, 107, 109, 113, 127, 131, 137)


def axes_of(dims: DimAxes) -> Axes:
    return tuple(axis for label in dims for axis in label)


def is_in_order(dims: DimAxes) -> bool:
    """Whether each axis occurs at most once, and in the parameter's order."""
    axes = axes_of(dims)
    return list(axes) == sorted(set(axes))


def full_dims(rank: int) -> DimAxes:
    return tuple((axis,) for axis in range(rank))


def shape_of(dims: DimAxes, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[axis] for axis in label) for label in dims)
