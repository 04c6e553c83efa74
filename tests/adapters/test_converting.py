"""Checkpoints that go on in another dtype, and the true weights of 16-bit parameters."""

import itertools
import json
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import gradtx as gx
from tests.support.runs import Run, assert_close, assert_same_bits, random_tree, saved_and_loaded
from tests.support.user_rules import in_absmax_blocks, in_scaled_int16, with_codec

SHAPES = {"w": (64, 70), "b": (5,)}
DTYPES = [None, torch.bfloat16, torch.int8]


def run_in(state_dtype, params=None, dtype=torch.float32):
    tx = gx.chain(gx.with_state_dtype(gx.trace(0.5), state_dtype), gx.adamw(0.01, state_dtype=state_dtype))
    return Run(tx, params or random_tree(0, dtype, SHAPES), compile=False)


def assert_goes_on_alike(first, second):
    starts = [run.opt.float32_weights()["w"] for run in (first, second)]
    assert_close(*starts, rtol=1e-4)
    ends = [run.train(range(5, 8)).opt.float32_weights()["w"] for run in (first, second)]
    assert (ends[0] - ends[1]).norm() < 0.05 * (ends[0] - starts[0]).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("saved", "loaded"), [(a, b) for a in DTYPES for b in DTYPES if a != b], ids=str)
def test_state_is_converted_only_on_request(saved, loaded, dtype):
    first = run_in(saved, dtype=dtype).train(range(5))
    second, checkpoint = run_in(loaded, first.params), saved_and_loaded(first.opt.state_dict())
    before = second.snapshot()
    with pytest.raises(ValueError, match="convert_dtypes=True"):
        second.opt.load_state_dict(checkpoint)
    assert_same_bits(second.snapshot(), before)
    second.opt.load_state_dict(checkpoint, convert_dtypes=True)
    assert_goes_on_alike(first, second)


@pytest.mark.parametrize(
    "tx", [*(gx.adamw(state_dtype=dtype) for dtype in DTYPES), in_scaled_int16(gx.sgd(0.1, 0.9))], ids=range(4)
)
def test_asking_changes_nothing_if_the_dtypes_are_the_same(tx):
    first = Run(tx, random_tree(0, torch.bfloat16, SHAPES), compile=False).train(range(3))
    second = Run(tx, first.params, compile=False)
    second.opt.load_state_dict(first.opt.state_dict(), convert_dtypes=True)
    assert_same_bits(second.snapshot(), first.snapshot())


def test_torchs_adamw_goes_on_in_8_bits_on_request():
    first = Run(gx.adamw(), random_tree(0, shapes=SHAPES), compile=False)
    theirs = torch.optim.AdamW(first.params.items(), 0.01)
    for seed in range(5):
        for name, grad in random_tree(seed, shapes=SHAPES).items():
            first.params[name].grad = grad.to(first.params[name])
        theirs.step()
    first.opt.load_state_dict(theirs.state_dict())
    second = Run(gx.adamw(state_dtype=torch.int8), first.params, compile=False)
    with pytest.raises(ValueError, match="convert_dtypes=True"):
        second.opt.load_state_dict(theirs.state_dict())
    second.opt.load_state_dict(theirs.state_dict(), convert_dtypes=True)
    assert_goes_on_alike(first, second)


def test_a_run_in_float32_goes_on_in_few_bits_and_back():
    def moved(run, state_dtype, dtype):
        other = run_in(state_dtype, dtype=dtype)
        other.opt.load_state_dict(run.opt.state_dict(), convert_dtypes=True)
        other.opt.load_float32_weights(run.opt.float32_weights())
        return other

    wide = run_in(None).train(range(5))
    narrow = moved(wide, torch.int8, torch.bfloat16)
    assert narrow.opt.state[narrow.params["w"]]["low_bits"].dtype == torch.int8
    assert_goes_on_alike(wide, moved(narrow, None, torch.float32))


@pytest.mark.parametrize("dtypes", [(None, torch.int8), (torch.int8, None)], ids=str)
def test_a_checkpoint_with_evaluation_weights_keeps_its_true_training_weights(dtypes):
    saved, loaded = (gx.chain(gx.adamw(0.1, state_dtype=dtype), gx.average_weights(0.9)) for dtype in dtypes)
    first = Run(saved, random_tree(0, torch.bfloat16, SHAPES), compile=False).train(range(1, 6))
    expected = first.opt.float32_weights()
    first.opt.eval()
    second = Run(loaded, first.params, compile=False)
    second.opt.load_state_dict(first.opt.state_dict(), convert_dtypes=True)
    second.opt.train()
    assert_close(second.opt.float32_weights(), expected, rtol=2**-15, atol=1e-9)


@pytest.mark.parametrize("damage", [lambda state: state.pop("exp_avg_scale"), lambda state: state.update(exp_avg=3)])
def test_a_damaged_checkpoint_is_refused_when_converting(damage):
    checkpoint = run_in(torch.int8).train([0]).opt.state_dict()
    damage(checkpoint["state"][0])
    with pytest.raises(ValueError, match=r"cannot be loaded: (exp_avg_scale of 'w' is None|it was saved with 3)"):
        run_in(None).opt.load_state_dict(checkpoint, convert_dtypes=True)


def test_codes_that_a_distributed_checkpoint_has_cast_are_noticed(tmp_path):
    wide = run_in(None)
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        dcp.save(run_in(torch.int8).train([0]).opt.state_dict(), checkpoint_id=tmp_path)
        dcp.load(checkpoint := wide.opt.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="saved with 3 entries in int8, but now has 0"):
        wide.opt.load_state_dict(checkpoint)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("state_dtype", DTYPES, ids=str)
def test_true_weights_come_back_with_eight_more_bits(state_dtype, dtype):
    run, weights = run_in(state_dtype, dtype=dtype), random_tree(1, shapes=SHAPES)
    run.opt.load_float32_weights(weights | {"a buffer": torch.zeros(1)})
    assert_same_bits(run.params, {name: weight.to(dtype) for name, weight in weights.items()})
    assert_close(run.opt.float32_weights(), weights, rtol=torch.finfo(dtype).eps / 256, atol=1e-9)


@pytest.mark.parametrize(
    ("b", "complaint"), [({}, r"lack \['b'\]"), ({"b": torch.zeros(6)}, "shape"), ({"b": torch.arange(5)}, "floating")]
)
def test_bad_weights_are_refused_before_any_is_written(b, complaint):
    run = run_in(torch.int8, dtype=torch.bfloat16).train([1])
    before = run.snapshot()
    with pytest.raises(ValueError, match=complaint):
        run.opt.load_float32_weights({"w": torch.zeros(64, 70)} | b)
    assert_same_bits(run.snapshot(), before)


def without_list(checkpoint):
    """As the first release wrote it."""
    header = checkpoint["param_groups"][0]["gradtx"]
    description = json.loads(header["chain"])
    header["chain"] = json.dumps({key: each for key, each in description.items() if key not in ("encoded", "rounding")})
    return checkpoint


def half_and_scale(value):
    return (value / (scale := value.abs().amax().clamp(min=1e-9))).half(), {"scale": scale}


SGD = gx.sgd(0.1, 0.9)
USERS = {
    "int16": in_scaled_int16(SGD),
    "half": with_codec(SGD, gx.Codec(half_and_scale, lambda stored, *, scale: stored * scale)),
    "like_ours": in_absmax_blocks(SGD, torch.int8, 64),
    "float8": in_absmax_blocks(SGD, torch.float8_e4m3fn),
    "roots": with_codec(SGD, gx.Codec(lambda x: x.abs().sqrt().copysign(x), lambda stored: stored * stored.abs())),
}


@pytest.mark.parametrize("state_dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "edit"), [*((name, dict) for name in USERS), ("int16", without_list), ("half", without_list)]
)
def test_a_users_codes_are_never_read_as_numbers_or_as_ours(name, edit, state_dtype):
    first = Run(USERS[name], torch.zeros(64, 64), False).train([1])
    second, checkpoint = Run(gx.with_state_dtype(SGD, state_dtype), first.p, False), edit(first.opt.state_dict())
    for options in ({}, {"convert_dtypes": True}):
        with pytest.raises(ValueError, match="which no codec of this chain makes"):
            second.opt.load_state_dict(checkpoint, **options)
    assert "p: momentum_buffer" in second.opt.load_state_dict(checkpoint, strict=False).dropped
    assert not second.opt.state[second.params["p"]]["momentum_buffer"].any()


@pytest.mark.parametrize("edit", [dict, without_list])
@pytest.mark.parametrize("state_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["like_ours", "float8"])
def test_our_codes_go_on_in_a_users_codec(name, state_dtype, edit):
    first = Run(gx.with_state_dtype(SGD, state_dtype), {"w": torch.zeros(64, 64)}, False).train(range(5))
    second = Run(USERS[name], first.params, False)
    second.opt.load_state_dict(edit(first.opt.state_dict()), convert_dtypes=True)
    assert_goes_on_alike(first, second)


def test_a_plain_cast_is_read_though_the_chain_lacks_its_codec():
    first = Run(with_codec(SGD, gx.Codec(torch.Tensor.half, torch.Tensor.float)), {"w": torch.zeros(9)}, False).train(
        [1]
    )
    second = Run(SGD, first.params, False)
    second.opt.load_state_dict(first.opt.state_dict(), convert_dtypes=True)
    assert_goes_on_alike(first, second)


def test_a_users_codes_that_a_distributed_checkpoint_has_cast_are_noticed(tmp_path):
    wide = Run(SGD, torch.zeros(8), False)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(Run(USERS["int16"], torch.zeros(8), False).train([0]).opt.state_dict(), checkpoint_id=tmp_path)
        dcp.load(checkpoint := wide.opt.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="saved with 1 entries in int16, but now has 0"):
        wide.opt.load_state_dict(checkpoint, strict=False)


def test_a_pure_state_of_16_bit_weights_loads_under_8_bit_state():
    run = run_in(torch.int8, dtype=torch.bfloat16).train(range(2))
    moments = run.snapshot()["state"]["w"]["exp_avg"]
    with pytest.warns(UserWarning, match="kahan"):
        run.opt.load_pure_state(run.opt.pure_state())
    assert_same_bits(run.snapshot()["state"]["w"]["exp_avg"], moments)


@pytest.mark.parametrize("state_dtype", DTYPES, ids=str)
def test_the_only_large_parameter_may_have_lost_its_state(state_dtype):
    checkpoint = run_in(state_dtype).train([0]).opt.state_dict()
    del checkpoint["state"][0]
    with pytest.warns(UserWarning, match=r"\['w'\] had state"):
        run_in(state_dtype).opt.load_state_dict(checkpoint)


@pytest.mark.parametrize("edit", [dict, without_list])
@pytest.mark.parametrize("dtypes", list(itertools.product([torch.float32, torch.bfloat16], repeat=2)), ids=str)
@pytest.mark.parametrize("name", ["compensation", "low_bits", "rounding_step", "times_rounded"])
def test_a_users_entry_with_one_of_our_names_is_kept(name, dtypes, edit):
    tx = gx.per_tensor("own", lambda s, g, p: (g, {name: g}), lambda param: {name: torch.zeros_like(param)})
    first, second = (Run(tx, [1.0], False, dtype) for dtype in dtypes)
    second.opt.load_state_dict(edit(first.step([2.0]).opt.state_dict()), convert_dtypes=True)
    state = second.snapshot()["state"]["p"]
    assert state.pop(f"own.{name}" if f"own.{name}" in state else name) == 2
    assert not any(state.values())


def test_released_checkpoint_in_which_a_gain_had_muon_goes_on_with_a_warning():
    layers = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4, bias=False)), torch.nn.Linear(4, 2)
    model = torch.nn.Sequential(*layers)
    labels = {"1.weight": "adamw", "1.bias": "adamw_no_decay"}
    branches = {"muon": gx.muon(), "adamw": gx.adamw(), "adamw_no_decay": gx.adamw()}
    old = gx.Optimizer(
        model.named_parameters(), gx.partition(branches, by=lambda name, _: labels.get(name, "muon")), compile=False
    )
    model(torch.ones(4)).sum().backward()
    old.step()
    new = gx.Optimizer(model.named_parameters(), gx.muon_with_adamw(model, verbose=False))
    with pytest.warns(UserWarning, match="Muon's state for.*original0"):
        new.load_state_dict(without_list(old.state_dict()))
    for param in (model[0].parametrizations.weight.original1, model[1].weight):
        assert_same_bits(new.state[param], old.state[param])
