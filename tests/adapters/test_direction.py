"""Warnings of chains that do not step downhill."""

import warnings

import pytest
import torch

import gradtx as gx
from tests.support.catalogue import OPTIMIZERS
from tests.support.runs import Run
from tests.support.user_rules import rule

PARAMS = {"weight": torch.ones(2, 2), "other": torch.ones(2, 2)}


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gx.chain(gx.skip_nonfinite(), gx.scale_by_adam()), "applies no learning rate.*scale_by_lr"),
        (gx.chain(gx.adamw(), gx.scale_by_lr(0.1)), "applies 2 learning rates"),
        (gx.chain(gx.prodigy(), gx.scale_by_lr(0.1)), "applies 2 learning rates"),
        (gx.partition({"other": gx.chain()}, default=gx.adamw()), "branch 'other' applies no learning rate.*freeze"),
        (gx.shampoo(graft=gx.adamw()), "applies 2 learning rates"),
        (gx.chain(gx.qk_clip(), gx.adamw()), "qk_clip before scale_by_lr"),
    ],
)
def test_chain_of_shipped_stages_with_no_rate_or_two_warns(tx, message):
    with pytest.warns(UserWarning, match=message):
        Run(tx, PARAMS, False)


@pytest.mark.parametrize(
    "tx",
    [
        *(make() for make in OPTIMIZERS.values()),
        gx.chain(gx.scale_by_adam(), rule(lambda grad, param: -0.1 * grad)),
        gx.chain(gx.partition({"other": gx.scale_by_lion()}, default=gx.scale_by_adam()), gx.scale_by_lr(0.1)),
        gx.partition({"other": gx.freeze()}, default=gx.adamw()),
        gx.lookahead(gx.cautious(gx.adamw())),
        gx.chain(gx.adamw(), gx.qk_clip()),
        gx.low_rank(gx.partition({"other": gx.freeze()}, default=gx.adamw()), 1),
    ],
    ids=lambda tx: repr(tx)[:20],
)
def test_sound_chain_gets_no_warning(tx):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Run(tx, PARAMS, False)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_can_maximize(name):
    grads = {name: torch.randn(2, 2) for name in PARAMS}
    rising, falling = (Run(OPTIMIZERS[name](maximize=each), PARAMS, False) for each in (True, False))
    for _ in range(7):
        rising.step(grads)
        falling.step({name: -grad for name, grad in grads.items()})
    torch.testing.assert_close(rising.params, falling.params, rtol=0, atol=0)
    assert not torch.equal(rising.params["weight"].cpu(), PARAMS["weight"])
