"""Turns part of the graph into the straight-line code of a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from gradtx.compiler.ir.nodes import SHARED, BlockReduce, Constant, Node, Part, Reduction, Stored
from gradtx.core.axes import Axes

Write: TypeAlias = tuple[Node, Node]  # (target, value). An intermediate is its own target.
Computed: TypeAlias = list[tuple[Node, tuple[Node, ...]]]  # Nodes with their arguments, which come first.


@dataclass
class Body:
    """Straight-line code for one element, or for one member's scalars."""

    loads: list[Node]
    computed: Computed
    stores: list[Write]
    reductions: list[tuple[Reduction, Node]]  # With the value that each takes in.

    @property
    def results(self) -> list[Node]:
        return [value for _, value in (*self.stores, *self.reductions)]

    @property
    def gates(self) -> list[Node]:
        """The loaded booleans that are the same for a whole tensor."""
        return [node for node in self.loads if node.dtype == torch.bool and not node.axes]

    @property
    def is_unrolled(self) -> bool:
        return any(node.part != Part() for node in self.loads)

    @property
    def block_sizes(self) -> set[int]:
        nodes = (*self.loads, *(node for node, _ in (*self.computed, *self.stores)))
        return {node.block_size for node in nodes} - {0}

    @property
    def by_block(self) -> set[Node]:
        """The values that are the same for all the elements of a block, but not of a tensor."""
        found = {node for node in self.loads if node.is_per_block}
        for node, args in self.computed:
            varying = [arg for arg in args if arg.axes]
            if isinstance(node, BlockReduce) or (varying and found.issuperset(varying)):
                found.add(node)
        return found


def body_of(
    stores: list[Write],
    reductions: list[Reduction],
    axes: Axes,
    simplify: Callable[[Node], Node] = lambda node: node,
    loads_shared: bool = False,
) -> Body:
    """The code that gives these results at one position along `axes`. A value with other axes is loaded."""

    def is_loaded(node: Node) -> bool:
        is_elsewhere = node.axes != axes or (loads_shared and node.family == SHARED)
        return isinstance(node, Stored) or (is_elsewhere and not isinstance(node, Constant))

    def resolve(node: Node) -> Node:
        simpler = simplify(node)
        return node if is_loaded(node) and not isinstance(simpler, Constant) else simpler

    def arguments(node: Node) -> tuple[Node, ...]:
        return tuple(map(resolve, node.args))

    stores = [(target, resolve(value)) for target, value in stores]
    taken = [(node, resolve(node.args[0])) for node in reductions]
    return ordered_body(stores, taken, is_loaded, arguments)


def ordered_body(
    stores: list[Write],
    reductions: list[tuple[Reduction, Node]],
    is_loaded: Callable[[Node], bool],
    arguments: Callable[[Node], tuple[Node, ...]],
) -> Body:
    """In the order of first use, which unlike the order of ids is the same in every graph that holds this code."""
    ordered: dict[Node, None] = {}
    pending = [value for _, value in reversed([*stores, *reductions])]
    while pending:
        missing = [] if is_loaded(pending[-1]) else [arg for arg in arguments(pending[-1]) if arg not in ordered]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    computed = [(node, arguments(node)) for node in ordered if not is_loaded(node)]
    return Body([node for node in ordered if is_loaded(node)], computed, stores, reductions)
