"""Turns any chain into a few multi-tensor kernels. It knows no transform by name, and this module is its only door."""

from collections.abc import Sequence

import torch

from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.planning.planner import plan
from gradtx.compiler.runtime.backend import BackendError
from gradtx.compiler.runtime.runner import Runner
from gradtx.compiler.tracing.tracer import trace
from gradtx.core.engine import Exchange
from gradtx.core.layout import Layout
from gradtx.tensors.collectives import Collectives
from gradtx.tensors.parameters import Member, ParameterSet

__all__ = ["BackendError", "Unfusable", "compile_step", "whole_tensor_stages"]


def compile_step(
    layout: Layout,
    parameters: ParameterSet,
    inputs: Sequence[str],
    collectives: Collectives,
    exchange: Exchange | None,
    *,
    native: bool,
) -> Runner:
    """A program for one step. Unless it is `native`, its kernels run as torch operations.

    Raises:
        Unfusable: The parameters are beyond the compiler. A rule never is: it runs through torch.
        BackendError: Native kernels could not be built, or failed their test.
    """
    if native:
        building.check_device(parameters.device)
    planned = plan(trace(layout, parameters, parameters.members, inputs, exchange))
    with torch.inference_mode(False), torch.no_grad():
        backend = building.build(planned, parameters, layout.width, len(inputs)) if native else TorchBackend()
        return Runner(planned, backend, parameters, collectives, layout.width, len(inputs))


def whole_tensor_stages(
    layout: Layout, parameters: ParameterSet, members: list[Member], inputs: Sequence[str]
) -> list[str]:
    """The stages that would be wrong if these members were slices of larger tensors."""
    return list(dict.fromkeys(trace(layout, parameters, members, inputs, None).whole_tensor_stages))
