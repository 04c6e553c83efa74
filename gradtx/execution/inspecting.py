"""Passes a step's tensors through the check, and looks closely at those that it does not know."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradtx.core.devices import traits
from gradtx.core.tree import check_match
from gradtx.execution.checks import Check, Finding, PythonCheck
from gradtx.execution.native_check import NativeCheck, Walker, load_walker, start_loading
from gradtx.tensors import memory
from gradtx.tensors.parameters import ParameterSet, StepTensors, TrackedParam
from gradtx.tensors.sharding import is_dtensor, local, on_mesh_device
from gradtx.torch_internals import sparse_parts

# Building the native check takes seconds, once for each machine. Fewer tensors would never win them back.
NATIVE_FROM = 64


def expect(tensors: int) -> None:
    """Say early that at least so many tensors will be inspected."""
    if tensors >= NATIVE_FROM:
        start_loading()


class Inspector:
    """Serves while the written tensors keep their kinds, and none comes to share memory with another."""

    def __init__(
        self, parameters: ParameterSet, written: Sequence[Tensor], may_compile: bool, is_in_place: bool = True
    ) -> None:
        """Unless the step `is_in_place`, it writes only fresh tensors, so the others may share memory."""
        self.parameters, self._is_in_place = parameters, is_in_place
        nowhere = memory.address(memory.nowhere(parameters.device)) if _fits(parameters) else 0
        self._arguments = len(parameters.tracked), nowhere
        has_addresses = _fits(parameters) and all(traits(each).pointers == "addresses" for each in parameters.devices)
        self._wants_native = may_compile and has_addresses and len(written) >= NATIVE_FROM
        # The first step does not wait for the native check to be built. The second does.
        self._awaits_native = self._wants_native and not start_loading().done()
        self._start_checking(written, self._wants_native and not self._awaits_native)

    @property
    def why_slow(self) -> str | None:
        return walker if self._wants_native and isinstance(walker := load_walker(), str) else None

    def _start_checking(self, written: Sequence[Tensor], natively: bool) -> None:
        walker, arguments = load_walker() if natively else None, (written, *self._arguments)
        self._check: Check = NativeCheck(walker, *arguments) if isinstance(walker, Walker) else PythonCheck(*arguments)
        self._addresses = torch.frombuffer(self._check.addresses, dtype=torch.int64)
        self._odd_strides: set[int] = set()
        self._is_guarded = False

    def inspect(self, written: list[Any], grads: list[Any]) -> StepTensors | None:
        """The step's tensors, or None if the parameter set no longer describes them. `grads` may be changed."""
        was_guarded, self._is_guarded = self._is_guarded, False
        finding, odd = self._check.compare(written, grads)
        # Tensors that shared memory may have moved apart.
        if finding == Finding.CHANGED or (finding == Finding.MOVED and was_guarded and self.parameters.fallback_reason):
            return None
        if self._awaits_native and was_guarded:
            self._start_checking(written, natively=True)
            self._awaits_native = False
            return self.inspect(written, grads)
        if self._is_in_place and (finding == Finding.MOVED or not was_guarded):
            spans, sharing = _find_sharing(written)
            if sharing and _fits(self.parameters):
                return None
            self._check.guard(spans)
            _, odd = self._check.compare(written, grads)
        self._is_guarded = True
        odd_strides, sparse = set(), []
        for position in odd:
            member, given = self.parameters.tracked[position], grads[position]
            grad = grads[position] = self._usable(member, written[position], given)
            if grad.dtype.to_real() != member.grad_dtype:
                return None
            if grad.is_sparse:
                sparse.append(position)
                continue
            part = memory.plain(grad)
            is_alike = memory.same_order(part.shape, part.stride(), member.param.strides)
            if grad is given:
                self._remember(member, grad, is_alike)
            elif not is_alike:
                odd_strides.add(position)
            if memory.is_addressed(part):
                self._check.addresses[self.parameters.gradient_position(member)] = memory.address(part)
        bump_versions = partial(self._check.bump_versions, written)
        misfits = frozenset(odd_strides | self._odd_strides)
        return StepTensors(written, grads, self._addresses, misfits, bump_versions, self._check.overlaps, tuple(sparse))

    def _remember(self, member: TrackedParam, grad: Tensor, is_alike: bool) -> None:
        # Listing a gradient in vain costs a second look, so that is the side to be on if this is interrupted.
        self._odd_strides.add(member.param.position)
        self._check.remember(self.parameters.gradient_position(member), grad)
        if is_alike:
            self._odd_strides.remove(member.param.position)

    def _usable(self, member: TrackedParam, param: Any, grad: Any) -> Tensor:
        """`grad` itself if its memory can be read as it is, or it is sparse by rows, and otherwise a local copy."""
        check_match(member.name, param, grad, "The gradient")
        if is_dtensor(param) != is_dtensor(grad) or (memory.is_wrapper(grad) and not memory.is_wrapper(param)):
            raise TypeError(f"The gradient of {member.name!r} is a {type(grad).__name__}, unlike its parameter.")
        memory.require_memory(grad, f"The gradient of {member.name!r}")
        part = local(grad)
        if is_dtensor(grad):
            if grad.placements != param.placements or grad.device_mesh != param.device_mesh:
                part = local(on_mesh_device(grad).redistribute(param.device_mesh, param.placements)).to(param.device)
            if hasattr(part, "wait"):  # A collective's result has no values of its own until then.
                part = part.wait()
            check_match(member.name, local(param), part, "This rank's gradient")
            if memory.is_wrapper(part) and not memory.is_wrapper(local(param)):
                raise TypeError(f"The shard of the gradient of {member.name!r} is a {type(part).__name__}.")
        if part.layout != torch.strided:
            _require_sparse_memory(part, member.name)
            if not is_dtensor(grad) and _is_sparse_by_rows(part) and _fits(self.parameters):
                return part
            part = part.to_dense()
        part = memory.materialized(part)
        if memory.is_addressed(part) and self._check.overlaps(memory.span(part)):
            part = part.clone()
        return grad if part is local(grad) else part


def fallback_reason(parameters: ParameterSet, written: Sequence[Tensor]) -> str | None:
    """Why kernels cannot work on these tensors. Tensors that nothing could write are refused."""
    parts = list(map(local, written))
    for position, part in enumerate(parts):
        if memory.is_freed(part) or (not memory.is_wrapper(part) and memory.repeats_elements(part)):
            cause = "its storage was freed or shrunk" if memory.is_freed(part) else "it is expanded"
            raise ValueError(f"There is no memory of its own to update in {parameters.describe(position)}: {cause}.")
        if memory.is_lazy(part):
            raise ValueError(f"There is a conjugate or negative view in {parameters.describe(position)}. Clone it.")
    if any(map(memory.is_wrapper, parts)):
        return "a parameter is a tensor subclass with no memory of its own"
    if sharing := _find_sharing(written)[1]:
        return f"{' and '.join(map(parameters.describe, sharing[:2]))} share memory"
    return None


def _find_sharing(written: Sequence[Tensor]) -> tuple[list[memory.Span], list[int]]:
    """The memory that the tensors reach over, and the positions of some that share bytes, if any do."""
    parts = list(map(local, written))
    stretches = memory.merge_spans(parts)
    crowded = (positions for _, positions in stretches if len(positions) > 1)
    sharing = next((positions for positions in crowded if memory.share_memory([parts[each] for each in positions])), [])
    return [span for span, _ in stretches], sorted(sharing)


def _fits(parameters: ParameterSet) -> bool:
    """Whether a plan may be given these tensors."""
    return parameters.fallback_reason is None and all(
        traits(each).pointers for each in (parameters.device, *parameters.devices)
    )


def _is_sparse_by_rows(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1 < grad.ndim and not grad.is_complex() and grad.numel() > 0


def _require_sparse_memory(grad: Tensor, name: str) -> None:
    for part in sparse_parts(grad) if grad.is_sparse else (grad.values(),):
        memory.require_memory(part, f"The gradient of {name!r}")
