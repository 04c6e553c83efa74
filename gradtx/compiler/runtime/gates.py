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
from gradtx.compiler.ir.nodes import SHARED, Cast, Constant, Elementwise, Node, StateEntry
from gradtx.compiler.planning.bodies import body_of
from gradtx.compiler.runtime.evaluating import evaluate
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.tensors.reading import read_later
from gradtx.torch_internals import version

READABLE_DEVICES = ("cpu",)
_HOST = torch.device("cpu")


class Gates:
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
        self._body = body_of([(each, each) for each in (*self._foreseen, *self._following.values())], [], ())
        self._remembered: dict[Node, tuple[weakref.ref[Tensor], int, Callable[[], Tensor]]] = {}
        self._values: dict[Node, Tensor] = {}

    def start_step(self, entry_of: Callable[[Node], Tensor]) -> None:
        if self._foreseen and self._workspace.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A graph replays whatever is decided now, and advances the counts unseen.
            self._foreseen, self._counts, self._values = [], set(), {}
        if self._foreseen:
            counts = {count: self._current(count, entry_of(count)) for count in self._counts}
            self._values = evaluate(self._body, counts, _HOST, []) | counts

    def end_step(self, entry_of: Callable[[Node], Tensor]) -> None:
        for count in self._counts:
            entry, following = entry_of(count), self._following.get(count)
            value = read_later(entry if following is None else self._values[following])
            self._remembered[count] = weakref.ref(entry), version(entry), value

    def is_closed(self, condition: Node, member: int) -> bool:
        """Whether it is known to be."""
        if self.are_readable:
            return not self._workspace.read(condition, member)
        return condition in self._values and not self._values[condition]

    def _current(self, count: Node, entry: Tensor) -> Tensor:
        """The device is asked only at the first step, and after something else has changed the count."""
        if count in self._remembered:
            known, known_version, value = self._remembered[count]
            if known() is entry and known_version == version(entry):
                return value()
        return entry.to(_HOST, copy=True)


def _is_counting(node: Node) -> bool:
    is_whole_number = not (node.dtype.is_floating_point or node.axes or node.is_opaque)
    return is_whole_number and node.family == SHARED and isinstance(node, Constant | Elementwise | Cast | StateEntry)
