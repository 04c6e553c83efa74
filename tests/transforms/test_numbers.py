"""Small inputs that other optimizers get wrong."""

import math

import pytest
import torch

import gradtx as gx
from gradtx.core import devices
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

ADAMW = gx.adamw(0.1, weight_decay=0)
CLIP = gx.clip_by_global_norm(1.0)
HALVES = [torch.bfloat16, torch.float16]
each_optimizer = pytest.mark.parametrize("tx", optimizers().values(), ids=optimizers())


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 1e20), (torch.float32, 6e37), (torch.float64, 1e200)])
def test_squares_overflow_though_the_norm_fits(compile, dtype, unit):
    run = transformed(gx.chain(gx.record("grad", ("norm", "rms")), CLIP), [3 * unit, 4 * unit], compile, dtype)
    assert_close(run.p, [0.6, 0.8])
    for name, value in {"total_grad_norm": 5, "grad/p.norm": 5, "grad.rms": 5 / 2**0.5}.items():
        assert run.metric(name) == pytest.approx(value * unit, rel=1e-6)


@pytest.mark.parametrize("tx", [gx.clip_by_block_rms(0.5**0.5), gx.adaptive_grad_clip(1.0, floor=1.0)], ids=repr)
def test_per_tensor_clips_survive_overflowing_squares(compile, tx):
    assert_close(transformed(tx, [3e20, 4e20], compile).p, [0.6, 0.8])


def test_norm_is_not_kept_in_half_precision(compile):
    assert_close(transformed(CLIP, [48000, 64000], compile, torch.float16).p, [0.6, 0.8], rtol=1e-3)


def test_long_sums_keep_their_accuracy(compile):
    run = transformed(gx.record("grad", ("norm", "l1", "avg")), torch.full((50_000_000,), 1e-3), compile)
    assert [run.metric(f"grad.{stat}") for stat in ("norm", "l1", "avg")] == pytest.approx(
        [7.07107, 5e4, 1e-3], rel=1e-6
    )


def test_no_epsilon_clips_small_gradients(compile):
    assert_same_bits(transformed(gx.clip_by_global_norm(1e-6), [3e-7, 4e-7], compile).p, torch.tensor([3e-7, 4e-7]))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("guard", [CLIP, gx.skip_nonfinite(), gx.clip_by_norm_history(2.0)], ids=repr)
def test_one_bad_element_skips_the_step(compile, guard, bad):
    run = Run(gx.chain(guard, ADAMW), {"a": [1.0, -0.0], "b": [1.0]}, compile)
    before = run.snapshot()
    assert run.step({"a": [bad, 1], "b": [1]}).metric("skipped") == 1
    assert_same_bits(run.snapshot(), before)
    assert run.step({"a": [1, 1], "b": [1]}).metric("skipped") == 0


@each_optimizer
def test_empty_tensor_is_ignored(compile, tx):
    tx = gx.chain(gx.record("grad", ALL_STATS), gx.record_params(ALL_STATS), gx.clip_by_norm_history(1.0), tx)
    params, grads = {"w": torch.randn(2, 3)}, {"w": torch.randn(2, 3)}
    alone = Run(tx, params, compile).step(grads)
    empty = {"empty": torch.zeros(0, 3)}
    beside = Run(tx, params | empty, compile).step(grads | empty)
    assert_same_bits(beside.params["w"], alone.params["w"])
    assert beside.opt.metrics.as_floats() == dict.fromkeys(beside.opt.metrics, 0.0) | alone.opt.metrics.as_floats()


@pytest.mark.parametrize("position", [0, 5, 100])
def test_nan_does_not_poison_the_spike_window(compile, position):
    run = Run(gx.chain(gx.skip_on_spike(), ADAMW), 1.0, compile)
    losses = [1 + 0.01 * math.sin(index) for index in range(300)]
    losses.insert(position, math.nan)
    assert [index for index, loss in enumerate(losses) if run.step(1.0, loss=loss).metric("skipped")] == [position]
    assert run.step(1.0, loss=2.0).metric("skipped")


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_skipped_step_writes_nothing(compile, tx, dtype):
    run = Run(gx.chain(gx.skip_on_spike(6, watch=["loss"]), tx), random_tree(0, dtype), compile).train(range(4))
    before = run.snapshot()
    assert run.step(random_tree(1, scale=math.nan), loss=100.0).metric("skipped")
    assert_same_bits({**run.snapshot(), "shared": {}}, {**before, "shared": {}})


def test_epsilon_does_not_underflow(compile):
    assert_close(Run(ADAMW, [1, 1], compile, torch.float16).step([0, 1e-4]).p, [1, 0.9], rtol=1e-3)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_small_updates_do_not_round_away(compile, dtype, state_dtype):
    run = Run(gx.adamw(1e-3, weight_decay=0, state_dtype=state_dtype), 1, compile, dtype)
    for _ in range(100):
        run.step(1)
    assert run.p.item() == pytest.approx(0.9, abs=2**-8)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("build", [gx.adamw, gx.stable_adamw, gx.lion, gx.sgd])
def test_weight_decay_does_not_round_away(compile, dtype, build):
    run = Run(build(0.01, weight_decay=0.1), 1, compile, dtype)
    for _ in range(200):
        run.step(0)
    assert run.p.item() == pytest.approx(0.8186, abs=2**-9)


def test_without_kahan_small_updates_are_lost(compile):
    run = Run(gx.sgd(1e-3), 1, compile, torch.bfloat16, kahan=False)
    assert [run.step(1).p.item() for _ in range(10)] == [1] * 10


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_a_16_bit_moment_decays(compile, state_dtype):
    run = Run(gx.adamw(0.1, weight_decay=0, state_dtype=state_dtype), torch.ones(256), compile, torch.bfloat16)
    for _ in range(100):
        run.step(torch.ones(256))
    state = run.opt.state[run.params["p"]]
    start = state["exp_avg_sq"].clone()
    for _ in range(1000):
        run.step(torch.zeros(256))
    shares = state["exp_avg_sq"].float() / start
    assert shares.mean().item() == pytest.approx(0.368, rel=0.005)
    assert_close(shares, torch.full((256,), 0.368), rtol=0.04)
    assert {state[key].dtype for key in ("exp_avg", "exp_avg_sq", "compensation")} == {state_dtype or torch.float32}


@pytest.mark.parametrize("size", [1e-8, 1.0, 1e8, 1e18])
def test_factored_moments_do_not_divide_by_zero(compile, size):
    run = Run(gx.adafactor(0.1, scale_parameter=False), torch.ones(2, 2), compile)
    assert_close(run.step([[0, 0], [0, size]]).p, [[1, 1], [1, 0.9]])


@pytest.mark.parametrize("tx", [gx.adafactor(), gx.stable_adamw(0.1), gx.adamw(), gx.lion()], ids=repr)
def test_a_huge_finite_gradient_leaves_the_parameters_finite(compile, tx):
    run = Run(tx, random_tree(0), compile).step(random_tree(1, scale=1e30)).train(range(2))
    assert all(param.isfinite().all() for param in run.params.values())


def test_zero_first_gradient_does_not_lock_the_adaptive_clip(compile):
    assert Run(gx.clip_by_norm_history(1.2), 0.0, compile).step(0).step(1).p == 1


def test_adaptive_clip_does_not_choke_a_small_or_idle_tensor(compile):
    run = Run(gx.clip_by_norm_history(1.2), {"small": [0.0], "idle": [0.0]}, compile)
    for index in range(1000):
        run.step({"small": [1e-6], "idle": [0.0 if 100 <= index < 300 else 1.0]})
        assert run.metric("clipping_rate") == 0
    assert_close(run.params, {"small": torch.tensor([1e-3]), "idle": torch.tensor([800.0])}, atol=0)


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "contiguous": torch.clone,
}


@pytest.mark.parametrize("name", ["adamw_bf16_state", "stable_adamw", "adafactor"])
@pytest.mark.parametrize("param_layout", LAYOUTS)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
def test_layouts_do_not_matter(compile, name, param_layout, grad_layout):
    start, tx = torch.randn(2, 3, 4, 5), optimizers()[name]
    param, expected = LAYOUTS[param_layout](start).requires_grad_(), Run(tx, start, compile)
    opt = gx.Optimizer([("p", param)], tx, compile=compile)
    for _ in range(3):
        grad = torch.randn(2, 3, 4, 5)
        param.grad = LAYOUTS[grad_layout](grad)
        opt.step()
        expected.step(grad)
    assert_close(param.detach(), expected.p, rtol=1e-6, atol=1e-6)


def test_complex_parameter_is_a_real_pair(compile):
    assert_close(Run(ADAMW, 1 + 1j, compile).step(3 + 4j).p, 0.9 + 0.9j)
    param = torch.tensor([1 + 1j])
    updates, _ = ADAMW(ADAMW.init(param), torch.tensor([3 - 4j]).conj(), param)
    assert_close(gx.apply_updates(param, updates), [0.9 + 0.9j])


def test_sparse_gradient_acts_as_the_dense_one(compile):
    weights = []
    for sparse in (True, False):
        embedding = torch.nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=sparse)
        opt = gx.Optimizer(embedding.parameters(), full_stack(), compile=compile)
        embedding(torch.tensor([1, 1, 3])).sum().backward()
        opt.step(loss=1.0)
        assert embedding.weight.grad.is_sparse == sparse
        weights.append(embedding.weight.detach())
    assert_same_bits(*weights)
    assert (weights[0] != 1).any(1).tolist() == [False, True, False, True, False]


def test_late_first_gradient_takes_a_first_step(compile):
    assert_close(Run(ADAMW, 1.0, compile).step(None).step(None).step(None).step(1).p, 0.9)


def test_unseen_rows_do_not_drift(compile):
    run = Run(gx.chain(gx.mask_zero_grads(), ADAMW), [1.0, 1.0], compile)
    assert_close(run.step([1, 1]).step([1, 0]).p, [0.8, 0.9])


BAD_SETTINGS = [
    ("lr", lambda: gx.adamw(-1.0)),
    ("lr", lambda: gx.lion(math.nan)),
    ("lr", lambda: gx.sgd(math.inf)),
    ("lr", lambda: gx.adamw(torch.ones(2))),
    ("lr", lambda: gx.adamw(torch.tensor(-1.0))),
    ("lr", lambda: gx.adafactor(0.1, warmup_init=True)),
    ("betas", lambda: gx.adamw(betas=(0.9, 1.0))),
    ("betas", lambda: gx.stable_adamw(0.1, betas=0.9)),
    ("betas", lambda: gx.schedule_free_adamw(betas=(0.9, 1.0))),
    ("beta1", lambda: gx.adafactor(beta1=1.0)),
    ("beta", lambda: gx.clip_by_norm_history(1.0, beta=1.0)),
    ("eps", lambda: gx.adamw(eps=-1e-8)),
    ("eps", lambda: gx.adafactor(eps=(1e-30, -1))),
    ("weight_decay", lambda: gx.adamw(weight_decay=-0.1)),
    ("max_norm", lambda: gx.clip_by_global_norm(-1)),
    ("max_lr", lambda: gx.stable_adamw(0.0, decouple_lr=True)),
    ("decay_rate", lambda: gx.adafactor(decay_rate=0.8)),
    ("clip_threshold", lambda: gx.adafactor(clip_threshold=0)),
    ("window", lambda: gx.skip_on_spike(window=1)),
    ("sigma", lambda: gx.skip_on_spike(sigma=-1)),
    ("holdout", lambda: gx.skip_on_spike(8, holdout=9)),
    ("watch", lambda: gx.skip_on_spike(watch=())),
    ("stats", lambda: gx.record("grad", stats=("median",))),
    ("state_dtype", lambda: gx.adamw(state_dtype=torch.float16)),
    ("k", lambda: gx.accumulate(0)),
    ("steps", lambda: gx.schedules.cosine(1.0, 5, warmup_steps=5)),
    ("max_norm", lambda: gx.clip_by_global_norm(gx.schedules.warmup(1.0, 5))),
    ("params", lambda: gx.Optimizer([p := torch.ones(1, requires_grad=True), p], ADAMW)),
    ("params", lambda: gx.Optimizer([{"params": [p := torch.ones(1, requires_grad=True)]}, {"params": [p]}], ADAMW)),
    ("lr", lambda: gx.Optimizer([{"params": [torch.ones(1, requires_grad=True)], "lr": -1}], ADAMW)),
]


@pytest.mark.parametrize(("name", "build"), BAD_SETTINGS)
def test_bad_setting_is_refused_by_name(name, build):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        build()


@pytest.mark.parametrize(
    ("key", "value"),
    [("lr", -1.0), ("lr", torch.tensor(math.nan)), ("betas", (1.0, 0.9)), ("max_norm", 0), ("sigma", 3)],
)
def test_bad_value_from_a_scheduler_is_refused_and_changes_nothing(compile, key, value):
    run = Run(full_stack(), random_tree(0), compile)
    run.opt.add_param_group({"params": [("extra", torch.ones(1, requires_grad=True))]})
    before = run.train(range(2)).snapshot()
    run.opt.param_groups[1][key] = value
    with pytest.raises(ValueError, match=key):
        run.train([2])
    assert_same_bits(run.snapshot(), before)


class RefuseFloat64(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        assert getattr(out, "dtype", None) != torch.float64, func
        return out


@each_optimizer
def test_a_device_without_float64_needs_none(monkeypatch, tx):
    schedule = gx.schedules.linear(2.0, 1.0, 3)
    tx = gx.chain(gx.record("grad", ALL_STATS), gx.skip_on_spike(4), gx.clip_by_global_norm(schedule), tx)
    expected = Run(tx, random_tree(0), False).step(random_tree(1, scale=1e20), loss=1.0).train(range(3))
    monkeypatch.setitem(devices.KINDS, "cpu", devices.KINDS["cpu"]._replace(has_float64=False))
    with RefuseFloat64():
        run = Run(tx, random_tree(0), False).step(random_tree(1, scale=1e20), loss=1.0).train(range(3))
    assert_close(run.params, expected.params, atol=1e-3)
