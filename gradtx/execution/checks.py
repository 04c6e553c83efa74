"""The check that stands between users' tensors and kernels that work on raw addresses, in plain Python.

`native_check.py` does the same in C++. This one serves small models, the interpreter and machines with no compiler.
"""

import bisect
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.tensors.memory import Span, address, is_addressed, origin, reach
from gradtx.tensors.sharding import is_dtensor, local
from gradtx.torch_internals import dispatch_keys, shard_spec


class Finding(IntEnum):
    """About the written tensors."""

    SAME = 0
    MOVED = 1  # Only an address differs.
    CHANGED = 2  # A tensor is of another kind, or its memory is gone.


class Check(ABC):
    """Remembers what kind each tensor of a step is, but holds none of them.

    A kind is a class, dispatch keys, dtype, device, shape and strides, and for a DTensor its placements too.

    Attributes:
        addresses: Of the written tensors, then of the gradients, then a flag for each gradient that is there, and a 1.
    """

    def __init__(self, written: Sequence[Tensor], parameters: int, nowhere: int) -> None:
        """The first `parameters` of `written` may have gradients. One that is None gets the address `nowhere`."""
        self.written_count, self.parameters, self.nowhere = len(written), parameters, nowhere
        self.addresses = array("q", [0] * (len(written) + 2 * parameters) + [1])
        self.starts: Sequence[int] = ()
        self.ends: Sequence[int] = ()
        for position, tensor in enumerate(written):
            self.remember(position, tensor)

    def guard(self, spans: Sequence[Span]) -> None:
        """Set the memory that no gradient may overlap. The spans are sorted and apart."""
        self.starts, self.ends = [each.start for each in spans], [each.end for each in spans]

    def overlaps(self, span: Span) -> bool:
        following = bisect.bisect_right(self.ends, span.start)
        return following < len(self.starts) and self.starts[following] < span.end

    @abstractmethod
    def remember(self, position: int, tensor: Tensor) -> None:
        """Take this tensor's kind for the right one. Gradients' positions follow those of the written tensors."""

    @abstractmethod
    def compare(self, written: list[Any], grads: list[Any]) -> tuple[Finding, list[int]]:
        """Write the addresses. Unless a written tensor differs, list the gradients that cannot be used as they are."""

    @abstractmethod
    def bump_versions(self, written: list[Tensor], pairs: Tensor) -> None:
        """See `StepTensors.bump_versions`."""


class _Known(NamedTuple):
    kind: tuple[object, ...]
    reach: int  # In bytes. It is 0 if the address says nothing.
    itemsize: int


class PythonCheck(Check):
    def __init__(self, written: Sequence[Tensor], parameters: int, nowhere: int) -> None:
        self._known: list[_Known | None] = [None] * (len(written) + parameters)
        self._last_starts = [0] * len(written)
        super().__init__(written, parameters, nowhere)

    def remember(self, position: int, tensor: Tensor) -> None:
        part = local(tensor)
        self._known[position] = _Known(_kind(tensor, part), reach(part) if is_addressed(part) else 0, part.itemsize)

    def compare(self, written: list[Any], grads: list[Any]) -> tuple[Finding, list[int]]:
        finding, odd, addresses = Finding.SAME, [], self.addresses
        for position, tensor in enumerate(written):
            span = self._find(position, tensor)
            if span is None:
                return Finding.CHANGED, []
            if span.start != self._last_starts[position]:
                finding, addresses[position] = Finding.MOVED, address(local(tensor)) if span.start else 0
                self._last_starts[position] = span.start
        for position, grad in enumerate(grads, self.written_count):
            addresses[position], addresses[position + self.parameters] = self.nowhere, grad is not None
            if grad is None:
                continue
            span = self._find(position, grad)
            if span is None or self.overlaps(span):
                odd.append(position - self.written_count)
            else:
                addresses[position] = address(local(grad)) if span.start else 0
        return finding, odd

    def bump_versions(self, written: list[Tensor], pairs: Tensor) -> None:
        changing = [written[position] for position, flag in pairs.tolist() if self.addresses[flag]]
        # A DTensor and its local part count their versions apart.
        torch.autograd.graph.increment_version([*changing, *map(local, filter(is_dtensor, changing))])

    def _find(self, position: int, tensor: Any) -> Span | None:
        known, part = self._known[position], local(tensor)
        if known is None or not isinstance(part, Tensor) or _kind(tensor, part) != known.kind:
            return None
        if not known.reach:
            return Span(0, 0)
        if part.untyped_storage().nbytes() < part.storage_offset() * known.itemsize + known.reach:
            return None
        start = origin(part) + address(part)
        return Span(start, start + known.reach)


def _kind(tensor: Any, part: Tensor) -> tuple[object, ...]:
    placed = None if part is tensor else shard_spec(tensor)
    strides = part.stride() if part.layout == torch.strided else None
    return type(part), dispatch_keys(part), part.dtype, part.device, part.shape, strides, placed
