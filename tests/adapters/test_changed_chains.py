"""Resuming with another chain or model, by `strict=False`."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import gradtx as gx
from tests.adapters.test_checkpoints import released_chains
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree, saved_and_loaded


def moved(run, tx, params=None, compile=False):
    following = Run(tx, params or run.params, compile)
    return following, following.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()), strict=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*released_chains(), "int8", "soap"])
def test_the_same_chain_keeps_everything(name, dtype):
    more = {"int8": gx.chain(gx.trace(), gx.adamw(state_dtype=torch.int8)), "soap": gx.soap(precondition_frequency=3)}
    tx, params = (released_chains() | more)[name], random_tree(0, dtype, {"big": (64, 70), "bias": (3,)})
    first = Run(tx, params, False).train(range(4))
    second, report = moved(first, tx)
    assert (report.started, report.dropped) == ([], [])
    assert_same_bits(second.train(range(4, 7)).snapshot(), first.train(range(4, 7)).snapshot())


def test_a_new_guard_starts_fresh_beside_intact_moments_and_the_strict_error_tells_how(compile):
    first = Run(gx.chain(gx.trace(0.0), gx.adamw(0.1)), {"w": [1.0]}, compile).train(range(3))
    tx = gx.chain(gx.skip_on_spike(), gx.adamw(0.1))
    with pytest.raises(ValueError, match=r"strict=False.*strict_loading=False"):
        Run(tx, first.params).opt.load_state_dict(first.opt.state_dict())
    second, report = moved(first, tx, compile=compile)
    assert "w: scale_by_adam.exp_avg" in report.kept
    assert "shared: skip_on_spike.loss_history" in report.started
    assert report.dropped == ["group 0: momentum", "w: momentum_buffer"]
    assert "Dropped: momentum (group 0), momentum_buffer (w)" in str(report)
    assert_close(second.train([3]).params, first.train([3]).params)
    assert second.step([1.0], loss=math.nan).opt.skips()[0].step == 5


@pytest.mark.parametrize(("steps", "window"), [(5, 12), (21, 4), (21, 12), (21, 100)])
def test_a_history_is_carried_into_another_window(compile, steps, window):
    losses, first = 1 + torch.rand(steps), Run(gx.skip_on_spike(8, watch=["loss"]), 1.0, compile)
    for loss in losses:
        first.step(0.0, loss=loss)
    second, report = moved(first, gx.skip_on_spike(window, watch=["loss"]), compile=compile)
    assert report.started == []
    latest = losses[-min(8, window) :]
    z_score = float((9 - latest.mean()) / latest.std())
    assert second.step(0.0, loss=9.0).metric("loss_z_score") == pytest.approx(
        z_score, rel=0.06 if window > 20 else 1e-4
    )
    if window == 4:  # The oldest value has made room.
        latest = torch.cat([latest[1:], torch.tensor([9.0])])
        assert_close(second.step(0.0, loss=1.0).opt.metrics["loss_z_score"], (1 - latest.mean()) / latest.std())


@pytest.mark.parametrize(
    ("old", "new", "rates"),
    [
        (0.5, gx.schedules.linear(0.1, 0, 2), [0.1, 0.05]),
        (gx.schedules.linear(0.5, 0, 10), gx.schedules.linear(0.1, 0, 4), [0.05, 0.025]),
        (gx.schedules.linear(0.5, 0, 10), 0.1, [0.1, 0.1]),
        (0.5, 0.1, [0.5, 0.5]),
    ],
)
def test_a_new_schedule_is_not_overridden_by_the_saved_rate(old, new, rates):
    second, _ = moved(Run(gx.adamw(old), 1.0, False).step(1.0).step(1.0), gx.adamw(new))
    assert_close([second.step(1.0).metric("lr") for _ in rates], rates)


def test_state_follows_its_stage_into_a_partition_and_past_a_stage_that_takes_its_names():
    first = Run(gx.adamw(0.1), {"a": [1.0], "b": [1.0], "gone": [1.0], "grown": [1.0]}, False).train(range(3))
    tx = gx.chain(gx.partition({"a": gx.lion()}, default=gx.adamw()), gx.ema(0.5))
    second, report = moved(first, tx, {"new": [1.0], "b": [1.0], "a": [1.0], "grown": [1.0, 2.0]})
    state, old = second.snapshot()["state"], first.snapshot()["state"]
    assert_same_bits(state["b"]["default/scale_by_adam.exp_avg"], old["b"]["exp_avg"])
    assert [state[name]["step"] for name in ("b", "new", "grown")] == [3, 0, 0]
    assert not state["b"]["exp_avg"].any()
    assert not state["a"]["a/scale_by_lion.exp_avg"].any()
    assert {"gone: exp_avg", "a: exp_avg", "grown: step"} <= set(report.dropped)


def test_dtypes_are_converted_and_a_new_entry_starts_alone():
    first = Run(gx.adamw(), {"w": torch.randn(64, 64)}, False).train(range(3))
    second, report = moved(first, gx.adamw(amsgrad=True, state_dtype=torch.bfloat16))
    assert "w: scale_by_adam.max_exp_avg_sq" in report.started
    assert_same_bits(second.snapshot()["state"]["w"]["exp_avg"], first.snapshot()["state"]["w"]["exp_avg"].bfloat16())
    third, _ = moved(moved(first, gx.adamw(state_dtype=torch.int8))[0], gx.adamw())
    assert_close(third.snapshot()["state"], first.snapshot()["state"], rtol=0.1, atol=1e-3)


def test_training_weights_come_back_though_the_new_chain_has_no_average():
    first = Run(gx.chain(gx.adamw(0.1), gx.average_weights()), [1.0], False).train(range(3))
    weights = first.p.clone()
    first.opt.eval()
    second, _ = moved(first, gx.adamw(0.1))
    second.opt.load_state_dict(second.opt.state_dict())
    second.opt.train()
    assert_same_bits(second.p, weights)


def test_the_first_checkpoints_of_format_1_take_a_new_chain_and_give_their_step():
    saved = torch.load(Path(__file__).parents[1] / "checkpoints" / "format1_adamw.pt", weights_only=True)
    run = Run(gx.chain(gx.skip_on_spike(12), gx.adamw(gx.schedules.linear(0.5, 0, 9))), saved["params"], False)
    run.opt.load_state_dict(saved["optimizer"], strict=False)
    assert_same_bits(run.snapshot()["state"]["embed"]["exp_avg"], saved["optimizer"]["state"][0]["exp_avg"])
    assert run.step(saved["grads"], loss=1.0).metric("lr") == 0.5
    assert run.step(saved["grads"], loss=math.nan).opt.skips()[0].step == 6


def test_unnamed_parameters_in_other_groups_are_refused_since_nothing_tells_them_apart():
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    saved = gx.Optimizer([a, b], gx.adamw()).state_dict()
    with pytest.raises(ValueError, match="names"):
        gx.Optimizer([{"params": [b]}, {"params": [a]}], gx.adamw()).load_state_dict(saved, strict=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_has_its_old_keys_and_takes_a_new_chain(tmp_path, caplog):
    model = torch.nn.Linear(2, 1)
    first = gx.Optimizer(model.named_parameters(), gx.chain(gx.skip_nonfinite(), gx.adamw()), compile=False)
    for scale in (1.0, math.nan):
        (model(torch.ones(2)) * scale).sum().backward()
        first.step()
    saved = get_optimizer_state_dict(model, first)
    assert saved["param_groups"][0]["gradtx"].keys() == {"format", "chain", "mode", "with_state", "shared"}
    assert not saved["param_groups"][0]["gradtx"]["shared"]
    dcp.save(saved, checkpoint_id=tmp_path)
    second = gx.Optimizer(
        model.named_parameters(), gx.chain(gx.skip_on_spike(), gx.adamw(), gx.ema(0.5)), strict_loading=False
    )
    state_dict = get_optimizer_state_dict(model, second)
    dcp.load(state_dict, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, second, state_dict)
    assert_same_bits(second.state[model.weight]["scale_by_adam.exp_avg"], first.state[model.weight]["exp_avg"])
    assert not second.state[model.weight]["exp_avg"].any()
    assert [each.step for each in second.skips()] == [2]
    assert "skip_on_spike.loss_history" in caplog.text
    assert json.loads(saved["param_groups"][0]["gradtx"]["chain"])["run"]["skips"] == 1
