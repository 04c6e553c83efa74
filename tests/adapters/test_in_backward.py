"""Stepping inside backward gives a plain step's results, and refuses what it could not get right."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradtx as gx
from gradtx_adapters.optim import in_backward
from tests.support.runs import ALL_STATS, assert_close, assert_same_bits, exhaustive, matrix_or_not, saved_and_loaded


@pytest.fixture(autouse=True)
def _small_portions(monkeypatch):
    monkeypatch.setattr(in_backward, "_LEAST_ELEMENTS", 150)


class Net(nn.Module):
    """The head is tied, one layer is never used, and each step leaves another one out."""

    def __init__(self, wrap=None, shares=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.unused = nn.Embedding(20, 8), nn.Linear(8, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(12))
        self.wrap, self.shares = wrap, shares

    def forward(self, step):
        tokens = torch.randint(20, (16,), generator=torch.Generator().manual_seed(step))
        x = self.embed(tokens)
        for layer in [*self.layers[: step % 12], *self.layers[step % 12 + 1 :], *[self.layers[-2]] * self.shares]:
            x = x + (layer(x) if self.wrap is None else checkpoint(layer, x, use_reentrant=self.wrap))
        return nn.functional.cross_entropy(x @ self.embed.weight.T, tokens)


def stack(optimizer=None):
    guards = gx.record("grad", ALL_STATS), gx.skip_on_spike(4, 30.0, watch=["loss"]), gx.clip_by_block_rms(0.5)
    rule = optimizer or gx.adamw(gx.schedules.cosine(0.01, 10))
    return gx.chain(*guards, gx.clip_by_norm_history(1.1, guard=False), gx.mask_zero_grads(), rule)


def inside(net, tx=None, compile=False):
    return gx.Optimizer(net.named_parameters(), tx or gx.sgd(0.1, 0.9), compile=compile, in_backward=True)


def take_step(net, opt, step):
    if not opt._in_backward:
        opt.zero_grad()
    loss = net(step) + 1e4 * (step == 4)
    if opt._in_backward or opt.inputs:
        opt.observe(loss=loss)
    loss.backward()
    alive = sum(param.grad is not None for param in net.parameters())
    opt.step()
    return alive


def everything(net, opt):
    return copy.deepcopy([net.state_dict(), opt.state_dict()["state"], opt.param_groups[0]["gradtx"]["shared"]])


def assert_as_a_plain_step(make_net, tx, compile=False, steps=7):
    net, plain_net = make_net(), make_net()
    opt, plain = inside(net, tx, compile), gx.Optimizer(plain_net.named_parameters(), tx, compile=compile)
    for step in range(steps):
        alive = take_step(net, opt, step)
        take_step(plain_net, plain, step)
        assert_same_bits(everything(net, opt), everything(plain_net, plain))
        assert list(opt.metrics) == list(plain.metrics)
        assert_close(dict(opt.metrics), dict(plain.metrics), rtol=1e-6, atol=1e-9)
        assert alive == 0
    return opt


def assert_goes_on_as_if_new(net, opt):
    take_step(net, opt, 0)
    take_step(new := Net(), new_opt := inside(new, opt.tx), 0)
    assert_same_bits(everything(net, opt), everything(new, new_opt))


def test_guards_clips_masks_schedules_and_metrics_give_a_plain_steps_bits(compile):
    opt = assert_as_a_plain_step(Net, stack(), compile)
    assert opt.param_groups[0]["gradtx"]["shared"]["skip_on_spike"]["skips"].sum() == 1
    assert opt.explain().startswith("Inside backward: 6 portions")


def test_a_chain_with_no_metrics_compiles_too():
    assert "Compiled" in assert_as_a_plain_step(Net, gx.sgd(0.1, 0.9), compile=True, steps=2).explain()


@pytest.mark.parametrize("compile", [False, exhaustive(True)])
@pytest.mark.parametrize(
    "tx",
    [
        gx.chain(gx.accumulate(2), gx.record_params(), stack(), gx.average_weights()),
        stack(gx.partition({"matrix": gx.soap(0.01, precondition_frequency=2)}, by=matrix_or_not, default=gx.lion())),
        gx.record_state(gx.adafactor(), ["exp_avg_sq_row"]),
    ],
    ids=["always", "periodic", "watched"],
)
def test_rules_that_always_run_or_run_now_and_then_do_too(tx, compile, planned):
    assert_as_a_plain_step(Net, tx, compile)


def test_16_bits_and_sparse_rows_do_too():
    def make_net():
        net = nn.Sequential(nn.Embedding(1000, 8, sparse=True), nn.Linear(8, 1)).bfloat16()
        net.load_state_dict({name: torch.full_like(each, 0.5) for name, each in net.state_dict().items()})
        net.register_forward_pre_hook(lambda _, args: torch.arange(5) * args[0])
        net.register_forward_hook(lambda *call: call[2].float().square().mean())
        return net

    tx = gx.chain(gx.record("grad"), gx.mask_zero_grads(), gx.adamw(0.01, state_dtype=torch.int8))
    assert "Sparse rows" in assert_as_a_plain_step(make_net, tx).explain()


@pytest.mark.parametrize("shares", [False, True], ids=["apart", "shared"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, shares):
    assert_as_a_plain_step(lambda: Net(reentrant, shares), stack())


@pytest.mark.parametrize("wrap", [None, False, True])
def test_few_gradients_are_alive_at_once(wrap):
    net, most = Net(wrap), []
    for param in net.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: most.append(sum(p.grad is not None for p in net.parameters()))
        )
    opt = inside(net)
    for step in range(4):
        most.clear()
        take_step(net, opt, step)
        # Reentrant checkpoints must be watched once, and the layer that was left out then must be too.
        assert max(most) <= 10 or (wrap and step < 2)
    assert len(most) == 23


@pytest.mark.parametrize(
    "tx", [gx.clip_by_global_norm(1.0), gx.skip_nonfinite(), gx.skip_on_spike(), gx.clip_by_norm_history(2.0)], ids=repr
)
def test_a_stage_that_needs_all_gradients_is_refused_by_name(tx):
    name = repr(tx).partition("(")[0]
    with pytest.raises(ValueError, match=f"{name} cannot step inside backward.*clip_by_block_rms"):
        inside(Net(), gx.partition({"embed.*": tx}, default=gx.sgd(0.1)))


def test_a_users_total_is_followed_through_offers_and_shared_state():
    measure = gx.each_tensor(totals={"top": "max"})(lambda state, grad, param: gx.Output(values={"top": grad}))
    keep = gx.once(metrics=["twice"])(lambda state, *, top: gx.Output(state={"top": top}, values={"twice": 2 * top}))
    offer = gx.once(offers=["factor"])(lambda state: gx.Output(values={"factor": state["top"]}))
    shown = gx.stage("shown", measure, keep, offer, init_shared=lambda zero: {"top": zero})
    assert_as_a_plain_step(Net, gx.chain(shown, gx.sgd(0.1)), steps=2)
    with pytest.raises(ValueError, match="uses cannot step inside backward: it needs 'top'"):
        inside(
            Net(), gx.chain(shown, gx.per_tensor("uses", lambda state, grad, param, *, factor: (grad * factor, state)))
        )


def test_a_second_backward_is_refused_and_the_first_still_counts():
    net, expected = Net(), Net()
    opt, other = inside(net), inside(expected)
    net(0).backward()
    for early in (lambda: net(1).backward(), lambda: opt.observe(loss=1.0), opt.state_dict, opt.float32_weights):
        with pytest.raises(RuntimeError, match=r"step\(\) must follow each backward"):
            early()
    with pytest.raises(TypeError, match="already stepped"):
        opt.step(lr=0.5)
    opt.step()
    take_step(expected, other, 0)
    assert_same_bits(everything(net, opt), everything(expected, other))


def test_a_scaler_a_missing_loss_and_evaluation_weights_are_refused_before_anything_changes():
    net = Net()
    opt, scaler = inside(net, stack(gx.schedule_free_adamw())), torch.amp.GradScaler("cpu")
    before = everything(net, opt)
    with pytest.raises(ValueError, match="GradScaler"):
        scaler.scale(net(0)).backward()
    del scaler
    with pytest.raises(TypeError, match=r"Call observe\(loss=...\) before it"):
        net(0).backward()
    opt.eval()
    with pytest.raises(RuntimeError, match=r"Call train\(\)"):
        net(0).backward()
    opt.train()
    assert_same_bits(everything(net, opt), before)
    assert_goes_on_as_if_new(net, opt)


def test_a_backward_that_fails_midway_is_not_taken_for_a_step():
    net = Net()
    opt = inside(net)
    saved = saved_and_loaded(opt.state_dict())
    handle = net.layers[2][0].weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net(0).backward()
    handle.remove()
    for later in (opt.step, opt.state_dict, lambda: net(0).backward()):
        with pytest.raises(RuntimeError, match=r"backward failed.*Load a checkpoint"):
            later()
    opt.load_state_dict(saved)
    net.load_state_dict(Net().state_dict())
    assert_goes_on_as_if_new(net, opt)


def test_a_backward_that_fails_before_any_write_can_be_tried_again():
    opt = inside(net := Net(), stack())
    handle = net.layers[10][0].weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        take_step(net, opt, 1)
    handle.remove()
    assert_goes_on_as_if_new(net, opt)


def test_a_second_backward_is_refused_when_all_gradients_come_from_reentrant_checkpoints():
    nets = [Net(wrap=True) for _ in "ab"]
    opts = [inside(net.layers) for net in nets]
    for net, opt in zip(nets, opts, strict=True):
        take_step(net, opt, 0)
        net(0).backward()
    with pytest.raises(RuntimeError, match="second backward"):
        nets[0](0).backward()
    for opt in opts:
        opt.step()
    assert_same_bits(*map(everything, nets, opts))


def test_a_hyperparameter_that_changes_too_late_is_reported():
    net = Net()
    opt = inside(net)
    net(0).backward()
    opt.param_groups[0]["lr"] = 0.5
    with pytest.warns(UserWarning, match="too late"):
        opt.step()


def test_closures_hand_made_gradients_and_unfrozen_layers():
    results = []
    for is_inside in (True, False):
        net = Net()
        net.layers[5].requires_grad_(False)
        opt = gx.Optimizer(net.layers.named_parameters(), gx.sgd(0.1, 0.9), compile=False, in_backward=is_inside)
        opt.step(lambda net=net: net(0).backward(), lr=0.3)
        net.zero_grad()
        net.layers[0][0].bias.grad = torch.ones(8)
        opt.step()
        net.layers[5].requires_grad_(True)
        opt.add_param_group({"params": [("embed", net.embed.weight)], "lr": 0.2})
        assert (take_step(net, opt, 1) == 0) == is_inside
        results.append(everything(net, opt))
    assert_same_bits(*results)


def test_a_resumed_or_copied_optimizer_goes_on_exactly():
    net = Net()
    opt = inside(net, stack())
    for step in range(3):
        take_step(net, opt, step)
    copied, loaded_net = copy.deepcopy((net, opt)), copy.deepcopy(net)
    (loaded := inside(loaded_net, stack())).load_state_dict(saved_and_loaded(opt.state_dict()))
    for pair in ((net, opt), copied, (loaded_net, loaded)):
        assert [take_step(*pair, step) for step in range(3, 6)] == [0, 0, 0]
        assert_same_bits(everything(*pair), everything(net, opt))


def test_hooks_neither_keep_the_optimizer_alive_nor_outlast_it():
    net = Net()
    take_step(net, opt := inside(net, stack()), 0)
    gc.disable()
    try:
        alive = weakref.ref(opt)
        del opt
        assert alive() is None
    finally:
        gc.enable()
    net(0).backward()
    assert net.embed.weight.grad is not None


def test_a_newer_optimizer_takes_the_parameters_over():
    net, expected = Net(), Net()
    older, newer, other = inside(net, gx.sgd(9.0)), inside(net), inside(expected)
    take_step(net, newer, 0)
    take_step(expected, other, 0)
    assert_same_bits(everything(net, newer), everything(expected, other))
    with pytest.raises(RuntimeError, match="newer optimizer"):
        older.step()
    with pytest.warns(UserWarning, match="still steps these parameters"):
        gx.Optimizer(net.parameters(), gx.sgd(0.1))


@pytest.mark.parametrize("depths", [(2, 3, 1, 3), (1, 2, 4)])
def test_shared_layer_of_varying_depth_under_reentrant_checkpoints_steps_as_usual(depths):
    nets = [nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))]
    nets.append(copy.deepcopy(nets[0]))
    for net, is_inside in zip(nets, (True, False), strict=True):
        opt = gx.Optimizer(net.parameters(), gx.adamw(0.01), compile=False, in_backward=is_inside)
        for depth in depths:
            x = net[0](torch.ones(2, 16))
            for _ in range(depth):
                x = checkpoint(net[1], x, use_reentrant=True)
            loss = net[2](x).square().mean()
            opt.observe(**{"loss": loss} if is_inside else {})
            loss.backward()
            opt.step()
            opt.zero_grad()
    assert_same_bits(*(net.state_dict() for net in nets))


def test_eager_soap_has_a_plain_steps_bits_though_some_gradients_are_missing():
    nets = [nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(9))]
    nets.append(copy.deepcopy(nets[0]))
    for net, is_inside in zip(nets, (True, False), strict=True):
        opt = gx.Optimizer(net.parameters(), gx.soap(precondition_frequency=2), compile=False, in_backward=is_inside)
        for step in range(6):
            x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
            nn.Sequential(*(layer for at, layer in enumerate(net) if (at + step) % 4))(x).square().mean().backward()
            opt.step()
            opt.zero_grad()
    assert_same_bits(*(net.state_dict() for net in nets))


def test_prodigy_is_refused_with_advice_that_fits():
    with pytest.raises(ValueError, match="in_backward=False") as caught:
        inside(Net(), gx.prodigy())
    assert "clip" not in str(caught.value).lower()
