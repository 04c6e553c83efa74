"""Tensors that note element-wise operations down, so that a whole chain's can run together, in slices.

Any other operation computes its operands and runs as usual.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradtx import torch_internals
from gradtx.core.engine import ParamInFlight
from gradtx.core.invocation import Invocation, Result
from gradtx.execution.slicing import Slicer, Term
from gradtx.tensors.memory import contiguous_strides

aten = torch.ops.aten

_REDUCTIONS = {"sum", "mean", "linalg_vector_norm", "amax", "amin", "max", "min"}
# Of integers they can raise, which must not happen once the step writes.
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
# Others may write their result before they have read all their operands.
_ONE_PASS = {"add", "sub", "mul", "div", "sqrt", "clamp", "where"}
_SMALL = 1 / 8  # The share of the elements up to which an operand is copied, in case its maker goes on to change it.


def _on_elements(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(_elements(self), method)(*args, **kwargs)


class Deferred(Tensor):
    """It is a term until code that may write into it needs its elements. From then on it is `plain`."""

    owner: "Deferrer"
    term: Term | None
    plain: Tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next((each for each in args if isinstance(each, Deferred)), None)
        result = first.owner.without_elements(func, first, args, kwargs) if first is not None else None
        if result is not None:
            return result
        return func(*map(_elements, args), **{key: _elements(each) for key, each in kwargs.items()})

    # These do not pass through torch's dispatcher.
    __repr__, __reduce_ex__, __deepcopy__ = map(_on_elements, ("__repr__", "__reduce_ex__", "__deepcopy__"))
    numpy, tolist, data_ptr, untyped_storage = map(_on_elements, ("numpy", "tolist", "data_ptr", "untyped_storage"))


class Deferrer:
    """For one step. `written` are the tensors that it will change."""

    def __init__(self, slicer: Slicer, written: Iterable[Tensor]) -> None:
        self.slicer, self._changing = slicer, {each.untyped_storage() for each in written}
        self._made: list[weakref.ref[Deferred]] = []

    def take_in(self, own: ParamInFlight, stages: set[str]) -> None:
        """Defer a parameter, its gradient, and the entries of its shape that these stages keep."""
        for entries in (own.state[stage] for stage in own.state.keys() & stages):
            entries |= {
                name: self._deferred(Term.of(each)) for name, each in entries.items() if each.shape == own.param.shape
            }
        own.param = self._deferred(Term.of(own.param))
        own.update = None if own.update is None else self._result(own.update)

    def run(self, invocation: Invocation, defers: bool) -> Result:
        """Unless the rule `defers`, it gets plain tensors."""
        shape, handed = invocation.tensors[0].shape, dict[int, Tensor]()

        def given(value: Any) -> Any:
            if not isinstance(value, Deferred):
                return value
            # No rule may write into an argument, so it is a term again.
            value.term = value.term or Term.of(value.plain)
            tensor = value if defers else self.slicer.stored(value.term)
            handed[id(tensor)] = value
            return tensor

        def taken(value: Any) -> Any:
            if id(value) in handed or not isinstance(value, Tensor) or value.shape != shape:
                return handed.get(id(value), value)
            return self._result(value if defers else _elements(value))

        fields = ("state", "tensors", "keywords", "mask", "watched")
        arguments = {name: _each(given, getattr(invocation, name)) for name in fields}
        result = dataclasses.replace(invocation, **arguments).run()
        for name in ("update", "offers", "open", *["state"] * defers):
            setattr(result, name, _each(taken, getattr(result, name)))
        return result

    def _result(self, tensor: Tensor) -> Deferred:
        """Of one that nothing will write into, though it may be a view, in any order, of one that the step changes."""
        if isinstance(tensor, Deferred) and tensor.term:
            return tensor
        tensor = _elements(tensor)
        return self._deferred(Term.of(tensor.clone() if tensor.untyped_storage() in self._changing else tensor))

    def settle_survivors(self) -> None:
        """Compute those that a rule has put aside, before their operands change."""
        for tensor in (each() for each in self._made):
            if tensor is not None and tensor.term:
                tensor.plain, tensor.term = self.slicer.stored(tensor.term), None

    def without_elements(self, func: Any, first: Deferred, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result, if it needs none of the tensors as a whole."""
        name, is_first = func.overloadpacket.__name__, first is args[0]
        if first.term is None or torch_internals.schema(func).is_mutable:
            return None
        if name in ("detach", "alias"):
            return self._deferred(first.term)
        if is_first and (name.endswith("_like") or name.startswith("new_")):
            return func(torch.empty((), dtype=first.dtype, device="cpu").expand(first.shape), *args[1:], **kwargs)
        if is_first and name in _REDUCTIONS and not any(isinstance(each, Tensor) for each in args[1:]):
            return self._reduced(func, first, args[1:], kwargs)
        operation = _with_out(func, first, args, kwargs)
        operands = [_operand(each, first.shape) for each in args] if operation else []
        if operation is None or any(each is NotImplemented for each in operands):
            return None
        # torch itself gives the dtype, and refuses what it would refuse on the whole tensors.
        samples = [torch.empty(0, dtype=each.dtype, device="cpu") if type(each) is Term else each for each in operands]
        term = Term(first.shape, func(*samples, **kwargs).dtype)
        term.operation, term.args, term.may_overwrite = operation, operands, name in _ONE_PASS
        return None if name in _DIVISIONS and not term.dtype.is_floating_point else self._deferred(term)

    def _reduced(self, func: Any, tensor: Deferred, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Over all elements."""
        name, names = func.overloadpacket.__name__, (each.name for each in torch_internals.schema(func).arguments[1:])
        options = dict(zip(names, args, strict=False)) | kwargs
        dtype = options.pop("dtype", None) or tensor.dtype
        is_total = options.pop("dim", None) in (None, []) and not options.pop("keepdim", False)
        if not is_total or options not in ({}, {"ord": 2}) or dtype not in (torch.float32, torch.float64):
            return None
        terms = tensor if dtype == tensor.dtype else aten._to_copy(tensor, dtype=dtype)
        terms = terms * terms if name == "linalg_vector_norm" else terms
        assert isinstance(terms, Deferred)
        assert terms.term is not None
        if name.endswith(("max", "min")):
            return self.slicer.reduced(terms.term, getattr(torch, name))
        total = self.slicer.reduced(terms.term, torch.sum)
        return total if name == "sum" else total / tensor.numel() if name == "mean" else total.sqrt()

    def _deferred(self, term: Term) -> Deferred:
        strides = contiguous_strides(term.shape) if term.stored is None else term.stored.stride()
        tensor = torch_internals.without_memory(Deferred, term.shape, strides, term.dtype)
        tensor.owner, tensor.term = self, term
        self._made.append(weakref.ref(tensor))
        return tensor


def computed_or_term(tensor: Tensor) -> Tensor | Term:
    """A plain tensor, unless it has yet to be computed."""
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor.term is None:
        return tensor.plain
    return tensor.term if tensor.term.stored is None else tensor.term.stored


def _elements(value: Any) -> Any:
    """The plain tensor behind a deferred one."""
    if not isinstance(value, Deferred):
        return list(map(_elements, value)) if isinstance(value, list) else value
    if value.term and value.term.operation is not None:
        value.plain, value.term = value.owner.slicer.computed(value.term), None
    return value.term.stored if value.term else value.plain


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(each) for key, each in value.items()}
    return type(value)(_each(function, each) for each in value) if type(value) in (list, tuple) else function(value)


def _operand(value: Any, shape: torch.Size) -> Any:
    """What a term can keep of an argument, or `NotImplemented`."""
    if isinstance(value, Deferred):
        return value.term if value.term and value.shape == shape else NotImplemented
    if not isinstance(value, Tensor):
        return value
    if not value.ndim:
        return value.clone()
    fits = value.ndim <= len(shape) and all(a in (1, b) for a, b in zip(value.shape[::-1], shape[::-1], strict=False))
    is_small = value.numel() <= _SMALL * shape.numel()
    return Term.of(value.clone().expand(shape)) if fits and is_small else NotImplemented


def _with_out(func: Any, first: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., object] | None:
    """The operation in a form that takes `out=`, if it treats each element alone."""
    if func in (aten._to_copy.default, aten.clone.default):
        plain = (None, torch.strided, torch.preserve_format, torch.contiguous_format, False, first.device)
        return _copy if all(each in plain for key, each in kwargs.items() if key != "dtype") else None
    if func is aten.view.dtype:
        return _copy_bits if args[1].itemsize == first.itemsize else None
    if any(isinstance(each, Tensor) for each in kwargs.values()) or (overload := _out_overload(func)) is None:
        return None
    return partial(overload, **kwargs) if kwargs else overload


@cache
def _out_overload(func: Any) -> Callable[..., object] | None:
    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in torch_internals.schema(overload).arguments]

    if torch.Tag.pointwise not in func.tags or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((each for each in overloads if signature(each) == [*signature(func), ("out", "Tensor")]), None)


def _copy(source: Tensor, *, out: Tensor) -> None:
    out.copy_(source)


def _copy_bits(source: Tensor, dtype: torch.dtype, *, out: Tensor) -> None:
    out.copy_(source.view(dtype))
