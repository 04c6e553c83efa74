"""A step in portions, each for some of the parameters, so that they need not wait for each other's gradients.

An early portion steps its parameters. It takes the decisions of the whole step too, such as a guard's, but keeps
nothing of them, and reports its parts of the totals. The last has no parameters: it is given the sums of those parts,
and writes the shared state and the shared metrics.
"""

import copy
from typing import Literal

from gradtx.core import totals
from gradtx.core.placing import PlacedStage, along_routes
from gradtx.core.resolving import ResolvedChain

# For the total that the clips and the guards take.
_WITHOUT_THE_NORM = {
    "total_grad_norm": "Clip each tensor alone, with clip_by_block_rms, adaptive_grad_clip or "
    'clip_by_norm_history(guard=False), and guard on the loss, with skip_on_spike(watch=("loss",)). record("grad") '
    "still reports the global norm."
}


def in_portions(resolved: ResolvedChain) -> tuple[ResolvedChain, ResolvedChain]:
    """The chain of the early portions, and that of the last."""
    along_routes(resolved.steps, _check_totals_are_only_shown, {})
    kinds = [kind for placed in resolved.stages for rule in placed.stage.rules for kind in rule.totals.values()]
    operations = [totals.operation(part) for kind in kinds for part in totals.PARTS[kind]]

    def as_portion(portion: Literal["early", "last"]) -> ResolvedChain:
        chain = copy.copy(resolved)
        chain.portion, chain.parts = portion, {f"part {number}": each for number, each in enumerate(operations)}
        return chain

    return as_portion("early"), as_portion("last")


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
