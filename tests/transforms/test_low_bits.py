"""State in 8 bits, and the rounding of 16-bit weights."""

import functools
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradtx as gx
from gradtx.core.codecs import encoded
from gradtx.testing import LAWS, Example
from gradtx.transforms.formats import INT8, INT8_FRACTION
from tests.support.live_bytes import LiveBytes
from tests.support.low_bits import assert_agrees_with_eager
from tests.support.runs import Run, assert_close, assert_same_bits, exhaustive, random_tree, saved_and_loaded

SHAPES = {"even": (40, 128), "ragged": (70, 75), "bias": (9,)}
adamw8 = functools.partial(gx.adamw, state_dtype=torch.int8)


def guarded():
    return gx.chain(gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), adamw8(0.01))


def unfusable():
    def update(state, grad, param):
        trace = 0.9 * state["trace"] + grad.flip(0)
        return trace, {"trace": trace}

    return gx.per_tensor("flipped", update, lambda param: {"trace": torch.zeros_like(param)})


OPTIMIZERS = {
    "adamw": functools.partial(gx.adamw, 0.01, amsgrad=True),
    "stable_adamw": functools.partial(gx.stable_adamw, 0.01),
    "adafactor": functools.partial(gx.adafactor, 0.01, beta1=0.9),
    "lion": functools.partial(gx.lion, 0.01),
    "sgd": functools.partial(gx.sgd, 0.01, 0.9),
    "muon": functools.partial(gx.muon, 0.01),
    "normuon": functools.partial(gx.normuon, 0.01),
    "soap": functools.partial(gx.soap, 0.01),
    "shampoo": functools.partial(gx.shampoo, 0.01),
    "schedule_free": functools.partial(gx.schedule_free_adamw, 0.01),
    "users": lambda state_dtype: gx.with_state_dtype(unfusable(), state_dtype),
}


def decoded(state, name):
    return INT8.decode(state[name], scale=state[f"{name}_scale"])


@given(st.sampled_from([(5, 64), (3, 70), (4, 3, 7), (200,)]), st.integers(-25, 30), st.integers(0, 99))
def test_a_code_keeps_signs_and_zeros_and_comes_back_when_encoded_again(shape, exponent, seed):
    drawn = random_tree(seed, shapes={"value": shape, "spread": shape})
    value = drawn["value"] * 10.0**exponent * (2 * drawn["spread"]).exp() * (drawn["spread"] > -1)
    codes, extras = encoded(INT8, value, torch.tensor(seed))
    back = INT8.decode(codes, **extras)
    assert torch.equal(back.sign(), value.sign())
    assert (back - value).abs().max() <= 0.07 * value.abs().max()
    for count in (None, torch.tensor(seed + 1)):
        assert_same_bits(encoded(INT8, back, count), (codes, extras))


@pytest.mark.parametrize("noise", [0, 65535])
def test_the_most_extreme_noise_moves_no_code(noise):
    codes = torch.arange(-127, 128, dtype=torch.int8)
    assert torch.equal(INT8_FRACTION.encode(INT8_FRACTION.decode(codes), noise=torch.tensor(noise)), codes)
    codes = torch.cat([torch.randint(-127, 128, (20_000, 63)), torch.full((20_000, 1), 127)], 1).to(torch.int8)
    scale = INT8.encode(torch.rand(20_000, 64), noise=None)[1]["scale"]
    assert torch.equal(INT8.encode(INT8.decode(codes, scale=scale), noise=torch.tensor(noise))[0], codes)


def test_infinity_and_nan_stay_in_their_elements():
    value = torch.ones(2, 64)
    value[0, :2], value[1, :2] = torch.tensor([-math.inf, 0.0]), torch.tensor([math.nan, 0.0])
    codes, extras = encoded(INT8, value)
    back = INT8.decode(codes, **extras)
    assert_close(back[:, :2], value[:, :2])
    assert back[:, 2:].isfinite().all()


@pytest.mark.parametrize(
    ("size", "outlier", "least", "most"),
    [
        (1e-3, 1, 0.21, 0.25),
        (1e-7, 1, 0.19, 0.23),
        (1e-3, 300, 0.2, 0.27),
        (1e-3, 3000, 0.15, 0.32),
        (1e-3, 1e5, 0, 0.23),
    ],
)
def test_small_and_lopsided_gradients_do_not_blow_up(size, outlier, least, most):
    """In float32 the 500th update has an RMS of 0.23, or 0.21 where eps shows."""
    run, sizes = Run(adamw8(1.0, weight_decay=0.0), torch.zeros(64, 64)), torch.full((64, 64), size)
    sizes[:, 0] *= outlier
    for _ in range(500):
        run.p.zero_()
        run.step(sizes * torch.randn(64, 64))
    assert least <= run.p[:, 1:].square().mean().sqrt() <= most


@pytest.mark.parametrize("dtype", [torch.bfloat16, exhaustive(torch.float16)], ids=str)
@pytest.mark.parametrize("last", [gx.kahan(state_dtype=torch.int8), gx.stochastic_round()], ids=repr)
def test_a_decay_of_a_millionth_is_not_lost(last, dtype):
    """The weights pass several ties on their way, where the low bits change their sign."""
    start = (torch.rand(64, 256) + 0.5).to(dtype)
    run = Run(gx.chain(gx.add_decayed_weights(1e-6), gx.scale_by_lr(1.0), last), start)
    run.params["p"].grad = torch.zeros_like(start)
    for _ in range(10_000):
        run.opt.step()
    shrunk = run.opt.float32_weights()["p"] / start
    assert shrunk.mean().item() == pytest.approx((1 - 1e-6) ** 10_000, abs=2e-4)
    assert shrunk.max() < 0.995 or "low_bits" not in run.opt.state[run.params["p"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stochastic_rounding_takes_a_neighbour_and_is_right_on_average(dtype):
    tx = gx.stochastic_round()
    for start, move in ((1.0, 2e-4), (-3.0, 1e-3), (0.0, 2e-8), (1.0, 0.0)):
        params = torch.full((50_000,), start, dtype=dtype)
        updates, state = tx(tx.init(params), torch.full((50_000,), move), params)
        moved = gx.apply_updates(params, updates).double()
        assert len(moved.unique()) == (2 if move else 1)
        assert (moved - start).mean().item() == pytest.approx(move, rel=0.1)
    params = torch.full((1000,), torch.finfo(dtype).max, dtype=dtype)
    assert gx.apply_updates(params, tx(tx.init(params), params.float() * 1e-4, params)[0]).isfinite().all()
    assert [entry.shape for entry in state["stochastic_round"]["params"]["param"].values()] == [()]


@pytest.mark.parametrize(
    ("tx", "expected"), [(adamw8(), 7.125), (gx.chain(adamw8(), gx.stochastic_round()), 6.125)], ids=["kahan", "none"]
)
def test_bytes_for_each_parameter(tx, expected):
    run = Run(tx, torch.zeros(512, 512, dtype=torch.bfloat16), compile=False)
    state = sum(entry.nbytes for entry in run.opt.state[run.params["p"]].values())
    assert 4 + state / run.p.numel() == pytest.approx(expected, abs=1e-3)


def test_making_the_state_takes_two_wide_copies_at_most():
    run = Run(adamw8(), torch.zeros(4096, 4096, dtype=torch.bfloat16), compile=False)
    with LiveBytes() as live:
        assert run.opt.state
    assert live.peak - live.now <= 8.1 * run.p.numel()


def test_small_tensors_vectors_and_short_rows_keep_float32():
    shapes = {"small": (63, 64), "norm": (8192,), "thin": (4096, 4), "least": (64, 64), "long": (65536,)}
    state = adamw8().init(random_tree(0, shapes=shapes))["scale_by_adam"]["params"]
    assert [name for name in shapes if state[name]["exp_avg"].dtype == torch.int8] == ["least", "long"]
    assert list(state["small"]) == ["step", "exp_avg", "exp_avg_sq"]


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_stays_near_its_float32_self_and_keeps_the_laws(make):
    shapes = {"w": (64, 70)}
    start, grads = random_tree(0, shapes=shapes), [random_tree(seed, shapes=shapes) for seed in range(1, 5)]
    moves = []
    for dtype in (torch.int8, None):
        run = Run(make(state_dtype=dtype), start, compile=False).train(range(1, 9))
        assert any(entry.dtype == torch.int8 for entry in run.opt.state[run.params["w"]].values()) == bool(dtype)
        moves.append(run.params["w"].detach() - start["w"])
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()
    for law in ("no_mutation", "state_layout", "finite", "gates", "resume"):
        LAWS[law](make(state_dtype=torch.int8), Example(start, grads))


@pytest.mark.parametrize(
    "name", [*["adafactor", "muon", "users"], *map(exhaustive, ["stable_adamw", "soap", "schedule_free"])]
)
def test_kernels_agree_with_eager_on_any_rows(name):
    shapes = {"ragged": (70, 75)} | ({"stack": (3, 25, 70)} if name == "adafactor" else {})
    assert_agrees_with_eager(OPTIMIZERS[name](state_dtype=torch.int8), shapes)


def test_a_sum_along_other_axes_reads_blocks_too():
    def update(state, grad, param):
        trace = 0.5 * state["trace"] + grad
        return trace - trace.mean(1, keepdim=True), {"trace": trace}

    tx = gx.with_state_dtype(gx.per_tensor("centred", update, lambda p: {"trace": torch.zeros_like(p)}), torch.int8)
    assert "Fallback" not in assert_agrees_with_eager(tx, {"stack": (4, 25, 50)})


def test_a_step_takes_no_more_passes_than_in_float32_and_no_temporary():
    explained = assert_agrees_with_eager(guarded(), SHAPES, torch.bfloat16)
    assert "Every stage is fused" in explained
    assert "Pass 3" not in explained
    run = Run(guarded(), random_tree(0, torch.bfloat16, SHAPES)).train([1])
    with LiveBytes() as live:
        run.opt.step()
    assert live.peak < 1000


def test_a_skipped_step_and_a_closed_block_keep_their_bits(compile):
    run = Run(guarded(), random_tree(0, torch.bfloat16, SHAPES), compile).train(range(3))
    before, grads = run.snapshot(), random_tree(9, shapes=SHAPES)
    assert_same_bits(run.step(grads | {"bias": torch.full((9,), math.nan)}).snapshot(), before)
    grads["ragged"][:, :64] = grads["ragged"][:, 70:] = 0
    old, new = before["state"]["ragged"], run.step(grads).snapshot()["state"]["ragged"]
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same_bits((new[key][:, :64], new[f"{key}_scale"][:, 0]), (old[key][:, :64], old[f"{key}_scale"][:, 0]))
        # A held element of an open block moves by a code at most.
        gap = (decoded(new, key) - decoded(old, key))[:, 70:].abs().amax(1)
        assert (gap <= 0.07 * decoded(new, key)[:, 64:].abs().amax(1)).all()
    assert not torch.equal(new["exp_avg"], old["exp_avg"])
    assert_same_bits(new["low_bits"][:, 70:], old["low_bits"][:, 70:])
    assert_same_bits(run.params["ragged"][:, 70:], before["params"]["ragged"][:, 70:])


def test_a_resume_is_exact(compile):
    start = random_tree(0, torch.bfloat16, SHAPES)
    first = Run(guarded(), start, compile).train(range(3))
    second = Run(guarded(), first.params, compile)
    second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
    assert_same_bits(second.train(range(3, 6)).snapshot(), first.train(range(3, 6)).snapshot())


def test_the_kits_law_allows_for_tipped_codes():
    start = random_tree(0, torch.bfloat16, SHAPES)
    LAWS["compiled"](guarded(), Example(start, [random_tree(seed, torch.bfloat16, SHAPES) for seed in (1, 2, 3)]))


@pytest.mark.parametrize("name", ["int8", "stochastic_round"])
def test_format_1_loads_whole_and_goes_on_as_it_did(name):
    saved = torch.load(Path(__file__).parents[1] / "checkpoints" / f"format1_{name}.pt", weights_only=True)
    run = Run(pickle.loads(saved["pickled"]), saved["params"], compile=False)
    run.opt.load_state_dict(saved["optimizer"])
    assert_same_bits(run.opt.state_dict()["state"], saved["optimizer"]["state"])
    assert_same_bits(decoded(saved["optimizer"]["state"][0], "exp_avg"), saved["exp_avg"])
    before, after = run.opt.float32_weights()["p"], run.step(saved["grads"]).opt.float32_weights()["p"]
    assert (after - saved["weights_after"]).norm() < 0.05 * (after - before).norm()


def test_watchers_see_decoded_state_and_a_partition_keeps_embeddings_wide():
    tx = gx.partition({"even": gx.adamw()}, default=gx.record_state(adamw8(), ["exp_avg"]))
    run = Run(tx, random_tree(0, shapes=SHAPES), compile=False).train([1])
    expected = decoded(run.snapshot()["state"]["ragged"], "exp_avg").norm().item()
    assert run.train([2]).metric("exp_avg/ragged.norm") == pytest.approx(expected)
    assert run.opt.state[run.params["even"]]["exp_avg"].dtype == torch.float32


def test_a_pure_state_of_another_dtype_is_refused():
    params = torch.zeros(64, 64)
    with pytest.raises(ValueError, match="lacks its scale"):
        adamw8()(gx.adamw().init(params), params, params)
    with pytest.raises(ValueError, match="changed the state's layout"):
        gx.adamw()(adamw8().init(params), params, params)
