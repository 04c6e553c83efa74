"""What the engine reports of any chain: its skips, why they came, and the rate that each parameter got.

Kernels write these as internal metrics, which costs no pass and no launch. Users see only summaries of them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gradtx.core.placing import PlacedStage, Route
from gradtx.core.rules import Entries, Rule

INTERNAL = "(internal) "
SKIPS, RATE_OF = f"{INTERNAL}skips", f"{INTERNAL}lr/{{}}"
# A float32 metric cannot hold a large count, so the step comes in two parts.
STEP_HIGH, STEP_LOW, LOW_BITS = f"{INTERNAL}step high", f"{INTERNAL}step low", 20
# The record of skips is a ring with a spare row. Every step writes the next row, and only a skip moves on.
NEXT_ROW, KEPT_SKIPS = f"{INTERNAL}row", 100
# A rule whose rate is not just its `lr` reports it under this name.
APPLIED_LR = "applied_lr"


class Guard(NamedTuple):
    """A rule that can skip a step, with the names of its internal metrics."""

    placed: PlacedStage
    rule: Rule
    tripped: str
    watched: dict[str, tuple[str, str]]  # For each keyword: its value, and whether the step had it.


def guards_in(stages: Sequence[PlacedStage]) -> dict[tuple[str, int], Guard]:
    """By the stage's name and the rule's position."""
    guards: dict[tuple[str, int], Guard] = {}
    for placed in stages:
        for position, rule in enumerate(placed.stage.rules):
            if rule.gate == "skip":
                name, own = f"{INTERNAL}guard {len(guards)}", (*placed.hyperparameters, *placed.stage.fixed, "inputs")
                taken = [each for each in (*rule.required, *rule.optional) if each not in own]
                watched = {each: (f"{name} {each}", f"{name} has {each}") for each in taken}
                guards[placed.name, position] = Guard(placed, rule, name, watched)
    return guards


def guarded_norms(stages: Sequence[PlacedStage], guards: Iterable[Guard]) -> dict[tuple[str, str], str]:
    """For each stage's total that is a norm and that a guard takes, the metric with each tensor's share of it."""
    taken = {name for guard in guards for name in guard.watched}
    totals = [
        (placed.name, name)
        for placed in stages
        for rule in placed.stage.rules
        for name, kind in rule.totals.items()
        if kind == "norm" and name in taken
    ]
    return {key: f"{INTERNAL}norm {number}/{{}}" for number, key in enumerate(totals)}


def has_rate(placed: PlacedStage) -> bool:
    lr = placed.hyperparameters.get("lr")
    has_one_lr = lr is not None and lr.spec.length is None
    return any(
        rule.per_tensor and (APPLIED_LR in rule.metrics or (has_one_lr and rule.takes("lr")))
        for rule in placed.stage.rules
    )


def rate_name(route: Route) -> str:
    return "/".join(["lr", *[label for _, label in route]])


def initial_counts(draws: Iterable[str], device: torch.device) -> Entries:
    """What an optimizer keeps of the whole run."""
    return {name: torch.zeros((), dtype=torch.int64, device=device) for name in ("steps", "skips", *draws)}
