"""Finds damage in the structure of a `state_dict()`: whatever no optimizer writes."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from gradtx.core.messages import brief
from gradtx_adapters.optim.checkpoints import FORMAT
from gradtx_adapters.optim.groups import OWN_KEY, Group
from gradtx_adapters.optim.loading.mismatches import refusal

Test = Callable[[Any], bool]


class Header(NamedTuple):
    mode: str
    with_state: int
    shared: Mapping[str, Mapping[str, Tensor]]
    description: dict[str, Any]


class Parsed(NamedTuple):
    groups: list[Group]
    state: Mapping[Any, Mapping[str, Any]]
    header: Header | None  # Only ours have one.


def parsed(state_dict: Any) -> Parsed:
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
    header = None
    for at in [at for at, group in enumerate(groups) if OWN_KEY in group][:1]:
        given = _expect(groups[at], OWN_KEY, f"param_groups[{at}]", "a dict", _is(Mapping))
        header = _header(given, f"param_groups[{at}][{OWN_KEY!r}]")
    # Distributed checkpoints drop an empty dict.
    if "state" not in state_dict and not (header and header.with_state == 0):
        raise refusal(not_one)
    return Parsed(groups, state, header)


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


def _header(header: Mapping[str, Any], path: str) -> Header:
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
    return Header(mode, with_state, shared, description)


def _expect(holder: Mapping[Any, Any], key: Any, path: str | None, kind: str, test: Test) -> Any:
    where = key if path is None else f"{path}[{key!r}]" if path else repr(key)
    if key not in holder:
        raise refusal(f"it is damaged: {where} is missing")
    if not test(holder[key]):
        raise refusal(f"it is damaged: {where} must be {kind}, but is {brief(holder[key])}")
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
_RUN = _record_of(steps=_is_count, skips=_is_count, latest=_list_of(_SKIP), draws=_dict_of(_is_count))
_FINITE = _list_of(lambda value: _is(float)(value) and math.isfinite(value))
_ENCODED = _record_of(
    branch=_list_of(_is(str)),
    key=_is(str),
    shapes=_list_of(_list_of(_is_count)),
    dtype=_is(str),
    codec=_record_of(block=_is_count, codes=_FINITE, extras=_dict_of(_FINITE)),
)
# The first checkpoints of format 1 lack these.
_LATER_KEYS = {
    "int8": ("a count", _is_count),
    "entries": ("a list of names", _list_of(_is(str))),
    "rounding": ("a list of names", _list_of(_is(str))),
    "encoded": ("a list of encoded entries", _list_of(_ENCODED)),
    "behind": ("a dict of dicts of counts", _dict_of(_dict_of(_is_count))),
    "foreign": ("a list of names", _list_of(_is(str))),
    "defaults": ("a dict of lists of numbers", _dict_of(_list_of(_is(int, float)))),
    "run": ("a record of skips", lambda value: isinstance(value, dict) and _RUN({"draws": {}} | value)),
}
