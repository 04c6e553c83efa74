"""Reads each step's gradients, and looks closely only when they are of another kind than last time."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradtx.compiler.runtime.operands import Gradients, is_lazy, is_wrapper, materialized, plain
from gradtx.compiler.tracing.families import Member
from gradtx.core.tree import check_match
from gradtx.tensors.guards import KindGuard
from gradtx.tensors.sharding import is_dtensor, local

_KIND = operator.attrgetter("__class__", "dtype", "shape", "device", "layout")


class GradientReader:
    def __init__(self, members: list[Member], on_new_dtype: Callable[[], None]) -> None:
        self._members, self._on_new_dtype = members, on_new_dtype
        self._params = [member.param for member in members]
        self._kinds = [_plain_kind(member) for member in members]
        self._present: list[bool] = []
        self._guard: KindGuard | None = None

    def read(self) -> Gradients:
        """None of the gradients is ever written."""
        grads = [param.grad for param in self._params]
        present = [grad is not None for grad in grads]
        is_repeated, self._present = present == self._present, present
        if is_repeated and self._guard and self._guard.holds(list(itertools.compress(grads, present))):
            return Gradients(grads, self._guard)
        self._guard, are_plain = None, True
        dtypes = [member.grad_dtype for member in self._members]
        try:
            for position, grad in enumerate(grads):
                if grad is not None and (_KIND(grad) != self._kinds[position] or is_lazy(grad)):
                    grads[position], are_plain = self._converted(position, grad), False
        finally:
            # Even if a later gradient was refused, or a kernel for the old dtype could be used again.
            if dtypes != [member.grad_dtype for member in self._members]:
                self._on_new_dtype()
        # A guard costs more to build than it saves once, so gradients that come and go on every step get none.
        if are_plain and is_repeated:
            self._guard = KindGuard([grad for grad in grads if grad is not None])
        return Gradients(grads, self._guard or object())

    def _converted(self, position: int, grad: Any) -> Tensor:
        member = self._members[position]
        param: Any = member.param
        check_match(member.name, param, grad, "The gradient")
        if is_dtensor(param) != is_dtensor(grad) or (is_wrapper(grad) and not is_wrapper(param)):
            raise TypeError(f"The gradient of {member.name!r} is a {type(grad).__name__}, unlike its parameter.")
        if is_dtensor(grad):
            if grad.placements != param.placements or grad.device_mesh != param.device_mesh:
                grad = grad.redistribute(param.device_mesh, param.placements)
            grad = local(grad)
            if hasattr(grad, "wait"):  # A collective's result has no values of its own until then.
                grad = grad.wait()
            check_match(member.name, local(param), grad, "This rank's gradient")
        if grad.dtype != member.grad_dtype:
            member.grad_dtype = grad.dtype
            self._kinds[position] = _plain_kind(member)
        return materialized(plain(grad))


def _plain_kind(member: Member) -> object:
    """The kind of gradient that needs no conversion, if there is one."""
    if is_dtensor(member.param) or member.param.is_complex():
        return None
    return Tensor, member.grad_dtype, member.param.shape, member.param.device, torch.strided
