"""LaProp (Ziyin et al. 2020, arXiv:2002.04839): Adam that normalizes the gradient before it takes the momentum."""

import torch
from torch import nn

import gradtx as gx
from gradtx.testing import check_transform


@gx.factory
def scale_by_laprop(betas=(0.9, 0.999), eps=1e-15):
    def init(param):
        step = torch.zeros((), dtype=torch.int64, device=param.device)
        return {"step": step, "m": torch.zeros_like(param), "v": torch.zeros_like(param)}

    def update(state, grad, param, *, betas, eps):
        step = state["step"] + 1
        v = betas[1] * state["v"] + (1 - betas[1]) * grad * grad
        normalized = grad / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        m = betas[0] * state["m"] + (1 - betas[0]) * normalized
        return m / (1 - betas[0] ** step), {"step": step, "m": m, "v": v}

    return gx.per_tensor("laprop", update, init, betas=betas, eps=eps)


def laprop(lr=1e-3, weight_decay=0.0):
    return gx.chain(scale_by_laprop(), gx.add_decayed_weights(weight_decay), gx.scale_by_lr(lr))


if __name__ == "__main__":
    check_transform(laprop())
    print("LaProp obeys every law of the test kit.")

    for dtype in (torch.float32, torch.int8):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
        opt = gx.Optimizer(model.named_parameters(), gx.with_state_dtype(laprop(), dtype))
        for _ in range(300):
            x = torch.randn(128, 64)
            loss = nn.functional.mse_loss(model(x), x[:, :4].sum(1, keepdim=True))
            opt.zero_grad()
            loss.backward()
            opt.step()
        size = sum(entry.nbytes for state in opt.state.values() for entry in state.values())
        print(f"{dtype}: loss {loss:.2f}, {size / 1000:.0f} kB of state. {opt.explain().splitlines()[-1]}")
