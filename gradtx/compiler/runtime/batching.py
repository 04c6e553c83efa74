"""Runs a rule that was written for one tensor on a batch of equal ones, with `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from gradtx.compiler.runtime.vmapping import Watcher, loops_allowed
from gradtx.torch_internals import version

Argument: TypeAlias = Tensor | Sequence[Tensor]  # The same for all members, or one for each.
Function: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


def run_stacked(function: Function, arguments: list[Argument]) -> list[Sequence[Tensor]]:
    """For a function that takes a leading dimension itself."""
    outputs = function([each if isinstance(each, Tensor) else _stacked(each) for each in arguments])
    return [each.contiguous().unbind() for each in outputs]


class Batcher:
    def __init__(self) -> None:
        self.why_not: str | None = None
        self._has_right_dtypes = False

    def run(self, function: Function, arguments: list[Argument], count: int) -> list[Sequence[Tensor]]:
        """Each of the function's outputs, for each member."""
        differs = count > 1 and not all(isinstance(each, Tensor) for each in arguments)
        if differs and self.why_not is None and (outputs := self._together(function, arguments)) is not None:
            return outputs
        results = [
            function([each if isinstance(each, Tensor) else each[member] for each in arguments])
            for member in range(count)
        ]
        return list(zip(*results, strict=True))

    def _together(self, function: Function, arguments: list[Argument]) -> list[Sequence[Tensor]] | None:
        """None if anything goes wrong. One at a time, the members then show whether the fault is real."""
        stacked = [each if isinstance(each, Tensor) else _stacked(each) for each in arguments]
        dims = [None if isinstance(each, Tensor) else 0 for each in arguments]
        versions, watcher, outputs = _versions(stacked), Watcher(), []

        def watched(*tensors: Tensor) -> list[Tensor]:
            with watcher:
                return function(list(tensors))

        try:
            with loops_allowed():
                outputs = torch.vmap(watched, tuple(dims))(*stacked)
        except Exception as error:
            if _versions(stacked) != versions:  # The rule wrote into an argument, so it cannot be run again.
                raise
            watcher.note(error)
        if watcher.failure is None and self._keeps_dtypes(function, arguments, outputs):
            return [each.contiguous().unbind() for each in outputs]
        if watcher.failure is None:
            self.why_not = "vmap gives its results another dtype"
            return None
        if not issubclass(watcher.failure, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            self.why_not = watcher.message
        return None

    def _keeps_dtypes(self, function: Function, arguments: list[Argument], outputs: list[Tensor]) -> bool:
        """A float64 scalar leaves a float32 matrix as it is, but a batch of such scalars may widen it."""
        if not self._has_right_dtypes and any(each.dtype == torch.float64 and each.ndim > 1 for each in outputs):
            alone = function([each if isinstance(each, Tensor) else each[0] for each in arguments])
            self._has_right_dtypes = [each.dtype for each in alone] == [each.dtype for each in outputs]
            return self._has_right_dtypes
        return True


def _versions(tensors: list[Tensor]) -> list[int]:
    return [version(each) for each in tensors if not each.is_inference()]


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """With no copy if they already lie side by side."""
    first, last = tensors[0], tensors[-1]
    if first.untyped_storage() is last.untyped_storage() and all(
        each.data_ptr() == first.data_ptr() + position * first.nbytes and each.is_contiguous()
        for position, each in enumerate(tensors)
    ):
        return first.as_strided((len(tensors), *first.shape), (first.numel(), *first.stride()))
    return torch.stack(list(tensors))
