"""Rules that run every so many steps."""

import math

import pytest
import torch

import gradtx as gx
from tests.support.runs import Run, assert_close, assert_same_bits, saved_and_loaded
from tests.support.watching import shapes_of_calls


def periodic(function=lambda grad: 10 * grad, **timing):
    @gx.each_tensor(**timing, metrics=["own"], totals={"total": "sum"})
    def update(state, grad, param):
        return gx.Output(function(grad), {"runs": state["runs"] + 1}, {"own": grad.sum(), "total": grad})

    return gx.per_tensor("periodic", update, lambda param: {"runs": param.new_zeros(())})


def updates(run, grads):
    found = []
    for grad in grads:
        before = run.p.item()
        found.append(run.step([grad]).p.item() - before)
    return found


@pytest.mark.parametrize(
    "function", [lambda grad: 10 * grad, lambda grad: 10 * grad.cumsum(0)], ids=["fused", "called"]
)
def test_rule_acts_only_when_it_is_due(function, compile):
    run = Run(periodic(function, every=3, start=1), [0.0], compile)
    assert updates(run, [1.0] * 5) == [1, 10, 1, 1, 10]
    assert (run.metric("own/p"), run.step([1.0]).metric("own/p")) == (1, 0)
    assert run.opt.state[run.params["p"]]["runs"] == 2


def test_rule_is_not_even_called_on_other_steps(compile):
    run = Run(periodic(lambda grad: grad.cumsum(0), every=2), [0.0], compile).step([1.0])
    assert [len(shapes_of_calls(run.opt.step, "cumsum")) for _ in range(4)] == [0, 1, 0, 1]


def test_work_that_falls_on_a_skipped_step_is_done_on_the_next(compile):
    run = Run(gx.chain(gx.skip_nonfinite(), periodic(every=2)), [0.0], compile)
    assert updates(run, [1.0, 1.0, math.nan, 1.0, 1.0]) == [10, 1, 0, 10, 1]


def test_call_that_accumulate_holds_back_does_not_count(compile):
    run = Run(gx.chain(periodic(every=4), gx.accumulate(2), periodic(every=2)), [0.0], compile)
    assert updates(run, [1.0] * 6) == [0, 55, 0, 1, 0, 55]


def test_resume_falls_into_step(compile):
    first = Run(periodic(every=3), [0.0], compile).train(range(2))
    second = Run(periodic(every=3), first.p, compile)
    second.opt.load_state_dict(saved_and_loaded(first.opt.state_dict()))
    assert_same_bits(second.train(range(3)).snapshot(), first.train(range(3)).snapshot())


@pytest.mark.parametrize("wrap", [lambda step: step, torch.vmap], ids=["plain", "vmap"])
def test_pure_call_gives_the_same(wrap):
    tx, params = periodic(every=2), torch.zeros(2, 1)
    state, found = wrap(tx.init)(params), []
    for _ in range(3):
        update, state = wrap(tx)(state, params + 1, params)
        found.append(update[0].item())
    assert_close(torch.tensor(found), [10, 1, 10])


def test_misuse_is_named():
    offering = gx.each_tensor(every=2, offers=["basis"])(lambda state, grad, param: gx.Output(values={"basis": grad}))
    with pytest.raises(ValueError, match="'basis', which mine offers only on some steps"):
        gx.stage("mine", offering, lambda state, grad, param, *, basis: (basis, state))
    with pytest.raises(ValueError, match="takes no gate"):
        gx.each_tensor(every=2, gate="tensor")
    with pytest.raises(ValueError, match="every must be a whole number"):
        gx.each_tensor(every=0)


def test_work_that_a_parameter_missed_is_done_at_its_next_gradient_also_after_a_resume(compile):
    run = Run(periodic(every=3, start=1), [0.0], compile).step([1.0]).step(None)
    resumed = Run(periodic(every=3, start=1), run.p, compile)
    resumed.opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    assert updates(run, [1.0] * 4) == updates(resumed, [1.0] * 4) == [10, 1, 10, 1]


@pytest.mark.parametrize("make", [gx.soap, gx.shampoo])
def test_heads_that_take_turns_are_both_preconditioned(make, compile):
    def factors(run):
        return [{key: entry.clone() for key, entry in state.items() if entry.ndim} for state in run.opt.state.values()]

    run = Run(make(precondition_frequency=2), {"a": torch.zeros(3, 3), "b": torch.zeros(3, 3)}, compile)
    initial = factors(run)
    for step in range(8):
        run.step({"ab"[step % 2]: torch.randn(3, 3)})
    for old, new in zip(initial, factors(run), strict=True):
        assert [key for key in new if torch.equal(old[key], new[key])] == []
