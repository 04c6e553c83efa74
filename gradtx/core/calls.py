"""Objects that print and pickle as the call that built them."""

import functools
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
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
        stream = io.BytesIO()
        _LocalFunctionPickler(stream).dump(self.call)
        return _call_again, (stream.getvalue(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


P = ParamSpec("P")
B = TypeVar("B", bound=Built)


def factory(build: Callable[P, B]) -> Callable[P, B]:
    """Decorate a function that builds a transform, so that the result prints and pickles as a call to it."""

    @functools.wraps(build)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> B:
        built = build(*args, **kwargs)
        # `build` may have returned one of its arguments, which must keep its own call.
        named = object.__new__(type(built))
        vars(named).update(vars(built), call=Call(recorded, args, kwargs))
        return named

    return recorded


def _show(value: object) -> str:
    if isinstance(value, types.FunctionType):
        return value.__name__
    return repr(value)


def _call_again(pickled: bytes) -> Any:
    call = pickle.loads(pickled)
    return call.function(*call.args, **call.kwargs)


class _LocalFunctionPickler(pickle.Pickler):
    """Pickles nested functions and lambdas, which have no importable name, by their code."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.ModuleType):
            return importlib.import_module, (obj.__name__,)
        if not isinstance(obj, types.FunctionType) or _is_importable(obj):
            return NotImplemented
        identity = (sys.implementation.cache_tag, marshal.dumps(obj.__code__), obj.__globals__["__name__"])
        cells = [cell.cell_contents for cell in obj.__closure__ or ()]
        # The contents follow the empty function, so that a function can refer to itself.
        contents = (cells, obj.__defaults__, obj.__kwdefaults__, obj.__name__, vars(obj))
        return _empty_function, identity, contents, None, None, _fill_function


def _is_importable(function: types.FunctionType) -> bool:
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _empty_function(python: str, marshalled: bytes, module: str) -> types.FunctionType:
    if python != sys.implementation.cache_tag:
        raise pickle.UnpicklingError(
            f"This transform holds a nested function that was pickled by {python}. Decorate the function that "
            "builds it with gradtx.factory to move it between Python versions."
        )
    code = marshal.loads(marshalled)
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: types.FunctionType, contents: tuple[Any, ...]) -> None:
    cells, function.__defaults__, function.__kwdefaults__, function.__name__, attributes = contents
    vars(function).update(attributes)
    for cell, value in zip(function.__closure__ or (), cells, strict=True):
        cell.cell_contents = value
