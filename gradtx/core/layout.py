"""A chain with its names settled: of stages, metrics, hyperparameters and inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.hyperparameters import Knob, Setting
from gradtx.core.numerics import wide_scalar
from gradtx.core.rules import Entries, Output, Rule, once
from gradtx.core.stages import RESERVED, Item, Partition, Stage

# The branches that lead to a stage, or that a parameter takes: (the partition's number, the branch's label).
Route: TypeAlias = tuple[tuple[int, str], ...]

CHAIN = "chain"  # Owns the metrics that belong to no stage.
RATE = "rate"  # The one offer that always exists: 1, times the factors of the scaling stages so far.
SCHEDULE_COUNT = "schedule_count"


@dataclass(eq=False)
class Place:
    """A stage in its place in a chain."""

    stage: Stage
    name: str
    path: Route
    settings: dict[str, Setting] = field(default_factory=dict)
    shared_metrics: dict[str, str] = field(default_factory=dict)  # From the rule's name to the chain's.
    tensor_metrics: dict[str, str] = field(default_factory=dict)  # The same, with `{}` for the parameter.
    later_inputs: tuple[str, ...] = ()
    watched: tuple[str, ...] = ()
    schedule_rule: Rule | None = None

    def is_on(self, route: Route) -> bool:
        return all(turn in route for turn in self.path)

    def overlaps(self, other: "Place") -> bool:
        """Whether one parameter can pass through both stages."""
        turns = dict(self.path)
        return all(turns.get(number, label) == label for number, label in other.path)

    def initial_shared(self, device: torch.device) -> Entries:
        like = torch.zeros((), dtype=torch.float32, device=device)
        entries = self.stage.init_shared(like, inputs=self.later_inputs) if self.stage.init_shared else {}
        if self.schedule_rule:
            entries[SCHEDULE_COUNT] = like.long()
        return entries

    def initial_metrics(self, params: Iterable[str]) -> list[str]:
        per_tensor = [metric.replace("{}", name, 1) for name in params for metric in self.tensor_metrics.values()]
        return [*self.shared_metrics.values(), *per_tensor]


@dataclass(eq=False)
class Fork:
    """A partition in its place in a chain."""

    partition: Partition
    number: int
    path: Route
    branches: dict[str, list["Place | Fork"]] = field(default_factory=dict)


class Layout:
    def __init__(self, items: tuple[Item, ...]) -> None:
        self.places: list[Place] = []
        self.forks: list[Fork] = []
        self.inputs: dict[str, str | None] = {}  # Maps a required input to the error for its absence.
        self.steps = self._place(items, ())
        self._name_metrics()
        self._name_settings()
        self._find_inputs()
        self._check_order()
        self.settings = [setting for place in self.places for setting in place.settings.values()]
        self.setting_names = {name for setting in self.settings for name in (setting.key, setting.full_name)}
        self.slots: dict[str, range] = {}  # Each setting's positions in a row of all the scalars.
        self.width = 0
        for setting in self.settings:
            self.slots[setting.full_name] = range(self.width, self.width + setting.knob.width)
            self.width += setting.knob.width

    @property
    def has_totals(self) -> bool:
        return any(rule.totals for place in self.places for rule in place.stage.rules)

    def route(self, name: str, param: Tensor) -> Route:
        return self.follow(lambda partition: partition.choose(name, param))

    def follow(self, choose: Callable[[Partition], str | None]) -> Route:
        """The route that takes the chosen branch of each partition that it reaches, or none of that one's."""
        route: Route = ()
        for fork in self.forks:
            if all(turn in route for turn in fork.path) and (label := choose(fork.partition)) is not None:
                route += ((fork.number, label),)
        return route

    def places_on(self, route: Route) -> list[Place]:
        return [place for place in self.places if place.is_on(route)]

    def by_setting(self, scalar: Callable[[int], Tensor]) -> dict[str, tuple[Tensor, ...]]:
        """Each setting's scalars, from a function of their positions in a row."""
        return {name: tuple(map(scalar, slots)) for name, slots in self.slots.items()}

    def check_routes(self, routes: Mapping[str, Route]) -> None:
        """Refuse a pattern that no parameter takes."""
        taken = {turn for route in routes.values() for turn in route}
        for fork in self.forks:
            for label in fork.partition.must_match:
                if (fork.number, label) not in taken:
                    raise ValueError(
                        f"partition: the pattern {label!r} matches no parameter that an earlier pattern leaves. "
                        f"The first names are {list(routes)[:5]}."
                    )

    def check_watched_entries(self, states: Iterable[tuple[str, Collection[str]]]) -> None:
        """Refuse to record an entry that no parameter has. `states` pairs stages with each parameter's entries."""
        kept = {(stage, entry) for stage, entries in states for entry in entries}
        for place in self.places:
            found = sorted({entry for stage, entry in kept if stage in place.watched})
            for entry in place.stage.watched_entries:
                if entry not in found:
                    raise ValueError(f"{place.name}: no parameter has the state entry {entry!r}. There are {found}.")

    def split_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs among a call's keywords. The rest must be hyperparameters."""
        for name, value in keywords.items():
            if name not in self.inputs and name not in self.setting_names:
                raise TypeError(
                    f"This step got {name!r}, which no stage takes. Leave it out, or add the stage that needs it. "
                    f"The chain's inputs are {list(self.inputs)}, and its hyperparameters "
                    f"{list(dict.fromkeys(setting.key for setting in self.settings))}."
                )
            if name in self.inputs and value is not None:
                _check_input(name, value)
        return {name: keywords[name] for name in self.inputs if keywords.get(name) is not None}

    def require_inputs(self, given: Collection[str]) -> None:
        for name, complaint in self.inputs.items():
            if complaint and name not in given:
                raise TypeError(complaint)

    def _place(self, items: tuple[Item, ...], path: Route) -> list[Place | Fork]:
        steps: list[Place | Fork] = []
        for item in items:
            if isinstance(item, Stage):
                name = "/".join([*(label for _, label in path), item.name])
                taken = [CHAIN, *(place.name for place in self.places)]
                self.places.append(Place(item, _unique(name, taken), path, schedule_rule=_schedule_rule(item.knobs)))
                steps.append(self.places[-1])
            else:
                fork = Fork(item, len(self.forks), path)
                self.forks.append(fork)
                for label, branch in item.branches.items():
                    fork.branches[label] = self._place(branch, (*path, (fork.number, label)))
                steps.append(fork)
        for index, step in enumerate(steps, 1):
            if isinstance(step, Place):
                step.watched = tuple(place.name for place in _places(steps[index : index + step.stage.watches]))
        return steps

    def _name_metrics(self) -> None:
        shared = ["skipped"]
        for index, place in enumerate(self.places):
            earlier = [other for other in self.places[:index] if other.overlaps(place)]
            per_tensor = [name for other in earlier for name in other.tensor_metrics.values()]
            for rule in (*place.stage.rules, *filter(None, [place.schedule_rule])):
                for name in rule.metrics:
                    if rule.per_tensor and name not in rule.totals:
                        place.tensor_metrics[name] = _unique(name if "{}" in name else name + "/{}", per_tensor)
                    else:
                        place.shared_metrics[name] = _unique(name, shared)
                        shared.append(place.shared_metrics[name])

    def _name_settings(self) -> None:
        for index, place in enumerate(self.places, 1):
            later = {knob.name for other in self.places[index:] if other.overlaps(place) for knob in other.stage.knobs}
            for knob in place.stage.knobs:
                full_name = f"{place.name}.{knob.name}"
                is_shared = any(rule.takes(knob.name) for rule in place.stage.rules if not rule.per_tensor)
                key = full_name if knob.name in later else knob.name
                place.settings[knob.name] = Setting(knob, key, full_name, is_shared)

    def _find_inputs(self) -> None:
        """A keyword is an input of the step if no hyperparameter and no earlier rule supplies it."""
        offered: list[tuple[Place, str]] = []
        for index, place in enumerate(self.places):
            for rule in place.stage.rules:
                known = {RATE, *RESERVED, *place.settings, *place.stage.fixed}
                known.update(name for other, name in offered if other.overlaps(place))
                for name in (*rule.required, *rule.optional):
                    if name in known:
                        continue
                    if not self.inputs.get(name):
                        self.inputs[name] = _complaint(place, rule, name) if name in rule.required else None
                    for earlier in self.places[:index]:
                        if name not in earlier.later_inputs:
                            earlier.later_inputs += (name,)
                offered += [(place, name) for name in (*rule.offers, *rule.totals)]

    def _check_order(self) -> None:
        for index, place in enumerate(self.places):
            for earlier in self.places[:index]:
                if not earlier.overlaps(place):
                    continue
                if _has_gate(earlier, "elements") and _has_gate(place, "wait"):
                    raise ValueError(
                        f"{earlier.name} gates elements by one call's gradient, but {place.name} after it spans "
                        f"several calls. Put {earlier.name} after {place.name}."
                    )
                if earlier.stage.eval_weights and place.stage.eval_weights:
                    raise ValueError(f"{earlier.name} and {place.name} both define the evaluation weights. Keep one.")


def schedule_metric(knob: Knob, index: int) -> str:
    return f"schedule/{knob.name}" + (f"[{index}]" if knob.length else "")


def _schedule_rule(knobs: tuple[Knob, ...]) -> Rule | None:
    schedules = {schedule_metric(knob, i): each for knob in knobs for i, each in enumerate(knob.schedules) if each}

    @once(metrics=schedules)
    def evaluate_schedules(state: Entries) -> Output:
        count = wide_scalar(state[SCHEDULE_COUNT], state[SCHEDULE_COUNT].device)
        return Output(values={name: schedule.function(count) for name, schedule in schedules.items()})

    return evaluate_schedules if schedules else None


def _places(steps: list[Place | Fork]) -> Iterator[Place]:
    for step in steps:
        if isinstance(step, Place):
            yield step
        else:
            for branch in step.branches.values():
                yield from _places(branch)


def _has_gate(place: Place, kind: str) -> bool:
    return any(rule.gate == kind for rule in place.stage.rules)


def _unique(name: str, taken: Collection[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _complaint(place: Place, rule: Rule, name: str) -> str:
    return (
        f"{place.name} needs the input {name!r}, but this step got none. Call step({name}=...), call "
        f"observe({name}=...) before step(), or pass {name}=... to the transform. {rule.hint}"
    ).strip()


def _check_input(name: str, value: object) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"The input {name!r} must be one number, but has shape {tuple(value.shape)}.")
    elif not hasattr(value, "__float__"):
        raise TypeError(f"The input {name!r} must be a number or a tensor, but is {value!r}.")
