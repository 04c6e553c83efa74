"""Stages and partitions in their places in a chain, and the routes that lead to them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import torch

from gradtx.core.hyperparameters import PlacedHyperparameter
from gradtx.core.rules import Entries, Rule
from gradtx.core.stages import Initializer, Partition, Stage

# The branches that lead to a stage, or that a parameter takes: (the partition's number, the branch's label).
Route: TypeAlias = tuple[tuple[int, str], ...]

SCHEDULE_COUNT = "schedule_count"
PERIOD_COUNT = "period_count"
CAUGHT_UP_TO = "caught_up_to"  # A parameter's entry: the period count after its last gradient.
# The engine keeps its entry. It is a stage of its own so that no rule sees that, and so that checkpoints may lack it.
CLOCK = Stage(
    "clock",
    (),
    is_optional=True,
    init=Initializer(lambda param: {CAUGHT_UP_TO: param.new_zeros((), dtype=torch.int64)}),
)


@dataclass(eq=False)
class PlacedStage:
    stage: Stage
    name: str  # Unique in the chain.
    path: Route
    hyperparameters: dict[str, PlacedHyperparameter] = field(default_factory=dict)
    shared_metrics: dict[str, str] = field(default_factory=dict)  # From the rule's name to the chain's.
    tensor_metrics: dict[str, str] = field(default_factory=dict)  # The same, with `{}` for the parameter.
    later_inputs: tuple[str, ...] = ()
    watched: list["PlacedStage"] = field(default_factory=list)
    schedule_rule: Rule | None = None
    counter: "PlacedStage | None" = None  # The stage whose count tells when this one's periodic rules are due.
    clock: "PlacedStage | None" = None  # For a counter, the stage that keeps each parameter's `CAUGHT_UP_TO`.
    strict_timings: set[tuple[int, int]] = field(default_factory=set)  # For a counter: those with no catching up.
    draws: str | None = None  # If its rules get a random key: the entry of the chain's that counts its steps.
    is_rotated: bool = False  # Whether it works in another basis than the parameter's.

    @property
    def counts(self) -> list[str]:
        """The shared entries that the engine keeps for it."""
        return [SCHEDULE_COUNT] * (self.schedule_rule is not None) + [PERIOD_COUNT] * (self.counter is self)

    def is_on(self, route: Route) -> bool:
        return all(turn in route for turn in self.path)

    @property
    def joins_tensors(self) -> bool:
        """Whether it has values that belong to all of its tensors together."""
        return bool(self.schedule_rule or self.counter or self.draws) or any(
            rule.totals or not rule.per_tensor for rule in self.stage.rules
        )

    def initial_shared(self, device: torch.device) -> Entries:
        if not self.stage.init_shared and not self.counts:
            return {}
        like = torch.zeros((), dtype=torch.float32, device=device)
        entries = self.stage.init_shared(like, inputs=self.later_inputs) if self.stage.init_shared else {}
        return entries | {name: like.long() for name in self.counts}

    def initial_metrics(self, params: Iterable[str]) -> list[str]:
        per_tensor = [metric.replace("{}", name, 1) for name in params for metric in self.tensor_metrics.values()]
        return [*self.shared_metrics.values(), *per_tensor]


@dataclass(eq=False)
class PlacedPartition:
    partition: Partition
    number: int
    path: Route
    branches: dict[str, list["PlacedStage | PlacedPartition"]] = field(default_factory=dict)


Steps: TypeAlias = list[PlacedStage | PlacedPartition]
T = TypeVar("T")


def stages_in(steps: Steps, turns: dict[int, str] | None = None) -> Iterator[PlacedStage]:
    """The stages of every branch, or of those that `turns` choose."""
    for step in steps:
        if isinstance(step, PlacedStage):
            yield step
            continue
        for label in step.branches if turns is None else [turns[step.number]] if step.number in turns else ():
            yield from stages_in(step.branches.get(label, []), turns)


def along_routes(
    steps: Steps, visit: Callable[[PlacedStage, dict[str, T]], None], seen: dict[str, T], backwards: bool = False
) -> None:
    """Visit each stage with what the visits of the stages that a parameter can pass before it have noted in `seen`."""
    for step in reversed(steps) if backwards else steps:
        if isinstance(step, PlacedStage):
            visit(step, seen)
            continue
        before = dict(seen)
        for branch in step.branches.values():
            own = dict(before)
            along_routes(branch, visit, own, backwards)
            seen.update(own)
