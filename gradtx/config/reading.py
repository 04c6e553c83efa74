"""Builds a chain from a config. Each argument is read as its annotation says, or else as its default suggests."""

import inspect
import os
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, Union

import torch
from torch import Tensor, nn

from gradtx.config import files, values
from gradtx.config.registry import NAMED
from gradtx.core import Hyperparameter, Schedule, Transform, chain
from gradtx.core.messages import brief, nearest, shortened

# jsonargparse tries these in order, and would make a path of any list.
Config: TypeAlias = str | Mapping[str, Any] | Sequence[Any] | os.PathLike[str]

SCHEDULES = "schedules."
_SIMPLE: dict[object, tuple[Callable[[object], Any], str]] = {
    float: (values.as_number, "a number"),
    int: (values.as_whole_number, "a whole number"),
    bool: (values.as_flag, "true or false"),
    torch.dtype: (values.as_dtype, 'a dtype, such as "bfloat16"'),
    str: (lambda value: value if isinstance(value, str) else None, "text"),
    Tensor: (lambda value: value if isinstance(value, Tensor) else None, "a number"),
}


class _Mismatch(ValueError):
    """A value is not of one kind, though it may be of another that its argument takes."""

    def __init__(self, path: str, value: object, *kinds: str) -> None:
        is_listing = isinstance(value, str) and "," in value
        advice = " Write a list in square brackets, and a number with no comma." * is_listing
        super().__init__(f"{path} must be {' or '.join(dict.fromkeys(kinds))}, but is {brief(value)}.{advice}")
        self.path, self.kinds = path, kinds


def from_config(config: Config, *, model: nn.Module | None = None) -> Transform:
    """Build a chain from a list of stages, each a name or `{name: arguments}`.

    An error gives the path to its cause, such as `config[1].adamw.lr`.

    Args:
        config: Arguments are a mapping, or the value of the first one. A transform or a schedule inside them is
            written in the same way. A function is the name under which it was registered. The config may also
            be the path of a `.yaml`, `.yml` or `.json` file that holds it.
        model: For stages that take one, such as `muon_with_adamw`.

    >>> gx.from_config(["skip_nonfinite", {"adamw": {"lr": "3e-4", "betas": [0.9, 0.95]}}])
    chain(skip_nonfinite(), adamw(lr=0.0003, betas=(0.9, 0.95)))
    """
    is_file_name = isinstance(config, str) and config.lower().endswith(files.SUFFIXES) and config not in NAMED
    if isinstance(config, str | os.PathLike) and (is_file_name or not isinstance(config, str)):
        return _Reader(model).transform(values.plain(files.load(config)), os.fspath(config))
    return _Reader(model).transform(values.plain(config), "config")


def read_arguments(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `function` that may come from a command line. Text and mappings are read as in a config."""
    parameters, read = parameters_of(function)[0], dict(given)
    for name in (name for name in given if name in parameters):
        value = given[name]
        if isinstance(value, str) and (listed := re.fullmatch(r"\s*[(\[](.*?),?\s*[)\]]\s*", value[:10_000])):
            value = listed[1].split(",")
        if any(isinstance(each, str | Mapping) for each in (value if values.is_list(value) else [value])):
            read[name] = _Reader(None).value(values.plain(value), parameters[name].annotation, name)
    return read


class _Reader:
    def __init__(self, model: nn.Module | None) -> None:
        self._model = model

    def transform(self, config: Any, path: str) -> Transform:
        if not isinstance(config, list):
            built: Transform = self._built(config, Transform, path)
            return built
        stages = [self.transform(each, f"{path}[{position}]") for position, each in enumerate(config)]
        return stages[0] if len(stages) == 1 else _called(chain, stages, {}, path)

    def _built(self, config: Any, kind: type | None, path: str) -> Any:
        if isinstance(config, kind or (Transform, Schedule)):
            return config
        noun = "schedule" if kind is Schedule else "stage"
        if not isinstance(config, str | dict) or not config:
            raise _Mismatch(path, config, f"a {noun}: a name, or {{name: arguments}}")
        if isinstance(config, dict) and len(config) > 1:
            raise ValueError(
                f"{path} must name one {noun}, but has the keys {brief(list(config))}. Make each stage an item of a "
                "list, and indent its arguments further than its name."
            )
        name, arguments = (config.strip(), None) if isinstance(config, str) else next(iter(config.items()))
        function = _named(name, kind)
        if function is None:
            offered = [
                each.removeprefix(SCHEDULES) for each in NAMED if each.startswith(SCHEDULES) == (kind is Schedule)
            ]
            raise ValueError(
                f"{path}: there is no {noun} {brief(name)}. {nearest(name, offered)} For one of your own, use "
                "gradtx.register."
            )
        built = _called(function, *self._arguments(function, arguments, f"{path}.{name}"), f"{path}.{name}")
        if not isinstance(built, kind or (Transform, Schedule)):
            raise ValueError(f"{path} must be a {noun}, but {name} gives a {type(built).__name__}.")
        return built

    def _arguments(self, function: Callable[..., Any], given: Any, path: str) -> tuple[list[Any], dict[str, Any]]:
        parameters, others = parameters_of(function)
        models = [name for name, each in parameters.items() if each.annotation is nn.Module]
        if models and self._model is None:
            raise ValueError(f"{path} needs the model. Build the chain with from_config(config, model=model).")
        named = {name: each for name, each in parameters.items() if name not in models}
        first = next(iter(named.values()), None)
        # `{clip: 1.0}` and `{cautious: {adamw: ...}}` give the first argument.
        is_nested = isinstance(given, dict) and len(given) == 1 and not given.keys() & named.keys()
        is_nested = is_nested and first is not None and first.annotation is Transform and next(iter(given)) in NAMED
        if given is None or (given == [] and first is None):
            given = {}
        elif is_nested or not isinstance(given, dict):
            if first is None:
                raise ValueError(f"{path} takes no arguments, but got {brief(given)}.")
            given = {first.name: given}
        keywords: dict[str, Any] = dict.fromkeys(models, self._model)
        for name, value in given.items():
            if not isinstance(name, str) or (name not in named and others is None):
                raise ValueError(f"{path} has no argument {brief(name)}. {nearest(name, named)}")
            keywords[name] = self.value(value, named[name].annotation if name in named else others, f"{path}.{name}")
        positional: list[Any] = []
        has_list = any(each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in parameters.values())
        for name, each in parameters.items():
            if each.kind is each.VAR_POSITIONAL:
                positional += keywords.pop(name, ())
            elif name not in keywords and each.default is each.empty:
                raise ValueError(f"{path} needs the argument {brief(name)}.")
            elif has_list and each.kind is not each.KEYWORD_ONLY:
                positional.append(keywords.pop(name, each.default))
        return positional, keywords

    def value(self, value: Any, kind: Any, path: str) -> Any:
        origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
        if origin in (Union, types.UnionType):
            return self._either(value, inner, path)
        if kind is Transform:
            return self.transform(value, path)
        if kind is Schedule:
            if not isinstance(value, dict | Schedule) and _named(value, Schedule) is None:
                raise _Mismatch(path, value, "a schedule")
            return self._built(value, Schedule, path)
        if origin is Literal:
            if value not in inner:
                raise _Mismatch(path, value, *map(repr, inner))
            return value
        if origin in (tuple, list, abc.Sequence, abc.Iterable):
            return self._list(value, origin, inner, path)
        if origin in (dict, abc.Mapping):
            return {
                key: self.value(each, (inner or [Any])[-1], f"{path}.{shortened(key, 80)}")
                for key, each in _pairs(value, path)
            }
        if origin is abc.Callable:
            if not callable(value) and (not isinstance(value, str) or value not in NAMED):
                raise ValueError(
                    f"{path} must name a function that went through gradtx.register, but is {brief(value)}. "
                    + nearest(value, NAMED)
                )
            return value if callable(value) else NAMED[value]
        if kind not in _SIMPLE:
            return self._unannotated(value, path)
        read, description = _SIMPLE[kind]
        if (result := read(value)) is None:
            raise _Mismatch(path, value, description)
        return result

    def _either(self, value: Any, kinds: tuple[Any, ...], path: str) -> Any:
        if types.NoneType in kinds and values.is_none(value):
            return None
        mismatches = []
        for kind in sorted((each for each in kinds if each is not types.NoneType), key=lambda each: each is str):
            try:
                return self.value(value, kind, path)
            except _Mismatch as mismatch:
                mismatches.append(mismatch)
        if (deepest := max(mismatches, key=lambda each: len(each.path))).path != path:
            raise deepest
        raise _Mismatch(path, value, *(kind for each in mismatches for kind in each.kinds))

    def _list(self, value: Any, origin: Any, inner: tuple[Any, ...], path: str) -> Any:
        if origin in (abc.Iterable, abc.Sequence) and inner == (str,) and isinstance(value, str) and "," not in value:
            return value
        if not isinstance(value, list):
            raise _Mismatch(path, value, "a list")
        is_fixed = origin is tuple and inner and inner[-1] is not ...
        if is_fixed and len(value) != len(inner):
            raise _Mismatch(path, value, f"a list of {len(inner)}")
        kinds = inner if is_fixed else [(inner or [Any])[0]] * len(value)
        items = [self.value(*pair, f"{path}[{at}]") for at, pair in enumerate(zip(value, kinds, strict=True))]
        return items if origin is list else tuple(items)

    def _unannotated(self, value: Any, path: str) -> Any:
        if isinstance(value, list):
            return tuple(self._unannotated(each, f"{path}[{at}]") for at, each in enumerate(value))
        if isinstance(value, dict):
            if len(value) == 1 and _named(next(iter(value)), None):
                return self._built(value, None, path)
            return {key: self._unannotated(each, f"{path}.{shortened(key, 80)}") for key, each in value.items()}
        return values.guessed(value) if isinstance(value, str) else value


def parameters_of(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], Any]:
    """Its named parameters, each annotated with the kind to read, and the kind of further keywords if it takes any."""
    try:
        hints = typing.get_type_hints(inspect.unwrap(function))
    except (NameError, TypeError):  # An annotation may name what is imported only for a type checker.
        hints = {}
    parameters, others = {}, None
    for name, each in inspect.signature(function).parameters.items():
        kind = hints.get(name) or _kind_of(each.default)
        if each.kind is each.VAR_KEYWORD:
            others = kind
        else:
            kind = Hyperparameter if kind is float and name not in hints else kind
            parameters[name] = each.replace(annotation=Sequence[kind] if each.kind is each.VAR_POSITIONAL else kind)  # type: ignore[valid-type]
    if passed_on := getattr(function, "passes_keywords_to", None):
        more = parameters_of(passed_on)[0].items()
        return parameters | {name: each for name, each in more if name not in parameters}, None
    return parameters, others


def _kind_of(default: object) -> Any:
    if type(default) is int:  # `scale=1` takes 0.5 too.
        return int | Hyperparameter
    return type(default) if type(default) in (bool, float, str, torch.dtype) else Any


def _named(name: object, kind: type | None) -> Callable[..., Any] | None:
    keys = [name, f"{SCHEDULES}{name}"] if kind is not Schedule else [f"{SCHEDULES}{name}", name]
    return next((NAMED[key] for key in keys if isinstance(key, str) and key in NAMED), None)


def _pairs(value: Any, path: str) -> list[tuple[str, Any]]:
    """A mapping, or a list of mappings, which keeps its order through writers that sort keys."""
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, dict) for part in parts):
        raise _Mismatch(path, value, "a mapping")
    pairs: dict[str, Any] = {}
    for key, each in (item for part in parts for item in part.items()):
        if not isinstance(key, str) or key in pairs:
            raise ValueError(
                f"{path} has the key {brief(key)}" + (" twice." if key in pairs else ". Put it in quotes.")
            )
        pairs[key] = each
    return list(pairs.items())


def _called(function: Callable[..., Any], positional: list[Any], keywords: dict[str, Any], path: str) -> Any:
    try:
        return function(*positional, **keywords)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
