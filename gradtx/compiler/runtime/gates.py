"""What the host knows of a step's gates, without waiting for the device.

On the CPU it reads any of them. For another device it repeats the arithmetic of the gates that depend on nothing but
counts, such as that of `accumulate` and of periodic rules. Where a guard decides whether a count advances, the
count is copied to the host after each step, and read at the next.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import SHARED, Cast, Constant, Elementwise, HasGradient, Node, StateEntry
from gradtx.compiler.planning.bodies import body_of
from gradtx.compiler.runtime.evaluating import Evaluator
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.tensors.reading import read_later
from gradtx.torch_internals import version

READABLE_DEVICES = ("cpu",)
_HOST = torch.device("cpu")

EntryOf = Callable[[Node, int], Tensor]


class Gates:
    """On the host, a value is a vector with an element for each member of its family."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self.are_readable = workspace, workspace.device.type in READABLE_DEVICES
        stored = {write.target: write.value for write in workspace.plan.step.writes}
        conditions = {each for terms in workspace.plan.conditions.values() for each in terms}
        self._foreseen = [
            each for each in conditions if not self.are_readable and all(map(_is_counting, reachable([each])))
        ]
        self._counts: set[Node] = {node for node in reachable(self._foreseen) if isinstance(node, StateEntry)}

        def is_known(node: Node) -> bool:
            return node in self._counts if isinstance(node, StateEntry) else _is_counting(node)

        following = {count: stored.get(count, count) for count in self._counts}
        self._following = {count: value for count, value in following.items() if all(map(is_known, reachable([value])))}
        self._results = [*self._foreseen, *self._following.values()]
        self._evaluator = Evaluator(body_of([(each, each) for each in self._results], [], ()), _HOST)
        self._remembered: dict[Node, tuple[list[tuple[weakref.ref[Tensor], int]], Callable[[], Tensor]]] = {}
        self._values: dict[Node, Tensor] = {}

    def start_step(self, entry_of: EntryOf) -> None:
        if self._foreseen and self._workspace.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A graph replays whatever is decided now, and advances the counts unseen.
            self._foreseen, self._counts, self._values = [], set(), {}
        if self._foreseen:
            loaded = {count: self._current(count, self._entries(count, entry_of)) for count in self._counts}
            for node in (node for node in self._evaluator.loads if isinstance(node, HasGradient)):
                flags = [self._workspace.has_gradient(node.family, member) for member in self._members(node)]
                loaded[node] = torch.tensor(flags, device=_HOST)
            value_of = self._evaluator.run(loaded)
            self._values = {each: value_of(each) for each in self._results}

    def end_step(self, entry_of: EntryOf) -> None:
        for count in self._counts:
            entries, following = self._entries(count, entry_of), self._following.get(count)
            value = read_later(_joined(entries) if following is None else self._values[following])
            self._remembered[count] = [(weakref.ref(entry), version(entry)) for entry in entries], value

    def is_closed(self, condition: Node, member: int) -> bool:
        """Whether it is known to be."""
        if self.are_readable:
            return not self._workspace.read(condition, member)
        if condition not in self._values:
            return False
        return not self._values[condition].expand(len(self._members(condition)))[member * (condition.family != SHARED)]

    def _members(self, node: Node) -> range:
        return range(len(self._workspace.extents[node.family]))

    def _entries(self, count: Node, entry_of: EntryOf) -> list[Tensor]:
        return [entry_of(count, member) for member in self._members(count)]

    def _current(self, count: Node, entries: list[Tensor]) -> Tensor:
        """The device is asked only at the first step, and after something else has changed the count."""
        if count in self._remembered:
            known, value = self._remembered[count]
            if all(ref() is entry and was == version(entry) for (ref, was), entry in zip(known, entries, strict=True)):
                return value()
        return _joined(entries).to(_HOST, copy=True)


def _joined(entries: list[Tensor]) -> Tensor:
    return entries[0].view(1) if len(entries) == 1 else torch.stack([entry.view(()) for entry in entries])


def _is_counting(node: Node) -> bool:
    is_whole_number = not (node.dtype.is_floating_point or node.axes or node.is_opaque)
    return is_whole_number and isinstance(node, Constant | Elementwise | Cast | StateEntry | HasGradient)
