"""Takes a pure step with a stepper, whose program writes its results into fresh tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core.devices import without_autocast
from gradtx.core.entries import EntrySpecs
from gradtx.core.hyperparameters import Scalar
from gradtx.core.inputs import by_parameter
from gradtx.core.numerics import working_dtype
from gradtx.core.ordering import gives_updates
from gradtx.core.placing import Route
from gradtx.core.resolving import CHAIN, is_one_number
from gradtx.core.transform import Transform, TreeState, home_device
from gradtx.core.tree import Flattened, PyTree, as_real
from gradtx.execution.inspecting import Inspector, fallback_reason
from gradtx.execution.metrics import Metrics, shown_positions
from gradtx.execution.stepper import Stepper, warn_once
from gradtx.execution.tensor_inputs import Inputs
from gradtx.tensors import memory
from gradtx.tensors.allocating import Recycler
from gradtx.tensors.parameters import Operand, ParameterSet, Role, Slot, Slots, TensorSpec, TrackedParam

_MOST_CALLS = 8
_WARNING = "fuse runs eagerly, with no kernels and at worst by the plain rules"


class NotFused(Exception):
    """The plain rules must run. The message completes "because ...", and is empty where they raise or upgrade."""


class PureStepper:
    """Keeps a call for each of the latest kinds of argument. `result` is `UPDATE` or `NEW_PARAM`."""

    def __init__(self, tx: Transform, result: Role, donate: bool) -> None:
        self._tx, self._result, self._donate = Transform(tx._items), result, donate
        self._calls: list[_Call] = []
        self._warn = warn_once(_WARNING) if result is Role.UPDATE else lambda _: None

    def step(self, state: PyTree, grads: PyTree, params: PyTree, keywords: dict[str, Any]) -> tuple[PyTree, Any]:
        resolved = self._tx._resolved
        given = resolved.split_keywords(keywords, isinstance(params, Tensor))
        if not all(map(is_one_number, given.values())):
            given = by_parameter(given, Flattened(params).tensors)
        resolved.require_inputs(given)
        chosen = {each.full_name: each.choose(keywords, {}) for each in resolved.hyperparameters}
        (leaves, structure), (entries, layout) = optree.tree_flatten(params), optree.tree_flatten(state)
        try:
            flat_grads = [_dense(grad) for grad in structure.flatten_up_to(grads)]
        except ValueError:
            raise NotFused from None
        leaves_given: list[Any] = optree.tree_leaves(given)  # type: ignore[arg-type]
        scalars = [each for own in (*chosen.values(), leaves_given) for each in own]
        tensors = (*leaves, *entries, *flat_grads, *scalars)
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors):
            raise NotFused("an argument requires grad. Call it under torch.no_grad(), unless you differentiate it")
        key = structure, layout, tuple(given)
        with torch.no_grad():
            for call in (call for call in self._calls if call.key == key):
                if found := call.step(leaves, entries, flat_grads, chosen, given):
                    # Not by the call's own trees, which are equal even if a dict's keys have another order.
                    return structure.unflatten(found[0]), layout.unflatten(found[1])
            call = self._call(key, state, flat_grads, params)
            self._calls = [call, *self._calls[: _MOST_CALLS - 1]]
            if found := call.step(leaves, entries, flat_grads, chosen, given):
                return structure.unflatten(found[0]), layout.unflatten(found[1])
        raise NotFused

    def _call(self, key: tuple[Any, ...], state: PyTree, grads: list[Any], params: PyTree) -> "_Call":
        tree = Flattened(params)
        tensors = [*tree.tensors.values(), *optree.tree_leaves(state), *(each for each in grads if each is not None)]
        if not all(isinstance(each, Tensor) for each in tensors) or not any(map(Tensor.numel, tree.tensors.values())):
            raise NotFused
        if any(each.is_meta for each in tensors):
            raise NotFused
        if any(memory.is_wrapper(each) or each.layout != torch.strided for each in tensors):
            raise NotFused("a tensor is a subclass with no memory of its own, such as a DTensor")
        if len({each.device for each in tensors}) > 1:
            raise NotFused("the tensors are on several devices")
        return _Call(key, self._tx, self._result, self._donate, tree, state, grads, self._warn)


class _Call:
    """Serves one kind of arguments.

    The step's tensors are the parameters, the leaves of the state that it reads, and then the fresh ones.
    """

    def __init__(
        self,
        key: tuple[Any, ...],
        tx: Transform,
        result: Role,
        donate: bool,
        tree: Flattened,
        state: PyTree,
        grads: list[Tensor | None],
        warn: Callable[[str], None],
    ) -> None:
        self._stepper = Stepper(None, warn=warn)
        self.key, self._resolved, self._result, self._donate = key, tx._resolved, result, donate
        resolved, self._device = self._resolved, home_device(tree.tensors.values())
        routes = {name: resolved.route(name, param) for name, param in tree.tensors.items()}
        self._routes = list(dict.fromkeys(routes.values()))
        self._entries = optree.tree_leaves(state)
        # The same tree, with each leaf's position in its place.
        self._places: Any = key[1].unflatten(range(len(self._entries)))
        self._recycler = Recycler()
        self._read: list[int] = []
        self._fresh: list[TensorSpec] = []
        self._replaced: dict[int, int] = {}  # From a leaf of the state to the fresh tensor that takes its place.
        if state is not None:
            _check_layout(tx, tree, routes, state)
        tracked = [
            self._tracked(at, name, routes[name], param, grads[at])
            for at, (name, param) in enumerate(tree.tensors.items())
        ]
        shared: Slots = {}
        for stage, part in (self._places or {}).items():
            shared |= self._entry_slots(stage, part.get("shared", {}), None, donate)
        if "skipped_total" in (self._places or {}).get(CHAIN, {}).get("metrics", ()):
            shared |= self._entry_slots(CHAIN, {"skips": self._places[CHAIN]["metrics"]["skipped_total"]}, None, False)
        parameters = self._parameters = self._numbered(tracked, shared)
        written = self._written(list(tree.tensors.values()), self._entries)
        del self._entries  # It holds none of the caller's tensors.
        if reason := _why_plain(parameters, written, donate):
            raise NotFused(reason)
        self._inspector = Inspector(parameters, written, True, is_in_place=donate)
        self._summaries = resolved.summaries(routes.items())
        self._metrics: list[tuple[int, int | Tensor]] | None = None  # Each leaf's place, and its positions in a step's.
        always = {route: gives_updates(resolved.stages_on(route)) for route in self._routes}
        # For each parameter: where its result is, and whether it has one without a gradient.
        self._results = [(each.slots[Slot(result)].tensor.position, always[each.route]) for each in parameters.tracked]
        self._empty = {each.param.position for each in parameters.tracked if 0 in each.param.shape}

    def step(
        self,
        params: list[Tensor],
        entries: list[Tensor],
        grads: list[Any],
        chosen: dict[str, tuple[Scalar, ...]],
        inputs: Inputs,
    ) -> tuple[list[Any], list[Tensor]] | None:
        """The leaves of the results and of the state. None if the tensors are not of the call's kinds."""
        written = self._written(params, entries)
        try:
            tensors = self._inspector.inspect(written, list(grads))
        except (TypeError, ValueError):
            return None
        if tensors is None:
            return None
        in_place = written[len(params) : len(params) + len(self._read)] if self._donate else []
        changed = [each for each, at in zip(in_place, self._read, strict=False) if at not in self._replaced]
        tensors = tensors._replace(bump_versions=lambda _: torch.autograd.graph.increment_version(changed))
        given = {name: each if isinstance(each, Tensor | dict) else float(each) for name, each in inputs.items()}
        with without_autocast(self._device):
            metrics = self._stepper.step(self._resolved, self._parameters, tensors, self._scalars(chosen), given)
        self._metrics, vector = self._find_metrics(metrics) if self._metrics is None else self._metrics, metrics.vector
        following, first_fresh, values = list(entries), len(written) - len(self._fresh), vector.unbind()
        for place, position in self._replaced.items():
            following[place] = written[first_fresh + position]
        for place, at in self._metrics:
            following[place] = values[at] if isinstance(at, int) else vector[at].amax()
        results = [self._result_of(at, written, grad) for at, grad in enumerate(grads)]
        return results, following

    def _result_of(self, at: int, written: list[Tensor], grad: Tensor | None) -> Tensor | None:
        position, is_always_given = self._results[at]
        if at in self._empty or (grad is None and not is_always_given):
            return written[at] if self._result is Role.NEW_PARAM else grad
        return torch.view_as_complex(written[position]) if written[at].is_complex() else written[position]

    def _written(self, params: list[Tensor], entries: Sequence[Tensor]) -> list[Tensor]:
        made = [self._recycler.empty(each.shape, each.strides, each.dtype, self._device) for each in self._fresh]
        self._recycler.drop_spares()
        return [*params, *(entries[at] for at in self._read), *made]

    def _scalars(self, chosen: dict[str, tuple[Scalar, ...]]) -> list[Scalar]:
        """Each route is a param group."""
        resolved, scalars = self._resolved, list[Scalar]()
        rows = [(resolved.group_row, resolved.hyperparameters_on(route)) for route in self._routes]
        for row, hyperparameters in (*rows, (resolved.shared_row, resolved.shared_hyperparameters)):
            own: list[Scalar] = [0.0] * row.width
            for each in hyperparameters:
                row.put(own, each, chosen[each.full_name])
            scalars += own
        return scalars

    def _tracked(self, position: int, name: str, route: Route, param: Tensor, grad: Tensor | None) -> TrackedParam:
        spec, slots = TensorSpec.of(position, param), Slots()
        for placed in (placed for placed in self._resolved.stages_on(route) if placed.stage.init):
            places = self._places[placed.name]["params"][name]
            specs = placed.stage.describe(as_real(param), {key: self._entries[at] for key, at in places.items()}, name)
            slots |= self._entry_slots(placed.name, places, specs, self._donate or not param.numel())
        dtype = spec.dtype if self._result is Role.NEW_PARAM else working_dtype(spec.dtype)
        if self._result is Role.NEW_PARAM and grad is not None and grad.dtype.to_real() != working_dtype(spec.dtype):
            raise NotFused  # torch would add in another dtype.
        slots[Slot(self._result)] = Operand.like_param(self._new(spec._replace(dtype=dtype)))
        usual_dtype = working_dtype(spec.dtype) if self._result is Role.NEW_PARAM else spec.dtype
        grad_dtype = usual_dtype if grad is None else grad.dtype.to_real()
        return TrackedParam(name, route, self._routes.index(route), spec, grad_dtype, slots, None)

    def _entry_slots(self, stage: str, places: dict[str, int], specs: EntrySpecs | None, is_in_place: bool) -> Slots:
        """Positions count the entries that are read from 0, and the fresh ones from -1 down, until `_numbered`."""
        slots = Slots()
        for name, place in places.items():
            tensor = TensorSpec.of(len(self._read), self._entries[place])
            slot = Slot(Role.ENTRY if is_in_place else Role.OLD_ENTRY, stage, name)
            slots[slot] = Operand.shared(tensor) if specs is None else Operand(tensor, specs[name])
            self._read.append(place)
            if not is_in_place:
                self._replaced[place] = len(self._fresh)
                slots[slot.target] = slots[slot]._replace(tensor=self._new(tensor))
        return slots

    def _new(self, like: TensorSpec) -> TensorSpec:
        is_dense = memory.is_dense(like.shape, like.strides)
        self._fresh.append(like if is_dense else like._replace(strides=memory.contiguous_strides(like.shape)))
        return self._fresh[-1]._replace(position=-len(self._fresh))

    def _numbered(self, tracked: list[TrackedParam], shared: Slots) -> ParameterSet:
        def placed(spec: TensorSpec) -> TensorSpec:
            offset = spec.position if spec.position >= 0 else len(self._read) - 1 - spec.position
            return spec._replace(position=len(tracked) + offset)

        def numbered(slots: Slots) -> Slots:
            return {slot: Operand(placed(tensor), spec) for slot, (tensor, spec) in slots.items()}

        members = tuple(each._replace(slots=numbered(each.slots)) for each in tracked)
        return ParameterSet(members, numbered(shared), len(self._routes), self._device, None)

    def _find_metrics(self, metrics: Metrics) -> list[tuple[int, int | Tensor]]:
        shown = shown_positions(metrics.positions, self._summaries)
        return [
            (place, at if isinstance(at := shown[name], int) else torch.tensor(at, device=self._device))
            for part in (self._places or {}).values()
            for name, place in part.get("metrics", {}).items()
        ]


def _dense(grad: Any) -> Any:
    return grad.to_dense() if isinstance(grad, Tensor) and grad.layout != torch.strided else grad


def _why_plain(parameters: ParameterSet, written: list[Tensor], donate: bool) -> str | None:
    if any(memory.is_freed(each) or memory.is_lazy(each) for each in written):
        return "a tensor is freed, or is a conjugate or negative view"
    try:
        return fallback_reason(parameters, written) if donate else None
    except ValueError:
        return "a tensor that was donated, or a parameter, is expanded"


def _check_layout(tx: Transform, tree: Flattened, routes: dict[str, Route], state: TreeState) -> None:
    """Kernels trust every shape, so the state must be just as `init` makes it."""
    outlines: dict[object, dict[str, Any]] = {}

    def outline(name: str, param: Tensor) -> dict[str, Any]:
        stages = [each for each in tx._resolved.stages_on(routes[name]) if each.stage.init]
        kind = routes[name], param.shape, param.dtype, any(each.stage.reads_name for each in stages) and name
        if kind not in outlines:
            outlines[kind] = {each.name: _outline(each.stage.initial_entries(name, as_real(param))) for each in stages}
        return outlines[kind]

    expected = tx._laid_out(tree, lambda placed, name: outline(name, tree.tensors[name])[placed.name])
    if not isinstance(state, dict) or _outline(state) != _outline(expected):
        raise NotFused


def _outline(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _outline(each) for key, each in tree.items()}
    return (tree.shape, tree.dtype) if isinstance(tree, Tensor) else tree
