"""The names that a config may use."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gradtx.core.calls import factory, is_factory
from gradtx.core.messages import brief

F = TypeVar("F", bound=Callable[..., Any])

NAMED: dict[str, Callable[..., Any]] = {}


def register(function: F, name: str | None = None) -> F:
    """Let configs name a function: one that builds a transform or a schedule, or a plain one, as for `by=`.

    Use it as a decorator. It includes `factory`, so `to_config` knows the call that built a transform.

    Args:
        function: Annotations, or else defaults, tell how its arguments are read.
        name: The default is the function's own. Only a new definition of the same function may take a name again.

    >>> @gx.register
    ... def halve(lr: float):
    ...     return gx.sgd(lr / 2)
    >>> gx.to_config(gx.from_config([{"halve": {"lr": "1e-1"}}]))
    [{'halve': {'lr': 0.1}}]
    """
    if not callable(function) or inspect.isclass(function):
        raise TypeError(f"register takes a function, and then perhaps a name, but got {brief(function)}.")
    name = getattr(function, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name.replace(".", "_").isidentifier():
        raise ValueError(f"register needs a name that is an identifier, but got {brief(name)}. Pass name=.")
    if name in NAMED and _origin(NAMED[name]) != _origin(function):
        raise ValueError(f"The name {brief(name)} is taken by {'.'.join(_origin(NAMED[name]))}. Pass another as name=.")
    NAMED[name] = function if is_factory(function) else factory(function)
    return cast(F, NAMED[name])


def name_of(function: object) -> str | None:
    return next((name for name, each in NAMED.items() if function in (each, inspect.unwrap(each))), None)


def _origin(function: object) -> tuple[str, str]:
    return getattr(function, "__module__", ""), getattr(function, "__qualname__", repr(function))
