"""Builds graph nodes from the ATen operations that run on stand-ins."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx import torch_internals
from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import NARROW, SHARED, Combination, Node
from gradtx.compiler.tracing import dims as dim_rules
from gradtx.compiler.tracing import narrow
from gradtx.compiler.tracing.functions import power_by_number
from gradtx.compiler.tracing.pointwise import POINTWISE, PREDICATES
from gradtx.compiler.tracing.reductions import REDUCTIONS, Reducer
from gradtx.compiler.tracing.stand_ins import StandIns, Value
from gradtx.core.axes import DimAxes, full_dims, shape_of
from gradtx.core.devices import HOST
from gradtx.core.invocation import MutationError
from gradtx.core.limits import MOST_FUSED_OPERATIONS

FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None, "scalar_tensor": None, "fill": None, "zero": 0}
COPIES = ("_to_copy", "clone", "detach", "alias", "copy")
RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "expand")
SELECTIONS = ("where", "masked_fill")
_PLAIN_WORDS = dict.fromkeys(["permute", "t", "transpose", "mm", "addmm", "bmm", "mv"], "a transpose or a matmul")


class TracerFault(RuntimeError):
    """The tracer's own code failed, which is no fault of the rule's."""


class _TorchRefused(Exception):
    """Carries torch's own error, past the check for the tracer's faults."""


class _Operation(NamedTuple):
    name: str  # Without the underscore of one that works in place.
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # All the arguments that were given.
    in_place: bool


class Recorder(torch_internals.DispatchMode):
    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stand_ins = stand_ins

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.stand_ins.is_paused:
            return func(*args, **kwargs or {})
        try:
            return self._record(func, args, kwargs or {})
        except _TorchRefused as refusal:
            raise refusal.args[0] from None
        except (Unfusable, MutationError):
            raise
        except Exception as error:
            raise TracerFault(f"the tracer failed at {func}: {type(error).__name__}: {error}") from error

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        known, name, schema = self.stand_ins, func.overloadpacket.__name__, torch_internals.schema(func)
        if name == "empty" and not known.in_rule:
            return _run(func, args, kwargs)
        known.notes.operations += known.in_rule
        if known.in_rule and known.notes.operations > MOST_FUSED_OPERATIONS:
            raise Unfusable(f"has over {MOST_FUSED_OPERATIONS:,} operations, which is the limit for a kernel")
        in_place = name.endswith("_") and not name.endswith("__")
        if in_place and known.knows(args[0]) and not known.value(args[0]).is_intermediate:
            raise MutationError
        if name == "_local_scalar_dense":
            raise Unfusable("reads a tensor's value on the host")
        if func.namespace != "aten" or schema.is_mutable != in_place:
            raise Unfusable("writes through an out= argument" if "out" in kwargs else f"uses {name}")
        if in_place and known.value(args[0]).is_aliased:
            raise Unfusable("writes through a view")
        for value in (known.readable(arg) for arg in args if known.knows(arg)):
            known.sizes = value.sizes if value.axes else known.sizes
        named = torch_internals.named_arguments(func, args, kwargs)
        node, dims, out = self._lower(_Operation(name[: -1 if in_place else None], func, args, kwargs, named, in_place))
        if in_place and (out := args[0]).shape != shape_of(dims, known.sizes):
            raise Unfusable("writes a result into a tensor of another shape")
        value = Value(node.to(out.dtype), dims, known.sizes, is_intermediate=True)
        if func.is_view and known.knows(args[0]):
            base = known.value(args[0])
            value.is_intermediate = base.is_intermediate
            value.is_aliased = base.is_aliased = True
        return known.bind(out, value)

    def _lower(self, op: _Operation) -> tuple[Node, DimAxes, Tensor]:
        """The node and the dimensions of the result, and a stand-in for it."""
        if op.name in (*POINTWISE, *PREDICATES, *SELECTIONS, *REDUCTIONS, "dot"):
            sample = self._sample(op)
            lower = self._reduction if op.name in (*REDUCTIONS, "dot") else self._pointwise
            node, dims = lower(op, sample)
            assert len(dims) == sample.ndim
            return node, dims, torch.empty(shape_of(dims, self.stand_ins.sizes), dtype=sample.dtype, device="meta")
        fill = op.name.removeprefix("new_").removesuffix("_like")
        if fill not in FILLS and op.name not in (*COPIES, *RESHAPES, "lift_fresh", "arange"):
            raise Unfusable(f"uses {_PLAIN_WORDS.get(op.name, op.name)}")
        out = _run(op.function, op.args, op.kwargs)
        node, dims = self._fill(op, fill, out) if fill in FILLS else self._movement(op, out)
        assert shape_of(dims, self.stand_ins.sizes) == out.shape
        return node, dims, out

    def _sample(self, op: _Operation) -> Tensor:
        """The result on a few real ones. So torch itself gives the dtype, and refuses what it would refuse eagerly."""

        def sample(given: Any) -> Any:
            if not isinstance(given, Tensor):
                return given
            shape = [2 if axes else 1 for axes in self.stand_ins.value(given).dims]
            return torch.ones(shape, dtype=given.dtype, device=HOST)

        args, kwargs = list(map(sample, op.args)), {key: sample(each) for key, each in op.kwargs.items()}
        result = _run(op.function, args, kwargs)
        if not isinstance(result, Tensor):
            raise Unfusable(f"takes the positions that {op.name} finds")
        # An operation in place computes in the dtype that the other form would give.
        return _run(getattr(torch.ops.aten, op.name), args, kwargs) if op.in_place else result

    def _pointwise(self, op: _Operation, sample: Tensor) -> tuple[Node, DimAxes]:
        known, name = self.stand_ins, op.name
        dims = dim_rules.broadcast(known.value(each).dims for each in op.named.values() if isinstance(each, Tensor))
        if name in SELECTIONS:
            condition, *choices = op.args if name == "where" else (op.args[1], op.args[2], op.args[0])
            return known.node(condition).select(*(self._operand(each, sample.dtype) for each in choices)), dims
        formula = POINTWISE.get(name) or PREDICATES[name]
        if name == "pow" and not isinstance(op.args[1], Tensor) and narrow.has_shortcuts(sample.dtype, known.device):
            formula = power_by_number
        if unknown := op.kwargs.keys() - _keywords(formula):
            raise Unfusable(f"uses {name} with {', '.join(sorted(unknown))}")
        dtype, named = sample.dtype if name in POINTWISE else torch.result_type(op.args[0], op.args[-1]), op.named
        if dtype in NARROW:
            narrow.check_operation(name, named)
            if name == "nan_to_num":
                limits = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
                given = {key: each for key, each in named.items() if each is not None}
                named = {"self": None, "nan": 0.0} | limits | given

        def operand(key: str, given: Any) -> Any:
            if formula is power_by_number and key == "exponent" and dtype == torch.float32:
                return self._operand(given, known.graph.wide)  # As torch does. A large base magnifies its rounding.
            if dtype not in NARROW or not isinstance(given, Tensor | int | float):
                return self._operand(given, dtype)
            if not narrow.is_rounded(name, key, given, dtype, known.device):
                return self._operand(given, torch.float32)
            if isinstance(given, Tensor):
                return self._operand(given, dtype).to(torch.float32)
            return self._operand(narrow.rounded(given, dtype), torch.float32)

        operands = {key: operand(key, given) for key, given in named.items()}
        options = {key: operands.pop(key) for key in op.kwargs}
        return formula(*operands.values(), **options), dims

    def _reduction(self, op: _Operation, sample: Tensor) -> tuple[Node, DimAxes]:
        known = self.stand_ins
        tensors = [each for each in op.args if isinstance(each, Tensor)]
        dims = dim_rules.broadcast(known.value(each).dims for each in tensors)
        node = known.node(tensors[0]).to(op.named.get("dtype") or tensors[0].dtype)
        node = node.to(torch.float32) if node.dtype in NARROW else node
        if op.name == "dot":
            wide = known.graph.wide if node.dtype.is_floating_point else node.dtype
            node = node.to(wide) * known.node(tensors[1]).to(wide)
        elif len(tensors) > 1:
            raise Unfusable(f"uses {op.name} on two tensors")
        given = op.named.get("dim")
        # An empty list means every dimension, except to these two.
        if given is None or (given in ([], ()) and op.name not in ("any", "all")):
            given = range(len(dims))
        positions = {each % max(1, len(dims)) for each in ([given] if isinstance(given, int) else given)}
        over, result_dims = dim_rules.reduced(dims, positions, bool(op.named.get("keepdim")))
        domain = known.value(tensors[0]).axes if op.name != "dot" else dims[0]

        def reduce(combination: Combination, x: Node) -> Node:
            if known.block_size and over:
                return known.graph.reduce_blocks(combination, x, known.family, domain, known.block_size)
            return known.graph.reduce(combination, x, known.family, domain, over)

        if known.block_size and over:
            count = reduce("sum", known.graph.constant(1, known.graph.wide))
        else:
            count = known.count(over)
            known.notes.spans_tensor |= known.in_rule and known.family != SHARED
        reducer = Reducer(reduce, count, sample.dtype)
        return REDUCTIONS["sum" if op.name == "dot" else op.name](reducer, node, op.named), result_dims

    def _fill(self, op: _Operation, fill: str, out: Tensor) -> tuple[Node, DimAxes]:
        is_like = op.name in (f"{fill}_like", "fill", "zero")
        dims = self.stand_ins.value(op.args[0]).dims if is_like else self._fresh(out.shape)
        return self._operand(op.args[-1] if FILLS[fill] is None else FILLS[fill], out.dtype), dims

    def _movement(self, op: _Operation, out: Tensor) -> tuple[Node, DimAxes]:
        known, name = self.stand_ins, op.name
        if name == "lift_fresh":
            if out.numel() != 1 or out.is_meta:
                raise Unfusable("makes a tensor from a list")
            return self._operand(out.item(), out.dtype), ((),) * out.ndim
        if name == "arange":
            if len(op.args) != 1:
                raise Unfusable("uses arange with a start or a step")
            (axes,) = self._fresh(out.shape)
            known.notes.counts_along += axes
            return known.index(axes), (axes,)
        source = known.value(op.args[name == "copy"])
        if name in COPIES:
            return source.node, dim_rules.broadcast([known.value(op.args[0]).dims, source.dims])
        if "dtype" in op.named:
            return known.graph.bitcast(source.node, out.dtype), source.dims
        if name != "expand":
            return source.node, dim_rules.reshaped(source.dims, out.shape, known.sizes)
        dims = ((),) * (out.ndim - len(source.dims)) + source.dims
        is_whole = shape_of(dims, known.sizes) == out.shape
        return source.node, dims if is_whole else dim_rules.broadcast([dims, self._fresh(out.shape)])

    def _operand(self, given: Any, dtype: torch.dtype) -> Any:
        if isinstance(given, Tensor):
            return self.stand_ins.node(given).to(dtype)
        if isinstance(given, complex) or dtype.is_complex:
            raise Unfusable("uses complex numbers")
        if isinstance(given, float) and not (math.isfinite(given) or dtype.is_floating_point or dtype == torch.bool):
            raise Unfusable(f"makes a whole number of {given}")
        return self.stand_ins.number(given, dtype) if isinstance(given, int | float) else given

    def _fresh(self, shape: Sequence[int]) -> DimAxes:
        """The dimensions of a tensor that is made from a shape alone."""
        family, sizes = self.stand_ins.family, self.stand_ins.sizes
        if family != SHARED and tuple(shape) == sizes:
            return full_dims(len(shape))
        if self.stand_ins.block_size and tuple(shape) == (math.prod(sizes),):
            return (tuple(range(len(sizes))),)
        if all(size == 1 for size in shape):
            return ((),) * len(shape)
        if family == SHARED and len(shape) == 1 and shape[0] in sizes:
            return ((sizes.index(shape[0]),),)
        raise Unfusable("makes a tensor of a new shape")


def _run(function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise _TorchRefused(error) from None


@cache
def _keywords(formula: Callable[..., Node]) -> set[str]:
    return set(inspect.signature(formula).parameters)
