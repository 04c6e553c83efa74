"""One row for each rule: the settings to draw, and an independent implementation that takes them."""

import functools
import math
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import gradtx as gx


class Peer:
    """A name in another package, which is imported only when it is called. `make test` installs none of them."""

    def __init__(self, path):
        self._path = path

    def __getattr__(self, name):
        return Peer(f"{self._path}.{name}")

    def __call__(self, *arguments, **keywords):
        return pkgutil.resolve_name(self._path)(*arguments, **keywords)


optax, optimi, prodigyopt = Peer("optax"), Peer("optimi"), Peer("prodigyopt")
pytorch_optimizer, schedulefree, transformers = Peer("pytorch_optimizer"), Peer("schedulefree"), Peer("transformers")


class Row(NamedTuple):
    peer: Callable  # (params, **settings) -> an optimizer
    settings: dict  # Of strategies.
    ours: Callable | None = None  # The default is the public function of the row's name.
    takes_gaps: bool = False  # Whether the peer counts steps for each parameter, so that gradients may be None.
    first: dict = {}  # noqa: RUF012 (the settings for the tests that draw none)


class FromOptax:
    def __init__(self, params, tx):
        self.params, self.tx = params, tx
        self.state = tx.init([each.detach().numpy().copy() for each in params])

    def step(self):
        weights, grads = (
            [each.detach().numpy().copy() for each in some] for some in (self.params, [p.grad for p in self.params])
        )
        updates, self.state = self.tx.update(grads, self.state, weights)
        for param, update in zip(self.params, updates, strict=True):
            param.detach().add_(torch.tensor(np.asarray(update)))


def optaxs(make):
    return lambda params, **settings: FromOptax(params, make(**settings))


def one_of(*values):
    return st.sampled_from(values)


def optax_atan2(lr, betas, weight_decay, a, b):
    """No peer has the paper's form, so this is its formula over Optax's moments."""
    moments = optax.scale_by_adam(*betas)

    def update(grads, state, params):
        state = moments.update(grads, state)[1]
        first, second = (
            optax.tree.bias_correction(*each, state.count) for each in zip((state.mu, state.nu), betas, strict=True)
        )
        return [a * np.arctan2(m, b * np.sqrt(v)) for m, v in zip(first, second, strict=True)], state

    return optax.chain(optax.GradientTransformation(moments.init, update), *descent(lr, weight_decay))


def descent(lr, weight_decay):
    return optax.add_decayed_weights(weight_decay), optax.scale(-lr)


def optax_adopt(lr, betas, weight_decay, decoupled_weight_decay):
    decay, rate = descent(lr, weight_decay)
    rule = optax.contrib.scale_by_adopt(*betas)
    return optax.chain(*((rule, decay) if decoupled_weight_decay else (decay, rule)), rate)


def lookahead_peer(params, k, alpha):
    return pytorch_optimizer.Lookahead(torch.optim.SGD(params, 0.01, 0.9), k, alpha)


def ademamix_peer(params, warmup_steps=0, **settings):
    return pytorch_optimizer.AdEMAMix(params, weight_decouple=True, t_alpha_beta3=warmup_steps or None, **settings)


def adafactor_peer(params, lr=None, **settings):
    return transformers.optimization.Adafactor(params, lr, relative_step=lr is None, **settings)


RATE, DECAY, FLAG = st.floats(1e-4, 0.05), one_of(0.0, 0.01, 0.3), st.booleans()
BETAS = st.tuples(st.floats(0.3, 0.95), st.floats(0.5, 0.999))
THREE_BETAS = st.tuples(st.floats(0.3, 0.95), st.floats(0.5, 0.999), st.floats(0.96, 0.9999))
PLAIN = {"lr": RATE, "weight_decay": DECAY}
ADAM = PLAIN | {"betas": BETAS}
TORCH = {"maximize": FLAG, "eps": one_of(1e-8, 1e-3)}
FREE = {"r": one_of(0.0, 1.0), "weight_lr_power": one_of(1.0, 2.0)}
DECOUPLED = {"decoupled_weight_decay": FLAG}
O = torch.optim  # noqa: E741

FROM_TORCH = {
    "adam": Row(O.Adam, ADAM | TORCH | DECOUPLED | {"amsgrad": FLAG}),
    "adamw": Row(O.AdamW, ADAM | TORCH | {"amsgrad": FLAG}),
    "adamax": Row(O.Adamax, ADAM | TORCH),
    "nadam": Row(O.NAdam, ADAM | TORCH | DECOUPLED | {"momentum_decay": one_of(4e-3, 0.5)}),
    "radam": Row(O.RAdam, ADAM | TORCH | DECOUPLED),
    "adadelta": Row(O.Adadelta, PLAIN | TORCH | {"lr": st.floats(0.1, 1), "rho": st.floats(0.1, 0.99)}),
    "adagrad": Row(O.Adagrad, PLAIN | TORCH | {"lr_decay": DECAY, "initial_accumulator_value": DECAY}),
    "rmsprop": Row(
        O.RMSprop, PLAIN | TORCH | {"alpha": st.floats(0.5, 0.99), "momentum": one_of(0, 0.9), "centered": FLAG}
    ),
    "rprop": Row(
        O.Rprop,
        {
            "lr": RATE,
            "maximize": FLAG,
            "etas": one_of((0.5, 1.2), (0.1, 3)),
            "step_sizes": one_of((1e-6, 50), (0.01, 0.02)),
        },
    ),
    "asgd": Row(O.ASGD, PLAIN | {"maximize": FLAG, "lambd": DECAY, "alpha": st.floats(0.1, 1), "t0": one_of(2, 1e6)}),
    "sgd": Row(
        O.SGD,
        PLAIN | {"maximize": FLAG, "momentum": one_of(0.0, 0.9), "dampening": one_of(0, 0.3)},
        first={"momentum": 0.9, "dampening": 0.3},
    ),
    "sgd, nesterov": Row(
        O.SGD,
        PLAIN | {"momentum": one_of(0.5), "nesterov": one_of(True)},
        gx.sgd,
        first={"momentum": 0.5, "nesterov": True},
    ),
}
CATALOGUE = {name: row._replace(takes_gaps=True) for name, row in FROM_TORCH.items()} | {
    "adafactor": Row(
        adafactor_peer,
        {
            "lr": st.none() | RATE,
            "beta1": one_of(None, 0.9),
            "weight_decay": DECAY,
            "scale_parameter": FLAG,
            "clip_threshold": st.floats(0.3, 2),
            "decay_rate": st.floats(-1, -0.5),
        },
        takes_gaps=True,
    ),
    "adafactor, warmup": Row(adafactor_peer, {"warmup_init": one_of(True)}, gx.adafactor, True, {"warmup_init": True}),
    "stable_adamw": Row(
        lambda params, **settings: optimi.StableAdamW(params, foreach=False, **settings),
        ADAM | {"weight_decay": one_of(0.0, 1e-4, 1e-3), "decouple_lr": FLAG, "max_lr": one_of(None, 0.1)},
        first={"lr": 0.01},
    ),
    "ademamix": Row(
        ademamix_peer, ADAM | {"betas": THREE_BETAS, "alpha": st.floats(0, 8), "warmup_steps": one_of(0, 5)}
    ),
    "prodigy": Row(
        prodigyopt.Prodigy,
        ADAM
        | {
            "lr": st.floats(0.3, 1),
            "d0": one_of(1e-6, 1e-2),
            "d_coef": one_of(1.0, 2.0),
            "growth_rate": one_of(math.inf, 1.5),
            "beta3": one_of(None, 0.8),
        }
        | dict.fromkeys(["decouple", "use_bias_correction", "safeguard_warmup"], FLAG),
        first={"d0": 1e-3},
    ),
    "lamb": Row(optaxs(lambda lr, betas, weight_decay: optax.lamb(lr, *betas, weight_decay=weight_decay)), ADAM),
    "lars": Row(
        optaxs(lambda lr, **settings: optax.lars(lr, **settings)),
        PLAIN | {"momentum": one_of(0.0, 0.9), "trust_coefficient": st.floats(0.1, 1), "eps": DECAY, "nesterov": FLAG},
        first={"lr": 1.0},
    ),
    "adopt": Row(optaxs(optax_adopt), ADAM | DECOUPLED),
    "adan": Row(
        lambda params, proximal, **settings: pytorch_optimizer.Adan(params, weight_decouple=not proximal, **settings),
        ADAM | {"betas": THREE_BETAS, "proximal": FLAG},
    ),
    "adabelief": Row(
        optaxs(lambda lr, betas, weight_decay, eps: optax.adabelief(lr, *betas, eps, eps, weight_decay)),
        ADAM | {"eps": one_of(1e-16, 1e-3)},
    ),
    "yogi": Row(
        optaxs(lambda lr, betas, weight_decay: optax.chain(optax.scale_by_yogi(*betas), *descent(lr, weight_decay))),
        ADAM,
    ),
    "came": Row(
        pytorch_optimizer.CAME,
        ADAM | {"lr": st.floats(1e-4, 1e-2), "betas": THREE_BETAS, "clip_threshold": st.floats(0.3, 2)},
    ),
    "adam_atan2": Row(optaxs(optax_atan2), ADAM | {"a": st.floats(0.5, 2), "b": st.floats(0.5, 2)}),
    "lookahead": Row(
        lookahead_peer,
        {"k": one_of(1, 3), "alpha": st.floats(0, 1, exclude_max=True)},
        lambda k=2, alpha=0.5: gx.lookahead(gx.sgd(0.01, 0.9), k, alpha),
    ),
    "schedule_free_adamw": Row(schedulefree.AdamWScheduleFree, ADAM | FREE | {"warmup_steps": one_of(0, 3)}),
    "schedule_free_sgd": Row(
        schedulefree.SGDScheduleFree,
        PLAIN | FREE | {"momentum": st.floats(0.3, 0.95), "warmup_steps": one_of(0, 3)},
        first={"lr": 0.01},
    ),
    "schedule_free_radam": Row(
        schedulefree.RAdamScheduleFree, ADAM | FREE | {"silent_sgd_phase": FLAG}, first={"silent_sgd_phase": False}
    ),
    "scale_by_trust_ratio": Row(
        optaxs(optax.scale_by_trust_ratio), {"min_norm": one_of(0.0, 2.0), "trust_coefficient": RATE, "eps": DECAY}
    ),
    "centralize": Row(optaxs(optax.centralize), {}),
    "zero_nans": Row(optaxs(optax.zero_nans), {}),
    "keep_params_nonnegative": Row(optaxs(optax.keep_params_nonnegative), {}),
}


def build(name, settings=None):
    row = CATALOGUE[name]
    return (row.ours or getattr(gx, name))(**row.first if settings is None else settings)


_NAMES = """sgd adamw adam stable_adamw adam_atan2 adamax nadam radam adabelief yogi adopt ademamix adan lion adagrad
    rmsprop adadelta rprop asgd adafactor came lamb lars prodigy schedule_free_adamw schedule_free_radam
    schedule_free_sgd muon normuon soap shampoo"""
_SETTINGS = {"sgd": {"lr": 0.01, "momentum": 0.9}, "lars": {"lr": 1.0}}
_SETTINGS |= {name: {"lr": 0.01} for name in ("stable_adamw", "schedule_free_sgd")}
OPTIMIZERS = {name: functools.partial(getattr(gx, name), **_SETTINGS.get(name, {})) for name in _NAMES.split()}
