"""Pairs an optimizer's parameters, groups and stages with those of a checkpoint."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gradtx.core.messages import brief
from gradtx.core.placing import PlacedStage
from gradtx.core.randomness import WRAPPERS
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.mismatches import Mismatches, refusal


class Source(NamedTuple):
    """Where a checkpoint has a parameter."""

    group: int
    key: Any  # Of its state.
    name: str  # Its position, if it had no name.


class Match(NamedTuple):
    group: int | None  # The saved one that had most of this group's parameters.
    sources: list[Source | None]
    is_regrouped: bool = False  # The saved one had other parameters too, or lacked some.


def match_groups(groups: list[Group], saved: list[Group], mismatches: Mismatches) -> list[Match]:
    """By name, or else by position."""
    names, saved_names = param_groups.given_names(groups), param_groups.given_names(saved)
    if not names or not saved_names:
        return _by_position(groups, saved, mismatches)
    is_exact = set(names) == set(saved_names)

    def bare(group: Group) -> list[str]:
        return [name if is_exact else WRAPPERS.sub("", name) for name in group.get("param_names", ())]

    ours, theirs = ({name for group in each for name in bare(group)} for each in (groups, saved))
    if len(ours) != len(names) or len(theirs) != len(saved_names):
        raise refusal("two of its 'param_names', or of this optimizer's, are the same")
    if ours != theirs:
        only_theirs, only_ours = sorted(theirs - ours), sorted(ours - theirs)
        mismatches.misfit(
            f"only it has the parameters {brief(only_theirs)}, and only this optimizer has {brief(only_ours)}"
        )
    sources, as_saved = {}, dict(zip((name for group in saved for name in bare(group)), saved_names, strict=True))
    for at, group in enumerate(saved):
        # Distributed checkpoints key the state by name, and list it in this optimizer's order, not the saved one.
        by_key = {WRAPPERS.sub("", key): key for key in group["params"] if isinstance(key, str)}
        own = groups[at] if by_key and at < len(groups) and len(groups[at]["params"]) == len(by_key) else group
        for name, key in zip(bare(own), group["params"], strict=True):
            sources[name] = Source(at, by_key.get(name, key), as_saved.get(name, name))
    matches = []
    for group in groups:
        found = [sources.get(name) for name in bare(group)]
        counts = Counter(each.group for each in found if each)
        source = counts.most_common(1)[0][0] if counts else None
        is_regrouped = source is not None and set(bare(saved[source])) != set(bare(group))
        if is_regrouped:
            mismatches.misfit(f"it has no param group of just the parameters {brief(bare(group))}")
        matches.append(Match(source, found, is_regrouped))
    return matches


def _by_position(groups: list[Group], saved: list[Group], mismatches: Mismatches) -> list[Match]:
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved))
    if [size for size in sizes if size] == [size for size in saved_sizes if size] and sizes != saved_sizes:
        filled = iter([at for at, size in enumerate(saved_sizes) if size])
        places = [next(filled) if size else None for size in sizes]
    elif sizes == saved_sizes or (
        mismatches.allows_misfits and all(a == b for a, b in zip(sizes, saved_sizes, strict=False))
    ):
        places = [at if at < len(saved) else None for at in range(len(groups))]
    else:
        raise refusal(
            f"its param groups hold {brief(saved_sizes)} parameters, but this optimizer's hold {brief(sizes)}. Where "
            "both have names, strict=False loads those that they share"
        )
    names = dict(zip(param_groups.parameters(saved), param_groups.names(saved), strict=True))
    return [
        Match(at, [None] * size if at is None else [Source(at, key, names[key]) for key in saved[at]["params"]])
        for at, size in zip(places, sizes, strict=True)
    ]


def match_stages(stages: Iterable[PlacedStage], saved: Sequence[str], branch: Sequence[str]) -> dict[PlacedStage, str]:
    """The saved name of each of one route's stages. `branch` holds the labels of the saved route.

    A stage is known by its kind, so it may move into a partition or out. Several of one kind pair up in order.
    """
    by_kind: dict[str, list[PlacedStage]] = {}
    for placed in stages:
        by_kind.setdefault(placed.stage.name, []).append(placed)
    route, matches = "/".join(["", *branch, ""]), dict[PlacedStage, str]()
    for kind, ours in by_kind.items():
        pattern = re.compile(rf"(.*/)?{re.escape(kind)}(_\d+)?", re.DOTALL)
        theirs = [name for name in saved if (found := pattern.fullmatch(name)) and f"/{found[1] or ''}" in route]
        same_name = ((placed, placed.name) for placed in ours if placed.name in theirs)
        matches.update(zip(ours, theirs, strict=True) if len(ours) == len(theirs) else same_name)
    return matches
