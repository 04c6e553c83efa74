"""Which tensors a step touches.

Kernels work on raw addresses, while users and frameworks move, cast, swap and unfreeze tensors between steps. So
each step compares a cheap fingerprint of everything that matters, and looks closely only when that differs.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.runtime.operands import is_dense, is_lazy, is_wrapper
from gradtx.compiler.tracing.families import Member
from gradtx.core.engine import State
from gradtx.core.layout import Layout
from gradtx.core.transform import home_device
from gradtx.execution.gradients import GradientReader
from gradtx.tensors.guards import KindGuard
from gradtx.tensors.sharding import is_dtensor, local
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.entries import EntryMaker, Slot
from gradtx_adapters.optim.groups import Group

_END = object()


class Roster:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.maker = layout, EntryMaker(layout)
        self.active: list[Member] = []  # Every parameter that has state.
        self.members: list[Member] = []  # Those of them that have elements.
        self.shared: State = {}
        self.device = torch.device("cpu")
        self.signature: Hashable = None  # Equal while one plan can serve.
        self.obstacle: str | None = None  # Why kernels cannot work on these tensors.
        self.version = 0
        self._params: list[Tensor] = []
        self._slots: dict[int, dict[str, Slot]] = {}
        self.invalidate()

    def invalidate(self) -> None:
        self._objects: list[object] | None = None

    @property
    def is_stale(self) -> bool:
        return self._objects is None

    def update(self, groups: list[Group], state: dict[Tensor, Any], shared: State) -> None:
        if self._has_changed(groups, state, shared):
            with torch.inference_mode(False), torch.no_grad():
                self._refresh(groups, state, shared)

    def _has_changed(self, groups: list[Group], state: dict[Tensor, Any], shared: State) -> bool:
        if self._objects is None or not all(map(operator.is_, _objects(groups, state, shared), self._objects)):
            return True
        if any(param.requires_grad or param.grad is not None for param in self._frozen):
            return True
        params, addresses = self._memory()
        return not all(map(operator.eq, addresses, self._addresses)) or not self._param_guard.holds(params)

    def _memory(self) -> tuple[list[Tensor], Iterator[int]]:
        params, entries = self._active_params, self._entries
        if self._is_sharded:
            with torch.no_grad():
                params, entries = list(map(local, params)), list(map(local, entries))
        return params, map(Tensor.data_ptr, () if self._has_wrappers else itertools.chain(params, entries))

    def _refresh(self, groups: list[Group], state: dict[Tensor, Any], shared: State) -> None:
        params = param_groups.parameters(groups)
        self._follow_replaced(params, state)
        grad_dtypes = {(id(member.param), member.param.dtype): member.grad_dtype for member in self.members}
        names = iter(param_groups.names(groups))
        active, frozen, slots = [], [], {}
        for index, group in enumerate(groups):
            route = param_groups.route_of(self.layout, group)
            for param, name in zip(group["params"], names, strict=False):
                if not (param.requires_grad or param.grad is not None or state.get(param)):
                    frozen.append(param)
                    continue
                flat = state.setdefault(param, {})
                slots[id(param)] = self.maker.complete(name, route, param, flat)
                for key in self._slots.get(id(param), {}).keys() - slots[id(param)].keys():
                    flat.pop(key, None)
                nested: State = {}
                for key, slot in slots[id(param)].items():
                    nested.setdefault(slot.stage, {})[slot.name] = flat[key]
                grad_dtype = (
                    grad_dtypes.get((id(param), param.dtype), param.dtype) if param.grad is None else param.grad.dtype
                )
                active.append(Member(name, route, index, param, grad_dtype, nested))
        self._params, self._slots, self._frozen, self.active = params, slots, frozen, active
        self.members = [member for member in active if member.param.numel()]
        self._active_params, self._member_params = ([each.param for each in some] for some in (active, self.members))
        self.device = home_device(self._member_params or params)
        self._move_shared(shared)
        self._entries = [
            each
            for own in (*(m.state for m in active), self.shared)
            for stage in own.values()
            for each in stage.values()
        ]
        self._is_sharded = any(map(is_dtensor, self._active_params))
        self._has_wrappers = any(map(is_wrapper, map(local, self._active_params + self._entries)))
        self.obstacle = self._find_obstacle()
        self.group_count = len(groups)
        self._describe()
        self.gradients = GradientReader(self.members, self._describe)
        local_params, addresses = self._memory()
        self._addresses, self._param_guard = list(addresses), KindGuard(local_params)
        self._objects = list(_objects(groups, state, shared))

    def _describe(self) -> None:
        def memory(tensor: Any) -> Hashable:
            placements = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None
            return tensor.dtype, tensor.shape, local(tensor).shape, local(tensor).stride(), tensor.device, placements

        members = [(m.name, m.route, m.group, m.grad_dtype, memory(m.param)) for m in self.active]
        self.signature = (self.group_count, self.obstacle, *members, *map(memory, self._entries))
        self.version += 1

    def _follow_replaced(self, params: list[Tensor], state: dict[Tensor, Any]) -> None:
        """A parameter that took another's place in its group inherits its state. Others' state goes."""
        current = set(map(id, params))
        if len(params) == len(self._params):
            for old, new in zip(self._params, params, strict=True):
                if id(old) not in current and old in state and not state.get(new) and old.shape == new.shape:
                    state[new] = state.pop(old)
        for param in self._params:
            if id(param) not in current:
                state.pop(param, None)

    def _move_shared(self, shared: State) -> None:
        for place in self.layout.places:
            for name, fresh in place.initial_shared(self.device).items():
                kept = shared.setdefault(place.name, {}).get(name)
                shared[place.name][name] = fresh if kept is None or kept.is_meta else kept.to(fresh.device, fresh.dtype)
        self.shared = shared

    def _find_obstacle(self) -> str | None:
        if self._has_wrappers:
            return "a parameter is a tensor subclass with no memory of its own"
        if len({param.device for param in self._member_params}) > 1:
            return "the parameters are on several devices"
        spans = []
        for member in self.members:
            param = local(member.param)
            if param.is_meta or not param.numel():
                continue
            if not param.data_ptr() or any(
                size > 1 and not step for size, step in zip(param.shape, param.stride(), strict=True)
            ):
                raise ValueError(
                    f"The parameter {member.name!r} has no memory of its own to update: it is freed or expanded."
                )
            if is_lazy(param):
                raise ValueError(f"The parameter {member.name!r} is a conjugate or negative view. Clone it.")
            if is_dense(param):
                spans.append((param.data_ptr(), param.data_ptr() + param.nbytes, member.name))
        for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
            if start < end:
                return f"the parameters {first!r} and {second!r} share memory"
        return None


def _objects(groups: list[Group], state: dict[Tensor, Any], shared: State) -> Iterator[object]:
    """Every group, parameter and state entry, in an order that shows what belongs to what, and then an end mark."""
    members = (itertools.chain([group], group["params"]) for group in groups)
    entries = map(dict.values, itertools.chain(state.values(), shared.values()))
    return itertools.chain.from_iterable(itertools.chain(members, [state], entries, [[_END]]))
