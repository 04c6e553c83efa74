"""partition, accumulate, schedules, and swapping in evaluation weights."""

import math
import re

import pytest
import torch

import gradtx as gx
from tests.support.runs import Run, assert_close, assert_same_bits, matrix_or_not, random_tree, saved_and_loaded

AB = {"a": [0.0, 0.0], "b": [0.0]}
SWAPPING = [gx.chain(gx.adamw(0.1), gx.average_weights(0.5)), gx.schedule_free_adamw(0.1)]


@pytest.mark.parametrize("build", [gx.Transform.init, lambda tx, params: gx.Optimizer(params.items(), tx)])
@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gx.partition({"embed|weight|conv|gain": gx.sgd(0.1)}), "parameter 'bias'"),
        (gx.partition({"x": gx.sgd(0.1)}, by=lambda name, param: "x" if param.ndim else "y"), "'gain'.*'y'"),
        (gx.partition({"*.bais": gx.sgd(0.1)}, default=gx.adamw()), r"'\*.bais' matches no"),
        (gx.partition({"*": gx.sgd(0.1), "bias": gx.freeze()}), "'bias' matches no"),
    ],
)
def test_unmatched_parameter_or_pattern_is_named(build, tx, message):
    with pytest.raises(ValueError, match=message):
        build(tx, random_tree(0))


def test_patterns_need_names():
    with pytest.raises(ValueError, match="named_parameters"):
        gx.Optimizer([torch.ones(1)], gx.partition({"*": gx.sgd(0.1)}))


@pytest.mark.parametrize(
    "reads",
    [lambda name: "embed" in name, lambda name: name == "embed", re.compile("embed").search, str, {"a"}.__contains__],
)
def test_a_function_that_reads_names_needs_them(reads):
    with pytest.raises(ValueError, match="named_parameters"):
        gx.Optimizer(
            [torch.ones(1)], gx.partition({"x": gx.sgd(0.1)}, by=lambda name, _: reads(name), default=gx.adamw())
        )


def test_a_function_that_ignores_names_needs_none():
    tx = gx.partition({"matrix": gx.muon()}, by=matrix_or_not)
    assert gx.Optimizer([torch.ones(2, 2)], tx).param_groups[0]["branch"] == ("matrix",)
    with pytest.raises(ValueError, match="no branch for the parameter '0'"):
        gx.Optimizer([torch.ones(2)], tx)


def test_the_parts_of_a_named_group_have_distinct_names():
    group = {"params": random_tree(0).items(), "name": "all"}
    opt = gx.Optimizer([group], gx.partition({"embed": gx.lion()}, default=gx.adamw()))
    assert [each["name"] for each in opt.param_groups] == ["all/embed", "all/default"]


def test_a_scheduler_that_cannot_reach_a_branch_is_reported():
    branches = {"gain": gx.freeze(), "embed": gx.adafactor()}
    run = Run(gx.partition(branches, default=gx.adamw()), random_tree(0), False)
    torch.optim.lr_scheduler.ExponentialLR(run.opt, 0.5)
    with pytest.warns(UserWarning, match="embed/scale_by_relative_step") as caught:
        run.train([0])
    assert len(caught) == 1


def test_branches_equal_separate_optimizers(compile):
    inner = gx.partition({"embed": gx.lion(0.01)}, default=gx.adafactor())
    run = Run(gx.partition({"bias": gx.sgd(0.1, 0.9), "gain": gx.freeze()}, default=inner), random_tree(0), compile)
    separate = {"bias": gx.sgd(0.1, 0.9), "embed": gx.lion(0.01), "conv": gx.adafactor(), "gain": gx.sgd(0.0)}
    alone = {name: Run(tx, {name: random_tree(0)[name]}, False) for name, tx in separate.items()}
    for seed in range(3):
        for each in (run, *alone.values()):
            each.step(random_tree(seed))
    for name, each in alone.items():
        assert_close(run.params[name], each.params[name])


def test_a_clip_spans_the_branches_after_it_but_covers_only_its_own_inside_one(compile):
    clip, grads = gx.clip_by_global_norm(1.0), {"a": [3.0, 4.0], "b": [12.0]}
    before = Run(gx.chain(clip, gx.partition({"a": gx.chain(), "b": gx.chain()})), AB, compile).step(grads)
    assert_close(before.params["a"], [3 / 13, 4 / 13])
    inside = Run(gx.partition({"a": clip, "b": gx.chain()}), AB, compile).step(grads)
    assert_close(inside.params, {"a": torch.tensor([0.6, 0.8]), "b": torch.tensor([12.0])})


def test_a_gate_in_a_branch_holds_that_branch_alone_even_in_later_stages(compile):
    branches = gx.partition({"a": gx.skip_nonfinite()}, default=gx.chain())
    run = Run(gx.chain(branches, gx.clip_by_global_norm(1.0), gx.adamw(0.1)), AB, compile)
    before = run.snapshot()
    after = run.step({"a": [math.nan, 1], "b": [2.0]}).snapshot()
    assert_same_bits((after["params"]["a"], after["state"]["a"]), (before["params"]["a"], before["state"]["a"]))
    assert_close(run.params["b"], [-0.1])
    assert run.metric("skipped") == 1


def test_a_torch_scheduler_scales_every_branchs_own_rate(compile):
    run = Run(gx.partition({"a": gx.sgd(1.0), "b": gx.sgd(0.25)}), AB, compile)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.opt, 0.5)
    assert [(group["param_names"], group["lr"]) for group in run.opt.param_groups] == [(["a"], 1.0), (["b"], 0.25)]
    for _ in range(2):
        run.step({"a": [1, 1], "b": [1]})
        scheduler.step()
    assert_close(run.params, {"a": torch.tensor([-1.5, -1.5]), "b": torch.tensor([-0.375])})


def test_nan_does_not_stay_in_an_accumulator(compile):
    run = Run(gx.chain(gx.skip_nonfinite(), gx.accumulate(2), gx.sgd(0.1)), 1.0, compile)
    assert [run.step(grad).metric("skipped") for grad in (math.nan, 1, 1, 1, 1)] == [1, 0, 0, 0, 0]
    assert_close(run.p, 0.8)


def test_guard_after_accumulate_skips_one_window(compile):
    run = Run(gx.chain(gx.accumulate(2), gx.skip_nonfinite(), gx.sgd(0.1)), 1.0, compile)
    assert [run.step(grad).metric("skipped") for grad in (math.nan, 1, 1, 1)] == [0, 1, 0, 0]
    assert_close(run.p, 0.9)


def test_accumulate_counts_none_as_zero_and_leaks_nothing(compile):
    run = Run(gx.chain(gx.accumulate(2), gx.sgd(1.0, weight_decay=0.5)), {"a": 0.0, "b": 0.0, "c": 1.0}, compile)
    run.step({"a": 4.0}).step({"b": 2.0})
    assert [param.item() for param in run.params.values()] == [-2, -1, 1]
    run.step({"b": 2.0}).step({"b": 4.0})
    assert [param.item() for param in run.params.values()] == [-2, -3.5, 1]


def test_accumulate_passes_on_the_mean_of_inputs(compile):
    by_loss = gx.per_tensor("by_loss", lambda state, grad, param, *, loss: (grad * loss, state))
    run = Run(gx.chain(gx.accumulate(2), by_loss), 0.0, compile)
    assert [run.step(1.0, loss=loss).p.item() for loss in (1.0, 3.0, 10.0, 20.0)] == [0, 2, 2, 17]


def test_element_gate_before_accumulate_is_refused():
    with pytest.raises(ValueError, match="Put mask_zero_grads after accumulate"):
        gx.chain(gx.mask_zero_grads(), gx.accumulate(2))


@pytest.mark.parametrize(("guard_first", "expected"), [(True, [1, 1, 3]), (False, [1, 1, 4])])
def test_skipped_step_advances_only_a_schedule_before_the_guard(compile, guard_first, expected):
    stages = [gx.skip_nonfinite(), gx.scale_by_lr(gx.schedules.linear(1, 5, 4))]
    run = Run(gx.chain(*stages if guard_first else reversed(stages)), 0.0, compile)
    assert [-run.step(grad).p.item() for grad in (1, math.nan, 1)] == pytest.approx(expected)


def test_a_group_sets_a_schedules_peak_and_a_call_replaces_its_value(compile):
    run = Run(gx.scale_by_lr(gx.schedules.linear(1.0, 0.0, 4)), 0.0, compile).step(0.0)
    assert run.opt.param_groups[0]["lr"] == 1
    run.opt.param_groups[0]["lr"] = 4.0
    assert run.step(1.0).p == -3
    assert run.step(1.0, lr=10.0).p == -13


def test_schedule_on_max_norm_is_a_clipping_warmup(compile):
    run = Run(gx.clip_by_global_norm(gx.schedules.join([4.0, 1.0], [2])), 0.0, compile)
    assert [run.step(100.0).p.item() for _ in range(3)] == pytest.approx([4, 8, 9])


def test_one_of_a_pair_can_be_scheduled(compile):
    scheduled = Run(gx.adamw(0.1, (0.9, gx.schedules.linear(0.5, 0.9, 2))), random_tree(0), compile)
    by_hand = Run(gx.adamw(0.1), random_tree(0), compile)
    for seed, beta2 in enumerate([0.5, 0.7, 0.9, 0.9]):
        by_hand.step(random_tree(seed), betas=(0.9, beta2))
    assert_close(scheduled.train(range(4)).params, by_hand.params)


@pytest.mark.filterwarnings("error:.*changed while")
@pytest.mark.parametrize("tx", SWAPPING, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swapping_back_restores_the_exact_bits(compile, tx, dtype):
    run = Run(tx, random_tree(0, dtype), compile).train(range(3))
    before = run.snapshot()
    run.opt.eval()
    run.opt.eval()
    assert not torch.equal(run.params["embed"], before["params"]["embed"])
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        run.train([3])
    run.opt.train()
    assert_same_bits(run.snapshot(), before)


@pytest.mark.parametrize("tx", SWAPPING, ids=repr)
def test_weights_loaded_while_swapped_are_not_dropped_in_silence(tx):
    run = Run(tx, random_tree(0), False).train(range(3))
    before = run.snapshot()
    run.opt.eval()
    run.params["bias"].detach().fill_(7.0)
    with pytest.warns(UserWarning, match="'bias' changed while"):
        run.opt.train()
    assert_same_bits(run.snapshot(), before)


@pytest.mark.filterwarnings("error:.*changed while")
@pytest.mark.parametrize("tx", SWAPPING, ids=repr)
def test_checkpoint_records_the_mode(compile, tx):
    first = Run(tx, random_tree(0), compile).train(range(3))
    first.opt.eval()
    second = Run(tx, first.params, compile)
    second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        second.train([3])
    second.opt.train()
    assert_same_bits(second.train([3]).snapshot(), Run(tx, random_tree(0), compile).train(range(4)).snapshot())


@pytest.mark.parametrize("tx", SWAPPING, ids=repr)
def test_pure_evaluation_weights_equal_the_swapped_ones(tx):
    params, run = random_tree(0), Run(tx, random_tree(0), False).train(range(3))
    state = tx.init(params)
    assert_same_bits(gx.eval_params(tx, state, params), params)
    for seed in range(3):
        updates, state = tx(state, random_tree(seed), params)
        params = gx.apply_updates(params, updates)
    run.opt.eval()
    assert_close(gx.eval_params(tx, state, params), run.params)
