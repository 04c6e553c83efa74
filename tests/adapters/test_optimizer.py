"""The adapter in plain torch loops."""

import copy
import math
import pickle
import types

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import gradtx as gx
import gradtx_adapters
from gradtx.compiler.backends import building
from tests.support.runs import Run, assert_close, assert_same_bits, full_stack, random_tree, saved_and_loaded

BY_LOSS = gx.per_tensor("by_loss", lambda state, grad, param, *, loss: (grad * loss, state))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def backward(model, seed):
    model.zero_grad()
    weight = next(model.parameters())
    loss = model(random_tree(seed, weight.dtype, {"x": (5, 3)})["x"]).square().mean()
    loss.backward()
    return loss.detach()


def twins(compile, groups=lambda model: model.parameters()):
    """The same model twice, under our AdamW and under torch's."""
    ours, theirs = mlp(), mlp()
    return [
        (ours, gx.Optimizer(groups(ours), gx.adamw(0.01), compile=compile)),
        (theirs, torch.optim.AdamW(groups(theirs), 0.01)),
    ]


def step_both(pairs, seeds):
    for seed in seeds:
        for model, opt in pairs:
            backward(model, seed)
            opt.step()
        assert_close(*(model.state_dict() for model, _ in pairs))


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], building.build
    monkeypatch.setattr(building, "build", lambda *args: calls.append(args) or build(*args))
    return calls


def test_matches_torch_with_two_groups_one_cycle_and_gradients_that_come_and_go(compile, builds):
    def groups(model):
        return [{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": model[2].parameters(), "eps": 1e-3}]

    pairs = twins(compile, groups)
    schedulers = [lr_scheduler.OneCycleLR(opt, [0.1, 0.03], total_steps=40) for _, opt in pairs]
    for step in range(32):
        for (model, opt), scheduler in zip(pairs, schedulers, strict=True):
            backward(model, step)
            for position, param in enumerate(model.parameters()):
                param.grad = param.grad if step >> position & 1 else None
            opt.step()
            scheduler.step()
        assert_close(*(model.state_dict() for model, _ in pairs))
    assert len(builds) == compile


SCHEDULERS = {
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda n: 1 / (n + 1)),
    "multiplicative": lambda opt: lr_scheduler.MultiplicativeLR(opt, lambda n: 0.9),
    "step": lambda opt: lr_scheduler.StepLR(opt, 2),
    "multistep": lambda opt: lr_scheduler.MultiStepLR(opt, [1, 3]),
    "polynomial": lambda opt: lr_scheduler.PolynomialLR(opt, 4),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 4),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 2),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.1, 2),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=0),
    "swa": lambda opt: swa_utils.SWALR(opt, 0.1, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ConstantLR(o)], [2]),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_torch_scheduler_acts_as_on_torchs_adamw(name):
    pairs = twins(True)
    schedulers = [SCHEDULERS[name](opt) for _, opt in pairs]
    for step in range(6):
        step_both(pairs, [step])
        for scheduler in schedulers:
            scheduler.step(*[1.0] if name == "plateau" else [])


def test_a_scheduler_can_raise_sgds_momentum_from_zero(compile):
    ours, theirs = mlp(), mlp()
    pairs = [
        (ours, gx.Optimizer(ours.parameters(), gx.sgd(0.1), compile=compile)),
        (theirs, torch.optim.SGD(theirs.parameters(), 0.1)),
    ]
    step_both(pairs, [9])
    schedulers = [lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9) for _, opt in pairs]
    for step in range(5):
        step_both(pairs, [step])
        for scheduler in schedulers:
            scheduler.step()


def test_a_tensor_rate_is_read_on_every_step(compile):
    lr = torch.tensor(1.0)
    run = Run(gx.sgd(lr), 0.0, compile).step(1.0)
    lr.fill_(0.5)
    assert run.step(1.0).p == -1.5


def test_groups_share_one_norm_and_one_skip(compile):
    a, b = torch.zeros(2, requires_grad=True), torch.zeros(1, requires_grad=True)
    opt = gx.Optimizer(
        [{"params": [a]}, {"params": [b], "max_norm": 6.5}], gx.clip_by_global_norm(13.0), compile=compile
    )
    for last, rate in ((12.0, 0.5), (math.nan, 0.0)):
        a.grad, b.grad = torch.tensor([3.0, 4.0]), torch.tensor([last])
        opt.step()
        assert (a.tolist(), b.tolist(), opt.metrics["clipping_rate"]) == ([3, 4], [6], rate)


def test_gradients_are_left_as_they_were(compile):
    run, grads = Run(full_stack(), random_tree(0), compile), random_tree(1, scale=100)
    assert_same_bits({name: param.grad for name, param in run.step(grads, loss=1.0).params.items()}, grads)


def test_closure_gives_the_loss_unless_one_is_observed_or_passed(compile):
    run = Run(BY_LOSS, 0.0, compile)

    def closure():
        run.opt.zero_grad()
        (loss := run.params["p"] - run.p + 2).backward()
        return loss

    assert run.opt.step(closure) == 2
    run.opt.observe(loss=10.0)
    run.opt.observe(loss=torch.tensor([30.0]))
    run.opt.step(closure)
    run.opt.observe(loss=7.0)
    run.opt.step(closure, loss=300.0)
    assert run.p == 322
    with pytest.raises(TypeError, match="'loss'"):
        run.opt.step()
    with pytest.raises(TypeError, match=r"step\(loss=loss\)"):
        run.opt.step(torch.tensor(1.0))


def test_observe_refuses_what_no_stage_takes():
    opt = Run(full_stack(), 0.0).opt
    for name in ("lr", "los"):
        with pytest.raises(TypeError, match=repr(name)):
            opt.observe(**{name: 1.0})


def test_metrics_are_read_only_and_keep_their_values(compile):
    run = Run(gx.record("grad"), 0.0, compile)
    assert run.opt.metrics.as_floats() == {"skipped": 0, "skipped_total": 0, "grad.norm": 0, "grad/p.norm": 0}
    first = run.step(3.0).opt.metrics["grad/p.norm"]
    assert (run.step(4.0).metric("grad/p.norm"), first) == (4, 3)
    with pytest.raises(TypeError):
        run.opt.metrics["skipped"] = 1


def test_a_group_key_that_no_stage_reads_is_reported():
    with pytest.warns(UserWarning, match="lr=0.1"):
        gx.Optimizer([{"params": [torch.ones(1)], "lr": 0.1, "name": "free"}], gx.adafactor())


def scaled_step(scaler, run, grad):
    run.opt.zero_grad()
    scaler.scale(run.params["p"] * grad).backward()
    scaler.step(run.opt)
    scaler.update()


@pytest.mark.parametrize("guard", [gx.chain(), gx.skip_on_spike(watch=["grad_norm"])], ids=["plain", "with_inputs"])
def test_scaled_gradients_are_unscaled_before_the_clip(compile, guard):
    run = Run(gx.chain(guard, gx.clip_by_global_norm(1.0), gx.sgd(1.0)), 1.0, compile)
    scaled_step(torch.amp.GradScaler("cpu", init_scale=1024.0), run, 0.5)
    assert run.p == 0.5


def test_no_loss_leaks_from_a_step_that_the_scaler_dropped(compile):
    run, scaler = Run(BY_LOSS, 0.0, compile), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for loss, grad in ((1000.0, math.inf), (3.0, 1.0)):
        run.opt.observe(loss=loss)
        scaled_step(scaler, run, grad)
    assert (run.p, scaler.get_scale()) == (3, 512)


def test_groups_can_be_added_and_parameters_unfrozen_midway(compile):
    pairs = twins(compile, lambda model: model[0].parameters())
    for model, _ in pairs:
        model[0].bias.requires_grad_(False)
    step_both(pairs, [0, 1])
    assert pairs[0][0][0].bias not in pairs[0][1].state
    for model, opt in pairs:
        opt.add_param_group({"params": model[2].parameters(), "lr": 0.1})
    step_both(pairs, [2, 3])
    for model, _ in pairs:
        model[0].bias.requires_grad_(True)
        model[0].weight.requires_grad_(False)
    step_both(pairs, [4, 5])


def test_tied_weights_step_once_and_aliased_ones_twice(compile):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    for tie, steps in ((lambda weight: weight, 1), (lambda weight: nn.Parameter(weight.data), 2)):
        model[0].weight.data.zero_()
        model[1].weight = tie(model[0].weight)
        for param in model.parameters():
            param.grad = torch.ones(1, 1)
        with pytest.warns(RuntimeWarning, match="share memory") if compile and steps == 2 else torch.no_grad():
            gx.Optimizer(model.named_parameters(), gx.sgd(1.0), compile=compile).step()
        assert model[0].weight == -steps


def test_spike_history_outlives_the_first_group(compile):
    run = Run(full_stack(4), {"a": 1.0}, compile).train(range(3))
    run.params = {"b": torch.ones((), requires_grad=True)}
    run.opt.add_param_group({"params": list(run.params.items())})
    del run.opt.param_groups[0]
    assert run.step({"b": 0.0}, loss=50.0).metric("skipped") == 1


def test_hooks_run():
    run, calls = Run(gx.adamw(), 1.0), []
    for kind in (
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(run.opt, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    run.step(1.0).opt.load_state_dict(run.opt.state_dict())
    assert calls == [
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("ready_made", [False, True])
def test_a_copy_goes_on_alike_and_apart(compile, clone, ready_made):
    run = Run(full_stack(4), random_tree(0), compile)
    if ready_made:
        run.opt = gradtx_adapters.SkipStepAdamW(run.params.items(), rolling_interval_length=4, compile=compile)
    twin = clone(run.train(range(4)))
    before = run.snapshot()
    assert twin.step(random_tree(4), loss=99.0).metric("skipped") == 1
    twin.train([5])
    assert_same_bits(run.snapshot(), before)
    assert_same_bits(run.step(random_tree(4), loss=99.0).train([5]).snapshot(), twin.snapshot())


def move_parameters(model, opt):
    for param in model.parameters():
        param.data = param.data.clone()


def transpose_in_memory(model, opt):
    model[0].weight.data = model[0].weight.data.T.contiguous().T


def offload_state(model, opt):
    for state in opt.state.values():
        state["exp_avg"].data = state["exp_avg"].data.clone()


def replace_state(model, opt):
    opt.state[model[0].weight]["exp_avg"] = torch.ones(4, 3)
    del opt.state[model[2].bias]


def to_double(model, opt):
    model.double()
    if not isinstance(opt, gx.Optimizer):
        opt.load_state_dict(opt.state_dict())


@pytest.mark.parametrize("change", [move_parameters, transpose_in_memory, offload_state, replace_state, to_double])
def test_tensors_may_move_between_steps(compile, change, builds):
    pairs = twins(compile)
    step_both(pairs, [0, 1])
    for pair in pairs:
        change(*pair)
    step_both(pairs, [2, 3])
    assert len(builds) == compile * (2 if change in (transpose_in_memory, to_double) else 1)


def test_a_parameter_reinterpreted_at_the_same_address_is_noticed():
    run = Run(gx.sgd(1.0, momentum=None), torch.zeros(2, 2)).step([[1, 2], [3, 4]])
    run.params["p"].data = run.params["p"].data.T
    assert run.step([[0, 10], [0, 0]]).p.tolist() == [[-1, -13], [-2, -4]]


def test_a_model_may_be_materialised_cast_or_swapped_after_construction(compile):
    with torch.device("meta"):
        model = nn.Linear(3, 2)
    opt = gx.Optimizer(model.parameters(), gx.adamw(1e-3, weight_decay=0), compile=compile)
    assert opt.state[model.weight]["exp_avg"].is_meta
    fresh = nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16))
    opt.param_groups[0]["params"][:] = [fresh, nn.Parameter(torch.ones(2))]
    for _ in range(20):
        fresh.grad = torch.ones_like(fresh)
        opt.step()
    assert_close(fresh.detach(), torch.full((2, 3), 0.98), rtol=4e-3)
    assert list(opt.state_dict()["state"]) == [0, 1]


def test_a_parameter_that_changed_shape_is_refused(compile):
    run = Run(gx.adamw(), [1.0, 1.0], compile).step([1, 1])
    run.params["p"].data = run.p.new_ones(3)
    with pytest.raises(ValueError, match="changed shape"):
        run.step([1, 1, 1])


def test_gradient_of_another_dtype_or_shape_is_never_misread(compile):
    run = Run(gx.sgd(1.0), [0.0, 0.0], compile, torch.bfloat16).step([1, 2])
    run.params["p"].grad.data = torch.tensor([1.0, 2.0], device=run.p.device)
    run.opt.step()
    assert run.p.tolist() == [-2, -4]
    run.params["p"].grad.data = torch.ones(1, device=run.p.device)
    with pytest.raises(ValueError, match="'p'"):
        run.opt.step()


def test_a_new_gradient_dtype_is_kept_in_mind_when_a_later_gradient_is_refused(compile):
    run = Run(gx.sgd(1.0), {"a": [0.0, 0.0], "b": [0.0, 0.0]}, compile, torch.bfloat16).step({"a": [1, 2], "b": [1, 2]})
    with run.params["a"].device:
        run.params["a"].grad.data, run.params["b"].grad.data = torch.tensor([1.0, 2.0]), torch.ones(1)
    with pytest.raises(ValueError, match="'b'"):
        run.opt.step()
    run.params["b"].grad = None
    run.opt.step()
    assert run.params["a"].tolist() == [-2, -4]


@pytest.mark.parametrize("calm_steps", [1, 2, 3])
def test_gradients_may_change_their_pattern_after_steps_that_were_alike(compile, calm_steps):
    grad = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    patterns = [{"a": grad}, {"b": grad}, {"b": grad.T}, {"a": grad, "b": grad.T}, {"a": grad, "b": grad}, {}]
    run = Run(gx.sgd(1.0), dict.fromkeys("ab", torch.zeros(2, 2)), compile)
    expected = dict.fromkeys("ab", torch.zeros(2, 2))
    for grads in (each for each in patterns * 2 for _ in range(calm_steps)):
        versions = {name: param._version for name, param in run.params.items()}
        expected = {name: value - grads.get(name, 0) for name, value in expected.items()}
        assert_close(run.step(grads).params, expected)
        assert {name for name, param in run.params.items() if param._version > versions[name]} == set(grads)


def test_step_works_under_inference_mode_autocast_and_torch_compile():
    expected, run = (Run(full_stack(), random_tree(0)) for _ in range(2))
    with torch.inference_mode():
        run.train([0])
    with torch.autocast("cpu"):
        run.train([1])
    run.opt.step = torch.compile(run.opt.step, backend="eager")
    assert_same_bits(run.train([2]).snapshot(), expected.train(range(3)).snapshot())


def test_autocast_does_not_reach_the_rules(compile):
    tx = gx.chain(gx.skip_on_spike(), gx.per_tensor("gram", lambda state, grad, param: (grad @ grad.T @ grad, state)))
    expected = Run(tx, {"w": torch.ones(3, 4)}, compile).train([0])
    with torch.autocast("cpu"):
        assert_same_bits(Run(tx, {"w": torch.ones(3, 4)}, compile).train([0]).snapshot(), expected.snapshot())


def test_adamw_class_can_maximize():
    ours, theirs = mlp(), mlp()
    step_both(
        [
            (ours, gradtx_adapters.AdamW(ours.parameters(), maximize=True, fused=True)),
            (theirs, torch.optim.AdamW(theirs.parameters(), maximize=True)),
        ],
        range(3),
    )


def test_groups_added_after_naming_get_their_names():
    model = nn.Linear(2, 2)
    opt = gx.Optimizer([model.weight], gx.adamw())
    opt.name_parameters(model.named_parameters())
    opt.add_param_group({"params": [model.bias, torch.ones(1)]})
    assert [group["param_names"] for group in opt.param_groups] == [["weight"], ["bias", "2"]]


def test_closure_with_no_loss_takes_no_step_only_if_there_are_no_gradients():
    run = Run(gx.chain(gx.skip_on_spike(), gx.adamw()), [1.0], False)
    before = run.snapshot()
    run.opt.step(lambda: None)
    assert_same_bits(run.snapshot(), before)
    run.params["p"].grad = torch.ones_like(run.p)
    with pytest.raises(TypeError, match="'loss'"):
        run.opt.step(lambda: None)


def test_rules_see_no_python_attribute_of_a_parameter_on_either_path(compile):
    run = Run(gx.per_tensor("tag", lambda state, grad, param: (grad * getattr(param, "tag", 1), state)), [0.0], compile)
    run.params["p"].tag = 5
    assert run.step([1.0]).p == 1


def test_any_mapping_is_a_group():
    param = torch.ones(2, requires_grad=True)
    opt = gx.Optimizer([types.MappingProxyType({"params": [param], "lr": 0.5})], gx.sgd(0.1), compile=False)
    param.grad = torch.ones(2)
    opt.step()
    assert param.tolist() == [0.5, 0.5]


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_named", [True, False])
def test_hydra_passes_groups(is_named):
    from hydra.utils import instantiate

    layer = torch.nn.Linear(2, 2)
    groups = [
        {"params": [(name, param) if is_named else param], "lr": lr, "betas": [0.5, 0.9]}
        for (name, param), lr in zip(layer.named_parameters(), (0.1, 0.0), strict=True)
    ]
    opt = instantiate({"_target_": "gradtx.Optimizer", "tx": {"_target_": "gradtx.adam"}}, params=groups)
    before = {name: param.detach().clone() for name, param in layer.named_parameters()}
    layer(torch.ones(2)).sum().backward()
    opt.step()
    assert_close(layer.state_dict(), {"weight": before["weight"] - 0.1, "bias": before["bias"]})
    opt.load_state_dict(saved_and_loaded(opt.state_dict()))


def test_it_prints_as_its_chain_and_its_groups():
    run = Run(gx.chain(gx.skip_on_spike(), gx.adamw(0.25)), [1.0], False).train([0])
    first, second = str(run.opt).splitlines()
    assert first == f"Optimizer({run.opt.tx!r})"
    assert second.startswith("  group 0: 1 tensor, ")
    assert "lr=0.25" in second
