"""`estimate_memory`. The simulated accelerator's tests compare it with what a device then holds."""

import pytest
import torch
from torch import nn

import gradtx as gx
from tests.support.runs import Run


def model():
    net = nn.Sequential(nn.Embedding(300, 256), *(nn.Linear(256, 256) for _ in range(40)), nn.BatchNorm1d(256))
    net[1].requires_grad_(False)
    return net.bfloat16()


@pytest.mark.parametrize("state_dtype", [None, "int4"])
@pytest.mark.parametrize("tx", [gx.adamw(), gx.adafactor(), [{"accumulate": 2}, {"galore": {"rank": 8}}]], ids=str)
def test_it_counts_what_the_optimizer_then_makes(tx, state_dtype):
    estimate = gx.estimate_memory(net := model(), tx, state_dtype=state_dtype)
    state = gx.Optimizer(net.named_parameters(), tx, state_dtype=state_dtype).state
    assert estimate.state == sum(each.nbytes for own in state.values() for each in own.values())
    assert estimate.weights == sum(each.nbytes for each in net.state_dict().values())
    assert estimate.gradients == sum(each.nbytes for each in net.parameters() if each.requires_grad)
    assert (estimate.device, estimate.host) == (sum(estimate), 0)


def test_inside_backward_it_counts_the_most_gradients_that_are_alive(planned):
    net, alive = model(), []
    for param in (each for each in net.parameters() if each.requires_grad):
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(each.grad.nbytes for each in net.parameters() if each.grad is not None))
        )
    opt = gx.Optimizer(net.named_parameters(), gx.adamw(), in_backward=True)
    net(torch.arange(4)).sum().backward()
    opt.step()
    assert gx.estimate_memory(net, gx.adamw(), in_backward=True).gradients == pytest.approx(max(alive), rel=0.02)


def test_a_model_of_a_trillion_bytes_gets_a_row_for_each_option(capsys):
    net = nn.Linear(500_000, 500_000, bias=False, device="meta")
    estimate = gx.estimate_memory(net, gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), offload=True)
    assert (estimate.device, estimate.host_weights, estimate.state) == (2e12, 1e12, 0)
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()[3:]]
    assert rows == ["As", "state_dtype='bfloat16'", "state_dtype='int8'", "state_dtype='int4'"]  # None in backward.


def test_4_bit_training_inside_backward_takes_under_3_3_bytes_for_each_parameter():
    net = nn.Sequential(*(nn.Linear(1024, 1024, device="meta") for _ in range(64))).bfloat16()
    tx = gx.chain(gx.adamw(state_dtype=torch.int4), gx.stochastic_round())
    assert gx.estimate_memory(net, tx, in_backward=True).device < 3.3 * sum(each.numel() for each in net.parameters())


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([torch.ones(2)], {}, "takes a model"),
        (nn.LazyLinear(2), {}, "no shape yet"),
        (nn.ReLU(), {}, "no parameter to train"),
        (nn.Linear(2, 2), {"state_dtype": "int3"}, "state_dtype must be"),
        (nn.Linear(2, 2), {"in_backward": True}, "cannot step inside backward"),
    ],
)
def test_bad_input_is_named(given, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gx.estimate_memory(given, gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), **options)


def test_a_users_hyperparameter_may_still_be_called_offload():
    tx = gx.per_tensor("mine", lambda state, grad, param, *, offload: (grad * offload, state), offload=1.0)
    assert Run(tx, [0.0], False, offload=3.0).step([1.0]).p.item() == 3
