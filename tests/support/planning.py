"""Plans that build no kernels."""

import contextlib
import sys
from unittest import mock

import torch

import gradtx as gx
from gradtx.compiler.backends import building
from gradtx.compiler.backends.torch_backend import TorchBackend
from gradtx.compiler.backends.triton_backend import TritonBackend
from gradtx.compiler.planning.planner import plan
from gradtx.compiler.runtime.workspace import Workspace, geometry_of
from gradtx.compiler.tracing.tracer import trace


def planned(tx, shapes, dtype=torch.float32):
    """The Triton back end and a workspace, for a model that has no memory."""
    opt = gx.Optimizer([torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes], tx)
    parameters, _ = opt._tracker.read(opt._holdings)
    steps = plan(trace(opt._resolved, parameters, parameters.members, opt.inputs, False))
    geometry = geometry_of(steps.step, parameters.group_count)
    workspace = Workspace(steps, geometry, parameters.device)
    return TritonBackend(steps, geometry, parameters.device), workspace


class _InPlaceOfKernels(TorchBackend):
    name = "torch, in the place of kernels"


@contextlib.contextmanager
def without_kernels():
    """Compiled steps run their plans on the torch back end, which builds nothing."""
    sim = sys.modules.get("tests.support.sim")
    with (
        sim.with_kernels(False) if sim else contextlib.nullcontext(),
        mock.patch.multiple(building, build=lambda *_: _InPlaceOfKernels()),
    ):
        yield
