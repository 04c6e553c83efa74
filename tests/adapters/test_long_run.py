"""What a run meets only after a while: schedulers' last steps, wrappers, and damaged checkpoints."""

import collections
import copy
import importlib.util
import json
import math
import sys
import types
import warnings

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import gradtx as gx
import gradtx_adapters
from gradtx_adapters.optim.loading import matching
from gradtx_adapters.optim.loading.mismatches import Mismatches
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree, saved_and_loaded


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_a_rate_that_a_scheduler_rounds_below_zero_counts_as_zero(compile, wrap):
    run = Run(gx.sgd(0.1), 1.0, compile)
    scheduler = torch.optim.lr_scheduler.LinearLR(run.opt, end_factor=0, total_iters=4)
    for _ in range(5):
        run.step(0.0)
        scheduler.step()
    run.opt.param_groups[0]["lr"] = wrap(-1.85e-18)
    run.opt.load_state_dict(run.opt.state_dict())
    assert (run.step(1e20).p, run.metric("lr")) == (1, 0)
    run.opt.param_groups[0]["lr"] = wrap(-0.05)
    with pytest.raises(ValueError, match="lr must be in"):
        run.step(1.0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"convert_dtypes": True}], ids=str)
def test_entries_that_timms_lookahead_keeps_in_the_state_are_kept(compile, options):
    from timm.optim import Lookahead

    def wrapped(params):
        run = Run(gx.adamw(0.1), params, compile)
        run.inner, run.opt = run.opt, Lookahead(run.opt, k=2)
        run.opt.inputs = ()
        return run

    first = wrapped(random_tree(0)).train(range(3))
    second = wrapped(first.params)
    second.inner.load_state_dict(saved_and_loaded(first.opt.state_dict()), **options)
    assert_same_bits(second.train(range(3, 7)).params, first.train(range(3, 7)).params)


@pytest.mark.parametrize("named", [False, True])
def test_a_distributed_checkpoint_with_an_empty_first_group_resumes(named):
    model = torch.nn.Linear(2, 1)

    def build():
        groups = [{"params": []}, {"params": list(model.parameters())}]
        opt = gx.Optimizer(groups, gx.chain(gx.skip_on_spike(), gx.adamw()))
        if named:
            opt.name_parameters(model.named_parameters())
        return opt

    first, second = build(), build()
    model(torch.ones(2)).sum().backward()
    first.step(loss=1.0)
    set_optimizer_state_dict(model, second, get_optimizer_state_dict(model, first))
    assert_same_bits(
        *((each.state_dict()["state"], each.param_groups[0]["gradtx"]["shared"]) for each in (second, first))
    )


@pytest.mark.parametrize("weight", [2**-10, 0.0, -(2**-6)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_kahan_term_does_not_outlive_its_weight(compile, weight, dtype):
    run = Run(gx.sgd(1.0), [1.0], compile, dtype).step([0.0015 if dtype == torch.bfloat16 else 0.0002])
    assert run.p == 1
    run.p.fill_(weight)
    assert run.opt.float32_weights()["p"] == weight
    assert run.step([0.0]).p == weight


@pytest.mark.parametrize("source", ["argument", "group", "own checkpoint", "torch's checkpoint"])
def test_maximize_ascends(compile, source):
    param = torch.ones(1, requires_grad=True)
    group = {"params": [param]} | ({"maximize": True} if source == "group" else {})
    opt = gradtx_adapters.AdamW([group], 0.1, weight_decay=0, maximize=source == "argument", compile=compile)
    if source.endswith("checkpoint"):
        kind = gradtx_adapters.AdamW if source == "own checkpoint" else torch.optim.AdamW
        opt.load_state_dict(kind([param], 0.1, weight_decay=0, maximize=True).state_dict())
    param.grad = torch.ones(1)
    opt.step()
    assert_close(param.detach(), [1.1])


@pytest.mark.exhaustive
def test_a_configs_own_types_in_a_group_load_under_weights_only():
    from omegaconf import OmegaConf

    for betas in (collections.UserList([0.5, 0.6]), OmegaConf.create([0.5, 0.6])):
        opt = gx.Optimizer([{"params": [torch.ones(1)], "betas": betas, "lr": np.float64(0.25)}], gx.adamw())
        opt.load_state_dict(saved_and_loaded(opt.state_dict()))
        assert (opt.param_groups[0]["betas"], opt.param_groups[0]["lr"]) == ([0.5, 0.6], 0.25)


@pytest.mark.parametrize("step", [3, 3.0])
def test_a_step_may_be_a_python_number(compile, step):
    run = Run(gx.adamw(), [1.0], compile).step([1.0])
    saved = run.opt.state_dict()
    saved["state"][0]["step"] = step
    run.opt.load_state_dict(saved)
    assert run.step([1.0]).snapshot()["state"]["p"]["step"] == 4
    run.opt.state[run.params["p"]]["step"] = step
    assert run.step([1.0]).snapshot()["state"]["p"]["step"] == 4


def test_an_unnamed_optimizer_takes_a_checkpoints_names():
    run = Run(gx.chain(gx.record("grad"), gx.adamw()), {"w": [1.0]}).step({"w": [1.0]})
    opt = gx.Optimizer(run.params.values(), run.opt.tx)
    opt.load_state_dict(run.opt.state_dict())
    opt.step()
    assert (opt.param_groups[0]["param_names"], opt.metrics["grad/w.norm"]) == (["w"], 1)


def test_matching_named_groups_takes_linear_work(monkeypatch):
    looked = []
    monkeypatch.setattr(matching, "WRAPPERS", types.SimpleNamespace(sub=lambda _, name: looked.append(name) or name))
    groups = [{"params": [at], "param_names": [f"p{at}"]} for at in range(300)]
    renamed = [{"params": [0], "param_names": ["other"]}, *reversed(groups)]
    assert [match.group for match in matching.match_groups(groups, renamed, Mismatches(True, True))] == list(
        range(300, 0, -1)
    )
    assert 300 < len(looked) < 10 * 300


def test_a_big_spike_hides_the_next_unless_it_is_held_out():
    def skipped(holdout):
        run = Run(gx.skip_on_spike(watch=["loss"], holdout=holdout), 1.0)
        for step in range(1, 181):
            run.step(0.0, loss={130: 1000.0, 180: 100.0}.get(step, 1 + step % 3 / 10))
        return [each.step for each in run.opt.skips()]

    assert (skipped(0), skipped(16)) == ([130], [130, 180])


@pytest.fixture
def olmo_core(monkeypatch):
    """The real one if it is installed. It pins an older torch, so otherwise a class with its signature stands in."""
    if importlib.util.find_spec("olmo_core") is None:

        class SkipStepOptimizer(torch.optim.Optimizer):
            def __init__(self, params, defaults, rolling_interval_length=128, sigma_factor=6):
                super().__init__(params, defaults)

        monkeypatch.setitem(sys.modules, "olmo_core.optim", types.SimpleNamespace(SkipStepOptimizer=SkipStepOptimizer))
    yield importlib.import_module("gradtx_adapters.olmo_core")
    del sys.modules["gradtx_adapters.olmo_core"]


@pytest.mark.parametrize("name", ["SkipStepAdamW", "SkipStepLion", "SkipStepChain"])
def test_olmo_core_recognizes_its_classes_and_hands_over_the_loss(olmo_core, name):
    param = torch.ones(1, requires_grad=True)
    options = {"tx": ["skip_on_spike", "adamw"]} if name == "SkipStepChain" else {}
    opt = getattr(olmo_core, name)([{"params": [param]}], lr=0.1, **options)
    assert isinstance(opt, olmo_core.SkipStepOptimizer)
    for loss, is_skipped in ((1.0, False), (math.nan, True)):
        param.grad = torch.ones(1)
        opt.latest_loss, opt.latest_grad_norm = torch.tensor(loss), torch.tensor(1.0)
        opt.step()
        assert opt.step_skipped == is_skipped
    assert param.item() == pytest.approx(0.9, abs=0.01)


def guarded_run(seeds):
    rule = gx.partition({"w": gx.adamw(gx.schedules.linear(0.1, 0, 99))}, default=gx.sgd(0.1, 0.9))
    run = Run(gx.chain(gx.skip_on_spike(4), rule), {"w": [[1.0, 2.0]], "b": [1.0]}, False).train(seeds)
    return run.step({}, loss=math.inf)


def places(tree, path=()):
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    return [found for key, value in items for found in [(*path, key), *places(value, (*path, key))]]


def replaced(tree, path, value):
    copied = dict(tree) if isinstance(tree, dict) else list(tree)
    if len(path) > 1:
        copied[path[0]] = replaced(tree[path[0]], path[1:], value)
    elif value is ...:
        del copied[path[0]]
    else:
        copied[path[0]] = value
    return copied


SOUND = saved_and_loaded(guarded_run(range(5)).opt.state_dict())
HEADER = ("param_groups", 0, "gradtx")
DESCRIPTION = json.loads(SOUND["param_groups"][0]["gradtx"]["chain"])
PLAIN_DAMAGE = [..., None, "x", "{", -1, 2.5, math.nan, True, [], [None], [[]], {}, {"a": {}}, 10**30]
TENSORS = [torch.tensor(-1), torch.ones(7), torch.tensor(1j), torch.ones(()).to("meta"), torch.ones(1).to_sparse()]
DAMAGE = st.one_of(
    st.tuples(st.sampled_from(places(SOUND)), st.sampled_from([*PLAIN_DAMAGE, {1: 2}, b"x", *TENSORS])),
    st.tuples(
        st.just((*HEADER, "chain")),
        st.builds(
            replaced, st.just(DESCRIPTION), st.sampled_from(places(DESCRIPTION)), st.sampled_from(PLAIN_DAMAGE)
        ).map(json.dumps),
    ),
)


def load_damaged(path, value, strict):
    run = guarded_run([9])
    before, groups = run.snapshot(), copy.deepcopy(run.opt.state_dict()["param_groups"])
    with warnings.catch_warnings(action="ignore"):
        try:
            run.opt.load_state_dict(replaced(SOUND, path, value), strict)
        except ValueError as error:
            message = str(error)
        else:  # It was harmless, so the run must go on.
            run.opt.train()
            assert all(each.isfinite().all() for each in run.train([1]).params.values())
            assert all(str(each).startswith("Step") for each in run.opt.skips())
            return None
    assert message.startswith("The checkpoint cannot be loaded")
    assert_same_bits(run.snapshot(), before)
    assert repr(run.opt.state_dict()["param_groups"]) == repr(groups)
    return message


@hypothesis.settings(max_examples=400)
@hypothesis.given(DAMAGE, st.booleans())
def test_a_damaged_checkpoint_gets_a_named_error_and_changes_nothing(damage, strict):
    load_damaged(*damage, strict)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("path", "value", "name"),
    [
        (("state", 0, "step"), torch.tensor(-1), "step of 'w'"),
        (("state", 0, "step"), -1, "step of 'w'"),
        (("state", 0, "exp_avg"), "x", "exp_avg of 'w'"),
        (("state", 0), [], r"state[0]"),
        ((*HEADER, "mode"), "x", "'mode'"),
        ((*HEADER, "chain"), "{", "not JSON"),
        ((*HEADER, "shared", "skip_on_spike", "loss_count"), torch.tensor(-3), "skip_on_spike.loss_count"),
        (("param_groups", 1, "lr"), "x", "param group 1, lr"),
    ],
)
def test_damage_is_named(path, value, name, strict):
    assert name in load_damaged(path, value, strict)


def test_state_that_is_not_finite_loads_with_a_warning():
    with pytest.warns(UserWarning, match="NaN or infinity in exp_avg of 'w'"):
        guarded_run([]).opt.load_state_dict(replaced(SOUND, ("state", 0, "exp_avg"), torch.tensor([[math.nan, 1.0]])))
