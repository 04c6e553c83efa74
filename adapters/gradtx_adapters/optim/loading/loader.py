"""Takes a checkpoint through the steps that the package's docstring lists, up to the commit."""

import warnings
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy as is_uninitialized

from gradtx.core.codecs import NOISE_COUNT
from gradtx.core.messages import brief
from gradtx.core.placing import PERIOD_COUNT
from gradtx.core.resolving import ResolvedChain
from gradtx_adapters.optim import clocks
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.checkpoint import Checkpoint, SavedState, Target
from gradtx_adapters.optim.loading.committing import Loaded, LoadedEntry
from gradtx_adapters.optim.loading.converting import Converter
from gradtx_adapters.optim.loading.from_gradtx import GradtxCheckpoint, has_moved_from_muon
from gradtx_adapters.optim.loading.from_torch import TorchCheckpoint
from gradtx_adapters.optim.loading.hyperparameters import GroupReader, set_apart
from gradtx_adapters.optim.loading.matching import Match, Source, match_groups
from gradtx_adapters.optim.loading.mismatches import Mismatches, refusal
from gradtx_adapters.optim.loading.plausibility import Judged, check_plausible
from gradtx_adapters.optim.loading.shared_state import read_shared
from gradtx_adapters.optim.loading.structure import parsed
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS


def read(state_dict: Any, resolved: ResolvedChain, groups: list[Group], strict: bool, converts: bool) -> Checkpoint:
    """Choose the source. Only our own checkpoints have a header."""
    found = parsed(state_dict)
    allows_misfits = not strict or has_moved_from_muon(groups, found)
    mismatches = Mismatches(allows_misfits, allows_other_dtypes=converts or allows_misfits)
    if found.header:
        return GradtxCheckpoint(resolved, mismatches, found, found.header)
    return TorchCheckpoint(resolved, mismatches, found.groups, found.state)


class Loader:
    def __init__(self, checkpoint: Checkpoint, maker: EntryMaker, groups: list[Group]) -> None:
        self._checkpoint, self._maker, self._groups = checkpoint, maker, groups
        self._resolved, self._mismatches = checkpoint.resolved, checkpoint.mismatches
        self._loaded = Loaded(checkpoint.mode, self._mismatches.report)
        self._judged: list[Judged] = []

    def load(self, current_mode: str) -> Loaded:
        checkpoint, loaded, groups = self._checkpoint, self._loaded, self._groups
        if checkpoint.mode == "train" and current_mode == "eval":
            raise refusal("the evaluation weights are swapped in, and it was saved in training. Call train() first")
        matches = match_groups(groups, checkpoint.groups, self._mismatches)
        targets = self._targets(matches)
        checkpoint.check(targets)
        self._read_groups(matches)
        states = [
            (target, checkpoint.saved_state(target, source) if source else SavedState()) for target, source in targets
        ]
        for target, saved in states:
            self._read_state(target, saved)
        self._note_unused({source.key for match in matches for source in match.sources if source})
        loaded.shared = read_shared(checkpoint, self._maker.home(param_groups.parameters(groups)), self._judged)
        self._check_nothing_lost()
        for target, saved in states:
            self._set_clocks(target, saved)
        check_plausible(self._judged)
        loaded.run = checkpoint.run or {"steps": self._steps_so_far(), "skips": 0, "latest": []}
        return loaded

    def _targets(self, matches: list[Match]) -> list[tuple[Target, Source | None]]:
        """The parameters that have saved state, or are trained and so start afresh."""
        names, targets = iter(param_groups.names(self._groups)), []
        for group, match in zip(self._groups, matches, strict=True):
            for param, source, name in zip(group["params"], match.sources, names, strict=False):
                has_state = bool(source and self._checkpoint.state.get(source.key))
                if has_state and is_uninitialized(param):
                    raise refusal(f"the parameter {name!r} has no shape yet. Load the model first")
                if has_state or (param.requires_grad and not is_uninitialized(param)):
                    targets.append((self._target(name, group, param), source))
        return targets

    def _target(self, name: str, group: Group, param: Tensor) -> Target:
        own, maker = (name, param_groups.route_of(self._resolved, group), param), self._maker
        return Target(*own, maker.kept(*own), maker.needless_keys(*own), maker.device_of(param))

    def _read_groups(self, matches: list[Match]) -> None:
        checkpoint, groups, taken = self._checkpoint, self._groups, self._loaded.groups
        reader, saved_groups = (
            GroupReader(checkpoint),
            [None if at is None else checkpoint.groups[at] for at, *_ in matches],
        )
        takes_names = param_groups.given_names(checkpoint.groups) and not param_groups.given_names(groups)
        takes_names = takes_names and all(all(match.sources) for match in matches)
        for index, (group, saved, match) in enumerate(zip(groups, saved_groups, matches, strict=True)):
            held = set_apart(group, groups) if match.is_regrouped else set()
            if (
                saved is not None
                and group["params"]
                and self._mismatches.allows_misfits
                and self._has_other_rule(group, saved)
            ):
                held |= checkpoint.foreign_hyperparameters(saved)
            taken.append(reader.read(index, group, saved, held))
            if takes_names:  # As torch does.
                taken[-1]["param_names"] = list((saved or {}).get("param_names", ()))
        reader.settle_shared(groups, taken)
        checkpoint.warn_of_groups(groups, [each or {} for each in saved_groups], taken)

    def _has_other_rule(self, group: Group, saved: Group) -> bool:
        """Whether all its rules with state start afresh. The saved rate would then be one for another rule."""
        target = self._target(group.get("param_names", ["param"])[0], group, group["params"][0])
        stages = {own.placed for own in target.kept.values() if not own.placed.stage.is_optional}
        return bool(stages) and stages.isdisjoint(self._checkpoint.continued_stages(target, saved))

    def _read_state(self, target: Target, saved: SavedState) -> None:
        name, report = target.name, self._mismatches.report
        counters = clocks.counters(self._resolved, target.kept)
        has_state = bool(saved.entries.keys() - counters.keys() or saved.left)
        swaps = any(placed.stage.eval_weights for placed in saved.stages)
        if (
            self._checkpoint.mode == "eval"
            and has_state
            and swaps
            and saved.train_weights is None
            and target.param.numel()
        ):
            raise refusal(
                f"it was saved after eval(), but lacks the training weights ({TRAIN_WEIGHTS}). "
                "Call eval() before loading too"
            )
        converter = Converter(target, saved, self._mismatches)
        entries = converter.entries()
        self._check_complete(target, saved, entries, has_state)
        report.dropped.extend(f"{name}: {key}" for key in (*saved.left, *converter.dropped))
        for key, own in target.kept.items():
            if key not in counters and not own.spec.is_idle:
                (report.kept if key in entries else report.started).append(f"{name}: {own.placed.name}.{own.name}")
            if key in entries:
                initial = partial(_initial, self._maker, target, key)
                self._judged.append(Judged(own.name, f"{key} of {name!r}", entries[key].tensor, initial))
        if entries or saved.foreign:
            self._loaded.state[target.param], self._loaded.foreign[target.param] = entries, saved.foreign

    def _check_complete(
        self, target: Target, saved: SavedState, entries: dict[str, LoadedEntry], has_state: bool
    ) -> None:
        # A conversion makes no count for the noise if every entry stays as wide as it was.
        may_start = {NOISE_COUNT} if self._mismatches.allows_other_dtypes else set()
        needed = (
            key
            for key, own in target.kept.items()
            if own.placed in saved.stages and not (own.spec.is_optional or own.spec.is_idle or own.name in may_start)
        )
        missing = [key for key in needed if key not in entries and has_state]
        extra, subject = self._checkpoint.unexpected(target, saved.left), f"the state of {target.name!r}"
        if missing:
            self._mismatches.misfit(f"{subject} lacks {missing}" + f", and has {brief(extra)} instead" * bool(extra))
        elif extra:
            why = " (a run in 16 bits keeps more for its rounding)" * (target.param.dtype.itemsize > 2)
            self._mismatches.misfit(
                f"{subject} has {brief(extra)}, and no stage of this chain has a place for just those{why}"
            )

    def _set_clocks(self, target: Target, saved: SavedState) -> None:
        """A stage that starts afresh has all its periodic work ahead of it. Any other has missed only what is saved."""
        entries = self._loaded.state.get(target.param, {})
        for key, counter in clocks.counters(self._resolved, target.kept).items():
            clock, count = entries.pop(key, None), self._loaded.shared[counter.name][PERIOD_COUNT]
            keys = (each for each, own in target.kept.items() if own.placed is counter and not own.spec.is_idle)
            if counter in saved.stages and all(each in entries for each in keys):
                value = count if clock is None else count.clamp(max=int(clock.tensor))
                own = target.kept[key]
                entries[key] = LoadedEntry(value, own.spec, target, own.strides)
                self._loaded.state[target.param] = entries

    def _note_unused(self, used: set[Any]) -> None:
        for group in self._checkpoint.groups:
            for key, name in zip(group["params"], group.get("param_names") or group["params"], strict=True):
                if key not in used:
                    self._loaded.report.dropped.extend(
                        f"{name}: {entry}" for entry in self._checkpoint.state.get(key, ())
                    )

    def _check_nothing_lost(self) -> None:
        loaded = self._loaded
        if self._mismatches.allows_misfits or (lost := self._checkpoint.with_state - len(loaded.state)) <= 0:
            return
        pairs = zip(param_groups.names(self._groups), param_groups.parameters(self._groups), strict=True)
        reason = (
            f"{lost} of the parameters {[name for name, param in pairs if param not in loaded.state]} had state "
            "when it was saved, and now have none. A distributed checkpoint loads no state for a frozen parameter, so "
            "freeze only after loading"
        )
        if loaded.mode == "eval":
            raise refusal(f"it lacks training weights, because {reason}")
        warnings.warn(f"The checkpoint is not whole: {reason}.", stacklevel=2)

    def _steps_so_far(self) -> int:
        """For a checkpoint that has no count of its own."""
        counts = (each.entry for each in self._judged if each.name == "step" and not each.entry.ndim)
        return max((int(each) for each in counts if not each.is_meta and 0 <= each < 2**62), default=0)


def _initial(maker: EntryMaker, target: Target, key: str) -> Tensor:
    return maker.fresh(target.name, target.route, target.param)[key]
