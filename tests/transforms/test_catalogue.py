"""What every row of the catalogue must do, and what is particular to some."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradtx as gx
from tests.support.catalogue import CATALOGUE, FROM_TORCH, build, optax
from tests.support.runs import (
    Run,
    assert_close,
    assert_same_bits,
    exhaustive,
    mostly_exhaustive,
    random_tree,
    saved_and_loaded,
)

SHAPES = {"weight": (3, 4), "bias": (4,), "conv": (2, 2, 3), "gain": ()}


def gradients(seed, step, takes_gaps):
    """They share a direction, so that rules which look for agreement find some."""
    drift, noise = random_tree(seed + 99, shapes=SHAPES), random_tree(seed + step + 1, shapes=SHAPES)
    grads = {name: (drift[name] + noise[name]) * 3.0 ** (step % 3 - 1) for name in SHAPES}
    return {name: each for at, (name, each) in enumerate(grads.items()) if not takes_gaps or (step + at) % 4 != 3}


def peers_run(name, chosen, seed):
    run = Run(gx.chain(), random_tree(seed, shapes=SHAPES))
    run.opt = CATALOGUE[name].peer(list(run.params.values()), **chosen)
    getattr(run.opt, "train", lambda: None)()
    return run


def compare(name, chosen, compile, seed=0):
    ours, theirs = Run(build(name, chosen), random_tree(seed, shapes=SHAPES), compile), peers_run(name, chosen, seed)
    for step in range(12):
        grads = gradients(seed, step, CATALOGUE[name].takes_gaps)
        assert_close(ours.step(grads).params, theirs.step(grads).params, atol=3e-5)
    assert not compile or ours.opt.explain().endswith("Every stage is fused")
    if name.startswith("schedule_free"):
        ours.opt.eval()
        theirs.opt.eval()
        assert_close(ours.params, theirs.params, atol=3e-5)


@pytest.mark.parametrize(
    ("compile", "count"),
    [("eager", 10), exhaustive("compiled", 1), exhaustive("planned", 3), exhaustive("eager", 15)],
    indirect=["compile"],
)
@pytest.mark.parametrize("name", mostly_exhaustive(CATALOGUE, *FROM_TORCH))
def test_rule_matches_its_peer_and_is_fused(name, compile, count):
    @settings(max_examples=count)
    @given(st.fixed_dictionaries(CATALOGUE[name].settings), st.integers(0, 1000))
    def matches(chosen, seed):
        # The simplest settings come first, and their rate would hardly move anything.
        compare(name, chosen | ({"lr": 0.01} if chosen.get("lr") == 1e-4 else {}), compile, seed)

    matches()


@pytest.mark.parametrize("name", [name for name in FROM_TORCH if name.isidentifier()])
def test_arguments_and_defaults_are_torchs(name):
    left_out = ("params", "foreach", "fused", "capturable", "differentiable", "state_dtype")
    ours, theirs = (
        {key: each.default for key, each in inspect.signature(function).parameters.items() if key not in left_out}
        for function in (getattr(gx, name), FROM_TORCH[name].peer)
    )
    assert ours == theirs
    assert name == "sgd" or list(ours) == list(theirs)


@pytest.mark.parametrize("name", FROM_TORCH)
@settings(max_examples=6)
@given(data=st.data())
def test_a_run_switches_from_torch_midway(name, data):
    chosen = data.draw(st.fixed_dictionaries(FROM_TORCH[name].settings))
    theirs = peers_run(name, chosen, 0)
    for step in range(4):
        theirs.step(gradients(0, step, True))
    ours = Run(gx.chain(gx.skip_nonfinite(), build(name, chosen | {"lr": 7.0})), theirs.params, False)
    ours.opt.load_state_dict(saved_and_loaded(theirs.opt.state_dict()))
    for step in range(4, 9):
        assert_close(ours.step(gradients(0, step, True)).params, theirs.step(gradients(0, step, True)).params)
    for key, param in ours.params.items():
        for entry, value in theirs.opt.state[theirs.params[key]].items():
            assert_close(ours.opt.state[param][entry].float(), value)


@pytest.mark.parametrize("source", [*FROM_TORCH, "muon"])
def test_a_checkpoint_of_torchs_loads_into_its_own_rule_alone(source):
    def run_of(name):
        tx = gx.muon(weight_decay=0) if name == "muon" else build(name)
        return Run(tx, torch.ones(2, 2), False)

    theirs = run_of(source)
    peer, chosen = (torch.optim.Muon, {}) if source == "muon" else (FROM_TORCH[source].peer, FROM_TORCH[source].first)
    theirs.opt = peer(theirs.params.values(), **chosen)
    theirs.step(torch.ones(2, 2))
    takers = []
    for name in [*CATALOGUE, "muon"]:
        try:
            run_of(name).opt.load_state_dict(theirs.opt.state_dict())
            takers.append(name)
        except ValueError:
            pass
    # These run Adam's very rule, or the same momentum, with more stages around it.
    kin = {"adam": ["adamw", "stable_adamw", "lamb", "adam_atan2"], "adamw": ["stable_adamw", "lamb", "adam_atan2"]}
    assert set(takers) == {source, *kin.get(source, ())}


def test_a_run_switches_from_torchs_muon_unless_a_setting_differs():
    theirs, grads = Run(gx.chain(), torch.randn(6, 4)), torch.randn(4, 6, 4)
    theirs.opt = torch.optim.Muon(theirs.params.values(), 0.02, adjust_lr_fn="match_rms_adamw")
    theirs.step(grads[0]).step(grads[1])
    ours = Run(gx.muon(adjust_lr_fn="match_rms_adamw"), theirs.params, False)
    ours.opt.load_state_dict(theirs.opt.state_dict())
    with pytest.raises(ValueError, match="adjust_lr_fn='match_rms_adamw'"):
        Run(gx.muon(), theirs.params).opt.load_state_dict(theirs.opt.state_dict())
    assert_close(ours.step(grads[2]).step(grads[3]).params, theirs.step(grads[2]).step(grads[3]).params)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(
    "name", [name for name in CATALOGUE if "state_dtype" in inspect.signature(getattr(gx, name, gx.chain)).parameters]
)
def test_rule_in_few_bits_behind_gates_follows_the_wide_one_and_resumes(name, state_dtype):
    def run_of(state_dtype, params):
        rule = build(name, CATALOGUE[name].first | {"state_dtype": state_dtype})
        return Run(gx.chain(gx.skip_nonfinite(), gx.mask_zero_grads(), rule), params, False)

    start, drift = torch.randn(64, 64).bfloat16(), torch.randn(64, 64)
    grads = (drift + 0.5 * torch.randn(8, 64, 64)) * (torch.arange(64) > 0)[:, None]
    grads[2, 5, 5] = math.nan
    wide, narrow = run_of(None, start), run_of(state_dtype, start)
    for grad in grads[:4]:
        wide.step(grad)
        narrow.step(grad)
    resumed = run_of(state_dtype, narrow.params)
    resumed.opt.load_state_dict(saved_and_loaded(narrow.opt.state_dict()))
    for grad in grads[4:]:
        wide.step(grad)
        assert_same_bits(resumed.step(grad).p, narrow.step(grad).p)
    ways = [each.opt.float32_weights()["p"] - start for each in (narrow, wide)]
    assert not ways[0][0].any()
    assert (ways[0] - ways[1]).norm() < 0.15 * ways[1].norm() + 0.005


def test_zero_nans_leaves_infinity(compile):
    assert_close(Run(gx.zero_nans(), [0.0] * 3, compile).step([math.nan, math.inf, 1]).p, [0, math.inf, 1])


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
def test_kahans_carry_takes_no_weight_below_zero(compile, state_dtype):
    bounded = gx.chain(gx.sgd(1.0, state_dtype=state_dtype), gx.keep_params_nonnegative())
    run = Run(
        gx.partition({"a": bounded}, default=gx.sgd(1.0)),
        dict.fromkeys("ab", torch.ones(4096)),
        compile,
        torch.bfloat16,
    )
    for grad in (0.0015, 2.0):
        run.step(dict.fromkeys("ab", torch.full((4096,), grad)))
    assert (run.params["a"].unique().tolist(), run.params["b"].unique().tolist()) == ([0], [-1])


def test_noise_is_normal_shrinks_and_differs_between_elements_tensors_steps_and_seeds(compile):
    zeros, draws = {"a": torch.zeros(40, 50, 10), "b": torch.zeros(40, 50, 10), "c": torch.zeros(())}, []
    for seed in (0, 1):
        run = Run(gx.add_noise(4.0, 2.0, seed), zeros, compile)
        for step in (1, 2):
            run.step(zeros)
            draws += [run.params[name].detach().flatten() * step / 2 for name in "ab"]
            for param in run.params.values():
                param.detach().zero_()
    assert not compile or run.opt.explain().endswith("Every stage is fused")
    draws += [draws[0].roll(shift) for shift in (1, 10, 500)]
    assert_close(torch.stack(draws).cov(), torch.eye(len(draws)), atol=0.04)
    levels = torch.tensor([0.001, 0.1, 0.5, 0.9, 0.999])
    assert_close(torch.special.ndtr(torch.cat(draws[:8]).quantile(levels)), levels, rtol=0, atol=4e-3)


def test_noise_resumes_exactly_under_other_names():
    first = Run(gx.add_noise(), {"w": torch.zeros(3, 2)}, False).train(range(2))
    second = Run(gx.add_noise(), {"module.w": first.params["w"]}, False)
    second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
    assert_same_bits(*(list(each.train(range(2)).params.values()) for each in (second, first)))


def restarts(**options):
    opt = torch.optim.SGD([torch.ones(1)], 0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 4, eta_min=0.1, **options)
    rates = [(scheduler.get_last_lr()[0], opt.step(), scheduler.step())[0] for _ in range(200)]
    return rates.__getitem__


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (gx.schedules.exponential(0.5, 0.9, 3), lambda: optax.exponential_decay(0.5, 3, 0.9)),
        (
            gx.schedules.exponential(0.5, 0.5, 7, True, 0.01),
            lambda: optax.exponential_decay(0.5, 7, 0.5, 0, True, 0.01),
        ),
        (gx.schedules.exponential(0.1, 1.1, end=2.0), lambda: optax.exponential_decay(0.1, 1, 1.1, end_value=2.0)),
        (gx.schedules.polynomial(0.5, 0.1, 90, 2.5), lambda: optax.polynomial_schedule(0.5, 0.1, 2.5, 90)),
        (gx.schedules.one_cycle(0.5, 150, 0.25), lambda: optax.cosine_onecycle_schedule(150, 0.5, 0.25)),
        (gx.schedules.cosine_restarts(0.5, 4, end=0.1), restarts),
        (gx.schedules.cosine_restarts(0.5, 4, 3, 0.1), lambda: restarts(T_mult=3)),
    ],
    ids=lambda each: repr(each) if isinstance(each, gx.Schedule) else "",
)
def test_schedule_matches_its_peer_inside_the_kernels(schedule, peer):
    run = Run(gx.from_config(gx.to_config(gx.scale_by_lr(schedule))), 0.0)
    rates = [run.step(1.0).metric("lr") for _ in range(200)]
    assert_close(rates, [float(np.asarray(each)) for each in map(peer(), range(200))], atol=1e-7)
    assert run.opt.explain().endswith("Every stage is fused")
