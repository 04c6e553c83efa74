"""The simulator only says that it captures. That shows what is refused, and that nothing ran first."""

from unittest import mock

import pytest
import torch

import gradtx as gx
from tests.support import sim
from tests.support.runs import Run, assert_close
from tests.support.user_rules import rule

START = {"a": torch.eye(3), "b": torch.eye(3)}


@pytest.fixture(autouse=True)
def _has_graphs(monkeypatch):
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: False, raising=False)


def captured_step(opt):
    sim.reset()
    with mock.patch.object(torch.sim, "is_current_stream_capturing", return_value=True):
        opt.step()


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("tx", "steps", "devices", "reason"),
    [
        (gx.adamw(), 0, None, "First take a step"),
        (gx.adamw(), 1, sim.DEVICES, "several devices"),
        (gx.soap(precondition_frequency=1), 3, None, "eigenbasis waits for the device, in linalg_eigh"),
        (gx.shampoo(), 2, None, "waits for the device, in linalg_eigh"),
        (rule(lambda g, p: g * g.sum().item()), 1, None, "waits for the device"),
        (gx.chain(gx.accumulate(3), gx.muon()), 1, None, "has not run yet"),
    ],
)
def test_what_cannot_be_captured_is_refused_before_any_work(tx, steps, devices, reason, compile):
    run = Run(tx, START, compile, devices=devices).train(range(steps))
    with pytest.raises(RuntimeError, match=f"cannot capture this step.*{reason}"):
        captured_step(run.opt)
    counts = sim.counts()
    assert (counts.launches, counts.waits, counts.event_waits) == (0, 0, 0)
    run.train([9])


@pytest.mark.parametrize("compile", [False, True])
def test_captured_step_decides_no_gate_on_the_host(compile):
    tx = gx.chain(gx.accumulate(2), gx.muon(0.1))
    run, expected = (Run(tx, START, compile).train(range(2)) for _ in "ab")
    captured_step(run.opt)
    counts = sim.counts()
    assert (counts.waits, counts.event_waits, counts.to_host) == (0, 0, 0)
    assert counts.ops["addmm"] + counts.ops["baddbmm"] > 0
    expected.opt.step()
    assert_close(run.train([3]).params, expected.train([3]).params)
