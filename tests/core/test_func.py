"""Pure chains under torch.func and torch.compile."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad_and_value, stack_module_state, vmap

import gradtx as gx
from tests.support.runs import assert_close, full_stack, mostly_exhaustive, optimizers

X = torch.linspace(-1, 1, 15).view(5, 3)


def mlp(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(dtype)


def weights(model):
    return {name: param.detach() for name, param in model.named_parameters()}


def make_step(tx):
    model = mlp(0)

    def loss_fn(params):
        return functional_call(model, params, X.to(params["0.bias"].dtype)).square().mean()

    def step(params, state, **hyperparameters):
        grads, loss = grad_and_value(loss_fn)(params)
        updates, state = tx(state, grads, params, loss=loss, **hyperparameters)
        return gx.apply_updates(params, updates), state

    return step


def train(tx, params, step=None, **hyperparameters):
    state, step = tx.init(params), step or make_step(tx)
    for _ in range(3):
        params, state = step(params, state, **hyperparameters)
    return params, gx.metrics(state)


def guarded(tx):
    return gx.chain(gx.record("grad"), gx.skip_on_spike(4), gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), tx)


CHAINS = {name: guarded(tx) for name, tx in optimizers().items()} | {
    "combinators": gx.chain(
        gx.clip_by_norm_history(2.0),
        gx.accumulate(2),
        gx.skip_on_spike(),
        gx.partition(
            {"*.bias": gx.cautious(gx.sgd(0.1))},
            default=gx.record_state(gx.adamw(gx.schedules.cosine(0.1, 5)), ["exp_avg"]),
        ),
        gx.average_weights(),
    )
}


def test_functional_step_equals_the_adapters():
    model = mlp(0)
    params, _ = train(full_stack(), weights(mlp(0)))
    opt = gx.Optimizer(model.named_parameters(), full_stack())
    for _ in range(3):
        opt.zero_grad()
        (loss := model(X).square().mean()).backward()
        opt.step(loss=loss)
    assert_close(params, weights(model))


@pytest.mark.parametrize("name", CHAINS)
def test_vmap_trains_an_ensemble(name):
    if "bf16" in name and not torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched"):
        pytest.skip("this torch cannot vmap a view as another dtype")
    tx, models = CHAINS[name], [mlp(seed) for seed in range(3)]
    step = make_step(tx)
    together = vmap(lambda params: train(tx, params, step))(stack_module_state(models)[0])
    for index, model in enumerate(models):
        own = torch.utils._pytree.tree_map(lambda tensor, index=index: tensor[index].detach(), together)
        # Batched bfloat16 matmuls round differently, and Muon's iteration magnifies that.
        assert_close(own, train(tx, weights(model)), **{"rtol": 0.05, "atol": 0.01} if name == "muon" else {})


def test_vmap_sweeps_hyperparameters_in_one_call():
    tx, params, rates = full_stack(), weights(mlp(0)), torch.tensor([0.001, 0.01, 0.1])
    step = make_step(tx)
    swept, _ = vmap(lambda lr: train(tx, params, step, lr=lr, betas=(lr * 5, 0.99)))(rates)
    for index, lr in enumerate(rates.tolist()):
        assert_close(
            {name: each[index] for name, each in swept.items()}, train(tx, params, lr=lr, betas=(lr * 5, 0.99))[0]
        )


@pytest.mark.parametrize("name", mostly_exhaustive(CHAINS, "adamw_bf16_state", "adafactor", "muon"))
def test_whole_training_step_compiles_as_one_graph(name):
    torch.compiler.reset()
    tx, params = CHAINS[name], weights(mlp(0))
    step = torch.compile(make_step(tx), fullgraph=True, backend="eager")
    assert_close(train(tx, params, step), train(tx, params))


def test_a_new_rate_or_a_nested_tree_does_not_recompile():
    torch.compiler.reset()
    tx, params, graphs = gx.adamw(), {"layers": [{"w": torch.ones(2)}], "b": torch.ones(1)}, []
    step = torch.compile(
        lambda state, lr: tx(state, params, params, lr=lr), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    state = tx.init(params)
    for lr in (0.1, 0.2, 0.3, 0.4):
        expected = tx(state, params, params, lr=lr)
        _, state = result = step(state, torch.tensor(lr))
        assert_close(result, expected)
    assert len(graphs) == 1


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kahan_and_stochastic_rounding_survive_inductor(dtype):
    torch.compiler.reset()
    tx = gx.chain(gx.adamw(1e-3, weight_decay=0, state_dtype=torch.bfloat16), gx.kahan())

    @torch.compile(fullgraph=True)
    def step(params, state):
        updates, state = tx(state, torch.ones_like(params), params)
        return gx.apply_updates(params, updates), state

    params = torch.ones(32, dtype=dtype)
    state = tx.init(params)
    for _ in range(100):
        params, state = step(params, state)
    assert_close(params, [0.9] * 32, rtol=0, atol=2**-8 if dtype == torch.bfloat16 else 2**-10)


@pytest.mark.parametrize("build", [gx.adamw, gx.stable_adamw])
def test_hypergradients_match_finite_differences(build):
    tx, start = guarded(build(0.01)), weights(mlp(0, torch.float64))

    def outcome(lr, beta1, beta2, weight_decay, max_norm):
        params, _ = train(tx, start, lr=lr, betas=(beta1, beta2), weight_decay=weight_decay, max_norm=max_norm)
        return sum(param.sin().sum() for param in params.values())

    point = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (0.05, 0.8, 0.95, 0.1, 0.3)]
    assert torch.autograd.gradcheck(outcome, point, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in CHAINS if name != "muon"])
@pytest.mark.parametrize("direction", [[0.0, 0.0], [0.0, 1.0]])
def test_hypergradients_stay_finite_at_zero_gradients(name, direction):
    tx = gx.chain(CHAINS[name], gx.record("step"))

    def outcome(params, scale):
        state = tx.init(params)
        for _ in range(4):
            grads = {name: scale * param * torch.tensor(direction) for name, param in params.items()}
            updates, state = (
                tx(state, grads, params, loss=1.0, max_norm=scale)
                if name != "combinators"
                else tx(state, grads, params, loss=1.0)
            )
            params = gx.apply_updates(params, updates)
        return sum(param.square().sum() for param in params.values())

    by_params, by_scale = torch.func.grad(outcome, (0, 1))(
        {"a.weight": torch.ones(2, 2), "a.bias": torch.ones(2)}, torch.tensor(1.0)
    )
    assert all(each.isfinite().all() for each in (*by_params.values(), by_scale))
    assert by_params["a.weight"].abs().sum() > 0


@pytest.mark.exhaustive
def test_8_bit_state_runs_under_compile():
    tx, params = gx.adamw(0.1, state_dtype=torch.int8), torch.randn(64, 70)
    arguments = tx(tx.init(params), torch.randn(64, 70), params)[1], torch.randn(64, 70), params
    assert_close(torch.compile(tx, fullgraph=True, backend="aot_eager")(*arguments), tx(*arguments))
