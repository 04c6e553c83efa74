"""Finds the rules that make the host wait for a device. A graph cannot capture them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor

from gradtx.core.devices import can_capture
from gradtx.torch_internals import DispatchMode

# They read a solver's status on the host.
_SOLVERS = ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq", "linalg_pinv")
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Waits:
    """It watches each rule's first run, on a device that has graphs."""

    def __init__(self, device: torch.device) -> None:
        self._is_watching = can_capture(device)
        self._found: dict[Hashable, list[str]] = {}

    @contextmanager
    def watching(self, rule: Hashable) -> Iterator[None]:
        if not self._is_watching or rule in self._found:
            yield
            return
        with _Watcher() as watcher:
            yield
        self._found[rule] = watcher.waiting

    def why_not_captured(self, rule: Hashable, stage: str | None) -> str | None:
        if rule not in self._found:
            return f"a rule of {stage} has not run yet. Take steps until it has"
        return next((f"{stage} waits for the device, in {name}" for name in self._found[rule]), None)


class _Watcher(DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.waiting: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        tensors = [each for each in optree.tree_leaves(args) if isinstance(each, Tensor)]
        if not all(each.is_cpu for each in tensors):
            has_mask = any(each.dtype == torch.bool for each in tensors[1:])
            reads = has_mask if name == "index" else name in _SOLVERS or not _READING.isdisjoint(func.tags)
            if reads or (isinstance(result, Tensor) and result.is_cpu):
                self.waiting.append(name.lstrip("_"))
        return result
