"""Lets the interpreter know the gates that depend only on counts, without waiting for the device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx.core.devices import traits
from gradtx.tensors import counts
from gradtx.torch_internals import version

_ARITHMETIC = """add radd sub rsub mul rmul mod remainder floordiv floor_divide neg eq ne lt le gt ge and or invert
bitwise_and bitwise_or bitwise_not clamp where to"""
_REPEATED = frozenset(_ARITHMETIC.split())


def counts_among(entries: Iterable[Tensor]) -> list[list[Tensor]]:
    """Those on accelerators, for each device and dtype."""
    found = defaultdict(list)
    for entry in entries:
        if counts.is_count(entry.dtype, entry.shape) and traits(entry.device).is_accelerator:
            found[entry.device, entry.dtype].append(entry)
    return list(found.values())


class Foresight(TorchFunctionMode):
    """Repeats on the host whatever arithmetic is done on counts alone."""

    def __init__(self, followed: list[list[Tensor]]) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, int, Tensor]] = {}  # Holding a tensor keeps its id its own.
        for alike in followed:
            for count, value in zip(alike, counts.on_host(alike), strict=True):
                self._note(count, value)

    def value(self, tensor: Tensor) -> Tensor | None:
        _, was, value = self._known.get(id(tensor), (None, None, None))
        return value if value is not None and was == version(tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").strip("_")
        if name not in _REPEATED or not isinstance(result, Tensor) or not counts.is_count(result.dtype, result.shape):
            return result
        given = (*args, *(kwargs or {}).values())
        values = {id(each): self.value(each) for each in given if isinstance(each, Tensor)}
        known = [each for each in values.values() if each is not None]
        if id(result) in values:  # It has worked in place, or had nothing to do.
            return result
        if name == "to" and (value := values[id(args[0])]) is not None:
            self._note(result, value.to(result.dtype))
        elif len(known) == len(values) and name != "to":
            on_host = {key: values.get(id(each), each) for key, each in (kwargs or {}).items()}
            self._note(result, func(*(values.get(id(each), each) for each in args), **on_host))
        elif name == "and" and result.dtype == torch.bool and not all(known):
            self._note(result, torch.zeros_like(known[0]))
        return result

    def _note(self, tensor: Tensor, value: Tensor) -> None:
        if not tensor.is_inference():
            self._known[id(tensor)] = tensor, version(tensor), value
