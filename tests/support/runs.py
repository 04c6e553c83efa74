"""An optimizer over a dict of parameters, stepped with given gradients."""

import io
import itertools

import pytest
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map

import gradtx as gx

DEVICE = None  # Of a run's parameters. With none, they stay where they are.
SHAPES = {"embed": (6, 3), "weight": (3, 4), "bias": (4,), "conv": (2, 2, 3), "gain": ()}
ALL_STATS = ("norm", "l1", "rms", "avg", "min", "max")


def exhaustive(*values):
    return pytest.param(*values, marks=[pytest.mark.exhaustive, pytest.mark.slow])


def mostly_exhaustive(values, *usual):
    """Only the `usual` ones run in `make test`."""
    assert set(usual) <= set(values)
    return [each if each in usual else exhaustive(each) for each in values]


def full_stack(window=128):
    return gx.chain(
        gx.record("grad"), gx.skip_on_spike(window), gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), gx.adamw(0.01)
    )


def optimizers():
    """One of each, for tests that must hold for all."""
    return {
        "adamw": gx.adamw(0.01, amsgrad=True),
        "adamw_bf16_state": gx.adamw(0.01, state_dtype=torch.bfloat16),
        "stable_adamw": gx.stable_adamw(0.01),
        "adafactor": gx.adafactor(beta1=0.9, weight_decay=0.1),
        "lion": gx.lion(0.01, weight_decay=0.1, record_cosine=True),
        "sgd": gx.sgd(0.01, 0.9, nesterov=True, weight_decay=0.1),
        "muon": gx.partition({"matrix": gx.muon(0.01)}, by=matrix_or_not, default=gx.adamw(0.01)),
        "schedule_free": gx.schedule_free_adamw(0.01, weight_decay=0.1),
    }


def matrix_or_not(name, param):
    return "matrix" if param.ndim == 2 else "other"


def random_tree(seed, dtype=torch.float32, shapes=SHAPES, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return {name: (scale * torch.randn(shape, generator=generator)).to(dtype) for name, shape in shapes.items()}


def saved_and_loaded(state_dict):
    stream = io.BytesIO()
    torch.save(state_dict, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


class Run:
    def __init__(self, tx, params, compile=True, dtype=None, devices=None, **options):
        """`params` maps names to tensors or lists. Anything else is the one parameter, `p`.

        The parameters take the `devices` in turn.
        """
        params = params if isinstance(params, dict) else {"p": params}
        self.params = {
            name: torch.as_tensor(value, dtype=dtype).detach().to(device, copy=True)
            for (name, value), device in zip(params.items(), itertools.cycle(devices or [DEVICE]))
        }
        self.opt = gx.Optimizer(
            [(n, p.requires_grad_()) for n, p in self.params.items()], tx, compile=compile, **options
        )

    def step(self, grads, **inputs):
        grads = grads if isinstance(grads, dict) else {"p": grads}
        for name, param in self.params.items():
            grad = grads.get(name)
            param.grad = None if grad is None else torch.as_tensor(grad, dtype=param.dtype, device=param.device).clone()
        self.opt.step(**inputs)
        return self

    def train(self, seeds):
        """Step with random gradients, and with a calm loss if the chain wants one."""
        shapes = {name: param.shape for name, param in self.params.items()}
        for seed in seeds:
            self.step(
                random_tree(seed, shapes=shapes), **{"loss": 1 + seed % 3 / 10} if "loss" in self.opt.inputs else {}
            )
        return self

    @property
    def p(self):
        return self.params["p"].detach()

    def metric(self, name):
        return self.opt.metrics[name].item()

    def snapshot(self):
        params = {name: param.detach() for name, param in self.params.items()}
        state = {name: self.opt.state[param] for name, param in self.params.items()}
        return tree_map(
            torch.clone, {"params": params, "state": state, "shared": self.opt.param_groups[0]["gradtx"]["shared"]}
        )


def assert_same_bits(got, expected):
    def described(tree):
        leaves = {keystr(path): leaf.detach() for path, leaf in tree_leaves_with_path(tree) if leaf is not None}
        return {
            path: leaf.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for path, leaf in leaves.items()
        }

    torch.testing.assert_close(described(got), described(expected), rtol=0, atol=0)


def assert_close(got, expected, rtol=1e-4, atol=1e-5):
    if isinstance(got, torch.Tensor):
        expected = torch.as_tensor(expected, dtype=got.dtype, device=got.device)
    torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True, check_device=False)


def transformed(tx, grads, compile, dtype=None):
    """A run after one step from zero, whose parameters are therefore the updates."""
    grads = grads if isinstance(grads, dict) else {"p": grads}
    zeros = {name: torch.zeros_like(torch.as_tensor(grad, dtype=dtype)) for name, grad in grads.items()}
    return Run(tx, zeros, compile).step(grads)


def side_by_side(tx, make_peer, compile, seed=0, shapes=SHAPES, steps=8, gaps=True, atol=1e-5):
    run = Run(tx, random_tree(seed, shapes=shapes), compile)
    theirs = {name: param.requires_grad_() for name, param in random_tree(seed, shapes=shapes).items()}
    peer = make_peer(list(theirs.values()))
    getattr(peer, "train", lambda: None)()
    for step in range(steps):
        grads = random_tree(seed + step + 1, shapes=shapes, scale=10.0 ** (step % 3 - 1))
        for position, (name, param) in enumerate(theirs.items()):
            grads[name] = None if gaps and (step + position) % 4 == 3 else grads[name]
            param.grad = None if grads[name] is None else grads[name].clone()
        run.step(grads)
        peer.step()
        assert_close(run.params, theirs, atol=atol)
    return run, peer, theirs
