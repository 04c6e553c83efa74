"""Rules that run through torch: in batches, with bounded memory, and only when their result matters."""

import functools
import math

import pytest
import torch

import gradtx as gx
from gradtx.compiler.planning import buckets
from gradtx.compiler.runtime import gates
from tests.support.live_bytes import LiveBytes
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree, saved_and_loaded
from tests.support.user_rules import polar_factor, rule
from tests.support.watching import MATMULS, shapes_of_calls

SHAPES = {"a": (4, 6), "b": (4, 6), "c": (5, 3), "d": (4, 6), "e": (4, 6)}


@pytest.fixture
def _two_to_a_bucket(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 48)


def pair(tx, shapes=SHAPES):
    return [Run(tx, random_tree(0, shapes=shapes), compile) for compile in (False, True)]


def test_users_rule_runs_once_for_all_equal_matrices_that_have_gradients():
    eager, fast = (run.train([1]) for run in pair(polar_factor()))
    grads = random_tree(2, shapes=SHAPES) | {"b": None}
    assert shapes_of_calls(lambda: fast.step(grads), "_linalg_svd") == [(3, 4, 6), (5, 3)]
    assert_close(fast.params, eager.step(grads).params)
    assert "Buckets of polar: 5 tensors in 2 buckets" in fast.opt.explain()


def test_members_of_a_batch_keep_their_own_hyperparameters_and_counts():
    def update(state, grad, param, *, gain):
        return grad.cumsum(0) * gain * state["step"], {"step": state["step"] + 1}

    params = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    tx = gx.per_tensor("mine", update, lambda param: {"step": param.new_ones(())}, gain=1.0)
    opt = gx.Optimizer([{"params": params[:1]}, {"params": params[1:], "gain": 10.0}], tx)
    for param in params:
        param.grad = torch.ones(2)
        opt.step()
    assert [param.tolist() for param in params] == [[3, 6], [10, 20]]
    assert "one tensor at a time" not in opt.explain()


def test_rule_that_vmap_refuses_runs_one_tensor_at_a_time():
    eager, fast = (run.train([1, 2]) for run in pair(rule(lambda g, p: g * g.sum().item())))
    assert_close(fast.params, eager.params)
    assert "one tensor at a time" in fast.opt.explain()


def test_error_that_a_rule_catches_affects_only_its_own_tensor():
    def careful(grad, param):
        try:
            return torch.linalg.cholesky(grad)
        except torch.linalg.LinAlgError:
            return torch.zeros_like(grad)

    run = Run(rule(careful), {"good": torch.zeros(2, 2), "bad": torch.zeros(2, 2)})
    run.step({"good": 4 * torch.eye(2), "bad": -torch.eye(2)})
    assert [param.sum().item() for param in run.params.values()] == [4, 0]


LATER_PATHS = {
    "reads_more": lambda grad, param, is_later: grad.cumsum(0) @ param if is_later else grad.cumsum(0),
    "adds_in_place": lambda grad, param, is_later: grad.cumsum(0).add_(param if is_later else 0),
    "starts_to_act": lambda grad, param, is_later: [grad, grad.cumsum(0)][is_later],
}


@pytest.mark.parametrize("in_buckets", [False, True])
@pytest.mark.parametrize("name", LATER_PATHS)
def test_rule_that_takes_another_path_later_is_followed_or_refused(name, in_buckets):
    is_later = False
    update = gx.each_tensor(in_buckets=in_buckets)(lambda state, g, p: (LATER_PATHS[name](g, p, is_later), state))
    eager, fast = (run.train([1]) for run in pair(gx.per_tensor("mine", update), dict.fromkeys("ab", (3, 3))))
    is_later = True
    if in_buckets and name != "starts_to_act":
        with pytest.raises(RuntimeError, match="mine took other steps"):
            fast.train([2])
    else:
        assert_close(fast.train([2]).params, eager.train([2]).params)
    assert_close(fast.params, eager.params)


def test_rule_takes_only_what_it_reads():
    assert "call 'polar'(%1)" in Run(polar_factor(in_buckets=True), torch.zeros(3, 3)).opt.explain("graph")


def test_rule_may_cache_a_constant_and_draws_what_it_would_draw_eagerly():
    def run(compile):
        projection = functools.cache(lambda size: torch.randn(size, size))
        update = gx.each_tensor(in_buckets=True)(lambda state, g, p: (g.cumsum(0) @ projection(g.shape[1]), state))
        torch.manual_seed(0)
        return Run(gx.per_tensor("mine", update), {"a": torch.ones(2, 3), "b": torch.ones(2, 3)}, compile).train([1, 2])

    assert_close(run(True).params, run(False).params)


def test_offer_keeps_its_dtype_beside_a_scalar_for_each_tensor():
    size = gx.each_tensor(offers=["size"])(lambda state, g, p: gx.Output(values={"size": gx.norm(g)}))
    gram = gx.each_tensor(offers=["gram"])(
        lambda s, g, p, *, size: gx.Output(values={"gram": (g @ g.T).clamp(max=size)})
    )
    eager, fast = (run.train([1]) for run in pair(gx.stage("mine", size, gram, lambda s, g, p, *, gram: (gram @ g, s))))
    assert_close(fast.params, eager.params)


def test_mask_holds_state_of_a_dtype_that_kernels_lack():
    def update(state, grad, param):
        return grad, {"seen": state["seen"] + 1}

    tx = gx.per_tensor("mine", update, lambda param: {"seen": torch.zeros_like(param, dtype=torch.uint8)})
    run = (
        Run(gx.chain(gx.mask_zero_grads(), tx), torch.zeros(2, 2)).step([[1.0, 0.0], [0.0, 1.0]]).step(torch.ones(2, 2))
    )
    assert run.opt.state[run.params["p"]]["seen"].tolist() == [[2, 1], [1, 2]]


AFTER_THE_CALL = {
    "nothing": (gx.chain(), True),
    "metrics": (gx.chain(gx.record("step", ("norm", "max")), gx.record_params()), True),
    "sums_for_each_tensor": (gx.chain(gx.scale_by_factored_rms(), gx.clip_by_block_rms(0.1)), True),
    "another_call": (gx.chain(gx.ema(0.5), polar_factor(in_buckets=True)), True),
    "a_call_that_did_not_opt_in": (polar_factor(), False),
    "a_global_norm": (gx.clip_by_global_norm(0.1), False),
}


@pytest.mark.usefixtures("_two_to_a_bucket")
@pytest.mark.parametrize("name", AFTER_THE_CALL)
def test_buckets_are_written_one_by_one_where_that_gives_the_same(name):
    after, is_streamed = AFTER_THE_CALL[name]
    matrices = gx.chain(gx.trace(), polar_factor(in_buckets=True), after, gx.scale_by_lr(0.1))
    tx = gx.chain(gx.clip_by_global_norm(5.0), gx.partition({"bias": gx.adafactor()}, default=matrices))
    eager, fast = pair(tx, SHAPES | {"bias": (4,)})
    for seed in (1, 2, 3):
        grads = random_tree(seed, shapes=SHAPES | {"bias": (4,)}) | {"abd"[seed - 1]: None}
        assert_close(fast.step(grads).snapshot(), eager.step(grads).snapshot())
        assert_close(dict(fast.opt.metrics), dict(eager.opt.metrics))
    assert ("3 buckets; each bucket is written before the next" in fast.opt.explain()) == is_streamed


@pytest.mark.parametrize("tx", [gx.muon(), gx.normuon(), gx.soap(), gx.shampoo()], ids=repr)
def test_memory_of_a_step_does_not_grow_with_the_depth(tx, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 2 * 32 * 32)

    def peak(depth):
        run = Run(tx, {str(layer): torch.ones(32, 32) for layer in range(depth)}).train([0])
        with LiveBytes() as live:
            run.opt.step()
        return live.peak

    assert 0 < peak(40) < 1.05 * peak(4)


@pytest.mark.usefixtures("_two_to_a_bucket")
@pytest.mark.parametrize(("in_buckets", "failing"), [(False, "c"), (True, "a"), (True, "c")])
def test_failure_changes_nothing_unless_a_bucket_was_written(in_buckets, failing):
    update = gx.each_tensor(in_buckets=in_buckets)(
        lambda state, grad, param: gx.Output(grad @ torch.linalg.pinv(grad) @ grad)
    )
    run = Run(gx.chain(gx.trace(), gx.per_tensor("mine", update)), random_tree(0, shapes=SHAPES)).train([1])
    before, saved = run.snapshot(), saved_and_loaded(run.opt.state_dict())
    with pytest.raises(torch.linalg.LinAlgError):
        run.step(random_tree(2, shapes=SHAPES) | {failing: torch.full(SHAPES[failing], math.nan)})
    if in_buckets and failing == "c":  # The smallest bucket comes last.
        for refused in (run.opt.step, run.opt.state_dict):
            with pytest.raises(RuntimeError, match="Load a checkpoint"):
                refused()
        run.opt.load_state_dict(saved)
    else:
        assert_same_bits(run.snapshot(), before)
    assert run.train([3]).params["c"].isfinite().all()


def matmuls_by_step(run, losses):
    for param in run.params.values():
        param.grad = torch.ones_like(param)
    run.opt.explain()
    return [bool(shapes_of_calls(functools.partial(run.opt.step, loss=loss), *MATMULS)) for loss in losses]


@pytest.mark.parametrize(
    ("gate", "expected"),
    [(gx.chain(), [True, False, True, True]), (gx.accumulate(2), [False, False, False, True])],
    ids=["skip", "wait"],
)
def test_no_matmul_runs_behind_a_closed_gate_on_the_cpu(gate, expected, compile):
    run = Run(gx.chain(gate, gx.record("grad"), gx.skip_on_spike(), gx.muon()), torch.ones(3, 3), compile)
    assert matmuls_by_step(run, [1.0, math.nan, 1.0, 1.0]) == expected


def test_metric_of_a_withheld_update_is_still_true(compile):
    run = Run(gx.chain(gx.accumulate(2), polar_factor(), gx.record("step")), torch.ones(4, 4), compile).train([0])
    assert run.metric("step.norm") == pytest.approx(2)


def test_no_matmul_runs_for_a_frozen_tensor():
    run = Run(gx.chain(gx.partition({"p": gx.freeze()}), gx.muon()), torch.ones(3, 3)).train([0])
    assert not shapes_of_calls(run.opt.step, *MATMULS)


class TestOnADeviceThatCannotBeRead:
    @pytest.fixture(autouse=True)
    def _as_on_a_gpu(self, monkeypatch):
        monkeypatch.setattr(gates, "are_readable", lambda device: False)

    def test_host_foresees_accumulate_but_no_guard(self):
        guard = gx.skip_on_spike()
        first, second = (
            Run(gx.chain(*order, gx.muon()), torch.ones(3, 3))
            for order in ([gx.accumulate(2), guard], [guard, gx.accumulate(2)])
        )
        assert matmuls_by_step(first, [1.0, math.nan, 1.0, 1.0]) == [False, True, False, True]
        assert matmuls_by_step(second, [1.0, math.nan, 1.0, 1.0]) == [False, True, True, False]

    def test_host_learns_a_step_later_that_a_guard_held_a_count(self):
        run = Run(gx.chain(gx.skip_on_spike(), polar_factor(every=3)), torch.ones(3, 3)).train([0])
        losses = [1.0, math.nan, 1.0, 1.0, 1.0]
        calls = [len(shapes_of_calls(functools.partial(run.opt.step, loss=each), "_linalg_svd")) for each in losses]
        assert calls == [0, 0, 0, 1, 0]

    def test_host_follows_a_load_and_a_change_of_the_count(self):
        tx = gx.chain(gx.accumulate(2), gx.skip_nonfinite(), gx.soap(0.1, precondition_frequency=2))
        eager, fast = pair(tx, {"a": (4, 4), "b": (4, 4)})
        for run in (eager, fast):
            saved = saved_and_loaded(run.train(range(1, 6)).opt.state_dict())
            run.train(range(6, 9)).opt.load_state_dict(saved)
            run.train(range(9, 13)).opt.param_groups[0]["gradtx"]["shared"]["accumulate"]["calls"].zero_()
            run.train(range(13, 17))
        assert_close(fast.params, eager.params, atol=1e-3)
        assert [len(shapes_of_calls(fast.opt.step, "linalg_qr")) for _ in range(4)] == [0, 0, 0, 2]
