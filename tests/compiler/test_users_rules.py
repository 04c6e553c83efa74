"""A user's rule means the same compiled as it does to torch."""

import math

import pytest
import torch
import torch.nn.functional as F

import gradtx as gx
from gradtx.compiler.tracing import pointwise
from gradtx.compiler.tracing.recorder import TracerFault
from tests.support import random_rules
from tests.support.runs import Run, assert_close, random_tree, transformed
from tests.support.user_rules import rule

INF = math.inf


def evaluated(function, operands, compile):
    """The result of `function` inside a rule, and the lines of `explain()` about what is not fused."""
    names = [f"x{position}" for position in range(len(operands))]

    def init(param):
        entries = [torch.ones_like(param, dtype=each.dtype) for each in operands]
        return dict(zip(names, entries, strict=True)) | {"result": function(*entries)}

    def update(state, grad, param):
        return gx.Output(state={"result": function(*map(state.get, names))})

    run = Run(gx.per_tensor("custom", update, init), torch.zeros(operands[0].shape), compile)
    state = run.opt.state[run.params["p"]]
    for name, operand in zip(names, operands, strict=True):
        state[name].copy_(operand)
    run.train([0])
    return state["result"], [line for line in run.opt.explain().splitlines() if "custom runs" in line]


def of(dtype, *values):
    return torch.tensor(values, dtype=dtype)


KNOWN = {
    "any_over_no_dimension": (lambda x: (x != 0).any(dim=()), [of(torch.float32, 0, 2, 0)], [False, True, False]),
    "all_over_no_dimension": (lambda x: (x != 0).all(dim=()), [of(torch.float32, 0, 2, 0)], [False, True, False]),
    "sum_over_no_dimension": (lambda x: x.sum(dim=()), [of(torch.float32, 1, 2, 0)], 3),
    "round_of_integers": (torch.round, [of(torch.int64, 1, 2, 3)], [1, 2, 3]),
    "shift_by_all_bits": (lambda x: x >> 32, [of(torch.int32, 64, -64)], [0, -1]),
    "amax_above_2_to_the_53": (torch.amax, [of(torch.int64, 2**60, 2**60 + 1, -5)], 2**60 + 1),
    "sum_above_2_to_the_53": (torch.sum, [of(torch.int64, 2**60, 3, -1)], 2**60 + 2),
    "remainder_by_infinity": (lambda x: x % INF, [of(torch.float32, 2, -2)], [2, INF]),
    "remainder_of_a_huge_number": (lambda x: x % 3, [of(torch.float32, 1e20, 7)], [2, 1]),
    "atan2_of_infinities": (torch.atan2, [of(torch.float32, INF, INF), of(torch.float32, INF, -INF)], [0.7854, 2.3562]),
    "power_of_minus_infinity": (lambda x: x**1.5, [of(torch.float32, -INF, -1)], [INF, math.nan]),
    "hypot_of_a_huge_number": (
        torch.hypot,
        [of(torch.float64, 0, 3e200), of(torch.float64, 1e200, 4e200)],
        [1e200, 5e200],
    ),
    "scalar_beside_bfloat16": (lambda x: x + 1.003, [of(torch.bfloat16, -1, 1)], [0, 2]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_fused_operation_gives_the_known_value(name, compile):
    function, operands, expected = KNOWN[name]
    result, fallbacks = evaluated(function, operands, compile)
    assert not fallbacks
    assert_close(result, expected, rtol=1e-4 * result.is_floating_point(), atol=0)
    assert_close(result, function(*operands), rtol=1e-6 * result.is_floating_point(), atol=0)


@pytest.mark.parametrize("extreme", [torch.amax, torch.amin])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_extreme_of_equal_zeros_keeps_their_sign(extreme, zero):
    result, _ = evaluated(lambda x: 1 / extreme(x), [torch.full((70_000,), zero)], True)
    assert result.item() == math.copysign(INF, zero)


SIZE_READERS = {
    "batchmean": lambda g, p: g * F.kl_div(g, g.abs(), reduction="batchmean"),
    "storage": lambda g, p: g * g.untyped_storage().nbytes(),
    "nbytes": lambda g, p: g * g.nbytes,
    "stride": lambda g, p: g * g.stride(0),
    "layer_norm": lambda g, p: F.layer_norm(g, g.shape[-1:]),
    "mse": lambda g, p: g * F.mse_loss(g, p),
    "unbind": lambda g, p: g * len(g.unbind()),
    "text": lambda g, p: g * len(str(g.shape)),
}


@pytest.mark.parametrize("name", SIZE_READERS)
def test_rule_sees_the_true_sizes(name, compile):
    grads = random_tree(0, shapes={"a": (3, 4), "b": (12, 2), "c": (6,)})
    expected = {key: SIZE_READERS[name](grad, torch.zeros_like(grad)) for key, grad in grads.items()}
    assert_close(transformed(rule(SIZE_READERS[name]), grads, compile).snapshot()["params"], expected)


def test_whole_division_by_a_guarded_value_for_each_column_fuses(compile):
    def divide(grad, param):
        counts = (grad > 0).sum(0)
        return ((grad * 10).long() // torch.where(counts == 0, 1, counts)).float()

    run = transformed(rule(divide), [[1.0, -1.0, 0.7], [2.0, -2.0, -0.5]], compile)
    assert run.p.tolist() == [[5, -10, 7], [10, -20, -5]]
    assert ("Every stage is fused" in run.opt.explain()) == compile


def test_reason_for_int8_state_names_the_dtype():
    (fallback,) = evaluated(lambda x: x + 1, [of(torch.uint8, 1, 2)], True)[1]
    assert "'x0' of dtype torch.uint8" in fallback


def test_reason_for_splitting_an_axis_names_no_size_of_the_stand_in():
    run = transformed(rule(lambda g, p: g.unflatten(0, (3, -1)).sum(0).sum() * g), torch.ones(6), True)
    assert run.p.tolist() == [6] * 6
    assert "custom runs through torch, because it splits an axis" in run.opt.explain()


def test_entry_that_kernels_cannot_read_unfuses_only_the_rule_that_uses_it():
    def factor(state, grad, param):
        return gx.Output(state={"factor": state["factor"] + grad @ grad.T})

    def average(state, grad, param):
        return gx.Output(state["avg"] + grad, {"avg": state["avg"] + grad})

    def init(param):
        return {"factor": param.new_zeros(len(param), len(param)), "avg": torch.zeros_like(param)}

    eager, fast = (
        Run(gx.stage("both", factor, average, init=init), torch.ones(3, 3), compile).train(range(2))
        for compile in (False, True)
    )
    assert_close(fast.snapshot(), eager.snapshot())
    assert fast.opt.explain("graph").count("= call 'both'") == 1


def test_rule_that_catches_the_tracers_refusal_is_still_right(compile):
    def careful(grad, param):
        try:
            return grad.sort().values
        except Exception:
            return grad

    assert transformed(rule(careful), [3.0, 1.0, 2.0], compile).p.tolist() == [1, 2, 3]


def test_fault_of_the_tracer_raises_in_tests_and_warns_elsewhere(monkeypatch):
    monkeypatch.setitem(pointwise.POINTWISE, "tanh", lambda x: x.no_such_method())
    tx = rule(lambda g, p: g.tanh())
    with pytest.raises(TracerFault, match="no_such_method"):
        transformed(tx, [1.0], True)
    monkeypatch.delenv("GRADTX_STRICT")
    with pytest.warns(RuntimeWarning, match="bug in gradtx"):
        assert_close(transformed(tx, [1.0], True).p, [math.tanh(1)])


@pytest.mark.parametrize("seed", range(12))
def test_random_rule_matches_eager(seed):
    dtype = (torch.float64, torch.float32)[seed % 2]
    params = random_tree(seed, dtype, random_rules.SHAPES)
    eager, fast = (Run(random_rules.random_chain(seed), params, compile) for compile in (False, True))
    for grads in random_rules.gradients(seed, dtype):
        tolerance = 300 * torch.finfo(dtype).eps
        assert_close(fast.step(grads).snapshot(), eager.step(grads).snapshot(), rtol=tolerance, atol=tolerance)
