"""`offload=True`: the state is on the host, which takes the step."""

import copy
import gc
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import gradtx as gx
from gradtx.tensors import staging
from gradtx_adapters.optim import in_backward
from tests.support import sim
from tests.support.catalogue import OPTIMIZERS
from tests.support.runs import Run, assert_close, assert_same_bits, full_stack, random_tree, saved_and_loaded
from tests.support.user_rules import rule

SHAPES = {
    "large": (520, 130),
    "vector": (70_001,),
    "a": (40, 50),
    "b": (40, 50),
    "bias": (7,),
    "gain": (),
    "empty": (0, 2),
}
MATRICES = {"large": (200, 180), "a": (8, 8), "b": (8, 8), "c": (5, 9)}
ELEMENTS = sum(map(math.prod, SHAPES.values()))
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    """Each holds a tile of float32, so that large tensors come in pieces."""
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1 << 17)


def guarded(tx):
    return gx.chain(
        gx.record("grad"), gx.skip_on_spike(4, sigma=30.0), gx.clip_by_global_norm(1.0), tx, gx.record("step")
    )


def train(run, steps):
    """With a skip and a missing gradient."""
    shapes = {name: param.shape for name, param in run.params.items()}
    for step in steps:
        grads = random_tree(step, shapes=shapes) | {"large": None} if step == 1 else random_tree(step, shapes=shapes)
        run.step(grads | {"a": grads["a"] * math.nan} if step == 2 else grads, **dict.fromkeys(run.opt.inputs, 1.0))
    return run


def both(tx, shapes=SHAPES, dtype=torch.float32, **options):
    return [Run(tx, random_tree(0, dtype, shapes), offload=each, **options) for each in (True, False)]


def moved_in_a_step(run):
    for param in run.params.values():
        param.grad = torch.ones_like(param)
    sim.reset()
    run.opt.step(**dict.fromkeys(run.opt.inputs, 1.0))
    counts = sim.counts()
    return counts.to_host + counts.to_device


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, None), (BF16, torch.int8), (torch.float16, torch.int4)], ids=str
)
def test_a_run_with_a_clip_a_skip_and_a_resume_equals_a_plain_one(either_way, dtype, state_dtype):
    tx = guarded(gx.adamw(0.01, state_dtype=state_dtype))
    offloaded, plain = (train(each, range(4)) for each in both(tx, dtype=dtype))
    assert {each.device.type for state in offloaded.opt.state.values() for each in state.values()} == {"cpu"}
    assert [skip.step for skip in offloaded.opt.skips()] == [3]
    assert_same_bits(offloaded.snapshot(), plain.snapshot())
    assert_close(dict(offloaded.opt.metrics), dict(plain.opt.metrics), rtol=1e-6, atol=0)
    resumed = [Run(tx, plain.params, offload=each) for each in (True, False)]
    for run, other in zip(resumed, (plain, offloaded), strict=True):
        run.opt.load_state_dict(saved_and_loaded(other.opt.state_dict()))
    assert resumed[0].opt.state[resumed[0].params["a"]]["exp_avg"].is_cpu
    expected = train(plain, [4, 5]).snapshot()
    assert_same_bits([train(each, [4, 5]).snapshot() for each in (offloaded, *resumed)], [expected] * 3)


CHAINS = {
    **{name: OPTIMIZERS[name] for name in ("lamb", "adafactor", "prodigy", "muon", "shampoo")},
    "galore": lambda: gx.galore(0.01, 2, 2),
    "accumulate": lambda: gx.chain(gx.accumulate(2), gx.adaptive_grad_clip(0.1), gx.adamw(), gx.average_weights()),
    "unfused": lambda: gx.chain(rule(lambda g, p: g.sort(0).values), gx.clip_by_global_norm(1.0), gx.sgd(0.1, 0.9)),
    "frozen": lambda: gx.partition({"a": gx.freeze()}, default=gx.lion()),
}


@pytest.mark.parametrize("name", CHAINS)
def test_any_chain_equals_a_plain_run_and_moves_each_tensor_once(request, name):
    if name not in ("lamb", "muon"):  # The others build no kernels, which take most of the time.
        request.getfixturevalue("planned")
    offloaded, plain = (train(each, range(5)) for each in both(guarded(CHAINS[name]()), MATRICES, BF16))
    assert_close(offloaded.opt.float32_weights(), plain.opt.float32_weights(), atol=1e-4)
    assert_close(dict(offloaded.opt.metrics), dict(plain.opt.metrics), rtol=1e-2, atol=1e-4)
    assert moved_in_a_step(offloaded) < 4 * sum(map(math.prod, MATRICES.values())) + 12_000
    assert ("holds" in offloaded.opt.explain()) == (name in ("prodigy", "unfused"))


def test_a_step_moves_4_bytes_for_each_parameter_and_the_device_keeps_no_state():
    gc.collect()
    before = sim.counts().allocated
    run = Run(full_stack(), random_tree(0, BF16, SHAPES), offload=True, state_dtype="int8").train([1])
    assert 4 * ELEMENTS <= moved_in_a_step(run) < 4 * ELEMENTS + 2000  # And a few tables.
    assert sim.counts().peak - before < 4 * ELEMENTS + 100_000  # Weights and gradients, and the record of skips.


def test_temporaries_on_a_device_with_no_kernels_stay_under_128_mb(monkeypatch):
    monkeypatch.setattr(staging, "BUFFER_BYTES", 16 << 20)
    with sim.with_kernels(False):
        run = Run(gx.chain(gx.clip_by_global_norm(1.0), gx.sgd()), torch.ones(40_000, 1000, dtype=BF16), offload=True)
        moved_in_a_step(run)
    assert sim.counts().peak - sim.counts().allocated < 100e6


def test_copies_go_through_a_few_pinned_buffers_on_their_own_stream_beside_the_kernels(monkeypatch):
    run = Run(gx.adamw(), random_tree(0, shapes={"p": (4 << 15,)}), offload=True).train([1])
    events, copy_, redirect = [], torch.Tensor.copy_, gx.compiler.runtime.workspace.Workspace.redirect

    def copying(target, source, non_blocking=False):
        host = target if target.is_cpu else source
        if target.device != source.device and target.numel() > 1000:
            events.append("down" if target.is_cpu else "up")
            assert non_blocking
            assert host.is_pinned()
            assert torch.accelerator.current_stream() != default
            buffers.add(host.data_ptr())
        return copy_(target, source, non_blocking)

    buffers, default = set(), torch.accelerator.current_stream()
    monkeypatch.setattr(torch.Tensor, "copy_", copying)
    monkeypatch.setattr(
        gx.compiler.runtime.workspace.Workspace, "redirect", lambda *given: (events.append("kernel"), redirect(*given))
    )
    run.opt.step()
    assert " ".join(events) == "down down kernel up down kernel up down kernel up kernel up"
    assert len(buffers) == 4


def swap_two_rows(param):
    param.data[[0, 1]] = param.data[[1, 0]]


CHANGES = {
    "load": lambda param: param.detach().copy_(torch.randn(param.shape)),
    "data": lambda param: param.data[-1, -1].mul_(1.01),
    "signs": lambda param: param.data[:, 3].neg_(),
    "swap": swap_two_rows,
    "new_data": lambda param: setattr(param, "data", 2 * param.data),
    "transposed": lambda param: setattr(param, "data", param.data.t()),
    "cast": lambda param: setattr(param, "data", param.data.double()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_weight_that_the_user_changes_is_not_overwritten(name):
    runs = both(gx.adamw(0.01), {"p": (40, 40), "q": (3,)}, BF16, kahan=False)
    for run in runs:
        run.train([1, 2]).opt.zero_grad()
        torch.manual_seed(0)
        CHANGES[name](run.params["p"])
        run.train([3])
    assert_same_bits(runs[0].params, runs[1].params)


def test_a_device_without_float64_sends_its_weights_at_every_step(no_float64):
    runs = both(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.01)), MATRICES)
    for run in runs:
        run.train([1]).params["a"].data.zero_()
        run.train([2])
    assert_close(runs[0].params, runs[1].params)


def test_a_step_that_fails_midway_leaves_no_copy_that_counts(planned):
    offloaded, plain = (each.train([1]) for each in both(gx.adamw(0.1), MATRICES))
    saved = saved_and_loaded(offloaded.opt.state_dict())
    with mock.patch.object(staging.Pool, "upload", side_effect=KeyError), pytest.raises(KeyError):
        offloaded.train([2])
    offloaded.opt.load_state_dict(saved)
    assert_same_bits(offloaded.train([3]).params, plain.train([3]).params)


@pytest.mark.parametrize("devices", [["sim:0", "sim:1"], ["cpu", "sim:1"], ["cpu"]], ids=str)
def test_parameters_on_several_devices_share_one_norm(planned, devices):
    offloaded, plain = (train(each, range(4)) for each in both(guarded(gx.adamw(0.01)), devices=devices))
    assert_close(offloaded.snapshot(), plain.snapshot(), atol=1e-7)


def test_odd_layouts_complex_numbers_and_wider_gradients(either_way):
    start = random_tree(0, shapes={"conv": (64, 70, 3, 3), "transposed": (190, 200), "complex": (9, 2), "mixed": (50,)})
    start |= {
        "conv": start["conv"].contiguous(memory_format=torch.channels_last),
        "transposed": start["transposed"].t(),
        "complex": torch.view_as_complex(start["complex"]),
        "mixed": start["mixed"].bfloat16(),
    }
    runs = [Run(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.01)), start, offload=each) for each in (True, False)]
    for run in runs:
        run.params["mixed"].grad_dtype = torch.float32
        for step in range(3):
            torch.manual_seed(step)
            for name, param in run.params.items():
                grad = torch.randn_like(start[name], dtype=param.grad_dtype).to(param.device)
                param.grad = grad.contiguous() if step == 1 else grad
            run.opt.step()
    assert_close(runs[0].params, runs[1].params, atol=1e-6)


def test_sparse_rows_and_tensor_inputs(planned):
    runs = both(gx.chain(gx.mask_zero_grads(), gx.sophia(0.1)), {"table": (400, 8), "a": (5, 5)})
    for run in runs:
        for step in range(4):
            grads = {
                name: each.to("sim:0")
                for name, each in random_tree(step, shapes={"table": (400, 8), "a": (5, 5)}).items()
            }
            rows = grads["table"] * (torch.arange(400, device="sim:0") % 100 == step)[:, None]
            run.params["a"].grad, run.params["table"].grad = grads["a"], [rows, rows.to_sparse(1), None, rows][step]
            run.opt.step(hessian={"a": grads["a"].square()})
    assert_same_bits(runs[0].snapshot(), runs[1].snapshot())


def test_compile_false_takes_the_same_step():
    offloaded, plain = (train(each, range(4)) for each in both(guarded(gx.adamw(0.01)), MATRICES, compile=False))
    assert_close(offloaded.snapshot(), plain.snapshot())


def test_evaluation_weights_true_weights_and_copies_stay_on_the_host(planned):
    offloaded, plain = (each.train([1, 2]) for each in both(gx.schedule_free_adamw(0.1), MATRICES, BF16))
    gc.collect()
    before = sim.counts().allocated
    offloaded.opt.eval()
    assert sim.counts().allocated == before
    plain.opt.eval()
    assert_same_bits(offloaded.params, plain.params)
    for run in (offloaded, plain):
        run.opt.train()
        run.opt.load_float32_weights(random_tree(9, shapes=MATRICES))
        run.train([3])
    assert all(each.is_cpu for each in offloaded.opt.float32_weights().values())
    assert_same_bits(offloaded.opt.float32_weights(), plain.opt.float32_weights())
    for other in (copy.deepcopy(offloaded), pickle.loads(pickle.dumps(offloaded))):
        assert_same_bits(other.train([4]).params, copy.deepcopy(plain).train([4]).params)
        assert other.opt.state[other.params["a"]]["exp_avg_sq"].is_cpu


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).to("sim:0", BF16)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_inside_backward_the_gradients_leave_as_they_arrive(planned, monkeypatch, name):
    monkeypatch.setattr(in_backward, "_LEAST_ELEMENTS", 128)
    nets, most_alive = [network(), network()], []
    nets[0][0].weight.register_hook(
        lambda _: most_alive.append(sum(each.grad is not None for each in nets[0].parameters()))
    )
    for net, is_offloaded in zip(nets, (True, False), strict=True):
        rule = gx.muon_with_adamw(net, 0.01) if name == "muon" else gx.adamw(0.01, state_dtype=torch.int8)
        tx = gx.chain(gx.record("grad"), gx.skip_on_spike(4, watch=("loss",)), rule)
        opt = gx.Optimizer(net.named_parameters(), tx, in_backward=True, offload=is_offloaded)
        for step in range(4):
            loss = net(random_tree(step, BF16, {"x": (4, 64)})["x"].to("sim:0")).float().square().mean()
            opt.observe(loss=loss * (math.nan if step == 2 else 1))
            net[3].bias.data.zero_()
            loss.backward()
            opt.step()
        assert [skip.step for skip in opt.skips()] == [3]
    assert max(most_alive) <= 1
    assert_same_bits(nets[0].state_dict(), nets[1].state_dict())


def test_a_grad_scaler_skips_an_overflow(planned):
    model = nn.Linear(2, 1).to("sim:0")
    opt, scaler, weights = gx.Optimizer(model.parameters(), gx.sgd(0.5), offload=True), torch.amp.GradScaler("sim"), []
    for value in [1.0, 1.0, torch.inf, 1.0]:
        opt.zero_grad()
        scaler.scale(model(torch.full((2,), value, device="sim:0")).sum()).backward()
        scaler.step(opt)
        scaler.update()
        weights.append(model.weight[0, 0].item())
    assert [each - weights[0] for each in weights] == pytest.approx([0, -0.5, -0.5, -1])


@pytest.mark.parametrize("failing", ["zeros_like", "empty"])
def test_a_lack_of_memory_says_how_much_was_needed_and_changes_nothing(planned, monkeypatch, failing):
    offloaded, plain = both(gx.adamw(0.1), {"p": (1000, 1000)})
    make = getattr(torch, failing)

    def allocate(*given, **keywords):
        if (made := make(*given, **keywords)).is_cpu and made.numel() > 1e5:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return made

    with mock.patch.object(torch, failing, allocate), pytest.raises(torch.OutOfMemoryError, match="needs 13 MB"):
        offloaded.train([1])
    assert_same_bits(offloaded.train([2]).snapshot(), plain.train([2]).snapshot())


def test_more_than_the_machine_has_is_refused_before_any_is_taken(monkeypatch):
    run = Run(gx.adamw(), torch.ones(1000, 1000), offload=True)
    monkeypatch.setattr(staging.os, "sysconf", lambda name: 2000)
    with pytest.raises(torch.OutOfMemoryError, match="needs 13 MB of the host's memory, but the machine has 4 MB"):
        run.train([1])


def test_what_cannot_be_offloaded_is_refused(planned):
    whole = torch.ones(6, device="sim:0")
    params = [whole[:4].requires_grad_(), whole[2:].requires_grad_()]
    with pytest.raises(ValueError, match="share memory"):
        gx.Optimizer(params, gx.adamw(), offload=True).step()
    with pytest.raises(ValueError, match="offload must be True or False"):
        gx.Optimizer(params, gx.adamw(), offload="cpu")
    run = Run(gx.adamw(), [1.0], offload=True).step([1.0])
    capturing = mock.patch.object(torch.sim, "is_current_stream_capturing", return_value=True, create=True)
    with capturing, pytest.raises(RuntimeError, match="offload=True"):
        run.opt.step()


@pytest.mark.parametrize("state_dtype", [None, "int8", "int4"])
@pytest.mark.parametrize("offload", [False, True])
def test_the_estimate_is_what_is_then_allocated(planned, state_dtype, offload):
    def model():
        return nn.Sequential(nn.Embedding(3000, 256), nn.LayerNorm(256), nn.Linear(256, 2001)).to(BF16)

    tx, options = gx.adamw(), {"state_dtype": state_dtype, "offload": offload}
    with torch.device("meta"):
        estimate = gx.estimate_memory(model(), tx, **options)
    gc.collect()
    before, net = sim.counts().allocated, model().to("sim:0")
    opt = gx.Optimizer(net.parameters(), tx, **options)
    net(torch.arange(4, device="sim:0")).sum().backward()
    opt.step()
    assert sim.counts().allocated - before == pytest.approx(estimate.device, rel=0.02)
    copies = opt._stepper.host_copies
    held = [*copies.weights.values(), *(each for own in opt.state.values() for each in own.values() if each.is_cpu)]
    assert sum(each.nbytes for each in held) == estimate.host_weights + estimate.host_state
