"""One step of a chain over flat tensors. The meaning of gates, offers and totals is defined here, once.

The eager path runs this on real tensors. The compiler runs it on stand-ins, with a `Host` that records.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core import totals
from gradtx.core.invocation import Invocation, Result
from gradtx.core.layout import RATE, SCHEDULE_COUNT, Fork, Layout, Place, Route, schedule_metric
from gradtx.core.numerics import wide_scalar, working_dtype
from gradtx.core.rules import Entries, Rule

State: TypeAlias = dict[str, Entries]  # By stage.
Settings: TypeAlias = Mapping[str, tuple[Tensor, ...]]  # By a setting's full name.
Condition: TypeAlias = Tensor | None  # None is known to be true.
Exchange: TypeAlias = Callable[[list[str], list[Tensor]], list[Tensor]]  # As `Host.exchange`.


class Host:
    """The operations of a step that a compiler or a process group must see."""

    def invoke(self, invocation: Invocation, leaf: "Leaf | None") -> Result:
        return invocation.run()

    def hold(self, is_open: Tensor, new: Tensor, old: Tensor) -> Tensor:
        # Select, never multiply: 0 * NaN is NaN.
        return torch.where(is_open, new, old)

    def combine(self, operation: str, values: list[tuple["Leaf", Tensor]]) -> Tensor:
        """The sum or the maximum of one scalar for each tensor."""
        stacked = torch.stack([value for _, value in values])
        return stacked.sum() if operation == "sum" else stacked.amax()

    def exchange(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        """Combine scalars further, with the ranks that hold the other parameters."""
        return values


@dataclass(eq=False)
class Leaf:
    """One parameter on its way through the chain. The step rebinds its fields and mutates no tensor."""

    name: str
    route: Route
    param: Tensor
    update: Tensor | None
    state: State
    settings: Settings
    present: Condition = None
    mask: Condition = None
    offers: Entries = field(default_factory=dict)
    metrics: Entries = field(default_factory=dict)  # By template.
    sealed_by: str | None = None


@dataclass
class _Scope:
    """What the stages so far have decided for the whole chain, or for one branch."""

    leaves: list[Leaf]
    inputs: Entries
    offers: Entries
    open: Condition = None
    own_gates: Condition = None


class Step:
    """Runs a chain once. Afterwards the leaves, `shared` and `metrics` hold the results."""

    def __init__(self, host: Host, device: torch.device, shared: State, settings: Settings) -> None:
        self.host, self.device, self.shared, self.settings = host, device, dict(shared), settings
        self.metrics: Entries = {}
        self._skipped = torch.zeros((), dtype=torch.bool, device=device)
        self._schedules: Entries = {}
        self._params: dict[str, Tensor] = {}

    def run(self, layout: Layout, leaves: list[Leaf], inputs: Entries) -> None:
        for leaf in leaves:
            self._params[leaf.name] = leaf.param.to(working_dtype(leaf.param.dtype))
            leaf.state = dict(leaf.state)
            if leaf.update is not None:
                leaf.update = leaf.update.to(working_dtype(leaf.param.dtype))
        scope = _Scope(leaves, dict(inputs), {})
        _offer(scope, {RATE: wide_scalar(1.0, self.device)})
        self._run_steps(layout.steps, scope)
        for leaf in leaves:
            if leaf.update is not None:
                is_open = _both(_on(scope.open, leaf), _both(leaf.present, leaf.mask))
                # Adding -0.0 keeps every number's bits. Adding 0.0 would flip a parameter that is -0.0.
                leaf.update = _or_else(is_open, leaf.update, -0.0)
        self.metrics["skipped"] = wide_scalar(self._skipped, self.device)

    def named_metrics(self, leaves: list[Leaf]) -> Entries:
        """All the metrics of the step. One that is missing, for want of a gradient, is 0."""
        own = {
            template.replace("{}", leaf.name, 1): value for leaf in leaves for template, value in leaf.metrics.items()
        }
        return self.metrics | own

    def _run_steps(self, steps: list[Place | Fork], scope: _Scope) -> None:
        for step in steps:
            if isinstance(step, Place):
                self._run_stage(step, scope)
                continue
            for label, branch in step.branches.items():
                leaves = [leaf for leaf in scope.leaves if (step.number, label) in leaf.route]
                inner = _Scope(leaves, dict(scope.inputs), dict(scope.offers), scope.open)
                self._run_steps(branch, inner)
                # To the later stages, a branch whose gate closed has no gradients.
                for leaf in leaves:
                    leaf.present = _both(leaf.present, _on(inner.own_gates, leaf))

    def _run_stage(self, place: Place, scope: _Scope) -> None:
        if place.schedule_rule:
            count = {SCHEDULE_COUNT: self.shared[place.name][SCHEDULE_COUNT]}
            invocation = Invocation(place.name, place.schedule_rule, self.device, count, (), {})
            self._schedules = self.host.invoke(invocation, None).metrics
            self._report(place, self._schedules)
        for rule in place.stage.rules:
            if rule.per_tensor:
                results = [(leaf, self._run_on_leaf(place, rule, scope, leaf)) for leaf in scope.leaves]
                self._total(place, rule, scope, [(leaf, parts) for leaf, parts in results if parts])
            else:
                self._run_once(place, rule, scope)
        if place.schedule_rule:
            shared = self.shared[place.name]
            self.shared[place.name] = self._held(shared, {SCHEDULE_COUNT: shared[SCHEDULE_COUNT] + 1}, scope.open)

    def _run_once(self, place: Place, rule: Rule, scope: _Scope) -> None:
        state = self.shared.get(place.name, {})
        inputs = {name: scope.inputs[name] for name in place.later_inputs if name in scope.inputs}
        available = {**scope.inputs, **scope.offers, "inputs": inputs}
        keywords = self._keywords(place, rule, self.settings, available, self.device)
        result = self.host.invoke(Invocation(place.name, rule, self.device, state, (), keywords), None)
        if result.state:
            self.shared[place.name] = self._held(state, result.state, scope.open)
        self._report(place, result.metrics)
        _offer(scope, result.offers)
        scope.inputs.update(result.inputs)
        if result.open is not None:
            if rule.gate == "skip":
                # A guard behind a closed gate decides nothing.
                self._skipped = self._skipped | (~result.open if scope.open is None else scope.open & ~result.open)
            scope.open = _both(scope.open, result.open)
            scope.own_gates = _both(scope.own_gates, result.open)

    def _run_on_leaf(self, place: Place, rule: Rule, scope: _Scope, leaf: Leaf) -> dict[str, totals.Parts]:
        """Run a rule on one tensor, and return that tensor's parts of the rule's totals."""
        if leaf.update is None and not rule.always:
            return {}
        param = self._params[leaf.name]
        grad = param.new_zeros(()).expand_as(param) if leaf.update is None else leaf.update
        if rule.always:
            grad = _or_else(leaf.present, grad, 0.0)
        state = leaf.state.get(place.name, {})
        available = {**scope.inputs, **leaf.offers, **self._reserved(place, rule, leaf)}
        keywords = self._keywords(place, rule, leaf.settings, available, param.device)
        invocation = Invocation(place.name, rule, param.device, state, (grad, param), keywords, leaf.sealed_by)
        result = self.host.invoke(invocation, leaf)

        present = None if rule.always else leaf.present
        if result.state:
            mask = None if rule.always else leaf.mask
            is_open = _both(_on(scope.open, leaf), present)
            leaf.state[place.name] = self._held(state, result.state, is_open, mask, place.stage.unmasked)
        leaf.offers.update(result.offers)
        for name, value in result.metrics.items():
            leaf.metrics[place.tensor_metrics[name]] = _or_else(present, value, 0.0)
        self._pass_on(rule, leaf, grad, result)
        if rule.final:
            leaf.sealed_by = place.name
        return {
            name: {part: _or_else(present, value, totals.neutral(part)) for part, value in parts.items()}
            for name, parts in result.parts.items()
        }

    def _pass_on(self, rule: Rule, leaf: Leaf, grad: Tensor, result: Result) -> None:
        if rule.gate == "tensor":
            # A rule that always runs can give a tensor an update on a call that brought it no gradient.
            leaf.present = result.open if rule.always else _both(leaf.present, result.open)
        elif leaf.update is None:
            return
        if rule.gate == "elements":
            leaf.mask = _both(leaf.mask, result.open)
        if result.update is not None or rule.gate:
            leaf.update = _or_else(leaf.mask, grad if result.update is None else result.update, 0.0)

    def _total(
        self, place: Place, rule: Rule, scope: _Scope, measured: list[tuple[Leaf, dict[str, totals.Parts]]]
    ) -> None:
        if not rule.totals:
            return
        keys = [(name, part) for name, kind in rule.totals.items() for part in totals.PARTS[kind]]
        operations = [totals.operation(part) for _, part in keys]
        local = [
            self.host.combine(
                operation, [(leaf, wide_scalar(each[name][part], self.device)) for leaf, each in measured]
            )
            if measured
            else wide_scalar(totals.neutral(part), self.device)
            for operation, (name, part) in zip(operations, keys, strict=True)
        ]
        combined = dict(zip(keys, self.host.exchange(operations, local), strict=True))
        finished = {
            name: totals.finish(kind, {part: combined[name, part] for part in totals.PARTS[kind]})
            for name, kind in rule.totals.items()
        }
        self._report(place, {name: value for name, value in finished.items() if name in rule.metrics})
        _offer(scope, finished)

    def _report(self, place: Place, metrics: Entries) -> None:
        for name, value in metrics.items():
            self.metrics[place.shared_metrics[name]] = value

    def _held(
        self, old: Entries, new: Entries, is_open: Condition, mask: Condition = None, unmasked: tuple[str, ...] = ()
    ) -> Entries:
        entries = dict(old)
        for name, entry in new.items():
            is_masked = mask is not None and name not in unmasked and getattr(old[name], "shape", None) == mask.shape
            condition = _both(is_open, mask) if is_masked else is_open
            if entry is not old[name]:
                entries[name] = entry if condition is None else self.host.hold(condition, entry, old[name])
        return entries

    def _reserved(self, place: Place, rule: Rule, leaf: Leaf) -> dict[str, Any]:
        reserved: dict[str, Any] = {"stored_dtype": leaf.param.dtype}
        if "has_gradient" in rule.required:
            known = torch.full((), leaf.update is not None, dtype=torch.bool, device=leaf.param.device)
            reserved["has_gradient"] = _both(known, leaf.present)
        if "next_state" in rule.required:
            watched = [leaf.state.get(name, {}) for name in place.watched]
            wanted = place.stage.watched_entries
            reserved["next_state"] = {name: each[name] for each in watched for name in wanted if name in each}
        return reserved

    def _keywords(
        self, place: Place, rule: Rule, settings: Settings, available: Mapping[str, Any], device: torch.device
    ) -> dict[str, Any]:
        keywords = {}
        own = (*place.settings, *place.stage.fixed) if rule.takes_any else ()
        for name in (*rule.required, *rule.optional, *own):
            if name in place.settings:
                keywords[name] = self._hyperparameter(place, name, settings, device)
            elif name in place.stage.fixed:
                keywords[name] = place.stage.fixed[name]
            elif name in available:
                value = available[name]
                keywords[name] = value.to(device) if isinstance(value, Tensor) else value
            elif name in rule.required:
                raise TypeError(f"{place.name} needs {name!r}, but no earlier rule offered it to this one.")
        return keywords

    def _hyperparameter(self, place: Place, name: str, settings: Settings, device: torch.device) -> Any:
        setting = place.settings[name]
        scalars = settings[setting.full_name]
        values = []
        for index, schedule in enumerate(setting.knob.schedules):
            value = scalars[index]
            if schedule:
                scheduled = self._schedules[schedule_metric(setting.knob, index)].to(device)
                value = torch.where(scalars[-1] != 0, value, scheduled * (value / schedule.peak))
            values.append(value)
        return tuple(values) if setting.knob.length else values[0]


def _offer(scope: _Scope, offers: Entries) -> None:
    scope.offers.update(offers)
    for leaf in scope.leaves:
        leaf.offers.update(offers)


def _both(first: Condition, second: Condition) -> Condition:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _or_else(condition: Condition, value: Tensor, otherwise: float) -> Tensor:
    return value if condition is None else torch.where(condition, value, otherwise)


def _on(condition: Condition, leaf: Leaf) -> Condition:
    return None if condition is None else condition.to(leaf.param.device)
