"""A gradient that is sparse by rows gives the dense one's result, for the cost of its rows."""

import math

import pytest
import torch
from torch import nn

import gradtx as gx
from tests.support.live_bytes import LiveBytes
from tests.support.runs import ALL_STATS, Run, assert_close, assert_same_bits, exhaustive, full_stack, random_tree

SHAPES = {"table": (2000, 12), "other": (7,)}


def masked(*transforms):
    return gx.chain(gx.mask_zero_grads(), *transforms)


def sparse(seed, count, like):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(len(like) // 4, (count,), generator=generator)
    rows = torch.cat([rows, rows[:3].repeat(5)])
    values = torch.randn(len(rows), *like.shape[1:], generator=generator)
    grad = torch.sparse_coo_tensor(rows[None], values.to(like.dtype), like.shape, check_invariants=True).to(like.device)
    return grad if like.is_cpu else grad.coalesce()  # A device adds up a repeated row in no fixed order.


def both_ways(tx, dtype=torch.float32, counts=(20, 24, None, 0, 20), compile=True, shapes=SHAPES):
    runs = [Run(tx, random_tree(0, dtype, shapes), compile) for _ in "sd"]
    for seed, count in enumerate(counts):
        grad = None if count is None else sparse(seed, count, runs[0].params["table"])
        inputs = {"loss": 1.0} if "loss" in runs[0].opt.inputs else {}
        for run, table in zip(runs, (grad, None if grad is None else grad.to_dense()), strict=True):
            run.step(random_tree(seed, dtype, shapes) | {"table": table}, **inputs)
        assert_close(*(dict(run.opt.metrics) for run in runs), rtol=1e-6, atol=0)
    return runs


def test_the_full_stack_gives_the_dense_result_for_any_number_of_rows(compile):
    by_rows, dense = both_ways(full_stack(), counts=(20, 150, None, 0, 1500, 5), compile=compile)
    assert_close(by_rows.snapshot(), dense.snapshot(), rtol=1e-6, atol=1e-7)
    assert "Sparse rows: table steps 16 of its 2,000 rows" in by_rows.opt.explain()


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (masked(gx.adamw(0.01, state_dtype=torch.int8)), torch.bfloat16),
        (masked(gx.lion(0.01, state_dtype=torch.bfloat16), gx.stochastic_round()), torch.bfloat16),
        (gx.chain(gx.record("grad", ALL_STATS), gx.scale_by_lr(0.1)), torch.float32),
        exhaustive(gx.chain(gx.adaptive_grad_clip(0.1), masked(gx.stable_adamw(0.01))), torch.float16),
        exhaustive(masked(gx.schedule_free_adamw(0.01)), torch.float64),
    ],
    ids=["int8", "stochastic", "no mask", "stable", "schedule_free"],
)
def test_other_chains_give_the_same_bits(tx, dtype):
    by_rows, dense = both_ways(tx, dtype)
    assert_same_bits(by_rows.snapshot(), dense.snapshot())
    assert "Sparse rows" in by_rows.opt.explain()


def test_a_users_rule_sees_the_whole_size_and_the_true_positions():
    def update(state, grad, param):
        places = torch.arange(grad.shape[1], device=grad.device) + 1
        return grad * places / grad.numel() / grad.abs().mean(), state

    by_rows, dense = both_ways(masked(gx.per_tensor("mine", update)), counts=(20, 30), shapes={"table": (900, 4)})
    assert_close(by_rows.snapshot(), dense.snapshot(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("tx", "why"),
    [
        (gx.adamw(), "'exp_avg' of scale_by_adam may change in rows with no gradient. Put mask_zero_grads()"),
        (gx.add_decayed_weights(0.1), "the parameter may change"),
        (masked(gx.record_params(), gx.sgd(0.1)), "the metric 'param"),
        (masked(gx.scale_by_param_rms(), gx.sgd(0.1)), "a sum or a maximum"),
        (masked(gx.sgd(0.1), gx.average_weights()), "'average' of average_weights"),
        (masked(gx.adafactor()), "'exp_avg_sq_row'"),
        (gx.per_tensor("mine", lambda state, grad, param: ((grad / grad).nan_to_num(1.0), state)), "the parameter"),
        (masked(gx.orthogonalize()), "orthogonalize runs through torch"),
    ],
    ids=range(8),
)
def test_a_chain_that_needs_every_row_stays_dense_and_says_why(tx, why):
    by_rows, dense = both_ways(tx, counts=(20, 20), compile=False, shapes={"table": (2000, 12)})
    assert_same_bits(by_rows.snapshot(), dense.snapshot())
    (tables := Run(tx, dense.params)).params["table"].grad = sparse(0, 20, dense.params["table"])
    assert f"Dense: table has a sparse gradient, but steps every row, because {why}" in tables.opt.explain()


def test_memory_follows_the_rows_and_not_the_table():
    peaks = []
    for rows in (10_000, 100_000):
        table = nn.Embedding(rows, 12, sparse=True)
        opt = gx.Optimizer(table.parameters(), full_stack())
        for _ in range(2):
            opt.zero_grad()
            table(torch.arange(100)).sum().backward()
            with LiveBytes() as live:
                opt.step(loss=1.0)
        peaks.append(live.peak)
    assert peaks[0] == peaks[1] < 50_000


def test_a_skipped_step_or_a_row_out_of_range_changes_nothing():
    run = both_ways(full_stack(), counts=[20])[0]
    before, table = run.snapshot(), run.params["table"]
    outside = torch.sparse_coo_tensor([[3, 2000]], torch.ones(2, 12), table.shape, check_invariants=False)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        run.step({"table": outside}, loss=1.0)
    assert_same_bits(run.snapshot(), before)
    after = run.step({"table": sparse(1, 20, table) * math.nan}, loss=1.0).snapshot()
    assert_same_bits((after["params"], after["state"]), (before["params"], before["state"]))


def test_asgd_averages_the_weights_that_no_gradient_has_reached():
    tx, param = gx.chain(gx.mask_zero_grads(), gx.asgd(0.1, lambd=0.0)), torch.ones(3)
    _, state = tx(tx.init(param), torch.tensor([1.0, 0.0, 1.0]), param)
    assert state["scale_by_asgd"]["params"]["param"]["ax"].tolist() == pytest.approx([0.9, 1.0, 0.9])
