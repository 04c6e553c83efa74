"""Turns any chain into a few multi-tensor kernels. It knows no transform by name, and this module is its only door."""

from collections.abc import Callable, Iterator, Sequence

import torch

from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.planning.planner import Plan, plan
from gradtx.compiler.runtime.backend import Backend, BackendError
from gradtx.compiler.runtime.lockstep import Lockstep
from gradtx.compiler.runtime.measuring import Measurer
from gradtx.compiler.runtime.runner import Runner
from gradtx.compiler.runtime.workspace import Geometry, geometry_of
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

    def backend_for(own: Plan, geometry: list[Geometry], device: torch.device, why_none: str | None) -> Backend:
        try:
            return TorchBackend(why_none) if why_none else building.build(own, geometry, device)
        except BackendError as error:
            on_failure(error)
            return TorchBackend(str(error))

    def measurers(planned: Plan, geometry: list[Geometry]) -> Iterator[Measurer]:
        for source in dict.fromkeys(each.offloaded_from for each in planned.step.families if each.offloaded_from):
            if (own := planned.on(source)).kernels:
                why_none = why_no_kernels or (None if devices.kernel_language(source) else "the device has no kernels")
                with devices.current(source):
                    yield Measurer(own, geometry, backend_for(own, geometry, source, why_none), source)

    joins_totals, runners = bool(all_reduce_totals) or len(parameters.devices) > 1, []
    for device in parameters.devices:
        own = parameters.on(device)
        planned = plan(trace(resolved, own, own.members, inputs, joins_totals), collectives.replica_group)
        geometry = geometry_of(planned.step, parameters.group_count)
        with torch.inference_mode(False), torch.no_grad(), devices.current(device):
            backend = backend_for(planned, geometry, device, why_no_kernels)
            runners.append(Runner(planned, geometry, backend, own, collectives, list(measurers(planned, geometry))))
    return Lockstep(runners, parameters, all_reduce_totals)
