"""Compiled against eager, and what the compiler promises beyond equal numbers."""

import math
import os
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings

import gradtx as gx
from gradtx import toolchain
from gradtx.compiler.backends import cpp_backend
from gradtx.compiler.planning.planner import TileKernel
from gradtx.execution import inspecting
from gradtx.testing import LAWS, chains, examples
from tests.support.runs import (
    Run,
    assert_close,
    assert_same_bits,
    full_stack,
    mostly_exhaustive,
    optimizers,
    random_tree,
)
from tests.support.user_rules import FUSABLE, POINTWISE, SPECIAL_VALUES, UNFUSABLE, all_of, rule


def compare(tx, params, steps=3):
    eager, fast = (Run(tx, params, compile).train(range(steps)).step({}) for compile in (False, True))
    assert_close(fast.snapshot(), eager.snapshot())
    return fast.opt.explain()


def runner_of(run):
    (choice,) = run.opt._stepper._programs.choices.values()
    return choice.program.runners[0]


@settings(max_examples=30)
@given(chains(), examples())
def test_compiled_matches_eager_on_random_chains_shapes_and_layouts(tx, example):
    LAWS["compiled"](tx, example)


@pytest.mark.parametrize("name", mostly_exhaustive(optimizers(), "adamw", "adafactor", "muon"))
def test_every_optimizer_is_fused_on_mixed_dtypes_and_many_tiles(name):
    tx = optimizers()[name]
    shapes = {"long": (70_001,), "tall": (600, 9), "wide": (3, 4100), "conv": (3, 2, 4, 5), "gain": ()}
    dtypes = torch.float32, torch.bfloat16, torch.float16
    params = {f"{name}{dtype}": p for dtype in dtypes for name, p in random_tree(0, dtype, shapes).items()}
    torch.set_num_threads(2)
    eager, fast = (
        Run(gx.chain(gx.mask_zero_grads(), tx), params, compile).train(range(3)) for compile in (False, True)
    )
    for name, param in fast.params.items():
        assert_close(param, eager.params[name], rtol=max(1e-4, torch.finfo(param.dtype).eps))
    assert all("orthogonalize" in line for line in fast.opt.explain().splitlines() if "Fallback" in line)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pointwise_operations_match_torch(dtype):
    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES, dtype=dtype)] * 2).T
    eager, fast = (Run(all_of(POINTWISE), y.contiguous(), compile).step(x.contiguous()) for compile in (False, True))
    assert "Fallback" not in fast.opt.explain()
    assert_close(fast.snapshot()["state"], eager.snapshot()["state"], rtol=1e-5, atol=1e-30)


def nested_selections(seed):
    """A random formula that reuses its values and conditions on both sides of its selections."""

    def formula(x, y):
        choice = random.Random(seed).choice
        values, conditions = [x + seed, y - seed], [x > seed / 100, y > seed / 100]
        for _ in range(8):
            conditions.append(choice([choice(conditions) & choice(conditions), values[-1] > 0]))
            chosen = torch.where(choice(conditions), choice(values[-2:]), choice(values) * 0.5)
            values.append(choice([chosen, chosen, chosen - choice(values)]))
        return values[-1]

    return formula


def test_nested_selections_match_torch():
    tx = all_of({f"formula{seed}": nested_selections(seed) for seed in range(60)})
    x, y = random_tree(0, shapes={"x": (700,), "y": (700,)}).values()
    eager, fast = (Run(tx, y, compile).step(x) for compile in (False, True))
    assert "Fallback" not in fast.opt.explain()
    assert_same_bits(fast.snapshot()["state"], eager.snapshot()["state"])


def test_long_formula_with_reductions_matches_torch_across_blocks():
    def long(grad, param):
        x = grad
        for _ in range(6):
            x = torch.where(grad > 0, param, x) / (1 + x * x).sqrt() + grad
        return x / x.abs().amax(-1, keepdim=True) + x.mean(0) + x.norm()

    shapes = {"ragged": (3, 5003), "one_block": (2, 256), "short": (4, 3)}
    assert "Fallback" not in compare(gx.chain(rule(long), gx.sgd(1e-3, 0.9)), random_tree(9, shapes=shapes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    between = rule(lambda g, p: g + (g.abs() + 1e-7) * torch.finfo(dtype).eps * 0.5)
    for tx in (gx.chain(), between, gx.scale_by_lr(0.75)):
        eager, fast = (
            Run(tx, torch.zeros_like(values), compile, kahan=False).step(values) for compile in (False, True)
        )
        assert_close(fast.p, eager.p, rtol=0, atol=0)


@pytest.mark.parametrize("name", FUSABLE)
def test_users_rule_is_fused(name):
    shapes = {"a": (3, 4), "b": (5, 5), "c": (4, 1), "d": (2, 3, 4), "e": (2, 3, 2, 5)}
    assert "Fallback" not in compare(gx.chain(gx.adamw(0.1), rule(FUSABLE[name])), random_tree(9, shapes=shapes))


@pytest.mark.parametrize("name", UNFUSABLE)
def test_unfusable_rule_runs_through_torch_between_fused_passes(name):
    function, reason = UNFUSABLE[name]
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), gx.trace(), rule(function), gx.adamw(0.1))
    text = compare(tx, random_tree(9, shapes={"a": (3, 3), "b": (3, 5), "c": (7, 3)}))
    (fallback,) = (line for line in text.splitlines() if "Fallback" in line)
    assert fallback.startswith("Fallback: custom runs through torch")
    assert reason in fallback


def shampoo():
    def init(param):
        return {"gram": torch.eye(len(param)), "avg": torch.zeros_like(param), "step": param.new_zeros(())}

    @gx.each_tensor(offers=["gram"], metrics=["trace", "largest"], totals={"largest": "max"})
    def precondition(state, grad, param):
        new = {"gram": state["gram"] + grad @ grad.T, "avg": state["avg"] + grad, "step": state["step"] + 1}
        return gx.Output(
            torch.linalg.solve(new["gram"], grad),
            new,
            {"gram": new["gram"], "trace": new["gram"].trace(), "largest": grad},
        )

    def rescale(state, grad, param, *, gram, largest):
        return gx.Output(grad * gram.mean() / largest)

    return gx.stage("shampoo", precondition, rescale, init=init)


def test_state_and_offers_of_any_shape_work_under_gates():
    tx = gx.chain(gx.skip_nonfinite(), gx.mask_zero_grads(), shampoo(), gx.sgd(0.1))
    params = random_tree(9, shapes={"a": (3, 4), "b": (2, 5)})
    runs = [Run(tx, params, compile).train([0]) for compile in (False, True)]
    for grads in ({"a": params["a"].relu()}, {"a": params["a"], "b": params["b"] * math.nan}, params):
        eager, fast = ((run.step(grads).snapshot(), dict(run.opt.metrics)) for run in runs)
        assert_close(fast, eager)


def test_unfusable_rule_that_runs_once_works():
    @gx.once(gate="skip", offers=["median"], metrics=["median"])
    def above_median(state, *, loss):
        history = torch.cat([state["history"][1:], loss.float()[None]])
        return gx.Output(
            state={"history": history}, values={"median": history.median()}, open=loss <= history.median() + 1
        )

    def scale(state, grad, param, *, median):
        return gx.Output(grad * median)

    tx = gx.chain(
        gx.stage("median", above_median, scale, init_shared=lambda zero: {"history": zero.new_ones(3)}), gx.adamw()
    )
    runs = [Run(tx, random_tree(0), compile) for compile in (False, True)]
    for seed, loss in enumerate([1.5, 9.0, 1.2]):
        eager, fast = ((run.step(random_tree(seed), loss=loss).snapshot(), dict(run.opt.metrics)) for run in runs)
        assert_close(fast, eager)
        assert fast[1]["skipped"] == (loss == 9)


def test_state_may_hold_the_gradient_the_parameter_or_another_entry():
    def update(state, grad, param):
        return state["older"] - state["param"], {"older": state["old"], "old": grad.detach(), "param": param.detach()}

    tx = gx.per_tensor("delay", update, lambda param: dict.fromkeys(["older", "old", "param"], param))
    assert "Fallback" not in compare(tx, random_tree(0), steps=4)


def test_state_with_an_extra_dimension_lines_up_with_a_transposed_parameter():
    tx = gx.per_tensor(
        "keep", lambda state, grad, param: (grad, {"last": grad[None]}), lambda param: {"last": param[None]}
    )
    assert "keep runs" not in compare(tx, {"w": torch.randn(3, 4).T})


def test_fallback_may_keep_a_view_of_the_parameter():
    tx = gx.per_tensor("row", lambda state, grad, param: (grad, {"first": param[0]}), lambda param: {"first": param[0]})
    assert "Fallback: row" in compare(tx, {"w": torch.randn(2, 3)})


def test_transposed_complex_parameter_is_not_scrambled(compile):
    grad = torch.arange(6.0).view(2, 3) * (1 + 2j)
    assert_close(Run(gx.sgd(1.0), torch.zeros(3, 2, dtype=torch.cfloat).T, compile).step(grad).p, -grad)


def test_gradients_that_are_only_a_flag_are_read_right(compile):
    run = Run(gx.sgd(1.0), {"zero": torch.ones(4), "negative": torch.ones(())}, compile).train([0])
    before = run.snapshot()["params"]
    run.params["zero"].grad, run.params["negative"].grad = torch._efficientzerotensor(4), torch.tensor(3j).conj().imag
    run.opt.step()
    assert_close(run.params, {"zero": before["zero"], "negative": before["negative"] + 3})


def test_error_inside_a_fallback_changes_nothing():
    run = Run(gx.chain(gx.adamw(0.1), rule(lambda g, p: torch.linalg.cholesky(-g.abs()))), torch.ones(2, 2))
    before = run.snapshot()
    with pytest.raises(torch.linalg.LinAlgError):
        run.step(torch.ones(2, 2))
    assert_same_bits(run.snapshot(), before)


def test_full_stack_takes_two_passes_and_eight_words_whatever_the_count():
    texts = []
    for count in (2, 300):
        shapes = {f"p{index}": (index + 1,) * (1 + index % 2) for index in range(count)}
        texts.append(Run(full_stack(), random_tree(0, shapes=shapes)).opt.explain())
        assert texts[-1].count("Pass") == 2
        assert "8.00 words" in texts[-1]
    assert len({text.splitlines()[0].split(", ")[-1] for text in texts}) == 1


def test_none_gradient_is_neither_read_nor_given_a_buffer():
    run = Run(full_stack(), random_tree(0)).train([0])
    kernels = [each for each in runner_of(run).plan.kernels if isinstance(each, TileKernel) and each.family]
    assert kernels
    assert all(not each.absent.loads and not each.absent.stores for each in kernels)


@pytest.mark.parametrize("tx", [full_stack(), gx.adafactor()], ids=["full", "adafactor"])
def test_step_allocates_nothing_tensor_sized(tx):
    run = Run(tx, random_tree(0, shapes={"a": (300, 300), "b": (90_000,)})).train([0])
    run.params["b"].grad = None
    with torch.profiler.profile(profile_memory=True) as profile:
        run.opt.step(**{"loss": 1.0} if run.opt.inputs else {})
    assert 0 < sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 1000


def test_results_do_not_depend_on_the_number_of_threads():
    snapshots = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adafactor())
        snapshots.append(Run(tx, random_tree(0, shapes={"a": (1100, 300), "b": (99_999,)})).train(range(2)).snapshot())
    assert_same_bits(snapshots[:2], snapshots[1:])


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_kernels_use_the_openmp_runtime_that_torch_loaded():
    Run(gx.sgd(0.1), 1.0).step(1.0)
    runtimes = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libgomp" in line}
    assert runtimes
    assert all(
        Path(path).is_relative_to(Path(torch.__file__).resolve().parents[1]) or "site-packages" in path
        for path in runtimes
    )


def test_autograd_notices_a_stale_graph_but_only_of_what_changed(compile):
    run = Run(gx.adamw(), {"a": [1.0], "b": [1.0]}, compile)
    losses = {name: (param * param).sum() for name, param in run.params.items()}
    run.step({"a": [1.0]})
    losses["b"].backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses["a"].backward()


def test_no_name_reaches_the_source(monkeypatch):
    sources = []
    monkeypatch.setattr(inspecting, "NATIVE_FROM", 10**9)
    monkeypatch.setattr(toolchain, "_digest", lambda content: sources.append(content) or "0")
    monkeypatch.setattr(cpp_backend.CppBackend, "mark_verified", lambda self: None)
    tx = gx.chain(
        gx.record("SECRET"), gx.per_tensor("SECRET", lambda s, g, p: (g, {"SECRET": g}), lambda p: {"SECRET": p})
    )
    Run(tx, {"SECRET": [1.0]}).step({"SECRET": [1.0]})
    assert b"omp simd" in sources[0]
    assert b"SECRET" not in sources[0]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_offsets_past_2_to_the_31():
    torch.set_num_threads(2)
    size = 2**31 + 40_003
    param = torch.zeros(size, dtype=torch.bfloat16).requires_grad_()
    param.grad = torch.empty_like(param).zero_()
    param.grad[[5, -1]] = torch.tensor([3.0, 4.0], dtype=torch.bfloat16)
    opt = gx.Optimizer([param], gx.chain(gx.clip_by_global_norm(2.5), gx.scale_by_lr(1.0)), compile=True, kahan=False)
    opt.step()
    assert opt.metrics["total_grad_norm"] == 5
    assert param[[4, 5, 40_002, -2, -1]].tolist() == [0, -1.5, 0, 0, -2]
