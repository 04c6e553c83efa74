"""Each rule against an independent implementation, or else against its paper's formula in float64."""

import numpy as np
import optax
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

import gradtx as gx
from tests.support.runs import Run, assert_close, random_tree, side_by_side, transformed

rates = st.floats(1e-4, 0.05)
decays = st.sampled_from([0.0, 0.01, 0.3])
betas = st.tuples(st.floats(0.01, 0.95), st.floats(0.5, 0.999))
seeds = st.integers(0, 1000)
few = settings(max_examples=8)


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_matches_torch(compile, adjust, nesterov):
    options = {"lr": 0.02, "nesterov": nesterov, "adjust_lr_fn": adjust}
    shapes = {"tall": (12, 5), "wide": (4, 9), "square": (8, 8)}
    run, *_ = side_by_side(
        gx.muon(**options), lambda params: torch.optim.Muon(params, **options), compile, shapes=shapes
    )
    if compile:
        fallbacks = [line for line in run.opt.explain().splitlines() if "Fallback" in line]
        assert fallbacks == ["Fallback: orthogonalize runs through torch, because it uses a transpose or a matmul"]


def test_muon_names_a_parameter_that_is_no_matrix():
    with pytest.raises(ValueError, match=r"'bias'.*partition"):
        gx.muon().init({"bias": torch.ones(3)})


@pytest.mark.parametrize(
    ("tx", "peer", "transposed"),
    [
        (gx.clip(0.5), optax.clip(0.5), False),
        (gx.clip_by_global_norm(1.0), optax.clip_by_global_norm(1.0), False),
        (gx.clip_by_block_rms(0.5), optax.clip_by_block_rms(0.5), False),
        (gx.scale_by_param_rms(0.5), optax.scale_by_param_block_rms(0.5), False),
        (gx.lion(0.1, weight_decay=0.1), optax.lion(0.1, weight_decay=0.1), False),
        (gx.ema(0.8), optax.ema(0.8, debias=False), False),
        (gx.trace(0.8, True), optax.trace(0.8, True), False),
        (gx.scale_by_rms(0.9), optax.scale_by_rms(0.9, eps_in_sqrt=False, bias_correction=True), False),
        (gx.chain(gx.accumulate(2), gx.adamw(0.1)), optax.MultiSteps(optax.adamw(0.1, weight_decay=0.01), 2), False),
        (gx.adaptive_grad_clip(0.5), optax.adaptive_grad_clip(0.5), True),
    ],
    ids=lambda value: repr(value) if isinstance(value, gx.Transform) else "",
)
def test_rule_matches_optax(compile, tx, peer, transposed):
    shapes = {"bias": (4,), "weight": (3, 5), "conv": (4, 3, 2, 2)}

    def to_jax(tree):  # JAX keeps a layer's outputs on the last axis.
        return {
            name: (x.detach().movedim(0, -1) if transposed else x.detach()).numpy().copy() for name, x in tree.items()
        }

    run = Run(tx, random_tree(0, shapes=shapes), compile)
    params = to_jax(run.params)
    state = peer.init(params)
    for seed in range(1, 6):
        updates, state = peer.update(to_jax(random_tree(seed, shapes=shapes)), state, params)
        params = optax.apply_updates(params, updates)
        for name, ours in to_jax(run.train([seed]).params).items():
            np.testing.assert_allclose(ours, params[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (gx.schedules.warmup(0.5, 4, start=0.1), optax.linear_schedule(0.1, 0.5, 4)),
        (gx.schedules.linear(0.5, 0.2, 7), optax.linear_schedule(0.5, 0.2, 7)),
        (gx.schedules.cosine(0.5, 9, 0.1, warmup_steps=3), optax.warmup_cosine_decay_schedule(0, 0.5, 3, 9, 0.1)),
        (gx.schedules.inverse_sqrt(0.5, 4), lambda count: 0.5 * min(count / 4, (4 / max(1, count)) ** 0.5)),
        (gx.schedules.warmup_stable_decay(0.5, 2, 3, 4, 0.1), lambda n: np.interp(n, [0, 2, 5, 9], [0, 0.5, 0.5, 0.1])),
        (
            gx.schedules.join([0.3, gx.schedules.linear(0.5, 0.1, 4)], [3]),
            optax.join_schedules([optax.constant_schedule(0.3), optax.linear_schedule(0.5, 0.1, 4)], [3]),
        ),
        (gx.schedules.custom(lambda count: 0.5 * 0.9**count, 0.5), optax.exponential_decay(0.5, 1, 0.9)),
    ],
    ids=lambda value: repr(value) if isinstance(value, gx.Schedule) else "",
)
def test_schedule_matches_optax_or_its_formula(compile, schedule, peer):
    run = Run(gx.scale_by_lr(schedule), 0.0, compile)
    for count in range(12):
        before = run.p.item()
        assert before - run.step(1.0).p.item() == pytest.approx(float(peer(count)), abs=1e-6)
        assert run.metric("schedule/lr") == pytest.approx(schedule(count).item())
    assert ("Fallback" not in run.opt.explain()) == compile


def test_weight_average_matches_torch(compile):
    model = torch.nn.Linear(3, 2)
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8))
    opt = gx.Optimizer(
        model.parameters(), gx.chain(gx.mask_zero_grads(), gx.sgd(0.1), gx.average_weights(0.8)), compile=compile
    )
    for step in range(6):
        model.weight.grad = torch.randn(2, 3) * (torch.rand(2, 3) < 0.5)
        model.bias.grad = torch.randn(2) if step < 3 else None
        opt.step()
        averaged.update_parameters(model)
    opt.eval()
    assert_close(model.state_dict(), averaged.module.state_dict())


@pytest.mark.parametrize("wraps_rate", [False, True])
def test_cautious_matches_its_papers_formula(compile, wraps_rate):
    inner, rate = gx.trace(0.9), gx.scale_by_lr(0.1)
    tx = gx.cautious(gx.chain(inner, rate)) if wraps_rate else gx.chain(gx.cautious(inner), rate)
    run, expected, buffer = Run(tx, torch.zeros(50), compile), torch.zeros(50).double(), 0
    for _ in range(5):
        grad = torch.randn(50)
        buffer = 0.9 * buffer + grad.double()
        agrees = (buffer * grad > 0).double()
        expected -= 0.1 * buffer * agrees / agrees.mean().clamp(min=1e-3)
        assert_close(run.step(grad).p, expected)
    assert 0 < agrees.mean() < 1


def test_unit_wise_clipping_uses_torchs_axis(compile):
    run = Run(gx.adaptive_grad_clip(0.1), [[1.0, 0], [1, 0]], compile).step([[100, 0], [0.01, 0]])
    assert_close(run.p - torch.tensor([[1.0, 0], [1, 0]]), [[0.1, 0], [0.01, 0]])


def test_clipping_by_value_keeps_a_nan(compile):
    assert_close(transformed(gx.clip(1.0), [torch.nan, torch.inf, -2, 0.5], compile).p, [torch.nan, 1, -1, 0.5])
