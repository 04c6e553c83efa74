"""Seeded random rules of the kind that users write. They are continuous, so that rounding cannot tip a result."""

import math
import random

import torch

import gradtx as gx

SHAPES = {"tall": (7, 3), "square": (4, 4), "column": (5, 1), "conv": (3, 2, 5), "bias": (5,)}

_UNARY = [
    torch.tanh,
    torch.sin,
    torch.sigmoid,
    torch.erf,
    torch.relu,
    lambda x: x.abs().log1p(),
    lambda x: (x * x + 1) ** -0.7,
    lambda x: x.clamp(-0.5, 1.5),
    lambda x: 2 - x,
    lambda x: x / math.sqrt(x.numel()),
    lambda x: x.clone().mul_(0.5).add_(1),
    lambda x: x.flatten().view_as(x),
]
_BINARY = [
    torch.add,
    torch.maximum,
    torch.hypot,
    lambda x, y: (x * y).tanh(),
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: x.lerp(y, 0.3),
    lambda x, y: torch.where(x > y, x - y, 0.0),
]
_REDUCING = [
    torch.sum,
    torch.mean,
    torch.amax,
    torch.amin,
    lambda x, dims, keepdim: torch.linalg.vector_norm(x, 2, dims, keepdim),
    lambda x, dims, keepdim: x.var(dims, correction=0, keepdim=keepdim),
]
# These need more than a shard, or do not fuse.
_POSITIONAL = [
    lambda x: x.cumsum(0),
    lambda x: x.flip(-1),
    lambda x: x * torch.arange(x.shape[-1], device=x.device),
    lambda x: x + torch.arange(len(x), device=x.device).view(-1, *[1] * (x.ndim - 1)),
    lambda x: x * len(x) / x.shape[-1],
]


def random_rule(seed, length=7):
    def init(param):
        return {"each": torch.zeros_like(param), "rows": param.new_zeros(len(param)), "all": param.new_zeros(())}

    def update(state, grad, param, *, gain):
        draw = random.Random(seed)
        rows = state["rows"].view(-1, *[1] * (grad.ndim - 1))
        values = [param, state["each"] + state["all"], grad * gain + rows]
        for _ in range(length):
            x, y, kind, axes = values[-1], draw.choice(values), draw.random(), draw.choices(range(6), k=2)
            if kind < 0.3:
                values.append(draw.choice(_UNARY)(x))
            elif kind < 0.6:
                values.append(draw.choice(_BINARY)(x, y))
            elif kind < 0.93:
                dims = sorted({axis % x.ndim for axis in axes})
                values.append(y + draw.choice(_REDUCING)(x, dims, keepdim=True).tanh())
            else:
                values.append(draw.choice(_POSITIONAL)(x))
        each, by_row, overall = draw.choices(values[3:], k=3)
        new = {"each": each.tanh(), "rows": by_row.reshape(len(grad), -1).mean(1), "all": overall.amax().tanh()}
        return values[-1], new

    return gx.per_tensor(f"random{seed}", update, init, gain=0.5)


def random_chain(seed):
    draw = random.Random(seed)
    gate = draw.choice([gx.chain(), gx.mask_zero_grads(), gx.clip_by_global_norm(3.0), gx.accumulate(2)])
    return gx.chain(gate, random_rule(seed), gx.scale_by_lr(0.1))


def gradients(seed, dtype):
    """Three steps', with zeros, and with one that is missing."""
    generator = torch.Generator().manual_seed(seed)
    steps = [
        {name: torch.randn(shape, generator=generator).clamp(min=-1).add(1).to(dtype) for name, shape in SHAPES.items()}
        for _ in range(3)
    ]
    del steps[1]["square"]
    return steps
