"""Loops that show the optimizer one param group at a time, as DeepSpeed does."""

import pytest
import torch

import gradtx as gx
from tests.support.runs import assert_close


def step_in_turns(opt, grads, way):
    groups = opt.param_groups
    params = [group["params"] for group in groups]
    for own, grad in zip(params, grads, strict=True):
        own[0].grad = torch.full_like(own[0], grad)
        for group, each in zip(groups, params, strict=True):
            group["params"] = each if way == "hidden" or each is own else []
        opt.param_groups = [group for group in groups if way == "emptied" or group["params"] is own]
        opt.step()
    opt.param_groups = groups
    for group, each in zip(groups, params, strict=True):
        group["params"] = each


def groups_of_ones(count=2):
    return [{"params": [torch.ones(3, requires_grad=True)]} for _ in range(count)]


@pytest.mark.parametrize("way", ["hidden", "emptied"])
@pytest.mark.parametrize("grads", [[(1, 1), (-0.1, -0.1)], [(1, -2, 3), (-0.1, 5, 0), (2, 1, 1)]], ids=["two", "three"])
def test_each_group_keeps_its_own_state(way, grads, compile):
    ours = gx.Optimizer(groups_of_ones(len(grads[0])), gx.adamw(0.1, weight_decay=0), compile=compile)
    theirs = torch.optim.AdamW(groups_of_ones(len(grads[0])), 0.1, weight_decay=0)
    for each in grads:
        step_in_turns(ours, each, way)
        step_in_turns(theirs, each, way)
    assert_close(*([group["params"] for group in opt.param_groups] for opt in (ours, theirs)))
    assert len(ours.state_dict()["state"]) == len(grads[0])


@pytest.mark.parametrize("way", ["hidden", "emptied"])
@pytest.mark.parametrize(
    "tx",
    [gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), gx.adamw(gx.schedules.cosine(0.1, 9)), gx.prodigy()],
    ids=["total", "schedule", "shared_state"],
)
def test_chain_that_spans_all_groups_is_refused(way, tx):
    opt = gx.Optimizer(groups_of_ones(), tx, compile=False)
    with pytest.raises(ValueError, match="one param group at a time"):
        step_in_turns(opt, (1, 1), way)


def test_parameter_that_still_exists_hands_its_state_to_no_other():
    old, new = (torch.ones(3, requires_grad=True) for _ in range(2))
    opt = gx.Optimizer([old], gx.adamw(), compile=False)
    old.grad = torch.ones(3)
    opt.step()
    opt.param_groups[0]["params"] = [new]
    opt.step()
    assert (opt.state[old]["step"], opt.state[new]["step"]) == (1, 0)
