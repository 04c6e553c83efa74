"""Frozen integer parameters, and parameters of a tensor subclass."""

import warnings

import pytest
import torch
from torch import nn

import gradtx as gx
from tests.support import runs
from tests.support.runs import Run, assert_close, assert_same_bits, full_stack, random_tree, saved_and_loaded
from tests.support.subclasses import Drifting, Wrapping

SHAPES = {"plain": (4, 3), "wrapped": (64, 70), "scaled": (5, 4)}


def with_subclasses(tx, compile=True, dtype=torch.float32, **options):
    run, values = Run(tx, {"p": [0.0]}), random_tree(0, dtype, SHAPES)
    values = {name: each.to(runs.DEVICE or "cpu") for name, each in values.items()}
    values |= {"wrapped": Wrapping(values["wrapped"]), "scaled": Wrapping(values["scaled"] / 4, 4.0)}
    run.params = {name: each.requires_grad_() for name, each in values.items()}
    run.opt = gx.Optimizer(run.params.items(), tx, compile=compile, **options)
    return run


def values_of(run):
    return {name: (each.values() if isinstance(each, Wrapping) else each).detach() for name, each in run.params.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["stack", "int8", "muon"])
def test_subclasses_get_the_steps_of_plain_tensors_and_resume(name, dtype, compile):
    tx = {"stack": full_stack(), "int8": gx.adamw(0.1, state_dtype=torch.int8), "muon": gx.muon(0.1)}[name]
    with warnings.catch_warnings(action="error"):
        run = with_subclasses(tx, compile, dtype).train(range(2))
    saved = saved_and_loaded(run.opt.state_dict())
    run.train([2]).opt.load_state_dict(saved_and_loaded(run.opt.state_dict()))
    expected = Run(tx, random_tree(0, dtype, SHAPES), compile).train(range(2))
    assert_same_bits(saved["state"], saved_and_loaded(expected.opt.state_dict())["state"])
    assert_same_bits(values_of(run.train([3])), values_of(expected.train([2, 3])))
    assert_same_bits(run.opt.float32_weights(), expected.opt.float32_weights())
    assert run.opt.explain().startswith("Compiled") == expected.opt.explain().startswith("Compiled")


def test_a_wrapped_plain_weight_is_stepped_where_it_lies_and_told_of_it(planned):
    param = Wrapping(torch.ones(300, 300)).requires_grad_()
    opt, param.grad = gx.Optimizer([param], gx.sgd(0.5)), torch.ones(300, 300)
    opt.step()
    _, tensors = opt._tracker.read(opt._holdings)
    assert tensors.written[0].data_ptr() == param.inner.data_ptr()
    assert (param.writes, param._version > 0, param.inner[0, 0].item()) == (1, True, 0.5)


def test_a_subclass_is_not_written_by_a_skipped_step_or_without_a_gradient(planned):
    params = [Drifting(torch.zeros(3)).requires_grad_() for _ in range(2)]
    opt = gx.Optimizer(params, gx.chain(gx.skip_nonfinite(), gx.sgd(1.0)))
    for value in (torch.nan, 1.0):
        params[0].grad = torch.full((3,), value)
        opt.step()
    assert [param.writes for param in params] == [1, 0]


def test_subclasses_step_inside_backward_and_swap_for_evaluation(planned):
    tx = gx.chain(gx.adamw(0.1), gx.average_weights(0.5))
    run, expected = with_subclasses(tx, in_backward=True), Run(tx, random_tree(0, shapes=SHAPES))
    for each in (run, expected) * 2:
        each.opt.zero_grad()
        sum((param * 2).square().sum() for param in each.params.values()).backward()
        each.opt.step()
    for mode in ("eval", "train"):
        for each in (run, expected):
            getattr(each.opt, mode)()
        assert_close(values_of(run), values_of(expected))


@pytest.mark.parametrize("in_backward", [False, True])
def test_frozen_integer_parameters_are_left_alone(in_backward, planned):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    model[0].codes = nn.Parameter(torch.arange(6, dtype=torch.uint8).view(6, 1), requires_grad=False)
    tx = gx.chain(gx.record("grad"), gx.muon_with_adamw(model, verbose=False), gx.average_weights())
    opt = gx.Optimizer(model.named_parameters(), tx, in_backward=in_backward)
    model(torch.ones(3)).sum().backward()
    opt.step()
    opt.load_state_dict(saved_and_loaded(opt.state_dict()))
    opt.load_float32_weights(weights := opt.float32_weights())
    opt.load_pure_state(opt.pure_state())
    opt.eval()
    assert model[0].codes.flatten().tolist() == list(range(6))
    assert model[0].codes not in opt.state
    assert (len(weights), opt.state[model[0].bias]["step"]) == (4, 1)


def test_an_integer_parameter_with_a_gradient_is_refused():
    codes = torch.arange(3)
    opt, codes.grad = gx.Optimizer([("codes", codes)], gx.sgd()), torch.arange(3)
    with pytest.raises(TypeError, match="'codes' must be a dense floating tensor"):
        opt.step()
