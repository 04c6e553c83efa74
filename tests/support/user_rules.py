"""Rules of the kinds that users write, for both back ends' tests."""

import math

import torch

import gradtx as gx

SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, 1e-6, -0.3, 40.0, math.inf, -math.inf, math.nan]


def rule(function):
    return gx.per_tensor("custom", lambda state, grad, param: (function(grad, param), state))


def all_of(functions):
    """One stage that keeps each function's result as a state entry."""

    def update(state, grad, param):
        return grad, {name: function(grad, param).to(grad.dtype) for name, function in functions.items()}

    return gx.per_tensor("all", update, lambda param: dict.fromkeys(functions, param))


def _tame(x):
    return x.nan_to_num(0.7, 9.0, -9.0)


_UNARY = (
    "abs atan ceil cos erf exp exp2 expm1 floor isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num neg"
)
_UNARY += " reciprocal relu round rsqrt sigmoid sign sin sqrt square tanh trunc"
_BINARY = "add copysign div eq ge gt le logical_and logical_or logical_xor lt maximum minimum mul ne sub"
POINTWISE = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in _UNARY.split()},
    **{name: getattr(torch, name) for name in _BINARY.split()},
    **{f"pow{power}": lambda x, y, power=power: _tame(x) ** power for power in (0, 3, 0.5, -0.5, -2, 1.7, 5)},
    "pow": lambda x, y: _tame(x) ** _tame(y).clamp(-9, 9),
    "rpow": lambda x, y: 0.9**x,
    "atan2": lambda x, y: torch.atan2(_tame(x), _tame(y)),
    "hypot": lambda x, y: torch.hypot(_tame(x), _tame(y)),
    "remainder": lambda x, y: _tame(x).float() % 0.75 + _tame(y) % 2,
    "floor_divide": lambda x, y: _tame(x).float() // 0.75,
    "exact_at_powers": lambda x, y: (10 ** _tame(x).double().clamp(0, 9).round()).floor().log10().floor(),
    "large_whole": lambda x, y: (
        (_tame(x).long() * 123456789012345678 + 12345) % 1009 + _tame(x).long() // (_tame(y).long() | 1)
    ),
    "whole": lambda x, y: (_tame(x).long() * 3 % 4 + (_tame(y).int() << 2) // 3 - (~_tame(x).int() >> 1)).abs(),
    "clamp": lambda x, y: x.clamp(-1, 2) + x.clamp(min=y) + x.clamp_max(0.25),
    "lerp": lambda x, y: _tame(x).lerp(_tame(y), 0.25) + _tame(x).lerp(_tame(y), 0.75),
    "addc": lambda x, y: x.addcmul(x, y, value=2).addcdiv(y, x, value=0.5),
    "alpha": lambda x, y: torch.add(x, y, alpha=2) - torch.sub(1 - x, y, alpha=3),
    "masks": lambda x, y: x.masked_fill((y > 0) & ~(x < 1) | (x == y), 7) * (y != 1),
    "halves": lambda x, y: x.bfloat16() * y.bfloat16() + x.half().bfloat16(),
    "constants": lambda x, y: torch.full_like(x, 2) * torch.tensor(0.5, device=x.device) + x.new_tensor(3.0),
}


def _in_place(grad, param):
    return grad.clone().mul_(0.5).addcmul_(grad, param).clamp_(min=-1)


FUSABLE = {
    "trust_ratio": lambda g, p: g * p.norm() / (g.norm() + 1e-6),
    "numel": lambda g, p: g / (g.norm() / math.sqrt(g.numel())),
    "fan": lambda g, p: g * max(1, g.shape[0] / g.shape[-1]) + torch.ones(g.shape, device=g.device),
    "centralize": lambda g, p: g - g.mean(dim=tuple(range(1, g.ndim)), keepdim=True),
    "first_axis": lambda g, p: g / g.abs().amax(0) + g.sum(0, keepdim=True).expand_as(g),
    "apart_axes": lambda g, p: g * g.sum((0, -1), keepdim=True) + g.amin(1, keepdim=True),
    "moments": lambda g, p: (g - g.mean()) / g.std() + g.var(0, correction=0) + g.max() - g.min(),
    "norms": lambda g, p: g * (g.norm(1) + g.norm(math.inf) + g.norm(3) + g.count_nonzero()),
    "dot": lambda g, p: g * torch.dot(g.flatten(), p.reshape(-1)),
    "rows": lambda g, p: g * g.flatten(1).norm(dim=1).view(-1, *[1] * (g.ndim - 1)),
    "any": lambda g, p: torch.where((g > 0).any() & ~(g > 0).all(), g, -g),
    "normalize": lambda g, p: torch.nn.functional.normalize(g, dim=-1),
    "in_place": _in_place,
    "device": lambda g, p: g.to(p.device) * (1 if g.device.type == "meta" else 2),
}

_OUTSIDE = torch.tensor(2.0)
UNFUSABLE = {
    "matmul": (lambda g, p: g @ p.T @ p, "matmul"),
    "sort": (lambda g, p: g.sort().values, "sort"),
    "item": (lambda g, p: g * g.norm().item(), "on the host"),
    "branch": (lambda g, p: g if g.sum() > 0 else -g, "on the host"),
    "size_branch": (lambda g, p: g.abs() if g.numel() > 10 else g, "different sizes"),
    "captured": (lambda g, p: g * _OUTSIDE, "not among its arguments"),
    "data": (lambda g, p: (x := g.clone(), setattr(x, "data", g * 2))[0], "assigns"),
    "slice": (lambda g, p: g - g[:1], "slice"),
    "view_write": (lambda g, p: (x := g.clone(), x.view(-1).mul_(2))[0], "view"),
}


@gx.factory
def polar_factor(**options):
    """A matrix rule as a user writes it, for one matrix."""

    @gx.each_tensor(**options)
    def update(state, grad, param):
        left, _, right = torch.linalg.svd(grad.nan_to_num(), full_matrices=False)
        return gx.Output(left @ right)

    return gx.per_tensor("polar", update)


def in_scaled_int16(tx):
    """A wrapper that stores each element-wise entry as whole multiples of one scale."""

    def encode(value):
        scale = (value.abs().amax() / 32767).clamp(min=1e-30)
        return (value / scale).round().short(), {"scale": scale}

    codec = gx.Codec(encode, lambda stored, *, scale: stored * scale)
    return gx.map_stages(tx, lambda stage: stage.replace(codec=codec))


def absmax(dtype, block=32):
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max

    def encode(value):
        scale = (value.abs().amax() / largest).clamp(min=1e-30)
        scaled = (value / scale).clamp(-largest, largest)
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), {"scale": scale}

    return gx.Codec(encode, lambda stored, *, scale: stored.float() * scale, block=block)


def with_codec(tx, codec):
    return gx.map_stages(tx, lambda stage: stage.replace(codec=codec))


def in_absmax_blocks(tx, dtype, block=32):
    return with_codec(tx, absmax(dtype, block))
