"""Reads gradtx's own checkpoints, of this release or an earlier one."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradtx.core.codecs import NOISE_COUNT
from gradtx.core.messages import shortened
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.transforms import precision
from gradtx_adapters.optim import clocks
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.checkpoints import has_state, stateful_stages
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.checkpoint import (
    Checkpoint,
    Renaming,
    SavedEntry,
    SavedState,
    Target,
    is_wrappers_key,
)
from gradtx_adapters.optim.loading.matching import Source, match_stages
from gradtx_adapters.optim.loading.mismatches import Mismatches
from gradtx_adapters.optim.loading.recognizing import CodecRecognizer, Unclaimed
from gradtx_adapters.optim.loading.renaming import Renamer
from gradtx_adapters.optim.loading.structure import Header, Parsed
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS

# What only a run in 16 bits keeps, in a checkpoint that has no list of it.
_FOR_ROUNDING = (precision.COMPENSATION.entry, precision.LOW_BITS.entry, precision.TIMES_ROUNDED, NOISE_COUNT)


class GradtxCheckpoint(Checkpoint):
    has_shared_state = True

    def __init__(self, resolved: ResolvedChain, mismatches: Mismatches, parsed: Parsed, header: Header) -> None:
        self._header, self._description = header, header.description
        super().__init__(
            resolved,
            mismatches,
            parsed.groups,
            parsed.state,
            header.mode,
            header.with_state,
            self._description.get("run"),
        )
        self._check_stages()
        self._renamer = Renamer(resolved, header, not mismatches.allows_misfits)
        self._recognizer = CodecRecognizer(self._description, parsed.state, header.with_state)
        self._stages: dict[tuple[Route, tuple[str, ...]], dict[PlacedStage, str]] = {}

    def check(self, targets: list[tuple[Target, Source | None]]) -> None:
        found = [(target, self._branch(source), source.key) for target, source in targets if source]
        self._recognizer.check_nothing_cast(found)

    def continued_stages(self, target: Target, saved: Group) -> dict[PlacedStage, str]:
        if (key := (target.route, tuple(saved.get("branch", ())))) not in self._stages:
            stages = [placed for placed in self.resolved.stages_on(target.route) if has_state(placed)]
            # An optional stage is in no list, and a chain that fits has all the same names.
            is_same = not self.mismatches.allows_misfits
            by_name = {placed: placed.name for placed in stages if is_same or placed.stage.is_optional}
            self._stages[key] = by_name | ({} if is_same else match_stages(stages, self._description["stages"], key[1]))
        return self._stages[key]

    def hyperparameters(self, route: Route, saved: Group) -> tuple[Group, Renaming]:
        return self._renamer.read(route, saved)

    def saved_state(self, target: Target, source: Source) -> SavedState:
        saved, kept = self.state.get(source.key, {}), target.kept
        # A flattened distributed checkpoint gives an empty dict for an entry that `state_dict()` leaves out.
        saved = {key: each for key, each in saved.items() if not (key in kept and isinstance(each, dict) and not each)}
        stages = self.continued_stages(target, self.groups[source.group])
        state = SavedState(stages=set(stages))
        state.foreign = {key: saved.pop(key) for key in list(saved) if key not in kept and self._is_foreign(key)}
        state.train_weights = saved.pop(TRAIN_WEIGHTS, None) if self.mode == "eval" else None
        behind = self._description.get("behind", {}).get(source.name, {})
        for key in clocks.counters(self.resolved, kept):
            if (clock := saved.pop(key, behind.get(key))) is not None:
                state.entries[key] = SavedEntry(kept[key].name, clock)
        if self.mismatches.allows_misfits:
            # A distributed checkpoint that was loaded in part still shows the entries that it lacks.
            saved = {key: each for key, each in saved.items() if key in self._description.get("entries", saved)}
        unclaimed = Unclaimed(saved)
        # The last stage to use a name owns it, but an optional one may not have been there to take it.
        required = {key: own for key, own in kept.items() if not own.spec.is_optional}
        for key, own in [
            *reversed(required.items()),
            *(each for each in reversed(kept.items()) if each[0] not in required),
        ]:
            if own.placed not in stages or (own.spec.belongs_to_codec and own.name != NOISE_COUNT):
                continue
            stage, remainders = stages[own.placed], [each.entry for each in own.placed.stage.remainders]
            for name in (own.name, *remainders) if own.name in remainders else (own.name,):
                found = unclaimed.key_of(stage, name)
                if found and (not own.placed.stage.rounds_weights or self._is_for_rounding(found, unless_listed=True)):
                    entry = SavedEntry(name, saved.pop(found))
                    state.entries[key] = self._recognizer.read(
                        entry, found, self._branch(source), stage, unclaimed, key, target
                    )
                    break
        state.left = list(saved)
        return state

    def unexpected(self, target: Target, keys: list[str]) -> list[str]:
        converts = self.mismatches.allows_other_dtypes
        harmless = (key for key in keys if self._is_for_rounding(key) and (converts or key.endswith(NOISE_COUNT)))
        return sorted(set(keys) - target.needless - set(harmless))

    def shared_state(self) -> tuple[dict[PlacedStage, Mapping[str, Tensor]], list[str]]:
        saved, listed = self._header.shared, self._description["stages"]
        is_same = not self.mismatches.allows_misfits
        sources = {placed: placed.name for placed in self.resolved.stages if is_same or placed.name in listed}
        sources |= {placed: name for matches in self._stages.values() for placed, name in matches.items()}
        unused = [f"{stage}.{name}" for stage in saved.keys() - set(sources.values()) for name in saved[stage]]
        return {placed: saved.get(name, {}) for placed, name in sources.items()}, sorted(unused)

    def _branch(self, source: Source) -> tuple[str, ...]:
        return tuple(self.groups[source.group].get("branch", ()))

    def _check_stages(self) -> None:
        ours, theirs = stateful_stages(self.resolved), self._description["stages"]
        # The first release of format 1 chose the stages to leave out by their name, which a user's could have too.
        as_first = [each.name for each in self.resolved.stages if has_state(each) and each.stage.name != "kahan"]
        if theirs not in (ours, as_first):
            self.mismatches.misfit(
                f"its stages with state are {shortened(theirs)}, but this chain's are {shortened(ours)}"
            )

    def _is_foreign(self, key: str) -> bool:
        return key in self._description["foreign"] if "foreign" in self._description else is_wrappers_key(key)

    def _is_for_rounding(self, key: str, unless_listed: bool = False) -> bool:
        if "rounding" in self._description:
            return key in self._description["rounding"]
        return unless_listed or key.rpartition(".")[2] in _FOR_ROUNDING


def has_moved_from_muon(groups: list[Group], parsed: Parsed) -> bool:
    """Whether an earlier `muon_with_adamw` gave Muon to parameters that now get AdamW. It warns of them."""
    if parsed.header is None or "encoded" in parsed.header.description:
        return False
    now, then = (_branches(each) for each in (groups, parsed.groups))
    moved = [name for name in now if now[name] != then.get(name)]
    was_muon = all(then.get(name) == ("muon",) and now[name] in (("adamw",), ("adamw_no_decay",)) for name in moved)
    if not moved or not was_muon or now.keys() != then.keys():
        return False
    warnings.warn(
        f"The checkpoint has Muon's state for {moved[:3]}{' and more' * (len(moved) > 3)}, which get AdamW here. Their "
        "state starts afresh, and the rest is loaded as with strict=False.",
        stacklevel=2,
    )
    return True


def _branches(groups: list[Group]) -> dict[str, Any]:
    names = iter(param_groups.given_names(groups) or ())
    return {
        name: tuple(group.get("branch", ()))
        for group in groups
        for _, name in zip(group["params"], names, strict=False)
    }
