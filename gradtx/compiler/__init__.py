"""Turns any chain into a few multi-tensor kernels. It knows no transform by name, and this module is its only door."""

from collections.abc import Sequence

import torch

from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.planning.planner import plan
from gradtx.compiler.runtime.backend import BackendError
from gradtx.compiler.runtime.runner import Runner
from gradtx.compiler.runtime.workspace import geometry_of
from gradtx.compiler.tracing.row_use import RowUse
from gradtx.compiler.tracing.tracer import rows_needed, trace, whole_tensor_stages
from gradtx.core.engine import AllReduce
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import ParameterSet

__all__ = ["BackendError", "RowUse", "Unfusable", "compile_step", "rows_needed", "whole_tensor_stages"]


def compile_step(
    resolved: ResolvedChain,
    parameters: ParameterSet,
    inputs: Sequence[str],
    collectives: Collectives,
    all_reduce_totals: AllReduce | None,
    *,
    why_no_kernels: str | None,
) -> Runner:
    """A program for one step. With `why_no_kernels`, its plan runs on the torch back end.

    Raises:
        Unfusable: The parameters are beyond the compiler. A rule never is: it runs through torch.
        BackendError: Native kernels could not be built, or failed their self-test.
    """
    if not why_no_kernels:
        building.check_device(parameters.device)
    planned = plan(
        trace(resolved, parameters, parameters.members, inputs, all_reduce_totals), collectives.replica_group
    )
    geometry = geometry_of(planned.step, parameters.group_count)
    with torch.inference_mode(False), torch.no_grad():
        backend = (
            TorchBackend(why_no_kernels) if why_no_kernels else building.build(planned, geometry, parameters.device)
        )
        return Runner(planned, geometry, backend, parameters, collectives)
