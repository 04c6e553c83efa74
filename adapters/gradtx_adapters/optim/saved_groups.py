"""Reads a param group's hyperparameters from a checkpoint."""

import copy
import math
import re
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyperparameters import LR_MULTIPLIER, Interval, PlacedHyperparameter
from gradtx.core.placing import SCHEDULE_COUNT
from gradtx.core.resolving import ResolvedChain
from gradtx_adapters.optim import from_torch
from gradtx_adapters.optim.checkpoints import hidden_defaults
from gradtx_adapters.optim.groups import MULTIPLIER, OWN_KEY, Group, check_multiplier, route_of
from gradtx_adapters.optim.loaded import LoadReport
from gradtx_adapters.optim.matching import match_stages
from gradtx_adapters.optim.refusing import misfit, refusal
from gradtx_adapters.optim.validating import Checkpoint

_STRUCTURE = ("params", "param_names", "branch", OWN_KEY)
_SUFFIX = re.compile(r"_\d+(?=\.\w+$)")

Renaming = dict[str, str | None]  # The key that each saved one has now, or None if it is not loaded.


class GroupReader:
    def __init__(self, resolved: ResolvedChain, checkpoint: Checkpoint, strict: bool, report: LoadReport) -> None:
        self._resolved, self._checkpoint, self._strict, self._report = resolved, checkpoint, strict, report
        self._keys: dict[str, str] = checkpoint.description["keys"]
        self._defaults, self._saved_defaults = hidden_defaults(resolved), checkpoint.description.get("defaults", {})
        self._for_all = self._by_full_name() if strict and checkpoint.is_ours else None
        self._by_branches: dict[object, Renaming] = {}

    def read(self, index: int, group: Group, saved: Group | None, held: set[str]) -> Group:
        """The values that the group is to take. It keeps its own for the keys `held`."""
        resolved, route = self._resolved, route_of(self._resolved, group)
        own = resolved.hyperparameters_on(route)
        values: Group = {}
        if saved is not None and (group["params"] or self._strict):
            if self._strict and "branch" in saved and "branch" in group and tuple(saved["branch"]) != group["branch"]:
                raise misfit(f"a param group took the branch {saved['branch']}, but now takes {group['branch']}")
            values = self._values(index, group, saved, own)
            self._report.dropped.extend(f"group {index}: {key}" for key in values if key in held)
            values = {key: value for key, value in values.items() if key not in held}
        try:
            for hyperparameter in own:
                for number in hyperparameter.choose({}, group | values):
                    _check_number(hyperparameter.key, hyperparameter.spec.interval, number)
            if LR_MULTIPLIER in values:
                _check_number(LR_MULTIPLIER, MULTIPLIER.interval, values[LR_MULTIPLIER])
                check_multiplier(resolved, route, group | values)
        except (TypeError, ValueError) as error:
            raise refusal(f"in param group {index}, {str(error).rstrip('.')}") from None
        for key in (each.key for each in own if not each.spec.is_implicit or each.key in values):
            (self._report.kept if key in values else self._report.started).append(f"group {index}: {key}")
        return values

    def settle_shared(self, groups: list[Group], values: list[Group]) -> None:
        """A hyperparameter that decides for the whole step goes to the groups that the checkpoint lacks, too."""
        routes = [route_of(self._resolved, group) for group in groups]
        for placed in self._resolved.stages:
            for each in (each for each in placed.hyperparameters.values() if each.is_shared):
                triples = zip(groups, routes, values, strict=True)
                taking = [own for group, route, own in triples if group["params"] and placed.is_on(route)]
                given = [own for own in taking if each.key in own]
                if len({repr(each.choose({}, own)) for own in given}) > 1:
                    raise refusal(f"{each.key} decides for the whole step, but its param groups differ in it")
                for own in taking if given else ():
                    own.setdefault(each.key, given[0][each.key])

    def _values(self, index: int, group: Group, saved: Group, own: list[PlacedHyperparameter]) -> Group:
        if self._checkpoint.is_ours:
            renamed = self._for_all if self._for_all is not None else self._by_stage(group, saved)
            saved = self._with_implicit(saved, own)
        else:
            # torch's group holds a scheduler's current value, which must not become the peak of a schedule.
            stages = self._resolved.stages_on(route_of(self._resolved, group))
            saved, renamed = (
                from_torch.group(saved, stages, self._strict),
                {each.key: None for each in own if each.spec.scheduled},
            )
        if not self._strict and "lr" in saved and renamed.get("lr", "lr") is None:
            renamed = renamed | {"initial_lr": None}
        values = {}
        # torch copies the defaults of every branch into every group.
        others = self._resolved.hyperparameter_names - {each.key for each in own}
        for key, value in saved.items():
            if key in _STRUCTURE:
                continue
            if new_key := renamed.get(key, key):
                values[new_key] = copy.deepcopy(value)
            elif key not in others:
                self._report.dropped.append(f"group {index}: {key}")
        return values

    def _with_implicit(self, saved: Group, own: list[PlacedHyperparameter]) -> Group:
        """A group shows such a hyperparameter only where it is not the default, which may have changed."""
        defaults = {each: self._saved_defaults.get(each.full_name) for each in own if each.spec.is_implicit}
        return {each.key: old[0] for each, old in defaults.items() if old and old[0] != each.spec.default} | saved

    def _by_full_name(self) -> Renaming:
        keys = {each.full_name: each.key for each in self._resolved.hyperparameters}
        ours, theirs = (Counter(_SUFFIX.sub("", name) for name in each) for each in (keys, self._keys))
        renamed: Renaming = {}
        for full_name, key in self._keys.items():
            # Suffixes count positions, so once one of several like stages comes or goes, they say nothing.
            kind = _SUFFIX.sub("", full_name)
            if ours[kind] not in (0, theirs[kind]):
                counts = f"{theirs[kind]} times in the checkpoint and {ours[kind]} here"
                warnings.warn(f"{kind} occurs {counts}, so its saved value is not loaded.", stacklevel=2)
            renamed[key] = (keys.get(full_name) if ours[kind] == theirs[kind] else None) or renamed.get(key)
        return renamed

    def _by_stage(self, group: Group, saved: Group) -> Renaming:
        route, branch = route_of(self._resolved, group), tuple(saved.get("branch", ()))
        if (route, branch) not in self._by_branches:
            stages = [placed for placed in self._resolved.stages_on(route) if placed.hyperparameters]
            saved_stages = list(dict.fromkeys(name.rpartition(".")[0] for name in self._keys))
            renamed: Renaming = dict.fromkeys([*self._keys, *self._keys.values()])
            for placed, stage in match_stages(stages, saved_stages, branch).items():
                for name, each in placed.hyperparameters.items():
                    if (full_name := f"{stage}.{name}") in self._keys and self._has_same_peak(each, stage):
                        renamed |= {full_name: each.full_name} | {self._keys[full_name]: each.key}
            self._by_branches[route, branch] = renamed
        return self._by_branches[route, branch]

    def _has_same_peak(self, hyperparameter: PlacedHyperparameter, stage: str) -> bool:
        """A group holds a schedule's peak, so a saved number would rescale a schedule that is new."""
        if hyperparameter.spec.is_implicit:
            return True
        if "defaults" not in self._checkpoint.description:
            return not hyperparameter.spec.scheduled and SCHEDULE_COUNT not in self._checkpoint.shared.get(stage, {})
        saved: Any = self._saved_defaults.get(f"{stage}.{hyperparameter.spec.name}")
        return bool(saved == self._defaults.get(hyperparameter.full_name))


def set_apart(group: Group, groups: list[Group]) -> set[str]:
    """The keys in which the user made this group differ from another of its branch."""

    def setting(own: Group, key: str) -> str:
        return repr(own.get("initial_lr", own.get(key)) if key == "lr" else own.get(key))

    others = [each for each in groups if each["params"] and each.get("branch") == group.get("branch")]
    keys = (key for key in group if key not in _STRUCTURE)
    return {LR_MULTIPLIER, *(key for key in keys if any(setting(each, key) != setting(group, key) for each in others))}


def warn_of_lost_rates(groups: list[Group], saved_groups: list[Group], values: list[Group]) -> None:
    """Under a chain's schedule the saved rates are not loaded, so layer-wise ones must be in the groups already."""
    by_branch: dict[object, list[tuple[Any, Any]]] = {}
    for group, saved, taken in zip(groups, saved_groups, values, strict=True):
        rates = saved.get("initial_lr", saved.get("lr")), group.get("lr"), (group | taken).get(LR_MULTIPLIER, 1.0)
        if group["params"] and "lr" not in taken and all(isinstance(each, int | float) for each in rates):
            by_branch.setdefault(group.get("branch"), []).append((rates[0], rates[1] * rates[2]))
    for pairs in by_branch.values():
        theirs, ours = zip(*pairs, strict=True)
        if len(set(theirs)) > 1 and not all(
            math.isclose(a * max(ours), b * max(theirs), rel_tol=1e-6) for a, b in pairs
        ):
            warnings.warn(
                f"The checkpoint's param groups have the rates {list(theirs)}, but the chain's schedule keeps its own "
                f"peaks, {list(ours)}. To keep their ratios, give the groups an {LR_MULTIPLIER}.",
                stacklevel=2,
            )


def _check_number(key: str, interval: Interval, number: object) -> None:
    """A step cannot check a tensor on a device, but a load may wait for it."""
    is_readable = isinstance(number, Tensor) and not number.is_meta and number.layout == torch.strided
    interval.check(key, number.item() if is_readable and number.numel() == 1 else number)  # type: ignore[attr-defined]
