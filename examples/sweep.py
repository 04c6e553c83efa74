"""Train one small model at five learning rates at once, with torch.func.vmap."""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

import gradtx as gx

torch.manual_seed(0)
rates = torch.logspace(-5, -1, 5)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw())


def sample(size):
    x = torch.randn(size, 8)
    return x, x[:, :2].sin().sum(1, keepdim=True)


def loss_of(params, x, y):
    return nn.functional.mse_loss(functional_call(model, params, x), y)


def step(params, state, lr, x, y):
    """One step of one run."""
    updates, state = tx(state, grad(loss_of)(params, x, y), params, lr=lr)
    return gx.apply_updates(params, updates), state


# Each run has its own weights, state and rate, stacked along dimension 0. All runs share the batch.
params = {name: torch.stack([p.detach()] * len(rates)) for name, p in model.named_parameters()}
state = vmap(tx.init)(params)
for _ in range(200):
    params, state = vmap(step, in_dims=(0, 0, 0, None, None))(params, state, rates, *sample(64))

losses = vmap(loss_of, in_dims=(0, None, None))(params, *sample(1024))
for lr, loss in zip(rates, losses, strict=True):
    print(f"lr {lr:.0e}: validation loss {loss:.2f}")
print(f"The best rate is {rates[losses.argmin()]:.0e}.")
