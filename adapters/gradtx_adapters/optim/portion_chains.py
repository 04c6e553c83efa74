"""Derives from a chain the two that take a step in portions, so that parameters need not wait for each other.

The early chain steps one portion of the parameters. It takes the decisions of the whole step too, such as a guard's,
and reports its parts of the totals as metrics. The last chain has no parameters. It gets the combined parts as inputs,
and gives the shared state and the shared metrics.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core import Entries, Output, Rule, Stage, Transform, chain, map_stages, once, stage, totals
from gradtx.core.placing import PlacedStage, along_routes
from gradtx.core.reporting import INTERNAL
from gradtx.core.resolving import ResolvedChain
from gradtx.execution.metrics import Metrics

# For the total that the clips and the guards take.
_WITHOUT_THE_NORM = {
    "total_grad_norm": "Clip each tensor alone, with clip_by_block_rms, adaptive_grad_clip or "
    'clip_by_norm_history(guard=False), and guard on the loss, with skip_on_spike(watch=("loss",)). record("grad") '
    "still reports the global norm."
}


class PortionChains(NamedTuple):
    early: ResolvedChain
    last: ResolvedChain
    parts: dict[str, str]  # The names of the metrics and inputs that carry the parts, each with "sum" or "max".


class _Parts:
    """Names the parts of one rule's totals."""

    def __init__(self, rule: Rule, number: int) -> None:
        self.names = {
            total: {part: f"{INTERNAL}part {number} {total} {part}" for part in totals.PARTS[kind]}
            for total, kind in rule.totals.items()
        }
        self.operations = {name: totals.operation(part) for own in self.names.values() for part, name in own.items()}


def portion_chains(resolved: ResolvedChain) -> PortionChains:
    """Both have the stages, the state and the hyperparameters of the whole chain."""
    along_routes(resolved.steps, _check_totals_are_only_shown, {})
    by_rule: list[dict[str, str]] = []

    def rewritten(rewrite: Callable[[Rule, _Parts], list[Rule]]) -> Transform:
        by_rule.clear()

        def rules_of(own: Stage) -> Iterator[Rule]:
            for rule in own.rules:
                if rule.totals:
                    by_rule.append((parts := _Parts(rule, len(by_rule))).operations)
                    yield from rewrite(rule, parts)
                else:
                    yield _keeping_inputs(own.name, rule) if by_rule and not rule.per_tensor else rule

        return map_stages(Transform(resolved.items), lambda own: own.replace(rules=rules_of(own)))

    early, last = rewritten(_reporting_parts), rewritten(_taking_parts)
    # The inputs become offers in front of all other stages, or `accumulate` would average them.
    offering = (once(offers=own, inputs=own)(lambda state, **parts: Output(values=parts)) for own in by_rule)
    last = chain(stage(f"{INTERNAL}parts", *offering), last)
    return PortionChains(early._resolved, last._resolved, dict(itertools.chain(*map(dict.items, by_rule))))


def combined_parts(parts: Mapping[str, str], reports: list[Metrics]) -> Entries:
    """The last chain's inputs, from the metrics of every run of the early chain."""
    inputs = {}
    for name, operation in parts.items():
        values = torch.stack([each[name] for each in reports])
        if operation == "max":
            values = torch.where(torch.stack([each[_count_of(name)] for each in reports]) > 0, values, -math.inf)
        inputs[name] = values.amax() if operation == "max" else values.sum()
    return inputs


def _count_of(part: str) -> str:
    """A maximum of nothing shows as 0, so a count goes with it."""
    return f"{part} count"


def _reporting_parts(rule: Rule, parts: _Parts) -> list[Rule]:
    added = parts.operations | {_count_of(name): "sum" for name, kind in parts.operations.items() if kind == "max"}

    def report(*arguments: Any, **keywords: Any) -> Any:
        output = rule.function(*arguments, **keywords)
        if not isinstance(output, Output):
            return output
        values = dict(output.values)
        for total in (total for total in rule.totals if total in values):
            for part, value in totals.measure(rule.totals[total], values[total]).items():
                values[name := parts.names[total][part]] = value
                values |= {_count_of(name): value != -math.inf} if part == "max" else {}
        return dataclasses.replace(output, values=values)

    return [
        dataclasses.replace(rule, function=report, totals={**rule.totals, **added}, metrics=(*rule.metrics, *added))
    ]


def _taking_parts(rule: Rule, parts: _Parts) -> list[Rule]:
    @once(offers=rule.totals, metrics=[name for name in rule.metrics if name in rule.totals], inputs=parts.operations)
    def finish(state: Entries, **given: Tensor) -> Output:
        combined = {total: {part: given[name] for part, name in own.items()} for total, own in parts.names.items()}
        return Output(values={total: totals.finish(kind, combined[total]) for total, kind in rule.totals.items()})

    own_metrics = tuple(name for name in rule.metrics if name not in rule.totals)
    # A rule that takes any keyword would count as a user of the stage's hyperparameters.
    return [dataclasses.replace(rule, totals={}, metrics=own_metrics), dataclasses.replace(finish, takes_any=False)]


def _keeping_inputs(stage_name: str, rule: Rule) -> Rule:
    """Only a rule that takes `inputs` is checked ahead for making one of a total."""

    def checked(*arguments: Any, **keywords: Any) -> Any:
        output = rule.function(*arguments, **keywords)
        if isinstance(output, Output) and output.inputs and "inputs" not in keywords:
            raise ValueError(f"To replace an input inside backward, after a total, {stage_name} must take `inputs`.")
        return output

    return dataclasses.replace(rule, function=checked)


def _check_totals_are_only_shown(placed: PlacedStage, sources: dict[str, str | None]) -> None:
    """`sources` maps each offer that comes of a total to that total's name."""
    in_state = None  # A total that the stage's shared state may hold.
    for rule in placed.stage.rules:
        taken = [
            name
            for name in (*rule.required, *rule.optional)
            if name not in (*placed.hyperparameters, *placed.stage.fixed)
        ]
        total = next(filter(None, map(sources.get, taken)), None if rule.per_tensor else in_state)
        if total and (rule.per_tensor or rule.gate or "inputs" in taken):
            instead = _WITHOUT_THE_NORM.get(total, "Use a rule that treats each tensor alone.")
            raise ValueError(
                f"{placed.name} cannot step inside backward: it needs {total!r}, a total over all tensors, before any "
                f"is written. {instead} Or step after backward, with in_backward=False."
            )
        in_state = total or in_state
        sources |= dict.fromkeys(rule.offers, total) | {name: name for name in rule.totals}
