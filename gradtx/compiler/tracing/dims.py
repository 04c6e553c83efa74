"""Follows which of a parameter's axes each dimension of a tensor runs along, through broadcasts and views."""

from collections.abc import Iterable, Sequence

from gradtx.compiler.ir.graph import Unfusable
from gradtx.core.axes import Axes, DimAxes, Shape, axes_of, is_in_order, shape_of


def broadcast(operands: Iterable[DimAxes]) -> DimAxes:
    merged: list[Axes] = []
    for dims in operands:
        merged[:0] = [()] * (len(dims) - len(merged))
        for position, axes in enumerate(dims, len(merged) - len(dims)):
            if axes and merged[position] not in ((), axes):
                raise Unfusable("lines up different axes of a tensor")
            merged[position] = axes or merged[position]
    if not is_in_order(tuple(merged)):
        raise Unfusable("repeats or reorders the axes of a tensor")
    return tuple(merged)


def reshaped(dims: DimAxes, shape: Sequence[int], sizes: Shape) -> DimAxes:
    remaining = list(axes_of(dims))
    found: list[Axes] = []
    for size in shape:
        axes: Axes = ()
        while remaining and (shape_of((axes,), sizes)[0] < size or (not axes and sizes[remaining[0]] == 1)):
            axes += (remaining.pop(0),)
        found.append(axes)
    if remaining and not found:
        raise Unfusable("drops an axis of size 1")
    if remaining:
        found[-1] += tuple(remaining)
    if shape_of(tuple(found), sizes) != tuple(shape):
        raise Unfusable("splits an axis of a tensor")
    return tuple(found)


def reduced(dims: DimAxes, positions: set[int], keeps_dims: bool) -> tuple[Axes, DimAxes]:
    """The axes that a reduction over these dimensions runs over, and the dimensions of its result."""
    over = tuple(axis for position, axes in enumerate(dims) if position in positions for axis in axes)
    kept = [(position, () if position in positions else axes) for position, axes in enumerate(dims)]
    return over, tuple(axes for position, axes in kept if keeps_dims or position not in positions)
