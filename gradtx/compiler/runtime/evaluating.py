"""Runs a kernel's body as torch operations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import Bitcast, BlockReduce, Cast, Constant, Elementwise, Index, Node
from gradtx.compiler.ir.operations import OPERATIONS, Op
from gradtx.compiler.planning.bodies import Body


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
    """A body, less what the known `gates` leave out. Values as large as a `full` load share a few buffers."""

    def __init__(
        self,
        body: Body,
        device: torch.device,
        full: Collection[Node] = (),
        gates: Mapping[Node, bool] | None = None,
        copied: Collection[Node] = (),
    ) -> None:
        """The caller puts the `copied` loads into buffers, so those can be overwritten once they have served."""
        self._same_as, arguments = _simplified(body, dict(gates or {}))
        self._clamps = _clamps(arguments)
        arguments |= {node: arguments[node][2:] for node in self._clamps}
        results = [self._same_as.get(value, value) for _, value in (*body.stores, *body.reductions)]
        needed = set(reachable(results, lambda node: arguments.get(node, ())))
        self.loads = [node for node in body.loads if node in needed]
        self._constants: dict[Node, Tensor] = {
            each: _constant(each, device) for each in needed if isinstance(each, Constant)
        }
        computed = {node: args for node, args in arguments.items() if node in needed and node not in self._constants}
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
        node = self._same_as.get(value, value)
        return self._owners.get(node, node)

    def run(self, loaded: Mapping[Node, Tensor], elements: Elements | None = None) -> Callable[[Node], Tensor]:
        """Gives a function from each value that is stored or reduced to its tensor, which may need a broadcast."""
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
        return lambda value: values[self._same_as.get(value, value)]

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
            function = self._clamps.get(node) or (OPERATIONS[node.op].torch if isinstance(node, Elementwise) else None)
            instructions.append(_Instruction(node, args, function, buffers.get(node)))
        return instructions


def _simplified(body: Body, gates: dict[Node, bool]) -> tuple[dict[Node, Node], dict[Node, tuple[Node, ...]]]:
    """The nodes that only repeat another, and the arguments of the rest."""
    same_as: dict[Node, Node] = {}
    arguments: dict[Node, tuple[Node, ...]] = {}
    for node, given in body.computed:
        args = tuple(same_as.get(arg, arg) for arg in given)
        if isinstance(node, Constant) and node.dtype == torch.bool:
            gates[node] = bool(node.value)
        if node.applies(Op.COPY):
            same_as[node] = args[0]
        elif node.applies(Op.WHERE) and (args[0] in gates or args[1] is args[2]):
            same_as[node] = args[1] if gates.get(args[0], True) else args[2]
        elif node.applies(Op.AND) and (args[0] in gates or args[1] in gates):
            gate, other = args if args[0] in gates else args[::-1]
            same_as[node] = other if gates[gate] else gate
        else:
            arguments[node] = args
    return same_as, arguments


def _clamps(arguments: dict[Node, tuple[Node, ...]]) -> dict[Node, Callable[..., Tensor]]:
    """The selections that bound a value by a constant. As one operation they take a fifth of the time."""
    found: dict[Node, Callable[..., Tensor]] = {}
    for node, (condition, bound, value) in (each for each in arguments.items() if each[0].applies(Op.WHERE)):
        # Of two zeros, `clamp` may take the other.
        if condition.applies(Op.LT) and isinstance(bound, Constant) and abs(bound.value) > 0:
            sides: dict[object, str] = {(value, bound): "min", (bound, value): "max"}
            if (pair := arguments.get(condition)) in sides:
                found[node] = partial(torch.clamp, **{sides[pair]: bound.value})
    return found


def _constant(node: Constant, device: torch.device) -> Tensor:
    return torch.full((), node.value, dtype=node.dtype, device=device)
