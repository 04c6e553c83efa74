"""Find the batch, and then the example, that caused a loss spike."""

import torch
from torch import nn

import gradtx as gx

torch.manual_seed(0)
x = torch.randn(12_800, 16)
y = x[:, :4].sum(1, keepdim=True) + 0.1 * torch.randn(len(x), 1)
y[7_777] = 999.0  # The fault to find: a placeholder where a label was missing.

model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
tx = gx.chain(gx.record("grad"), gx.skip_on_spike(window=32, holdout=16), gx.adamw(1e-2))
opt = gx.Optimizer(model.named_parameters(), tx)

rows_of_step, history = {}, []
for step, rows in enumerate(torch.randperm(len(x)).split(64), start=1):  # The optimizer counts steps from 1 too.
    loss = nn.functional.mse_loss(model(x[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step(loss=loss)
    rows_of_step[step] = rows
    history.append({"loss": loss.detach(), **opt.metrics})

for skip in opt.skips():
    rows = rows_of_step[skip.step]
    with torch.no_grad():
        losses = nn.functional.mse_loss(model(x[rows]), y[rows], reduction="none")
    worst = rows[losses.argmax()]
    print(f"Step {skip.step} was skipped, with a loss of {skip.values['loss']:.2e}.")
    print(f"  The largest gradient was that of {next(iter(skip.parameters))}.")
    print(f"  The worst example is row {worst}, whose label is {y[worst].item():.1f}.")

gx.plot_run(history).savefig("spike.png")
