"""Steps copies of the weights on the host, in the place of offloaded parameters.

The copies last from step to step, so that only gradients need come down. A copy is used only while its parameter has
the checksum that it had when the two were last equal.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradtx.core.devices import HOST, has_float64
from gradtx.execution.checksums import Checksums
from gradtx.tensors import staging
from gradtx.tensors.memory import address, contiguous_strides, plain
from gradtx.tensors.parameters import OnDevice, ParameterSet, StepTensors, TrackedParam

Checksum = tuple[Callable[[], list[float]], int]  # A function that gives several, and a position among them.


class HostCopies:
    """Of one optimizer's parameters, by name."""

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        self.checksums: dict[str, Checksum] = {}
        self.pool: staging.Pool | None = None
        self._parameters: ParameterSet | None = None

    @torch.inference_mode(False)
    def make_room(self, parameters: ParameterSet) -> None:
        """Before a step, for all of its parameters."""
        if parameters is self._parameters:
            return
        members, before = _offloaded(parameters), self._parameters
        specs = {each.name: each.param for each in members}
        # The same bytes are other weights if they lie in another order.
        old = {each.name: each.param for each in _offloaded(before)} if before else {}
        for name in [name for name in self.weights if old[name][1:] != (specs[name][1:] if name in specs else None)]:
            del self.weights[name]
            self.checksums.pop(name, None)
        if members:
            stored = (spec for each in members for spec in (each.param, *(own for own, _ in each.slots.values())))
            needed = sum(math.prod(each.local_shape) * each.dtype.itemsize for each in stored)
            with staging.host_memory(needed + staging.pool_bytes()):
                pool = self.pool or staging.Pool(members[0].param.device)
                self.weights |= {
                    name: torch.empty(spec.local_shape, dtype=spec.dtype, device=HOST)
                    for name, spec in specs.items()
                    if name not in self.weights
                }
                self.pool = pool
        self._parameters = parameters


class Offloader:
    """For one `Stepper`."""

    def __init__(self, copies: HostCopies, may_compile: bool) -> None:
        self._copies, self._may_compile = copies, may_compile
        self._parameters: ParameterSet | None = None
        self._on_host: ParameterSet | None = None
        # The positions of those that have had a sparse gradient. Its rows are picked on the host, before any kernel.
        self._sparse: set[int] = set()
        self._checksums: list[tuple[list[TrackedParam], Checksums]] = []

    def on_host(self, parameters: ParameterSet, tensors: StepTensors) -> tuple[ParameterSet, StepTensors]:
        """The same step with the copies, which are brought up to date, in the parameters' places."""
        if parameters.fallback_reason:
            raise ValueError(f"offload=True cannot step these parameters, because {parameters.fallback_reason}.")
        members, copies = _offloaded(parameters), self._copies.weights
        weights = {each.param.position: plain(tensors.written[each.param.position]).detach() for each in members}
        sparse = weights.keys() & tensors.sparse
        if parameters is not self._parameters and parameters != self._parameters:
            self._checksums, self._sparse, self._on_host = self._checksums_of(members, weights), set(), None
        if self._on_host is None or not sparse <= self._sparse:
            self._sparse |= sparse
            tracked = [_hosted(each, each.param.position in self._sparse) for each in parameters.tracked]
            self._on_host = dataclasses.replace(parameters, tracked=tuple(tracked))
        self._parameters = parameters
        self._refresh(members, weights)
        written, grads, addresses = list(tensors.written), list(tensors.grads), tensors.addresses.tolist()
        for member in members:
            at, grad = member.param.position, grads[member.param.position]
            written[at], addresses[at] = copies[member.name], address(copies[member.name])
            if grad is not None:
                grad = grad if grad.is_sparse else plain(grad).detach()
                if at in self._sparse:
                    grad = grad.to(HOST) if grad.is_sparse else grad.to(HOST).contiguous()
                grads[at] = grad
                # No kernel on the host may be left with an address on the device.
                addresses[parameters.gradient_position(member)] = address(grad) if _is_readable(grad) else 0
        return self._on_host, tensors._replace(
            written=written,
            grads=grads,
            addresses=tensors.addresses.new_tensor(addresses),
            odd_strides=tensors.odd_strides - weights.keys(),
            on_device=OnDevice(weights, grads, self._pool),
        )

    @contextmanager
    def writing(self, tensors: OnDevice) -> Iterator[None]:
        """If the step fails, the copies count as stale."""
        assert self._parameters is not None
        tracked, copies = self._parameters.tracked, self._copies
        for position in tensors.weights:
            copies.checksums.pop(tracked[position].name, None)
        try:
            yield
            pieces = staging.whole_pieces((each, tensors.weights[each]) for each in self._sparse)
            self._pool.upload(pieces, lambda position: copies.weights[tracked[position].name])
        finally:
            self._pool.join()
        copies.checksums |= self._measured(tensors.weights)

    @property
    def _pool(self) -> staging.Pool:
        assert self._copies.pool is not None
        return self._copies.pool

    def _refresh(self, members: list[TrackedParam], weights: dict[int, Tensor]) -> None:
        copies, now = self._copies, self._measured(weights)

        def is_current(name: str) -> bool:
            if name not in now or name not in copies.checksums:
                return False
            first, second = (read()[at] for read, at in (now[name], copies.checksums[name]))
            return first == second

        stale = {each.param.position: each.name for each in members if not is_current(each.name)}
        for name in stale.values():
            copies.checksums.pop(name, None)
        pieces = staging.whole_pieces((position, weights[position]) for position in stale)
        self._pool.download(pieces, lambda position: copies.weights[stale[position]])
        copies.checksums |= now

    def _measured(self, weights: dict[int, Tensor]) -> dict[str, Checksum]:
        found: dict[str, Checksum] = {}
        for members, checksums in self._checksums:
            read = checksums([weights[each.param.position] for each in members])
            found |= {each.name: (read, at) for at, each in enumerate(members)}
        return found

    def _checksums_of(
        self, members: list[TrackedParam], weights: dict[int, Tensor]
    ) -> list[tuple[list[TrackedParam], Checksums]]:
        """A device with no float64 can take none, so its weights come down at every step."""
        by_device = defaultdict(list)
        for member in members:
            if has_float64(member.param.device) and 0 not in member.param.local_shape:
                by_device[member.param.device].append(member)
        return [
            (own, Checksums([weights[each.param.position] for each in own], self._may_compile))
            for own in by_device.values()
        ]


def _offloaded(parameters: ParameterSet) -> list[TrackedParam]:
    return [each for each in parameters.tracked if each.offloaded_from]


def _hosted(member: TrackedParam, has_gradient_on_host: bool) -> TrackedParam:
    if not member.offloaded_from:
        return member
    copy = member.param._replace(strides=contiguous_strides(member.param.local_shape), device=HOST)
    return member._replace(param=copy, offloaded_from=None if has_gradient_on_host else member.offloaded_from)


def _is_readable(grad: Tensor) -> bool:
    return grad.is_cpu and not grad.is_sparse
