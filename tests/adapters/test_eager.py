"""Steps with no kernels: the interpreter, and a plan on the torch back end, in slices and stacks."""

import collections
import math
import pickle
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from gradtx.compiler.backends import torch_tiles
from gradtx.tensors.allocating import LEAST_BYTES, Recycler
from tests.support.catalogue import build
from tests.support.live_bytes import LiveBytes
from tests.support.runs import ALL_STATS, Run, assert_close, assert_same_bits, full_stack, optimizers, random_tree
from tests.support.user_rules import in_absmax_blocks
from tests.support.watching import shapes_of_calls

SHAPES = {f"w{at}": (3, 4) for at in range(11)} | {"large": (50, 7), "long": (333,), "deep": (2, 3, 70), "gain": ()}
CHAINS = optimizers() | {name: build(name) for name in ("prodigy", "came", "rprop", "lars", "asgd", "lookahead")}
CHAINS |= {
    "stack": gx.chain(gx.record("all", ALL_STATS, totals_only=True), full_stack(4), gx.average_weights()),
    "cautious": gx.chain(gx.accumulate(2), gx.add_noise(), gx.cautious(gx.adamw(0.1)), gx.clip_by_norm_history(1.1)),
    "blocks": gx.chain(gx.mask_zero_grads(), in_absmax_blocks(gx.lion(0.01), torch.int8, 8), gx.stochastic_round()),
    "watched": gx.record_state(gx.lion(record_cosine=True), ["exp_avg"]),
}


@pytest.fixture
def small_slices(planned, monkeypatch):
    monkeypatch.setattr(torch_tiles, "SLICE", 100)


def count_operations(run):
    seen = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Counter():
        run.opt.step()
    return len(seen)


def trained(tx, dtype, compile):
    run = Run(tx, random_tree(0, dtype, SHAPES), compile)
    for step in range(5):
        grads = random_tree(step + 1, dtype, SHAPES) | {f"w{step}": None}
        grads["large"][::3] = 0
        run.step(grads, **{"loss": math.nan if step == 2 else 1.0} if "loss" in run.opt.inputs else {})
    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CHAINS)
def test_stacks_and_slices_change_no_result(name, dtype, small_slices):
    fast, plain = (trained(CHAINS[name], dtype, compile) for compile in (True, False))
    atol = 2e-2 if dtype == torch.bfloat16 else 1e-3 if name in ("muon", "adamw_bf16_state") else 1e-5
    assert_close(fast.snapshot(), plain.snapshot(), atol=atol)
    assert_close(dict(fast.opt.metrics), dict(plain.opt.metrics), atol=atol)


def changes_a_temporary(grad, param):
    doubled = 2 * grad
    before = doubled + 1
    return before * doubled.add_(1)


def changes_a_small_operand(grad, param):
    sums, total = grad.sum(0), grad.sum()
    before = grad * sums + total
    return before + sums.zero_() + total.zero_()


def changes_through(alias):
    def formula(grad, param):
        scaled = grad * 5
        before = scaled + 1
        alias(scaled)
        return scaled + before

    return formula


def in_inference_mode(grad, param):
    with torch.inference_mode():
        mean = (grad.double() * grad).mean()
    return grad.double() / mean


def by_autograd(grad, param):
    with torch.enable_grad():
        own = param.detach().requires_grad_()
        return torch.autograd.grad((own.sin() * grad).sum(), own)[0]


def many_sums(grad, param):
    for _ in range(9):
        grad = (grad + param).tanh() / grad.abs().mean()
    return grad


FORMULAS = {
    "changes a temporary": changes_a_temporary,
    "changes a small operand": changes_a_small_operand,
    "writes through data": changes_through(lambda x: x.data.clamp_(-1, 1)),
    "writes through detach": changes_through(lambda x: x.detach().mul_(3)),
    "writes through a row": changes_through(lambda x: x[3].zero_()),
    "writes through bits": changes_through(lambda x: x.view(torch.int32).bitwise_and_(-65536)),
    "writes through out": changes_through(lambda x: torch.neg(x, out=x)),
    "writes through dlpack": changes_through(lambda x: torch.from_dlpack(x).mul_(2)),
    "writes through a capsule": changes_through(lambda x: torch.from_dlpack(torch.to_dlpack(x)).mul_(2)),
    "replaces data": changes_through(lambda x: setattr(x, "data", x * 2)),
    "transposes in place": changes_through(torch.Tensor.t_),
    "uses inference mode": in_inference_mode,
    "uses autograd": by_autograd,
    "draws noise": lambda grad, param: grad + torch.randn_like(param * 2),
    "multiplies matrices": lambda grad, param: (grad + 1) @ param / 21,
    "many sums": many_sums,
    "gives a view of the parameter": lambda grad, param: param.T,
    "gives the parameter": lambda grad, param: param,
    "reads a row of the parameter": lambda grad, param: grad * param[0],
    "reads bits": lambda grad, param: ((grad + 1).view(torch.int32) & -256).view(torch.float32),
    "sorts": lambda grad, param: (grad + param).msort(),
    "uses numpy": lambda grad, param: torch.from_numpy((grad * 2).numpy()),
    "reduces": lambda grad, param: grad * (grad.amax() - param.min() + (grad > 0).sum() + grad.norm(1) + grad.norm()),
    "fills": lambda grad, param: torch.where(grad > 0, torch.full_like(grad * 2, 3), grad.new_ones(())),
    "rounds": lambda grad, param: torch.div(grad.half() * 9, 2, rounding_mode="floor").clamp(-2, 2) ** 2,
}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_users_rule_gives_the_same_in_slices(name, is_transposed, small_slices):
    def swap(state, grad, param):
        return grad + state["older"], {"older": state["old"], "old": grad + param}

    def stepped(compile):
        rule = gx.per_tensor("rule", lambda state, grad, param: (FORMULAS[name](grad, param), state))
        swaps = gx.per_tensor("swap", swap, lambda param: dict.fromkeys(("old", "older"), param * 0))
        torch.manual_seed(0)
        start = random_tree(0, torch.float32, {"w": (21, 21)})["w"]
        param = (start.T if is_transposed and name != "draws noise" else start).requires_grad_()
        opt = gx.Optimizer([param], gx.chain(gx.clip(0.9), rule, swaps, gx.scale_by_lr(0.01)), compile=compile)
        for step in range(3):
            param.grad = random_tree(step + 1, torch.float32, {"w": (21, 21)})["w"]
            opt.step()
        return param.detach(), opt.state[param]

    torch.testing.assert_close(stepped(True), stepped(False), rtol=1e-4, atol=1e-5)


def test_a_rule_runs_once_a_step_and_what_it_puts_aside_keeps_its_value():
    seen, factor = [], [1.0]

    def update(state, grad, param):
        seen.append(param * factor[0])
        return grad, state

    run = Run(gx.per_tensor("noting", update), torch.ones(50, 7), False).step(torch.ones(50, 7))
    factor[0] = 10.0
    run.step(torch.ones(50, 7)).step(torch.ones(50, 7))
    assert [each.cpu().numpy().mean() for each in seen] == [1, 20, 30]
    assert_same_bits(pickle.loads(pickle.dumps(seen[1])), torch.full((50, 7), 20.0))


def test_a_rule_may_use_what_it_put_aside_for_another_tensor():
    seen = []

    def update(state, grad, param):
        seen.append(param)
        return seen[0] * 2 + grad, state

    ones = {name: torch.ones(50, 7) for name in "ab"}
    run = Run(gx.per_tensor("borrowing", update), ones, False).step(ones)
    assert_same_bits(run.params, dict.fromkeys("ab", torch.full((50, 7), 4.0)))


def test_a_rule_that_writes_into_an_argument_is_refused():
    run = Run(gx.per_tensor("writing", lambda state, grad, param: (grad.mul_(2), state)), torch.ones(50, 7), False)
    with pytest.raises(RuntimeError, match="writing changed one of its arguments"):
        run.step(torch.ones(50, 7))


def test_a_rule_gets_its_settings_as_they_were_given():
    setting = collections.namedtuple("Setting", "function bound")(torch.clamp_max, 2)
    rule = gx.per_tensor("bounded", lambda state, grad, param, *, by: (by.function(grad, by.bound), state), by=setting)
    run = Run(rule, torch.ones(50, 7), False)
    assert (run.step(torch.full((50, 7), 9.0)).params["p"] == 3).all()


def test_a_division_of_integers_by_zero_changes_nothing():
    rule = gx.per_tensor("divides", lambda state, grad, param: ((param.int() // grad.int()).float(), state))
    run = Run(rule, torch.ones(50, 7), False)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        run.step(torch.ones(50, 7).index_fill(0, torch.tensor(49), 0))
    assert_same_bits(run.step(torch.ones(50, 7)).params["p"], torch.full((50, 7), 2.0))


@pytest.mark.skipif("config.option.sim", reason="An accelerator takes larger slices")
@pytest.mark.parametrize("state_dtype", [None, torch.int8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_no_compiler_a_step_takes_no_temporary_of_a_tensors_size(dtype, state_dtype, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch_tiles, "SLICE", 1024)
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.1, state_dtype=state_dtype))
    run = Run(tx, torch.ones(512, 512, dtype=dtype), None)
    assert run.opt.state
    run.params["p"].grad = torch.ones_like(run.p)
    with pytest.warns(RuntimeWarning, match="no C.. compiler"):
        run.opt.step()
    with LiveBytes() as live:
        run.opt.step()
    assert live.peak < run.p.numel() / 4
    assert run.opt.explain().startswith("Planned with torch")
    assert_close(run.opt.float32_weights()["p"], torch.full((512, 512), 0.798), atol=1e-2)


def test_operations_grow_no_faster_than_a_rule_with_many_sums():
    def operations(sums):
        def update(state, grad, param):
            for _ in range(sums):
                grad = grad.cos() / grad.sum()
            return grad, state

        return count_operations(Run(gx.per_tensor("sums", update), torch.ones(50, 7), False).train([0]))

    assert operations(80) < 2.2 * operations(40)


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


def test_slices_do_not_repeat_the_noise_of_stochastic_rounding(small_slices):
    ones = torch.ones(50, 7, dtype=torch.bfloat16)
    tx = gx.chain(gx.sgd(1e-3), gx.stochastic_round())
    assert_same_bits(*(Run(tx, ones, compile).step(ones).params for compile in (True, False)))


def test_small_tensors_of_one_shape_share_their_arithmetic(planned):
    def roots(count):
        run = Run(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), {f"p{at}": torch.ones(5) for at in range(count)})
        return len(shapes_of_calls(run.train([0]).opt.step, "sqrt"))

    assert 0 < roots(100) == roots(2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")
def test_memory_is_recycled_only_once_nothing_uses_it():
    def take():
        return recycler.empty((LEAST_BYTES,), (1,), torch.int8, torch.device("cpu"))

    recycler = Recycler()
    first = take().fill_(7)
    address, array = first.data_ptr(), first[5:].numpy()
    del first
    assert (second := take().fill_(1)).data_ptr() != address
    assert (array == 7).all()
    del array
    assert take().data_ptr() == address != second.data_ptr()
