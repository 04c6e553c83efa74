"""Tiles and written-out axes give eager's results, for any shape."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradtx as gx
from gradtx.compiler.tracing import unrolling
from tests.support.planning import planned
from tests.support.runs import ALL_STATS, Run, assert_close, assert_same_bits, random_tree, saved_and_loaded
from tests.support.user_rules import FUSABLE, rule

SHAPES = {"conv": (9, 5, 3, 3), "pointwise": (7, 6, 1, 1), "down": (4, 70), "up": (70, 4), "row": (1, 40), "b": (9,)}


@pytest.fixture(autouse=True)
def _small_tensors_are_unrolled_too(monkeypatch):
    monkeypatch.setattr(unrolling, "LEAST_ELEMENTS", 0)


def assert_as_eager(tx, shapes, dtype=torch.float32, tolerance=1e-4):
    eager, fast = (Run(tx, random_tree(0, dtype, shapes), compile) for compile in (False, True))
    sparse = {name: grad.relu() for name, grad in list(random_tree(2, shapes=shapes).items())[1:]}
    for run in (eager, fast):
        run.train([1]).step(sparse)
    assert "Every stage is fused" in fast.opt.explain()
    assert_close(fast.snapshot(), eager.snapshot(), rtol=tolerance, atol=tolerance)
    assert_close(dict(fast.opt.metrics), dict(eager.opt.metrics), rtol=10 * tolerance)
    return fast


def unrolled(run):
    (choice,) = run.opt._stepper._programs.choices.values()
    families = choice.program.runners[0].plan.step.families
    return sorted(list(family.unrolled.values()) for family in families if family.unrolled)


def test_short_axes_are_written_out_under_gates_and_metrics():
    guards = gx.skip_nonfinite(), gx.clip_by_global_norm(1.0), gx.mask_zero_grads()
    tx = gx.chain(gx.record("grad", ALL_STATS), *guards, gx.adafactor(beta1=0.9), gx.record("step"))
    run = assert_as_eager(tx, SHAPES)
    assert unrolled(run) == [[1], [1, 1], [3, 3], [4], [4]]
    before = run.snapshot()
    run.step({name: torch.full(shape, torch.nan) for name, shape in SHAPES.items()})
    assert_same_bits(run.snapshot(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_short_axes_in_16_bits_match_eager_and_resume_exactly(dtype):
    tx, shapes = gx.adafactor(beta1=0.9, state_dtype=torch.bfloat16), {"down": (3, 300), "conv": (9, 5, 2, 2)}
    unbroken = assert_as_eager(tx, shapes, dtype, tolerance=1e-2)
    resumed = Run(tx, unbroken.params)
    resumed.opt.load_state_dict(saved_and_loaded(unbroken.opt.state_dict()))
    assert_same_bits(resumed.train([3]).snapshot(), unbroken.train([3]).snapshot())


def test_rounding_noise_follows_an_elements_position_when_axes_are_written_out():
    def update(state, grad, param):
        return grad / grad.abs().amax((0, -1), keepdim=True), {"kept": grad}

    tx = gx.with_state_dtype(gx.per_tensor("keep", update, lambda param: {"kept": param}), torch.bfloat16)
    eager, fast = (Run(tx, torch.zeros(2, 40, 3), compile).train([0]) for compile in (False, True))
    assert unrolled(fast) == [[2, 3]]
    assert_same_bits(fast.snapshot()["state"], eager.snapshot()["state"])


def test_only_the_largest_kinds_of_short_axes_are_written_out():
    shapes = [(rank, 100) for rank in range(1, 15)]
    _, workspace = planned(gx.adafactor(), shapes)
    assert [family.unrolled for family in workspace.plan.step.families if family.unrolled] == [
        {0: 1},
        {0: 11},
        {0: 14},
    ]


def test_channels_last_convolution_matches_eager():
    weight = random_tree(0, shapes=SHAPES)["conv"].to(memory_format=torch.channels_last)
    eager, fast = (Run(gx.adafactor(), weight, compile).train(range(2)) for compile in (False, True))
    assert_close(fast.snapshot(), eager.snapshot())


_RULES = {
    "adafactor": gx.adafactor(),
    "unitwise clip": gx.adaptive_grad_clip(0.01),
    **{name: rule(FUSABLE[name]) for name in ("centralize", "first_axis", "apart_axes", "rows", "normalize")},
}


@settings(max_examples=20)
@given(st.sampled_from(list(_RULES)), st.lists(st.sampled_from([1, 2, 3, 30]), min_size=2, max_size=4), st.data())
def test_any_rule_on_any_shape_matches_eager(name, shape, data):
    shape.insert(data.draw(st.integers(0, len(shape))), 27)
    assert_as_eager(_RULES[name], {"absent later": tuple(shape), "present": tuple(shape)}, torch.float64)


@pytest.mark.parametrize("shape", [(3000, 40), (40, 5000), (700, 30, 30), (1100, 4100)], ids=str)
def test_members_of_many_tiles_or_many_matrices_match_eager(shape):
    assert_as_eager(gx.adafactor(), {"small": (30,) * len(shape), "large": shape})
