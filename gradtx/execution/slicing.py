"""Runs element-wise operations on large tensors a slice at a time, so that what lies between them stays in cache."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.tensors.allocating import Recycler
from gradtx.tensors.memory import Strides

SLICE = 1 << 18  # Elements.
_MOST_REPEATED = 4  # Operations that a reduction runs once more, before their result is stored instead.


@dataclass(eq=False)
class Term:
    """A large tensor: either its `stored` elements, or an operation on other terms that takes `out=`."""

    shape: torch.Size
    strides: Strides  # Dense ones, which it gets if it is computed.
    dtype: torch.dtype
    operation: Callable[..., object] | None = None
    args: Sequence[Any] = ()
    may_overwrite: bool = False  # Whether `out` may be one of the operands.
    stored: Tensor | None = None
    has_run: bool = False
    number: int = field(default_factory=itertools.count().__next__)

    @classmethod
    def of(cls, tensor: Tensor) -> "Term":
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        return cls(tensor.shape, strides, tensor.dtype, stored=tensor)

    @property
    def operands(self) -> list["Term"]:
        return [each for each in self.args if isinstance(each, Term)]


class Store(NamedTuple):
    write: Callable[[Tensor, Tensor], object]  # Such as `Tensor.copy_`.
    target: Tensor
    term: Term


class Slicer:
    def __init__(self) -> None:
        self._recycler = Recycler(is_reclaimable=True)
        # Allocating for each slice would make malloc return the memory to the system, again and again.
        self._scratch: dict[torch.dtype, list[Tensor]] = defaultdict(list)

    def computed(self, term: Term) -> Tensor:
        """In memory of its own."""
        tensor = self._recycler.empty(term.shape, term.strides, term.dtype, torch.device("cpu"))
        self.write([Store(Tensor.copy_, tensor, term)])
        return tensor

    def stored(self, term: Term) -> Tensor:
        """The term keeps the tensor, so nothing may write into it."""
        if term.stored is None:
            term.stored, term.args = self.computed(term), ()
        return term.stored

    def reduced(self, term: Term, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """For a reduction that can be applied to its own results."""
        repeated = [each for each in _in_order([term]) if each.has_run and each.stored is None]
        if len(repeated) > _MOST_REPEATED:
            self.stored(repeated[-1])
        return reduce(torch.stack([reduce(piece) for (piece,) in self._slices([term])]))

    def write(self, stores: Sequence[Store]) -> None:
        """A target may be one of the terms' operands: each slice is computed in full before any of it is written."""
        for pieces in self._slices([each.term for each in stores] + [Term.of(each.target) for each in stores]):
            for store, value, target in zip(stores, pieces, pieces[len(stores) :], strict=False):
                store.write(target, value)

    def _slices(self, wanted: list[Term]) -> Iterator[list[Tensor]]:
        order, shape = _in_order(wanted), tuple(wanted[0].shape)
        tensors = {each: each.stored for each in order if each.stored is not None}
        if all(each.is_contiguous() for each in tensors.values()):
            tensors, shape = {term: each.view(-1) for term, each in tensors.items()}, (math.prod(shape),)
        rows = min(shape[0], max(1, SLICE // math.prod(shape[1:])))
        pending = [each for each in order if each.stored is None]
        buffers = self._buffers(pending, wanted, (rows, *shape[1:]))
        for start in range(0, shape[0], rows):
            if (left := shape[0] - start) < rows:
                buffers = {term: each[:left] for term, each in buffers.items()}
            values = buffers | {term: each[start : start + rows] for term, each in tensors.items()}
            for term in pending:
                assert term.operation is not None
                term.operation(*[values[each] if type(each) is Term else each for each in term.args], out=values[term])
                term.has_run = True
            yield [values[term] for term in wanted]

    def _buffers(self, pending: list[Term], wanted: list[Term], shape: tuple[int, ...]) -> dict[Term, Tensor]:
        """A term takes over the buffer of one that is no longer needed."""
        last_users = {operand: term for term in pending for operand in term.operands} | dict.fromkeys(wanted)
        buffers: dict[Term, Tensor] = {}
        free: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        taken: dict[torch.dtype, int] = defaultdict(int)
        for term in pending:
            ending = [each for each in dict.fromkeys(term.operands) if last_users[each] is term and each in buffers]
            for operand in ending if term.may_overwrite else ():
                free[operand.dtype].append(buffers[operand])
            if not free[term.dtype]:
                free[term.dtype].append(self._buffer(term.dtype, taken[term.dtype], shape))
                taken[term.dtype] += 1
            buffers[term] = free[term.dtype].pop()
            for operand in () if term.may_overwrite else ending:
                free[operand.dtype].append(buffers[operand])
        return buffers

    def _buffer(self, dtype: torch.dtype, position: int, shape: tuple[int, ...]) -> Tensor:
        size, kept = math.prod(shape), self._scratch[dtype]
        if size > SLICE:  # One very long row.
            return torch.empty(shape, dtype=dtype, device="cpu")
        while position >= len(kept):
            kept.append(torch.empty(SLICE, dtype=dtype, device="cpu"))
        return kept[position][:size].view(shape)


def _in_order(wanted: list[Term]) -> list[Term]:
    """All that they need, each after its operands."""
    found, waiting = set(wanted), list(wanted)
    while waiting:
        new = set(waiting.pop().operands) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda each: each.number)
