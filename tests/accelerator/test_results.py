"""A device gives the CPU's results, alone, with another, or beside the CPU."""

import math
import re
from pathlib import Path

import pytest
import torch

import gradtx as gx
from tests.support import sim
from tests.support.catalogue import OPTIMIZERS
from tests.support.runs import ALL_STATS, Run, assert_close, assert_same_bits, random_tree, saved_and_loaded
from tests.support.user_rules import rule

SHAPES = {"a": (4, 4), "b": (4, 4), "c": (5, 5), "d": (5, 5)}
PLACES = {"one": ["sim:1"], "two": ["sim:0", "sim:1"], "beside_the_cpu": ["sim:1", "cpu"]}
FAMILIES = ("adamw", "sgd", "lion", "adafactor", "lamb", "prodigy", "schedule_free_radam", "muon", "soap", "shampoo")
DECOMPOSITIONS = {"_linalg_eigh"}


def make(name):
    if name == "int8":
        return gx.adamw(0.01, state_dtype=torch.int8)
    options = {"soap": {"precondition_frequency": 2}, "shampoo": {"precondition_frequency": 2, "ridge": 1e-2}}
    return OPTIMIZERS[name](**options.get(name, {}))


def gated(tx):
    guards = gx.skip_nonfinite(), gx.accumulate(2), gx.skip_on_spike(4), gx.clip_by_global_norm(1.0)
    return gx.chain(gx.record("grad", ALL_STATS), *guards, tx, gx.record("step"))


def train(run, steps):
    """With a skip and a missing gradient. Gives what each step has waited for, beside the decompositions."""
    waited = []
    for step in steps:
        for name, grad in random_tree(step, shapes=SHAPES).items():
            grad = grad * math.nan if (step, name) == (2, "b") else grad
            run.params[name].grad = None if (step, name) == (5, "c") else grad.to(run.params[name])
        sim.reset()
        run.opt.step(**{"loss": torch.tensor(1.0 + step % 2 / 10)} if "loss" in run.opt.inputs else {})
        counts = sim.counts()
        assert counts.faults == 0
        waited.append({} if counts.waited.keys() & DECOMPOSITIONS else dict(counts.waited))
    return waited


def on_the_cpu(tx, steps, **options):
    run = Run(tx, random_tree(0, shapes=SHAPES), False, devices=["cpu"], **options)
    train(run, steps)
    return run


def assert_like(run, expected, atol=1e-4):
    assert_close(run.params, expected.params, atol=atol)
    assert_close(run.opt.metrics.as_floats(), expected.opt.metrics.as_floats(), rtol=2e-2, atol=atol)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", [*FAMILIES, "int8"])
def test_gated_chain_equals_the_cpus_and_never_waits(request, name, place):
    if place != "beside_the_cpu":  # Kernels take most of the time, and are the same wherever they run.
        request.getfixturevalue("planned")
    run = Run(gated(make(name)), random_tree(0, shapes=SHAPES), devices=PLACES[place])
    assert not any(train(run, range(9))[1:])
    assert_like(run, on_the_cpu(gated(make(name)), range(9)))
    assert run.opt.explain().count("kernels a step") == len(PLACES[place])
    assert [skip.step for skip in run.opt.skips()] == [3]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ["adamw", "prodigy", "soap"])
def test_interpreter_equals_the_cpus(name, place):
    run = Run(gated(make(name)), random_tree(0, shapes=SHAPES), False, devices=PLACES[place])
    assert not any(train(run, range(9))[1:])
    assert_like(run, on_the_cpu(gated(make(name)), range(9)))


def test_host_waits_for_a_device_only_to_get_a_total(either_way):
    """The clip has two: the norm, and the count of clipped tensors."""
    scheduled = gx.adamw(gx.schedules.linear(0.1, 0.01, 9))
    for tx, waits in ((scheduled, 0), (gx.chain(gx.clip_by_global_norm(1.0), scheduled), 2)):
        train(Run(tx, random_tree(0, shapes=SHAPES), devices=PLACES["beside_the_cpu"]), range(2))
        assert (sim.counts().waits, sim.counts().event_waits) == (0, waits)


def test_devices_whose_chains_differ_join_the_same_totals(either_way):
    clipped = gx.chain(gx.clip_by_global_norm(0.1), gx.muon(0.1), gx.record("step"))
    tx = gx.partition({"a": clipped, "c": clipped}, default=gx.adamw(0.1))
    run = Run(tx, random_tree(0, shapes=SHAPES), devices=PLACES["two"])
    train(run, range(3))
    assert_like(run, on_the_cpu(tx, range(3)))


def test_rule_that_raises_on_one_device_changes_nothing_on_the_other(either_way):
    run = Run(rule(lambda g, p: torch.linalg.inv(g)), {"a": torch.eye(3), "b": torch.eye(3)}, devices=PLACES["two"])
    before = run.snapshot()
    with pytest.raises(RuntimeError, match="singular"):
        run.step({"a": torch.eye(3), "b": torch.zeros(3, 3)})
    assert_same_bits(run.snapshot(), before)


def test_resume_on_two_devices_is_exact(either_way):
    whole, resumed = (Run(gated(make("soap")), random_tree(0, shapes=SHAPES), devices=PLACES["two"]) for _ in "ab")
    train(whole, range(4))
    for name, param in resumed.params.items():
        param.detach().copy_(whole.params[name])
    resumed.opt.load_state_dict(whole.opt.state_dict())
    train(whole, range(4, 9)), train(resumed, range(4, 9))
    assert_same_bits(resumed.snapshot(), whole.snapshot())


@pytest.mark.usefixtures("no_float64")
class TestWithoutFloat64:
    @pytest.mark.parametrize("name", [*OPTIMIZERS, "int8"])
    def test_plan_equals_the_cpus(self, name):
        tx = gx.chain(gx.record("grad", ALL_STATS), gx.skip_nonfinite(), gx.clip_by_global_norm(1.0), make(name))
        run = Run(tx, random_tree(0, shapes=SHAPES))
        assert not any(train(run, range(7))[1:])
        assert_like(run, on_the_cpu(tx, range(7)), atol=2e-3 if "muon" in name else 1e-4)
        assert name in ("muon", "normuon", "soap", "shampoo") or "Every stage is fused" in run.opt.explain()

    @pytest.mark.parametrize("compile", [False, True])
    @pytest.mark.parametrize("places", [["sim:0", "cpu"], ["cpu", "sim:0"]])
    def test_beside_the_cpu(self, compile, places):
        tx = gated(gx.prodigy(gx.schedules.linear(1.0, 0.5, 9), d0=1e-2))
        run = Run(tx, random_tree(0, shapes=SHAPES), compile, devices=places)
        train(run, range(9))
        assert_like(run, on_the_cpu(tx, range(9)))

    @pytest.mark.parametrize("compile", [False, True])
    @pytest.mark.parametrize("beta2", [0.9, 0.999, 0.9999, 0.99999])
    @pytest.mark.parametrize("factory", [gx.schedule_free_radam, gx.radam, gx.adam])
    def test_one_less_a_power_of_beta_does_not_cancel(self, factory, beta2, compile):
        tx, start = factory(0.1, betas=(0.9, beta2)), torch.zeros(8)
        got, expected = Run(tx, start, compile), Run(tx, start, False, devices=["cpu"])
        for step in range(12):
            assert_close(got.step(torch.ones(8) + step).p, expected.step(torch.ones(8) + step).p, rtol=3e-3, atol=0)

    def test_huge_gradient_is_clipped_to_the_limit(self):
        run = Run(gx.clip_by_global_norm(1.0), torch.zeros(4)).step(torch.full((4,), 1e30))
        assert_close(run.p, [0.5] * 4)

    @pytest.mark.parametrize(
        "function", [lambda g, p: g.fmod(0.3), lambda g, p: g * (g * 1e8).int().amax().remainder(2), torch.hypot]
    )
    def test_formula_that_needs_it_runs_through_torch(self, function):
        run, grad = Run(rule(function), torch.zeros(3)), torch.tensor([0.1, 7.0, -2.5])
        assert_close(run.step(grad).p, function(grad, torch.zeros(3)))
        assert "float64" in run.opt.explain()

    @pytest.mark.parametrize("places", [("cpu", "sim:0"), ("sim:0", "cpu")])
    def test_checkpoint_moves_to_it_and_back(self, places):
        tx = gx.chain(gx.skip_on_spike(4), gx.schedule_free_adamw(0.1))
        first = Run(tx, random_tree(0), devices=places[:1]).train(range(3))
        second = Run(tx, first.params, devices=places[1:])
        second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
        assert_close(second.train(range(3, 6)).params, first.train(range(3, 6)).params)


@pytest.mark.parametrize("name", ["soap", "shampoo", "muon"])
def test_autocast_changes_neither_a_pure_call_nor_a_step_on_two_kinds(planned, name):
    tx, params = make(name), {key: each.to("sim:0") for key, each in random_tree(0, shapes=SHAPES).items()}

    def results():
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx(state, params, params)
        return updates, Run(tx, params, devices=PLACES["beside_the_cpu"]).train(range(3)).params

    with torch.autocast("sim", torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        inside = results()
    assert_same_bits(inside, results())


def test_fuse_runs_under_inference_mode(either_way):
    tx, params = gx.chain(gx.accumulate(2), gx.muon(0.1)), torch.ones(3, 3, device="sim:0")
    with torch.inference_mode():
        fused, state, plain_state = gx.fuse(tx), tx.init(params), tx.init(params)
        for _ in range(4):
            (got, state), (expected, plain_state) = fused(state, params, params), tx(plain_state, params, params)
            assert_close(got, expected)


@pytest.mark.filterwarnings("ignore:gradtx runs eagerly")
def test_parameters_that_share_memory_both_move_where_pointers_are_handles(planned):
    memory = torch.zeros(6, device="sim:0")
    params = [memory[:4].requires_grad_(), memory[2:].requires_grad_()]
    for param in params:
        param.grad = torch.ones_like(param)
    gx.Optimizer(params, gx.sgd(1.0)).step()
    assert memory.tolist() == [-1, -1, -2, -2, -1, -1]


def test_device_with_no_kernels_says_so_and_runs_its_plan():
    with sim.with_kernels(False):
        run = Run(gx.adamw(), torch.ones(3), None)
        with pytest.warns(RuntimeWarning, match="no back end for the device 'sim'"):
            run.train([0])
        assert run.opt.explain().startswith("Planned with torch on sim:0")


def test_only_the_device_layer_names_a_kind_of_device():
    root, kind = (
        Path(gx.__file__).parents[1],
        re.compile(r"""["'](cpu|cuda|xpu|mps)["':]|torch\.(cuda|xpu|mps)|is_cuda"""),
    )
    files = [each for folder in ("gradtx", "adapters") for each in (root / folder).rglob("*.py")]
    assert [each.name for each in files if kind.search(each.read_text())] == ["devices.py"]
