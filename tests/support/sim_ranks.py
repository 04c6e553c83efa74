"""One of two ranks on simulated accelerators. `launching.py` starts it."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import gradtx as gx
from gradtx.tensors.sharding import local
from tests.support import launching, sim
from tests.support.planning import without_kernels
from tests.support.ranks import whole
from tests.support.runs import Run, assert_close, random_tree

CHAINS = {
    "adamw": lambda: gx.chain(gx.skip_on_spike(4), gx.clip_by_global_norm(0.5), gx.adamw(0.01)),
    "muon": lambda: gx.chain(gx.record("grad"), gx.muon(0.01)),
    "soap": lambda: gx.soap(0.01, eps=1e-3, precondition_frequency=2),  # A small eps magnifies rounding.
}
WAYS = {
    "kernels": lambda: [sim.with_kernels()],
    "no_kernels": lambda: [without_kernels()],
    "no_float64": lambda: [without_kernels(), sim.no_float64()],
}


def trained(name, device, mesh=None, offload_policy=OffloadPolicy(), **options):  # noqa: B008
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(3)))
    if mesh:
        for module in (*net, net):
            fully_shard(module, mesh=mesh, offload_policy=offload_policy)
    opt = gx.Optimizer(
        net.named_parameters(), CHAINS[name](), compile=bool(mesh), replica_group=None if mesh else False, **options
    )
    for step in range(4):
        opt.zero_grad()
        x = random_tree(step, shapes={"x": (16, 5)})["x"]
        loss = net((x.chunk(2)[dist.get_rank()] if mesh else x).to(device)).square().mean()
        opt.observe(**{"loss": loss} if "loss" in opt.inputs else {})
        loss.backward()
        sim.reset()
        opt.step()
    return net, opt


def fsdp2(name, way, is_offloaded=False, in_backward=False):
    expected = trained(name, "cpu")[0].state_dict()
    with contextlib.ExitStack() as stack:
        for context in WAYS[way]():
            stack.enter_context(context)
        policy, mesh = CPUOffloadPolicy() if is_offloaded else OffloadPolicy(), init_device_mesh("sim", (2,))
        net, _ = trained(name, "sim", mesh, policy, in_backward=in_backward)
        assert (sim.counts().waits, sim.counts().faults) == (0, 0)
        assert_close(whole({key: each.to("sim") for key, each in net.state_dict().items()}), expected, atol=1e-3)


def offload_under_fsdp2(name):
    expected = trained(name, "cpu")[0].state_dict()
    with sim.with_kernels():
        net, opt = trained(name, "sim", init_device_mesh("sim", (2,)), offload=True)
    assert sim.counts().faults == 0
    assert all(local(each).is_cpu for state in opt.state.values() for each in state.values() if torch.is_tensor(each))
    assert_close(whole(net.state_dict()), expected, atol=1e-3)


def offload_on_replicas(name):
    """As under DDP, the ranks have equal gradients. They share the work of matrix rules."""
    with sim.with_kernels():
        runs = [
            Run(CHAINS[name](), random_tree(0, shapes=dict.fromkeys("abc", (5, 5))), devices=["sim"], **options)
            for options in ({"offload": True, "replica_group": dist.group.WORLD}, {"replica_group": False})
        ]
        offloaded, plain = (each.train(range(4)) for each in runs)
    assert sim.counts().faults == 0
    assert_close(offloaded.params, plain.params, atol=1e-3)


def ranks_that_lack_different_gradients_are_told_without_float64():
    mesh = init_device_mesh("sim", (2,))
    with sim.no_float64(), without_kernels():
        params = [nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])) for _ in "ab"]
        params[dist.get_rank()].grad = torch.ones_like(params[0])
        opt = gx.Optimizer(params, gx.clip_by_global_norm(1.0))
        opt.step()
        with pytest.raises(ValueError, match="disagree on which gradients"):
            opt.step()


def step_with_collectives_is_not_captured():
    with without_kernels():
        _, opt = trained("adamw", "sim", init_device_mesh("sim", (2,)))
    sim.reset()
    capturing = mock.patch.object(torch.sim, "is_current_stream_capturing", return_value=True, create=True)
    with capturing, pytest.raises(RuntimeError, match="has collectives"):
        opt.step(loss=1.0)
    assert (sim.counts().launches, sim.counts().event_waits) == (0, 0)


SCENARIOS = {f"fsdp2-{name}-{way}": functools.partial(fsdp2, name, way) for name in CHAINS for way in WAYS} | {
    "fsdp2-offloaded": functools.partial(fsdp2, "adamw", "kernels", is_offloaded=True),
    "fsdp2-in_backward": functools.partial(fsdp2, "muon", "kernels", in_backward=True),
    "fsdp2-offloaded-in_backward": functools.partial(fsdp2, "muon", "kernels", is_offloaded=True, in_backward=True),
}
SCENARIOS |= {
    f"{each.__name__}-{name}": functools.partial(each, name)
    for each in (offload_under_fsdp2, offload_on_replicas)
    for name in CHAINS
}
SCENARIOS |= {
    each.__name__: each
    for each in (ranks_that_lack_different_gradients_are_told_without_float64, step_with_collectives_is_not_captured)
}

if __name__ == "__main__":
    torch.accelerator.set_device_index(int(sys.argv[2]))
    launching.serve(lambda world, name: SCENARIOS[name], *sys.argv[1:], backend="cpu:gloo,sim:gloo")
