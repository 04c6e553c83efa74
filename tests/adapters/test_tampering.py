"""Whatever is done to tensors between steps, the next step is as eager code would take it, or is refused by name."""

import collections
import copy
from concurrent.futures import Future

import pytest
import torch
from torch import nn

import gradtx as gx
from gradtx.execution import inspecting, native_check
from tests.support.runs import Run, assert_close, assert_same_bits, full_stack, random_tree, saved_and_loaded
from tests.support.user_rules import rule

SHAPES = {"first": (3, 3), "second": (3, 3)}


@pytest.fixture(params=["eager", "checked in Python", "checked natively"])
def compile(request, monkeypatch):
    if request.param == "checked in Python":
        monkeypatch.setattr(inspecting, "NATIVE_FROM", 10**9)
    return request.param != "eager"


def warm(compile, steps=2):
    return Run(gx.adamw(0.1), random_tree(0, shapes=SHAPES), compile).train(range(steps))


def moment(run, name="second"):
    return run.opt.state[run.params[name]]["exp_avg"]


def test_the_native_check_builds_and_passes_its_own_test():
    assert isinstance(native_check.load_walker(), native_check.Walker)
    assert isinstance(warm(True).opt._tracker.inspector._check, native_check.NativeCheck)


def test_without_the_native_check_a_step_is_right_and_explain_says_why(monkeypatch):
    expected = warm(True)
    monkeypatch.setattr(inspecting, "load_walker", lambda: "there is no Python.h")
    run = warm(True)
    assert_same_bits(run.snapshot(), expected.snapshot())
    assert run.opt.explain().endswith("checked in Python, because there is no Python.h")


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("size", [0, 32])
@pytest.mark.parametrize("freed", ["parameter", "gradient", "state"])
def test_freed_or_shrunk_storage_is_refused_by_name_and_may_come_back(compile, freed, size, steps):
    run, expected = warm(compile, steps), warm(compile, steps)
    for param in (*run.params.values(), *expected.params.values()):
        param.grad = torch.ones_like(param)
    param = run.params["second"]
    tensor = moment(run) if freed == "state" else param.grad if freed == "gradient" else param.data
    values = tensor.clone()
    tensor.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=r"'second'.*freed"):
        run.opt.step()
    tensor.untyped_storage().resize_(values.nbytes)
    tensor.copy_(values)
    for each in (run, expected):
        each.opt.step()
    assert_same_bits(run.snapshot(), expected.snapshot())


def test_a_freed_buffer_under_a_view_is_refused_by_name(compile):
    flat = torch.ones(5)
    param = nn.Parameter(flat[1:])
    param.grad = torch.ones(4)
    opt = gx.Optimizer([("view", param)], gx.sgd(0.1), compile=compile)
    opt.step()
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'view'.*freed"):
        opt.step()


def test_freed_shared_state_is_refused_by_name(compile):
    run = Run(full_stack(), random_tree(0), compile).train([0])
    next(iter(run.opt.param_groups[0]["gradtx"]["shared"]["skip_on_spike"].values())).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"skip_on_spike.*freed"):
        run.train([1])


def test_a_result_on_another_device_is_refused_by_stage_and_changes_nothing(compile):
    run = Run(gx.chain(gx.scale_by_adam(), rule(lambda g, p: (g @ p).to("meta"))), torch.eye(3), compile)
    before = run.snapshot()
    with pytest.raises(ValueError, match=r"custom.*meta"):
        run.train([0])
    assert_same_bits(run.snapshot(), before)


def share_a_moment(run):
    run.opt.state[run.params["first"]]["exp_avg"] = moment(run)


def alias_the_gradient(owner):
    def change(run):
        run.params["second"].grad = moment(run, owner)

    return change


CHANGES = {
    "transposed state": lambda run: moment(run).t_(),
    "transposed parameter": lambda run: setattr(run.params["second"], "data", run.params["second"].data.T),
    "state of another dtype": lambda run: setattr(moment(run), "data", moment(run).double()),
    "state that was set to other memory": lambda run: moment(run).set_(moment(run).new_ones(3, 3)),
    "state that was moved by a resize": lambda run: moment(run).untyped_storage().resize_(1 << 20),
    "negated view as state": lambda run: run.opt.state[run.params["second"]].update(exp_avg=moment(run)._neg_view()),
    "one tensor as two parameters' state": share_a_moment,
    "gradient that is its own state": alias_the_gradient("second"),
    "gradient that is another's state": alias_the_gradient("first"),
    "gradient that is another parameter": lambda run: setattr(run.params["second"], "grad", run.params["first"].data),
}


@pytest.mark.filterwarnings("ignore:gradtx runs eagerly")
@pytest.mark.parametrize("change", CHANGES)
def test_tensors_changed_in_place_step_as_eagerly(compile, change):
    run, expected = warm(compile), warm(False)
    for each in (run, expected):
        CHANGES[change](each)
        each.opt.step()
        each.opt.step()
    assert_close(run.snapshot(), expected.snapshot())


def test_a_gradient_that_is_state_counts_with_its_old_values(compile):
    run, expected = warm(compile), warm(compile)
    run.params["second"].grad, expected.params["second"].grad = moment(run, "first"), moment(run, "first").clone()
    for each in (run, expected):
        each.opt.step()
    assert_same_bits(run.snapshot(), expected.snapshot())


@pytest.mark.parametrize("cut", [lambda m: m[:1], lambda m: m[:1].expand(3, 3)], ids=["shorter", "expanded"])
def test_state_with_too_few_elements_is_refused_by_name(compile, cut):
    run = warm(compile)
    moment(run).data = cut(moment(run).data)
    with pytest.raises(ValueError, match="'exp_avg' of 'second'"):
        run.opt.step()


def test_state_in_a_reordered_dict_keeps_its_meaning(compile):
    run, expected = warm(compile), warm(compile)
    state = run.opt.state[run.params["first"]] = collections.OrderedDict(run.opt.state[run.params["first"]])
    run.train([2])
    state.move_to_end("exp_avg")
    assert_same_bits(run.train([3]).snapshot(), expected.train([2, 3]).snapshot())


def test_named_parameters_may_be_swapped(compile):
    model = nn.Linear(2, 2, bias=False)
    opt = gx.Optimizer(model.parameters(), gx.sgd(1.0), compile=compile)
    opt.name_parameters(model.named_parameters())
    opt.step()
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(2, 2)))
    model.weight.grad = torch.ones(2, 2)
    opt.step()
    assert model.weight.tolist() == [[-1, -1]] * 2


def test_a_copys_state_follows_a_parameter_that_is_replaced_at_once(compile):
    run = warm(compile)
    opt = copy.deepcopy(run.opt)
    opt.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(3, 3))
    assert_same_bits(opt.state_dict()["state"], run.opt.state_dict()["state"])


@pytest.mark.skipif("config.option.sim", reason="The simulator has no lazy clones")
def test_a_lazy_clone_keeps_its_values(compile):
    run = warm(compile)
    lazy, expected = torch._lazy_clone(run.params["first"].data), run.params["first"].detach().clone()
    run.opt.step()
    assert_same_bits(lazy, expected)
    assert not torch.equal(run.params["first"], expected)


def stepped_views(compile, views):
    flat = torch.zeros(2, 4)
    params = [nn.Parameter(view) for view in views(flat)]
    for param in params:
        param.grad = torch.ones_like(param)
    opt = gx.Optimizer(params, gx.sgd(1.0), compile=compile)
    opt.step()
    return flat.tolist(), opt.explain()


@pytest.mark.filterwarnings("ignore:gradtx runs eagerly")
def test_overlapping_parameters_both_step(compile):
    assert stepped_views(compile, lambda f: [f, f[:, :2]])[0] == [[-2, -2, -1, -1]] * 2


def test_interleaved_parameters_that_do_not_overlap_stay_compiled():
    values, explanation = stepped_views(True, lambda f: [f[:, 2:], f[:, :2]])
    assert values == [[-1] * 4] * 2
    assert explanation.startswith("Compiled")


def test_a_checkpoint_loaded_under_inference_mode_trains(compile):
    unbroken, resumed = (Run(full_stack(), random_tree(0), compile).train([0]) for _ in range(2))
    with torch.inference_mode():
        resumed.opt.load_state_dict(saved_and_loaded(unbroken.opt.state_dict()))
    assert_same_bits(resumed.train([1]).snapshot(), unbroken.train([1]).snapshot())


def test_only_the_second_step_waits_for_the_native_check(monkeypatch):
    expected, walker, loading = warm(True, 3), native_check.load_walker(), Future()
    monkeypatch.setattr(inspecting, "start_loading", lambda: loading)
    monkeypatch.setattr(inspecting, "load_walker", lambda: loading.result(timeout=0))
    run = warm(True, 1)
    loading.set_result(walker)
    assert_same_bits(run.train([1, 2]).snapshot(), expected.snapshot())
    assert isinstance(run.opt._tracker.inspector._check, native_check.NativeCheck)
