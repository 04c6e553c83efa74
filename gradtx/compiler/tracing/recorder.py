"""Builds graph nodes from the torch operations that run on stand-in tensors, which have no data."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradtx.compiler.ir.graph import NARROW, SHARED, Graph, Node, Unfusable
from gradtx.compiler.tracing.formulas import POINTWISE, PREDICATES, REDUCTIONS, Reducer
from gradtx.core.invocation import MutationError
from gradtx.core.numerics import element_count, element_index
from gradtx.tensors.axes import Axes, Labels, axes_of, full_labels, shape_of

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None, "scalar_tensor": None, "fill": None, "zero": 0}
_PLAIN_WORDS = dict.fromkeys(["permute", "t", "transpose", "mm", "addmm", "bmm", "mv"], "a transpose or a matmul")
_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "expand")
_SIZE_READERS = ("shape", "size", "numel", "nelement", "__len__", "nbytes", "squeeze", "is_same_size")
_HOST_READERS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__array__")
_LAYOUT_READERS = ("stride", "is_contiguous", "data_ptr", "is_cuda", "is_cpu", "is_meta")


@dataclass
class Value:
    node: Node
    labels: Labels
    sizes: tuple[int, ...]  # Of the axes that the labels name.
    is_temporary: bool = True  # Made by the rule that is running.
    is_aliased: bool = False

    @property
    def axes(self) -> Axes:
        return axes_of(self.labels)


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.device = graph, device
        self.family = SHARED
        self.sizes: tuple[int, ...] = ()  # Of the stand-in for the current family.
        self.number: Callable[[float, torch.dtype], Node] = graph.constant
        self.in_rule = self.read_sizes = self.saw_whole_tensor = False
        self._values: dict[int, tuple[Tensor, Value]] = {}  # Holding the tensor keeps its id its own.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _PythonLevel(self), self:
            yield

    def stand_in(self, node: Node, labels: Labels) -> Tensor:
        tensor = torch.empty(shape_of(labels, self.sizes), dtype=node.dtype, device="meta")
        return self.bind(tensor, Value(node, labels, self.sizes, is_temporary=False))

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        self._values[id(tensor)] = tensor, value
        return tensor

    def knows(self, tensor: object) -> bool:
        return id(tensor) in self._values

    def value(self, tensor: Tensor) -> Value:
        if not self.knows(tensor):
            raise Unfusable("uses a tensor that is not among its arguments")
        return self._values[id(tensor)][1]

    def count(self, axes: Axes) -> Node:
        if not axes or self.family == SHARED:
            return self.graph.constant(math.prod(self.sizes[axis] for axis in axes), torch.float64)
        self.saw_whole_tensor |= self.in_rule
        return self.graph.node("count", (), torch.float64, self.family, attr=axes)

    def index(self, labels: Labels) -> Node:
        if not axes_of(labels):
            return self.graph.constant(0, torch.int64)
        return self.graph.node("index", (), torch.int64, self.family, axes_of(labels))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "empty" and not self.in_rule:
            return func(*args, **kwargs)
        if name == "_local_scalar_dense":
            raise Unfusable("reads a tensor's value on the host")
        writes = name.endswith("_") and not name.endswith("__")
        if writes and not self.value(args[0]).is_temporary:
            raise MutationError
        if "out" in kwargs or (writes and self.value(args[0]).is_aliased):
            raise Unfusable("writes through a view or an out= argument")
        name = name.removesuffix("_") if writes else name
        for value in (self.value(arg) for arg in args if self.knows(arg)):
            self.sizes = value.sizes if value.axes else self.sizes
        out = func(*args, **kwargs)
        if not isinstance(out, Tensor):
            raise Unfusable(f"uses {name}")
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        node, labels = self._lower(name, args, kwargs, named, out)
        value = Value(node.to(out.dtype), labels, self.sizes)
        if func.is_view and self.knows(args[0]):
            base = self.value(args[0])
            value.is_temporary = base.is_temporary
            value.is_aliased = base.is_aliased = True
        return self.bind(out, value)

    def _lower(self, name: str, args: Any, kwargs: Any, named: dict[str, Any], out: Tensor) -> tuple[Node, Labels]:
        fill = name.removeprefix("new_").removesuffix("_like")
        if name in POINTWISE or name in PREDICATES:
            dtype = out.dtype if name in POINTWISE else torch.result_type(args[0], args[-1])
            if dtype in NARROW and name in ("nan_to_num", *PREDICATES):
                # Limits and thresholds must first be rounded as torch rounds them.
                raise Unfusable(f"uses {name} on 16-bit floats")
            dtype = torch.float32 if dtype in NARROW else dtype
            nodes = [self._operand(each, dtype) for each in args]
            options = {key: self._operand(each, dtype) for key, each in kwargs.items()}
            return (POINTWISE | PREDICATES)[name](*nodes, **options), self._broadcast(args, out)
        if name in ("where", "masked_fill"):
            condition, *choices = args if name == "where" else (args[1], args[2], args[0])
            chosen = self.value(condition).node.select(*(self._operand(each, out.dtype) for each in choices))
            return chosen, self._broadcast(args, out)
        if name in ("_to_copy", "clone", "detach", "alias", "copy"):
            return self.value(args[name == "copy"]).node, self._broadcast(args[:2], out)
        if name == "lift_fresh" and out.numel() == 1 and not out.is_meta:
            return self.number(out.item(), out.dtype), ((),) * out.ndim
        if fill in _FILLS:
            labels = self.value(args[0]).labels if name in (f"{fill}_like", "fill", "zero") else self._fresh(out.shape)
            return self._operand(args[-1] if _FILLS[fill] is None else _FILLS[fill], out.dtype), labels
        if name == "arange" and len(args) == 1:
            return self.index(self._fresh(out.shape)), self._fresh(out.shape)
        if name == "view" and "dtype" in named:
            return self.graph.bitcast(self.value(args[0]).node, out.dtype), self.value(args[0]).labels
        if name in _RESHAPES:
            labels = self._expanded(args[0], out) if name == "expand" else self._reshaped(args[0], out)
            return self.value(args[0]).node, labels
        if name == "dot":
            product = self._operand(args[0], torch.float64) * self._operand(args[1], torch.float64)
            return self._reduce("sum", product, self._broadcast(args, args[0]), {})
        if name in REDUCTIONS:
            value = self.value(args[0])
            return self._reduce(name, value.node.to(named.get("dtype") or value.node.dtype), value.labels, named)
        raise Unfusable(f"uses {_PLAIN_WORDS.get(name, name)}")

    def _operand(self, given: Any, dtype: torch.dtype) -> Any:
        if isinstance(given, Tensor):
            return self.value(given).node.to(dtype)
        return self.number(given, dtype) if isinstance(given, int | float) else given

    def _reduce(self, name: str, node: Node, labels: Labels, named: dict[str, Any]) -> tuple[Node, Labels]:
        dim = named.get("dim")
        dims = {each % max(1, len(labels)) for each in ([dim] if isinstance(dim, int) else dim or range(len(labels)))}
        over = tuple(axis for position, label in enumerate(labels) if position in dims for axis in label)
        self.saw_whole_tensor |= self.in_rule and self.family != SHARED

        def reduce(operation: str, x: Node) -> Node:
            return self.graph.reduce(operation, x, self.family, axes_of(labels), over)

        reduced = REDUCTIONS[name](Reducer(reduce, self.count(over)), node.to(torch.float64), named)
        kept = [() if position in dims else label for position, label in enumerate(labels)]
        return reduced, tuple(
            label for position, label in enumerate(kept) if named.get("keepdim") or position not in dims
        )

    def _broadcast(self, args: Any, out: Tensor) -> Labels:
        merged: list[Axes] = [()] * out.ndim
        for tensor in (each for each in args if isinstance(each, Tensor)):
            for position, label in enumerate(self.value(tensor).labels, out.ndim - tensor.ndim):
                if label and merged[position] not in ((), label):
                    raise Unfusable("lines up different axes of a tensor")
                merged[position] = label or merged[position]
        return self._checked(tuple(merged), out)

    def _fresh(self, shape: Sequence[int]) -> Labels:
        """Labels for a tensor that is made from a shape alone."""
        if self.family != SHARED and tuple(shape) == self.sizes:
            return full_labels(len(shape))
        if all(size == 1 for size in shape):
            return ((),) * len(shape)
        if self.family == SHARED and len(shape) == 1 and shape[0] in self.sizes:
            return ((self.sizes.index(shape[0]),),)
        raise Unfusable("makes a tensor of a new shape")

    def _expanded(self, tensor: Tensor, out: Tensor) -> Labels:
        labels = ((),) * (out.ndim - tensor.ndim) + self.value(tensor).labels
        if shape_of(labels, self.sizes) == out.shape:
            return labels
        fresh = self._fresh(out.shape)
        if any(label not in ((), new) for label, new in zip(labels, fresh, strict=True)):
            raise Unfusable("lines up different axes of a tensor")
        return fresh

    def _reshaped(self, tensor: Tensor, out: Tensor) -> Labels:
        remaining = list(self.value(tensor).axes)
        labels: list[Axes] = []
        for size in out.shape:
            label: Axes = ()
            while remaining and (
                shape_of((label,), self.sizes)[0] < size or (not label and self.sizes[remaining[0]] == 1)
            ):
                label += (remaining.pop(0),)
            labels.append(label)
        if remaining and labels:
            labels[-1] += tuple(remaining)
        elif remaining:
            raise Unfusable("drops an axis of size 1")
        return self._checked(tuple(labels), out)

    def _checked(self, labels: Labels, out: Tensor) -> Labels:
        axes = axes_of(labels)
        if list(axes) != sorted(set(axes)) or shape_of(labels, self.sizes) != out.shape:
            raise Unfusable("splits, repeats or reorders the axes of a tensor")
        return labels


class _PythonLevel(TorchFunctionMode):
    """Sees what never reaches the dispatcher: reads of sizes and values, and the core's own primitives."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if func is element_count:
            return recorder.stand_in(recorder.count(recorder.value(args[0]).axes), ())
        if func is element_index:
            labels = recorder.value(args[0]).labels
            return recorder.stand_in(recorder.index(labels), labels)
        if name in ("tensor", "as_tensor", "new_tensor") and isinstance(args[-1], int | float):
            # On the meta device these would drop the number before the dispatcher saw it.
            dtype = kwargs.get("dtype") or (args[0].dtype if name == "new_tensor" else None)
            return torch.full((), args[-1], dtype=dtype, device="meta")
        if recorder.in_rule:
            if name in _HOST_READERS:
                raise Unfusable("reads a tensor's value on the host")
            if name in _LAYOUT_READERS:
                raise Unfusable(f"asks for a tensor's {name}")
            if name == "__set__":
                raise Unfusable("assigns to an attribute of a tensor")
            # A rule must see the real device, in case it branches on it, yet make its tensors on the meta one.
            if name == "device" and func.__name__ == "__get__":
                return recorder.device
            # Once traced, it could not be told from the real device.
            if any(isinstance(each, str | torch.device) and str(each) == "meta" for each in (*args, *kwargs.values())):
                raise Unfusable("asks for the meta device")
            args = ["meta" if isinstance(each, torch.device) and each == recorder.device else each for each in args]
            if isinstance(kwargs.get("device"), torch.device) and kwargs["device"] == recorder.device:
                kwargs = kwargs | {"device": "meta"}
            recorder.read_sizes |= name in _SIZE_READERS
        return func(*args, **kwargs)
