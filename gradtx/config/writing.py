"""Writes a chain as a config, from the calls that built it."""

import inspect
import math
import typing
from collections import abc
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from gradtx.config.reading import SCHEDULES, parameters_of
from gradtx.config.registry import NAMED, name_of
from gradtx.config.values import guessed
from gradtx.core import Transform, chain
from gradtx.core.calls import Built
from gradtx.core.messages import brief


def to_config(tx: Transform) -> list[Any]:
    """The chain as lists, dicts, text and numbers, from which `from_config` builds it again.

    Only the arguments that were given are written. Your own functions must have gone through `register`.

    >>> gx.to_config(gx.chain(gx.skip_nonfinite(), gx.adamw(gx.schedules.warmup(0.1, 10))))
    ['skip_nonfinite', {'adamw': {'lr': {'warmup': {'peak': 0.1, 'steps': 10}}}}]
    """
    if not isinstance(tx, Transform):
        raise TypeError(f"to_config takes a transform, such as opt.tx, but got {brief(tx)}.")
    return _stages(tx, "config")


def _stages(tx: Transform, path: str) -> list[Any]:
    return [_call(each, f"{path}[{position}]") for position, each in enumerate(_spliced(tx))]


def _spliced(tx: Transform) -> list[Transform]:
    found, pending = [], [tx]
    while pending:
        call = getattr(each := pending.pop(), "call", None)
        if call and call.function is chain:
            pending += reversed(call.args)
        else:
            found.append(each)
    return found


def _call(built: Built, path: str) -> Any:
    call = getattr(built, "call", None)
    if call is None or (name := name_of(call.function)) is None:
        builder = call.function.__name__ if call else type(built).__name__
        raise ValueError(f"{path} was built by {builder}, which configs cannot name. Decorate it with gradtx.register.")
    if name.removeprefix(SCHEDULES) not in NAMED:
        name = name.removeprefix(SCHEDULES)
    parameters, arguments = parameters_of(call.function)[0], {}
    for key, value in inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments.items():
        for each, given in [(key, value)] if key in parameters else value.items():
            kind = parameters[each].annotation if each in parameters else Any
            arguments[each] = _value(given, kind, f"{path}.{name}.{each}")
    return {name: arguments} if arguments else name


def _value(value: Any, kind: Any, path: str) -> Any:
    if isinstance(value, Transform) and kind is not Any:
        return _stages(value, path)
    if isinstance(value, Built):
        written = _call(value, path)
        return {written: {}} if isinstance(written, str) else written
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, str) and kind is Any and not isinstance(guess := guessed(value), str):
        raise ValueError(f"{path} is the text {brief(value)}, which would be read as {guess!r}. Annotate it as str.")
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        number = int(value) if isinstance(value, Integral) else float(value)
        return number if math.isfinite(number) else str(number)  # JSON has no infinity.
    if isinstance(value, torch.dtype):
        return str(value) if kind is Any else str(value).removeprefix("torch.")
    inner = (typing.get_args(kind) or [Any])[-1 if isinstance(value, Mapping) else 0]
    if isinstance(value, Mapping):
        written = {key: _value(each, inner, f"{path}.{key}") for key, each in value.items()}
        # The order of branches counts, and `yaml.dump` sorts keys.
        return [{key: each} for key, each in written.items()] if inner is Transform else written
    if isinstance(value, Iterable) and isinstance(value, abc.Sized) and not isinstance(value, Tensor | bytes):
        return [_value(each, inner, f"{path}[{position}]") for position, each in enumerate(value)]
    if callable(value) and kind is not Any and (name := name_of(value)):
        return name
    raise ValueError(
        f"{path} is {brief(value)}, which a config cannot hold. Decorate the function that builds the stage with "
        "gradtx.register, or for an argument such as by=, that function itself."
    )
