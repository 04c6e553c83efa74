"""Pickled transforms, pure states and checkpoints of users' rules, as the first release stored them."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

import gradtx as gx
from tests.support.released_rules import released_chains
from tests.support.runs import Run, assert_close

pytestmark = pytest.mark.parametrize("name", released_chains())


def fixture(name):
    return torch.load(Path(__file__).parents[1] / "checkpoints" / f"format1_users_{name}.pt", weights_only=True)


def assert_goes_on(params, saved):
    # Noise follows an entry's position among the rounded ones, which a factor no longer is.
    assert_close(params, saved["params_after"], atol=2e-4)


def test_checkpoint_loads_whole_and_goes_on(name, compile):
    saved = fixture(name)
    run = Run(released_chains()[name], saved["params"], compile)
    run.opt.load_state_dict(saved["optimizer"])
    ours, theirs = (
        [{key: entry.double() for key, entry in state.items() if entry.ndim} for state in each["state"].values()]
        for each in (run.opt.state_dict(), saved["optimizer"])
    )
    assert_close(ours, theirs, rtol=0, atol=0)
    assert_goes_on(run.step(saved["grads"]).step(saved["grads"]).params, saved)


@pytest.mark.parametrize("source", ["built", "pickled"])
def test_pure_state_goes_on(name, source):
    saved, tx = fixture(name), released_chains()[name]
    if source == "pickled":
        if name != "wrappers" and sys.implementation.cache_tag != "cpython-311":
            pytest.skip("It holds the bytecode of Python 3.11.")
        tx = pickle.loads(saved["pickled"])
        assert repr(tx) == repr(released_chains()[name])
    params, state = saved["params"], saved["pure_state"]
    for _ in range(2):
        updates, state = tx(state, saved["grads"], params)
        params = gx.apply_updates(params, updates)
    assert_goes_on(params, saved)
    assert tree_map(lambda entry: entry.dtype, state) == tree_map(lambda entry: entry.dtype, tx.init(params))
