"""The kinds of node in the graph of a step.

A node is a value for each member of one family, along some of the members' axes. Family 0 has one member, and holds
whatever belongs to no parameter.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from gradtx.compiler.ir.operations import Op
from gradtx.core.axes import Axes, DimAxes, Shape

if TYPE_CHECKING:
    from gradtx.compiler.ir.graph import Graph

Operand: TypeAlias = "Node | float"
Combination: TypeAlias = Literal["sum", "max"]

SHARED = 0
NARROW = (torch.bfloat16, torch.float16)  # They are only stored, selected and converted.
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
BYTE_FORMATS = (*FLOAT8, torch.uint8)  # They are only stored and selected. `byte_formats.py` converts their bits.
DTYPES = (
    *NARROW,
    *BYTE_FORMATS,
    torch.float32,
    torch.float64,
    torch.bool,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
)


class Called(Protocol):
    def __call__(self, tensors: list[Tensor], /, *, device: torch.device, shapes: tuple[Shape, Shape]) -> list[Tensor]:
        """`shapes` are the member's own, and that of the slice of it, or the stack, that the tensors belong to."""


class Part(NamedTuple):
    """Some of a tensor's elements. Of `n` in all, element `i` is the tensor's `(outer * n + i) * stride + offset`."""

    outer: int = 0
    offset: int = 0
    stride: int = 1


@dataclass(eq=False, repr=False)
class Node:
    """Nothing changes a node once `Graph.add` has taken it."""

    dtype: torch.dtype
    family: int
    axes: Axes = ()
    args: tuple[Node, ...] = ()
    # Set for a tensor that kernels cannot read, which only calls through torch can use. It completes "it uses ...".
    why_opaque: str | None = field(default=None, kw_only=True)
    graph: Graph = field(init=False)
    id: int = field(init=False)

    def __repr__(self) -> str:
        return f"%{self.id}"

    def details(self) -> tuple[Hashable, ...]:
        """What tells nodes of one kind apart, beside the fields that all kinds have."""
        return tuple([getattr(self, each.name) for each in fields(self)[len(fields(Node)) :] if each.compare])

    @property
    def is_opaque(self) -> bool:
        return self.why_opaque is not None

    @property
    def whole(self) -> Node:
        """The operand that has an address: for a part, the tensor that it is taken from."""
        return self.args[0] if isinstance(self, PartOf) else self

    @property
    def part(self) -> Part:
        return self.which if isinstance(self, PartOf | Index) else Part()

    @property
    def entry(self) -> int | None:
        """For an opaque node, the position of the state entry that it is a value of. An offer has none."""
        if isinstance(self, InSlot | CallResult):
            return self.position if isinstance(self, InSlot) else self.replaces
        return self.args[2].entry if self.applies(Op.WHERE) else None

    @property
    def block_size(self) -> int:
        """Of the blocks that it is stored by, or that it is a reduction over. Otherwise it is 0."""
        return self.block if isinstance(self, InSlot) else self.size if isinstance(self, BlockReduce) else 0

    @property
    def is_per_block(self) -> bool:
        """Whether it lies in memory as one number for each block, which all of the block's elements read."""
        return isinstance(self, InSlot) and bool(self.block) and not self.packs

    @property
    def is_packed(self) -> bool:
        """Whether each two of a row's elements lie in memory as one byte."""
        return isinstance(self, InSlot) and self.packs

    @property
    def shared_by(self) -> int:
        """How many of a row's elements share each number in memory. It is 0 if each has its own."""
        return 2 if self.is_packed else self.block_size * self.is_per_block

    def applies(self, op: Op) -> bool:
        return isinstance(self, Elementwise) and self.op is op

    def equals(self, value: float) -> bool:
        return isinstance(self, Constant) and self.value == value

    # What follows builds nodes. `==` is left alone, since nodes are keys.

    def apply(self, op: Op, *others: Operand) -> Node:
        return self.graph.apply(op, self, *map(self.like, others))

    def like(self, other: Operand) -> Node:
        return other if isinstance(other, Node) else self.graph.constant(other, self.dtype)

    def to(self, dtype: torch.dtype) -> Node:
        return self.graph.cast(self, dtype)

    def select(self, if_true: Operand, if_false: Operand) -> Node:
        """`where(self, if_true, if_false)`. One of the two must be a node, which gives the dtype."""
        typed = if_true if isinstance(if_true, Node) else if_false
        assert isinstance(typed, Node)
        return self.graph.where(self, typed.like(if_true), typed.like(if_false))

    def eq(self, other: Operand) -> Node:
        return self.apply(Op.EQ, other)

    def ne(self, other: Operand) -> Node:
        return self.apply(Op.NE, other)

    def __add__(self, other: Operand) -> Node:
        return self.apply(Op.OR if self.dtype == torch.bool else Op.ADD, other)

    def __sub__(self, other: Operand) -> Node:
        return self.apply(Op.SUB, other)

    def __mul__(self, other: Operand) -> Node:
        return self.apply(Op.AND if self.dtype == torch.bool else Op.MUL, other)

    def __neg__(self) -> Node:
        return self * -1

    def __truediv__(self, other: Operand) -> Node:
        return self.apply(Op.DIV, other)

    def __rtruediv__(self, other: float) -> Node:
        return self.like(other) / self

    def __lt__(self, other: Operand) -> Node:
        return self.apply(Op.LT, other)

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __and__(self, other: Operand) -> Node:
        return self.apply(Op.AND, other)

    def __or__(self, other: Operand) -> Node:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Operand) -> Node:
        return self.apply(Op.XOR, other)

    def __invert__(self) -> Node:
        return self ^ -1


# Nodes that a kernel computes.


@dataclass(eq=False, repr=False, kw_only=True)
class Constant(Node):
    value: float

    def details(self) -> tuple[Hashable, ...]:
        return (repr(self.value),)  # It tells -0.0 from 0.0, and makes NaN equal to itself.


@dataclass(eq=False, repr=False, kw_only=True)
class Elementwise(Node):
    op: Op


class Cast(Node):
    """Its argument, converted to its dtype."""


class Bitcast(Node):
    """Its argument's bits, read as its dtype."""


@dataclass(eq=False, repr=False, kw_only=True)
class BlockReduce(Node):
    """For each element, the wide sum of its block, or its block's maximum in int32 or int64.

    `core/blocks.py` defines the blocks. Tiles hold whole ones, so this ends no round.
    """

    is_sum: bool
    size: int

    @property
    def neutral(self) -> int:
        return 0 if self.is_sum else torch.iinfo(self.dtype).min


@dataclass(eq=False, repr=False, kw_only=True)
class Index(Node):
    """Each element's row-major position along its axes, in this rank's shard."""

    which: Part = field(default_factory=Part)


# Nodes that a kernel reads from memory.


class Stored(Node):
    """It is read from memory wherever it is used."""


class External(Stored):
    """A tensor of the user's."""


class Parameter(External):
    pass


class Gradient(External):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class InSlot(External):
    position: int  # Among a member's slots. Members of equal branches have equal positions, but not equal stages.
    name: str = field(compare=False)
    block: int = 0  # If it has a number for each block of elements, or packs their codes: the size of the blocks.
    packs: bool = False


class StateEntry(InSlot):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class Loaded(Stored):
    """While a kernel's body is simplified, it stands for a value that the body loads, and hides how that was made."""

    source: Node


@dataclass(eq=False, repr=False, kw_only=True)
class PartOf(Stored):
    """Of an external, at one position along its unrolled axes."""

    which: Part


@dataclass(eq=False, repr=False, kw_only=True)
class GivenScalar(Stored):
    """A hyperparameter or an input."""

    position: int  # In the member's row of the step's scalars.
    name: str = field(compare=False)


@dataclass(eq=False, repr=False, kw_only=True)
class MemberFact(Stored):
    """A whole number about each member, which may differ between ranks. `tensors/facts.py` defines them."""

    fact: str
    axis: int = 0


class HasGradient(Stored):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class Count(Stored):
    """A member's unsharded number of elements along some axes."""

    counted: Axes


@dataclass(eq=False, repr=False, kw_only=True)
class PerMember(Stored):
    """A constant that differs between members, such as one that a rule made from a size."""

    values: tuple[float, ...]

    def details(self) -> tuple[Hashable, ...]:
        return (repr(self.values),)


@dataclass(eq=False, repr=False, kw_only=True)
class Reduction(Stored):
    """A result in the graph's wide dtype, which is ready only in the next round."""

    combination: Combination

    @property
    def is_sum(self) -> bool:
        return self.combination == "sum"


@dataclass(eq=False, repr=False, kw_only=True)
class Reduce(Reduction):
    """Over adjacent axes of each member: those of `domain` that it does not have itself."""

    domain: Axes

    @property
    def over(self) -> Axes:
        return tuple(axis for axis in self.domain if axis not in self.axes)


@dataclass(eq=False, repr=False, kw_only=True)
class Total(Reduction):
    """Over the members of a family. It belongs to none."""

    of_family: int


@dataclass(eq=False, repr=False, kw_only=True)
class CallResult(Stored):
    position: int
    replaces: int | None = None  # The position of the state entry of which it is the new value.


# Nodes that have effects, or are only written.


@dataclass(eq=False, repr=False, kw_only=True)
class Call(Node):
    """Work that runs through torch between the kernels, once for each member."""

    function: Called | None = None  # None if it joins totals with those of other devices or ranks.
    operations: tuple[str, ...] = ()  # If it does: "sum" or "max", for each.
    inputs: tuple[DimAxes | None, ...]  # None for an opaque tensor.
    outputs: tuple[DimAxes | None, ...]
    stage: str | None = None  # None if it joins totals, which cannot fail on bad input.
    reason: str = ""  # Why the stage's rule is not fused. It completes "it ...".
    # What the rule has declared:
    in_buckets: bool = False
    batch_dims: bool = False
    is_periodic: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class Metric(Node):
    name: str  # With `{}` for the member's.


class Store(Node):
    """Gives a parameter, a state entry or a metric its new value."""

    @property
    def target(self) -> Node:
        return self.args[0]

    @property
    def value(self) -> Node:
        return self.args[1]
