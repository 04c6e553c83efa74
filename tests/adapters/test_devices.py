"""What only a GPU job would meet, as far as it can be shown without one."""

import gc
import weakref

import pytest
import torch

import gradtx as gx
from gradtx.execution import stepper
from gradtx.tensors import collectives
from tests.support.runs import Run


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_rebuild_frees_a_programs_tables_unless_a_cuda_graph_reads_them(monkeypatch, is_captured):
    run = Run(gx.adamw(), torch.ones(3)).train([0])
    with monkeypatch.context() as patch:
        patch.setattr(stepper, "is_capturing", lambda device: is_captured)
        run.train([1])
    (table,) = (
        weakref.ref(each.program.runners[0].workspace.table) for each in run.opt._stepper._programs.choices.values()
    )
    run.opt.add_param_group({"params": [("late", torch.ones(2, requires_grad=True))]})
    run.train([2])
    gc.collect()
    assert (table() is not None) == is_captured


@pytest.mark.parametrize(("backends", "used"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_offloaded_values_cross_ranks_on_a_device_that_the_group_has(monkeypatch, backends, used):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    assert collectives._reachable(None, torch.device("cpu")).type == used
