"""Finds the state entries that can be negative, by running a stage's rules on a few numbers of either sign.

A codec cannot tell from the stored values: a block of momentum may be all positive, like one of second moments.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradtx.core.devices import HOST, keeping_random_state
from gradtx.core.invocation import Invocation
from gradtx.core.randomness import RANDOM_KEY
from gradtx.core.rules import Entries

if TYPE_CHECKING:
    from gradtx.core.stages import Stage


def signed_entries(stage: "Stage", init: Callable[[Tensor], Entries], ndim: int) -> frozenset[str]:
    """Those that change their sign when the gradients and the weight do.

    That one falls below zero would prove less, since a made-up decay rate can do that to a second moment.
    """

    def find() -> frozenset[str]:
        shape = (1,) * (ndim - 2) + (4,) * min(ndim, 2)
        values = torch.arange(1, 1 + math.prod(shape), dtype=torch.float32).cos().reshape(shape)
        plain, negated = (_final_state(stage, init, each) for each in (values, -values))
        floats = [name for name, entry in plain.items() if entry.is_floating_point() and name in negated]
        return frozenset(name for name in floats if (plain[name] * negated[name] < 0).any())

    # Another thread is outside the caller's vmap, fake tensors and default device.
    with keeping_random_state(HOST), ThreadPoolExecutor(1) as thread:
        return thread.submit(find).result()


def _final_state(stage: "Stage", init: Callable[[Tensor], Entries], param: Tensor) -> Entries:
    """A function that cannot run on made-up arguments is passed over. If its fault is real, a step shows it."""
    known, state = _made_up_keywords(stage), Entries()
    with contextlib.suppress(Exception):
        state = init(param)
    for grad, rule in itertools.product((param, param**3), [rule for rule in stage.rules if rule.per_tensor]):
        keywords = dict.fromkeys(rule.required, torch.tensor(0.5, dtype=torch.float64))
        own = (*(spec.name for spec in stage.hyperparameters), *stage.fixed) if rule.takes_any else ()
        keywords |= {name: known[name] for name in (*rule.required, *rule.optional, *own) if name in known}
        with contextlib.suppress(Exception):
            result = Invocation(stage.name, rule, HOST, state, (grad, param), keywords).run()
            state, known = state | result.state, known | result.offers
    return state


def _made_up_keywords(stage: "Stage") -> dict[str, Any]:
    """A hyperparameter is not left at its default, which may be a 0 that a param group changes."""
    known: dict[str, Any] = {"stored_dtype": torch.float32, "has_gradient": torch.tensor(True), "next_state": {}}
    for spec in stage.hyperparameters:
        low, high = spec.interval.low, spec.interval.high
        value = torch.tensor(0.5 if low < 0.5 < high else _inside(low, high), dtype=torch.float64)
        known[spec.name] = (value,) * spec.length if spec.length else value
    return {RANDOM_KEY: torch.tensor(0), **known, **stage.fixed}


def _inside(low: float, high: float) -> float:
    return (low + min(high, low + 2)) / 2 if low >= 0.5 else (max(low, high - 2) + high) / 2
