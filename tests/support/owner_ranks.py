"""Scenarios in which ranks share the work of matrix rules."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import gradtx as gx
from gradtx.compiler.planning import buckets
from tests.support import ranks
from tests.support.ranks import assert_shards_match_one_process, count_collectives, scenario, whole
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree
from tests.support.user_rules import polar_factor
from tests.support.watching import shapes_of_calls

# Uneven shards, an empty one, and a bucket with fewer members than ranks.
SHAPES = {"a": (5, 5), "b": (5, 5), "c": (5, 5), "d": (5, 5), "e": (5, 5), "row": (1, 1), "cube": (3, 3, 3)}
RULES = {
    "polar": lambda: gx.chain(gx.trace(), polar_factor(in_buckets=True), gx.record("step")),
    "normuon": lambda: gx.normuon(0.01, view="batch"),
    "soap": lambda: gx.chain(gx.soap(0.01, precondition_frequency=2), gx.average_weights()),
    "shampoo": lambda: gx.shampoo(0.01, ridge=1e-3, precondition_frequency=2, block_size=3),
}
LAYOUTS = {
    "fsdp2": ((2,), [Shard(0)]),
    "hsdp": ((2, 2), [Replicate(), Shard(0)]),
    "two_axes": ((2, 2), [Shard(0), Shard(1)]),
}


def steps(shapes=SHAPES, count=6):
    found = [random_tree(seed, torch.float64, shapes) for seed in range(count)]
    del found[1]["b"]
    return found


def parameters(shapes, placements=(Shard(0),)):  # noqa: B008
    mesh, params = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for name, value in random_tree(0, shapes=shapes).items():
        params[name] = nn.Parameter(distribute_tensor(value, mesh, placements))
        params[name].grad = params[name].detach().clone()
    return params


@scenario(2, *([name, "fsdp2", True] for name in RULES))
@scenario(4, *([name, layout, False] for name, layout in zip(RULES, ("hsdp", "two_axes") * 2, strict=True)))
def owners_match_one_process(name, layout, compile):
    shape, placements = LAYOUTS[layout]
    mesh, tolerance = init_device_mesh("cpu", shape), 1e-3 if name == "normuon" else 1e-8
    with mock.patch.object(buckets, "BUCKET_ELEMENTS", 30):
        opt = assert_shards_match_one_process(RULES[name](), steps(), mesh, lambda _: placements, compile, tolerance)
    if name == "soap":
        state = opt.state_dict()["state"][0]
        assert state["basis_1"].to_local().numel() < 25
        opt.eval()


@scenario(2, *([name] for name in RULES))
def replicas_share_the_work(name):
    start = random_tree(9, torch.float64, SHAPES)
    shared, alone = Run(RULES[name](), start, replica_group=dist.group.WORLD), Run(RULES[name](), start, False)
    for grads in steps():
        tolerance = 1e-3 if name == "normuon" else 1e-8
        assert_close(shared.step(grads).snapshot(), alone.step(grads).snapshot(), rtol=tolerance, atol=tolerance)
    assert "this rank computes" in shared.opt.explain()
    if name == "polar":
        assert count_collectives(shared.opt.step) == 3


@scenario(2)
def users_rule_is_batched_and_shared():
    opt = gx.Optimizer(parameters({str(at): (5, 4) for at in range(6)}).items(), polar_factor())
    opt.step()
    assert shapes_of_calls(opt.step, "_linalg_svd") == [(3, 5, 4)]
    assert count_collectives(opt.step) == 2
    assert "Collectives: 2\nBuckets of polar: 6 tensors in 1 buckets; this rank computes 3" in opt.explain()


@scenario(2)
@scenario(3)
@scenario(4)
def each_rank_does_its_share_of_the_matmuls_and_sends_16_bits():
    kinds = [(24, 8), (8, 8), (32, 8), (8, 32)]
    shapes = {f"{layer}.{at}": shape for layer in range(7) for at, shape in enumerate(kinds)}
    opt, alone = gx.Optimizer(parameters(shapes).items(), gx.muon()), Run(gx.muon(), random_tree(0, shapes=shapes))
    counts = []
    for step in (opt.step, alone.train([1]).opt.step):
        step()
        with FlopCounterMode(display=False) as counter:
            step()
        counts.append(counter.get_total_flops())
    assert 0 < counts[0] <= 1.2 * counts[1] / dist.get_world_size()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending:
        opt.step()
    assert sending.call_count == 2 * len(kinds)
    own_bytes = 2 * sum(map(math.prod, shapes.values())) / dist.get_world_size()
    assert sum(call.args[1].nbytes for call in sending.call_args_list) < 2 * 1.4 * own_bytes


@scenario(2)
def experts_that_are_sharded_whole_are_not_sent():
    shapes, mesh = {"a": (3, 8, 4), "b": (3, 8, 4), "one": (1, 4, 4)}, init_device_mesh("cpu", (2,))
    tx = gx.muon(0.01, view="batch", split=2)
    opt = assert_shards_match_one_process(tx, steps(shapes), mesh, lambda _: [Shard(0)], True, 1e-3)
    assert count_collectives(opt.step) == 0
    assert "Collectives" not in opt.explain()


@scenario(2)
def explain_counts_the_collectives_of_periodic_rules():
    opt = gx.Optimizer(parameters({"a": (4, 4), "b": (4, 4)}).items(), gx.shampoo(precondition_frequency=2))
    opt.step()
    plain, due = count_collectives(opt.step), count_collectives(opt.step)
    assert f"Collectives: {plain}, and up to {due - plain} more" in opt.explain()


@scenario(2)
@scenario(3)
def preconditioners_stay_with_their_owners_and_go_into_shards_for_a_checkpoint():
    params = parameters({str(at): (6, 60) for at in range(6)})
    opt = gx.Optimizer(params.items(), gx.soap(0.01, precondition_frequency=2))
    opt.step()
    for _ in range(2):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending:
            opt.step(), opt.step()
        own_basis = 4 * 60 * 60 * len(params) / dist.get_world_size()
        assert max(call.args[1].nbytes for call in sending.call_args_list) < own_basis / 2
        held = [opt.state[param]["basis_1"].shape for param in params.values()]
        assert held.count((60, 60)) == len(params) // dist.get_world_size() == len(params) - held.count((0,))
        for entries in whole(opt.state_dict()["state"]).values():
            assert_close(entries["basis_1"] @ entries["basis_1"].T, torch.eye(60))


@scenario(4)
def stepping_inside_backward_warns_under_hsdp():
    net = nn.Linear(2, 2)
    fully_shard(net, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    opt = gx.Optimizer(net.parameters(), gx.sgd(0.1), in_backward=True, compile=False)
    with pytest.warns(UserWarning, match="almost no memory under HSDP"):
        net(torch.ones(2)).sum().backward()
    opt.step()


@scenario(2)
def error_on_one_owner_reaches_every_rank():
    params = parameters({"a": (4, 4), "b": (4, 4)})
    tx = gx.per_tensor("inverse", lambda state, grad, param: (torch.linalg.inv(grad), state))
    opt, before = gx.Optimizer(params.items(), tx), whole(params)
    params["b"].grad.zero_()
    with pytest.raises(
        RuntimeError, match="singular" if dist.get_rank() else "inverse raised an error on another rank"
    ):
        opt.step()
    assert_same_bits(whole(params), before)


def mixture_of_experts():
    """Five experts, with fused gate and up weights, and sizes that neither two nor three ranks divide."""
    import transformers

    sizes = {"vocab_size": 23, "hidden_size": 7, "moe_intermediate_size": 5, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 5, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, tie_word_embeddings=True, experts_implementation="eager")
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config).double()


def train_experts(net, opt, steps, is_sharded=True):
    for step in steps:
        tokens = torch.randint(23, (6, 9), generator=torch.Generator().manual_seed(step))
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()] if is_sharded else tokens
        opt.zero_grad()
        logits = net(tokens[:, :-1]).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        opt.step()


def expert_run(name, is_sharded):
    net = mixture_of_experts()
    if is_sharded:
        fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    tx = gx.muon_with_adamw(net, 0.01, split={"*gate_up_proj": 2}, verbose=False)
    if name == "shampoo":
        tx = gx.shampoo(0.01, ridge=1e-2, precondition_frequency=2)
    return net, gx.Optimizer(net.named_parameters(), gx.chain(gx.clip_by_global_norm(1.0), tx), compile=is_sharded)


@scenario(2, ["muon"], ["shampoo"])
@scenario(3, ["muon"], ["shampoo"])
def experts_train_on_two_ranks_and_resume_on_three(name):
    (net, opt), (expected, expected_opt) = expert_run(name, True), expert_run(name, False)
    folder, start = ranks.FOLDER / f"experts_{name}", whole(mixture_of_experts().state_dict())
    if dist.get_world_size() == 2:
        train_experts(net, opt, range(3))
        dcp.save(ranks.checkpoint_state(net, opt), checkpoint_id=folder)
    else:
        state = ranks.checkpoint_state(net, opt)
        dcp.load(state, checkpoint_id=folder)
        dcp_state.set_state_dict(net, opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train_experts(net, opt, range(3, 5))
    train_experts(expected, expected_opt, range(5), is_sharded=False)
    for key, got in whole(net.state_dict()).items():
        wanted = expected.state_dict()[key]
        assert (got - wanted).norm() < 0.03 * (wanted - start[key]).norm(), key
