"""Tensors that note element-wise operations down, so that a whole chain's can run together, in slices.

Any other operation computes its operands and runs as usual.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradtx import torch_internals
from gradtx.execution.slicing import Slicer, Term
from gradtx.tensors.memory import Strides, contiguous_strides

aten = torch.ops.aten

_REDUCTIONS = {"sum", "mean", "linalg_vector_norm", "amax", "amin", "max", "min"}
# Of integers they can raise, which must not happen once the step writes.
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
# Others may write their result before they have read all their operands.
_ONE_PASS = {"add", "sub", "mul", "div", "sqrt", "clamp", "where"}
_SMALL = 1 / 8  # The share of the elements up to which an operand is copied, in case its maker goes on to change it.


class Notebook:
    """The deferred tensors of one parameter in one step. Two parameters' never mix, since each is written in turn."""

    def __init__(self, slicer: Slicer) -> None:
        self.slicer = slicer
        self._contents: list[weakref.ref[Content]] = []

    def deferred(self, term: Term) -> "Deferred":
        content = Content(self, term)
        self._contents.append(weakref.ref(content))
        strides = term.strides if term.stored is None else term.stored.stride()
        return Deferred.of(content, term.shape, strides, term.dtype)

    def close(self) -> None:
        """Compute those that a rule has put aside, before their operands change."""
        for content in (each() for each in self._contents):
            if content and isinstance(content.value, Term):
                content.value = self.slicer.stored(content.value)


class Content:
    """What a tensor shares with its aliases. It is a term, until code that may write into it needs its elements."""

    def __init__(self, notebook: Notebook, term: Term) -> None:
        self.notebook = notebook
        self.value: Term | Tensor = term

    @property
    def is_argument(self) -> bool:
        return isinstance(self.value, Term) and self.value.operation is None

    def elements(self) -> Tensor:
        if isinstance(self.value, Term):
            if self.is_argument:
                return self.notebook.slicer.stored(self.value)
            self.value = self.notebook.slicer.computed(self.value)
        return self.value


def _on_elements(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(elements(self), method)(*args, **kwargs)


def _refuse(*_: object) -> None:
    raise RuntimeError("This needs a plain tensor, but the eager step has deferred it. Clone it first.")


class Deferred(Tensor):
    content: Content

    @staticmethod
    def of(content: Content, shape: torch.Size, strides: Strides, dtype: torch.dtype) -> "Deferred":
        tensor = torch_internals.without_memory(Deferred, shape, strides, dtype)
        tensor.content = content
        return tensor

    @property
    def term(self) -> Term | None:
        if not isinstance(term := self.content.value, Term):
            return None
        return term if term.dtype == self.dtype else Term(term.shape, term.strides, self.dtype, _copy_bits, [term])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next((each for each in args if isinstance(each, Deferred)), None)
        if torch_internals.schema(func).is_mutable:
            _check_write(func, args, kwargs)
        elif first is not None and (result := _without_elements(func, first, args, kwargs)) is not None:
            return result
        return func(*map(elements, args), **{key: elements(each) for key, each in kwargs.items()})

    # These do not pass through torch's dispatcher.
    __repr__, __reduce_ex__, __deepcopy__ = map(_on_elements, ("__repr__", "__reduce_ex__", "__deepcopy__"))
    numpy, tolist, data_ptr, untyped_storage = map(_on_elements, ("numpy", "tolist", "data_ptr", "untyped_storage"))
    data = property(Tensor.detach, _refuse)


def elements(value: Any) -> Any:
    """The plain tensor behind a deferred one."""
    if not isinstance(value, Deferred):
        return list(map(elements, value)) if isinstance(value, list) else value
    tensor = value.content.elements()
    return tensor if tensor.dtype == value.dtype else tensor.view(value.dtype)


def _check_write(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Terms may still read an argument, and a deferred tensor cannot change its shape."""
    arguments, given = torch_internals.schema(func).arguments, torch_internals.named_arguments(func, args, kwargs)
    for value in (given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write):
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Deferred) and (each.content.is_argument or torch.Tag.inplace_view in func.tags):
                _refuse()


def _without_elements(func: Any, first: Deferred, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result, if it needs none of the tensors as a whole."""
    name, is_first, term = func.overloadpacket.__name__, first is args[0], first.term
    if term is None:
        return None
    if torch.is_inference_mode_enabled():  # The buffers of the slices would be of no use outside it.
        _refuse()
    if name in ("detach", "alias") or (func is aten.view.dtype and args[1].itemsize == first.itemsize):
        return Deferred.of(first.content, first.shape, first.stride(), args[1] if name == "view" else first.dtype)
    if is_first and (name.endswith("_like") or name.startswith("new_")):
        untouched = torch.empty_strided(term.shape, term.strides, dtype=term.dtype, device="cpu")
        made: Tensor = func(untouched, *args[1:], **kwargs)
        return made
    if is_first and name in _REDUCTIONS and not any(isinstance(each, Tensor) for each in args[1:]):
        return _reduced(name, first, torch_internals.named_arguments(func, args, kwargs))
    operation = _with_out(func, kwargs)
    operands = [_operand(each, first) for each in args] if operation else []
    if operation is None or any(each is NotImplemented for each in operands):
        return None
    # torch itself gives the dtype, and refuses now what it would refuse on the whole tensors.
    samples = [torch.ones(1, dtype=each.dtype, device="cpu") if type(each) is Term else each for each in operands]
    sample = func(*samples, **kwargs)
    operation(*samples, out=sample)
    if name in _DIVISIONS and not sample.is_floating_point():
        return None
    strides = contiguous_strides(term.shape) if kwargs.get("memory_format") == torch.contiguous_format else term.strides
    return first.content.notebook.deferred(
        Term(term.shape, strides, sample.dtype, operation, operands, name in _ONE_PASS)
    )


def _reduced(name: str, tensor: Deferred, arguments: dict[str, Any]) -> Tensor | None:
    """Over all elements."""
    options = {key: each for key, each in arguments.items() if each is not tensor}
    dtype = options.pop("dtype", None) or tensor.dtype
    is_total = options.pop("dim", None) in (None, []) and not options.pop("keepdim", False)
    if not is_total or options not in ({}, {"ord": 2}) or dtype not in (torch.float32, torch.float64):
        return None
    summed: Any = tensor if dtype == tensor.dtype else aten._to_copy(tensor, dtype=dtype)
    summed = summed * summed if name == "linalg_vector_norm" else summed
    slicer = tensor.content.notebook.slicer
    if name.endswith(("max", "min")):
        return slicer.reduced(summed.term, getattr(torch, name))
    total = slicer.reduced(summed.term, torch.sum)
    return total if name == "sum" else total / tensor.numel() if name == "mean" else total.sqrt()


def _operand(value: Any, first: Deferred) -> Any:
    """What a term can keep of an argument, or `NotImplemented`."""
    if isinstance(value, Deferred):
        return (value.content.notebook is first.content.notebook and value.term) or NotImplemented
    if not isinstance(value, Tensor):
        return value
    if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
        return NotImplemented
    if not value.ndim:
        return value.clone()
    fits = all(a in (1, b) for a, b in zip(value.shape[::-1], first.shape[::-1], strict=False))
    is_small = value.ndim <= first.ndim and value.numel() <= _SMALL * first.numel()
    return Term.of(value.clone().expand(first.shape)) if fits and is_small else NotImplemented


def _with_out(func: Any, kwargs: dict[str, Any]) -> Callable[..., object] | None:
    """The operation in a form that takes `out=`, if it treats each element alone."""
    if func in (aten._to_copy.default, aten.clone.default):
        plain = (None, False, torch.strided, torch.preserve_format, torch.contiguous_format, torch.device("cpu"))
        return _copy if all(each in plain for key, each in kwargs.items() if key != "dtype") else None
    if any(isinstance(each, Tensor) for each in kwargs.values()) or (overload := _out_overload(func)) is None:
        return None
    return partial(overload, **kwargs) if kwargs else overload


@cache
def _out_overload(func: Any) -> Callable[..., object] | None:
    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in torch_internals.schema(overload).arguments]

    tags = func.tags
    if func.namespace != "aten" or torch.Tag.pointwise not in tags or torch.Tag.nondeterministic_seeded in tags:
        return None
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((each for each in overloads if signature(each) == [*signature(func), ("out", "Tensor")]), None)


def _copy(source: Tensor, *, out: Tensor) -> None:
    out.copy_(source)


def _copy_bits(source: Tensor, *, out: Tensor) -> None:
    out.copy_(source.view(out.dtype))
