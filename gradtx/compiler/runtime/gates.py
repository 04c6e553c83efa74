"""What the host knows of a step's gates, without waiting for the device.

On the CPU it reads any of them. For another device it repeats the arithmetic of the gates that depend on nothing but
counts, such as that of `accumulate` and of periodic rules. Where a guard decides whether a count advances, the
count is copied to the host after each step, and read at the next.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import SHARED, Cast, Constant, Elementwise, HasGradient, InSlot, Node, StateEntry, Store
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.bodies import body_of
from gradtx.compiler.runtime.evaluating import Evaluator
from gradtx.compiler.runtime.workspace import Workspace
from gradtx.core.devices import HOST, is_capturing
from gradtx.tensors import counts

EntryOf = Callable[[Node, int], Tensor]


def are_readable(device: torch.device) -> bool:
    return device == HOST


class Gates:
    """On the host, a value is a vector with an element for each member of its family."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._are_readable = workspace, are_readable(workspace.device)
        step, conditions = workspace.plan.step, {each for terms in workspace.plan.conditions.values() for each in terms}
        self._foreseen = [
            each for each in conditions if not self._are_readable and all(map(_is_counting, reachable([each])))
        ]
        self._counts: set[Node] = {node for node in reachable(self._foreseen) if isinstance(node, StateEntry)}

        def entry_name(node: Node) -> object:
            """A pure step reads an entry from one slot, and writes it into another."""
            assert isinstance(node, InSlot)
            return node.family, step.families[node.family].slots[node.position][0].target

        def is_known(node: Node) -> bool:
            return node in self._counts if isinstance(node, StateEntry) else _is_counting(node)

        writes = [each for each in step.writes if isinstance(each.target, InSlot) and _is_count(each.target)]
        own = set(map(entry_name, self._counts))
        self._own_writes = [each for each in writes if entry_name(each.target) in own]
        # Another program may foresee gates by these, as a portion inside backward does.
        self._other_writes: list[Store] = [
            each
            for each in writes
            if each.target.family == SHARED and each not in self._own_writes and not self._are_readable
        ]
        following = [each.value for each in self._own_writes if all(map(is_known, reachable([each.value])))]
        self._results = [*self._foreseen, *following]
        self._evaluator = Evaluator(body_of([(each, each) for each in self._results], [], ()), HOST)
        self._values: dict[Node, Tensor] = {}
        self._is_captured = False

    def start_step(self, entry_of: EntryOf) -> None:
        # A graph would replay whatever is decided now.
        self._values, self._is_captured = {}, is_capturing(self._workspace.device)
        if self._foreseen and not self._is_captured:
            loaded = {count: counts.on_host(self._entries(count, entry_of)) for count in self._counts}
            for node in (node for node in self._evaluator.loads if isinstance(node, HasGradient)):
                flags = [self._workspace.has_gradient(node.family, member) for member in self._members(node)]
                loaded[node] = torch.tensor(flags, device=HOST)
            values = self._evaluator.run(loaded)
            found = loaded | {each: values[value] for each, value in self._evaluator.body.stores}
            self._values = {each: found[each] for each in self._results}

    def end_step(self, entry_of: EntryOf) -> None:
        for write in (*self._own_writes, *self._other_writes):
            entries = self._entries(write.target, entry_of)
            if self._is_captured:
                counts.stop_following(entries)
            elif write.value in self._values:
                counts.remember(entries, self._values[write.value].detach)
            elif write in self._own_writes or counts.is_followed(entries[0]):
                counts.fetch(entries)

    def is_open(self, condition: Node, member: int) -> bool | None:
        """None if only the device can tell."""
        if condition.axes:
            return None
        member *= condition.family != SHARED
        if isinstance(condition, HasGradient):
            return self._workspace.has_gradient(condition.family, member)
        if self._are_readable:
            return bool(self._workspace.read(condition, member))
        if condition in self._values:
            return bool(self._values[condition].expand(len(self._members(condition)))[member])
        if not condition.applies(Op.AND):
            return None
        terms = {self.is_open(each, member) for each in condition.args}
        return False if False in terms else None if None in terms else True

    def is_closed(self, condition: Node, member: int) -> bool:
        """Whether it is known to be."""
        return self.is_open(condition, member) is False

    def _members(self, node: Node) -> range:
        return range(len(self._workspace.extents[node.family]))

    def _entries(self, count: Node, entry_of: EntryOf) -> list[Tensor]:
        return [entry_of(count, member) for member in self._members(count)]


def _is_count(node: Node) -> bool:
    return counts.is_count(node.dtype, node.axes) and not node.is_opaque


def _is_counting(node: Node) -> bool:
    return _is_count(node) and isinstance(node, Constant | Elementwise | Cast | StateEntry | HasGradient)
