"""Autograd has a thread for each device, and FSDP2 a stream for its gradients."""

from unittest import mock

import pytest
import torch
from torch import nn

import gradtx as gx
from gradtx_adapters.optim import in_backward
from tests.support import sim
from tests.support.runs import assert_close, random_tree


@pytest.fixture(autouse=True)
def _many_portions(monkeypatch):
    monkeypatch.setattr(in_backward, "_LEAST_ELEMENTS", 128)


class Towers(nn.Module):
    def __init__(self, devices, is_in_series):
        super().__init__()
        torch.manual_seed(0)
        self.devices, self.is_in_series = devices, is_in_series
        self.towers = nn.ModuleList(
            nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6))).to(device) for device in devices
        )

    def forward(self, x):
        loss = 0
        for tower, device in zip(self.towers, self.devices, strict=True):
            y = tower(x.to(device))
            x, loss = y if self.is_in_series else x, loss + y.square().sum().to(self.devices[-1])
        return loss


def trained(tx, devices, is_in_series, is_in_backward, steps=6):
    net = Towers(devices, is_in_series)
    opt = gx.Optimizer(net.named_parameters(), tx, in_backward=is_in_backward, compile=is_in_backward)
    for step in range(steps):
        opt.zero_grad()
        loss = net(random_tree(step, shapes={"x": (8, 8)})["x"])
        opt.observe(**{"loss": loss} if opt.inputs else {})
        sim.reset()
        loss.backward()
        opt.step()
    counts = sim.counts()
    return net.state_dict(), opt.metrics.as_floats(), counts


@pytest.mark.parametrize(
    ("devices", "is_in_series"), [(["cpu", "sim:0"], True), (["sim:1", "cpu"], True), (["sim:0", "sim:1"], False)]
)
def test_several_devices_give_the_cpus_step(either_way, devices, is_in_series):
    tx = gx.chain(
        gx.record("grad"), gx.skip_on_spike(4, watch=("loss",)), gx.adamw(gx.schedules.linear(0.01, 0.001, 6))
    )
    expected = trained(tx, ["cpu", "cpu"], is_in_series, False)
    assert_close(trained(tx, devices, is_in_series, True)[:2], expected[:2])


def test_accumulate_before_muon_never_waits(either_way):
    tx = gx.chain(gx.accumulate(2), gx.muon(0.01))
    weights, _, counts = trained(tx, ["sim:0", "sim:1"], False, True, steps=5)
    assert (counts.waits, counts.ops["baddbmm"]) == (0, 0)
    assert_close(weights, trained(tx, ["cpu", "cpu"], False, False, steps=5)[0], atol=1e-3)


def test_gradient_from_another_stream_is_marked_before_it_is_freed(planned):
    with torch.Stream():
        param = torch.ones(2, device="sim:0", requires_grad=True)
        opt, loss = gx.Optimizer([param], gx.sgd(1.0), in_backward=True), param.sum()
    with mock.patch.object(torch.Tensor, "record_stream", autospec=True) as record_stream:
        loss.backward()
    opt.step()
    assert [call.args[-1] for call in record_stream.call_args_list] == [torch.accelerator.current_stream()]
    assert param.tolist() == [0, 0]
