"""Warns of a chain of gradtx's own stages that does not step downhill, or applies two rates."""

import itertools
import warnings

from gradtx.core.messages import shortened
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Rule
from gradtx.transforms.masking import close_gate


def warn_of_wrong_rates(resolved: ResolvedChain, route: Route) -> None:
    """Each of our stages that has a rate negates the update, and no other does. A user's rule may do anything."""
    stages = resolved.stages_on(route)
    rules = [rule for placed in stages for rule in placed.stage.rules if rule.per_tensor]
    if not all(map(_is_ours, rules)) or any(rule.function is close_gate.function for rule in rules):
        return
    rates = [placed.name for placed in stages if placed.name in resolved.with_rate or _negates(placed)]
    subject = f"The branch {'/'.join(label for _, label in route)!r}" if route else "The chain"
    if not rates:
        message = (
            f"{subject} applies no learning rate, so its updates climb the loss. End it with scale_by_lr(lr), which "
            "negates them." + " To leave its parameters alone, use freeze()." * bool(route)
        )
    elif len(rates) > 1:
        message = (
            f"{subject} applies {len(rates)} learning rates, in {shortened(' and '.join(rates))}. They multiply, and "
            "may turn the updates uphill. Keep one: beside scale_by_lr, or as a graft, use scale_by_adam() in the "
            "place of adamw()."
        )
    elif any(each.stage.name == "qk_clip" for each in itertools.takewhile(lambda own: own.name != rates[0], stages)):
        message = f"{subject} has qk_clip before {rates[0]}, so it grows the heads that it should shrink. Put it after."
    else:
        return
    warnings.warn(message, stacklevel=3)


def _negates(placed: PlacedStage) -> bool:
    """As `scale(-lr)` does, which is how Optax's chains end."""
    factor = placed.hyperparameters.get("factor") if placed.stage.name == "scale" else None
    return factor is not None and isinstance(factor.spec.default, int | float) and factor.spec.default < 0


def _is_ours(rule: Rule) -> bool:
    return str(getattr(rule.function, "__module__", "")).startswith("gradtx.transforms.")
