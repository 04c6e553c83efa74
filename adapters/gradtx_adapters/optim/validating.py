"""Finds damage in a checkpoint: a structure that no optimizer writes, and values that no run reaches."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtx.core.codecs import NOISE_COUNT
from gradtx.tensors.sharding import local
from gradtx_adapters.optim.checkpoints import FORMAT
from gradtx_adapters.optim.groups import OWN_KEY, Group
from gradtx_adapters.optim.refusing import check_values, refusal

Test = Callable[[Any], bool]
_COUNTS = ("step", "calls", "run_length", "times_rounded", NOISE_COUNT)


@dataclass
class Checkpoint:
    """One whose structure is sound. `is_ours` is false for torch's, which have no header."""

    groups: list[Group]
    state: Mapping[Any, Any]
    is_ours: bool = False
    mode: str = "train"
    with_state: int = 0
    shared: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=lambda: {"stages": [], "keys": {}})

    @property
    def widened(self) -> list[str]:
        """The keys of the entries that were stored wider than their stage's codec would."""
        return list(self.description.get("widened", ()))

    @property
    def is_distributed(self) -> bool:
        """Such a checkpoint has names for keys, where an optimizer's own has positions."""
        return any(isinstance(key, str) for key in self.state)


def parsed(state_dict: Any) -> Checkpoint:
    not_one = "it is not an optimizer's state_dict, which has the keys 'state' and 'param_groups'"
    if not isinstance(state_dict, Mapping) or "param_groups" not in state_dict:
        raise refusal(not_one)
    groups = _expect(state_dict, "param_groups", "", "a list of dicts", _list_of(_is(Mapping)))
    groups = [_group(group, f"param_groups[{at}]") for at, group in enumerate(groups)]
    keys = [key for group in groups for key in group["params"]]
    if len(set(keys)) != len(keys):
        raise refusal("the 'params' of its param_groups list a parameter twice")
    state = _expect({"state": {}, **state_dict}, "state", "", "a dict", _is(Mapping))
    for key in keys:
        if key in state:
            _expect(state, key, "state", "a dict of named entries", _dict_of(lambda _: True))
    checkpoint = Checkpoint(groups, state)
    for at in [at for at, group in enumerate(groups) if OWN_KEY in group][:1]:
        header = _expect(groups[at], OWN_KEY, f"param_groups[{at}]", "a dict", _is(Mapping))
        checkpoint = Checkpoint(groups, state, True, *_header(header, f"param_groups[{at}][{OWN_KEY!r}]"))
    # Distributed checkpoints drop an empty dict.
    if "state" not in state_dict and not (checkpoint.is_ours and checkpoint.with_state == 0):
        raise refusal(not_one)
    return checkpoint


def _group(group: Mapping[Any, Any], path: str) -> Group:
    _expect({path: group}, path, None, "a dict with names for keys", _dict_of(lambda _: True))
    # Distributed checkpoints drop an empty list too.
    count = len(
        _expect({"params": [], **group}, "params", path, "a list of positions or names", _list_of(_is(int, str)))
    )
    if "param_names" in group:
        is_right = _list_of(_is(str))
        _expect(group, "param_names", path, f"a list of {count} names", lambda x: is_right(x) and len(x) == count)
    if "branch" in group:
        _expect(group, "branch", path, "a list of labels", _list_of(_is(str)))
    return {"params": [], **group}


def _header(header: Mapping[str, Any], path: str) -> tuple[str, int, Any, dict[str, Any]]:
    if (version := _expect(header, "format", path, "a count", _is_count)) != FORMAT:
        raise refusal(f"it has format {version}, and this gradtx reads format {FORMAT}. Upgrade gradtx")
    mode = _expect(header, "mode", path, "'train' or 'eval'", lambda x: isinstance(x, str) and x in ("train", "eval"))
    with_state = _expect(header, "with_state", path, "a count", _is_count)
    shared = _expect({"shared": {}, **header}, "shared", path, "a dict of dicts", _dict_of(_dict_of(lambda _: True)))
    for stage, entries in shared.items():
        for name in entries:
            _expect(entries, name, f"{path}['shared'][{stage!r}]", "a tensor", _is(Tensor))
    text, path = _expect(header, "chain", path, "JSON text", _is(str)), f"{path}['chain']"
    try:
        description = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(f"{path} is damaged: it is not JSON ({error})") from None
    _expect({path: description}, path, None, "a JSON object", _is(dict))
    _expect(description, "stages", path, "a list of names", _list_of(_is(str)))
    _expect(description, "keys", path, "a dict of names", _dict_of(_is(str)))
    for key, (kind, test) in _LATER_KEYS.items():
        if key in description:
            _expect(description, key, path, kind, test)
    return mode, with_state, shared, description


def _expect(holder: Mapping[Any, Any], key: Any, path: str | None, kind: str, test: Test) -> Any:
    where = key if path is None else f"{path}[{key!r}]" if path else repr(key)
    if key not in holder:
        raise refusal(f"it is damaged: {where} is missing")
    if not test(holder[key]):
        raise refusal(f"it is damaged: {where} must be {kind}, but is {holder[key]!r:.80}")
    return holder[key]


def _is(*kinds: type) -> Test:
    return lambda value: isinstance(value, kinds) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is(int)(value) and bool(0 <= value < 2**62)


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list | tuple) and all(map(test, value))


def _dict_of(test: Test) -> Test:
    return lambda value: isinstance(value, Mapping) and all(isinstance(k, str) and test(v) for k, v in value.items())


def _record_of(**tests: Test) -> Test:
    return lambda value: (
        isinstance(value, dict) and value.keys() == tests.keys() and all(tests[k](v) for k, v in value.items())
    )


_NUMBERS = _dict_of(_is(int, float))
_SKIP = _record_of(step=_is_count, guard=_is(str), values=_NUMBERS, parameters=_NUMBERS)
# The first checkpoints of format 1 lack these.
_LATER_KEYS = {
    "int8": ("a count", _is_count),
    "entries": ("a list of names", _list_of(_is(str))),
    "widened": ("a list of names", _list_of(_is(str))),
    "behind": ("a dict of dicts of counts", _dict_of(_dict_of(_is_count))),
    "foreign": ("a list of names", _list_of(_is(str))),
    "defaults": ("a dict of lists of numbers", _dict_of(_list_of(_is(int, float)))),
    "run": ("a record of skips", _record_of(steps=_is_count, skips=_is_count, latest=_list_of(_SKIP))),
}


def check_shared_entry(entry: Tensor, fresh: Tensor, description: str) -> None:
    check_values(entry, description, fresh.device)
    if entry.is_floating_point() != fresh.is_floating_point() or entry.is_complex() != fresh.is_complex():
        raise refusal(f"{description} is {entry.dtype} in it, but {fresh.dtype} here")


def check_plausible(entries: Iterable[tuple[str, str, Tensor, Callable[[], Tensor]]]) -> None:
    """Refuse a negative count, and warn of state that is not finite, unless the entry starts out so.

    Each comes with its name, its description, and a function that gives its initial value.
    """
    ruined = []
    for name, description, entry, initial in entries:
        if (values := local(entry)).is_meta or not values.numel():
            continue
        is_count = not values.ndim and not values.is_complex() and (name in _COUNTS or name.endswith("_count"))
        if is_count and not values >= 0 and initial() >= 0:
            raise refusal(f"it is damaged: {description} is a count, but is {values.item()}")
        if not _is_finite(values) and _is_finite(local(initial())):
            ruined.append(description)
    if ruined:
        warnings.warn(
            f"The checkpoint has NaN or infinity in {', '.join(ruined[:3])}{' and more' * (len(ruined) > 3)}, which "
            "will spread to the weights. Load an earlier one, or delete those parameters' state.",
            stacklevel=2,
        )


def _is_finite(values: Tensor) -> bool:
    """With no temporary of the tensor's size."""
    can_tell = values.is_floating_point() and values.itemsize > 1
    return not can_tell or bool(torch.stack(torch.aminmax(values)).isfinite().all())
