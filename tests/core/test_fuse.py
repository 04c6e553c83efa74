"""The fused pure call, beyond the law that it agrees with the plain one."""

import gc
import math
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import gradtx as gx
from tests.support.released_rules import released_chains
from tests.support.runs import Run, assert_close, assert_same_bits, exhaustive, full_stack, matrix_or_not, random_tree

pytestmark = pytest.mark.filterwarnings("error:fuse runs the plain rules")

SHAPES = {"w": (64, 70), "b": (5,), "empty": (0, 2)}
CHAINS = {
    "full_stack": full_stack(4),
    "int8": gx.chain(gx.accumulate(2), gx.adamw(gx.schedules.cosine(0.01, 9), state_dtype=torch.int8), gx.kahan()),
    "soap": gx.partition({"matrix": gx.soap(precondition_frequency=2)}, by=matrix_or_not, default=gx.adafactor()),
}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_each_step_agrees_with_the_plain_call_through_skips_and_missing_gradients(name, donate):
    tx, params = CHAINS[name], random_tree(0, torch.bfloat16 if name == "int8" else torch.float32, SHAPES)
    fast, state = pickle.loads(pickle.dumps(gx.fuse(tx, donate=donate))), tx.init(params)
    for step in range(6):
        grads = random_tree(step + 1, params["w"].dtype, SHAPES) | ({"w": None} if step == 3 else {})
        inputs = {"loss": math.nan if step == 2 else 1.0, "lr": 0.1 / (step + 1)} if name == "full_stack" else {}
        old, kept = state, (gx.metrics(state), params, grads, {} if donate else state)
        expected, before = tx(tree_map(torch.clone, old), grads, params, **inputs), pickle.loads(pickle.dumps(kept))
        updates, state = fast(old, grads, params, **inputs)
        assert_close((updates, state), expected, atol=1 if name == "int8" else 1e-5, rtol=1e-3)
        assert_close(updates, expected[0], atol=1e-2 if name == "int8" else 1e-5)
        assert_same_bits(kept, before)
        reused = {id(each) for each in tree_leaves(old) if each.numel() > 100} & set(map(id, tree_leaves(state)))
        assert bool(reused) == donate
        params = gx.apply_updates(params, updates)


def operations(function):
    seen = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__.partition(".")[0])
            return func(*args, **kwargs or {})

    with Watcher():
        function()
    return seen


@pytest.mark.parametrize("backend", ["c++", "triton"])
def test_torch_does_none_of_the_arithmetic_of_the_call_or_of_apply_updates(backend, monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", backend)
    tx, params = gx.sgd(0.5, 0.9), {"a": torch.ones(3, 2).bfloat16().t(), "b": [torch.ones(2, dtype=torch.complex64)]}
    fast, state = gx.fuse(tx), tx.init(params)
    moved = [gx.apply_updates(params, each(state, params, params)[0]) for each in (fast, tx)]
    assert_same_bits(*moved)
    assert {"add", "mul"} <= operations(lambda: gx.apply_updates(params, tx(state, params, params)[0]))
    assert not {"add", "mul"} & operations(lambda: gx.apply_updates(params, fast(state, params, params)[0]))


def test_arguments_may_change_their_kind_share_memory_and_be_sparse():
    tx = gx.adamw(0.1)
    fast, tied = gx.fuse(tx), torch.randn(3, 2)
    for params, grads in (
        ([tied, tied], [tied, tied.to_sparse()]),
        ([tied, torch.ones(1).expand(4, 3)], [tied.t().contiguous().t(), torch.ones(8, 3)[::2]]),
        ([tied, tied], [tied.bfloat16(), None]),
    ):
        with torch.inference_mode():
            state = tx.init(params)
            updates, following = fast(state, grads, params)
            assert_close((updates, following), tx(state, grads, params))
        assert_close(gx.apply_updates(params, updates), gx.apply_updates(params, tx(state, grads, params)[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, grads: grads.update(w=torch.ones(4)), "grads holds"),
        (lambda state, grads: grads.pop("w"), "structure"),
        (lambda state, grads: state.pop("scale_by_adam"), "other parameters"),
        (lambda state, grads: state["scale_by_adam"]["params"]["w"].update(exp_avg=torch.ones(2)), "size"),
    ],
)
def test_bad_arguments_get_the_plain_calls_error(change, message):
    fast, params, grads = gx.fuse(gx.adamw(), donate=True), {"w": torch.ones(3)}, {"w": torch.ones(3)}
    _, state = fast(fast.init(params), grads, params)
    change(state, grads)
    with pytest.raises((ValueError, RuntimeError), match=message):
        fast(state, grads, params)


def test_under_vmap_grad_and_compile_the_plain_rules_run():
    def final(lr, tx, wrap=lambda step: step):
        params = torch.ones(2)
        step = wrap(lambda state, lr: gx.apply_updates(params, tx(state, params, params, lr=lr)[0]))
        return step(tx.init(params), lr).square().sum()

    fast, plain, rates = gx.fuse(gx.adamw()), gx.adamw(), torch.tensor([0.1, 0.2])
    final(0.1, fast)
    for function in (torch.func.vmap(final, (0, None)), lambda lr, tx: torch.func.grad(final)(lr[0], tx)):
        assert_same_bits(function(rates, fast), function(rates, plain))
    compiled = final(rates[0], fast, lambda step: torch.compile(step, fullgraph=True, backend="eager"))
    assert_close(compiled, final(rates[0], plain))
    with pytest.warns(RuntimeWarning, match="no_grad"):
        assert final(rates[0].clone().requires_grad_(), fast).requires_grad


def test_without_a_compiler_it_warns_once_and_is_right(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    fast, params = gx.fuse(gx.sgd(0.5)), torch.ones(2)
    with pytest.warns(RuntimeWarning, match="plain rules"):
        fast(fast.init(params), params, params)
    assert_close(fast(fast.init(params), params, params)[0], [-0.5, -0.5])


def test_it_keeps_none_of_the_callers_tensors():
    fast, params = gx.fuse(gx.adamw()), torch.ones(3)
    state = fast.init(params)
    result = fast(state, params, params)
    watched = [weakref.ref(each) for each in tree_leaves((params, state, result, gx.apply_updates(params, result[0])))]
    del params, state, result
    gc.collect()
    assert not any(each() is not None for each in watched)


@pytest.mark.parametrize("name", ["narrowed_factor", exhaustive("wrappers")])
def test_a_state_of_the_first_release_goes_on(name):
    saved = torch.load(Path(__file__).parents[1] / "checkpoints" / f"format1_users_{name}.pt", weights_only=True)
    fast, params, state = gx.fuse(released_chains()[name]), saved["params"], saved["pure_state"]
    for _ in range(2):
        updates, state = fast(state, saved["grads"], params)
        params = gx.apply_updates(params, updates)
    assert_close(params, saved["params_after"], atol=2e-4)


@pytest.mark.parametrize("name", ["full_stack", "int8"])
def test_a_run_moves_from_an_optimizer_to_the_pure_call_and_back(name):
    tx, start = CHAINS[name], random_tree(0, torch.bfloat16 if name == "int8" else torch.float32, SHAPES)
    unbroken, first = (Run(tx, start, False).train(range(3)) for _ in "ab")
    state, params = first.opt.pure_state(), {key: each.detach().clone() for key, each in first.params.items()}
    assert_same_bits(gx.metrics(state), dict(first.opt.metrics))
    first.train([9])  # The state is a copy.
    inputs = {"loss": 1.0} if name == "full_stack" else {}
    updates, state = tx(state, random_tree(3, start["w"].dtype, SHAPES), params, **inputs)
    last = Run(tx, gx.apply_updates(params, updates), False)
    last.opt.load_pure_state(state)
    assert_same_bits(last.train([4, 5]).snapshot(), unbroken.train([3, 4, 5]).snapshot())
    with pytest.raises(ValueError, match="other parameters"):
        Run(tx, {"other": [1.0]}).opt.load_pure_state(state)


def test_a_pure_state_warns_of_the_carry_that_it_has_no_place_for():
    with pytest.warns(UserWarning, match="kahan"):
        Run(gx.adamw(), [1.0], False, torch.bfloat16).opt.pure_state()


def test_results_have_the_key_order_of_each_call():
    tx = gx.fuse(gx.sgd(0.1))
    for keys in ("ba", "ab"):
        params = {key: torch.ones(2) for key in keys}
        assert list(tx(tx.init(params), params, params)[0]) == list(keys)
