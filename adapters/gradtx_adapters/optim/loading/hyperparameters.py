"""Reads a param group's hyperparameters from a checkpoint."""

import copy

import torch
from torch import Tensor

from gradtx.core.hyperparameters import LR_MULTIPLIER, Interval, PlacedHyperparameter
from gradtx_adapters.optim.groups import MULTIPLIER, OWN_KEY, Group, check_multiplier, route_of
from gradtx_adapters.optim.loading.checkpoint import Checkpoint
from gradtx_adapters.optim.loading.mismatches import refusal

_STRUCTURE = ("params", "param_names", "branch", OWN_KEY)


class GroupReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._resolved, self._checkpoint, self._mismatches = checkpoint.resolved, checkpoint, checkpoint.mismatches
        self._report = checkpoint.mismatches.report

    def read(self, index: int, group: Group, saved: Group | None, held: set[str]) -> Group:
        """The values that the group is to take. It keeps its own for the keys `held`."""
        resolved, route = self._resolved, route_of(self._resolved, group)
        own = resolved.hyperparameters_on(route)
        values: Group = {}
        if saved is not None and (group["params"] or not self._mismatches.allows_misfits):
            if "branch" in saved and "branch" in group and tuple(saved["branch"]) != group["branch"]:
                self._mismatches.misfit(
                    f"a param group took the branch {saved['branch']}, but now takes {group['branch']}"
                )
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
        saved, renamed = self._checkpoint.hyperparameters(route_of(self._resolved, group), saved)
        if self._mismatches.allows_misfits and "lr" in saved and renamed.get("lr", "lr") is None:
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


def set_apart(group: Group, groups: list[Group]) -> set[str]:
    """The keys in which the user made this group differ from another of its branch."""

    def setting(own: Group, key: str) -> str:
        return repr(own.get("initial_lr", own.get(key)) if key == "lr" else own.get(key))

    others = [each for each in groups if each["params"] and each.get("branch") == group.get("branch")]
    keys = (key for key in group if key not in _STRUCTURE)
    return {LR_MULTIPLIER, *(key for key in keys if any(setting(each, key) != setting(group, key) for each in others))}


def _check_number(key: str, interval: Interval, number: object) -> None:
    """A step cannot check a tensor on a device, but a load may wait for it."""
    is_readable = isinstance(number, Tensor) and not number.is_meta and number.layout == torch.strided
    interval.check(key, number.item() if is_readable and number.numel() == 1 else number)  # type: ignore[attr-defined]
