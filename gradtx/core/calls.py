"""Objects that print and pickle as the call that built them."""

import functools
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ParamSpec, Self, TypeVar


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __repr__(self) -> str:
        shown = [*map(_show, self.args), *(f"{name}={_show(value)}" for name, value in self.kwargs.items())]
        return f"{self.function.__name__}({', '.join(shown)})"


class Built:
    """An immutable object that remembers the call that built it."""

    call: Call

    def __repr__(self) -> str:
        return repr(self.call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _call_again, _pickled(self.call)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


P = ParamSpec("P")
B = TypeVar("B", bound=Built)


def factory(build: Callable[P, B]) -> Callable[P, B]:
    """Decorate a function that builds a transform, so that the result prints and pickles as a call to it."""

    @functools.wraps(build)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> B:
        call = Call(recorded, tuple(map(_as_it_is, args)), {name: _as_it_is(each) for name, each in kwargs.items()})
        built = build(*args, **kwargs)
        if not isinstance(built, Built):
            return built
        # `build` may have returned one of its arguments, which must keep its own call.
        named = object.__new__(type(built))
        vars(named).update(vars(built), call=call)
        return named

    vars(recorded)["_is_factory"] = recorded  # Not True, which another decorator's `wraps` would copy.
    return recorded


def _as_it_is(value: Any) -> Any:
    """A sweep may go on to change the list or the dict from which it built a transform."""
    return value.copy() if type(value) in (list, dict, set) else value


def is_factory(function: object) -> bool:
    return getattr(function, "_is_factory", None) is function


def _show(value: object) -> str:
    if isinstance(value, types.FunctionType):
        return value.__name__
    return repr(value)


def _pickled(call: Call) -> tuple[Any, ...]:
    """The arguments for `_call_again`. A function that no other process could import is stored with all it uses."""
    import cloudpickle  # Here, so that everything else runs from a checkout beside torch and optree alone.

    holds_code = False

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            nonlocal holds_code
            holds_code |= isinstance(obj, types.CodeType)
            return super().reducer_override(obj)

    stream = io.BytesIO()
    Pickler(stream).dump(call)
    if not holds_code:
        return (stream.getvalue(),)
    # Bytecode serves one version of Python. For the others, a script's functions can still go by their names.
    by_name = None
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        by_name = pickle.dumps(call)
    return stream.getvalue(), sys.implementation.cache_tag, by_name


# Pickled transforms name the functions from here on, so these must stay in this module.


def _call_again(pickled: bytes, python: str | None = None, by_name: bytes | None = None) -> Any:
    if python not in (None, sys.implementation.cache_tag):
        if by_name is None:
            raise _other_python(python)
        pickled = by_name
    call = pickle.loads(pickled)
    return call.function(*call.args, **call.kwargs)


def _other_python(python: str | None) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        f"This transform holds a nested function that was pickled by {python}. Decorate the function that "
        "builds it with gradtx.factory to move it between Python versions."
    )


def _empty_function(python: str, marshalled: bytes, module: str) -> types.FunctionType:
    """With `_fill_function`, it loads a nested function of format 1."""
    if python != sys.implementation.cache_tag:
        raise _other_python(python)
    code = marshal.loads(marshalled)
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: types.FunctionType, contents: tuple[Any, ...]) -> None:
    cells, function.__defaults__, function.__kwdefaults__, function.__name__, attributes = contents
    vars(function).update(attributes)
    for cell, value in zip(function.__closure__ or (), cells, strict=True):
        cell.cell_contents = value
