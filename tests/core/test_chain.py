"""The pure core: trees, gates, names, inputs and offers."""

import collections
import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradtx as gx
from gradtx.testing import LAWS, chains, examples, param_trees
from tests.support.runs import (
    ALL_STATS,
    Run,
    assert_close,
    assert_same_bits,
    full_stack,
    optimizers,
    random_tree,
    transformed,
)


def scale_by_sign_momentum(momentum=0.9):
    def init(param):
        return {"avg": torch.zeros_like(param)}

    def update(state, grad, param, *, momentum):
        avg = grad.lerp(state["avg"], momentum)
        return avg.sign(), {"avg": avg}

    return gx.per_tensor("sign_momentum", update, init, momentum=momentum)


def one_step(tx, grads, params=None, **inputs):
    params = grads if params is None else params
    return tx(tx.init(params), grads, params, **inputs)


UNGATED = [gx.trace(), gx.clip(0.5), gx.adamw(0.1), gx.adafactor(), gx.record("grad"), gx.clip_by_block_rms()]


@pytest.mark.parametrize("law", ["no_mutation", "deterministic", "structure", "state_layout", "gates"])
@given(chains(), examples(extreme=True))
def test_random_chains_obey(law, tx, example):
    LAWS[law](tx, example)


@given(st.lists(st.sampled_from(UNGATED), min_size=3, max_size=3), examples(param_trees(dtypes=[torch.float32])))
def test_chain_in_any_grouping_is_its_parts_one_after_another(parts, example):
    a, b, c = parts
    states, params, expected = [part.init(example.params) for part in parts], example.params, []
    for updates in example.grads:
        for index, part in enumerate(parts):
            updates, states[index] = part(states[index], updates, params)
        params = gx.apply_updates(params, updates)
        expected.append(updates)
    for tx in (gx.chain(gx.chain(a, b), c), gx.chain(a, gx.chain(b, c)), gx.chain(a, b, gx.chain(), c)):
        assert_close([updates for updates, _ in example.steps(tx)], expected, rtol=1e-5, atol=1e-7)


def test_updates_have_the_structure_of_any_pytree():
    pair = collections.namedtuple("pair", "weight bias")
    params = {"layers": [pair(torch.ones(2), torch.ones(1))], "unused": None, "empty": {}}
    grads = {"layers": [pair(torch.ones(2), None)], "unused": None, "empty": {}}
    updates, state = one_step(gx.chain(gx.record("grad"), gx.record_params(), gx.sgd(0.5)), grads, params)
    assert_close(updates, {"layers": [pair(torch.full((2,), -0.5), None)], "unused": None, "empty": {}})
    assert gx.metrics(state)["grad/layers.0.bias.norm"] == 0
    assert gx.metrics(state)["param/layers.0.bias.norm"] == 1
    assert gx.apply_updates(params, updates)["layers"][0].bias is params["layers"][0].bias


@pytest.mark.parametrize(
    ("grads", "params", "message"),
    [
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}, "structure"),
        ({"a": torch.ones(1)}, {"a": torch.ones(3)}, r"\(1,\).*'a'"),
        ({"a": 1.0}, {"a": torch.ones(())}, "'a'"),
        ({"a": torch.ones(1)}, {"a": torch.ones(1, dtype=torch.int64)}, "floating"),
        (None, {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "two tensors"),
    ],
)
def test_bad_trees_are_refused(grads, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        one_step(gx.adamw(), grads, params)


def test_state_of_other_parameters_or_chains_is_refused():
    params = {"a": torch.ones(2)}
    for state, message in [
        (gx.adamw().init({"b": torch.ones(2)}), "other parameters"),
        (gx.lion().init(params), "scale_by_lion"),
        (params, "tx.init"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gx.adamw()(state, params, params)


def test_missing_and_unknown_inputs_are_named():
    with pytest.raises(TypeError, match=r"skip_on_spike needs the input 'loss'.*step\(loss=.*observe\(loss="):
        one_step(full_stack(), torch.ones(1))
    with pytest.raises(TypeError, match="'loss', which no stage takes"):
        one_step(gx.adamw(), torch.ones(1), loss=1.0)
    with pytest.raises(ValueError, match="'loss' must be one number"):
        one_step(full_stack(), torch.ones(1), loss=torch.ones(2))


def test_a_rules_other_keywords_are_inputs(compile):
    def polyak(state, grad, param, *, loss):
        return -grad * loss / grad.square().sum(), state

    assert_close(Run(gx.per_tensor("polyak", polyak), [0.0, 0.0], compile).step([3, 4], loss=5.0).p, [-0.6, -0.8])


def test_last_stage_owns_a_shared_hyperparameter_name(compile):
    run = Run(gx.chain(gx.scale_by_lr(2.0), gx.scale_by_lr(3.0)), 0.0, compile)
    assert run.opt.defaults == {"scale_by_lr.lr": 2.0, "lr": 3.0}
    run.opt.param_groups[0]["lr"] = 5.0
    assert run.step(1).p == 10
    assert run.step(1, lr=7.0, **{"scale_by_lr.lr": 1.0}).p == 17
    assert run.opt.param_groups[0]["lr"] == 5


def test_repeated_stages_and_metrics_get_suffixes():
    _, state = one_step(gx.chain(gx.record("x"), gx.scale_by_lr(2.0), gx.record("x")), {"w": torch.ones(1)})
    assert list(state) == ["chain", "record", "record_2"]
    expected = {"skipped": 0, "x.norm": 1, "x/w.norm": 1, "x.norm_2": 2, "x/w.norm_2": 2}
    assert {name: value.item() for name, value in gx.metrics(state).items()} == expected | {"skipped_total": 0, "lr": 2}


def test_stats_per_tensor_and_for_the_tree(compile):
    metrics = transformed(gx.record("g", ALL_STATS), {"a": [3.0, -4.0], "b": [-12.0]}, compile).opt.metrics.as_floats()
    assert [metrics[f"g/a.{stat}"] for stat in ALL_STATS] == pytest.approx([5, 7, 12.5**0.5, -0.5, 3, 4])
    assert [metrics[f"g.{stat}"] for stat in ALL_STATS] == pytest.approx([13, 19, 13 / 3**0.5, -13 / 3, 3, 12])


def test_stats_show_a_nan_and_are_zero_without_gradients(compile):
    run = transformed(gx.record("g", ALL_STATS), {"a": [1.0] * 40 + [math.nan], "b": [2.0]}, compile)
    assert all(math.isnan(run.metric(f"{prefix}.{stat}")) for stat in ALL_STATS for prefix in ("g", "g/a"))
    assert run.step({"b": [2.0]}).metric("g.min") == 2
    assert set(run.step({}).opt.metrics.as_floats().values()) == {0}


def test_record_state_refuses_an_entry_that_nobody_has():
    with pytest.raises(ValueError, match="'exp_avg_sq'"):
        gx.record_state(gx.lion(), ["exp_avg_sq"]).init(torch.ones(1))


def test_skipped_step_reports_its_norm_and_the_withheld_update(compile):
    tx = gx.chain(gx.skip_on_spike(watch=["loss"]), gx.record("grad"), gx.sgd(0.5), gx.record("step"))
    run = Run(tx, [0.0, 0.0], compile).step([3, 4], loss=math.inf)
    assert [run.metric(name) for name in ("skipped", "grad.norm", "step.norm", "skipped_in_a_row")] == [1, 5, 2.5, 1]
    assert run.p.tolist() == [0, 0]


@pytest.mark.parametrize("tx", [*optimizers().values(), scale_by_sign_momentum()], ids=[*optimizers(), "user"])
def test_mask_holds_elements_but_not_step_counts(compile, tx):
    run = Run(gx.chain(gx.mask_zero_grads(), tx, gx.record("step", ["l1"])), random_tree(0), compile).train([1])
    before = run.snapshot()
    grads = {name: grad * (torch.rand(grad.shape) < 0.5) * (name != "gain") for name, grad in random_tree(2).items()}
    after = run.step(grads).snapshot()
    for name, grad in grads.items():
        moved = after["params"][name] - before["params"][name]
        assert torch.equal(moved != 0, grad != 0)
        assert run.metric(f"step/{name}.l1") == pytest.approx(moved.abs().sum().item(), rel=1e-2)
        for key, entry in after["state"][name].items():
            if key.endswith("step"):
                assert entry == before["state"][name][key] + 1
            elif entry.shape == grad.shape and key not in ("lr_max", "weight_sum", "last_beta1"):
                assert_same_bits(entry[grad == 0], before["state"][name][key][grad == 0])


def skips(tx, losses, compile):
    run = Run(tx, 0.0, compile)
    return [index for index, loss in enumerate(losses) if run.step(1.0, loss=loss).metric("skipped")]


def spike_rule(losses, window, sigma, holdout):
    history, decisions = [], []
    for loss in losses:
        recent = torch.tensor(history[-window:], dtype=torch.float64)
        is_warm = len(recent) >= 2 and len(history) + 1 >= window // 2
        skip = not math.isfinite(loss) or bool(is_warm and loss - recent.mean() > sigma * recent.std())
        if math.isfinite(loss) and not (skip and sum(decisions[-window:]) < holdout):
            history.append(loss)
        decisions.append(skip)
    return [index for index, skip in enumerate(decisions) if skip]


@pytest.mark.parametrize(("window", "holdout"), [(2, 0), (5, 2), (8, 0), (8, 3), (8, 8)])
@given(st.lists(st.sampled_from([1.0, 1.25, 0.5, 3.0, 40.0, math.nan, -math.inf]), min_size=10, max_size=40))
def test_spike_rule_matches_its_definition(compile, window, holdout, losses):
    tx = gx.skip_on_spike(window, 1.7, ["loss"], holdout)
    assert skips(tx, losses, compile) == spike_rule(losses, window, 1.7, holdout)


def test_holdout_catches_a_whole_burst_yet_accepts_a_lasting_change(compile):
    calm = [1 + 0.01 * math.sin(index) for index in range(64)]
    assert len(skips(gx.skip_on_spike(64, watch=["loss"]), calm + [5.0] * 10, compile)) < 4
    assert len(skips(gx.skip_on_spike(64, watch=["loss"], holdout=16), calm + [5.0] * 10, compile)) == 10
    assert 16 <= len(skips(gx.skip_on_spike(64, watch=["loss"], holdout=16), calm + [5.0] * 100, compile)) < 20


def test_given_grad_norm_replaces_the_measured_one(compile):
    run = Run(gx.skip_on_spike(4, watch=["grad_norm"]), 0.0, compile).step(1.0).step(1.1).step(0.9)
    assert run.step(500.0, grad_norm=1.0).metric("skipped") == 0
    assert run.step(1.0, grad_norm=500.0).metric("skipped") == 1


@pytest.mark.parametrize("name", ["stable_adamw", "adafactor"])
def test_a_tensors_rate_depends_on_that_tensor_alone(compile, name):
    tx, params = optimizers()[name], random_tree(0)
    runs = [Run(tx, each, compile) for each in (params, dict(reversed(params.items())), {"bias": params["bias"]})]
    for seed, scale in enumerate([1e-3, 1.0, 50.0]):
        for run in runs:
            run.step(random_tree(seed, scale=scale))
    for run in runs:
        assert_same_bits(run.params["bias"], runs[0].params["bias"])
        assert run.opt.param_groups[0].get("lr") == run.opt.defaults.get("lr")


def test_transforms_print_pickle_and_copy_as_the_call_that_built_them():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(gx.schedules.cosine(0.1, 9), betas=(0.8, 0.9)))
    assert repr(tx) == "chain(clip_by_global_norm(1.0), adamw(cosine(0.1, 9), betas=(0.8, 0.9)))"
    assert repr(scale_by_sign_momentum(0.5)) == "per_tensor('sign_momentum', update, init, momentum=0.5)"
    power = 3
    local = gx.per_tensor("cube", lambda state, grad, param: (grad**power, state))
    for each in (tx, gx.chain(scale_by_sign_momentum(0.5), local), optimizers()["muon"]):
        for clone in (pickle.loads(pickle.dumps(each)), copy.deepcopy(each)):
            assert repr(clone) == repr(each)
            assert_same_bits(one_step(clone, random_tree(0)), one_step(each, random_tree(0)))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda state, grad, param: grad, r"\(update, state\)"),
        (lambda state, grad, param: (grad.sum(), state), "shape"),
        (lambda state, grad, param: (grad, {}), "dropped the entry 'avg'"),
        (lambda state, grad, param: (grad, {"avg": grad, "new": grad}), "no entry 'new'"),
        (lambda state, grad, param: (grad, {"avg": grad.sum()}), "'avg' was"),
        (lambda state, grad, param: gx.Output(values={"x": grad}), "declares no such"),
        (lambda state, grad, param: (grad.mul_(1), state), "in place"),
    ],
)
def test_faulty_rule_is_named_and_changes_nothing(compile, update, message):
    faulty = gx.per_tensor("faulty", update, lambda param: {"avg": torch.zeros_like(param)})
    run = Run(gx.chain(gx.adamw(), faulty), [1.0, 2.0], compile)
    before = run.snapshot()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"faulty.*{message}"):
        run.step([1, 1])
    assert_same_bits(run.snapshot(), before)


def test_hyperparameter_that_no_rule_takes_is_refused():
    with pytest.raises(TypeError, match="'momentun'"):
        gx.per_tensor("typo", lambda state, grad, param, *, momentum: (grad, state), momentun=0.9)


@pytest.mark.parametrize("final", [gx.kahan(), gx.average_weights()], ids=repr)
def test_changing_the_update_after_a_final_stage_is_refused(compile, final):
    with pytest.raises(ValueError, match="must come before"):
        Run(gx.chain(final, gx.sgd(0.1)), 1.0, compile).step(1.0)


@pytest.mark.parametrize("first", [lambda grad: grad, lambda grad: grad.cumsum(0)], ids=["fused", "called"])
def test_rule_that_always_runs_gets_the_offers_of_a_zero_gradient(first, compile):
    @gx.each_tensor(offers=["size"])
    def measure(state, grad, param):
        return gx.Output(values={"size": first(grad).sum() + 2})

    @gx.each_tensor(always=True)
    def note(state, grad, param, *, rate, size):
        return gx.Output(state={"seen": torch.stack([rate.float(), size])})

    noting = gx.per_tensor("note", note, lambda param: {"seen": param.new_zeros(2)})
    run = Run(gx.chain(gx.per_tensor("measure", measure), gx.scale_by_lr(0.01), noting), [1.0], compile)
    run.step([5.0]).step(None)
    assert_close(run.opt.state[run.params["p"]]["seen"], [-0.01, 2])
    assert_close(run.p, [0.95])


def test_evaluation_weights_get_a_schedules_current_value():
    def evaluate(state, param, *, offset):
        return param + offset

    offset = gx.schedules.cosine(1.0, 4)
    tx = gx.stage("mine", lambda state, grad, param: (0 * grad, state), eval_weights=evaluate, offset=offset)
    run = Run(tx, [0.0], False).step([1.0]).step([1.0])
    assert_close(gx.eval_params(tx, run.opt.pure_state(), {"p": run.p})["p"], [0.5])
    run.opt.eval()
    assert_close(run.p, [0.5])
