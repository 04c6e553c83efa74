"""State in 4 bits, two codes to a byte."""

import math
import pickle

import pytest
import torch

import gradtx as gx
from gradtx.compiler.backends import torch_tiles
from gradtx.core.blocks import packed, unpacked
from gradtx.transforms.formats import INT4
from tests.core import test_block_codecs
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree, saved_and_loaded

SHAPES = {"even": (32, 128), "odd": (61, 77), "conv": (160, 3, 3, 3), "small": (5, 3)}
SMALL = {"even": (3, 64), "odd": (5, 3, 15), "vector": (71,), "shorter": (69,), "one": (1,), "empty": (0, 3)}
compile, copying = test_block_codecs.compile, test_block_codecs.copying  # That fixture has every back end.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def whole_numbers(block=8):
    return gx.Codec(lambda block: block.clamp(-8, 7).to(torch.int8), lambda codes: codes.float(), block, packs=True)


def codes_for(seed):
    return {name: (3 * each).round().clamp(-8, 7) for name, each in random_tree(seed, shapes=SMALL).items()}


def test_the_first_code_of_a_pair_is_in_the_low_bits_and_each_row_starts_a_byte():
    codes = torch.tensor([[1, 2, -1], [-8, 7, 3]], dtype=torch.int8)
    assert packed(codes).tolist() == [[0x21, 0x0F], [0x78, 0x03]]
    assert torch.equal(unpacked(packed(codes), codes), codes)


def test_every_back_end_packs_a_users_codes_alike(compile):
    run = Run(copying(whole_numbers()), random_tree(0, shapes=SMALL, scale=0.0), compile)
    state = run.step(codes_for(1)).step(codes_for(2)).snapshot()["state"]
    assert_close(run.params, codes_for(1), rtol=0, atol=0)
    assert_same_bits(state, {name: {"last": packed(each.to(torch.int8))} for name, each in codes_for(2).items()})
    assert ("Every stage is fused" in run.opt.explain()) == compile


def test_slices_of_a_long_vector_keep_their_pairs(planned, monkeypatch):
    monkeypatch.setattr(torch_tiles, "SLICE", 24)
    run = Run(copying(whole_numbers()), random_tree(0, shapes=SMALL, scale=0.0))
    assert_close(run.step(codes_for(1)).step(codes_for(2)).params, codes_for(1), rtol=0, atol=0)


def test_a_masked_element_keeps_its_half_of_the_byte(compile):
    run = Run(gx.chain(gx.mask_zero_grads(), copying(whole_numbers())), [0.0] * 5, compile)
    state = run.step([1.0, 2, 3, 4, 5]).step([-1.0, 0, 0, -4, 0]).snapshot()["state"]["p"]
    assert unpacked(state["last"], run.p).tolist() == [-1, 2, 3, -4, 5]


def test_sums_along_any_axis_read_packed_codes(compile):
    def update(state, grad, param):
        last = state["last"]
        return last.sum(-1, keepdim=True) + 100 * last.sum(0), {"last": grad}

    tx = gx.per_tensor("sums", update, lambda param: {"last": 0 * param})
    tx = gx.map_stages(tx, lambda stage: stage.replace(codec=whole_numbers()))
    codes = codes_for(1)["odd"]
    assert_close(
        Run(tx, 0 * codes, compile).step(codes).step(codes).p, codes.sum(-1, keepdim=True) + 100 * codes.sum(0)
    )


def test_adamw_is_fused_and_follows_the_interpreter(compile):
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.01, state_dtype=torch.int4))
    got, expected = (Run(tx, random_tree(0, shapes=SHAPES), each).train([1, 2, 3]) for each in (compile, False))
    for name, param in got.params.items():  # A last bit can tip a code.
        assert (param - expected.params[name]).abs().gt(1e-6).float().mean() < 0.002
    assert ("Every stage is fused" in got.opt.explain()) == compile


@pytest.mark.parametrize("shape", [(768, 768), (1001, 777), (256, 64, 3, 3), (1 << 20,)])
def test_adamws_state_takes_under_1_14_bytes_for_each_parameter(shape):
    param = torch.empty(shape, device="meta", requires_grad=True)
    state = gx.Optimizer([param], gx.adamw(), state_dtype="int4").state[param]
    assert 1 < sum(each.nbytes for each in state.values()) / param.numel() < 1.14


@pytest.mark.parametrize("noise", [0, 65535])
def test_a_second_moment_never_rounds_to_zero_and_gets_its_codes_back(noise):
    values = torch.logspace(-30, 30, 6400)[torch.randperm(6400)] * (torch.arange(6400) % 7 > 0)
    values[0] = -0.0
    codes, extras = INT4.encode(values, noise=torch.tensor(noise))
    decoded = INT4.decode(codes, **extras)
    assert torch.equal(decoded.sign(), values.sign())
    assert_same_bits(INT4.encode(decoded, noise=torch.tensor(65535 - noise)), (codes, extras))


def test_momentum_is_right_on_average_however_small():
    values, noise = torch.randn(64) ** 3, torch.arange(0, 65536, 64)[:, None].expand(-1, 64)
    codes, extras = INT4.encode(values.expand(1024, 64), noise=noise)
    assert (int(codes.min()), int(codes.max())) in [(low, high) for low in range(-7, 0) for high in range(1, 8)]
    assert_close(INT4.decode(codes, **extras).mean(0), values, atol=3e-4 * float(values.abs().max()))


def own_adam(name="first"):
    """Its decay rate comes from a count in the shared state, and is negative for a count under 1."""

    @gx.once(offers=["count"])
    def count(state):
        return gx.Output(state={"count": state["count"] + 1}, values={"count": state["count"] + 1})

    def update(state, grad, param, *, count, beta):
        first, second = beta * state[name] + (1 - beta) * grad, state["second"].lerp(grad**2, (1 / count).float())
        return -0.01 * first / (second.sqrt() + 1e-8), {name: first, "second": second}

    def init(param):
        return {name: 0 * param, "second": 0 * param}

    return gx.stage("own", count, update, init=init, init_shared=lambda zero: {"count": zero}, beta=0.9)


@pytest.mark.parametrize(
    "tx", [gx.sgd(0.01, 0.9), gx.adamw(0.01, weight_decay=0.0), own_adam()], ids=["sgd", "adamw", "own"]
)
def test_an_idle_weight_comes_to_rest_beside_gradients_of_one_sign(tx, compile):
    run = Run(tx, torch.zeros(64, 64), compile, state_dtype=torch.int4).step(torch.ones(64, 64))
    grad, moves = torch.zeros(64, 64).index_fill_(1, torch.tensor([0]), 1.0), []
    for _ in range(30):
        before = run.p.clone()
        moves.append((run.step(grad).p - before)[:, 1:].abs().mean())
    assert moves[-1] < 0.1 * moves[0]


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (gx.adan(), {"exp_avg", "exp_avg_diff", "last_grad"}),
        (gx.sgd(0.1, momentum=0.0), {"momentum_buffer"}),
        (gx.adabelief(), {"exp_avg"}),
        (gx.yogi(), {"exp_avg"}),
        (gx.sophia(), {"exp_avg"}),
        (gx.soap(), {"exp_avg"}),
        (gx.galore(), {"exp_avg"}),
        (gx.adagrad(), set()),
        (own_adam("any_name"), {"any_name"}),
    ],
)
def test_only_entries_that_follow_the_gradients_sign_may_round_to_zero(tx, expected):
    with torch.device("meta"):
        param, stages = (
            torch.empty(300, 400),
            [each.stage for each in gx.with_state_dtype(tx, torch.int4)._resolved.stages],
        )
        specs = [stage.describe(param, stage.initial_entries("p", param), "p") for stage in stages]
    assert {name for each in specs for name, spec in each.items() if spec.is_signed} == expected


def test_a_long_window_of_accumulate_keeps_its_mean(planned):
    run = Run(gx.chain(gx.accumulate(32), gx.scale_by_lr(1.0)), torch.zeros(64, 64), state_dtype=torch.int4)
    grads = torch.randn(32, 64, 64, generator=torch.Generator().manual_seed(0))
    for grad in grads:
        run.step(grad)
    assert (run.p.cpu() + grads.mean(0)).norm() < 0.06 * grads.mean(0).norm()


@pytest.mark.parametrize("saved_as", [None, torch.int4, torch.int8], ids=str)
@pytest.mark.parametrize("loaded_as", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tx", [gx.adamw(amsgrad=True), gx.rmsprop(centered=True)], ids=["amsgrad", "centered"])
def test_entries_that_were_kept_wider_convert_too(tx, saved_as, loaded_as):
    run = Run(tx, random_tree(0, shapes=SHAPES), False, state_dtype=saved_as).train([1, 2])
    wide = Run(tx, run.params, False, state_dtype=loaded_as)
    wide.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()), convert_dtypes=True)
    assert_close(wide.train([3]).params, run.train([3]).params, atol=1e-4)


def test_a_slow_average_keeps_moving(planned):
    def update(state, grad, param):
        return state["mean"], {"mean": state["mean"].lerp(grad, 0.01)}

    tx = gx.with_state_dtype(gx.per_tensor("mean", update, lambda param: {"mean": param.clone()}), torch.int4)
    run, grad = Run(tx, torch.ones(64, 64)), torch.full((64, 64), 0.3).index_fill_(1, torch.tensor([0]), 1.0)
    for _ in range(100):
        before = run.p.clone()
        run.step(grad)
    assert (run.p - before)[:, 1:].mean().item() == pytest.approx(0.3 + 0.7 * 0.99**99, rel=0.05)


def test_entries_that_need_more_bits_stay_wider():
    tx = gx.chain(gx.adamw(amsgrad=True), gx.kahan())
    run = Run(tx, torch.ones(64, 64), dtype=torch.bfloat16, state_dtype=torch.int4)
    dtypes = {key: each.dtype for key, each in run.snapshot()["state"]["p"].items()}
    assert (dtypes["exp_avg"], dtypes["max_exp_avg_sq"], dtypes["low_bits"]) == (torch.int8, torch.bfloat16, torch.int8)


CHAINS = {
    "adamw": gx.chain(gx.mask_zero_grads(), gx.adamw(0.01)),
    "galore": gx.galore(0.01, 65, 2),
    "lookahead": gx.lookahead(gx.lion(0.01), 2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_resume_is_exact(name, planned):
    def made(params):
        return Run(CHAINS[name], params, state_dtype="int4")

    run = made(random_tree(0, torch.bfloat16, {"odd": (67, 77), "wide": (66, 128)})).train([1, 2])
    assert any(each.dtype == torch.uint8 for each in run.snapshot()["state"]["odd"].values())
    resumed = made(run.params)
    resumed.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    assert_same_bits(resumed.train([3, 4]).snapshot(), run.train([3, 4]).snapshot())


@pytest.mark.parametrize("other", [None, torch.bfloat16, torch.int8], ids=str)
def test_a_run_changes_to_4_bits_and_back(other, planned):
    def converted(run, state_dtype):
        new, saved = Run(gx.adamw(0.01), run.params, state_dtype=state_dtype), saved_and_loaded(run.opt.state_dict())
        with pytest.raises(ValueError, match=r"torch\.int4"):
            new.opt.load_state_dict(saved)
        new.opt.load_state_dict(saved, convert_dtypes=True)
        return new

    def next_move(run):
        before = run.snapshot()["params"]
        return torch.cat([(param - before[name]).flatten() for name, param in run.train([4]).params.items()])

    first = Run(gx.adamw(0.01), random_tree(0, shapes=SHAPES), state_dtype=other).train([1, 2, 3])
    narrow = converted(first, torch.int4)
    back = converted(narrow, other)
    expected, four_bits, wide_again = map(next_move, (first, narrow, back))
    assert (four_bits - expected).norm() < 0.2 * expected.norm()
    assert (wide_again - four_bits).norm() < 0.03 * expected.norm()


def test_numbers_that_the_user_puts_in_the_state_are_encoded(planned):
    run = Run(gx.sgd(1.0, 0.5, state_dtype=torch.int4), torch.zeros(61, 77)).step(torch.zeros(61, 77))
    run.opt.state[run.params["p"]]["momentum_buffer"] = torch.full((61, 77), 2.0)
    assert_close(run.step(torch.zeros(61, 77)).p, torch.full((61, 77), -1.0))


def test_sparse_rows_equal_dense_ones(planned):
    def stepped(layout):
        run = Run(gx.chain(gx.mask_zero_grads(), gx.adamw(0.1, state_dtype=torch.int4)), torch.ones(200, 33))
        for seed in (1, 2):
            grad = random_tree(seed, shapes={"p": (200, 33)})["p"] * (torch.arange(200) % 50 <= seed)[:, None]
            run.params["p"].grad = layout(grad.to(run.p.device))
            run.opt.step()
        return run

    sparse = stepped(lambda grad: grad.to_sparse(1))
    assert "Sparse rows" in sparse.opt.explain()
    assert_same_bits(sparse.snapshot(), stepped(lambda grad: grad).snapshot())


def test_the_pure_call_and_a_pickled_chain_agree_with_fuse(planned):
    tx, params = gx.adamw(0.01, state_dtype=torch.int4), random_tree(0, shapes=SHAPES)
    results = []
    for each in (tx, gx.fuse(tx), pickle.loads(pickle.dumps(tx))):
        _, state = each(each.init(params), random_tree(1, shapes=SHAPES), params)
        results.append(each(state, random_tree(2, shapes=SHAPES), params)[0])
    assert_close(results[1:], results[:1] * 2)


def test_a_nan_does_not_become_a_number():
    codes, extras = INT4.encode(torch.tensor([1.0, math.nan]), noise=None)
    assert not INT4.decode(codes, **extras)[1].isfinite()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: whole_numbers(7), "even block"),
        (lambda: whole_numbers(None), "even block"),
        (lambda: gx.Codec(lambda block: (15 * block).to(torch.int8), torch.Tensor.float, 8, packs=True), "-8 to 7"),
        (lambda: gx.Codec(lambda block: block.half(), torch.Tensor.float, 8, packs=True), "int8 codes"),
        (lambda: gx.Codec(torch.Tensor.half, torch.Tensor.float, wider=INT4), "at least 8 bits"),
    ],
)
def test_a_codec_that_cannot_be_packed_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
