"""A whole step as the tracer gives it: its families, and what it writes."""

from dataclasses import dataclass, field

import torch

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import SHARED, Call, Node, Store
from gradtx.core.axes import Shape
from gradtx.core.entries import EntrySpec
from gradtx.core.placing import Route
from gradtx.tensors.parameters import Slot, TensorSpec, TrackedParam

# The one member of the shared family.
_NOBODY = TrackedParam("", (), 0, TensorSpec(0, torch.float32, (), (), ()), torch.float32, {}, None)


@dataclass(eq=False)
class Family:
    """Parameters that one trace, and one kernel, can serve. Its route and slots are those of its first member."""

    route: Route
    dtype: torch.dtype
    grad_dtype: torch.dtype
    sizes: Shape  # Of the stand-in.
    slots: tuple[tuple[Slot, EntrySpec], ...]
    members: list[int] = field(default_factory=list)  # Positions in `StepGraph.members`.
    is_flat: bool = False  # No value has only some of the axes, so members of any rank count as vectors.
    # Axes that no node has, with the size that all members give them.
    unrolled: dict[int, int] = field(default_factory=dict)
    has_ragged_rows: bool = False  # A block may end early, with its row, so the members do not count as vectors.
    offloaded_from: torch.device | None = None  # Where the gradients are, if the kernels run on the host instead.

    @property
    def has_blocks(self) -> bool:
        return any(spec.block for _, spec in self.slots)


@dataclass
class StepGraph:
    members: list[TrackedParam]
    families: list[Family]
    group_width: int  # How many of the step's scalars each param group has.
    shared_width: int  # How many follow those: for the rules that run once, and the inputs.
    writes: list[Store] = field(default_factory=list)
    all_reduces: list[Call] = field(default_factory=list)

    @property
    def offloaded(self) -> list[int]:
        return [index for index, family in enumerate(self.families) if family.offloaded_from]

    def nodes(self) -> list[Node]:
        """Those that the step needs, arguments first."""
        return reachable([*self.writes, *self.all_reduces])

    def members_of(self, family: int) -> list[TrackedParam]:
        return [_NOBODY] if family == SHARED else [self.members[position] for position in self.families[family].members]
