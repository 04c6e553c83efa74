"""Runs a rule on a large tensor some rows at a time, so that its temporaries stay in the processor's cache."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gradtx.core import totals
from gradtx.core.invocation import Invocation, Result
from gradtx.core.rules import Entries
from gradtx.tensors.allocating import Recycler
from gradtx.tensors.memory import contiguous_strides

SLICE = 1 << 18  # Elements.


def can_slice(invocation: Invocation) -> bool:
    """For a rule that treats each element alone. A codec's noise depends on positions."""
    shape = invocation.tensors[0].shape
    given = (*invocation.state.values(), *invocation.keywords.values())
    are_alike = all(each.shape in ((), shape) for each in given if isinstance(each, Tensor))
    return are_alike and not (invocation.coding.codec or invocation.watched) and _rows(shape) < shape[0]


def run_sliced(invocation: Invocation, recycler: Recycler) -> Result:
    grad = invocation.tensors[0]
    rows, whole = _rows(grad.shape), None
    parts: dict[tuple[str, str], list[Tensor]] = {}
    for start in range(0, len(grad), rows):
        sliced, sources = _sliced(invocation, slice(start, start + rows))
        result = sliced.run()
        if whole is None:
            whole, targets = result, Entries()
            for key, piece in _pieces(result).items():
                if (full := sources.get(id(piece))) is None:  # It is new, and no argument that was handed on.
                    full = targets[key] = recycler.empty(
                        grad.shape, contiguous_strides(grad.shape), piece.dtype, grad.device
                    )
                whole = _with_piece(whole, key, full)
        pieces = _pieces(result)
        for key, target in targets.items():
            target[start : start + rows] = pieces[key]
        for name in result.parts.keys() - result.scalar_totals.keys():
            for part, value in result.parts[name].items():
                parts.setdefault((name, part), []).append(value)
    assert whole is not None
    for (name, part), values in parts.items():
        stacked = torch.stack(values)
        whole.parts[name][part] = stacked.sum() if totals.operation(part) == "sum" else stacked.amax()
    return whole


def _rows(shape: torch.Size) -> int:
    return max(1, SLICE // shape[1:].numel())


def _sliced(invocation: Invocation, rows: slice) -> tuple[Invocation, dict[int, Tensor]]:
    """With the whole tensor of each slice, by the slice's `id`."""
    sources = {}

    def cut(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        sources[id(piece := value[rows])] = value
        return piece

    state, keywords = ({key: cut(each) for key, each in own.items()} for own in (invocation.state, invocation.keywords))
    tensors = tuple(map(cut, invocation.tensors))
    return dataclasses.replace(invocation, state=state, tensors=tensors, keywords=keywords), sources


def _pieces(result: Result) -> Entries:
    """The tensors that have elements, by `<field>` or `<field>.<name>`."""
    named = {f"{field}.{name}": each for field in ("state", "offers") for name, each in getattr(result, field).items()}
    found = named | {"update": result.update, "open": result.open}
    return {key: each for key, each in found.items() if each is not None and each.ndim}


def _with_piece(result: Result, key: str, tensor: Tensor) -> Result:
    field, _, name = key.partition(".")
    change: dict[str, Any] = {field: getattr(result, field) | {name: tensor} if name else tensor}
    return dataclasses.replace(result, **change)
