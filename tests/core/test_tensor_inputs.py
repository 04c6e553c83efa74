"""Inputs that have a tensor for each parameter."""

import copy
import warnings

import pytest
import torch

import gradtx as gx
from tests.support.runs import SHAPES, Run, assert_close, assert_same_bits, random_tree


def divided(state, grad, param, *, curvature):
    return -grad / curvature, state


def optionally(state, grad, param, *, curvature=None):
    return -grad if curvature is None else -grad / curvature, state


NEEDS, MAY_TAKE = gx.per_tensor("divided", divided), gx.per_tensor("optionally", optionally)
START, GRADS = random_tree(0), random_tree(1)


def curvatures(seed):
    """Each of the ways in which a tensor can broadcast or lie in memory."""
    own = {name: each.abs() + 1 for name, each in random_tree(seed).items()}
    own["embed"] = own["embed"][:, :1].bfloat16()
    own["weight"] = own["weight"].T.contiguous().T
    own["conv"] = own["conv"][0, 0].expand(2, 3)
    own["bias"] = own["bias"].long()
    return own


def test_each_parameter_gets_its_own_tensor_and_new_values_build_nothing(compile):
    run, expected, programs = Run(NEEDS, START, compile), dict(START), set()
    for seed in range(3):
        given = curvatures(seed)
        run.step(GRADS, curvature={run.params[name] if name < "c" else name: each for name, each in given.items()})
        expected = {name: each - GRADS[name] / given[name] for name, each in expected.items()}
        assert_close(run.params, expected)
        programs.add(run.opt._stepper.last_program)
    assert len(programs) == 1
    assert not compile or run.opt.explain().endswith("Every stage is fused")


@pytest.mark.parametrize("wrap", [gx.chain, gx.fuse])
def test_the_pure_call_takes_a_tree_like_params(wrap, planned):
    def nested(tree):
        return {"layer": [tree["embed"], tree["weight"]], "bias": tree["bias"]}

    tx, given = wrap(MAY_TAKE), curvatures(0) | {"bias": None}
    with warnings.catch_warnings(action="error"):
        updates, _ = tx(tx.init(nested(START)), nested(GRADS), nested(START), curvature=nested(given))
    assert_close(updates, nested({name: -GRADS[name] / (1 if each is None else each) for name, each in given.items()}))


def test_the_pure_call_is_differentiable_by_an_input():
    def total(curvature):
        return NEEDS(NEEDS.init(torch.ones(2)), torch.ones(2), torch.ones(2), curvature=curvature)[0].sum()

    assert_close(torch.func.grad(total)(torch.tensor([1.0, 2.0])), [1.0, 0.25])


def test_steps_with_and_without_an_optional_input_keep_a_program_each(compile):
    run, programs = Run(MAY_TAKE, dict.fromkeys("ab", torch.zeros(2)), compile), set()
    for given in ({}, {"curvature": {"a": torch.full((2,), 4.0)}}) * 2:
        programs.add(run.step(dict.fromkeys("ab", torch.ones(2)), **given).opt._stepper.last_program)
    assert_close(run.params, {"a": torch.full((2,), -2.5), "b": torch.full((2,), -4.0)})
    assert len(programs) == 2


def test_a_parameter_with_no_gradient_needs_no_tensor_and_no_new_program(compile):
    run = Run(NEEDS, START, compile).step(GRADS, curvature=curvatures(0))
    program, before = run.opt._stepper.last_program, run.snapshot()["params"]
    run.step({"bias": GRADS["bias"]}, curvature={"bias": curvatures(0)["bias"]})
    assert run.opt._stepper.last_program is program
    assert_same_bits(run.params["embed"].detach(), before["embed"])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (None, TypeError, "'curvature' for the parameter 'embed'"),
        (
            {name: torch.ones(()) for name in SHAPES if name != "bias"},
            TypeError,
            "'curvature' for the parameter 'bias'",
        ),
        ({"wieght": torch.ones(())}, ValueError, "'wieght', which is no parameter. Did you mean 'weight'"),
        ({"bias": 2.0}, TypeError, "must hold a tensor or None for 'bias'"),
        (torch.ones(3), ValueError, "must be one number, or"),
    ],
)
def test_a_step_that_lacks_a_tensor_is_refused_before_anything_changes(given, error, message, compile):
    tx = gx.chain(gx.trace(), NEEDS)
    before = (run := Run(tx, START, compile)).snapshot()
    with pytest.raises(error, match=message):
        run.step(GRADS, curvature=given)
    assert_same_bits(run.snapshot(), before)
    with pytest.raises(error, match=message.replace("'embed'", "")):
        tx(tx.init(START), GRADS, START, curvature=given)


def test_a_rule_that_runs_once_takes_only_a_number():
    with pytest.raises(TypeError, match="'loss' must be a number"):
        Run(gx.skip_on_spike(), [1.0]).step([1.0], loss={"p": torch.ones(1)})


def test_an_input_may_be_another_parameter_that_the_step_changes(compile):
    run = Run(NEEDS, {"a": [2.0, 4.0], "b": [8.0, 16.0]}, compile)
    run.step(dict.fromkeys("ab", torch.full((2,), 16.0)), curvature={"a": run.params["b"], "b": run.params["a"]})
    assert_close(run.params, {"a": torch.tensor([0.0, 3.0]), "b": torch.tensor([0.0, 12.0])})


def test_observe_copies_and_averages_or_takes_the_maximum(compile):
    run, buffer = Run(gx.chain(NEEDS, gx.qk_clip(1.0)), [3.0, 3.0], compile), torch.zeros(2)
    for values in ([1.0, 16.0], [4.0, 0.0]):
        buffer.copy_(torch.tensor(values))
        run.opt.observe(curvature={"p": buffer}, max_logits={"p": buffer})
    assert copy.deepcopy(run.opt)._observed.keys() == {"curvature", "max_logits"}
    assert_close(run.step([2.5, 8.0]).p, [2 / 2, 2 / 4])


def test_inputs_reach_a_step_inside_backward(planned):
    run = Run(NEEDS, START, in_backward=True)
    run.opt.observe(curvature=curvatures(0))
    sum((param * GRADS[name].to(param.device)).sum() for name, param in run.params.items()).backward()
    run.opt.step()
    assert_close(run.params, Run(NEEDS, START).step(GRADS, curvature=curvatures(0)).params)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_later_call_leaves_the_tensors_of_other_parameters(in_backward, planned):
    run = Run(MAY_TAKE, {name: torch.zeros(2) for name in "abc"}, in_backward=in_backward)
    two = torch.full((2,), 2.0, device=run.params["a"].device)
    run.opt.observe(curvature={"a": two})
    run.opt.observe(curvature={"b": 2 * two})
    run.opt.step(lambda: sum(run.params.values()).sum().backward(), curvature={"b": 4 * two, "c": 8 * two})
    assert [each[0].item() for each in run.params.values()] == [-1 / 2, -1 / 8, -1 / 16]


@pytest.mark.parametrize("logit", [400.0, torch.tensor(400.0), torch.tensor([400.0])])
def test_one_number_is_refused_for_an_input_of_maxima(logit):
    tx = gx.chain(gx.sgd(0.1), gx.qk_clip())
    with pytest.raises(ValueError, match="'max_logits' is one number"):
        Run(tx, START, False).step(GRADS, max_logits=logit)
    for call in (tx, gx.fuse(tx)):
        with pytest.raises(ValueError, match="'max_logits' is one number"):
            call(tx.init(START), GRADS, START, max_logits=logit)


def test_a_bare_parameter_may_have_one_head():
    tx, param = gx.qk_clip(100.0), torch.ones(2, 1)
    assert_close(tx(tx.init(param), 0 * param, param, max_logits=torch.tensor([400.0]))[0], -0.5 * param)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_sophia_leaves_out_a_curvature_that_is_not_finite(bad, compile):
    run = Run(gx.sophia(betas=(0.9, 0.5)), torch.ones(2), compile)
    for hessian in ([4.0, 4.0], [bad, 4.0]):
        run.step(torch.ones(2), hessian={"p": torch.tensor(hessian)})
    assert run.snapshot()["state"]["p"]["hessian"].tolist() == [2.0, 3.0]


def test_the_error_for_a_tensor_of_the_wrong_shape_names_it(compile):
    run = Run(NEEDS, torch.ones(4, 3), compile)
    with pytest.raises(RuntimeError, match=r"divided got the input 'curvature' in the shape \(4,\).*\(4, 3\)"):
        run.step(torch.ones(4, 3), curvature={"p": torch.ones(4)})
    assert torch.equal(run.p.cpu(), torch.ones(4, 3))


def test_inputs_follow_the_rows_of_a_sparse_gradient(planned):
    tx, curvature = gx.chain(gx.mask_zero_grads(), NEEDS), torch.rand(200, 3) + 1
    grad = torch.zeros(200, 3).index_fill(0, torch.tensor([7, 150]), 1.0)
    opt = gx.Optimizer([param := torch.zeros(200, 3, requires_grad=True)], tx)
    param.grad, version = grad.to_sparse(1), curvature._version
    opt.step(curvature={param: curvature})
    assert_close(param, -grad / curvature)
    assert ("Sparse rows" in opt.explain(), curvature._version) == (True, version)


def test_accumulate_warns_that_it_does_not_add_up_tensors():
    with pytest.warns(UserWarning, match="accumulate does not add up the tensors of 'curvature'"):
        Run(gx.chain(gx.accumulate(2), NEEDS), [1.0], False).step([1.0], curvature={"p": torch.ones(1)})
