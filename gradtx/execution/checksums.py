"""A checksum of each of some tensors, in one pass on their device.

It tells whether the user has changed a weight. A version counter would miss a change that is made through `.data`.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from gradtx import compiler
from gradtx.core import Entries, Output, each_tensor, stage
from gradtx.core.devices import HOST, kernel_language, read_later
from gradtx.core.numerics import element_index
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.memory import address, is_dense, nowhere
from gradtx.tensors.parameters import ParameterSet, StepTensors, TensorSpec, TrackedParam


@each_tensor(always=True, metrics=["checksum"])
def _checksum(state: Entries, grad: Tensor, param: Tensor) -> Output:
    if param.dtype == torch.float64:
        bits = param.view(torch.int64).int() + (param.view(torch.int64) >> 32).int() * 0x2C9277B5
    else:
        bits = param.view(torch.int32)
    mixed = bits + element_index(param).int() * 0x5F356495
    mixed = (mixed ^ (mixed >> 15)) * 0x2C9277B5
    # Their signs vary, so the sum stays far below where float64 would round.
    return Output(values={"checksum": (mixed ^ (mixed >> 13) << 5).double().sum()})


@cache
def _chain() -> ResolvedChain:
    return stage("checksum", _checksum)._resolved


class Checksums:
    """For tensors that keep their sizes and dtypes, on one device that has float64. None may be empty."""

    def __init__(self, tensors: Sequence[Tensor], may_compile: bool) -> None:
        self._device = device = tensors[0].device
        shapes = [(each.numel(),) for each in tensors]
        specs = (TensorSpec(at, tensors[at].dtype, shape, shape, (1,), device) for at, shape in enumerate(shapes))
        members = [
            TrackedParam(str(spec.position), (), 0, spec, spec.dtype, {}, None, offloaded_from=device) for spec in specs
        ]
        self._program = compiler.compile_step(
            _chain(),
            ParameterSet(tuple(members), {}, 1, device, None, is_partial=True),
            (),
            Collectives(None),
            None,
            why_no_kernels=None if may_compile and kernel_language(device) else "none are wanted",
            on_failure=lambda error: None,  # It only takes longer.
        )
        positions, (template,) = self._program.metric_positions(), _chain().stages[0].tensor_metrics.values()
        self._positions = [positions[template.replace("{}", member.name)] for member in members]

    def __call__(self, tensors: Sequence[Tensor]) -> Callable[[], list[float]]:
        """The function waits for the results."""
        flat = [
            each.as_strided((each.numel(),), (1,))
            if is_dense(each.shape, each.stride())
            else each.flatten().contiguous()
            for each in tensors
        ]
        count = len(flat)
        addresses = [*map(address, flat), *[address(nowhere(self._device))] * count, *[0] * count, 1]
        table = torch.tensor(addresses, dtype=torch.int64, device=HOST)
        # With no gradients nothing is written.
        given = StepTensors(flat, [None] * count, table, frozenset(), lambda pairs: None, lambda span: False)
        with self._program.prepare(given, []) as run:
            read = read_later(run())
        return cache(lambda: read()[self._positions].tolist())
