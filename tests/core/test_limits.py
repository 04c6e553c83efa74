"""Absurd settings are refused at once, and settings at a limit work."""

import functools
from pathlib import Path

import pytest
import torch

import gradtx as gx
from gradtx.compiler.tracing import recorder, tracer
from gradtx.core import limits
from tests.support.runs import Run, assert_close, transformed
from tests.support.user_rules import rule


def repeated(wrap, times):
    return functools.reduce(lambda tx, _: wrap(tx), range(times), gx.sgd(0.5))


def doubled_schedule(times):
    return functools.reduce(lambda each, _: gx.schedules.join([each, each], [1]), range(times), 1.0)


ABSURD = {
    "window": (lambda: gx.skip_on_spike(10**9), "1,000,000"),
    "watched": (lambda: gx.skip_on_spike(10**6, watch=[f"x{index}" for index in range(99)]), "10,000,000"),
    "ns_steps": (lambda: gx.muon(ns_steps=10**9), "1,000"),
    "nested_partitions": (lambda: repeated(lambda tx: gx.partition({"*": tx}), 1000), "32"),
    "doubled_chain": (lambda: repeated(lambda tx: gx.chain(tx, tx), 99), "10,000"),
    "doubled_partition": (lambda: repeated(lambda tx: gx.partition({"a": tx, "b": tx}), 99), "10,000"),
    "branches": (lambda: gx.partition(dict.fromkeys(map(str, range(10**5)), gx.chain())), "10,000"),
    "doubled_schedule": (lambda: doubled_schedule(99), "1,000"),
    "values": (lambda: gx.per_tensor("many", lambda s, g, p, *, x: (g, s), x=[1.0] * 10**5), "1,000"),
    "names": (lambda: gx.record_state(gx.adamw(), list(map(str, range(10**4)))), "1,000"),
    "accumulate": (lambda: gx.accumulate(10**30), "1,000,000,000,000,000"),
    "schedule_steps": (lambda: gx.schedules.cosine(1.0, 10**400), "1,000,000,000,000,000"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_setting_is_refused_with_its_limit(name):
    build, limit = ABSURD[name]
    with pytest.raises(ValueError, match=f"at most {limit}, which is gradtx's limit"):
        build()


def test_settings_at_their_limits_work(compile):
    nested = repeated(lambda tx: gx.partition({"*": tx}), limits.MOST_NESTED_PARTITIONS)
    run = Run(gx.chain(gx.skip_on_spike(limits.MOST_WINDOW), nested), [1.0], compile)
    assert run.step([1.0], loss=1.0).p.item() == 0.5


def long_rule(grad, param):
    return functools.reduce(lambda x, _: x + 1, range(50), grad)


def test_rule_with_too_many_operations_runs_through_torch(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_FUSED_OPERATIONS", 40)
    run = transformed(rule(long_rule), [1.0], True)
    assert run.p.item() == 51
    assert "over 40 operations" in run.opt.explain()


def test_chain_with_too_many_operations_runs_eagerly(monkeypatch):
    monkeypatch.setattr(tracer, "MOST_NODES", 40)
    with pytest.warns(RuntimeWarning, match="over 40 operations"):
        assert_close(transformed(rule(long_rule), torch.ones(2), None).p, [51, 51])


def test_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "limits.md").read_text()
    for name in (name for name in vars(limits) if name.startswith("MOST_")):
        assert f"| {getattr(limits, name):,} |" in page, name
