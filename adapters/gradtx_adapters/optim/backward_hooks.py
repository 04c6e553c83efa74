"""Hooks that report each gradient as it arrives, and what can be known there of the backward pass that brings it."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy as is_uninitialized
from torch.utils.hooks import RemovableHandle

from gradtx.torch_internals import accumulation_hooks


class Hooks:
    """They hold the method that they call weakly, and go when its object does."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        self.is_displaced = False
        self._hook = _Hook(weakref.WeakMethod(method), weakref.ref(self))
        self._handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles)

    def attach(self, params: Iterable[Tensor]) -> None:
        """To those that have none yet. The hooks of an older optimizer would take the gradients away, so they go."""
        for param in params:
            known = self._handles.get(id(param))
            if (known and known.hooks_dict_ref()) or not param.requires_grad or is_uninitialized(param):
                continue
            self._handles[id(param)] = param.register_post_accumulate_grad_hook(self._hook)
            for other in accumulation_hooks(param):
                if isinstance(other, _Hook) and other is not self._hook and (older := other.hooks()):
                    older.is_displaced = True
                    _remove(older._handles)


class _Hook:
    def __init__(self, method: "weakref.WeakMethod[Callable[[Tensor], None]]", hooks: "weakref.ref[Hooks]") -> None:
        self.method, self.hooks = method, hooks

    def __call__(self, param: Tensor) -> None:
        if method := self.method():
            method(param)


def _remove(handles: dict[int, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()


def has_hook(param: Tensor) -> bool:
    return any(isinstance(hook, _Hook) for hook in accumulation_hooks(param))


def is_in_nested_backward() -> bool:
    """Whether a function's `backward` has started the pass that is calling, as a reentrant checkpoint does."""
    frame, has_started = inspect.currentframe(), False
    while frame:
        has_started |= frame.f_globals is vars(torch.autograd)
        if has_started and frame.f_globals is vars(torch.autograd.function):
            return True
        frame = frame.f_back
    return False


def count_reentrant_checkpoints(loss: Tensor) -> int:
    """The other kind of checkpoint leaves no node in the graph."""
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    custom = (node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction))
    return sum("Checkpoint" in type(node).__name__ for node in custom)
