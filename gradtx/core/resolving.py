"""A chain with its names settled: of stages, metrics, hyperparameters and inputs."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core import reporting, scalars
from gradtx.core.hyperparameters import HyperparameterSpec, PlacedHyperparameter, Scalar
from gradtx.core.limits import MOST_NESTED_PARTITIONS, MOST_STAGES, check_limit
from gradtx.core.messages import brief, nearest
from gradtx.core.numerics import wide_scalar
from gradtx.core.ordering import always_takes_offers, has_gate, observed_length, settle_order, shown_metrics
from gradtx.core.placing import SCHEDULE_COUNT, PlacedPartition, PlacedStage, Route, Steps, along_routes, stages_in
from gradtx.core.randomness import RANDOM_KEY, SEED
from gradtx.core.rules import Entries, Output, Rule, once
from gradtx.core.stages import RESERVED, Item, Partition, Stage

CHAIN = "chain"  # Owns the metrics that belong to no stage.
RATE = "rate"  # The one offer that always exists: 1, times the factors of the scaling stages so far.


class ResolvedChain:
    def __init__(self, items: tuple[Item, ...]) -> None:
        self.items = items
        self.stages: list[PlacedStage] = []
        self.partitions: list[PlacedPartition] = []
        self.inputs: dict[str, str | None] = {}  # Maps a required input to the error for its absence.
        self._size = 0
        self._takers: dict[str, list[tuple[PlacedStage, Rule]]] = {}  # Of each input.
        self.steps = self._place(items, (), _Names(CHAIN))
        self._name_metrics()
        along_routes(self.steps, _name_hyperparameters, {}, backwards=True)
        self._find_inputs()
        settle_order(self.steps)
        self.stages = list(stages_in(self.steps))  # With the clocks.
        self.observed_length = observed_length(self.steps)
        self.hyperparameters = [each for placed in self.stages for each in placed.hyperparameters.values()]
        self.shared_hyperparameters = [each for each in self.hyperparameters if each.is_shared]
        self.hyperparameter_names = {name for each in self.hyperparameters for name in (each.key, each.full_name)}
        self.group_row, self.shared_row = scalars.group_row(self.steps), scalars.shared_row(self.steps)
        self.has_totals = any(rule.totals for placed in self.stages for rule in placed.stage.rules)
        self.always_takes_offers = always_takes_offers(self.stages)
        self.rounding_stages = [placed for placed in self.stages if placed.stage.remainders]
        self.draws = [placed.draws for placed in self.stages if placed.draws]
        self.counters = [placed for placed in self.stages if placed.clock]
        self.gates_elements = any(has_gate(placed, "elements") for placed in self.stages)
        self.guards = reporting.guards_in(self.stages)
        self.guarded_norms = reporting.guarded_norms(self.stages, self.guards.values())
        self.with_rate = {placed.name for placed in self.stages if reporting.has_rate(placed)}

    def route(self, name: str, param: Tensor) -> Route:
        return self.follow(lambda partition: partition.choose(name, param))

    def follow(self, choose: Callable[[Partition], str | None]) -> Route:
        """The route that takes the chosen branch of each partition that it reaches, or none of that one's."""
        return _follow(self.steps, choose) if self.partitions else ()

    def stages_on(self, route: Route) -> list[PlacedStage]:
        return list(stages_in(self.steps, dict(route))) if self.partitions else self.stages

    def evaluated(self, route: Route, which: str | None) -> PlacedStage | None:
        """The stage that gives the evaluation weights. `which` may leave out the branches of its name."""
        stages = (placed for placed in self.stages_on(route) if placed.stage.eval_weights)
        return next((each for each in stages if which is None or f"/{each.name}".endswith(f"/{which}")), None)

    def check_evaluated(self, which: str | None) -> None:
        names = [placed.name for placed in self.stages if placed.stage.eval_weights]
        if which is not None and not any(f"/{name}".endswith(f"/{which}") for name in names):
            raise ValueError(f"No stage {brief(which)} has evaluation weights. Those that have are {brief(names)}.")

    def hyperparameters_on(self, route: Route) -> list[PlacedHyperparameter]:
        return [each for placed in self.stages_on(route) for each in placed.hyperparameters.values()]

    def shared_values(self, rows: Sequence[Scalar], device: torch.device) -> scalars.HyperparameterValues:
        """The hyperparameters of the rules that run once, from the rows of a step's scalars."""
        return self.shared_row.values(self.shared_hyperparameters, rows[len(rows) - self.shared_row.width :], device)

    def names_by_stage(self, routes: Iterable[tuple[str, Route]]) -> dict[str, list[str]]:
        """The parameters that pass each stage."""
        passing: dict[str, list[str]] = {placed.name: [] for placed in self.stages}
        for name, route in routes:
            for placed in self.stages_on(route):
                passing[placed.name].append(name)
        return passing

    def summaries(self, routes: Iterable[tuple[str, Route]]) -> dict[str, list[str]]:
        """The metrics that every chain has beside `skipped`. Each is the largest of some internal ones."""
        found = {"skipped_total": [reporting.SKIPS]}
        for name, route in routes:
            if any(placed.name in self.with_rate for placed in self.stages_on(route)):
                found.setdefault(reporting.rate_name(route), []).append(reporting.RATE_OF.replace("{}", name))
        # A user's metric keeps its name.
        taken = {name for placed in self.stages for name in placed.shared_metrics.values()}
        return {name: sources for name, sources in found.items() if name not in taken}

    def check_routes(self, routes: Mapping[str, Route]) -> None:
        """Refuse a pattern that no parameter takes."""
        taken = {turn for route in routes.values() for turn in route}
        for placed in self.partitions:
            for label in placed.partition.must_match:
                if (placed.number, label) not in taken:
                    raise ValueError(
                        f"partition: the pattern {brief(label)} matches no parameter, or only those that an earlier "
                        f"pattern takes. Remove it or correct it. The first names are {list(routes)[:5]}."
                    )

    def check_watched_entries(self, states: Iterable[tuple[str, Collection[str]]]) -> None:
        """Refuse to watch an entry that no parameter has. `states` pairs stages with each parameter's entries."""
        kept: dict[str, set[str]] = {}
        for stage, entries in states:
            kept.setdefault(stage, set()).update(entries)
        for placed in self.stages:
            found = sorted({entry for watched in placed.watched for entry in kept.get(watched.name, ())})
            for entry in placed.stage.watch.entries if placed.stage.watch else ():
                if entry not in found:
                    raise ValueError(
                        f"{placed.name}: no parameter has the state entry {brief(entry)}. There are {found}."
                    )

    def split_keywords(self, keywords: Mapping[str, Any], has_one_tensor: bool = False) -> dict[str, Any]:
        """The inputs among a call's keywords. The rest must be hyperparameters.

        With `has_one_tensor`, `params` is a bare tensor, so a tree like it may be a tensor of one number.
        """
        for name, value in keywords.items():
            if name not in self.inputs and name not in self.hyperparameter_names:
                known = [*self.inputs, *(each.key for each in self.hyperparameters)]
                if "/" in name:  # It was meant for one branch, and a short name would set them all.
                    known = sorted(each for each in self.hyperparameter_names if "/" in each)
                raise TypeError(
                    f"This step got {brief(name)}, which no stage takes. Leave it out, or add the stage that needs it. "
                    f"{nearest(name, known)}"
                )
            if name in self.inputs and value is not None and not is_one_number(value):
                self._check_tensor_input(name, value)
            elif name in self.inputs and value is not None and not has_one_tensor and self.combination(name) == "max":
                raise ValueError(
                    f"The input {name!r} is one number, which would reach every parameter. Give a tensor for each that "
                    f"it concerns, as in {name}={{parameter: tensor}}."
                )
        return {name: keywords[name] for name in self.inputs if keywords.get(name) is not None}

    def _check_tensor_input(self, name: str, value: object) -> None:
        if all(rule.per_tensor for _, rule in self._takers[name]) and not isinstance(value, str):
            if any(has_gate(placed, "wait") for placed in self.stages):
                warnings.warn(
                    f"accumulate does not add up the tensors of {name!r}. Only those of a window's last call count.",
                    stacklevel=2,
                )
        elif isinstance(value, Tensor):
            raise ValueError(f"The input {name!r} must be one number, but has shape {tuple(value.shape)}.")
        else:
            raise TypeError(f"The input {name!r} must be a number or a tensor, but is {brief(value)}.")

    def require_inputs(self, given: Collection[str]) -> None:
        """Those of the rules that run once. `require_own_inputs` checks the others."""
        for name in (name for name, complaint in self.inputs.items() if complaint and name not in given):
            for placed, rule in self._takers[name]:
                if not rule.per_tensor and _needs(rule, name):
                    raise TypeError(_complaint(placed, rule, name))

    def require_own_inputs(
        self, given: Mapping[str, Any], params: Callable[[], Iterable[tuple[str, Route, bool]]]
    ) -> None:
        """`params` gives each parameter's name and route, and whether it has a gradient."""
        for name, complaint in self.inputs.items():
            if complaint and isinstance(tensors := given.get(name, {}), Mapping):
                for param, route, has_gradient in params():
                    found = self.taker(name, route, has_gradient) if param not in tensors else None
                    if found and _needs(found[1], name):
                        raise TypeError(_complaint(*found, name, param))

    def taker(self, name: str, route: Route, has_gradient: bool) -> tuple[PlacedStage, Rule] | None:
        """A rule that would get this input for such a parameter. One that has no default for it comes first."""
        takers = [(placed, rule) for placed, rule in self._takers[name] if placed.is_on(route)]
        running = (each for each in takers if has_gradient or each[1].always)
        return max(running, key=lambda each: _needs(each[1], name), default=None)

    def combination(self, name: str) -> str:
        """How the tensors of an input combine, over ranks and over calls of `observe`."""
        return "max" if any(name in rule.maxima for _, rule in self._takers[name]) else "mean"

    def _place(self, items: tuple[Item, ...], path: Route, names: "_Names") -> Steps:
        check_limit("The number of partitions inside one another", len(path), MOST_NESTED_PARTITIONS)
        steps: Steps = []
        for item in items:
            self._size += max(1, len(item.rules if isinstance(item, Stage) else item.branches))
            check_limit("The number of rules and branches in a chain", self._size, MOST_STAGES)
            if isinstance(item, Stage):
                name = names.take("/".join([*(label for _, label in path), item.name]))
                self.stages.append(PlacedStage(item, name, path, schedule_rule=_schedule_rule(item.hyperparameters)))
                steps.append(self.stages[-1])
            else:
                placed = PlacedPartition(item, len(self.partitions), path)
                self.partitions.append(placed)
                for label, branch in item.branches.items():
                    placed.branches[label] = self._place(branch, (*path, (placed.number, label)), names)
                steps.append(placed)
        for index, step in enumerate(steps, 1):
            if isinstance(step, PlacedStage) and step.stage.watch:
                step.watched = list(stages_in(steps[index : index + step.stage.watch.items]))
        return steps

    def _name_metrics(self) -> None:
        shared = _Names("skipped")

        def visit(placed: PlacedStage, per_tensor: dict[str, None]) -> None:
            for rule in (*placed.stage.rules, *filter(None, [placed.schedule_rule])):
                for name in shown_metrics(rule):
                    if rule.per_tensor and name not in rule.totals:
                        placed.tensor_metrics[name] = _unique(name if "{}" in name else name + "/{}", per_tensor)
                    else:
                        placed.shared_metrics[name] = shared.take(name)
            per_tensor.update(dict.fromkeys(placed.tensor_metrics.values()))

        along_routes(self.steps, visit, {})

    def _find_inputs(self) -> None:
        """A keyword is an input of the step if no hyperparameter and no earlier rule supplies it."""
        taken: dict[str, list[str]] = {}

        def visit(placed: PlacedStage, offered: dict[str, None]) -> None:
            known = {RATE, *RESERVED, *placed.hyperparameters, *placed.stage.fixed}
            for rule in placed.stage.rules:
                for name in (*rule.required, *rule.optional):
                    if name not in known and name not in offered:
                        taken.setdefault(placed.name, []).append(name)
                        self._takers.setdefault(name, []).append((placed, rule))
                        # A step that is not given this input gets a key in its place.
                        if name == RANDOM_KEY and name in rule.required:
                            placed.draws = f"draws of {placed.name}"
                        if not self.inputs.get(name):
                            self.inputs[name] = _complaint(placed, rule, name) if _needs(rule, name) else None
                offered.update(dict.fromkeys((*rule.offers, *rule.totals)))

        along_routes(self.steps, visit, {})
        later: tuple[str, ...] = ()
        for placed in reversed(self.stages):
            placed.later_inputs = later
            later = tuple(dict.fromkeys((*taken[placed.name], *later))) if placed.name in taken else later


class _Names:
    """Hands out unique names: `record`, `record_2`."""

    def __init__(self, reserved: str) -> None:
        self._taken, self._uses = {reserved}, Counter[str]()

    def take(self, name: str) -> str:
        self._uses[name] += 1
        unique = _unique(name, self._taken, max(2, self._uses[name]))
        self._taken.add(unique)
        return unique


def _unique(name: str, taken: Collection[str], first: int = 2) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(first)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _follow(steps: Steps, choose: Callable[[Partition], str | None]) -> Route:
    route: Route = ()
    for step in steps:
        if isinstance(step, PlacedPartition) and (label := choose(step.partition)) is not None:
            route += ((step.number, label), *_follow(step.branches.get(label, []), choose))
    return route


def _name_hyperparameters(placed: PlacedStage, later: dict[str, None]) -> None:
    for spec in placed.stage.hyperparameters:
        full_name = f"{placed.name}.{spec.name}"
        is_shared = any(
            rule.takes(spec.name) or (spec.name == SEED and RANDOM_KEY in rule.required)
            for rule in placed.stage.rules
            if not rule.per_tensor
        )
        key = full_name if spec.name in later else spec.name
        placed.hyperparameters[spec.name] = PlacedHyperparameter(spec, key, full_name, is_shared)
        later[spec.name] = None


def schedule_metric(spec: HyperparameterSpec, index: int) -> str:
    return f"schedule/{spec.name}" + (f"[{index}]" if spec.length else "")


def _schedule_rule(hyperparameters: tuple[HyperparameterSpec, ...]) -> Rule | None:
    schedules = {
        schedule_metric(spec, i): each for spec in hyperparameters for i, each in enumerate(spec.schedules) if each
    }

    @once(metrics=schedules)
    def evaluate_schedules(state: Entries) -> Output:
        count = wide_scalar(state[SCHEDULE_COUNT], state[SCHEDULE_COUNT].device)
        return Output(values={name: schedule.function(count) for name, schedule in schedules.items()})

    return evaluate_schedules if schedules else None


def _needs(rule: Rule, name: str) -> bool:
    return name in rule.required and name != RANDOM_KEY


def _complaint(placed: PlacedStage, rule: Rule, name: str, param: str | None = None) -> str:
    whose, value = ("", "...") if param is None else (f" for the parameter {param!r}", f"{{{param!r}: ...}}")
    return (
        f"{placed.name} needs the input {name!r}{whose}, but this step got none. Call step({name}=...), call "
        f"observe({name}=...) before step(), or pass {name}=... to the transform. "
        + (rule.hint or f"Give one number for all parameters, or a tensor for each, as in {value}." * rule.per_tensor)
    ).strip()


def is_one_number(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")
