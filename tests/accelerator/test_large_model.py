"""Counts for Llama 3.2 1B, with each side 32 times shorter. Buckets shrink to match, and hold the same tensors."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import gradtx as gx
from gradtx.compiler.planning import buckets

SHRUNK, RANKS = 32, 8
LAYER = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
SHAPES = [(rows // SHRUNK, columns // SHRUNK) for rows, columns in LAYER * 16]


@pytest.fixture(autouse=True)
def _shrunk_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", buckets.BUCKET_ELEMENTS // SHRUNK**2)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield init_device_mesh("sim", (RANKS,))
    dist.destroy_process_group()


def receive_zeros(out, *_, **__):
    out.zero_()
    return mock.Mock()


def stepped(tx, mesh=None):
    """The optimizer, and the bytes that each all-to-all of its third step sends."""
    params = [torch.ones(shape, device="sim:0") for shape in SHAPES]
    params = [distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) if mesh else each for each in params]
    for param in params:
        param.requires_grad_().grad = torch.ones_like(param)
    opt = gx.Optimizer(params, tx, compile=True)
    with mock.patch.object(dist, "all_to_all_single", side_effect=receive_zeros) as sending:
        opt.step(), opt.step()
        sending.reset_mock()
        opt.step()
    return opt, [call.args[1].nbytes for call in sending.call_args_list]


def kernels(opt):
    return int(re.search(r"(\d+) kernels a step", opt.explain())[1])


def test_muon_takes_at_most_40_kernels():
    assert kernels(stepped(gx.muon())[0]) <= 40


def test_sharded_muon_takes_at_most_8_all_to_alls(mesh):
    opt, sent = stepped(gx.muon(), mesh)
    assert 0 < len(sent) <= 8
    assert kernels(opt) <= 40


def test_sharded_soap_sends_only_tensors_of_the_weights_size(mesh):
    """The gradient goes to its owner and back to enter the basis, and the update to leave it."""
    shard = sum(4 * rows * columns for rows, columns in SHAPES) / RANKS
    _, sent = stepped(gx.soap(), mesh)
    assert 0 < sum(sent) <= 4.1 * shard
