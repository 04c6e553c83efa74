import contextlib

import torch

from tests.support import sim


def test_the_simulator_finds_each_mistake():
    """Each mistake beside its correct form."""

    def raises(call):
        with contextlib.suppress(RuntimeError, TypeError):
            call()
            return False
        return True

    x = torch.ones(2, device="sim:0")
    assert raises(lambda: x + x.to("sim:1"))
    assert raises(lambda: x + torch.ones(2))
    assert not raises(lambda: x + torch.tensor(1.0))
    assert torch.empty(2, device="sim:0").isnan().all()
    with sim.no_float64():
        assert raises(x.double)
        assert raises(lambda: x.sum(dtype=torch.float64))
        assert not raises(lambda: x * 0.5)

    sim.reset()
    y = x.sum() * x
    assert (sim.counts().launches, sim.counts().waits, sim.counts().peak - sim.counts().allocated) == (2, 0, 4)
    y[0].item(), y.cpu(), y[y > 0], torch.accelerator.synchronize()
    assert sim.counts().waits == 4
    assert sim.counts().to_host == 8
    assert sim.counts("sim:1").waits == 0

    too_early, in_time, side = torch.Event(), torch.Event(), torch.Stream()
    too_early.record()
    host = x.to("cpu", non_blocking=True)
    in_time.record()
    too_early.synchronize(), side.synchronize(), torch.accelerator.synchronize("sim:1")
    assert host.isnan().all()
    in_time.synchronize()
    assert host.tolist() == [1, 1]

    with side:
        host = x.to("cpu", non_blocking=True)
    torch.accelerator.current_stream().synchronize()
    assert host.isnan().all()
    torch.accelerator.current_stream().wait_stream(side)
    torch.accelerator.current_stream().synchronize()
    assert host.tolist() == [1, 1]

    pinned = torch.ones(2).pin_memory()
    x.copy_(pinned, non_blocking=True), torch.accelerator.synchronize(), pinned.add_(1)
    assert sim.counts().faults == 0
    x.copy_(pinned, non_blocking=True), pinned.add_(1)
    assert sim.counts().faults == 1
    sim.reset()
