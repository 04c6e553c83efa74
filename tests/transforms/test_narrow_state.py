"""Rules keep their size with few bits of state, and rounding does no harm between tensors or to a rule's input."""

import pytest
import torch

import gradtx as gx
from gradtx.testing import LAWS, Example, LawViolation, check_transform
from tests.support.catalogue import OPTIMIZERS
from tests.support.runs import Run, assert_close, assert_same_bits, exhaustive, mostly_exhaustive, random_tree
from tests.support.user_rules import in_scaled_int16

MATRIX = Example({"weight": torch.ones(2, 2)}, [{"weight": torch.ones(2, 2)}])
# These keep the same state as one of the others, and take longest.
ALIKE = ("adam", "normuon", "shampoo", "schedule_free_radam", "lars", "stable_adamw")
CHAINS = {name: each for name, each in OPTIMIZERS.items() if name not in ALIKE} | {
    "amsgrad": lambda: gx.adamw(amsgrad=True),
    "centered": lambda: gx.rmsprop(1e-3, centered=True, momentum=0.9),
    "adafactor_momentum": lambda: gx.adafactor(beta1=0.9),
    "lookahead": lambda: gx.lookahead(gx.adamw()),
}


@pytest.mark.parametrize("name", mostly_exhaustive(CHAINS, "adamw"))
def test_optimizer_keeps_its_size_with_narrow_state(name):
    LAWS["narrow_state"](CHAINS[name](), MATRIX)


@pytest.mark.exhaustive
def test_law_names_the_cure_for_a_users_rule_and_the_cure_works():
    def update(state, grad, param):
        mean, square = state["mean"].lerp(grad, 0.01), state["square"].lerp(grad * grad, 0.01)
        return grad / ((square - mean * mean).abs().sqrt() + 1e-12), {"mean": mean, "square": square}

    def variance(**options):
        return gx.per_tensor("variance", update, lambda p: {"mean": 0 * p, "square": 0 * p}, **options)

    with pytest.raises(LawViolation, match="min_state_bits"):
        check_transform(variance(), only="narrow_state")
    check_transform(variance(min_state_bits={"mean": 32, "square": 32}), only="narrow_state")


@pytest.mark.parametrize(
    ("narrow", "dtypes"),
    [
        (lambda tx: gx.with_state_dtype(tx, torch.int8), (torch.int8, torch.bfloat16, torch.float32)),
        (lambda tx: gx.with_state_dtype(tx, torch.bfloat16), (torch.bfloat16, torch.bfloat16, torch.float32)),
        (in_scaled_int16, (torch.int16, torch.int16, torch.float32)),
    ],
    ids=["int8", "bfloat16", "users"],
)
def test_entry_is_stored_as_wide_as_its_rule_asks(narrow, dtypes, compile):
    def update(state, grad, param):
        return -state["c"], {name: entry + grad for name, entry in state.items()}

    tx = gx.per_tensor("sums", update, lambda p: dict.fromkeys("abc", 0 * p), min_state_bits={"b": 16, "c": 32})
    grad = torch.randn(64, 64)
    run = Run(narrow(tx), torch.zeros(64, 64), compile).step(grad).step(grad)
    assert tuple(run.opt.state[run.params["p"]][name].dtype for name in "abc") == dtypes
    assert_same_bits(run.p, 0 - grad)


def test_wrong_min_state_bits_are_named():
    def build(bits):
        tx = gx.per_tensor("mine", lambda state, grad, param: (grad, state), lambda p: {"avg": p}, min_state_bits=bits)
        return gx.with_state_dtype(tx, torch.bfloat16).init(torch.ones(2))

    for bits in ({"avg": 12}, 16):
        with pytest.raises(ValueError, match="8, 16 or 32"):
            build(bits)
    with pytest.warns(UserWarning, match="agv.*avg"):
        build({"agv": 32})


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_centered_rmsprop_takes_no_wild_step(state_dtype):
    run = Run(gx.rmsprop(1e-3, centered=True, state_dtype=state_dtype), torch.zeros(64, 64), False)
    largest = 0
    for _ in range(500):
        before = run.p.clone()
        largest = max(largest, (run.step(1 + 0.3 * torch.randn(64, 64)).p - before).abs().max())
    assert 0.005 < largest < 0.02


@pytest.mark.parametrize("name", [exhaustive("ademamix"), exhaustive("amsgrad")])
def test_weights_move_as_far_in_int8_where_scales_span_a_block(name):
    runs = [Run(gx.with_state_dtype(CHAINS[name](), dtype), torch.zeros(64, 64)) for dtype in (torch.int8, None)]
    for _ in range(8000):
        grad = torch.randn(64, 64) * torch.logspace(0, -4, 64)
        for run in runs:
            run.step(grad)
    narrow, wide = (run.p.view(64, 4, 16).square().mean((0, 2)).sqrt() for run in runs)
    assert ((narrow < 1.5 * wide) & (wide < 1.5 * narrow)).all(), narrow / wide


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensors_have_rounding_noise_of_their_own_and_replicas_agree(dtype, compile):
    shapes = {"a": (20_000,), "b": (20_000,)}
    params, grads = random_tree(0, dtype, shapes), random_tree(1, dtype, shapes)
    run, replica = (Run(gx.chain(gx.sgd(0.01), gx.stochastic_round()), params, compile).step(grads) for _ in range(2))
    errors = [(run.params[name].float() - params[name].float() + 0.01 * grads[name].float()).sign() for name in shapes]
    assert torch.corrcoef(torch.stack(errors))[0, 1].abs() < 0.05
    assert_same_bits(replica.params, run.params)


def test_states_have_rounding_noise_of_their_own(compile):
    grad = torch.randn(20_000)
    run = Run(gx.sgd(0.1, 0.9, state_dtype=torch.bfloat16), {"a": 0 * grad, "b": 0 * grad}, compile)
    states = run.step({"a": grad, "b": grad}).opt.state.values()
    errors = torch.stack([state["momentum_buffer"].float() - grad for state in states])
    assert torch.corrcoef(errors)[0, 1].abs() < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prodigy_finds_its_rate_on_16_bit_weights(dtype, compile):
    target, found = torch.randn(256), []
    for each in (dtype, torch.float32):
        run = Run(gx.prodigy(), torch.ones(256, dtype=each), compile)
        for _ in range(30):
            run.step(run.p.float() - target)
        found.append(run.metric("prodigy_d"))
    assert found[1] > 0.01
    assert 0.5 < found[0] / found[1] < 2


@pytest.mark.parametrize("state_dtype", [torch.int8, torch.bfloat16, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_the_user_zeroes_stay_zero(state_dtype, dtype, compile):
    tx = gx.chain(gx.sgd(1e-3), gx.kahan(state_dtype=state_dtype))
    run = Run(tx, torch.randn(64, 64).to(dtype), compile).train(range(2))
    run.p.zero_()
    assert not run.step(torch.zeros(64, 64)).p.any()


@pytest.mark.parametrize(
    "narrow", [lambda tx: gx.with_state_dtype(tx, torch.int8), in_scaled_int16], ids=["int8", "users"]
)
def test_floats_that_are_written_into_codes_are_encoded(narrow, compile):
    tx, zeros = narrow(gx.sgd(1.0, 0.5)), torch.zeros(64, 64)
    run = Run(tx, zeros, compile).step(zeros)
    run.opt.state[run.params["p"]]["momentum_buffer"] = torch.full_like(zeros, 0.25)
    assert_close(run.step(zeros).p, zeros - 0.125)
    state = tx.init(zeros)
    state["trace"]["params"]["param"]["momentum_buffer"] = torch.full_like(zeros, 0.25)
    assert_close(tx(state, zeros, zeros)[0], zeros - 0.125)


def test_groups_own_state_dtype_is_refused_with_the_partition_to_write():
    table, tx = torch.zeros(64, 64, requires_grad=True), gx.adamw(state_dtype=torch.int8)
    with pytest.raises(ValueError, match=r"partition\({'table': adamw\(state_dtype=torch.float32\)"):
        gx.Optimizer([{"params": [("table", table)], "state_dtype": torch.float32}], tx)
    assert gx.Optimizer([{"params": [table], "state_dtype": torch.int8}], tx).state[table]["exp_avg"].itemsize == 1


@pytest.mark.parametrize("rounds_all", [True, False])
def test_kahan_is_added_only_where_no_branch_rounds(rounds_all, compile):
    rounding = gx.chain(gx.sgd(0.1), gx.stochastic_round())
    tx = gx.partition({"a": rounding}, default=rounding if rounds_all else gx.sgd(0.1))
    run = Run(tx, random_tree(0, torch.bfloat16, {"a": (8,), "b": (8,)}), compile).train([1])
    kept = [list(state)[1:] for state in run.opt.state.values()]
    assert kept == [["times_rounded"], ["times_rounded" if rounds_all else "compensation"]]
