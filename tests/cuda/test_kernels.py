"""The Triton kernels: on a GPU if there is one, and otherwise under Triton's interpreter."""

import contextlib
import itertools
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import gradtx as gx
from gradtx.compiler.backends import triton_backend
from gradtx.compiler.codegen import triton_blocks, triton_fold
from gradtx.compiler.ir import operations
from gradtx.compiler.planning import buckets
from gradtx.compiler.runtime import tiling
from gradtx.compiler.tracing import unrolling
from gradtx.core.devices import triton_target
from gradtx.execution.checksums import Checksums
from tests.support.low_bits import assert_agrees_with_eager
from tests.support.runs import (
    ALL_STATS,
    Run,
    assert_close,
    assert_same_bits,
    exhaustive,
    full_stack,
    optimizers,
    random_tree,
)
from tests.support.user_rules import FUSABLE, POINTWISE, SPECIAL_VALUES, all_of, rule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
# The interpreter computes masked-out lanes too, and NumPy warns about what it finds there.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

on_a_gpu_or_exhaustive = pytest.param if DEVICE == "cuda" else exhaustive
NEWER = [
    "adamax",
    "nadam",
    "radam",
    "adadelta",
    "adagrad",
    "rmsprop",
    "rprop",
    "asgd",
    "ademamix",
    "lamb",
    "adopt",
    "adan",
]
NEWER += ["adabelief", "yogi", "came", "lookahead", "schedule_free_radam"]
SHAPES = {"aligned": (8, 16), "ragged": (5, 7), "misaligned": (4, 8), "long": (17_003,), "gain": ()}


def on_device(tree):
    return {name: tensor.to(DEVICE) for name, tensor in tree.items()}


def pair(tx, params):
    runs = [Run(tx, on_device(params), compile) for compile in (False, True)]
    for run in runs:
        if (param := run.params.get("misaligned")) is not None:
            param.data = torch.cat([param.new_zeros(1), param.data.flatten()])[1:].view_as(param)
    return runs


def assert_agree(eager, fast, rtol=1e-4):
    assert "with Triton" in fast.opt.explain()
    assert_close(fast.params, eager.params, rtol=rtol)
    for name, entries in eager.snapshot()["state"].items():
        param, got = eager.params[name], fast.opt.state[fast.params[name]]
        for key, entry in entries.items():
            # A tipped rounding moves a narrow entry by a unit, and a compensation by one of its parameter's.
            units = max(1e-4, 2 * torch.finfo(entry.dtype).eps) if entry.is_floating_point() else 0
            largest = (param if key == "compensation" else entry).double().abs().max().item()
            slack = largest * (rtol if key == "compensation" else units / 100)
            assert_close(got[key], entry, rtol=units, atol=slack)
    assert_close(dict(fast.opt.metrics), dict(eager.opt.metrics), rtol=max(rtol, 1e-3))


@contextlib.contextmanager
def no_sync():
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")


DTYPES = torch.float32, torch.bfloat16, torch.float16


# The interpreter is slow, so there the optimizers take the dtypes in turn.
@pytest.mark.parametrize(
    ("name", "dtype"),
    list(itertools.product(optimizers(), DTYPES) if DEVICE == "cuda" else zip(optimizers(), itertools.cycle(DTYPES))),
    ids=str,
)
def test_optimizer_matches_eager(name, dtype):
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), optimizers()[name])
    eager, fast = pair(tx, random_tree(0, dtype, SHAPES))
    sparse = {key: grad.relu() for key, grad in random_tree(2, shapes=SHAPES).items() if key != "ragged"}
    for run in (eager, fast):
        run.train([1]).step(sparse)
    assert_agree(eager, fast, 1e-2 if name == "muon" else max(1e-4, torch.finfo(dtype).eps))


@pytest.mark.parametrize("tx", [gx.normuon(0.01), gx.soap(0.01, precondition_frequency=2)], ids=["normuon", "soap"])
def test_buckets_match_eager(tx, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 200)
    shapes = dict.fromkeys("abc", (4, 4)) | {"large": (12, 12)}
    eager, fast = pair(gx.chain(gx.accumulate(2), tx, gx.record("step")), random_tree(0, shapes=shapes))
    assert_close(fast.train(range(1, 9)).params, eager.train(range(1, 9)).params, atol=2e-3)
    assert "each bucket is written before the next" in fast.opt.explain()


@needs_gpu
def test_matrix_rules_wait_for_the_device_only_when_periodic_work_is_due():
    for tx in (gx.muon(), gx.soap(), gx.shampoo()):
        shapes = dict.fromkeys("ab", (8, 8))
        run = Run(gx.chain(gx.accumulate(2), gx.skip_nonfinite(), tx), on_device(random_tree(0, shapes=shapes)))
        run.train(range(4))
        with no_sync():
            for _ in range(4):
                run.opt.step()
        assert run.metric("skipped") == 0


@needs_gpu
@pytest.mark.parametrize("state_dtype", [None, "int4"])
def test_offloaded_run_follows_a_plain_one(monkeypatch, state_dtype):
    monkeypatch.delenv("GRADTX_BACKEND")
    start = on_device(random_tree(0, shapes=SHAPES | {"large": (5000, 2000)}))
    runs = [Run(full_stack(), start, offload=each, state_dtype=state_dtype).train(range(3)) for each in (True, False)]
    for run in runs:
        run.params["large"].data[7].zero_()
        run.train([3])
    for name, param in runs[0].params.items():  # A last bit can tip a code.
        assert (param - runs[1].params[name]).abs().gt(1e-5).float().mean() < 0.01


def test_a_checksum_tells_any_change_of_a_tensor():
    tensors = [torch.randn(9, 31).to(DEVICE, dtype) for dtype in (torch.bfloat16, torch.float32, torch.float64)]
    checksums = Checksums(tensors, may_compile=True)
    seen = [checksums(tensors)()]
    assert checksums([each.clone() for each in tensors])() == seen[0]
    for change in (
        lambda x: x[:, 3].neg_(),
        lambda x: x.copy_(x.flip(0)),
        lambda x: x[8, 30].mul_(1 + torch.finfo(x.dtype).eps),
    ):
        for each in tensors:
            change(each)
        seen.append(checksums(tensors)())
    assert [len(set(own)) for own in zip(*seen, strict=True)] == [4] * 3


def test_guards_metrics_and_combinators_match_eager():
    first = (
        gx.record_params(ALL_STATS),
        gx.accumulate(2),
        gx.skip_on_spike(4),
        gx.clip_by_norm_history(1.1),
        gx.clip(0.5),
    )
    rule = gx.record_state(gx.cautious(gx.sgd(gx.schedules.cosine(0.1, 4), 0.9)), ["momentum_buffer"])
    eager, fast = pair(
        gx.chain(*first, rule, gx.average_weights()), random_tree(0, torch.float64, {"a": (3, 5), "b": (9,)})
    )
    for run in (eager, fast):
        assert run.train(range(5)).step({}, loss=99.0).metric("skipped") == 1
    assert_agree(eager, fast)


def test_nan_skips_the_step_and_shows_in_every_stat():
    run = Run(gx.chain(gx.record("g", ALL_STATS), full_stack()), on_device({"p": torch.tensor([1.0, -0.0] * 600)}))
    before = run.snapshot()
    run.step([1.0] * 1100 + [math.nan] + [2.0] * 99, loss=1.0)
    assert all(math.isnan(run.metric(f"g.{stat}")) for stat in ALL_STATS)
    assert_same_bits({**run.snapshot(), "shared": {}}, {**before, "shared": {}})


def test_row_and_column_reductions_over_many_tiles_match_eager():
    eager, fast = pair(gx.adafactor(), random_tree(0, shapes={"tall": (390, 8), "wide": (2, 1030), "conv": (2, 2, 3)}))
    assert_agree(eager.train([1]), fast.train([1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_short_axes_match_eager(monkeypatch, dtype):
    monkeypatch.setattr(unrolling, "LEAST_ELEMENTS", 0)
    shapes = {"conv": (9, 5, 2, 2), "pointwise": (7, 6, 1, 1), "down": (3, 64), "up": (70, 3)}
    eager, fast = pair(gx.adafactor(), random_tree(0, dtype, shapes))
    assert_agree(eager.train([1]), fast.train([1]), max(1e-4, torch.finfo(dtype).eps))


def test_packed_rows_and_matrices_match_eager(monkeypatch):
    monkeypatch.setattr(triton_blocks, "_FEW_LANES", 0)
    shapes = {"narrow": (600, 28), "wide": (27, 1024), "conv": (50, 3, 7, 7), "stack": (3, 30, 40)}
    eager, fast = pair(gx.adafactor(), random_tree(0, shapes=shapes))
    assert_agree(eager.train([1]), fast.train([1]))


@pytest.mark.parametrize("is_max", [False, True])
@pytest.mark.parametrize(("outer", "depth", "inner"), [(1, 2500, 1), (3, 70, 9), (2, 3, 400)])
def test_fold_matches_torch_at_every_width(outer, depth, inner, is_max):
    partials = torch.randn(outer, depth, inner, dtype=torch.float64, device=DEVICE) - 9
    results, count = partials.new_zeros(outer * inner + 1), outer * inner
    partials[-1, -1, -1] = math.nan if count > 1 else 0
    job = tiling.FoldJob(partials.data_ptr(), results.data_ptr(), depth, inner, 0, count, is_max)
    triton_backend.jit_function(triton_fold.FOLD)[(1,)](
        torch.tensor(job, device=DEVICE), **triton_backend.options(triton_target(torch.device(DEVICE)))
    )
    assert_close(results, [*(partials.amax(1) if is_max else partials.sum(1)).flatten().tolist(), 0], rtol=1e-12)


def test_floor_sees_denormals():
    eager, fast = (run.step([-1e-40, 1e-40, -0.0]) for run in pair(rule(lambda g, p: g.floor()), {"p": torch.zeros(3)}))
    assert fast.p.tolist() == eager.p.tolist() == [-1, 0, 0]


def test_pointwise_operations_match_torch():
    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES)] * 2).T
    eager, fast = (run.step(x.contiguous()) for run in pair(all_of(POINTWISE), {"p": y.contiguous()}))
    assert_close(fast.snapshot()["state"], eager.snapshot()["state"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["numel", "first_axis", "apart_axes", "rows"])
def test_users_rule_matches_eager(name):
    eager, fast = pair(rule(FUSABLE[name]), random_tree(0, shapes={"a": (2, 3, 4), "b": (3, 2, 5)}))
    assert_agree(eager.train([1]), fast.train([1]))


class TorchOperations(TorchDispatchMode):
    """The torch operations that would launch a kernel or wait for one. Pinning memory does neither."""

    def __init__(self):
        super().__init__()
        self.outputs, self.is_paused = [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if not self.is_paused and not func.is_view and func.namespace == "aten" and "pin" not in func.__name__:
            self.outputs.append(out)
        return out


@pytest.mark.parametrize("count", [3, 140])
def test_full_stack_takes_at_most_20_launches_and_never_syncs_or_allocates(monkeypatch, count):
    launches, operations, launcher = [], TorchOperations(), triton_backend.TritonBackend.launcher

    def counted(*args):
        launch = launcher(*args)

        def count_and_launch():
            launches.append(launch)
            operations.is_paused = True  # The interpreter itself uses torch.
            launch()
            operations.is_paused = False

        return count_and_launch

    monkeypatch.setattr(triton_backend.TritonBackend, "launcher", counted)
    shapes = {f"p{index}": [(600,), (20, 30), ()][index % 3] for index in range(count)}
    run, loss = Run(full_stack(), on_device(random_tree(0, shapes=shapes))), torch.ones((), device=DEVICE)
    run.train([0])
    launches.clear()
    with no_sync(), operations:
        run.opt.step(loss=loss if DEVICE == "cuda" else 1.0)
    # Gathering the addresses is done on the host. Without a GPU, the uploads of the table and of the loss do not
    # happen, but they count.
    assert 10 < len(launches) + len(operations.outputs) - 1 + 2 * (DEVICE == "cpu") <= 20
    assert all(isinstance(out, torch.Tensor) for out in operations.outputs)
    # The metrics have a few numbers for each tensor, and the record of skips is written in place.
    assert all(out.shape[-1:] < (max(600, 5 * count),) for out in operations.outputs if out.dtype == torch.float32)


@pytest.mark.skipif(DEVICE == "cuda", reason="counts the interpreter's loads and stores")
@pytest.mark.parametrize(("has_gradient", "words"), [(True, 8), (False, 0)])
def test_full_stack_moves_eight_words_for_each_element_that_has_a_gradient(monkeypatch, has_gradient, words):
    from triton.runtime.interpreter import interpreter_builder as builder

    size, moved = 200_000, []
    run = Run(full_stack(), torch.ones(size)).train([0])

    def counted(access, mask_position):
        def count_and_access(*args, **kwargs):
            moved.append(int(args[mask_position].data.sum()) * args[0].get_element_ty().primitive_bitwidth / 32)
            return access(*args, **kwargs)

        return count_and_access

    monkeypatch.setattr(builder, "create_masked_load", counted(builder.create_masked_load, 1))
    monkeypatch.setattr(builder, "create_masked_store", counted(builder.create_masked_store, 2))
    run.step(torch.ones(size) if has_gradient else None, loss=1.0)
    assert words < sum(moved) / size < words + 0.05


def test_offsets_past_2_to_the_31(monkeypatch):
    if DEVICE == "cpu":
        # The interpreter would take hours, so only the last two tiles run, and only their memory is touched.
        table, count = tiling.Tiling._table, tiling.Tiling.count

        def left_out(self, share):
            return count(self, share) - 2 if count(self, share) > 1000 else 0

        def shifted(self, wanted, share):
            return table(self, wanted, share) - left_out(self, share) * (wanted.kind == "tile_first")

        monkeypatch.setattr(tiling.Tiling, "count", lambda *args: count(*args) - left_out(*args))
        monkeypatch.setattr(tiling.Tiling, "_table", shifted)
    param = torch.empty(2**31 + 20_003, dtype=torch.bfloat16, device=DEVICE)
    param[-20_003:], param.grad = 1, torch.empty_like(param)
    param.grad[-20_003:] = 0.25
    gx.Optimizer([param], gx.scale_by_lr(1.0), compile=True, kahan=False).step()
    assert param[-20_003:].unique().tolist() == [0.75]


@pytest.mark.parametrize(("text", "cause"), [("{0}", "disagreed with torch"), ("tl.no_such({0})", "failed to build")])
def test_wrong_or_broken_kernel_is_caught_before_the_first_step(monkeypatch, text, cause):
    monkeypatch.setitem(operations.OPERATIONS, "sqrt", operations.OPERATIONS["sqrt"]._replace(triton_float32=text))
    tx, params = gx.adamw(0.1, weight_decay=0), on_device({"p": torch.ones(3)})
    with pytest.raises(RuntimeError, match=cause):
        Run(tx, params, True).step([1, 1, 1])
    with pytest.warns(RuntimeWarning, match=cause):
        assert_close(Run(tx, params, None).step([1, 1, 1]).p, [0.9] * 3)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("name", optimizers())
def test_pure_chain_keeps_every_tensor_on_the_gpu(name):
    tx = gx.chain(gx.record("g", ALL_STATS), gx.skip_on_spike(), gx.clip_by_norm_history(1.0), optimizers()[name])
    with FakeTensorMode():
        params = {"w": torch.ones(2, 3, device="cuda:0"), "b": torch.ones(3, device="cuda:0")}
        results = tx(tx.init(params), params, params, loss=1.0)
    assert {leaf.device.type for leaf in torch.utils._pytree.tree_leaves(results)} == {"cuda"}


@needs_gpu
@pytest.mark.parametrize("name", optimizers())
def test_no_step_after_the_first_waits_for_the_gpu(name, compile):
    tx = gx.chain(gx.record("g", ALL_STATS), gx.skip_on_spike(), gx.clip_by_global_norm(1.0), optimizers()[name])
    run, loss = Run(tx, on_device(random_tree(0)), compile).train([0]), torch.ones((), device=DEVICE)
    with no_sync():
        run.params["bias"].grad = None
        run.opt.observe(loss=loss)
        run.opt.step()
        skipped = run.opt.metrics["skipped"]
    assert skipped == 0


@needs_gpu
def test_step_can_be_captured_in_a_cuda_graph():
    lr, loss = torch.tensor(0.01, device=DEVICE), torch.ones((), device=DEVICE)
    plain, graphed = (Run(full_stack(), on_device(random_tree(0))).train([0]) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.opt.step(loss=loss, lr=lr)
    # Another parameter makes for another program, which must not take the graph's tables with it.
    for run in (plain, graphed):
        run.opt.add_param_group({"params": [("late", torch.zeros(0, device=DEVICE, requires_grad=True))]})
        run.opt.explain()
    for seed in range(1, 4):
        lr.mul_(0.5)
        for name, grad in random_tree(seed).items():
            graphed.params[name].grad.copy_(grad)
        graph.replay()
        plain.step(random_tree(seed), loss=loss, lr=lr)
    assert_same_bits(graphed.snapshot(), plain.snapshot())


@pytest.mark.parametrize("last", [gx.chain(), gx.stochastic_round()], ids=["kahan", "stochastic"])
def test_8_bit_state_matches_eager(last):
    tx = gx.chain(gx.mask_zero_grads(), gx.adamw(0.01, state_dtype=torch.int8), last)
    shapes = {"even": (64, 64)} | ({} if last._items else {"ragged": (56, 75)})
    assert "with Triton" in assert_agrees_with_eager(tx, shapes, torch.bfloat16, DEVICE)


@pytest.mark.parametrize("shape", [exhaustive((3, 25, 70)), exhaustive((66_001,)), exhaustive((600, 8))], ids=str)
def test_8_bit_state_matches_eager_in_other_loops(shape):
    tx = gx.adafactor(0.01, beta1=0.9, state_dtype=torch.int8)
    assert "with Triton" in assert_agrees_with_eager(tx, {"p": shape}, device=DEVICE)


def test_sparse_rows_inside_backward_match_a_dense_step():
    tx, runs = gx.chain(gx.record("grad"), gx.mask_zero_grads(), gx.adamw(0.01)), []
    for is_lean in (False, True):
        runs.append(run := Run(tx, on_device(random_tree(0, shapes={"p": (200, 8)})), is_lean, in_backward=is_lean))
        for step in range(3):
            run.opt.zero_grad()
            rows = torch.tensor([step, 7, 7], device=DEVICE)
            torch.nn.functional.embedding(rows, run.params["p"], sparse=is_lean).square().sum().backward()
            run.opt.step()
    assert_agree(*runs)
    assert "Sparse rows" in runs[1].opt.explain()


@pytest.mark.parametrize("name", ["adam_atan2", "add_noise", "prodigy", *map(on_a_gpu_or_exhaustive, NEWER)])
def test_rule_of_the_catalogue_matches_eager_also_when_fused(name):
    tx = gx.lookahead(gx.lars(0.1), 2) if name == "lookahead" else getattr(gx, name)()
    params = random_tree(0, shapes={"aligned": (8, 16), "ragged": (35,)})
    eager, fast = pair(tx, params)
    assert_agree(eager.train(range(3)), fast.train(range(3)), 1e-4)
    params = on_device(params)
    assert_close(*(each(tx.init(params), params, params) for each in (gx.fuse(tx), tx)))
