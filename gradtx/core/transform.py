"""Transforms as pure functions over pytrees."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.calls import Built, factory
from gradtx.core.engine import Host, Leaf, State, Step
from gradtx.core.layout import CHAIN, Layout, Place, Route
from gradtx.core.numerics import wide_scalar, working_dtype
from gradtx.core.rules import Entries
from gradtx.core.stages import Item
from gradtx.core.tree import Flattened, PyTree, as_given, as_real

# {stage: {"params": {parameter: entries}, "shared": entries, "metrics": entries}}, less the parts a stage lacks.
TreeState: TypeAlias = dict[str, dict[str, Any]]


class Transform(Built):
    """A pure function `(state, grads, params, **inputs) -> (updates, state)`, with an `init` for its state."""

    def __init__(self, items: tuple[Item, ...]) -> None:
        self._items = items
        self._layout = Layout(items)

    def init(self, params: PyTree) -> TreeState:
        """The state before the first step. Its layout never changes."""
        given = Flattened(params).tensors
        routes = {name: self._layout.route(name, param) for name, param in given.items()}
        self._layout.check_routes(routes)
        real = {name: as_real(param) for name, param in given.items()}
        device, dtype = home_device(real.values()), metric_dtype(real.values())
        state: TreeState = {CHAIN: {"metrics": {"skipped": torch.zeros((), dtype=dtype, device=device)}}}
        for place in self._layout.places:
            names = [name for name, route in routes.items() if place.is_on(route)]
            parts = {
                "params": {name: place.stage.initial_entries(name, real[name]) for name in names if place.stage.init},
                "shared": place.initial_shared(device),
                "metrics": {name: torch.zeros((), dtype=dtype, device=device) for name in place.initial_metrics(names)},
            }
            if any(parts.values()):
                state[place.name] = {name: part for name, part in parts.items() if part}
        self._layout.check_watched_entries(item for name in real for item in _entries_of(state, name).items())
        return state

    def __call__(self, state: TreeState, grads: PyTree, params: PyTree, /, **inputs: Any) -> tuple[PyTree, TreeState]:
        """Take one step. `inputs` holds inputs such as `loss`, and hyperparameters for this call alone."""
        layout, tree = self._layout, Flattened(params)
        given = layout.split_keywords(inputs)
        layout.require_inputs(given)
        flat_grads = tree.match(grads, "grads")
        device = home_device(tree.tensors.values())
        devices = {device, *(param.device for param in tree.tensors.values())}
        chosen = {setting.full_name: setting.choose(inputs, {}) for setting in layout.settings}
        settings = {
            where: {name: tuple(wide_scalar(each, where) for each in scalars) for name, scalars in chosen.items()}
            for where in devices
        }
        routes = {name: layout.route(name, param) for name, param in tree.tensors.items()}
        _check_state(layout, state, routes)
        leaves = []
        for name, param in tree.tensors.items():
            grad = flat_grads[name]
            update = None if grad is None else as_real(grad)
            leaves.append(
                Leaf(name, routes[name], as_real(param), update, _entries_of(state, name), settings[param.device])
            )
        shared = {name: part["shared"] for name, part in state.items() if "shared" in part}
        step = Step(Host(), device, shared, settings[device])
        inputs = {name: wide_scalar(value, device) for name, value in given.items()}
        step.run(layout, [leaf for leaf in leaves if leaf.param.numel()], inputs)
        updates = [None if leaf.update is None else as_given(leaf.update, tree.tensors[leaf.name]) for leaf in leaves]
        return tree.rebuild(updates), _next_state(state, step, leaves)


@factory
def chain(*transforms: Transform) -> Transform:
    """Run transforms one after another. A gate governs every stage after it, and nested chains are spliced."""
    for position, transform in enumerate(transforms):
        if not isinstance(transform, Transform):
            advice = " Call it to build one." if callable(transform) else ""
            raise TypeError(f"chain takes transforms, but argument {position} is {transform!r}.{advice}")
    return Transform(tuple(item for transform in transforms for item in transform._items))


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Add updates to parameters, rounding once to each parameter's dtype. A `None` update changes nothing."""
    tree = Flattened(params)
    pairs = zip(tree.tensors.values(), tree.match(updates, "updates").values(), strict=True)
    return tree.rebuild([param if update is None else add_update(param, update) for param, update in pairs])


def add_update(param: Tensor, update: Tensor) -> Tensor:
    return (param + update).to(param.dtype)


def metrics(state: TreeState) -> dict[str, Tensor]:
    """Every stage's metrics from the step that made `state`, as 0-dim tensors on the device."""
    return {name: value for part in state.values() for name, value in part.get("metrics", {}).items()}


def eval_params(transform: Transform, state: TreeState, params: PyTree) -> PyTree:
    """The weights to evaluate with: a moving average, say. A parameter that has none is returned as it is."""
    tree = Flattened(params)
    weights: list[Tensor | None] = []
    for name, param in tree.tensors.items():
        entries = _entries_of(state, name)
        for place in transform._layout.places:
            if place.stage.eval_weights and place.name in entries:
                param = as_given(eval_weights(place, entries[place.name], as_real(param), {}), param)
        weights.append(param)
    return tree.rebuild(weights)


def eval_weights(place: Place, entries: Entries, param: Tensor, group: dict[str, Any]) -> Tensor:
    rule = place.stage.eval_weights
    assert rule is not None
    keywords = {name: value for name, value in place.stage.fixed.items() if rule.takes(name)}
    for name, setting in place.settings.items():
        if rule.takes(name):
            scalars = tuple(wide_scalar(each, param.device) for each in setting.choose({}, group))
            keywords[name] = scalars[: setting.knob.length] if setting.knob.length else scalars[0]
    weights: Tensor = rule.function(entries, param.to(working_dtype(param.dtype)), **keywords)
    return weights.to(param.dtype)


def home_device(params: Iterable[Tensor]) -> torch.device:
    """Where shared state and metrics live."""
    devices = [param.device for param in params]
    return devices[0] if devices else torch.device("cpu")


def metric_dtype(params: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(param.dtype.to_real() == torch.float64 for param in params) else torch.float32


def _entries_of(state: TreeState, name: str) -> State:
    return {stage: part["params"][name] for stage, part in state.items() if name in part.get("params", {})}


def _check_state(layout: Layout, state: TreeState, routes: dict[str, Route]) -> None:
    if not isinstance(state, dict) or CHAIN not in state:
        raise TypeError("A transform is called as tx(state, grads, params), with a state from tx.init(params).")
    for name in state:
        if name != CHAIN and not any(place.name == name for place in layout.places):
            raise ValueError(f"The state has a stage {name!r}, which this chain lacks. Make it with this chain's init.")
    for place in layout.places:
        part = state.get(place.name, {})
        names = [name for name, route in routes.items() if place.is_on(route)]
        if place.stage.init and set(names) != set(part.get("params", {})):
            odd = sorted(set(names) ^ set(part.get("params", {})))
            raise ValueError(f"The state of {place.name} was made for other parameters: {odd} differ.")
        if (place.shared_metrics and "metrics" not in part) or (place.schedule_rule and "shared" not in part):
            raise ValueError(f"The state lacks the stage {place.name!r}. Make it with this chain's init.")


def _next_state(state: TreeState, step: Step, leaves: list[Leaf]) -> TreeState:
    values = step.named_metrics(leaves)
    by_name = {leaf.name: leaf.state for leaf in leaves}
    following: TreeState = {}
    for stage, part in state.items():
        following[stage] = dict(part)
        if "params" in part:
            following[stage]["params"] = {name: dict(by_name[name][stage]) for name in part["params"]}
        if "shared" in part:
            following[stage]["shared"] = dict(step.shared[stage])
        if "metrics" in part:
            following[stage]["metrics"] = {
                name: values[name].to(old.device, old.dtype) if name in values else torch.zeros_like(old)
                for name, old in part["metrics"].items()
            }
    return following
