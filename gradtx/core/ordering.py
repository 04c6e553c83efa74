"""What depends on the order of a chain's stages: who counts steps for whom, and the orders that make no sense."""

from gradtx.core.placing import CLOCK, PlacedStage, Steps, along_routes, stages_in
from gradtx.core.reporting import APPLIED_LR
from gradtx.core.rules import Rule


def settle_order(steps: Steps) -> None:
    _mark_rotated(steps, 0)
    along_routes(steps, _choose_counter, {})
    along_routes(steps, _check_order, {})
    along_routes(steps, _check_periodic_offers, {})
    _add_clocks(steps)


def has_gate(placed: PlacedStage, kind: str) -> bool:
    return any(rule.gate == kind for rule in placed.stage.rules)


def shown_metrics(rule: Rule) -> list[str]:
    return [name for name in rule.metrics if not (rule.per_tensor and name == APPLIED_LR)]


def observed_length(steps: Steps) -> int:
    """How many of the first steps show in the metrics even behind a closed gate."""
    lengths = (
        length
        for length, step in enumerate(steps, 1)
        for placed in stages_in([step])
        if has_gate(placed, "skip") or any(map(shown_metrics, placed.stage.rules))
    )
    return max(lengths, default=0)


def _choose_counter(placed: PlacedStage, earlier: dict[str, PlacedStage | None]) -> None:
    """Stages share a count where they can, so that the compiler sees their rules to be due together."""
    # Behind a gate fewer steps count. Inside another basis, though, stages must keep in time with its changes.
    if has_gate(placed, "wait") or (has_gate(placed, "skip") and not placed.is_rotated):
        earlier["counter"] = None
    if any(rule.is_periodic for rule in placed.stage.rules):
        counter = earlier.get("counter")
        placed.counter = earlier["counter"] = counter if counter and counter.is_on(placed.path) else placed
        # A rule that always runs misses nothing, and the rules that take its offers must keep in time with it.
        offering = (rule for rule in placed.stage.rules if rule.always and rule.offers)
        placed.counter.strict_timings |= {(rule.every, rule.start) for rule in offering}


def _add_clocks(steps: Steps) -> None:
    for position, step in reversed(list(enumerate(steps))):
        if not isinstance(step, PlacedStage):
            for branch in step.branches.values():
                _add_clocks(branch)
        elif step.counter is step:
            step.clock = PlacedStage(CLOCK, f"{step.name} {CLOCK.name}", step.path)
            steps.insert(position, step.clock)


def always_takes_offers(stages: list[PlacedStage]) -> bool:
    """Whether a rule that runs with no gradient takes an offer of one that needs a gradient."""
    offered: set[str] = set()
    for rule in (rule for placed in stages for rule in placed.stage.rules if rule.per_tensor):
        if not rule.always:
            offered.update(rule.offers)
        elif not offered.isdisjoint((*rule.required, *rule.optional)):
            return True
    return False


def gives_updates(stages: list[PlacedStage]) -> bool:
    """Even to a parameter that has no gradient, as `accumulate` does."""
    return any(rule.always and rule.gate == "tensor" for placed in stages for rule in placed.stage.rules)


def _check_order(placed: PlacedStage, earlier: dict[str, str]) -> None:
    if has_gate(placed, "wait") and (gate := earlier.get("element gate")):
        raise ValueError(
            f"{gate} masks elements by one call's gradient, but {placed.name} after it adds up several calls. "
            f"Put {gate} after {placed.name}."
        )
    if placed.stage.eval_weights:
        # Stages that only follow the weights can stand side by side. Any other trains on weights that are no use.
        only_follows = all(rule.always and rule.final for rule in placed.stage.rules)
        if other := earlier.get("own weights") or (not only_follows and earlier.get("followed weights")):
            raise ValueError(f"{other} and {placed.name} both define the evaluation weights. Keep one.")
        earlier.setdefault("followed weights" if only_follows else "own weights", placed.name)
    if has_gate(placed, "elements"):
        earlier.setdefault("element gate", placed.name)


def _check_periodic_offers(placed: PlacedStage, offered: dict[str, tuple[PlacedStage, Rule] | None]) -> None:
    for rule in placed.stage.rules:
        for name in (*rule.required, *rule.optional):
            if (source := offered.get(name)) is None or name in (*placed.hyperparameters, *placed.stage.fixed):
                continue
            by, timed = source
            if (by.counter, timed.every, timed.start) != (placed.counter, rule.every, rule.start):
                raise ValueError(
                    f"{placed.name} takes {name!r}, which {by.name} offers only on some steps. Keep it in the state, "
                    "or give both rules the same every= and start=, with no guard or accumulate between them."
                )
        offered |= dict.fromkeys(rule.offers, (placed, rule) if rule.is_periodic else None) | dict.fromkeys(rule.totals)


def _mark_rotated(steps: Steps, depth: int) -> None:
    for step in steps:
        if not isinstance(step, PlacedStage):
            for branch in step.branches.values():
                _mark_rotated(branch, depth)
            continue
        step.is_rotated = depth > 0
        depth += sum(1 if rule.basis in ("enter", "project") else -1 for rule in step.stage.rules if rule.basis)
