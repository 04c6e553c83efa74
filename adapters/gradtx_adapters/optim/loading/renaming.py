"""Finds the keys that the hyperparameters in one of our checkpoints have in this chain."""

import re
import warnings
from collections import Counter
from typing import Any

from gradtx.core.hyperparameters import PlacedHyperparameter
from gradtx.core.placing import SCHEDULE_COUNT, Route
from gradtx.core.resolving import ResolvedChain
from gradtx_adapters.optim.checkpoints import hidden_defaults
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.checkpoint import Renaming
from gradtx_adapters.optim.loading.matching import match_stages
from gradtx_adapters.optim.loading.structure import Header

_SUFFIX = re.compile(r"_\d+(?=\.\w+$)")


class Renamer:
    def __init__(self, resolved: ResolvedChain, header: Header, is_same_chain: bool) -> None:
        """In the same chain, stages with no state may still have come or gone."""
        self._resolved, self._header = resolved, header
        self._keys: dict[str, str] = header.description["keys"]
        self._defaults, self._saved_defaults = hidden_defaults(resolved), header.description.get("defaults", {})
        self._for_all = self._by_full_name() if is_same_chain else None
        self._by_branches: dict[object, Renaming] = {}

    def read(self, route: Route, saved: Group) -> tuple[Group, Renaming]:
        renamed = self._by_stage(route, saved) if self._for_all is None else self._for_all
        return self._with_implicit(saved, self._resolved.hyperparameters_on(route)), renamed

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

    def _by_stage(self, route: Route, saved: Group) -> Renaming:
        branch = tuple(saved.get("branch", ()))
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
        if "defaults" not in self._header.description:
            return not hyperparameter.spec.scheduled and SCHEDULE_COUNT not in self._header.shared.get(stage, {})
        saved: Any = self._saved_defaults.get(f"{stage}.{hyperparameter.spec.name}")
        return bool(saved == self._defaults.get(hyperparameter.full_name))
