"""Scenarios for state in 8 bits and for stepping inside backward."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import gradtx as gx
from gradtx.transforms.formats import INT8
from gradtx_adapters.optim import in_backward
from tests.support import ranks
from tests.support.ranks import checkpoint_state, model, scenario, train, whole
from tests.support.runs import ALL_STATS, Run, assert_close, assert_same_bits, matrix_or_not, random_tree
from tests.support.user_rules import in_absmax_blocks

# Two or three ranks split each unevenly. Those of `columns` and `long` end in the middle of a block.
SHAPES = {"rows": (71, 75), "few": (1, 4100), "columns": (64, 131), "long": (65_603,), "bias": (5,)}


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def in_8_bits(state_dtype=torch.int8, compile=False, dtype=torch.bfloat16):
    holder = nn.ParameterDict()
    for name, tensor in random_tree(0, dtype, SHAPES).items():
        holder[name] = nn.Parameter(distribute_tensor(tensor, mesh(), [Shard(int(name == "columns"))]))
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.01, state_dtype=state_dtype))
    return holder, gx.Optimizer(holder.named_parameters(), tx, compile=compile)


def step_on(net, opt, seeds):
    for seed in seeds:
        for name, grad in random_tree(seed, net["bias"].dtype, SHAPES).items():
            net[name].grad = distribute_tensor(grad, mesh(), net[name].placements)
        opt.step()
        opt.zero_grad()
    return whole(opt.float32_weights())


def resumed(folder="int8", **options):
    net, opt = in_8_bits(**options)
    dcp.load(state := checkpoint_state(net, opt), checkpoint_id=ranks.FOLDER / folder)
    dcp_state.set_state_dict(net, opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return net, opt


def moments(opt):
    states = whole(opt.state_dict()["state"]).values()
    return [
        INT8.decode(state[key], scale=state[f"{key}_scale"]) if state[key].dtype == torch.int8 else state[key]
        for state in states
        for key in ("exp_avg", "exp_avg_sq")
    ]


@scenario(2)
def int8_checkpoint_with_uneven_shards_resumes_exactly():
    net, opt = in_8_bits(compile=True)
    start = step_on(net, opt, range(1, 5))
    assert [opt.state[net[name]]["exp_avg"].dtype == torch.int8 for name in SHAPES] == [True] * 4 + [False]
    dcp.save(checkpoint_state(net, opt), checkpoint_id=ranks.FOLDER / "int8")
    saved_moments, end = moments(opt), step_on(net, opt, range(5, 8))
    if dist.get_rank() == 0:
        torch.save([start, saved_moments, end], ranks.FOLDER / "int8.pt")
    assert_same_bits(step_on(*resumed(compile=True), range(5, 8)), end)


@scenario(3)
def int8_checkpoint_resumes_on_three_ranks():
    start, saved_moments, end = torch.load(ranks.FOLDER / "int8.pt")
    net, opt = resumed()
    assert_same_bits(whole(opt.float32_weights()), start)
    for got, saved, name in zip(moments(opt), saved_moments, [name for name in net for _ in "mv"], strict=True):
        assert (got - saved).norm() <= (0.02 if name in ("columns", "long") else 0) * saved.norm()
    for name, weight in step_on(net, opt, range(5, 8)).items():
        assert (weight - end[name]).norm() < 0.05 * (end[name] - start[name]).norm()


@scenario(2)
def int4_on_uneven_shards_follows_one_process_resumes_and_converts():
    net, opt = in_8_bits(torch.int4)
    start = step_on(net, opt, range(1, 5))
    assert [opt.state[net[name]]["exp_avg"].dtype == torch.uint8 for name in SHAPES] == [True] * 4 + [False]
    alone = Run(opt.tx, random_tree(0, torch.bfloat16, SHAPES), False, replica_group=False).train(range(1, 5))
    for name in ("rows", "few"):  # Where a shard cuts rows, blocks end elsewhere.
        assert (start[name] - alone.opt.float32_weights()[name]).abs().gt(1e-4).float().mean() < 0.01
    dcp.save(checkpoint_state(net, opt), checkpoint_id=ranks.FOLDER / "int4")
    wide = in_8_bits(None)
    wide[0].load_state_dict(net.state_dict())
    wide[1].load_state_dict(opt.state_dict(), convert_dtypes=True)
    end = step_on(net, opt, [5, 6])
    assert_same_bits(step_on(*resumed("int4", state_dtype=torch.int4), [5, 6]), end)
    for name, weight in step_on(*wide, [5, 6]).items():
        assert (weight - end[name]).norm() < 0.2 * (end[name] - start[name]).norm()


@scenario(2)
def shards_go_from_float32_to_8_bits_and_back():
    runs = [in_8_bits(None, dtype=torch.float32), in_8_bits(), in_8_bits(None, dtype=torch.float32)]
    start = step_on(*runs[0], range(1, 5))
    for (_, old), (_, new) in itertools.pairwise(runs):
        new.load_state_dict(old.state_dict(), convert_dtypes=True)
        new.load_float32_weights(old.float32_weights())
    end, *others = (step_on(*run, range(5, 8)) for run in runs)
    for name, weight in (item for other in others for item in other.items()):
        assert (weight - end[name]).norm() < 0.05 * (end[name] - start[name]).norm()


@scenario(2, ["int8"], ["float8_e4m3fn"])
def users_blocks_shard_and_resume(dtype):
    def built():
        net = in_8_bits(dtype=torch.float32)[0]
        return net, gx.Optimizer(net.named_parameters(), tx)

    tx, folder = in_absmax_blocks(gx.sgd(0.1, 0.9), getattr(torch, dtype)), ranks.FOLDER / f"users_{dtype}"
    net, opt = built()
    weights = step_on(net, opt, range(1, 4))
    assert "Every stage is fused" in opt.explain()
    alone = Run(tx, random_tree(0, shapes=SHAPES), False).train(range(1, 4)).params
    for name, weight in weights.items():  # Where a shard cuts rows, blocks end elsewhere.
        assert_close(weight, alone[name], atol=1e-6 if name in ("rows", "few") else 0.1)
    dcp.save(checkpoint_state(net, opt), checkpoint_id=folder)
    dcp.load(state := checkpoint_state(*(second := built())), checkpoint_id=folder)
    dcp_state.set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    got, expected = step_on(*second, [4, 5]), step_on(net, opt, [4, 5])
    assert_same_bits([got["rows"], got["few"]], [expected["rows"], expected["few"]])
    assert_close(got, expected, atol=1e-5)


@scenario(2)
def replicas_round_alike():
    net = nn.parallel.DistributedDataParallel(nn.Linear(64, 64).bfloat16())
    opt = gx.Optimizer(
        net.parameters(), gx.chain(gx.adamw(state_dtype=torch.int8), gx.stochastic_round()), compile=False
    )
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        net(torch.randn(4, 64).bfloat16()).square().sum().backward()
        opt.step()
    weights = [torch.empty(64, 64) for _ in range(2)]
    dist.all_gather(weights, net.module.weight.detach().float())
    assert_same_bits(*weights)


@scenario(2, ["adafactor"], ["muon"])
def fsdp2_steps_inside_backward(name):
    rule = (
        gx.adafactor()
        if name == "adafactor"
        else gx.partition({"matrix": gx.muon(0.01)}, by=matrix_or_not, default=gx.adamw())
    )
    tx = gx.chain(
        gx.record("grad", ALL_STATS), gx.skip_on_spike(8, 30.0, watch=["loss"]), gx.clip_by_block_rms(0.1), rule
    )
    results = []
    for is_inside in (True, False):
        net = model()
        for module in (net[2], net[4], net):
            fully_shard(module, mesh=mesh())
        with mock.patch.object(in_backward, "_LEAST_ELEMENTS", 10):
            opt = gx.Optimizer(net.named_parameters(), tx, compile=name == "adafactor", in_backward=is_inside)
            for step in range(7):
                opt.zero_grad()
                x = random_tree(step, shapes={"x": (8, 3)})["x"].chunk(2)[dist.get_rank()]
                loss = (net(x) - x.sum(1, keepdim=True)).square().mean()
                opt.observe(loss=loss + 1e4 * (step == 5 and dist.get_rank()))
                loss.backward()
                assert all(param.grad is None for param in net.parameters()) == is_inside
                opt.step()
                assert opt.metrics["skipped"] == (step == 5)
        results.append(whole([net.state_dict(), opt.state_dict()["state"], dict(opt.metrics)]))
    assert_close(*results, rtol=1e-6, atol=1e-9)


@scenario(2, [None], [False])
def ddp_is_refused_inside_backward(replica_group):
    net = nn.parallel.DistributedDataParallel(model())
    opt = gx.Optimizer(net.parameters(), gx.sgd(0.1), replica_group=replica_group, in_backward=True)
    with pytest.raises(ValueError, match="does not work under DDP"):
        train(net, opt, [0])
    assert_same_bits(net.module.state_dict(), model().state_dict())
