"""Transforms as pure functions over pytrees."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradtx.core.calls import Built, factory
from gradtx.core.devices import HOST, without_autocast
from gradtx.core.engine import ParamInFlight, Step, StepHooks
from gradtx.core.entries import Coding
from gradtx.core.inputs import by_parameter
from gradtx.core.messages import brief
from gradtx.core.migration import upgraded, with_clocks, with_draws
from gradtx.core.numerics import wide_scalar, working_dtype
from gradtx.core.placing import SCHEDULE_COUNT, PlacedStage, Route
from gradtx.core.resolving import CHAIN, ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.stages import Item
from gradtx.core.tree import Flattened, PyTree, as_given, as_real

# {stage: {"params": {parameter: entries}, "shared": entries, "metrics": entries}}, less the parts a stage lacks.
TreeState: TypeAlias = dict[str, dict[str, Any]]

_APPLIERS = WeakIdKeyDictionary()  # By the first tensor of some updates.


class Transform(Built):
    """A pure function `(state, grads, params, **inputs) -> (updates, state)`, with an `init` for its state."""

    def __init__(self, items: tuple[Item, ...]) -> None:
        self._items = items
        self._resolved = ResolvedChain(items)

    def init(self, params: PyTree) -> TreeState:
        """The state before the first step. Its layout never changes."""
        tree = Flattened(params)
        return self._laid_out(
            tree, lambda placed, name: placed.stage.initial_entries(name, as_real(tree.tensors[name]))
        )

    def _laid_out(self, tree: Flattened, entries_of: Callable[[PlacedStage, str], Entries]) -> TreeState:
        given = tree.tensors
        routes = {name: self._resolved.route(name, param) for name, param in given.items()}
        self._resolved.check_routes(routes)
        real = {name: as_real(param) for name, param in given.items()}
        device, dtype = home_device(real.values()), metric_dtype(real.values())
        own = ["skipped", *self._resolved.summaries(routes.items())]
        state: TreeState = {CHAIN: {"metrics": {name: torch.zeros((), dtype=dtype, device=device) for name in own}}}
        state = with_draws(self._resolved, state)
        passing = self._resolved.names_by_stage(routes.items())
        for placed in self._resolved.stages:
            names = passing[placed.name]
            parts = {
                "params": {name: entries_of(placed, name) for name in names if placed.stage.init},
                "shared": placed.initial_shared(device),
                "metrics": {
                    name: torch.zeros((), dtype=dtype, device=device) for name in placed.initial_metrics(names)
                },
            }
            if any(parts.values()):
                state[placed.name] = {name: part for name, part in parts.items() if part}
        self._resolved.check_watched_entries(
            (stage, entries) for stage, part in state.items() for entries in part.get("params", {}).values()
        )
        return state

    def __call__(self, state: TreeState, grads: PyTree, params: PyTree, /, **inputs: Any) -> tuple[PyTree, TreeState]:
        """Take one step. `inputs` holds inputs such as `loss`, and hyperparameters for this call alone.

        An input that only rules for each tensor take may be a tree like `params`.
        """
        resolved, tree = self._resolved, Flattened(params)
        given = by_parameter(resolved.split_keywords(inputs, isinstance(params, Tensor)), tree.tensors)
        resolved.require_inputs(given)
        flat_grads = tree.match(grads, "grads")
        device = home_device(tree.tensors.values())
        devices = {device, *(param.device for param in tree.tensors.values())}
        chosen = {
            hyperparameter.full_name: hyperparameter.choose(inputs, {}) for hyperparameter in resolved.hyperparameters
        }
        hyperparameters = {
            where: {name: tuple(wide_scalar(each, where) for each in scalars) for name, scalars in chosen.items()}
            for where in devices
        }
        routes = {name: resolved.route(name, param) for name, param in tree.tensors.items()}
        state = checked_state(resolved, state, routes)
        with_elements = [name for name, param in tree.tensors.items() if param.numel()]
        resolved.require_own_inputs(
            given, lambda: [(at, routes[at], flat_grads[at] is not None) for at in with_elements]
        )
        numbers = {name: wide_scalar(each, device) for name, each in given.items() if not isinstance(each, dict)}
        in_flight = []
        for name, param in tree.tensors.items():
            grad = flat_grads[name]
            update = None if grad is None else as_real(grad)
            real, route = as_real(param), routes[name]
            stages = [placed for placed in resolved.stages_on(route) if placed.stage.init]
            entries = {each.name: upgraded(each.stage, name, real, state[each.name]["params"][name]) for each in stages}
            specs = {
                each.name: each.stage.describe(real, entries[each.name], name)
                for each in stages
                if resolved.gates_elements or each.stage.codec
            }
            own = {key: as_real(each[name]) for key, each in given.items() if key not in numbers and name in each}
            in_flight.append(
                ParamInFlight(name, route, real, update, entries, specs, hyperparameters[param.device], own)
            )
        shared = {name: part["shared"] for name, part in state.items() if "shared" in part}
        if (skips := state[CHAIN]["metrics"].get("skipped_total")) is None:  # Format 1 may lack it.
            skips = state[CHAIN]["metrics"]["skipped"]
        shared[CHAIN] = shared.get(CHAIN, {}) | {"skips": skips}
        step = Step(StepHooks(), device, shared, hyperparameters[device])
        with without_autocast(*devices):
            step.run(resolved, [own for own in in_flight if own.param.numel()], numbers)
        updates = [None if own.update is None else as_given(own.update, tree.tensors[own.name]) for own in in_flight]
        return tree.rebuild(updates), _next_state(state, step, in_flight, resolved.summaries(routes.items()))


@factory
def chain(*transforms: Transform) -> Transform:
    """Run transforms one after another, each on the updates of the one before.

    When a stage skips a step or masks an element, that holds for every later stage. Nested chains are flattened.

    >>> tx, p = gx.chain(gx.clip(1.0), gx.sgd(0.1)), torch.ones(2)
    >>> tx(tx.init(p), torch.tensor([3.0, -4.0]), p)[0]
    tensor([-0.1000,  0.1000])
    """
    for position, transform in enumerate(transforms):
        if not isinstance(transform, Transform):
            advice = " Call it to build one." if callable(transform) else ""
            raise TypeError(f"chain takes transforms, but argument {position} is {brief(transform)}.{advice}")
    return Transform(tuple(item for transform in transforms for item in transform._items))


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add updates to parameters, rounding once to each parameter's dtype. A `None` update changes nothing."""
    if not torch.compiler.is_compiling() and _APPLIERS:
        applier = None if (first := _first_leaf(updates)) is None else _APPLIERS.get(first)
        if applier and (moved := applier(params, updates)) is not None:
            return moved
    tree = Flattened(params)
    pairs = zip(tree.tensors.values(), tree.match(updates, "updates").values(), strict=True)
    return tree.rebuild([param if update is None else add_update(param, update) for param, update in pairs])


def remember_applier(updates: PyTree, applier: Callable[[PyTree, PyTree], PyTree | None]) -> None:
    """Have `apply_updates` try a faster way with these updates. That gives None for whatever it cannot take."""
    if (first := _first_leaf(updates)) is not None:
        _APPLIERS[first] = applier


def _first_leaf(tree: PyTree) -> Tensor | None:
    return next((leaf for leaf in optree.tree_iter(tree) if isinstance(leaf, Tensor) and leaf.numel()), None)


def add_update(param: Tensor, update: Tensor) -> Tensor:
    return (param + update).to(param.dtype)


def metrics(state: TreeState) -> dict[str, Tensor]:
    """Every stage's metrics from the step that made `state`, as 0-dim tensors on the device."""
    return {name: value for part in state.values() for name, value in part.get("metrics", {}).items()}


def eval_params(transform: Transform, state: TreeState, params: PyTree, which: str | None = None) -> PyTree:
    """The weights to evaluate with: a moving average, say. A parameter that has none is returned as it is.

    If the chain keeps several averages, `which` is the name of one. The default is the first.
    """
    tree = Flattened(params)
    weights: list[Tensor | None] = []
    resolved = transform._resolved
    resolved.check_evaluated(which)
    for name, param in tree.tensors.items():
        if placed := resolved.evaluated(resolved.route(name, param), which):
            part, real = state.get(placed.name, {}), as_real(param)
            if (entries := part.get("params", {}).get(name) if placed.stage.init else {}) is not None:
                entries = upgraded(placed.stage, name, real, entries)
                coding = placed.stage.coding(real, entries, name)
                param = as_given(eval_weights(placed, entries, coding, real, part.get("shared", {}), {}), param)
        weights.append(param)
    return tree.rebuild(weights)


def eval_weights(
    placed: PlacedStage, entries: Entries, coding: Coding, param: Tensor, shared: Entries, group: dict[str, Any]
) -> Tensor:
    """A scheduled hyperparameter has the value that the next step will take."""
    rule = placed.stage.eval_weights
    assert rule is not None
    keywords = {name: value for name, value in placed.stage.fixed.items() if rule.takes(name)}
    for name, hyperparameter in placed.hyperparameters.items():
        if rule.takes(name):
            spec = hyperparameter.spec
            scalars = [wide_scalar(each, param.device) for each in hyperparameter.choose({}, group)]
            scheduled = [
                each(wide_scalar(shared[SCHEDULE_COUNT], param.device)) if each else None for each in spec.schedules
            ]
            keywords[name] = spec.value(scalars, scheduled)
    with without_autocast(param.device):
        weights: Tensor = rule.function(coding.decode(entries, param), param.to(working_dtype(param.dtype)), **keywords)
    return weights.to(param.dtype)


def home_device(params: Iterable[Tensor]) -> torch.device:
    """Where shared state lives. The host is preferred, since a device can read from it without making it wait."""
    devices = [param.device for param in params]
    return HOST if HOST in devices or not devices else devices[0]


def metric_dtype(params: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(param.dtype.to_real() == torch.float64 for param in params) else torch.float32


def checked_state(resolved: ResolvedChain, state: TreeState, routes: dict[str, Route]) -> TreeState:
    if not isinstance(state, dict) or CHAIN not in state:
        raise TypeError("A transform is called as tx(state, grads, params), with a state from tx.init(params).")
    state, passing = with_draws(resolved, with_clocks(resolved, state, routes)), resolved.names_by_stage(routes.items())
    for name in state:
        if name != CHAIN and name not in passing:
            raise ValueError(f"The state has a stage {name!r}, which this chain lacks. Make it with this chain's init.")
    for placed in resolved.stages:
        part = state.get(placed.name, {})
        names = passing[placed.name]
        if placed.stage.init and set(names) != set(part.get("params", {})):
            odd = sorted(set(names) ^ set(part.get("params", {})))
            raise ValueError(f"The state of {placed.name} was made for other parameters: {brief(odd)} differ.")
        if (placed.shared_metrics and "metrics" not in part) or (placed.counts and "shared" not in part):
            raise ValueError(f"The state lacks the stage {placed.name!r}. Make it with this chain's init.")
    return state


def _next_state(
    state: TreeState, step: Step, in_flight: list[ParamInFlight], summaries: dict[str, list[str]]
) -> TreeState:
    values, skipped = step.named_metrics(in_flight), state[CHAIN]["metrics"]["skipped"]
    for name, sources in summaries.items():
        if found := [values[each].to(skipped.device) for each in sources if each in values]:
            values[name] = torch.stack(found).amax()
    state = {**state, CHAIN: {**state[CHAIN], "metrics": dict.fromkeys(["skipped", *summaries], skipped)}}
    by_name = {own.name: own.state for own in in_flight}
    following: TreeState = {}
    for stage, part in state.items():
        following[stage] = dict(part)
        if "params" in part:
            following[stage]["params"] = {name: dict(by_name[name][stage]) for name in part["params"]}
        if "shared" in part:
            following[stage]["shared"] = {name: step.shared[stage][name] for name in part["shared"]}
        if "metrics" in part:
            following[stage]["metrics"] = {
                name: values[name].to(old.device, old.dtype) if name in values else torch.zeros_like(old)
                for name, old in part["metrics"].items()
            }
    return following
