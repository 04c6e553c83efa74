"""Scenarios that run on each of several gloo ranks."""

import copy
import functools
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradtx as gx
from gradtx.compiler.planning import buckets
from gradtx.compiler.tracing import unrolling
from gradtx.execution import inspecting
from tests.support import random_rules
from tests.support.runs import (
    ALL_STATS,
    Run,
    assert_close,
    assert_same_bits,
    matrix_or_not,
    optimizers,
    random_tree,
    saved_and_loaded,
)
from tests.support.user_rules import in_scaled_int16, rule

SCENARIOS = {2: {}, 3: {}, 4: {}}
FOLDER = Path()  # For checkpoints. All world sizes share it.


def scenario(world, *variants):
    def register(function):
        for variant in variants or [()]:
            SCENARIOS[world]["-".join(map(str, [function.__name__, *variant]))] = functools.partial(function, *variant)
        return function

    return register


def stack(name):
    recorded = gx.record("grad", ALL_STATS), gx.record_params()
    guards = gx.skip_on_spike(8, sigma=30.0), gx.clip_by_global_norm(0.5), gx.adaptive_grad_clip(0.5)
    return gx.chain(*recorded, *guards, optimizers()[name], gx.average_weights(0.5))


def model(width=5):
    """Two ranks split the first layer unevenly, and one of them gets nothing of the last."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 1))


def whole(tree):
    def gathered(x):
        return x.int().full_tensor().short() if x.dtype == torch.int16 else x.full_tensor()  # Gloo has no int16.

    return torch.utils._pytree.tree_map_only(DTensor, gathered, tree)


def train(net, opt, steps, part=0, parts=1):
    for step in steps:
        opt.zero_grad()
        x = random_tree(step, shapes={"x": (8, 3)})["x"].chunk(parts)[part]
        loss = (net(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        opt.step(**{"loss": loss + 1e4 * (step == 5)} if "loss" in getattr(opt, "inputs", ()) else {})
    return net, opt


def alone(tx, steps, width=5):
    net = model(width)
    return train(net, gx.Optimizer(net.named_parameters(), tx, compile=False, replica_group=False), steps)


def assert_as_one_process(net, tx, part, parts, compile=True, width=5, atol=1e-5):
    inner = getattr(net, "module", net)
    _, opt = train(net, gx.Optimizer(inner.named_parameters(), tx, compile=compile), range(7), part, parts)
    expected, expected_opt = alone(tx, range(7), width)
    assert_close(whole(inner.state_dict()), expected.state_dict(), atol=atol)
    assert_close(whole(opt.state_dict()["state"]), expected_opt.state_dict()["state"], atol=atol)
    assert_close(dict(opt.metrics), dict(expected_opt.metrics), atol=100 * atol)
    assert opt.param_groups[0]["gradtx"]["shared"]["skip_on_spike"]["skips"].sum() == 1
    (skip,), (expected_skip,) = opt.skips(), expected_opt.skips()
    assert (skip.step, list(skip.parameters)) == (6, list(expected_skip.parameters))
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, skip)
    assert everyones == [skip] * len(everyones)
    opt.eval()
    expected_opt.eval()
    assert_close(whole(inner.state_dict()), expected.state_dict(), atol=atol)
    assert opt.explain().startswith("Compiled") == compile


@scenario(2, ["adamw"], ["adafactor"])
def ddp(name):
    assert_as_one_process(nn.parallel.DistributedDataParallel(model()), stack(name), dist.get_rank(), 2)


@scenario(2, ["adamw", False], *([name, True] for name in ("stable_adamw", "adafactor", "muon")))
def fsdp2(name, compile):
    net = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    assert_as_one_process(net, stack(name), dist.get_rank(), 2, compile, atol=2e-3 if name == "muon" else 1e-5)


@scenario(2)
def fsdp2_gives_the_noise_and_the_rates_of_one_process():
    rules = gx.partition({"0.*": gx.prodigy(d0=1e-3), "2.*": gx.came(0.01)}, default=gx.lamb(0.01))
    tx = gx.chain(gx.skip_on_spike(8, sigma=30.0), gx.add_noise(), gx.centralize(), rules)
    assert_as_one_process(fully_shard(model(), mesh=init_device_mesh("cpu", (2,))), tx, dist.get_rank(), 2)


@scenario(4, ["adafactor"])
def hsdp(name):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_as_one_process(fully_shard(model(), mesh=mesh), stack(name), dist.get_rank(), 4)


@scenario(4, ["adafactor"], ["muon"])
def fsdp2_over_tensor_parallel(name):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    net = parallelize_module(model(6), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    net = fully_shard(net, mesh=mesh["dp"])
    assert_as_one_process(
        net, stack(name), mesh["dp"].get_local_rank(), 2, width=6, atol=2e-3 if name == "muon" else 1e-5
    )


def sharded(values, mesh, placements):
    param = nn.Parameter(distribute_tensor(torch.zeros_like(values), mesh, placements))
    param.grad = distribute_tensor(values, mesh, placements)
    return param


@scenario(4, [True], [False])
def two_meshes(compile):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    for placements in ([Replicate(), Shard(0)], [Shard(0), Shard(0)], [Replicate(), Replicate()]):
        params = [
            sharded(torch.tensor([3.0, 4.0]), line, [Shard(0)]),
            sharded(torch.tensor([12.0, 0.0]), square, placements),
        ]
        opt = gx.Optimizer(params, gx.clip_by_global_norm(1.0), compile=compile)
        opt.step()
        assert opt.metrics["total_grad_norm"] == 13


@scenario(2, [True], [False])
def ranks_agree_on_a_skip(compile):
    run = Run(gx.chain(gx.skip_on_spike(), gx.adamw()), 1.0, compile)
    assert run.step(1.0, loss=[1.0, math.nan][dist.get_rank()]).metric("skipped") == 1
    apart = Run(gx.chain(gx.skip_on_spike(), gx.adamw()), 1.0, compile, replica_group=False)
    assert apart.step(1.0, loss=[1.0, math.nan][dist.get_rank()]).metric("skipped") == dist.get_rank()
    param = sharded(torch.tensor([1.0, math.nan]), init_device_mesh("cpu", (2,)), [Shard(0)])
    gx.Optimizer([param], gx.chain(gx.skip_nonfinite(), gx.sgd(1.0)), compile=compile).step()
    assert param.full_tensor().tolist() == [0, 0]


@scenario(2)
def collectives_do_not_grow_with_the_tensors():
    mesh = init_device_mesh("cpu", (2,))
    guards = gx.chain(gx.record("grad"), gx.skip_on_spike(), gx.clip_by_global_norm(1.0))
    # One for the loss, and one for each pass that reduces: the norm; the RMS; the metrics.
    for tx, expected in [(gx.adamw(), 2), (gx.chain(gx.stable_adamw(0.1), gx.record("step", ALL_STATS)), 4)]:
        for count in (2, 40):
            params = [sharded(torch.ones((3,) * (1 + index % 2)), mesh, [Shard(0)]) for index in range(count)]
            opt = gx.Optimizer(params, gx.chain(guards, tx), compile=True)
            opt.step(loss=1.0)
            assert count_collectives(functools.partial(opt.step, loss=1.0)) == expected


def count_collectives(step):
    with torch.profiler.profile() as profile:
        step()
    return sum(event.name.startswith("gloo:") for event in profile.events())


@scenario(2, ["muon", False], ["stable_adamw", True])
def ranks_that_lack_different_gradients_all_raise(name, compile):
    mesh = init_device_mesh("cpu", (2,))
    params = [sharded(random_tree(seed)["embed"], mesh, [Shard(0)]) for seed in range(3)]
    opt = gx.Optimizer(params, optimizers()[name], compile=compile)
    opt.step()
    params[2].grad = None
    assert count_collectives(opt.step) == (2 if name == "muon" else 1)
    before, grad = saved_and_loaded(whole([params, opt.state_dict()["state"]])), params[dist.get_rank()].grad
    params[dist.get_rank()].grad = None
    with pytest.raises(ValueError, match="ranks disagree on which gradients are None"):
        opt.step()
    assert_same_bits(whole([params, opt.state_dict()["state"]]), before)
    params[dist.get_rank()].grad = grad
    opt.step()


@scenario(2)
def disagreement_that_only_a_metric_can_show_raises_a_step_later():
    params = [sharded(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)]) for _ in range(2)]
    opt = gx.Optimizer(params, gx.chain(gx.adamw(), gx.record("step")))
    params[dist.get_rank()].grad = None
    opt.step()
    with pytest.raises(ValueError, match="ranks disagree"):
        opt.step()
    with pytest.raises(RuntimeError, match="ranks disagreed"):
        opt.state_dict()


@scenario(2)
def replicas_that_lack_different_gradients_all_raise():
    run = Run(gx.chain(gx.skip_on_spike(), gx.adamw()), {"a": 1.0, "b": 1.0}).train([0])
    with pytest.raises(ValueError, match="ranks disagree"):
        run.step({"ab"[dist.get_rank()]: 1.0}, loss=1.0)


@scenario(4)
def disagreement_in_one_shard_group_reaches_the_other():
    mesh = init_device_mesh("cpu", (2, 2))
    params = [sharded(torch.ones(4), mesh, [Replicate(), Shard(0)]) for _ in range(2)]
    opt = gx.Optimizer(params, gx.chain(gx.skip_on_spike(), gx.adamw()))
    if dist.get_rank() == 3:
        params[0].grad = None
    with pytest.raises(ValueError, match="ranks disagree"):
        opt.step(loss=1.0)


@scenario(2, [0], [10**9])
def freed_shard_is_refused_by_name(native_from):
    param = sharded(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    with mock.patch.object(inspecting, "NATIVE_FROM", native_from):
        opt = gx.Optimizer([("w", param)], gx.adamw())
        opt.step()
        versions = param._version, param._local_tensor._version
        opt.step()
        assert param._version > versions[0]
        assert param._local_tensor._version > versions[1]
        for tensor in (param.grad, opt.state[param]["exp_avg"]):
            tensor._local_tensor.untyped_storage().resize_(0)
            with pytest.raises(ValueError, match=r"'w'.*freed"):
                opt.step()


@scenario(2)
def short_axes_are_written_out_on_shards():
    mesh, shapes = init_device_mesh("cpu", (2,)), {"conv": (9, 7, 2, 2), "down": (3, 40), "up": (41, 3)}
    grads, tx = random_tree(0, shapes=shapes), gx.chain(gx.clip_by_global_norm(1.0), gx.adafactor())
    params = {name: sharded(grad, mesh, [Shard(0)]) for name, grad in grads.items()}
    expected = Run(tx, {name: torch.zeros(shape) for name, shape in shapes.items()}, False).step(grads).step(grads)
    with mock.patch.object(unrolling, "LEAST_ELEMENTS", 0):
        opt = gx.Optimizer(params.items(), tx, compile=True)
        opt.step()
        opt.step()
    assert_close(whole(params), expected.params, atol=1e-9)
    assert_close(whole(opt.state_dict()["state"]), expected.opt.state_dict()["state"], atol=1e-9)


def assert_shards_match_one_process(tx, steps, mesh, placements, compile, tolerance):
    start = random_tree(9, next(iter(steps[0].values())).dtype, {name: grad.shape for name, grad in steps[0].items()})
    params = {
        name: nn.Parameter(distribute_tensor(each.clone(), mesh, placements(each))) for name, each in start.items()
    }
    opt, expected = gx.Optimizer(params.items(), tx, compile=compile), Run(tx, start, False, replica_group=False)
    for grads in steps:
        for name, param in params.items():
            param.grad = distribute_tensor(grads[name], mesh, param.placements) if name in grads else None
        opt.step()
        expected.step(grads)
    got, wanted = (
        [each, optimizer.state_dict()["state"]] for each, optimizer in [(params, opt), (expected.params, expected.opt)]
    )
    assert_close(whole(got), wanted, rtol=tolerance, atol=tolerance)
    return opt


@scenario(2, [True], [False])
def positions_count_over_the_whole_tensor(compile):
    tx = rule(lambda g, p: g * torch.arange(g.shape[-1], device=g.device))
    grads = {"vector": torch.ones(5), "matrix": torch.ones(3, 4)}
    assert_shards_match_one_process(tx, [grads], init_device_mesh("cpu", (2,)), lambda _: [Shard(0)], compile, 0)


@scenario(2, *([seed] for seed in range(100, 103)))
def random_rule(seed):
    tx, steps = random_rules.random_chain(seed), random_rules.gradients(seed, torch.float64)
    mesh = init_device_mesh("cpu", (2,))
    assert_shards_match_one_process(tx, steps, mesh, lambda x: [Shard(seed // 2 % x.ndim)], seed % 4 == 0, 1e-12)


@scenario(4, *([seed] for seed in range(200, 201)))
def random_rule_on_two_axes(seed):
    tx, steps = random_rules.random_chain(seed), random_rules.gradients(seed, torch.float64)
    mesh = init_device_mesh("cpu", (2, 2))
    assert_shards_match_one_process(tx, steps, mesh, lambda x: [Shard(0), Shard(x.ndim - 1)], False, 1e-12)


@scenario(2)
def users_codec_has_one_scale_for_all_shards():
    tx, steps = in_scaled_int16(gx.sgd(0.1, 0.9)), random_rules.gradients(0, torch.float64)
    assert_shards_match_one_process(tx, steps, init_device_mesh("cpu", (2,)), lambda _: [Shard(0)], True, 1e-12)


@scenario(2)
def explain_counts_every_collective():
    mesh = init_device_mesh("cpu", (2,))
    params = [sharded(torch.ones(shape), mesh, [Shard(0)]) for shape in [(3, 4), (4, 4), (4, 2), (3,)]]
    opt = gx.Optimizer(params, gx.chain(gx.skip_on_spike(), optimizers()["muon"], gx.record("step")), compile=False)
    with mock.patch.object(buckets, "BUCKET_ELEMENTS", 25):
        opt.step(loss=1.0)
    assert count_collectives(functools.partial(opt.step, loss=1.0)) == 9
    assert "Collectives: 9" in opt.explain()


@scenario(2, ["adafactor"], ["muon"])
def fsdp2_with_cpu_offload(name):
    net = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)), offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_as_one_process(net, stack(name), dist.get_rank(), 2, atol=2e-3 if name == "muon" else 1e-5)


def checkpoint_state(net, opt):
    return dict(zip(("model", "optimizer"), dcp_state.get_state_dict(net, opt), strict=True))


def load_checkpoint(net, folder, **options):
    opt = gx.Optimizer(net.named_parameters(), stack("adafactor"), **options)
    state = checkpoint_state(net, opt)
    dcp.load(state, checkpoint_id=folder / "dcp")
    dcp_state.set_state_dict(net, opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return net, opt


@scenario(2)
def distributed_checkpoint_resumes_exactly():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    net = fully_shard(model(), mesh=mesh)
    _, opt = train(net, gx.Optimizer(net.named_parameters(), stack("adafactor")), range(4), rank, 2)
    dcp.save(checkpoint_state(net, opt), checkpoint_id=FOLDER / "dcp")
    full = dcp_state.StateDictOptions(full_state_dict=True)
    gathered = copy.deepcopy(dcp_state.get_state_dict(net, opt, options=full))
    train(net, opt, range(4, 7), rank, 2)
    second = train(*load_checkpoint(fully_shard(model(), mesh=mesh), FOLDER), range(4, 7), rank, 2)[0]
    third = fully_shard(model(), mesh=mesh)
    third_opt = gx.Optimizer(third.named_parameters(), stack("adafactor"))
    full.broadcast_from_rank0 = True
    saved_model, saved_optimizer = ({}, {}) if rank else gathered
    dcp_state.set_model_state_dict(third, saved_model, options=full)
    dcp_state.set_optimizer_state_dict(third, third_opt, saved_optimizer, options=full)
    train(third, third_opt, range(4, 7), rank, 2)
    for each in (second, third):
        assert_same_bits(whole(each.state_dict()), whole(net.state_dict()))


@scenario(2)
def swapped_weights_reach_a_root_that_fsdp2_left_gathered():
    def losses(net):
        opt = gx.Optimizer(net.named_parameters(), gx.schedule_free_adamw(0.1))
        train(net, opt, range(3))
        found = []
        for swap in (opt.train, opt.eval, opt.train):
            swap()
            with torch.no_grad():
                found.append(net(torch.ones(1, 3)))
        return found

    assert_close(losses(fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))), losses(model()))


@scenario(2)
def fsdp2_switches_from_torchs_adamw():
    net = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    _, before = train(net, torch.optim.AdamW(net.named_parameters(), 0.1), range(2))
    opt = gx.Optimizer(net.named_parameters(), gx.adamw())
    opt.load_state_dict(before.state_dict())
    train(net, opt, range(2, 4))
    assert_close(whole(net.state_dict()), alone(gx.adamw(0.1), range(4))[0].state_dict())


@scenario(2, ["adafactor", True], ["adafactor", False], ["muon", True])
def pipeline_stages(name, compile):
    """Rank 0 has only vectors and no loss, so the ranks' graphs differ."""
    params, rank = random_tree(0), dist.get_rank()
    own = {key: param for key, param in params.items() if (param.ndim >= 2) == rank}
    tx = gx.chain(stack(name), gx.record("step"))
    run, expected = Run(tx, own, compile, shard_group=dist.group.WORLD), Run(tx, params, False, replica_group=False)
    for step in range(7):
        loss = 1 + step % 2 + 1e4 * (step == 5)
        run.step(random_tree(step), **{"loss": loss} if rank else {})
        expected.step(random_tree(step), loss=loss)
        assert_close(dict(run.opt.metrics), {key: expected.opt.metrics[key] for key in run.opt.metrics})
        assert run.metric("skipped") == (step == 5)
    assert_close(run.params, {key: expected.params[key] for key in own})
    with pytest.raises(TypeError, match="'loss'"):
        run.step(random_tree(0))
    with pytest.raises(ValueError, match="different parameters"):
        Run(tx, own, compile).step(random_tree(0), loss=1.0)


@scenario(2)
def zero_redundancy():
    tx = gx.chain(gx.clip_by_global_norm(0.1), gx.stable_adamw(0.1))
    net = nn.parallel.DistributedDataParallel(model())
    with pytest.raises(ValueError, match="shard_group"):
        ZeroRedundancyOptimizer(net.parameters(), functools.partial(gx.Optimizer, tx=tx))
    by_rank = gx.partition({"matrix": gx.muon()}, by=matrix_or_not, default=gx.adamw())
    mixed = [torch.ones(shape, requires_grad=True) for shape in [(2, 2), (2, 2), (2,), (2,)]]
    with pytest.raises(ValueError, match="one for each branch"):
        ZeroRedundancyOptimizer(mixed, functools.partial(gx.Optimizer, tx=by_rank))
    # Each rank gets parameters of one branch or the other, or one rank alone gets both.
    for shapes in ([(9, 9), (2,)], [(9, 9), (2, 2), (2,)]):
        params = [torch.ones(shape, requires_grad=True) for shape in shapes]
        with pytest.raises(ValueError, match="one for each branch"):
            ZeroRedundancyOptimizer(params, functools.partial(gx.Optimizer, tx=by_rank))
    opt = ZeroRedundancyOptimizer(
        net.parameters(), functools.partial(gx.Optimizer, tx=tx, shard_group=dist.group.WORLD)
    )
    train(net, opt, range(4), dist.get_rank(), 2)
    assert_close(net.module.state_dict(), alone(tx, range(4))[0].state_dict())


@scenario(2, [True], [False])
def fsdp1(use_orig_params):
    tx = gx.chain(gx.record("grad", totals_only=True), gx.clip_by_global_norm(0.1), gx.adamw(0.1))
    net = FullyShardedDataParallel(model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    train(net, gx.Optimizer(net.parameters(), tx, shard_group=dist.group.WORLD), range(4), dist.get_rank(), 2)
    x = torch.ones(1, 3)
    assert_close(net(x), alone(tx, range(4))[0](x))
    for refused, group, message in [(tx, None, "shard_group"), (gx.adafactor(), dist.group.WORLD, "whole tensors")]:
        with pytest.raises(ValueError, match=message):
            train(net, gx.Optimizer(net.parameters(), refused, shard_group=group), [0])


@scenario(2)
def sharded_without_a_compiler():
    net = fully_shard(model(), mesh=init_device_mesh("cpu", (2,)))
    with mock.patch.dict("os.environ", CXX="no-such-compiler"), pytest.warns(RuntimeWarning, match="compiler"):
        train(net, gx.Optimizer(net.parameters(), gx.adafactor()), range(2), dist.get_rank(), 2)
    assert_close(whole(net.state_dict()), alone(gx.adafactor(), range(2))[0].state_dict())


@scenario(2)
def pure_chain_on_dtensors():
    mesh, tx = (
        init_device_mesh("cpu", (2,)),
        gx.chain(gx.record("grad"), gx.clip_by_global_norm(1.0), gx.stable_adamw(0.1)),
    )
    plain = random_tree(0, shapes={"w": (5, 3), "b": (4,)})
    params = {name: distribute_tensor(param, mesh, [Shard(0)]) for name, param in plain.items()}
    assert_close(whole(tx(tx.init(params), params, params)), tx(tx.init(plain), plain, plain))


@scenario(2)
def float8_training_follows_torchs_adamw():
    from torchao import float8

    def trained(make):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        fully_shard(float8.convert_to_float8_training(net, config=config), mesh=init_device_mesh("cpu", (2,)))
        assert type(net[0].weight.to_local()) is not torch.Tensor
        opt = make(net)
        for step in range(6):
            opt.zero_grad()
            net(random_tree(step + 9 * dist.get_rank(), shapes={"x": (16, 16)})["x"]).square().mean().backward()
            opt.step()
            float8.precompute_float8_dynamic_scale_for_fsdp(net)
            if step == 2:
                dcp_state.set_optimizer_state_dict(net, opt, dcp_state.get_optimizer_state_dict(net, opt))
        return [param.to_local() + 0 for param in net.parameters()], opt

    got, opt = trained(lambda net: gx.Optimizer(net.named_parameters(), gx.adamw(0.01), compile=True))
    assert_close(got, trained(lambda net: torch.optim.AdamW(net.parameters(), 0.01))[0])
    assert opt.explain().startswith("Compiled with C++")
    assert all(unwrapping.attribute for _, _, unwrapping in opt._tracker.read(opt._holdings)[1].wrapped)


def laid_out(tree, mesh, placements):
    return {name: distribute_tensor(each.clone(), mesh, placements[name]) for name, each in tree.items()}


RESEARCH_SHAPES = {"rows": (6, 4), "columns": (4, 5), "replicated": (4, 3), "vector": (5,)}
RESEARCH = {
    "noise": lambda: gx.per_tensor("noise", lambda s, g, p, *, random_key: (gx.normal(random_key, g), s)),
    "kron": lambda: gx.kron(0.1),
    "galore": lambda: gx.galore(0.1, 2, 2, state_dtype=torch.bfloat16),
    "apollo": lambda: gx.apollo(0.1, 2, 2),
    "inputs": lambda: gx.chain(gx.sophia(0.1, rho=50.0), gx.qk_clip(1.0)),
}


@scenario(2, *[(name,) for name in RESEARCH])
def research_rules_equal_one_process_and_resume_on_other_shards(name):
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    first = {"rows": [Shard(0)], "columns": [Shard(1)], "replicated": [Replicate()], "vector": [Shard(0)]}
    second = first | {"rows": [Shard(1)], "columns": [Shard(0)]}

    def inputs(step, ranks):
        """Each rank has its own. One Hessian comes in shards."""
        if name != "inputs":
            return {}
        hessians, logits = (
            [random_tree(10 * step + each, shapes=shapes, scale=3.0) for each in ranks]
            for shapes in (RESEARCH_SHAPES, {"rows": (3,), "columns": (2,)})
        )
        hessian = {key: torch.stack([each[key].abs() for each in hessians]).mean(0) for key in RESEARCH_SHAPES}
        hessian["rows"] = random_tree(step, shapes=RESEARCH_SHAPES)["rows"].abs()
        if len(ranks) == 1:
            hessian["rows"] = distribute_tensor(hessian["rows"], mesh, [Shard(0)])
        return {
            "hessian": hessian,
            "max_logits": {key: torch.stack([each[key] for each in logits]).amax(0) for key in logits[0]},
        }

    def made(values, placements):
        params = {key: each.requires_grad_() for key, each in laid_out(values, mesh, placements).items()}
        return params, gx.Optimizer(params.items(), RESEARCH[name]())

    def run(params, opt, placements, steps):
        for step in steps:
            for key, grad in laid_out(random_tree(step + 1, shapes=RESEARCH_SHAPES), mesh, placements).items():
                params[key].grad = grad
            opt.step(**inputs(step, [rank]))
        return whole({key: each.detach() for key, each in params.items()})

    params, opt = made(start := random_tree(0, shapes=RESEARCH_SHAPES), first)
    halfway = run(params, opt, first, range(3))
    params, resumed = made(halfway, second)
    resumed.load_state_dict(whole(opt.state_dict()))
    expected = Run(RESEARCH[name](), start, False, replica_group=False)
    for step in range(5):
        expected.step(random_tree(step + 1, shapes=RESEARCH_SHAPES), **inputs(step, [0, 1]))
    assert_close(run(params, resumed, second, range(3, 5)), expected.params, atol=2e-3 if name == "galore" else 1e-5)
    if name == "noise":
        assert resumed.explain().endswith("Every stage is fused")


@scenario(2)
def replicas_agree_on_tensor_inputs():
    run = Run(gx.chain(gx.sophia(1.0, (0.0, 0.0), 1.0, weight_decay=0.0), gx.qk_clip(1.0)), [2.0, 2.0])
    own = torch.tensor([[2.0, 16.0], [4.0, 0.0]])[dist.get_rank()]
    assert_close(run.step([1.5, 4.0], hessian={"p": own}, max_logits={"p": own}).p, [1.5 / 2, 1.5 / 4])


@scenario(2)
def low_rank_with_8_bit_state_resumes_from_a_distributed_checkpoint():
    def made():
        net = fully_shard(model(2100), mesh=init_device_mesh("cpu", (2,)))
        return net, gx.Optimizer(net.named_parameters(), gx.galore(0.01, 2, 3, state_dtype=torch.int8))

    (net, opt), (other, resumed), rank = made(), made(), dist.get_rank()
    train(net, opt, range(2), rank, 2)
    weights, state = dcp_state.get_state_dict(net, opt)
    moment = state["state"]["2.weight"]["exp_avg"]
    assert (moment.dtype, moment.shape) == (torch.int8, (2, 2100))
    dcp.save({"weights": weights, "state": state}, checkpoint_id=FOLDER / "low_rank")
    weights, state = dcp_state.get_state_dict(other, resumed)
    dcp.load({"weights": weights, "state": state}, checkpoint_id=FOLDER / "low_rank")
    dcp_state.set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
    for each in ((net, opt), (other, resumed)):
        train(*each, range(2, 5), rank, 2)
    assert_same_bits(whole(other.state_dict()), whole(net.state_dict()))
