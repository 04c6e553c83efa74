"""Users' codecs that see one block at a time."""

import math
import pickle

import pytest
import torch

import gradtx as gx
from gradtx.compiler.ir.nodes import FLOAT8
from gradtx.testing import check_transform
from tests.support.runs import Run, assert_close, assert_same_bits, exhaustive, random_tree, saved_and_loaded
from tests.support.user_rules import absmax, in_absmax_blocks, with_codec

SHAPES = {"even": (3, 64), "ragged": (5, 3, 15), "vector": (70,), "gain": (), "empty": (0, 3)}
DTYPES = [torch.int8, torch.float8_e4m3fn]


@pytest.fixture(params=["eager", "planned", "C++", exhaustive("Triton")])
def compile(request, monkeypatch):
    if request.param == "planned":
        request.getfixturevalue("planned")
    if request.param == "Triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("GRADTX_BACKEND", "triton")
    return request.param != "eager"


def copying(codec):
    """Its state is the last gradient, and its update the one before."""
    tx = gx.per_tensor("copy", lambda state, grad, param: (state["last"], {"last": grad}), lambda p: {"last": 0 * p})
    return with_codec(tx, codec)


def block_by_block(function, tensor, size):
    rows = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
    return torch.stack([torch.cat([function(block) for block in row.split(size)]) for row in rows]).view(tensor.shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_absmax_is_fused_and_gives_what_a_loop_over_its_blocks_gives(dtype, compile):
    def round_trip(block):
        codes, extras = codec.encode(block)
        return codec.decode(codes, **extras)

    codec, grads = absmax(dtype, block=None), random_tree(1, shapes=SHAPES)
    run = Run(copying(absmax(dtype)), random_tree(0, shapes=SHAPES, scale=0.0), compile).step(grads).step(grads)
    for name in ("even", "ragged", "vector"):
        assert_close(run.params[name], block_by_block(round_trip, grads[name], 32), rtol=1e-6, atol=0)
    state = run.snapshot()["state"]
    assert [state[name]["last_scale"].shape for name in ("even", "ragged", "vector")] == [(3, 2), (5, 2), (3,)]
    assert (state["even"]["last"].dtype, state["gain"]["last"].dtype) == (dtype, torch.float32)
    assert ("Every stage is fused" in run.opt.explain()) == compile
    assert "Pass 2" not in run.opt.explain()


STATISTICS = {
    "max": lambda block: block.max(),
    "min": lambda block: block.amin(0, keepdim=True),
    "mean": lambda block: block.mean(),
    "norm": lambda block: block.norm(),
    "variance": lambda block: block.var(correction=0),
    "any": lambda block: (block > 1).any(),
    "narrow": lambda block: block.abs().amax().half(),
    "constant": lambda block: torch.full_like(block.sum(), 2.0),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_statistic_is_the_blocks(dtype, compile):
    def encode(block):
        return block.half(), {name: function(block) for name, function in STATISTICS.items()}

    grad = torch.randn(3, 21, dtype=dtype) - 1
    grad[0, 3], grad[1, 9] = math.nan, -math.inf
    run = Run(copying(gx.Codec(encode, lambda stored, **_: stored, block=8)), torch.zeros_like(grad), compile).step(
        grad
    )
    for name, function in STATISTICS.items():
        expected = torch.stack([function(block).reshape(()) for row in grad for block in row.split(8)]).view(3, 3)
        assert_close(run.snapshot()["state"]["p"][f"last_{name}"], expected)
    assert ("Every stage is fused" in run.opt.explain()) == compile


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("dtype", [*FLOAT8, torch.uint8], ids=str)
def test_byte_formats_convert_as_in_torch(dtype, compile):
    every = torch.arange(256).to(torch.uint8).view(dtype).float()
    values = every
    if dtype.is_floating_point:
        ties = (every[1:] + every[:-1]) / 2
        beyond = torch.tensor([1e-9, 1e9, math.inf]) * torch.tensor([[1], [-1]])
        values = torch.cat([every, ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties), every * 1.07, *beyond])
    tx = copying(gx.Codec(lambda value: value.to(dtype), lambda stored: stored.float()))
    run = Run(tx, torch.zeros_like(values), compile).step(values)
    assert_close(run.snapshot()["state"]["p"]["last"].float(), values.to(dtype).float(), rtol=0, atol=0)
    assert_close(run.step(values).p, values.to(dtype).float(), rtol=0, atol=0)
    assert ("Every stage is fused" in run.opt.explain()) == compile


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_skip_and_a_closed_block_keep_their_bits_and_a_resume_is_exact(dtype, compile):
    tx = gx.chain(gx.skip_nonfinite(), gx.mask_zero_grads(), in_absmax_blocks(gx.lion(0.01), dtype))
    run = Run(tx, random_tree(0, torch.bfloat16, {"w": (4, 70)}), compile).train(range(2))
    before, grad = run.snapshot(), torch.randn(4, 70)
    assert_same_bits(run.step({"w": grad * math.nan}).snapshot(), before)
    grad[:, :40] = 0
    old, new = before["state"]["w"], run.step({"w": grad}).snapshot()["state"]["w"]
    assert_same_bits(*([each["exp_avg"][:, :32], each["exp_avg_scale"][:, 0]] for each in (old, new)))
    assert not torch.equal(old["exp_avg_scale"][:, 1], new["exp_avg_scale"][:, 1])
    resumed = Run(pickle.loads(pickle.dumps(tx)), run.params, compile)
    resumed.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    assert_same_bits(resumed.train([5]).snapshot(), run.train([5]).snapshot())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_obeys_the_laws(dtype, planned):
    check_transform(in_absmax_blocks(gx.trace(), dtype, 4), waive="narrow_state", max_examples=8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sparse_rows_take_their_blocks_along(dtype, planned):
    weights = []
    for sparse in (True, False):
        table = torch.nn.Embedding.from_pretrained(torch.ones(200, 40), freeze=False, sparse=sparse)
        opt = gx.Optimizer(
            table.parameters(), gx.chain(gx.mask_zero_grads(), in_absmax_blocks(gx.sgd(0.1, 0.9), dtype))
        )
        for rows in ([3, 7], [7, 150]):
            opt.zero_grad()
            (table(torch.tensor(rows)) * torch.arange(1, 41)).sum().backward()
            opt.step()
        assert ("Sparse rows" in opt.explain()) == sparse
        weights.append(table.weight)
    assert_same_bits(*weights)


@pytest.mark.parametrize("block", [1, 48, 5000])
def test_a_block_of_any_size_is_fused(block):
    params = random_tree(0, shapes={"rows": (2, 6000), "vector": (40_000,)})
    fast, plain = (Run(copying(absmax(torch.int8, block)), params, each).train(range(2)) for each in (True, False))
    assert_close(fast.snapshot(), plain.snapshot())
    assert "Every stage is fused" in fast.opt.explain()


@pytest.mark.parametrize(
    ("tx", "cause"),
    [
        (gx.chain(copying(absmax(torch.int8, 8)), copying(absmax(torch.int8, 12))), "blocks of one size"),
        (copying(gx.Codec(lambda block: block.cumsum(0), lambda stored: stored, block=8)), "codec with blocks.*cumsum"),
        (copying(gx.Codec(lambda block: block * len(block), lambda stored: stored, block=8)), "a block's length"),
    ],
    ids=["two_sizes", "operation", "length"],
)
def test_what_kernels_cannot_do_is_named_and_still_right(tx, cause):
    params = random_tree(0, shapes={"w": (3, 30)})
    with pytest.warns(RuntimeWarning, match=cause):
        fast = Run(tx, params, None).train(range(3))
    assert_close(fast.snapshot(), Run(tx, params, False).train(range(3)).snapshot())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: absmax(torch.int8, 0), "block must be a whole number"),
        (lambda: absmax(torch.int8, 10**6), "limit"),
        (lambda: gx.Codec(abs, abs, wider=torch.bfloat16), "wider a Codec"),
        (lambda: copying(gx.Codec(lambda x: (x, {"all": x}), abs, block=4)).init(torch.ones(8)), "'all' must be one"),
        (lambda: copying(gx.Codec(lambda x: x[:2], abs, block=4)).init(torch.ones(8)), "keep the shape"),
    ],
)
def test_misuse_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_codec_chooses_its_parameters_and_a_wider_one():
    half = gx.Codec(torch.Tensor.half, torch.Tensor.float)
    codec = gx.Codec(lambda x: x.to(torch.int8), torch.Tensor.float, suits=lambda shape: len(shape) > 1, wider=half)
    state = with_codec(gx.scale_by_ademamix(), codec).init({"matrix": torch.ones(2, 2), "vector": torch.ones(2)})
    matrix, vector = state["scale_by_ademamix"]["params"].values()
    assert [each.dtype for each in (matrix["exp_avg"], matrix["exp_avg_slow"], vector["exp_avg"])] == [
        torch.int8,
        torch.float16,
        torch.float32,
    ]
