"""Stand-ins: tensors with no data, each of which stands for a node of the graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import Graph, Unfusable
from gradtx.compiler.ir.nodes import SHARED, Count, Index, MemberFact, Node
from gradtx.core.axes import Axes, DimAxes, Shape, axes_of, shape_of
from gradtx.tensors.sharding import Shards


@dataclass
class Value:
    node: Node
    dims: DimAxes  # Empty for an opaque node.
    sizes: Shape  # Of the axes that `dims` names.
    is_intermediate: bool = False  # Made by the rule that is running.
    is_aliased: bool = False

    @property
    def axes(self) -> Axes:
        return axes_of(self.dims)


@dataclass
class Notes:
    """What one run of a rule did, beside its arithmetic."""

    reads_sizes: bool = False
    may_read_sizes: bool = False  # It called a function of torch's that is not known to leave them alone.
    reads_rank: bool = False
    spans_tensor: bool = False  # It would be wrong on a slice of a tensor.
    counts_along: Axes = ()  # The axes along which it used positions.
    operations: int = 0
    failure: Exception | None = None  # The first. The rule may have caught it.


class StandIns:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.family = SHARED
        self.sizes: Shape = ()  # Of the stand-in for the current family.
        self.number: Callable[[float, torch.dtype], Node] = graph.constant  # Makes a node of a rule's Python number.
        self.in_rule = False
        self.block_size = 0  # While a codec's function runs, which sees one block. It then reduces over that alone.
        self.is_paused = False  # While it is, torch runs as if nothing were recording.
        # The shape and dtype of an opaque offer, for each shape of parameter for which they are known.
        self.offer_forms: dict[tuple[Node, Shape], tuple[Shape, torch.dtype] | None] = {}
        self.positions: dict[int, Node] = {}  # For the families whose members are some rows of their parameters.
        self.sharded: dict[int, list[Shards]] = {}  # For the families of which some members are.
        self.notes = Notes()
        self._values: dict[int, tuple[Tensor, Value]] = {}  # Holding the tensor keeps its id its own.

    def make(self, node: Node, dims: DimAxes = ()) -> Tensor:
        """An opaque node's stand-in can only be handed on. Its shape and dtype mean nothing."""
        shape, dtype = ((0,), torch.uint8) if node.is_opaque else (shape_of(dims, self.sizes), node.dtype)
        return self.bind(torch.empty(shape, dtype=dtype, device="meta"), Value(node, dims, self.sizes))

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        self._values[id(tensor)] = tensor, value
        return tensor

    def knows(self, tensor: object) -> bool:
        return id(tensor) in self._values

    def value(self, tensor: Tensor) -> Value:
        if not self.knows(tensor):
            raise Unfusable("uses a tensor that is not among its arguments")
        return self._values[id(tensor)][1]

    def node(self, tensor: Tensor) -> Node:
        return self.value(tensor).node

    def readable(self, tensor: Tensor) -> Value:
        if (value := self.value(tensor)).node.is_opaque:
            raise Unfusable(f"uses {value.node.why_opaque}")
        return value

    def count(self, axes: Axes) -> Node:
        if not axes or self.family == SHARED:
            return self.graph.constant(math.prod(self.sizes[axis] for axis in axes), self.graph.wide)
        self.notes.spans_tensor |= self.in_rule
        return self.graph.add(Count(self.graph.wide, self.family, counted=axes))

    def element_index(self, axes: Axes) -> Node:
        if self.family not in self.sharded or not axes:
            return self.index(axes)
        return self.index(axes) + self.fact("first index")

    def element_position(self, axes: Axes) -> Node:
        self.notes.spans_tensor |= self.in_rule and self.family != SHARED
        if self.family not in self.sharded or not axes:
            return self.index(axes)
        layouts = self.sharded[self.family]
        self.is_paused = True
        has_gaps = any(each.has_gaps(axis) for each in set(layouts) for axis in range(len(each.shape)))
        self.is_paused = False
        if has_gaps:
            raise Unfusable("needs the positions of elements whose shards are interleaved")
        if len(axes) == len(self.sizes) and not any(each.mesh_dims(range(1, len(each.shape))) for each in layouts):
            return self.index(axes) + self.fact("first position")
        position, *others = (self.index((axis,)) + self.fact("offset", axis) for axis in axes)
        for axis, along in zip(axes[1:], others, strict=True):
            position = position * self.fact("size", axis) + along
        return position

    def fact(self, fact: str, axis: int = 0) -> Node:
        return self.graph.add(MemberFact(torch.int64, self.family, fact=fact, axis=axis))

    def index(self, axes: Axes) -> Node:
        if self.family in self.positions and axes == self.positions[self.family].axes:
            return self.positions[self.family]
        return self.graph.add(Index(torch.int64, self.family, axes)) if axes else self.graph.constant(0, torch.int64)
