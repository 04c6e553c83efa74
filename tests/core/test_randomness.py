"""Random numbers in rules."""

import math

import pytest
import torch

import gradtx as gx
from tests.support.runs import Run, assert_close, assert_same_bits, saved_and_loaded

ZEROS = dict.fromkeys("ab", torch.zeros(40, 50))


def noise(draw=gx.normal, name="noise", **hyperparameters):
    return gx.per_tensor(
        name, lambda state, grad, param, *, random_key: (draw(random_key, grad), state), **hyperparameters
    )


def draws(tx, steps=2, **inputs):
    state, found = tx.init(ZEROS), []
    for _ in range(steps):
        updates, state = tx(state, ZEROS, ZEROS, **inputs)
        found += updates.values()
    return found


@pytest.mark.parametrize(("draw", "cdf"), [(gx.uniform, lambda x: x), (gx.normal, torch.special.ndtr)])
def test_numbers_have_their_distribution_and_neighbours_are_independent(draw, cdf):
    count = 200_000
    numbers = cdf(draw(torch.tensor(3), torch.empty(count)).double())
    assert (numbers.sort().values - torch.arange(count) / count).abs().max() < 1.63 / math.sqrt(count)
    for lag in (1, 2, 64, 4096):
        assert torch.corrcoef(torch.stack([numbers[lag:], numbers[:-lag]]))[0, 1].abs() < 4 / math.sqrt(count)


def test_seed_stage_parameter_step_and_folded_keys_each_give_independent_numbers():
    def folded(key, like):
        return gx.normal(gx.fold_in(key, 1), like)

    def keep(state, grad, param, *, random_key):
        return grad, state

    second_rule = gx.stage(
        "noise", keep, lambda state, grad, param, *, random_key: (gx.normal(random_key, grad), state)
    )
    found = [
        each for tx in (noise(), noise(seed=1), noise(name="other"), noise(folded), second_rule) for each in draws(tx)
    ]
    correlations = torch.corrcoef(torch.stack(found).flatten(1)) - torch.eye(len(found))
    assert correlations.abs().max() < 4.5 / math.sqrt(2000)
    assert_same_bits(draws(noise(seed=0), seed=1), draws(noise(seed=1)))


@pytest.mark.parametrize("unfused", [False, True])
def test_the_optimizer_draws_what_the_pure_call_does_and_resumes(compile, unfused):
    tx = gx.chain(gx.skip_nonfinite(), noise(lambda key, like: gx.uniform(key, like.T.T if unfused else like), seed=5))
    run = Run(tx, ZEROS, compile).step(ZEROS).step({"a": ZEROS["a"] * math.nan})
    resumed = Run(tx, {f"module.{name}": each for name, each in run.params.items()}, compile)
    resumed.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    a1, b1, a2, b2 = draws(tx)
    assert_close(
        tx(run.opt.pure_state(), *[{name: each.detach() for name, each in run.params.items()}] * 2)[0]["a"], a2
    )
    for each in (run, resumed):
        each.step(dict.fromkeys(each.params, ZEROS["a"]))
        assert_close(list(each.params.values()), [a1 + a2, b1 + b2], atol=0, rtol=0)
    assert not compile or run.opt.explain().endswith("Every stage is fused") != unfused


def test_fuse_and_a_step_inside_backward_draw_the_same(planned):
    assert_close(draws(gx.fuse(noise())), expected := draws(noise()))
    run = Run(noise(), ZEROS, in_backward=True)
    for _ in range(2):
        sum(param.sum() for param in run.params.values()).backward()
        run.opt.step()
    assert_close(run.params["b"], expected[1] + expected[3])


def test_a_rule_that_runs_once_gets_a_key_too(compile):
    @gx.once(gate="wait")
    def sometimes(state, *, random_key):
        return gx.Output(open=gx.uniform(random_key, random_key) < 2)

    @gx.once(metrics=["drawn"])
    def report(state, *, random_key):
        return gx.Output(values={"drawn": gx.uniform(random_key, random_key)})

    run = Run(gx.stage("dice", report, sometimes, seed=3), [0.0], compile)
    assert len({run.step([1.0]).metric("drawn") for _ in range(4)}) == 4


def test_a_hyperparameter_or_an_input_of_that_name_still_comes_first(compile):
    def add(state, grad, param, *, random_key):
        return grad + random_key, state

    def add_if_given(state, grad, param, *, random_key=None):
        return grad + (0.5 if random_key is None else random_key), state

    assert Run(gx.per_tensor("add", add, random_key=2.0), [0.0], compile).step([1.0]).p.item() == 3
    assert Run(gx.per_tensor("add", add_if_given), [0.0], compile).step([1.0]).p.item() == 1.5
    tx = gx.per_tensor("add", add)
    run = Run(tx, [0.0], compile).step([1.0], random_key=4.0)
    assert run.p.item() == 5
    assert run.opt.state_dict()["param_groups"][0]["gradtx"]["shared"] == {}  # A distributed checkpoint has no new key.
    released = {"chain": {"metrics": tx.init(torch.ones(1))["chain"]["metrics"]}}
    assert tx(released, torch.ones(1), torch.ones(1), random_key=4.0)[0].item() == 5


def test_a_number_is_no_key():
    with pytest.raises(TypeError, match="A key must be"):
        gx.normal(torch.tensor(1.0), torch.ones(2))
