"""A step is whole or absent, wherever a signal arrives."""

import faulthandler
import random
import signal
import sys
import threading

import pytest
import torch

import gradtx as gx
from gradtx.compiler.runtime.operands import Operands
from tests.support.runs import Run, assert_same_bits, full_stack, optimizers, random_tree, saved_and_loaded

SHAPES = {"w": (3, 4), "b": (4,)}


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    # A process that was started in the background ignores it.
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)


def with_signal(action, at, number=signal.SIGINT):
    """Run `action`, with a real signal before its line number `at`. Return how many lines it ran."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if "gradtx" not in frame.f_globals.get("__name__", ""):
            return None
        lines += event == "line"
        if lines == at and event == "line":
            signal.raise_signal(number)
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


def moments(lines):
    """Some from anywhere, and more from the end, where the writes are."""
    draw = random.Random(0)
    return sorted({*draw.sample(range(1, lines), 20), *range(max(1, lines - 150), lines, 3)})


def is_same(got, expected):
    return all(map(torch.equal, *map(torch.utils._pytree.tree_leaves, (got, expected))))


@pytest.mark.parametrize("tx", [full_stack(), optimizers()["muon"]], ids=["fused", "with a fallback"])
def test_ctrl_c_leaves_a_whole_step_or_none(compile, tx):
    run = Run(tx, random_tree(0, shapes=SHAPES), compile).train(range(2))
    inputs, outcomes = {"loss": 1.0} if run.opt.inputs else {}, set()
    saved, before = saved_and_loaded(run.opt.state_dict()), run.snapshot()

    def rewind():
        run.opt.load_state_dict(saved)
        for name, param in run.params.items():
            param.data.copy_(before["params"][name])
        run.opt.explain()  # It looks the new state over, so that the step is an ordinary one.

    def step():
        run.opt.step(**inputs)

    rewind()
    lines, after = with_signal(step, at=0), run.snapshot()
    for at in moments(lines):
        rewind()
        with pytest.raises(KeyboardInterrupt):
            with_signal(step, at)
        outcomes.add(is_absent := is_same(run.snapshot(), before))
        if is_absent:
            step()
        assert_same_bits(run.snapshot(), after)
    assert outcomes == {True, False}


def test_ctrl_c_leaves_a_whole_load_or_none():
    def fresh():
        return Run(full_stack(), random_tree(0, shapes=SHAPES), False).train([0])

    saved, run, before = fresh().train([1]).opt.state_dict(), fresh(), fresh().snapshot()
    lines, after, outcomes = with_signal(lambda: run.opt.load_state_dict(saved), at=0), run.snapshot(), set()
    for at in moments(lines):
        run = fresh()
        with pytest.raises(KeyboardInterrupt):
            with_signal(lambda run=run: run.opt.load_state_dict(saved), at)
        outcomes.add(is_absent := is_same(run.snapshot(), before))
        assert_same_bits(run.snapshot(), before if is_absent else after)
    assert outcomes == {True, False}


def test_a_handler_that_saves_a_checkpoint_sees_a_whole_step(monkeypatch):
    run, seen = Run(gx.adamw(), random_tree(0)).train([0]), []
    monkeypatch.setattr(Operands, "copy_back", lambda *_: signal.raise_signal(signal.SIGTERM))

    def save(*_):
        seen.append(saved_and_loaded(run.opt.state_dict())["state"])

    former = signal.signal(signal.SIGTERM, save)
    try:
        run.train([1])
    finally:
        assert signal.signal(signal.SIGTERM, former) is save
    assert_same_bits(seen, [run.opt.state_dict()["state"]])


def test_a_step_that_fails_while_it_writes_blocks_stepping_and_saving_until_a_load(monkeypatch):
    run = Run(gx.adamw(), random_tree(0)).train([0])
    saved = saved_and_loaded(run.opt.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(Operands, "copy_back", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.train([1])
    for refused in (run.opt.step, run.opt.state_dict):
        with pytest.raises(RuntimeError, match="failed midway"):
            refused()
    run.opt.load_state_dict(saved)
    assert run.train([1]).opt.state[run.params["bias"]]["step"] == 2


def test_a_native_handler_outlives_a_step(tmp_path):
    former = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            Run(gx.sgd(1.0), 0.0).step(1.0)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, former)
    assert "test_a_native_handler" in (tmp_path / "dump").read_text()


def test_another_thread_can_step():
    run = Run(gx.sgd(1.0), 0.0)
    thread = threading.Thread(target=run.step, args=[1.0])
    thread.start()
    thread.join()
    assert run.p == -1
