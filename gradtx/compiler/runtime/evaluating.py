"""Runs a kernel's body as torch operations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradtx.compiler.ir.nodes import Bitcast, BlockReduce, Cast, Constant, Elementwise, Index, Node
from gradtx.compiler.ir.operations import OPERATIONS
from gradtx.compiler.ir.rewrites import EAGER_REWRITES
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.scheduling.simplifying import simplified


class Elements(Protocol):
    """The elements that a tile kernel's body runs on."""

    def buffer(self, dtype: torch.dtype, number: int) -> Tensor:
        """Memory with a place for each of them."""

    def index(self, node: Index) -> Tensor: ...

    def reduce_blocks(self, node: BlockReduce, value: Tensor) -> Tensor: ...


class _Instruction(NamedTuple):
    node: Node
    args: tuple[Node, ...]
    function: Callable[..., Tensor] | None  # If it is an element-wise operation.
    buffer: int | None  # Among those of its dtype. None if it needs none.


class Evaluator:
    """A body, simplified for the known `gates`. Values as large as a `full` load share a few buffers."""

    def __init__(
        self,
        body: Body,
        device: torch.device,
        full: Collection[Node] = (),
        gates: Mapping[Node, bool] | None = None,
        copied: Collection[Node] = (),
    ) -> None:
        """The caller puts the `copied` loads into buffers, so those can be overwritten once they have served."""
        self.body = body = simplified(body, gates, EAGER_REWRITES)
        self.loads, results = body.loads, body.results
        self._constants: dict[Node, Tensor] = {
            node: _constant(node, device) for node, _ in body.computed if isinstance(node, Constant)
        }
        computed = {node: args for node, args in body.computed if node not in self._constants}
        self._owners: dict[Node, Node] = {}  # Of the memory that a bitcast shows.
        for node, args in computed.items():
            if isinstance(node, Bitcast):
                self._owners[node] = self._owners.get(args[0], args[0])
        self.buffers: dict[Node, int] = {}  # Among those of the node's dtype.
        self._instructions = self._with_buffers(
            computed, results, set(full), [each for each in self.loads if each in copied]
        )

    @property
    def bytes_for_each_element(self) -> int:
        return sum(dtype.itemsize for dtype, _ in {(node.dtype, number) for node, number in self.buffers.items()})

    def source_of(self, value: Node) -> Node:
        """The node whose memory holds a result. It may be one of the loads."""
        return self._owners.get(value, value)

    def run(self, loaded: Mapping[Node, Tensor], elements: Elements | None = None) -> dict[Node, Tensor]:
        """The tensors of the results of `self.body`, which may need a broadcast."""
        values = self._constants | dict(loaded)
        for node, args, function, buffer in self._instructions:
            given = [values[arg] for arg in args]
            out = None if elements is None or buffer is None else elements.buffer(node.dtype, buffer)
            if function:
                values[node] = function(*given, out=out)
            elif isinstance(node, Bitcast):
                values[node] = given[0].view(node.dtype)
            elif isinstance(node, Cast):
                values[node] = given[0].to(node.dtype) if out is None else out.copy_(given[0])
            else:
                assert elements is not None
                assert out is not None
                assert isinstance(node, Index | BlockReduce)
                made = elements.index(node) if isinstance(node, Index) else elements.reduce_blocks(node, given[0])
                values[node] = out.copy_(made)
        return values

    def _with_buffers(
        self, computed: dict[Node, tuple[Node, ...]], results: list[Node], full: set[Node], copied: list[Node]
    ) -> list[_Instruction]:
        """A value takes over the buffer of one that is no longer needed."""
        last_users: dict[Node, Node | None] = {
            self._owners.get(arg, arg): node for node, args in computed.items() for arg in args
        }
        last_users |= dict.fromkeys(self._owners.get(node, node) for node in results)
        instructions, buffers, made = [], self.buffers, Counter[torch.dtype]()
        for node in copied:
            buffers[node] = made[node.dtype]
            made[node.dtype] += 1
        free: dict[torch.dtype, list[int]] = defaultdict(list)
        for node, args in computed.items():
            if isinstance(node, Index | BlockReduce) or not full.isdisjoint(args):
                full.add(node)
            ending = [each for each in dict.fromkeys(self._owners.get(arg, arg) for arg in args) if each in buffers]
            ending = [each for each in ending if last_users[each] is node]
            # torch lets an operation write into its own argument, but not into a view of it as another dtype.
            for each in (each for each in ending if each in args):
                free[each.dtype].append(buffers[each])
            if node in full and not isinstance(node, Bitcast):
                made[node.dtype] += not free[node.dtype]
                buffers[node] = free[node.dtype].pop() if free[node.dtype] else made[node.dtype] - 1
            for each in (each for each in ending if each not in args):
                free[each.dtype].append(buffers[each])
            function = OPERATIONS[node.op].torch if isinstance(node, Elementwise) else None
            instructions.append(_Instruction(node, args, function, buffers.get(node)))
        return instructions


def _constant(node: Constant, device: torch.device) -> Tensor:
    return torch.full((), node.value, dtype=node.dtype, device=device)
