import copy
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import gradtx as gx
from tests.support.runs import (
    Run,
    assert_close,
    assert_same_bits,
    exhaustive,
    full_stack,
    optimizers,
    random_tree,
    saved_and_loaded,
)

ADAMW = gx.adamw(0.1, weight_decay=0)
FIXTURES = Path(__file__).parents[1] / "checkpoints"


def guarded(tx):
    return gx.chain(gx.skip_on_spike(6), gx.clip_by_norm_history(2.0), tx)


def released_chains():
    """The chains of the files in `checkpoints/`. Like the files, they must never change."""
    every_stage = gx.chain(gx.accumulate(3), gx.adamw(gx.schedules.cosine(0.01, 9)), gx.average_weights())
    return {name: guarded(tx) for name, tx in {**optimizers(), "accumulate_schedule_average": every_stage}.items()}


def resumed(run, tx, compile=True):
    following = Run(tx, run.params, compile)
    following.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    return following


@pytest.mark.parametrize("name", released_chains())
@pytest.mark.parametrize(
    ("compile", "dtype"),
    [
        ("eager", torch.float32),
        ("planned", torch.float32),
        exhaustive("eager", torch.bfloat16),
        exhaustive("compiled", torch.bfloat16),
    ],
    indirect=["compile"],
    ids=str,
)
def test_resume_is_bit_identical(compile, name, dtype):
    tx = released_chains()[name]
    first = Run(tx, random_tree(0, dtype), compile).train(range(4))
    second = resumed(first, tx, compile)
    assert_same_bits(second.train(range(4, 8)).snapshot(), first.train(range(4, 8)).snapshot())


@pytest.mark.parametrize("name", released_chains())
def test_format_1_loads_whole_and_goes_on_as_it_did(compile, name):
    fixture = torch.load(FIXTURES / f"format1_{name}.pt", weights_only=True)
    run = Run(released_chains()[name], fixture["params"], compile)
    run.opt.load_state_dict(fixture["optimizer"])
    again = run.opt.state_dict()
    assert_same_bits(again["state"], fixture["optimizer"]["state"])
    assert_same_bits(*(each["param_groups"][0]["gradtx"]["shared"] for each in (again, fixture["optimizer"])))
    assert_close(
        run.step(fixture["grads"], loss=1.0).step(fixture["grads"], loss=1.0).params,
        fixture["params_after"],
        atol=1e-3 if name == "muon" else 1e-5,
    )


def test_spike_two_steps_after_a_resume_is_skipped(compile):
    second = resumed(Run(full_stack(16), random_tree(0), compile).train(range(12)), full_stack(16), compile)
    assert second.train([12]).step(random_tree(13), loss=50.0).metric("skipped") == 1


def test_loaded_state_follows_a_parameter_that_is_replaced_before_the_next_step():
    run = resumed(Run(ADAMW, [1.0]).step([1.0]), ADAMW)
    run.opt.param_groups[0]["params"][0] = run.params["p"] = run.p.clone().requires_grad_()
    assert run.step([1.0]).snapshot()["state"]["p"]["step"] == 2


def test_loaded_state_is_not_shared(compile):
    tx = gx.chain(gx.skip_on_spike(), ADAMW)
    a, b = Run(tx, 1.0, compile).step(1, loss=1.0), Run(tx, 1.0, compile)
    b.opt.load_state_dict(a.opt.state_dict())
    before = a.snapshot()
    b.step(5, loss=2.0)
    assert_same_bits(a.snapshot(), before)
    assert_close(a.step(1, loss=1.0).p, 0.8)


@pytest.mark.parametrize("options", [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}], ids=str)
def test_distributed_checkpoint_helpers_run_no_step_and_lose_nothing(compile, options):
    def build():
        model = torch.nn.ParameterDict({"frozen": torch.ones(2), "w": torch.ones(2)})
        model.frozen.requires_grad_(False)
        return model, gx.Optimizer(model.named_parameters(), gx.chain(gx.skip_on_spike(), ADAMW), compile=compile)

    (model, opt), (other_model, other), options = build(), build(), StateDictOptions(**options)
    get_optimizer_state_dict(model, opt, options=options)
    model.w.grad = torch.ones(2)
    opt.step(loss=1.0)
    assert_close(model.w.detach(), [0.9, 0.9])
    set_optimizer_state_dict(other_model, other, get_optimizer_state_dict(model, opt, options=options), options=options)
    assert_same_bits(*((each.state_dict()["state"], each.param_groups[0]["gradtx"]["shared"]) for each in (other, opt)))


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_state_is_matched_by_name(compile, prefix):
    first = Run(ADAMW, {"a": [1.0], "b": [1.0]}, compile).step({"a": [1], "b": [-2]})
    second = Run(ADAMW, {prefix + "b": [1.0], prefix + "a": [1.0]}, compile)
    second.opt.load_state_dict(first.opt.state_dict())
    assert_same_bits(
        {name.removeprefix(prefix): each for name, each in second.snapshot()["state"].items()},
        first.snapshot()["state"],
    )
    assert second.opt.param_groups[0]["param_names"] == [prefix + "b", prefix + "a"]


def newer(state_dict):
    state_dict["param_groups"][0]["gradtx"]["format"] = 2


AB = {"a": torch.ones(1), "b": torch.ones(2, 3)}


@pytest.mark.parametrize(
    ("tx", "params", "edit", "message"),
    [
        (full_stack(8), AB | {"b": torch.ones(3, 2)}, None, r"'b' has shape \(3, 2\) in it, but has shape \(2, 3\)"),
        (full_stack(8), {"a": AB["a"], "c": AB["b"]}, None, r"\['c'\].*\['b'\]"),
        (full_stack(8), AB | {"b": AB["b"].bfloat16()}, None, "compensation"),
        (full_stack(8), AB | {"b": AB["b"].double()}, None, "float64"),
        (full_stack(9), AB, None, r"\(9,\).*\(8,\)"),
        (gx.adamw(), AB, None, "skip_on_spike"),
        (gx.chain(gx.skip_on_spike(8), gx.lion()), AB, None, "scale_by_lion"),
        (gx.chain(gx.skip_on_spike(8), gx.adamw(amsgrad=True)), AB, None, "max_exp_avg_sq"),
        (full_stack(8), AB, newer, "format 2"),
        (full_stack(8), AB, lambda saved: saved["state"][1].pop("exp_avg"), "lacks"),
        (full_stack(8), AB, lambda saved: saved["param_groups"][0].update(lr=-1), "lr"),
        (full_stack(8), AB, lambda saved: saved.pop("state"), "not an optimizer's"),
    ],
)
def test_another_model_chain_or_format_is_refused_and_changes_nothing(tx, params, edit, message):
    saved = Run(tx, params, False).train([0]).opt.state_dict()
    if edit:
        edit(saved)
    run = Run(full_stack(8), AB, False).train([1])
    run.opt.param_groups[0]["lr"] = 0.5
    before = run.snapshot()
    with pytest.raises(ValueError, match=message):
        run.opt.load_state_dict(saved)
    assert_same_bits(run.snapshot(), before)
    assert run.opt.param_groups[0]["lr"] == 0.5


def test_stages_without_state_may_come_and_go(compile):
    plain = gx.adamw(0.1)
    more = gx.chain(gx.record("grad"), gx.clip_by_global_norm(1e9), gx.adamw(0.7), gx.adaptive_grad_clip(1e9))
    first = Run(plain, random_tree(0), compile).train(range(2))
    third = resumed(resumed(first, more, compile).train([2]), plain, compile)
    assert_close(third.train([3]).snapshot(), first.train([2, 3]).snapshot())


def test_a_second_stage_of_one_kind_does_not_take_the_firsts_value():
    saved = Run(gx.chain(ADAMW, gx.clip(0.01)), 1.0, False).step(1.0)
    with pytest.warns(UserWarning, match="clip.max_delta"):
        (group,) = resumed(saved, gx.chain(gx.clip(5.0), ADAMW, gx.clip(0.01))).opt.param_groups
    assert (group["clip.max_delta"], group["max_delta"]) == (5.0, 0.01)


def test_training_checkpoint_is_refused_while_the_weights_are_swapped():
    run = Run(gx.chain(ADAMW, gx.average_weights()), 1.0, False).step(1.0)
    saved = run.opt.state_dict()
    run.opt.eval()
    with pytest.raises(ValueError, match=r"train\(\)"):
        run.opt.load_state_dict(saved)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_run_can_switch_from_torchs_adamw(compile, amsgrad):
    run = Run(gx.chain(), random_tree(0) | {"complex": torch.tensor([1 + 2j])})
    run.opt = torch.optim.AdamW(run.params.values(), 0.02, (0.8, 0.9), weight_decay=0.3, amsgrad=amsgrad)
    grads = [random_tree(seed, scale=1 / seed) | {"complex": torch.tensor([seed - 1j])} for seed in range(1, 6)]
    run.step(grads[0]).step(grads[1])
    ours = Run(gx.chain(gx.skip_on_spike(), gx.adamw(amsgrad=amsgrad), gx.average_weights()), run.params, compile)
    ours.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    for each in grads[2:]:
        assert_close(ours.step(each, loss=1.0).params, run.step(each).params)


@pytest.mark.parametrize(
    ("tx", "peer"),
    [
        (gx.lion(), torch.optim.AdamW),
        (gx.adamw(amsgrad=True), torch.optim.AdamW),
        (gx.adamw(), torch.optim.SGD),
        (gx.adamw(), lambda params: torch.optim.Adam(params, weight_decay=0.1)),
    ],
)
def test_a_torch_checkpoint_that_would_be_misread_is_refused(tx, peer):
    run = Run(tx, [1.0], False).step([1])
    other = peer(copy.deepcopy(list(run.params.values())))
    (param,) = other.param_groups[0]["params"]
    param.grad = torch.ones_like(param)
    other.step()
    with pytest.raises(ValueError, match="cannot be loaded"):
        run.opt.load_state_dict(other.state_dict())


def test_state_that_a_distributed_checkpoint_drops_for_a_frozen_parameter_is_reported():
    def build():
        model = torch.nn.Linear(2, 2)
        return model, gx.Optimizer(model.named_parameters(), gx.schedule_free_adamw(), compile=False)

    model, opt = build()
    model(torch.ones(2)).sum().backward()
    opt.step()
    frozen, fresh = build()
    frozen.bias.requires_grad_(False)
    with pytest.warns(UserWarning, match=r"\['bias'\] had state"):
        set_optimizer_state_dict(frozen, fresh, get_optimizer_state_dict(model, opt))
    opt.eval()
    with pytest.raises(ValueError, match="lacks training weights"):
        set_optimizer_state_dict(frozen, fresh, get_optimizer_state_dict(model, opt))


def test_chain_with_only_shared_state_loads_after_its_empty_dict_was_dropped():
    tx = gx.scale_by_lr(gx.schedules.linear(1, 5, 4))
    saved = Run(tx, 0.0, False).step(1.0).opt.state_dict()
    run = Run(tx, 0.0, False)
    run.opt.load_state_dict({"param_groups": saved["param_groups"]})
    assert run.step(1.0).p == -2
