"""What a checkpoint must not hand to a rule, or a group, that it was not made for."""

import pytest
import torch

import gradtx as gx


def named(count):
    return [(f"p{at}", torch.ones(2, 2, requires_grad=True)) for at in range(count)]


def saved_by(opt):
    for group in opt.param_groups:
        for param in group["params"]:
            param.grad = torch.ones_like(param)
    opt.step()
    return opt.state_dict()


@pytest.mark.parametrize("tx", [gx.lars(0.1), gx.chain(gx.scale_by_lr(0.1), gx.trace())], ids=["lars", "chain"])
def test_a_momentum_of_gradients_does_not_become_one_of_steps(tx):
    saved = saved_by(torch.optim.SGD(named(1), 0.1, momentum=0.9))
    with pytest.raises(ValueError, match="SGD with the rule trace"):
        gx.Optimizer(named(1), tx).load_state_dict(saved)
    assert not gx.Optimizer(named(1), tx).load_state_dict(saved, strict=False).kept


def test_lars_starts_afresh_from_our_sgd():
    saved = saved_by(gx.Optimizer(named(1), gx.sgd(0.1, momentum=0.9), compile=False))
    assert not gx.Optimizer(named(1), gx.lars(0.1)).load_state_dict(saved, strict=False).kept


@pytest.mark.parametrize("tx", [gx.adamw(), gx.lion()], ids=["adamw", "lion"])
def test_plain_sgd_is_refused_by_an_adaptive_rule(tx):
    with pytest.raises(ValueError, match="SGD with no adaptive rule"):
        gx.Optimizer(named(1), tx).load_state_dict(saved_by(torch.optim.SGD(named(1), 0.1)))


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda params: gx.Optimizer(params, gx.adamw(), compile=False)])
@pytest.mark.parametrize("tx", [gx.prodigy(), gx.muon(0.02), gx.lion(), gx.adadelta()], ids=repr)
def test_another_rule_keeps_its_own_settings(make, tx):
    opt = gx.Optimizer(named(1), tx)
    own = {key: value for key, value in opt.param_groups[0].items() if key in ("lr", "betas", "eps", "weight_decay")}
    opt.load_state_dict(saved_by(make(named(1))), strict=False)
    assert {key: opt.param_groups[0][key] for key in own} == own


def test_new_groups_keep_what_sets_them_apart():
    groups = [{"params": named(2), "lr": 0.5, "lr_multiplier": 0.1}]
    saved = saved_by(gx.Optimizer(groups, gx.adamw(weight_decay=0.1), compile=False))
    first, second = named(2)
    opt = gx.Optimizer([{"params": [first], "weight_decay": 0.2}, {"params": [second]}], gx.adamw(weight_decay=0.0))
    report = opt.load_state_dict(saved, strict=False)
    found = [(each["lr"], each["weight_decay"], each.get("lr_multiplier", 1)) for each in opt.param_groups]
    assert found == [(0.5, 0.2, 1), (0.5, 0.0, 1)]
    assert "group 1: lr_multiplier" in report.dropped


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_adam_from_a_torch_that_did_not_name_its_decay_fits_both_kinds(is_decoupled):
    saved = saved_by(torch.optim.Adam(named(1), weight_decay=0.1))
    del saved["param_groups"][0]["decoupled_weight_decay"]
    coupled = gx.chain(gx.add_decayed_weights(0.0), gx.scale_by_adam(), gx.scale_by_lr(0.1))
    opt = gx.Optimizer(named(1), gx.adamw() if is_decoupled else coupled)
    opt.load_state_dict(saved)
    assert opt.param_groups[0]["weight_decay"] == 0.1


def test_a_decay_that_the_chain_cannot_apply_is_warned_of():
    opt = gx.Optimizer(named(1), gx.chain(gx.scale_by_adam(), gx.scale_by_lr(0.1)))
    with pytest.warns(UserWarning, match=r"weight_decay=0\.5, but this chain has none"):
        opt.load_state_dict(saved_by(torch.optim.AdamW(named(1), weight_decay=0.5)))


@pytest.mark.parametrize(
    ("second_group", "warns"), [({}, True), ({"lr_multiplier": 0.1}, False), ({"lr": 0.05}, False)], ids=repr
)
def test_torchs_layer_wise_rates_are_not_lost_to_a_schedule_in_silence(second_group, warns, recwarn):
    a, b = named(2)
    saved = saved_by(torch.optim.AdamW([{"params": [a]}, {"params": [b], "lr": 1e-4}], 1e-3))
    opt = gx.Optimizer([{"params": [a]}, {"params": [b], **second_group}], gx.adamw(gx.schedules.cosine(0.5, 9)))
    opt.load_state_dict(saved)
    assert any("rates [0.001, 0.0001]" in str(each.message) for each in recwarn) == warns
