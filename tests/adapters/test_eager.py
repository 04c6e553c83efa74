"""Batches and slices give what one whole tensor at a time gives, in fewer operations."""

import math
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from gradtx.execution import eager, slicing
from gradtx.tensors.allocating import LEAST_BYTES, Recycler
from tests.support.catalogue import build
from tests.support.runs import ALL_STATS, Run, assert_close, assert_same_bits, full_stack, optimizers, random_tree

SHAPES = {f"w{at}": (3, 4) for at in range(11)} | {"large": (50, 7), "long": (333,), "gain": ()}
CHAINS = optimizers() | {name: build(name) for name in ("prodigy", "came", "rprop", "lars", "asgd", "lookahead")}
CHAINS |= {
    "stack": gx.chain(gx.record("all", ALL_STATS, totals_only=True), full_stack(4), gx.average_weights()),
    "cautious": gx.chain(gx.accumulate(2), gx.add_noise(), gx.cautious(gx.adamw(0.1)), gx.clip_by_norm_history(1.1)),
    "watched": gx.record_state(gx.lion(record_cosine=True), ["exp_avg"]),
}


def can_batch_bits():
    try:
        torch.vmap(lambda x: x.view(torch.int32))(torch.ones(2, 2))
    except RuntimeError:  # As in torch 2.11.
        return False
    return True


def trained(tx, dtype):
    run = Run(tx, random_tree(0, dtype, SHAPES), False)
    for step in range(5):
        grads = random_tree(step + 1, dtype, SHAPES) | {f"w{step}": None}
        grads["large"][::3] = 0
        run.step(grads, **{"loss": math.nan if step == 2 else 1.0} if "loss" in run.opt.inputs else {})
    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CHAINS)
def test_batches_and_slices_change_no_result(name, dtype, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE", 100)
    fast = trained(CHAINS[name], dtype)
    uses_bits = dtype != torch.float32 or "_state" in name or "int8" in name
    assert fast.opt._stepper.last_program._may_batch or (uses_bits and not can_batch_bits())
    monkeypatch.undo()
    monkeypatch.setattr(eager, "LEAST_BATCH", 99)
    plain = trained(CHAINS[name], dtype)
    atol = 2e-2 if dtype == torch.bfloat16 else 1e-5
    assert_close(fast.snapshot(), plain.snapshot(), atol=atol)
    assert_close(dict(fast.opt.metrics), dict(plain.opt.metrics), atol=atol)


def test_only_a_rule_that_treats_elements_alone_sees_slices(monkeypatch):
    monkeypatch.setattr(slicing, "SLICE", 100)
    seen = {}

    def noting(name, function):
        def update(state, grad, param):
            seen[name] = grad  # The last call is a real one.
            return function(grad), state

        return gx.per_tensor(name, update)

    rules = {"alone": torch.tanh, "sum": lambda x: x / x.sum(0), "size": lambda x: x / len(x), "sort": torch.msort}
    Run(gx.chain(*(noting(*each) for each in rules.items())), torch.ones(50, 7), False).step(torch.ones(50, 7))
    assert {name: len(grad) for name, grad in seen.items()} == {"alone": 8, "sum": 50, "size": 50, "sort": 50}


def test_a_rule_that_cannot_be_batched_runs_one_tensor_at_a_time():
    noisy = gx.per_tensor("noisy", lambda state, grad, param: (torch.randn_like(grad), state))
    run = Run(noisy, dict.fromkeys("abcdefghi", torch.zeros(2)), False)
    torch.manual_seed(1)
    run.step(run.params)
    torch.manual_seed(1)
    assert_same_bits(run.params, {name: torch.randn(2) for name in run.params})


def test_a_rule_that_catches_an_error_gives_each_tensor_its_own_result():
    def update(state, grad, param):
        try:
            return torch.linalg.inv(grad), state
        except torch.linalg.LinAlgError:
            return torch.zeros_like(grad), state

    run = Run(gx.per_tensor("inverse", update), {f"w{at}": torch.zeros(2, 2) for at in range(9)}, False)
    run.step({f"w{at}": torch.eye(2) * bool(at) for at in range(9)})
    assert [each.sum().item() for each in run.params.values()] == [0] + [2] * 8


def test_slices_do_not_repeat_the_noise_of_stochastic_rounding(monkeypatch):
    def stepped():
        run = Run(gx.chain(gx.sgd(1e-3), gx.stochastic_round()), torch.ones(50, 7, dtype=torch.bfloat16), False)
        run.step(torch.ones(50, 7, dtype=torch.bfloat16))
        return run.params

    whole = stepped()
    monkeypatch.setattr(slicing, "SLICE", 100)
    assert_same_bits(stepped(), whole)


def test_a_batch_takes_under_20_operations_for_each_tensor():
    run = Run(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), {f"p{at}": torch.ones(5) for at in range(100)}, False)
    run.train([0])
    seen = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Counter():
        run.opt.step()
    assert 100 < len(seen) < 20 * 100


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")
def test_memory_is_recycled_only_once_nothing_uses_it():
    def take():
        return recycler.empty((LEAST_BYTES,), (1,), torch.int8, torch.device("cpu"))

    recycler = Recycler(is_reclaimable=True)
    first = take().fill_(7)
    address, array = first.data_ptr(), first[5:].numpy()
    del first
    assert (second := take().fill_(1)).data_ptr() != address
    assert (array == 7).all()
    del array
    assert take().data_ptr() == address != second.data_ptr()
