"""Reads a checkpoint. Everything is checked before anything is changed."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.engine import State
from gradtx.core.placing import PERIOD_COUNT, PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.core.rules import Entries
from gradtx.core.transform import home_device
from gradtx_adapters.optim import clocks, from_torch
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.checkpoints import count_int8, has_state, stateful_stages
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loaded import Loaded
from gradtx_adapters.optim.matching import Source, match_groups, match_stages
from gradtx_adapters.optim.refusing import misfit, refusal
from gradtx_adapters.optim.saved_groups import GroupReader, set_apart, warn_of_lost_rates
from gradtx_adapters.optim.saved_state import StateReader
from gradtx_adapters.optim.validating import check_plausible, check_shared_entry, parsed

_Judged = tuple[str, str, Tensor, Callable[[], Tensor]]


class Loader:
    def __init__(
        self, state_dict: Any, resolved: ResolvedChain, maker: EntryMaker, strict: bool, converts: bool
    ) -> None:
        self._resolved, self._maker, self._strict, self._converts = resolved, maker, strict, converts
        self._checkpoint = parsed(state_dict)
        self._loaded = Loaded(self._checkpoint.mode)
        self._report, self._description = self._loaded.report, self._checkpoint.description
        self._stages: dict[tuple[Route, tuple[str, ...]], dict[PlacedStage, str]] = {}
        self._judged: list[_Judged] = []
        self._clocks: list[
            tuple[StateReader, str, PlacedStage, Any]
        ] = []  # Each with its key, counter and saved value.

    def read(self, groups: list[Group], current_mode: str) -> Loaded:
        checkpoint, loaded = self._checkpoint, self._loaded
        if checkpoint.mode == "train" and current_mode == "eval":
            raise refusal("the evaluation weights are swapped in, and it was saved in training. Call train() first")
        if checkpoint.is_ours and self._strict:
            self._check_stages()
        self._check_nothing_cast(groups)
        reader = GroupReader(self._resolved, checkpoint, self._strict, self._report)
        matches, names = match_groups(groups, checkpoint.groups, self._strict), iter(param_groups.names(groups))
        takes_names = param_groups.given_names(checkpoint.groups) and not param_groups.given_names(groups)
        takes_names = takes_names and all(all(match.sources) for match in matches)
        for index, (group, (at, sources, is_regrouped)) in enumerate(zip(groups, matches, strict=True)):
            saved = None if at is None else checkpoint.groups[at]
            held = set_apart(group, groups) if is_regrouped else set()
            if saved is not None and group["params"] and not self._strict and self._has_other_rule(group, saved):
                held |= {"lr", "initial_lr", "weight_decay", *(() if checkpoint.is_ours else saved)}
            loaded.groups.append(reader.read(index, group, saved, held))
            if takes_names:  # As torch does.
                loaded.groups[-1]["param_names"] = list((saved or {}).get("param_names", ()))
            route = param_groups.route_of(self._resolved, group)
            for param, source, name in zip(group["params"], sources, names, strict=False):
                self._read_state(name, route, param, source)
        reader.settle_shared(groups, loaded.groups)
        if self._strict and not checkpoint.is_ours:
            warn_of_lost_rates(
                groups, [{} if at is None else checkpoint.groups[at] for at, *_ in matches], loaded.groups
            )
        self._note_unused({source.key for match in matches for source in match.sources if source})
        loaded.shared = self._read_shared(home_device(param_groups.parameters(groups)))
        if self._strict:
            self._check_nothing_dropped(groups)
        self._set_clocks()
        check_plausible(self._judged)
        loaded.run = self._description.get("run") or {"steps": self._steps_so_far(), "skips": 0, "latest": []}
        return loaded

    def _has_other_rule(self, group: Group, saved: Group) -> bool:
        """Whether all its rules with state start afresh. The saved rate would then be one for another rule."""
        route, entries = param_groups.route_of(self._resolved, group), dict[PlacedStage, set[str]]()
        for own in self._maker.kept(group.get("param_names", ["param"])[0], route, group["params"][0]).values():
            if not own.placed.stage.is_optional:
                entries.setdefault(own.placed, set()).add(own.name)
        if not self._checkpoint.is_ours:
            return bool(entries) and not from_torch.heirs(saved, self._resolved.stages_on(route), entries)
        return bool(entries) and not entries.keys() & self._match_stages(route, tuple(saved.get("branch", ()))).keys()

    def _check_stages(self) -> None:
        ours = stateful_stages(self._resolved)
        # The first release of format 1 chose the stages to leave out by their name, which a user's could have too.
        as_first = [each.name for each in self._resolved.stages if has_state(each) and each.stage.name != "kahan"]
        if self._description["stages"] not in (ours, as_first):
            raise misfit(f"its stages with state are {self._description['stages']}, but this chain's are {ours}")

    def _check_nothing_cast(self, groups: list[Group]) -> None:
        """A distributed checkpoint copies into the tensors that it is given, in any dtype, and leaves scales out."""
        state = self._checkpoint.state
        saved, found = self._description.get("int8", 0), count_int8(dict(state))
        names = iter(param_groups.names(groups))
        for group in groups if found < saved else ():  # Entries that are now widened have their scales beside them.
            for param, name in zip(group["params"], names, strict=False):
                kept = self._maker.kept(name, param_groups.route_of(self._resolved, group), param)
                own = (each.spec for key, each in kept.items() if key not in self._checkpoint.widened)
                found += sum(bool(spec.widened) and spec.narrowest == torch.int8 for spec in own)
        with_state = sum(isinstance(entries, Mapping) and bool(entries) for entries in state.values())
        # Frozen parameters may have lost their state, which is reported later.
        if found < saved and (not found or self._checkpoint.with_state <= with_state):
            raise ValueError(
                f"The checkpoint cannot be loaded: it was saved with {saved} entries in int8, but now has {found}. If "
                "it is a distributed one, it has copied their codes into this optimizer's wider state, which is of no "
                "use now. Load it with the state_dtype and the sharded axes that it was saved with, and convert "
                "afterwards."
            )

    def _read_state(self, name: str, route: Route, param: Tensor, source: Source | None) -> None:
        checkpoint = self._checkpoint
        saved = dict(checkpoint.state.get(source.key, {})) if source else {}
        if not saved and (not param.requires_grad or (self._strict and not self._resolved.counters)):
            return
        reader = StateReader(self._resolved, self._maker, name, route, param, checkpoint)
        counters = clocks.counters(self._resolved, reader.kept)
        behind = self._description.get("behind", {}).get(source.name, {}) if source else {}
        behind = behind | {key: entry for key in counters if isinstance(entry := saved.pop(key, None), Tensor)}
        foreign = {key: saved.pop(key) for key in list(saved) if key not in reader.kept and self._is_foreign(key)}
        saved_group = checkpoint.groups[source.group] if source else {}
        if not checkpoint.is_ours:
            entries = reader.torchs(saved, saved_group, self._converts, self._strict, self._report)
        elif self._strict:
            entries = reader.own(saved, checkpoint.mode, self._converts) if saved else {}
        else:
            stages = self._match_stages(route, tuple(saved_group.get("branch", ())))
            # A distributed checkpoint that was loaded in part still shows the entries that it lacks.
            saved = {key: each for key, each in saved.items() if key in self._description.get("entries", saved)}
            entries = reader.what_fits(saved, stages, checkpoint.mode, self._report)
        for key, counter in counters.items() if source else ():
            # A stage that starts afresh has all its periodic work ahead of it.
            if all(each in entries for each, own in reader.kept.items() if own.placed is counter):
                self._clocks.append((reader, key, counter, behind.get(key)))
        for key, own in ((key, own) for key, own in reader.kept.items() if key not in counters):
            (self._report.kept if key in entries else self._report.started).append(
                f"{name}: {own.placed.name}.{own.name}"
            )
            if key in entries:
                initial = partial(_initial, self._maker, name, route, param, key)
                self._judged.append((own.name, f"{key} of {name!r}", entries[key].tensor, initial))
        if entries or foreign:
            self._loaded.state[param], self._loaded.foreign[param] = entries, foreign

    def _set_clocks(self) -> None:
        for reader, key, counter, saved in self._clocks:
            count = self._loaded.shared[counter.name][PERIOD_COUNT]
            value = count if saved is None else count.clamp(max=int(saved))
            self._loaded.state.setdefault(reader.param, {})[key] = reader.saved_entry(key, value)

    def _is_foreign(self, key: str) -> bool:
        """Whether a wrapper, such as timm's Lookahead, put it there. Where no list tells, the name must."""
        if "foreign" in self._description:
            return key in self._description["foreign"]
        return key.startswith(("lookahead_", "slow_"))

    def _match_stages(self, route: Route, branch: tuple[str, ...]) -> dict[PlacedStage, str]:
        if (route, branch) not in self._stages:
            stages = [placed for placed in self._resolved.stages_on(route) if has_state(placed)]
            optional = {placed: placed.name for placed in stages if placed.stage.is_optional}
            self._stages[route, branch] = optional | match_stages(stages, self._description["stages"], branch)
        return self._stages[route, branch]

    def _note_unused(self, used: set[Any]) -> None:
        for group in self._checkpoint.groups:
            for key, name in zip(group["params"], group.get("param_names") or group["params"], strict=True):
                if key not in used:
                    self._report.dropped.extend(f"{name}: {entry}" for entry in self._checkpoint.state.get(key, ()))

    def _read_shared(self, device: torch.device) -> State:
        saved, shared = self._checkpoint.shared, {}
        fresh = {placed: entries for placed in self._resolved.stages if (entries := placed.initial_shared(device))}
        if self._strict and self._checkpoint.is_ours:
            _check_same_shapes({placed.name: entries for placed, entries in fresh.items()}, saved)
        sources = {
            placed: placed.name for placed in fresh if placed.name in self._description["stages"] or self._strict
        }
        sources |= {placed: name for matches in self._stages.values() for placed, name in matches.items()}
        unused = {
            (stage, name): None for stage in saved if stage in self._description["stages"] for name in saved[stage]
        }
        for placed, entries in fresh.items():
            source = sources.get(placed, "")
            fitting = _fitting(placed, saved.get(source, {}), entries, self._judged)
            for name, entry in entries.items():
                (self._report.kept if name in fitting else self._report.started).append(f"shared: {placed.name}.{name}")
                if name in fitting:
                    entry.copy_(fitting[name])
                    unused.pop((source, name), None)
            shared[placed.name] = entries
        self._report.dropped.extend(f"shared: {stage}.{name}" for stage, name in unused)
        return shared

    def _check_nothing_dropped(self, groups: list[Group]) -> None:
        loaded = self._loaded
        if (dropped := self._checkpoint.with_state - len(loaded.state)) <= 0:
            return
        pairs = zip(param_groups.names(groups), param_groups.parameters(groups), strict=True)
        reason = (
            f"{dropped} of the parameters {[name for name, param in pairs if param not in loaded.state]} had state "
            "when it was saved, and now have none. A distributed checkpoint loads no state for a frozen parameter, so "
            "freeze only after loading"
        )
        if loaded.mode == "eval":
            raise refusal(f"it lacks training weights, because {reason}")
        warnings.warn(f"The checkpoint is not whole: {reason}.", stacklevel=2)

    def _steps_so_far(self) -> int:
        """For a checkpoint that has no count of its own."""
        counts = (entry for name, _, entry, _ in self._judged if name == "step" and not entry.ndim)
        return max((int(each) for each in counts if not each.is_meta and 0 <= each < 2**62), default=0)


def _initial(maker: EntryMaker, name: str, route: Route, param: Tensor, key: str) -> Tensor:
    return maker.fresh(name, route, param)[key]


def _check_same_shapes(fresh: State, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
    ours, theirs = (dict(_shapes(each)) for each in (fresh, saved))
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise misfit(
                f"the shape of {key} is {theirs.get(key, 'missing')} in it, but {ours.get(key, 'missing')} here"
            )


def _shapes(state: Mapping[str, Mapping[str, Tensor]]) -> Iterator[tuple[str, tuple[int, ...]]]:
    return (
        (f"{stage}.{name}", tuple(each.shape)) for stage, entries in state.items() for name, each in entries.items()
    )


def _fitting(placed: PlacedStage, saved: Mapping[str, Tensor], fresh: Entries, judged: list[_Judged]) -> Entries:
    """Those of a stage's shared entries that can be loaded. If shapes differ, only the stage can tell."""
    own = {name: entry for name, entry in saved.items() if name in fresh}
    for name, entry in own.items():
        check_shared_entry(entry, fresh[name], f"{placed.name}.{name}")
        judged.append((name, f"{placed.name}.{name}", entry, fresh[name].clone().detach))
    if all(entry.shape == fresh[name].shape for name, entry in own.items()):
        return own
    if placed.stage.refit is None:
        return {name: own[name] for name in placed.counts if name in own and not own[name].ndim}
    try:
        own |= placed.stage.refit(dict(own), {name: entry.clone() for name, entry in fresh.items()})
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(f"the shared state of {placed.name} cannot be carried over ({error!r})") from error
    return {name: entry for name, entry in own.items() if name in fresh and entry.shape == fresh[name].shape}
