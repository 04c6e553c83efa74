"""One step of a chain over flat tensors. The meaning of gates, offers and totals is defined here, once.

The interpreter runs this on real tensors. The compiler runs it on stand-ins, with hooks that record.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core import reporting, totals
from gradtx.core.decoding import DecodedEntries
from gradtx.core.devices import moved
from gradtx.core.entries import Coding, EntrySpecs
from gradtx.core.invocation import Invocation, Result
from gradtx.core.numerics import wide_scalar, working_dtype
from gradtx.core.ordering import gives_updates
from gradtx.core.placing import CAUGHT_UP_TO, PERIOD_COUNT, SCHEDULE_COUNT, PlacedStage, Route, Steps
from gradtx.core.randomness import RANDOM_KEY, SEED, digest, fold_in
from gradtx.core.resolving import CHAIN, RATE, ResolvedChain, schedule_metric
from gradtx.core.rules import Entries, Output, Rule, each_tensor
from gradtx.core.scalars import HyperparameterValues
from gradtx.core.subspaces import PROJECTED_GRAD, PROJECTED_PARAM, PROJECTED_UPDATE

State: TypeAlias = dict[str, Entries]  # By stage.
Condition: TypeAlias = Tensor | None  # None is known to be true.
AllReduce: TypeAlias = Callable[[list[str], list[Tensor]], list[Tensor]]  # As `StepHooks.all_reduce_totals`.


class StepHooks:
    """The operations of a step that a compiler or a process group must see."""

    leaves_out_closed = False  # Whether rules that nothing would show need not run behind a closed gate.

    def is_false(self, condition: Condition) -> bool:
        """Whether that is known without waiting for a device."""
        if condition is None or torch.compiler.is_compiling() or not condition.is_cpu:
            return False
        try:
            return not condition
        except RuntimeError:  # Under vmap a tensor has no one value.
            return False

    def is_true(self, condition: Tensor) -> bool:
        """Whether a gate is known to be open, so that nothing need be held behind it."""
        return False

    def is_number(self, value: object) -> bool:
        """Whether a metric can show it."""
        return isinstance(value, Tensor) and value.ndim == 0

    def invoke(self, invocation: Invocation, own: "ParamInFlight | None") -> Result:
        return invocation.run()

    def name_digest(self, own: "ParamInFlight") -> Tensor:
        return torch.full((), digest(own.name), dtype=torch.int64, device=own.param.device)

    def hold(self, is_open: Tensor, new: Tensor, old: Tensor) -> Tensor:
        # Select, never multiply: 0 * NaN is NaN.
        return torch.where(is_open, new, old)

    def combine(self, operation: str, values: list[tuple["ParamInFlight", Tensor]]) -> Tensor:
        """The sum or the maximum of one scalar for each tensor."""
        stacked = torch.stack([value for _, value in values])
        return stacked.sum() if operation == "sum" else stacked.amax()

    def all_reduce_totals(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        """Combine scalars further, with the ranks that hold the other parameters."""
        return values


@dataclass(eq=False)
class ParamInFlight:
    """One parameter on its way through the chain. The step rebinds its fields and mutates no tensor."""

    name: str
    route: Route
    param: Tensor
    update: Tensor | None
    state: State
    specs: Mapping[str, EntrySpecs]  # By stage. Needed only under an element gate or a codec.
    hyperparameters: HyperparameterValues
    inputs: Entries = field(default_factory=dict)  # Of the step's inputs, those with a tensor for each parameter.
    present: Condition = None
    mask: Condition = None
    outer_masks: list[Condition] = field(default_factory=list)  # They wait while the update is in another basis.
    unprojected: tuple[Tensor, Tensor | None, Condition] | None = None  # In a subspace: update, weight and mask.
    offers: Entries = field(default_factory=dict)
    metrics: Entries = field(default_factory=dict)  # By template.
    lr: Tensor | None = None  # The last rate that a rule took or reported.
    sealed_by: str | None = None
    weight: Tensor | None = None  # The parameter as rules see it, once one has asked.
    caught_up_to: dict[PlacedStage | None, Tensor] = field(default_factory=dict)  # By counter, before the step.
    decoded: DecodedEntries | None = None  # Of the stage that is running.


@dataclass
class _Scope:
    """What the stages so far have decided for the whole chain, or for one branch."""

    params: list[ParamInFlight]
    inputs: Entries
    offers: Entries
    open: Condition = None
    own_gates: Condition = None


class Step:
    """Runs a chain once. Afterwards the params, `shared` and `metrics` hold the results."""

    def __init__(
        self,
        hooks: StepHooks,
        device: torch.device,
        shared: Mapping[str, Entries],
        hyperparameters: HyperparameterValues,
    ) -> None:
        self.hooks, self.device, self.shared, self.hyperparameters = hooks, device, dict(shared), hyperparameters
        self.metrics: Entries = {}
        self._skipped = torch.zeros((), dtype=torch.bool, device=device)
        self._schedules: Entries = {}
        self._period_counts: dict[PlacedStage | None, Tensor] = {}  # As they stood before the step.
        self._is_shut = False

    def run(self, resolved: ResolvedChain, params: list[ParamInFlight], inputs: Entries) -> None:
        absent = [own for own in params if own.update is None]
        for own in params:
            own.state = dict(own.state)
            if own.update is None and resolved.always_takes_offers:
                # The offers are then those for a zero gradient, as they are in kernels.
                own.update = own.param.new_zeros(()).expand_as(own.param)
                own.present = torch.zeros((), dtype=torch.bool, device=own.param.device)
            if own.update is not None:
                own.update = own.update.to(working_dtype(own.param.dtype))
        self._resolved, self._keeps_record = resolved, "steps" in self.shared.get(CHAIN, {})
        scope = _Scope(params, dict(inputs), {})
        _offer(scope, {RATE: wide_scalar(1.0, self.device)})
        for position, step in enumerate(resolved.steps):
            if self.hooks.leaves_out_closed and position >= resolved.observed_length:
                self._is_shut = self.hooks.is_false(scope.open)
            self._run_steps([step], scope)
        for own in absent if resolved.always_takes_offers else ():
            own.update = own.update if gives_updates(resolved.stages_on(own.route)) else None
        for own in params:
            _restore(own)  # Rules behind a closed gate may have been left out.
            if own.update is not None:
                moves = _both(_on(scope.open, own), own.present)
                if own.lr is not None:
                    own.metrics[reporting.RATE_OF] = _or_else(moves, own.lr, 0.0)
                # Adding -0.0 keeps every number's bits. Adding 0.0 would flip a parameter that is -0.0.
                own.update = _or_else(_both(moves, own.mask), own.update, -0.0)
        self.metrics["skipped"] = wide_scalar(self._skipped, self.device)
        if CHAIN in self.shared:
            self._count(self.shared[CHAIN])

    def _count(self, old: Entries) -> None:
        self.shared[CHAIN] = new = old | {"skips": old["skips"] + self._skipped}
        counts = {reporting.SKIPS: new["skips"]}
        if self._keeps_record:
            steps = new["steps"] = old["steps"] + 1
            counts[reporting.STEP_HIGH] = steps >> reporting.LOW_BITS
            counts[reporting.STEP_LOW] = steps & (2**reporting.LOW_BITS - 1)
            counts[reporting.NEXT_ROW] = old["skips"] % (reporting.KEPT_SKIPS + 1)
        self.metrics.update({name: wide_scalar(count, self.device) for name, count in counts.items()})

    def named_metrics(self, params: list[ParamInFlight]) -> Entries:
        """All the metrics of the step. One that is missing, for want of a gradient, is 0."""
        own = {template.replace("{}", own.name, 1): value for own in params for template, value in own.metrics.items()}
        return self.metrics | own

    def _run_steps(self, steps: Steps, scope: _Scope) -> None:
        for step in steps:
            if isinstance(step, PlacedStage):
                self._run_stage(step, scope)
                continue
            by_label: dict[str | None, list[ParamInFlight]] = {}
            for own in scope.params:
                by_label.setdefault(dict(own.route).get(step.number), []).append(own)
            for label, branch in step.branches.items():
                params = by_label.get(label, [])
                inner = _Scope(params, dict(scope.inputs), dict(scope.offers), scope.open)
                self._run_steps(branch, inner)
                # To the later stages, a branch whose gate closed has no gradients.
                for own in params:
                    own.present = _both(own.present, _on(inner.own_gates, own))

    def _run_stage(self, placed: PlacedStage, scope: _Scope) -> None:
        if placed.schedule_rule:
            count = {SCHEDULE_COUNT: self.shared[placed.name][SCHEDULE_COUNT]}
            invocation = Invocation(placed.name, placed.schedule_rule, self.device, count, (), {})
            self._schedules = self.hooks.invoke(invocation, None).metrics
            self._report(placed, self._schedules)
        if placed.clock:
            self._period_counts[placed] = self.shared[placed.name][PERIOD_COUNT]
            for own in scope.params:
                own.caught_up_to[placed] = own.state[placed.clock.name][CAUGHT_UP_TO]
        arrived = {own: own.present for own in scope.params if own.update is not None} if placed.clock else {}
        for own in scope.params if placed.stage.rounds_weights else ():
            own.weight = own.param.to(working_dtype(own.param.dtype))
        rules = placed.stage.rules
        for position, rule in enumerate(rules, 1):
            if rule.per_tensor:
                results = []
                is_last = not any(each.per_tensor for each in rules[position:])
                for own in scope.params:
                    due = self._due(placed, rule, own)
                    is_idle = self._is_shut or self.hooks.is_false(due)
                    if not is_idle and (parts := self._run_on_tensor(placed, rule, scope, own, due)):
                        results.append((own, parts))
                    if is_last and own.decoded:
                        own.state[placed.name], own.decoded = own.decoded.encode(self.hooks.hold), None
                self._total(placed, rule, scope, results)
            else:
                self._run_once(placed, rule, scope, self._resolved.guards.get((placed.name, position - 1)))
        for own in (own for own in scope.params if own.update is not None) if placed.clock else ():
            self._note_caught_up(placed, scope, own, _either(arrived.get(own, own.present), own.present))
        if placed.counts:
            shared = self.shared[placed.name]
            self.shared[placed.name] = self._held(
                shared, {name: shared[name] + 1 for name in placed.counts}, scope.open
            )
        if placed.draws:
            counts = self.shared[CHAIN]
            self.shared[CHAIN] = self._held(counts, {placed.draws: counts[placed.draws] + 1}, scope.open)

    def _random_key(self, placed: PlacedStage, rule: Rule, own: ParamInFlight | None) -> Entries:
        """It depends on the seed, the stage, the rule, the number of the stage's steps, and the parameter's name."""
        if not placed.draws or RANDOM_KEY not in rule.required:
            return {}
        device, hyperparameters = (
            (own.param.device, own.hyperparameters) if own else (self.device, self.hyperparameters)
        )
        key = fold_in(moved(self.shared[CHAIN][placed.draws], device), digest(placed.name))
        key = fold_in(key, [id(each) for each in placed.stage.rules if RANDOM_KEY in each.required].index(id(rule)))
        has_seed = SEED in placed.hyperparameters
        key = fold_in(key, self._hyperparameter(placed, SEED, hyperparameters, device).long() if has_seed else 0)
        return {RANDOM_KEY: fold_in(key, self.hooks.name_digest(own)) if own else key}

    def _due(self, placed: PlacedStage, rule: Rule, own: ParamInFlight) -> Condition:
        """Whether a periodic rule falls on this step, or on one since the parameter's last gradient."""
        if not rule.is_periodic:
            return None
        assert placed.counter is not None
        count = moved(self._period_counts[placed.counter], own.param.device)
        steps_ago = (count - rule.start) % rule.every
        if rule.always or (rule.every, rule.start) in placed.counter.strict_timings:
            return (count >= rule.start) & (steps_ago == 0)
        return (count >= rule.start) & (steps_ago <= (count - own.caught_up_to[placed.counter]).clamp(min=0))

    def _note_caught_up(self, counter: PlacedStage, scope: _Scope, own: ParamInFlight, present: Condition) -> None:
        assert counter.clock is not None
        following = {CAUGHT_UP_TO: moved(self._period_counts[counter], own.param.device) + 1}
        is_open = _both(_on(scope.open, own), present)
        own.state[counter.clock.name] = self._held(own.state[counter.clock.name], following, is_open)

    def _weight(self, own: ParamInFlight) -> Tensor:
        """Up to the stage that rounds a 16-bit parameter, rules see it with the bits that this stage keeps."""
        if own.weight is not None:
            return own.weight
        own.weight = weight = own.param.to(working_dtype(own.param.dtype))
        for placed in self._resolved.rounding_stages:
            state = own.state.get(placed.name, {})
            if remainder := next((each for each in placed.stage.remainders if each.entry in state), None):
                keywords = {"remainder": remainder.read, "entry": remainder.entry, "stored_dtype": own.param.dtype}
                state = self._decoded(placed, own, [remainder.entry]).entries
                invocation = Invocation(placed.name, _add_remainder, weight.device, state, (weight, weight), keywords)
                own.weight = self.hooks.invoke(invocation, own).update
                break
        assert own.weight is not None
        return own.weight

    def _decoded(self, placed: PlacedStage, own: ParamInFlight, only: Collection[str] | None = None) -> DecodedEntries:
        coding = Coding(placed.stage.codec, own.specs.get(placed.name, {}), placed.stage.shape_in_subspace)
        stored = own.state.get(placed.name, {})
        return DecodedEntries(placed.name, coding, stored, own.param, lambda each: self.hooks.invoke(each, own), only)

    def _run_once(self, placed: PlacedStage, rule: Rule, scope: _Scope, guard: reporting.Guard | None) -> None:
        state = self.shared.get(placed.name, {})
        inputs = {name: scope.inputs[name] for name in placed.later_inputs if name in scope.inputs}
        available = {**self._random_key(placed, rule, None), **scope.inputs, **scope.offers, "inputs": inputs}
        keywords = self._keywords(placed, rule, self.hyperparameters, available, self.device)
        result = self.hooks.invoke(Invocation(placed.name, rule, self.device, state, (), keywords), None)
        if result.state:
            self.shared[placed.name] = self._held(state, result.state, scope.open)
        self._report(placed, result.metrics)
        _offer(scope, result.offers)
        scope.inputs.update(result.inputs)
        if result.open is not None:
            if guard:
                # A guard behind a closed gate decides nothing.
                self._note_skip(guard, ~result.open if scope.open is None else scope.open & ~result.open, keywords)
            if not self.hooks.is_true(result.open):
                scope.open = _both(scope.open, result.open)
                scope.own_gates = _both(scope.own_gates, result.open)

    def _note_skip(self, guard: reporting.Guard, trips: Tensor, keywords: dict[str, Any]) -> None:
        self._skipped = self._skipped | trips
        if not self._keeps_record:
            return
        self.metrics[guard.tripped] = wide_scalar(trips, self.device)
        for keyword, (value, is_given) in guard.watched.items():
            if keyword in keywords and self.hooks.is_number(keywords[keyword]):
                self.metrics[value] = wide_scalar(keywords[keyword], self.device)
                self.metrics[is_given] = wide_scalar(1.0, self.device)

    def _run_on_tensor(
        self, placed: PlacedStage, rule: Rule, scope: _Scope, own: ParamInFlight, due: Condition
    ) -> dict[str, totals.Parts]:
        """Run a rule on one tensor, and return that tensor's parts of the rule's totals."""
        if own.update is None and not rule.always:
            _change_basis(rule, own)
            return {}
        if rule.basis == "restore":
            _restore(own)
        param = self._weight(own)
        grad = param.new_zeros(()).expand_as(param) if own.update is None else own.update
        if rule.always:
            grad = _or_else(own.present, grad, 0.0)
        own.decoded = own.decoded or self._decoded(placed, own)
        state = own.decoded.entries
        available = (
            self._random_key(placed, rule, own) | scope.inputs | own.inputs | own.offers | self._reserved(rule, own)
        )
        keywords = self._keywords(placed, rule, own.hyperparameters, available, param.device)
        present, mask = (None, None) if rule.always else (own.present, own.mask)
        present = _both(present, due)
        if placed.stage.watch and "next_state" in keywords:
            watched = [self._decoded(each, own, placed.stage.watch.entries).entries for each in placed.watched]
            keywords["next_state"] = {name: entry for entries in watched for name, entry in entries.items()}
        invocation = Invocation(
            placed.name, rule, param.device, state, (grad, param), keywords, sealed_by=own.sealed_by
        )
        invocation.own_inputs = tuple(name for name, each in own.inputs.items() if keywords.get(name) is each)
        result = self.hooks.invoke(invocation, own)
        if result.state:
            is_open = _both(_on(scope.open, own), present)
            own.decoded.change(
                self._held(state, result.state, is_open, mask, own.specs.get(placed.name)), is_open, mask
            )
        own.offers.update(result.offers)
        if placed.name in self._resolved.with_rate:
            own.lr = result.metrics.pop(reporting.APPLIED_LR, keywords.get("lr", own.lr))
        for name, value in result.metrics.items():
            own.metrics[placed.tensor_metrics[name]] = _or_else(present, value, 0.0)
        if due is not None and result.update is not None:
            result.update = self.hooks.hold(due, result.update, grad)
        _change_basis(rule, own)
        self._pass_on(rule, own, grad, result)
        if rule.basis == "project" and state:
            own.unprojected = grad, own.weight, own.mask
            own.update, own.weight, own.mask = own.offers[PROJECTED_GRAD], own.offers[PROJECTED_PARAM], None
        if rule.final:
            own.sealed_by = placed.name
        return {
            name: {part: _or_else(present, value, totals.neutral(part)) for part, value in parts.items()}
            for name, parts in result.parts.items()
        }

    def _pass_on(self, rule: Rule, own: ParamInFlight, grad: Tensor, result: Result) -> None:
        if rule.gate == "tensor":
            # A rule that always runs can give a tensor an update on a call that brought it no gradient.
            own.present = result.open if rule.always else _both(own.present, result.open)
        elif own.update is None:
            return
        if rule.gate == "elements":
            own.mask = _both(own.mask, result.open)
        if result.update is not None or rule.gate:
            own.update = _or_else(own.mask, grad if result.update is None else result.update, 0.0)

    def _total(
        self,
        placed: PlacedStage,
        rule: Rule,
        scope: _Scope,
        measured: list[tuple[ParamInFlight, dict[str, totals.Parts]]],
    ) -> None:
        if not rule.totals:
            return
        for name in rule.totals if self._keeps_record else ():
            if template := self._resolved.guarded_norms.get((placed.name, name)):
                for own, parts in measured:
                    own.metrics[template] = parts[name]["squares"].sqrt()
        keys = [(name, part) for name, kind in rule.totals.items() for part in totals.PARTS[kind]]
        operations = [totals.operation(part) for _, part in keys]
        local = [
            self.hooks.combine(operation, [(own, wide_scalar(each[name][part], self.device)) for own, each in measured])
            if measured
            else wide_scalar(totals.neutral(part), self.device)
            for operation, (name, part) in zip(operations, keys, strict=True)
        ]
        combined = dict(zip(keys, self.hooks.all_reduce_totals(operations, local), strict=True))
        finished = {
            name: totals.finish(kind, {part: combined[name, part] for part in totals.PARTS[kind]})
            for name, kind in rule.totals.items()
        }
        self._report(placed, {name: value for name, value in finished.items() if name in rule.metrics})
        _offer(scope, finished)

    def _report(self, placed: PlacedStage, metrics: Entries) -> None:
        for name, value in metrics.items():
            self.metrics[placed.shared_metrics[name]] = value

    def _held(
        self, old: Entries, new: Entries, is_open: Condition, mask: Condition = None, specs: EntrySpecs | None = None
    ) -> Entries:
        entries = dict(old)
        for name, entry in new.items():
            is_masked = mask is not None and specs and specs[name].is_elementwise
            condition = _both(is_open, mask) if is_masked else is_open
            if entry is not old[name]:
                entries[name] = entry if condition is None else self.hooks.hold(condition, entry, old[name])
        return entries

    def _reserved(self, rule: Rule, own: ParamInFlight) -> dict[str, Any]:
        reserved: dict[str, Any] = {"stored_dtype": own.param.dtype, "next_state": {}}
        if "has_gradient" in rule.required:
            known = torch.full((), own.update is not None, dtype=torch.bool, device=own.param.device)
            reserved["has_gradient"] = _both(known, own.present)
        return reserved

    def _keywords(
        self,
        placed: PlacedStage,
        rule: Rule,
        hyperparameters: HyperparameterValues,
        available: Mapping[str, Any],
        device: torch.device,
    ) -> dict[str, Any]:
        keywords = {}
        stages_own = (*placed.hyperparameters, *placed.stage.fixed) if rule.takes_any else ()
        for name in (*rule.required, *rule.optional, *stages_own):
            if name in placed.hyperparameters:
                keywords[name] = self._hyperparameter(placed, name, hyperparameters, device)
            elif name in placed.stage.fixed:
                keywords[name] = placed.stage.fixed[name]
            elif name in available:
                value = available[name]
                keywords[name] = moved(value, device) if isinstance(value, Tensor) else value
            elif name in rule.required:
                raise TypeError(f"{placed.name} needs {name!r}, but no earlier rule offered it to this one.")
        return keywords

    def _hyperparameter(
        self, placed: PlacedStage, name: str, hyperparameters: HyperparameterValues, device: torch.device
    ) -> Any:
        spec, full_name = placed.hyperparameters[name].spec, placed.hyperparameters[name].full_name
        scheduled = [
            moved(self._schedules[schedule_metric(spec, index)], device) if schedule else None
            for index, schedule in enumerate(spec.schedules)
        ]
        return spec.value(hyperparameters[full_name], scheduled)


@each_tensor()
def _add_remainder(
    state: Entries,
    grad: Tensor,
    param: Tensor,
    *,
    remainder: Callable[..., Tensor],
    entry: str,
    stored_dtype: torch.dtype,
) -> Output:
    return Output(param + remainder(state[entry], param, stored_dtype))


def _change_basis(rule: Rule, own: ParamInFlight) -> None:
    if rule.basis == "enter":
        own.outer_masks.append(own.mask)
        own.mask = None
    elif rule.basis == "leave" and own.outer_masks:
        own.mask = own.outer_masks.pop()


def _restore(own: ParamInFlight) -> None:
    if own.unprojected and own.update is not None:
        own.offers[PROJECTED_UPDATE] = own.update
        (own.update, own.weight, own.mask), own.unprojected = own.unprojected, None


def _offer(scope: _Scope, offers: Entries) -> None:
    scope.offers.update(offers)
    for own in scope.params:
        own.offers.update(offers)


def _both(first: Condition, second: Condition) -> Condition:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _either(first: Condition, second: Condition) -> Condition:
    return None if first is None or second is None else first if first is second else first | second


def _or_else(condition: Condition, value: Tensor, otherwise: float) -> Tensor:
    return value if condition is None else torch.where(condition, value, otherwise)


def _on(condition: Condition, own: ParamInFlight) -> Condition:
    return None if condition is None else moved(condition, own.param.device)
