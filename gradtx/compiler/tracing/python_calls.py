"""Sees what a rule does before the dispatcher: reads of sizes and values, and the core's own primitives.

A stand-in's sizes, strides and memory are not the real ones. So whatever is not listed here as harmless counts as
reading them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import Node
from gradtx.compiler.tracing.pointwise import POINTWISE, PREDICATES
from gradtx.compiler.tracing.recorder import COPIES, FILLS, SELECTIONS
from gradtx.compiler.tracing.reductions import REDUCTIONS
from gradtx.compiler.tracing.stand_ins import Notes, StandIns
from gradtx.core.axes import DimAxes
from gradtx.core.blocks import BlockFunction, map_blocks, packed, unpacked
from gradtx.core.codecs import has_shape
from gradtx.core.numerics import element_count, element_index, element_position
from gradtx.core.rules import Entries

_SIZE_READERS = {"shape", "size", "numel", "nelement", "len", "nbytes", "squeeze", "is_same_size"}
_HOST_READERS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__array__"}
# What they say of a stand-in is true of the real tensor.
_TRAITS = {"dtype", "ndim", "dim", "ndimension", "layout", "itemsize", "element_size", "result_type", "requires_grad"}
_TRAITS |= {"is_floating_point", "is_complex", "is_sparse", "is_signed"}
# Their numbers may be sizes.
_SHAPING = {"view", "reshape", "expand", "arange", *FILLS, *(f"new_{fill}" for fill in FILLS)}
_OTHER_SPELLINGS = """
    and or xor invert lshift rshift rand ror rxor rlshift rrshift radd rmul rdiv rtruediv rpow rmod rfloordiv iand ior
    ixor truediv floordiv mod pos absolute clip divide multiply subtract negative true_divide square isfinite norm dot
    to type_as float double half bfloat16 long int short bool contiguous data unsqueeze flatten expand_as view_as
    reshape_as
"""
_LEAVE_SIZES_ALONE = {*POINTWISE, *PREDICATES, *REDUCTIONS, *SELECTIONS, *COPIES, *_OTHER_SPELLINGS.split(), *_TRAITS}
_LEAVE_SIZES_ALONE |= {f"{fill}_like" for fill in FILLS}


class PythonCalls(TorchFunctionMode):
    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = self.stand_ins
        if known.is_paused:
            return func(*args, **kwargs or {})
        try:
            return self._call(func, list(args), dict(kwargs or {}))
        except Exception as error:
            if known.in_rule:
                known.notes.failure = known.notes.failure or error
            raise

    def _call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        known = self.stand_ins
        is_attribute, name = func.__name__ == "__get__", name_of(func)
        if func is element_count:
            return self._made(known.count(known.readable(args[0]).axes), ())
        if func is element_index or func is element_position:
            value, find = known.readable(args[0]), getattr(known, func.__name__)
            return self._made(find(value.axes), value.dims)
        if func is has_shape:
            return args[0].shape == args[1].shape
        if func is packed or func is unpacked:
            known.readable(args[0])
            return args[0]
        if func is map_blocks:
            return self._map_blocks(*args)
        if name in ("tensor", "as_tensor", "new_tensor") and args and isinstance(args[-1], int | float):
            # On the meta device these would drop the number before the dispatcher saw it.
            dtype = kwargs.get("dtype") or (args[0].dtype if name == "new_tensor" else None)
            return torch.full((), args[-1], dtype=dtype, device="meta")
        if not known.in_rule:
            return func(*args, **kwargs)
        # A rule must see the real device, in case it branches on it, yet make its tensors on the meta one.
        if name == "device" and is_attribute:
            return known.device if args[0].is_meta else func(*args)
        given = list(_flattened([*args, *kwargs.values()]))
        tensors = [known.readable(each) for each in given if known.knows(each)]
        self._check(name, given)
        args = [self._on_meta(each) for each in args]
        result = func(*args, **{key: self._on_meta(each) for key, each in kwargs.items()})
        is_plain = not any(isinstance(each, Tensor) for each in _flattened([result])) and result is not NotImplemented
        if tensors and is_plain and name.strip("_") not in (*_TRAITS, *_SIZE_READERS):
            raise Unfusable("assigns to a tensor" if "set" in name else f"asks for a tensor's {name}")
        return result

    def _map_blocks(
        self, function: BlockFunction, size: int, elements: Entries, numbers: Entries
    ) -> tuple[Tensor, Entries]:
        """The function runs once, on a vector that stands for any block.

        Outside it, a tensor with a number for each block has the dimensions of the elements.
        """
        known, notes = self.stand_ins, self.stand_ins.notes
        outside = known.value(next(iter(elements.values())))
        vectors = {name: self._made(known.node(each), (outside.axes,)) for name, each in elements.items()}
        scalars = {name: self._made(known.node(each), ()) for name, each in numbers.items()}
        known.block_size, known.notes = size, Notes(operations=notes.operations)
        try:
            with self:
                vector, scalars = function(vectors, scalars)
        finally:
            inside, known.block_size, known.notes = known.notes, 0, notes
        if inside.failure:
            raise inside.failure
        if inside.reads_sizes or inside.may_read_sizes or inside.counts_along:
            raise Unfusable("depends on a block's length or on positions in it")

        def for_each_block(node: Node) -> Node:
            """Even a constant."""
            return (
                node
                if node.axes
                else known.graph.reduce_blocks("max", node, known.family, outside.axes, size).to(node.dtype)
            )

        extras = {name: self._made(for_each_block(known.node(each)), outside.dims) for name, each in scalars.items()}
        return self._made(known.node(vector), outside.dims), extras

    def _made(self, node: Node, dims: DimAxes) -> Tensor:
        known, was_in_rule = self.stand_ins, self.stand_ins.in_rule
        known.in_rule = False
        made = known.make(node, dims)
        known.in_rule = was_in_rule
        return made

    def _check(self, name: str, given: list[Any]) -> None:
        notes, bare = self.stand_ins.notes, name.strip("_")
        if name in _HOST_READERS:
            raise Unfusable("reads a tensor's value on the host")
        if name == "__set__":
            raise Unfusable("assigns to an attribute of a tensor")
        # Once traced, it could not be told from the real device.
        if any(isinstance(each, str | torch.device) and str(each) == "meta" for each in given):
            raise Unfusable("asks for the meta device")
        notes.reads_sizes |= bare in _SIZE_READERS
        notes.reads_rank |= bare in ("ndim", "dim", "ndimension")
        if bare in _SHAPING:
            notes.may_read_sizes |= any(isinstance(each, int) and each > 1 for each in given)
        else:
            notes.may_read_sizes |= bare not in _LEAVE_SIZES_ALONE

    def _on_meta(self, given: Any) -> Any:
        return "meta" if isinstance(given, torch.device) and given == self.stand_ins.device else given


def name_of(func: Any) -> str:
    """Of a function, or of the attribute that it reads."""
    return str(getattr(func.__self__, "__name__", "attribute") if func.__name__ == "__get__" else func.__name__)


def _flattened(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _flattened(list(value))
        else:
            yield value
