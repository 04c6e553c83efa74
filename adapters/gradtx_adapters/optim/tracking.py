"""Follows the parameters and their state, which users and frameworks move, cast, swap and unfreeze between steps.

It keeps no tensor between steps, not even weakly: a weak reference would stop `torch.utils.swap_tensors`.
"""

import dataclasses
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy as is_uninitialized

from gradtx.core import progress
from gradtx.core.devices import HOST
from gradtx.core.placing import Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx.execution.inspecting import Inspector, expect, fallback_reason
from gradtx.tensors import staging
from gradtx.tensors.parameters import Operand, ParameterSet, Role, Slot, StepTensors, TensorSpec, TrackedParam
from gradtx.tensors.sharding import Shards, is_dtensor, local
from gradtx.tensors.subclasses import Unwrapping, unwrapped
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim import owners
from gradtx_adapters.optim.entries import OWNER, EntryMaker, is_with_owner
from gradtx_adapters.optim.groups import Group

_GRAD, _VALUES = operator.attrgetter("grad"), operator.methodcaller("values")


class Holdings(NamedTuple):
    """An optimizer's own containers."""

    groups: list[Group]
    state: dict[Tensor, Any]
    shared: MutableMapping[str, Entries]
    home: torch.device | None = None  # Of the shared state, if other parameters than these decide it.


class Trained(NamedTuple):
    """A parameter that has state, or is about to."""

    name: str
    route: Route
    group: int
    param: Tensor


class _Snapshot(NamedTuple):
    outline: list[object]
    pick: Callable[[list[Any]], Sequence[Any]]  # The written tensors, from all that the containers hold.
    frozen: list[int]
    unwrappings: dict[int, Unwrapping]  # Of the parameters of a subclass, by position.
    inspector: Inspector


class ParamTracker:
    def __init__(self, resolved: ResolvedChain, may_compile: bool, maker: EntryMaker) -> None:
        self.resolved, self.maker, self._may_compile = resolved, maker, may_compile
        self.may_lack_state = True
        self._ids: list[int] = []  # Of the parameters, when they were last seen.
        self._snapshot: _Snapshot | None = None
        self._has_state_for_owners = False  # In shards, when the snapshot was taken.

    @property
    def inspector(self) -> Inspector:
        assert self._snapshot is not None
        return self._snapshot.inspector

    def device(self, groups: list[Group]) -> torch.device:
        """An accelerator, if any parameter was on one when they were last read."""
        if self._snapshot:
            return self.inspector.parameters.metric_device
        return next((param.device for param in param_groups.parameters(groups) if not param.is_cpu), HOST)

    def note_parameters(self, groups: list[Group]) -> None:
        """State was put in place for these parameters, and some may have none."""
        self._ids, self.may_lack_state = list(map(id, param_groups.parameters(groups))), True

    def trained(self, holdings: Holdings) -> list[Trained]:
        names, found = iter(param_groups.names(holdings.groups)), []
        for index, group in enumerate(holdings.groups):
            route = param_groups.route_of(self.resolved, group)
            for param, name in zip(group["params"], names, strict=False):
                if _is_trained(param) or holdings.state.get(param):
                    found.append(Trained(name, route, index, param))
        return found

    @torch.inference_mode(False)
    @torch.no_grad()
    @progress.showing("making the state")
    def make_missing_state(self, holdings: Holdings) -> list[Trained]:
        self._follow_replaced(holdings)
        trained = self.trained(holdings)
        states = [holdings.state.setdefault(each.param, {}) for each in trained]
        # The largest come first, so that their temporaries fit into the room that the others will take.
        pairs = sorted(zip(trained, states, strict=True), key=lambda pair: -pair[0].param.numel())
        empty = [state for each, state in pairs if not state and self.maker.is_offloaded(each.param)]
        try:
            with self.making_host_state(trained) if empty else nullcontext():
                for each, state in pairs:
                    self.maker.fill(each.name, each.route, each.param, state)
        except torch.OutOfMemoryError:
            for state in empty:
                state.clear()
            raise
        self.maker.fill_shared(holdings.shared, self._home(holdings, trained))
        self.may_lack_state = False
        return trained

    def making_host_state(self, trained: list[Trained]) -> AbstractContextManager[None]:
        """An error for a lack of memory then says how much an offloaded step needs."""
        offloaded, needed = [each for each in trained if self.maker.is_offloaded(each.param)], staging.pool_bytes()
        for name, route, _, param in offloaded:
            needed += local(param).nbytes
            with suppress(Exception):  # A user's `init` may need real values.
                needed += self.maker.state_bytes(name, route, param)
        return staging.host_memory(needed) if offloaded else nullcontext()

    def _home(self, holdings: Holdings, trained: list[Trained]) -> torch.device:
        with_elements = [each.param for each in trained if each.param.numel()]
        return holdings.home or self.maker.home(with_elements or param_groups.parameters(holdings.groups))

    @torch.inference_mode(False)
    @torch.no_grad()
    def make_state_fit(self, holdings: Holdings, *, to_device: bool) -> list[Trained]:
        """Make state follow its parameter's dtype and shards. State that was offloaded comes back only `to_device`."""
        trained = self.make_missing_state(holdings)
        for each in trained:
            self.maker.fit(each.name, each.route, each.param, holdings.state[each.param], to_device)
        self.maker.fit_shared(holdings.shared, self._home(holdings, trained))
        return trained

    @torch.inference_mode(False)
    def hand_to_owners(self, holdings: Holdings) -> bool:
        """Whether there was anything to hand over since the last `read`. All ranks must call it."""
        if not self._has_state_for_owners:
            return False
        found = list(self._with_owners(self.trained(holdings)))
        turns = owners.in_turn((each.route, shards) for each, shards, _ in found)
        for (each, shards, keys), turn in zip(found, turns, strict=True):
            owners.hand_over(holdings.state[each.param], keys, shards, turn)
        self._has_state_for_owners = False
        return True

    @torch.inference_mode(False)
    @torch.no_grad()
    def return_to_shards(self, trained: list[Trained], holdings: Holdings) -> None:
        """All ranks must call it."""
        for (name, route, _, param), shards, keys in self._with_owners(trained):
            if OWNER in holdings.state[param]:
                owners.return_to_shards(holdings.state[param], keys, self.maker.kept(name, route, param), shards)

    def _with_owners(self, trained: list[Trained]) -> Iterator[tuple[Trained, Shards, list[str]]]:
        for each in trained:
            shards = Shards.of(each.name, each.param)
            if shards and (keys := owners.keys_for_owner(self.maker.kept(each.name, each.route, each.param), shards)):
                yield each, shards, keys

    def read(self, holdings: Holdings) -> tuple[ParameterSet, StepTensors]:
        """This step's tensors, checked. It looks closely only if something has changed since the last."""
        tensors = self._read(holdings)
        if tensors is None:
            self._take_snapshot(holdings)
            tensors = self._read(holdings)
            assert tensors is not None
        return self.inspector.parameters, tensors

    def _read(self, holdings: Holdings) -> StepTensors | None:
        if self._snapshot is None:
            return None
        outline, pick, frozen, unwrappings, inspector = self._snapshot
        contents, current_outline = _contents(holdings)
        if current_outline != outline or any(_is_trained(contents[position]) for position in frozen):
            return None
        written = list(pick(contents))
        grads = list(map(_GRAD, written[: len(inspector.parameters.tracked)]))
        wrapped = [(position, written[position], unwrapping) for position, unwrapping in unwrappings.items()]
        for position, param, unwrapping in wrapped:
            if not unwrapping.fits(param):
                return None
            written[position] = unwrapping.read(param)
            grads[position] = None if param.grad is None else unwrapped(param.grad)
        tensors = inspector.inspect(written, grads)
        return tensors._replace(wrapped=wrapped) if tensors and wrapped else tensors

    @progress.showing("looking at the parameters")
    def _take_snapshot(self, holdings: Holdings) -> None:
        earlier = self._snapshot.inspector.parameters.tracked if self._snapshot else ()
        grad_dtypes = {(member.name, member.param.dtype): member.grad_dtype for member in earlier}
        if self._may_compile:
            expect(len(self._ids))
        trained = self.make_state_fit(holdings, to_device=True)
        unwrappings = {at: found for at, each in enumerate(trained) if (found := Unwrapping.of(each.param))}
        written = [
            unwrappings[at].read(each.param) if at in unwrappings else each.param for at, each in enumerate(trained)
        ]

        def added(entry: Tensor) -> TensorSpec:
            written.append(entry)
            return TensorSpec.of(len(written) - 1, entry)

        members = []
        for position, (name, route, group, param) in enumerate(trained):
            spec, flat = TensorSpec.of(position, written[position]), holdings.state[param]
            slots, owner = {}, None
            for key, own in self.maker.kept(name, route, param).items():
                entry = added(flat[key])
                if is_with_owner(flat, key, own, param):
                    entry, owner = entry._replace(shape=tuple(own.shape)), flat[OWNER]
                slots[Slot(Role.ENTRY, own.placed.name, own.name)] = Operand(entry, own.spec)
            known_dtype = grad_dtypes.get((name, spec.dtype), spec.dtype)
            grad_dtype = known_dtype if param.grad is None else param.grad.dtype.to_real()
            shards, source = Shards.of(name, param), spec.device if self.maker.is_offloaded(param) else None
            members.append(TrackedParam(name, route, group, spec, grad_dtype, slots, shards, owner, source))
        shared = {
            Slot(Role.ENTRY, stage, name): Operand.shared(added(entry))
            for stage, entries in holdings.shared.items()
            for name, entry in entries.items()
        }
        described = ParameterSet(tuple(members), shared, len(holdings.groups), self._home(holdings, trained), None)
        takes_turns = len(holdings.state) > len(trained)
        parameters = dataclasses.replace(
            described, fallback_reason=fallback_reason(described, written), takes_turns=takes_turns
        )

        self._has_state_for_owners = any(
            is_dtensor(holdings.state[each.param][key]) for each, _, keys in self._with_owners(trained) for key in keys
        )
        contents, outline = _contents(holdings)
        # One tensor may stand in two places, so its identity would not do.
        ends = itertools.accumulate(map(len, holdings.state.values()), initial=len(self._ids))
        starts = dict(zip(map(id, holdings.state), ends, strict=False))
        params = {each: position for position, each in enumerate(self._ids)}
        order = [params[id(each.param)] for each in trained]
        frozen = sorted(set(range(len(self._ids))) - set(order))
        for name, route, _, param in trained:
            flat = holdings.state[param]
            order += [starts[id(param)] + list(flat).index(key) for key in self.maker.kept(name, route, param)]
        order += range(len(contents) - sum(map(len, holdings.shared.values())), len(contents))
        pick = operator.itemgetter(*order) if len(order) > 1 else lambda contents: [contents[each] for each in order]
        self._snapshot = _Snapshot(
            outline, pick, frozen, unwrappings, Inspector(parameters, written, self._may_compile)
        )

    def _follow_replaced(self, holdings: Holdings) -> None:
        """A parameter that took the place of one that no longer exists inherits its state.

        One that has left the groups but still exists keeps its own, since it may come back.
        """
        params, state = param_groups.parameters(holdings.groups), holdings.state
        ids = list(map(id, params))
        in_their_places = zip(self._ids, params, strict=True) if len(ids) == len(self._ids) else ()
        heirs = {old: new for old, new in in_their_places if not state.get(new) and not is_uninitialized(new)}
        present = set(ids)
        absent = {id(param): param.shape for param in state if isinstance(param, Tensor) and id(param) not in present}
        heirs = {old: new for old, new in heirs.items() if absent.get(old) == new.shape}
        for old, entries in _pop_dead(state, absent.keys(), looks_closely=bool(heirs)).items():
            if old in heirs:
                state[heirs[old]] = entries
        self._ids = ids


def _pop_dead(state: dict[Tensor, Any], ids: Collection[int], looks_closely: bool) -> dict[int, Any]:
    """Take out the state of those of these parameters that nothing else holds, or that never had values."""
    weak = {id(param): (weakref.ref(param), state.pop(param)) for param in list(state) if id(param) in ids}
    if looks_closely and any(ref() is not None for ref, _ in weak.values()):
        gc.collect()
    dead = {}
    for key, (ref, entries) in weak.items():
        if (param := ref()) is None or param.is_meta:
            dead[key] = entries
        else:
            state[param] = entries
    return dead


def _is_trained(param: Tensor) -> bool:
    return (param.requires_grad or param.grad is not None) and not is_uninitialized(param)


def _dicts(holdings: Holdings) -> list[dict[str, Any]]:
    return [*holdings.state.values(), *holdings.shared.values()]


def _contents(holdings: Holdings) -> tuple[list[Any], list[object]]:
    """Every parameter and state entry, and an outline that is equal while each position has the same meaning."""
    groups, state, shared, _ = holdings
    dicts, flatten = _dicts(holdings), itertools.chain.from_iterable
    contents = list(flatten(group["params"] for group in groups))
    outline: list[object] = [
        [(len(group["params"]), group.get("branch"), list(group.get("param_names", ()))) for group in groups],
        *(list(map(id, contents)), list(map(id, state)), list(shared)),
        *(list(map(len, dicts)), list(flatten(dicts))),
    ]
    contents += flatten(map(_VALUES, dicts))
    return contents, outline
