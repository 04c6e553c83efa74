"""What a state entry is, how codecs store it, and wrappers that users write from public parts."""

import math
import pickle
import subprocess
import sys

import pytest
import torch

import gradtx as gx
from gradtx.testing import check_transform
from tests.support.released_rules import running_sum, with_factor
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree, saved_and_loaded
from tests.support.user_rules import in_scaled_int16

G = [[1.0, 0.0], [1.0, 1.0]]


def pure_entries(tx, stage):
    grads = torch.tensor(G)
    return tx(tx.init(grads), grads, grads)[1][stage]["params"]["param"]


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_square_weights_factor_is_neither_masked_nor_narrowed(compile, state_dtype):
    tx = gx.chain(gx.mask_zero_grads(), gx.with_state_dtype(with_factor(), state_dtype))
    for state in (
        Run(tx, torch.zeros(2, 2), compile).step(G).snapshot()["state"]["p"],
        pure_entries(tx, "with_factor"),
    ):
        assert state["factor"].tolist() == [[1, 1], [1, 2]]
        assert (state["factor"].dtype, state["avg"].dtype) == (torch.float32, state_dtype or torch.float32)


def test_square_weights_transposed_entry_is_not_held_by_the_mask(compile):
    tx = gx.per_tensor("turned", lambda state, grad, param: (grad, {"t": grad.T + 5}), lambda param: {"t": param.T})
    state = Run(gx.chain(gx.mask_zero_grads(), tx), torch.zeros(2, 2), compile).step(G).snapshot()["state"]["p"]
    assert state["t"].tolist() == [[6, 6], [5, 6]]


@pytest.mark.parametrize(
    "init",
    [
        lambda param: {"m": torch.zeros(param.shape) if param.numel() < 10 else param.new_zeros(len(param))},
        lambda param: {"m": param * 0 * param.sum().item()},
    ],
    ids=["by_size", "by_value"],
)
def test_entry_is_held_even_if_no_stand_in_shows_it(compile, init):
    tx = gx.chain(gx.mask_zero_grads(), gx.per_tensor("count", lambda s, g, p: (g, {"m": s["m"] + 1}), init))
    assert Run(tx, torch.zeros(2, 2), compile).step(G).snapshot()["state"]["p"]["m"].tolist() == G


def test_describing_entries_draws_no_random_number():
    tx = gx.per_tensor("noisy", lambda s, g, p: (g, s), lambda param: {"m": torch.randn(param.shape)})
    state = Run(gx.chain(gx.mask_zero_grads(), tx), torch.zeros(3)).snapshot()["state"]["p"]
    following = torch.randn(3)
    torch.manual_seed(0)
    assert_same_bits([state["m"], following], [torch.randn(3), torch.randn(3)])


@pytest.mark.parametrize("name", ["kahan", "my_kahan", "other"])
def test_stages_name_changes_nothing(compile, name):
    tx = gx.chain(running_sum(name), gx.scale_by_lr(1e-3))
    run = Run(tx, [1.0], compile, dtype=torch.bfloat16).step([1.0])
    assert_close(run.snapshot()["state"]["p"], {"total": torch.ones(1), "compensation": torch.tensor([-1e-3])})
    saved = saved_and_loaded(run.opt.state_dict())
    del saved["state"][0]["total"]
    with pytest.raises(ValueError, match="total"):
        run.opt.load_state_dict(saved)


@pytest.mark.parametrize("name", ["compensation", "rounding_step"])
def test_entrys_name_changes_nothing(name):
    tx = gx.per_tensor("own", lambda s, g, p: (g, {name: g}), lambda param: {name: torch.zeros_like(param)})
    run = Run(tx, [1.0]).step([2.0])
    saved = saved_and_loaded(run.opt.state_dict())
    narrow = Run(tx, [1.0], dtype=torch.bfloat16)
    narrow.opt.load_state_dict(saved)
    assert sorted(entry.item() for entry in narrow.snapshot()["state"]["p"].values()) == [0, 2]
    saved["state"][0] = {"other": saved["state"][0][name]}
    with pytest.raises(ValueError, match=name):
        run.opt.load_state_dict(saved)


def test_renamed_kahan_still_takes_the_automatic_ones_place():
    tx = gx.chain(gx.sgd(1e-3, None), gx.map_stages(gx.kahan(), lambda stage: stage.replace(name="carry")))
    assert list(Run(tx, [1.0], dtype=torch.bfloat16).step([1.0]).snapshot()["state"]["p"]) == ["compensation"]


def wrapped():
    inner = gx.partition({"bias": gx.sgd(0.1, 0.9)}, default=gx.record_state(gx.lion(0.01), ["exp_avg"]))
    return gx.chain(gx.skip_nonfinite(), gx.mask_zero_grads(), in_scaled_int16(inner), gx.average_weights())


def test_users_codec_fuses_and_follows_float32(compile):
    run = Run(in_scaled_int16(gx.sgd(0.1, 0.9)), random_tree(0), compile).train(range(5))
    assert_close(run.params, Run(gx.sgd(0.1, 0.9), random_tree(0), False).train(range(5)).params, atol=1e-3)
    state = run.snapshot()["state"]["weight"]
    assert {key: (entry.dtype, entry.shape) for key, entry in state.items()} == {
        "momentum_buffer": (torch.int16, (3, 4)),
        "momentum_buffer_scale": (torch.float32, ()),
    }
    assert ("Every stage is fused" in run.opt.explain()) == compile


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_users_codec_works_with_gates_partitions_watchers_and_a_resume(compile, dtype):
    run = Run(wrapped(), random_tree(0, dtype), compile).train(range(2))
    before = run.snapshot()
    assert_same_bits(run.step(random_tree(0, scale=math.nan)).snapshot(), before)
    state = before["state"]["embed"]
    assert_close(run.opt.metrics["exp_avg/embed.norm"], (state["exp_avg"] * state["exp_avg_scale"]).norm())
    resumed = Run(pickle.loads(pickle.dumps(wrapped())), run.params, compile)
    resumed.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    assert_same_bits(resumed.train([3]).snapshot(), run.train([3]).snapshot())


def test_users_codec_passes_the_kit():
    check_transform(in_scaled_int16(gx.trace()), max_examples=8)


def test_torchs_checkpoint_loads_through_a_users_codec():
    param = torch.ones(3, requires_grad=True)
    param.grad, before = torch.tensor([1.0, -2.0, 4.0]), torch.optim.AdamW([param])
    before.step()
    opt = gx.Optimizer([param], in_scaled_int16(gx.adamw()))
    opt.load_state_dict(before.state_dict())
    assert_close(opt.state[param]["exp_avg"] * opt.state[param]["exp_avg_scale"], [0.1, -0.2, 0.4])


def test_users_watcher_sees_state_from_before_the_step(compile):
    def subtract(state, grad, param, *, next_state):
        return grad - next_state["momentum_buffer"], state

    tx = gx.watch(gx.per_tensor("subtract", subtract), gx.trace(0.5), ["momentum_buffer"])
    assert Run(tx, [0.0], compile).step([4.0]).step([1.0]).p.item() == 4 + (0.5 * 4 + 1 - 4)


def with_codec(encode):
    codec = gx.Codec(encode, lambda stored, **extras: stored)
    return gx.map_stages(gx.trace(), lambda stage: stage.replace(codec=codec)).init(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gx.map_stages(gx.trace(), lambda stage: None), "must return a Stage"),
        (lambda: gx.map_stages(gx.trace, lambda stage: stage), "Call it to build one"),
        (lambda: gx.map_stages(gx.trace(), lambda stage: stage.replace(init=None)), "public attributes"),
        (lambda: gx.map_stages(gx.trace(), lambda stage: stage.replace(codec=torch.bfloat16)), "must be a Codec"),
        (lambda: gx.map_stages(gx.trace(), lambda stage: stage.replace(rules=[len])), "each_tensor or once"),
        (lambda: gx.watch(gx.adamw(), gx.trace(), ["momentum_buffer"]), "one stage"),
        (lambda: with_codec(lambda value: value.flatten()), "must keep the shape"),
        (lambda: with_codec(lambda value: [value]), "must encode to a tensor"),
    ],
)
def test_faulty_wrapper_is_refused_with_the_cause(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


SCRIPT = """
import pickle, sys, torch, gradtx as gx
from math import sqrt

GAIN = 16

def helper(x):
    return x * sqrt(GAIN)

def build():
    return gx.per_tensor("nested", lambda state, grad, param: (helper(grad), state))

def update(state, grad, param):
    return helper(grad), state

@gx.factory
def decorated():
    return build()

sys.stdout.buffer.write(pickle.dumps(gx.chain(build(), gx.per_tensor("top", update), decorated())))
"""


@pytest.mark.slow
def test_pickled_rule_that_calls_a_helper_runs_in_another_process():
    tx = pickle.loads(subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stdout)
    assert [Run(tx, [0.0], compile).step([1.0]).p.item() for compile in (False, True)] == [64, 64]


def test_init_may_shape_its_state_by_the_parameters_name(compile):
    def init(param, *, param_name):
        return {"scales": param.new_ones(len(param_name))}

    tx = gx.per_tensor("by_name", lambda state, grad, param: (-grad * state["scales"].sum(), state), init)
    params = {"a": torch.zeros(4), "bbb": torch.zeros(4)}
    grads = {name: torch.ones(4) for name in params}
    run = Run(tx, params, compile).step(grads)
    run.opt.load_state_dict(run.opt.state_dict())
    assert_close(run.params, tx(tx.init(params), grads, params)[0])
    assert run.params["bbb"].tolist() == [-3] * 4
