"""Launches, waits and bytes."""

import pytest
import torch
from torch import nn

import gradtx as gx
from tests.support import sim
from tests.support.runs import Run, assert_close, full_stack, random_tree
from tests.support.watching import MATMULS, Calls


def cost_of_a_step(tx, shapes, dtype=torch.float32, warm_up=1, compile=True):
    params = [torch.zeros(shape, dtype=dtype, device="sim:0", requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    opt = gx.Optimizer(params, tx, compile=compile)
    inputs = dict.fromkeys({"loss"} & set(opt.inputs), 1.0)
    for _ in range(warm_up):
        opt.step(**inputs)
    sim.reset()
    opt.step(**inputs)
    return sim.counts()


def products(counts):
    return sum(counts.ops[name] for name in MATMULS)


@pytest.mark.usefixtures("planned")
class TestWithNoKernels:
    @pytest.mark.parametrize(
        "tx", [gx.adamw(), gx.chain(gx.clip_by_global_norm(1.0), gx.adamw())], ids=["adamw", "clip"]
    )
    def test_a_further_tensor_costs_under_one_launch(self, tx):
        few, many = (cost_of_a_step(tx, [(256, 256)] * count).launches for count in (20, 220))
        assert many - few < 200

    def test_tensors_of_different_sizes_share_launches(self):
        few, many = (cost_of_a_step(full_stack(), [(3, 2 + at) for at in range(count)]).launches for count in (5, 50))
        assert many == few

    @pytest.mark.parametrize(
        ("tx", "dtype"),
        [
            (full_stack(), torch.float32),
            (gx.adamw(state_dtype=torch.int8), torch.bfloat16),
            (gx.adafactor(), torch.float32),
        ],
        ids=["full_stack", "int8", "adafactor"],
    )
    def test_temporaries_stay_under_4_5_bytes_for_each_parameter(self, tx, dtype):
        counts = cost_of_a_step(tx, [(256, 256)] * 190 + [(12_256, 1024)], dtype, warm_up=1)
        assert counts.peak - counts.allocated < 4.5 * 25e6

    def test_muon_takes_15_products_for_each_shape(self):
        assert products(cost_of_a_step(gx.muon(), [(48, 16), (16, 16), (64, 16), (16, 64)] * 12)) == 4 * 15


def test_step_with_kernels_uploads_one_table_copies_its_metrics_and_records_skips():
    counts = cost_of_a_step(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), [(4, 4)] * 30)
    assert (counts.launches, counts.waits, counts.event_waits, counts.to_host) == (1 + 1 + 2, 0, 0, 0)


def test_soap_selects_and_copies_no_basis_on_a_step_that_renews_none(either_way):
    run = Run(gx.soap(precondition_frequency=5), {"a": torch.ones(3, 7), "b": torch.ones(3, 7)}).train(range(2))
    bases = [entry for state in run.opt.state.values() for key, entry in state.items() if key.startswith("basis")]
    versions = [each._version for each in bases]
    with Calls("where", of=1) as calls:
        run.opt.step()
    assert not {(3, 3), (7, 7)} & set(calls.shapes)
    assert [each._version for each in bases] == versions


@pytest.mark.parametrize("compile", [False, True])
def test_no_work_runs_behind_a_gate_that_counts_decide(planned, compile):
    start = random_tree(0, shapes={"a": (4, 4), "b": (5, 5)})
    soap, muon = Run(gx.soap(), start, compile), Run(gx.chain(gx.accumulate(4), gx.muon()), start, compile)
    soap.train(range(8)), muon.train(range(4))
    assert (sim.counts().ops["_linalg_eigh"], sim.counts().ops["addmm"]) == (4, 2 * 10)


def test_fused_accumulate_before_muon_never_waits(either_way):
    tx, params = gx.fuse(gx.chain(gx.accumulate(2), gx.muon())), torch.ones(3, 3, device="sim:0")
    _, state = tx(tx.init(params), params, params)
    sim.reset()
    for _ in range(4):
        _, state = tx(state, params, params)
    assert (sim.counts().waits, products(sim.counts())) == (0, 2 * 15)


def test_sparse_gradient_steps_its_rows(either_way):
    runs = []
    for device in ("sim:0", "cpu"):
        torch.manual_seed(0)
        table = nn.Embedding(4000, 8, sparse=True).to(device)
        opt = gx.Optimizer(table.parameters(), gx.chain(gx.mask_zero_grads(), gx.adamw(0.1)))
        for step in range(2):
            opt.zero_grad()
            table(torch.tensor([step, 7, 7], device=device)).sum().backward()
            opt.step()
        assert "steps 16 of its 4,000 rows" in opt.explain()
        runs.append(table.weight)
    assert_close(*runs)


def test_grad_scaler_never_waits_and_skips_an_overflow(either_way):
    model = nn.Linear(2, 1)
    opt, scaler, weights = gx.Optimizer(model.parameters(), gx.sgd(0.5)), torch.amp.GradScaler("sim"), []
    model.to("sim:0")
    for step, value in enumerate([1.0, 1.0, torch.inf, 1.0]):
        opt.zero_grad()
        scaler.scale(model(torch.full((2,), value, device="sim:0")).sum()).backward()
        sim.reset()
        scaler.step(opt)
        assert step < 2 or sim.counts().waits == 0
        scaler.update()
        weights.append(model.weight[0, 0].item())
    assert [each - weights[0] for each in weights] == pytest.approx([0, -0.5, -0.5, -1])
