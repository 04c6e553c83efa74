"""Takes a pure step with a compiled program, which finds the tensors for its results among a parameter's state."""

from collections.abc import Sequence
from typing import Any, Literal

import optree
import torch
from torch import Tensor

from gradtx import compiler
from gradtx.core.axes import full_dims
from gradtx.core.entries import EntrySpec
from gradtx.core.hyperparameters import Scalar
from gradtx.core.numerics import without_autocast, working_dtype
from gradtx.core.ordering import gives_updates
from gradtx.core.placing import Route
from gradtx.core.resolving import CHAIN
from gradtx.core.transform import Transform, TreeState, home_device
from gradtx.core.tree import Flattened, PyTree, as_real
from gradtx.execution.inspecting import Inspector, why_eager
from gradtx.execution.interrupts import signals_deferred
from gradtx.execution.metrics import metric_names, shown_positions
from gradtx.execution.program import Program
from gradtx.tensors import memory
from gradtx.tensors.allocating import Recycler
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import FRESH, ParameterSet, StateSpec, TensorSpec, TrackedParam

_MOST_PLANS = 8
Result = Literal["update", "param"]


class NotFused(Exception):
    """The plain rules must run. The message completes "because ...", and is empty where they raise or upgrade."""


class PureStepper:
    """Keeps a plan for each of the latest kinds of argument."""

    def __init__(self, tx: Transform, result: Result, donate: bool) -> None:
        self._tx, self._result, self._donate = Transform(tx._items), result, donate
        self._plans: list[_Plan] = []
        self._failure: str | None = None

    def step(self, state: PyTree, grads: PyTree, params: PyTree, keywords: dict[str, Any]) -> tuple[PyTree, Any]:
        resolved = self._tx._resolved
        given = resolved.split_keywords(keywords)
        resolved.require_inputs(given)
        chosen = {each.full_name: each.choose(keywords, {}) for each in resolved.hyperparameters}
        (leaves, structure), (entries, layout) = optree.tree_flatten(params), optree.tree_flatten(state)
        try:
            flat_grads = [_dense(grad) for grad in structure.flatten_up_to(grads)]
        except ValueError:
            raise NotFused from None
        numbers = [each for scalars in (*chosen.values(), given.values()) for each in scalars]
        tensors = (*leaves, *entries, *flat_grads, *numbers)
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors):
            raise NotFused("an argument requires grad. Call it under torch.no_grad(), unless you differentiate it")
        key = structure, layout, tuple(given)
        with torch.no_grad():
            for plan in (plan for plan in self._plans if plan.key == key):
                if found := plan.step(leaves, entries, flat_grads, chosen, given):
                    # Not by the plan's own trees, which are equal even if a dict's keys have another order.
                    return structure.unflatten(found[0]), layout.unflatten(found[1])
            plan = self._plan(key, state, flat_grads, params)
            self._plans = [plan, *self._plans[: _MOST_PLANS - 1]]
            if found := plan.step(leaves, entries, flat_grads, chosen, given):
                return structure.unflatten(found[0]), layout.unflatten(found[1])
        raise NotFused

    def _plan(self, key: tuple[Any, ...], state: PyTree, grads: list[Any], params: PyTree) -> "_Plan":
        if self._failure:
            raise NotFused(self._failure)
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
        try:
            return _Plan(key, self._tx, self._result, self._donate, tree, state, grads)
        except (compiler.BackendError, compiler.Unfusable) as error:
            self._failure = str(error) if isinstance(error, compiler.BackendError) else f"the model {error}"
            raise NotFused(self._failure) from None


class _Plan:
    """The step's tensors are the parameters, the leaves of the state that it reads, and then the fresh ones."""

    def __init__(
        self,
        key: tuple[Any, ...],
        tx: Transform,
        result: Result,
        donate: bool,
        tree: Flattened,
        state: PyTree,
        grads: list[Tensor | None],
    ) -> None:
        self.key, self._resolved, self._result, self._donate = key, tx._resolved, result, donate
        resolved, self._device = self._resolved, home_device(tree.tensors.values())
        routes = {name: resolved.route(name, param) for name, param in tree.tensors.items()}
        self._routes = list(dict.fromkeys(routes.values()))
        self._entries = optree.tree_leaves(state)
        # The same tree, with each leaf's position in its place.
        self._places: Any = key[1].unflatten(range(len(self._entries)))
        self._recycler = Recycler(is_reclaimable=False)
        self._read: list[int] = []
        self._fresh: list[TensorSpec] = []
        self._replaced: dict[int, int] = {}  # From a leaf of the state to the fresh tensor that takes its place.
        if state is not None:
            _check_layout(tx, tree, routes, state)
        tracked = [
            self._tracked(at, name, routes[name], param, grads[at])
            for at, (name, param) in enumerate(tree.tensors.items())
        ]
        shared: StateSpec = {}
        for stage, part in (self._places or {}).items():
            shared |= self._described(stage, part.get("shared", {}), donate)
        if "skipped_total" in (self._places or {}).get(CHAIN, {}).get("metrics", ()):
            shared |= self._described(CHAIN, {"skips": self._places[CHAIN]["metrics"]["skipped_total"]}, False)
        parameters = self._numbered(tracked, shared)
        written = self._written(list(tree.tensors.values()), self._entries)
        del self._entries  # A plan holds none of the caller's tensors.
        if reason := _why_plain(parameters, written, donate):
            raise NotFused(reason)
        self._program: Program = compiler.compile_step(resolved, parameters, key[2], Collectives(), None, native=True)
        self._inspector = Inspector(parameters, written, True, is_in_place=donate)
        self._find_metrics(routes)
        always = {route: gives_updates(resolved.stages_on(route)) for route in self._routes}
        # For each parameter: where its result is, and whether it has one without a gradient.
        self._results = [(each.state[FRESH][result].position, always[each.route]) for each in parameters.tracked]
        self._empty = {each.param.position for each in parameters.tracked if 0 in each.param.shape}

    def step(
        self,
        params: list[Tensor],
        entries: list[Tensor],
        grads: list[Any],
        chosen: dict[str, tuple[Scalar, ...]],
        inputs: dict[str, Scalar],
    ) -> tuple[list[Any], list[Tensor]] | None:
        """The leaves of the results and of the state. None if the tensors are not of the plan's kinds."""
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
        numbers = [
            *self._numbers(chosen),
            *(each if isinstance(each, Tensor) else float(each) for each in inputs.values()),
        ]
        with without_autocast(self._device), self._program.prepare(tensors, numbers) as write, signals_deferred():
            vector = write()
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
            return written[at] if self._result == "param" else grad
        return torch.view_as_complex(written[position]) if written[at].is_complex() else written[position]

    def _written(self, params: list[Tensor], entries: Sequence[Tensor]) -> list[Tensor]:
        made = [self._recycler.empty(each.shape, each.strides, each.dtype, self._device) for each in self._fresh]
        self._recycler.drop_spares()
        return [*params, *(entries[at] for at in self._read), *made]

    def _numbers(self, chosen: dict[str, tuple[Scalar, ...]]) -> list[Scalar]:
        """Each route is a param group."""
        resolved, numbers = self._resolved, list[Scalar]()
        rows = [(resolved.group_row, resolved.hyperparameters_on(route)) for route in self._routes]
        for row, hyperparameters in (*rows, (resolved.shared_row, resolved.shared_hyperparameters)):
            own: list[Scalar] = [0.0] * row.width
            for each in hyperparameters:
                row.put(own, each, chosen[each.full_name])
            numbers += own
        return numbers

    def _tracked(self, position: int, name: str, route: Route, param: Tensor, grad: Tensor | None) -> TrackedParam:
        spec, state, specs = TensorSpec.of(position, param), StateSpec(), dict[str, dict[str, EntrySpec]]()
        for placed in (placed for placed in self._resolved.stages_on(route) if placed.stage.init):
            places = self._places[placed.name]["params"][name]
            described = self._described(placed.name, places, self._donate or not param.numel())
            own = placed.stage.describe(as_real(param), {key: self._entries[at] for key, at in places.items()}, name)
            state, specs = state | described, specs | dict.fromkeys(described, own)
        dtype = spec.dtype if self._result == "param" else working_dtype(spec.dtype)
        if self._result == "param" and grad is not None and grad.dtype.to_real() != working_dtype(spec.dtype):
            raise NotFused  # torch would add in another dtype.
        state[FRESH] = {self._result: self._new(spec._replace(dtype=dtype))}
        specs[FRESH] = {self._result: EntrySpec(dtype, full_dims(len(spec.shape)))}
        grad_dtype = (
            (working_dtype(spec.dtype) if self._result == "param" else spec.dtype)
            if grad is None
            else grad.dtype.to_real()
        )
        return TrackedParam(name, route, self._routes.index(route), spec, grad_dtype, state, specs, None)

    def _described(self, stage: str, places: dict[str, int], is_in_place: bool) -> StateSpec:
        """Positions count the entries that are read from 0, and the fresh ones from -1 down, until `_numbered`."""
        old = {}
        for name, place in places.items():
            old[name] = TensorSpec.of(len(self._read), self._entries[place])
            self._read.append(place)
        if is_in_place or not old:
            return {stage: old} if old else {}
        self._replaced |= {place: len(self._fresh) + at for at, place in enumerate(places.values())}
        return {stage: old, FRESH + stage: {name: self._new(spec) for name, spec in old.items()}}

    def _new(self, like: TensorSpec) -> TensorSpec:
        is_dense = memory.is_dense(like.shape, like.strides)
        self._fresh.append(like if is_dense else like._replace(strides=memory.contiguous_strides(like.shape)))
        return self._fresh[-1]._replace(position=-len(self._fresh))

    def _numbered(self, tracked: list[TrackedParam], shared: StateSpec) -> ParameterSet:
        def placed(spec: TensorSpec) -> TensorSpec:
            offset = spec.position if spec.position >= 0 else len(self._read) - 1 - spec.position
            return spec._replace(position=len(tracked) + offset)

        def numbered(state: StateSpec) -> StateSpec:
            return {stage: {name: placed(spec) for name, spec in own.items()} for stage, own in state.items()}

        members = tuple(each._replace(state=numbered(each.state)) for each in tracked)
        return ParameterSet(members, numbered(shared), len(self._routes), self._device, None)

    def _find_metrics(self, routes: dict[str, Route]) -> None:
        found = self._program.metric_positions()
        positions = {name: found.get(name, -1) for name in metric_names(self._resolved, routes.items())}
        shown = shown_positions(positions, self._resolved.summaries(routes.items()))
        self._metrics = [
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
        return why_eager(parameters, written) if donate else None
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
