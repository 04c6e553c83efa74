"""Turns any chain into a few multi-tensor kernels. It knows no transform by name, and this module is its only door."""

from collections.abc import Callable, Sequence

import torch

from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.planning.planner import plan
from gradtx.compiler.runtime.backend import BackendError
from gradtx.compiler.runtime.lockstep import Lockstep
from gradtx.compiler.runtime.runner import Runner
from gradtx.compiler.runtime.workspace import geometry_of
from gradtx.compiler.tracing.row_use import RowUse
from gradtx.compiler.tracing.tracer import rows_needed, trace, whole_tensor_stages
from gradtx.core import devices, progress
from gradtx.core.engine import AllReduce
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import ParameterSet

__all__ = ["BackendError", "RowUse", "Unfusable", "compile_step", "rows_needed", "whole_tensor_stages"]


@progress.showing("compiling the step")
def compile_step(
    resolved: ResolvedChain,
    parameters: ParameterSet,
    inputs: Sequence[str],
    collectives: Collectives,
    all_reduce_totals: AllReduce | None,
    *,
    why_no_kernels: str | None,
    on_failure: Callable[[BackendError], None],
) -> Lockstep:
    """A program for one step, with a plan for each device.

    With `why_no_kernels`, the plans run on the torch back end. So does one whose kernels cannot be built, or fail their
    self-test, unless `on_failure` raises.

    Raises:
        Unfusable: The parameters are beyond the compiler. A rule never is: it runs through torch.
    """
    joins_totals, runners = bool(all_reduce_totals) or len(parameters.devices) > 1, []
    for device in parameters.devices:
        own = parameters.on(device)
        planned = plan(trace(resolved, own, own.members, inputs, joins_totals), collectives.replica_group)
        geometry = geometry_of(planned.step, parameters.group_count)
        with torch.inference_mode(False), torch.no_grad(), devices.current(device):
            try:
                backend = TorchBackend(why_no_kernels) if why_no_kernels else building.build(planned, geometry, device)
            except BackendError as error:
                on_failure(error)
                backend = TorchBackend(str(error))
            runners.append(Runner(planned, geometry, backend, own, collectives))
    return Lockstep(runners, parameters, all_reduce_totals)
