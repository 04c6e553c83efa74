"""Sorts parameters into families whose members one trace, and one kernel, can serve."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import DTYPES, Unfusable
from gradtx.core.layout import Layout, Route
from gradtx.core.stages import Stage
from gradtx.tensors.axes import Labels, full_labels, shape_of
from gradtx.tensors.parameters import Member, StateSpec, TensorSpec

# Distinct primes, so that the size of a dimension tells which axes it is made of.
STAND_IN_SIZES = (101, 103, 107, 109, 113, 127, 131, 137)


class Entry(NamedTuple):
    stage: str
    name: str
    dtype: torch.dtype
    labels: Labels | None  # None if the shape is not made of the family's axes.


@dataclass(eq=False)
class Family:
    route: Route
    dtype: torch.dtype
    grad_dtype: torch.dtype
    sizes: tuple[int, ...]  # Of the stand-in.
    entries: tuple[Entry, ...]
    members: list[int] = field(default_factory=list)
    is_flat: bool = False  # No value has only some of the axes, so members of any rank count as vectors.
    # Axes that no node has, with the size that all members give them.
    unrolled: dict[int, int] = field(default_factory=dict)


def shared_family(shared: StateSpec) -> Family:
    """The family of the state that belongs to no parameter. Each length of vector is an axis."""
    tensors = [(stage, name, entry) for stage, entries in shared.items() for name, entry in entries.items()]
    sizes = tuple(dict.fromkeys(entry.shape[0] for _, _, entry in tensors if len(entry.shape) == 1))
    entries = []
    for stage, name, entry in tensors:
        is_plain = len(entry.shape) < 2 and entry.dtype in DTYPES
        labels = tuple((sizes.index(size),) for size in entry.shape) if is_plain else None
        entries.append(Entry(stage, name, entry.dtype, labels))
    return Family((), torch.float32, torch.float32, sizes, tuple(entries), members=[0])


def parameter_families(layout: Layout, members: list[Member]) -> list[Family]:
    labeller = Labeller(layout)
    families: dict[object, Family] = {}
    for position, member in enumerate(members):
        dtype, grad_dtype = member.param.dtype, member.grad_dtype
        if len(member.param.shape) > len(STAND_IN_SIZES):
            raise Unfusable(f"has {member.name!r}, with over {len(STAND_IN_SIZES)} dimensions")
        entries = tuple(
            Entry(stage, name, entry.dtype, labeller.labels(stage, name, entry, member.param.shape, dtype))
            for stage, state in member.state.items()
            for name, entry in state.items()
        )
        key = (member.route, dtype, grad_dtype, STAND_IN_SIZES[: len(member.param.shape)], entries)
        if key not in families:
            families[key] = Family(*key)
        families[key].members.append(position)
    return list(families.values())


class Labeller:
    """Finds which of a parameter's axes a state entry runs along, by running `init` on a stand-in."""

    def __init__(self, layout: Layout) -> None:
        self._stages = {place.name: place.stage for place in layout.places}
        self._probed: dict[object, dict[str, Labels]] = {}

    def labels(
        self, stage: str, name: str, entry: Tensor | TensorSpec, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Labels | None:
        if entry.dtype not in DTYPES:
            return None
        if not entry.shape:
            return ()
        # An element gate holds every entry that has the parameter's shape, even by chance.
        if entry.shape == shape and name not in self._stages[stage].unmasked:
            return full_labels(len(shape))
        key = (stage, len(shape), dtype)
        if key not in self._probed:
            self._probed[key] = _probe(self._stages[stage], STAND_IN_SIZES[: len(shape)], dtype)
        labels = self._probed[key].get(name)
        return labels if labels is not None and shape_of(labels, shape) == entry.shape else None


def _probe(stage: Stage, sizes: tuple[int, ...], dtype: torch.dtype) -> dict[str, Labels]:
    try:
        entries = stage.initial_entries("", torch.empty(sizes, dtype=dtype, device="meta"))
    except Exception:  # An init that needs real values or sizes only loses its fusion.
        return {}
    found: dict[str, Labels] = {}
    for name, entry in entries.items():
        axes = [sizes.index(size) for size in entry.shape if size in sizes]
        if axes == sorted(set(axes)) and len(axes) == sum(size != 1 for size in entry.shape):
            found[name] = tuple((sizes.index(size),) if size != 1 else () for size in entry.shape)
    return found
