"""Errors stay short, offer only near names, and slow work shows on a terminal."""

import inspect
import io
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import gradtx as gx
from gradtx.config.registry import NAMED
from gradtx.core import progress
from gradtx.testing import check_transform

MOST_CHARACTERS = 600
MODEL = nn.Sequential(*(nn.Linear(2, 2) for _ in range(200)))
HUGE = {
    "text": "x" * 9000,
    "numbers": [0.5] * 900,
    "names": [f"name{at}" for at in range(900)],
    "mapping": {f"name{at}": at for at in range(900)},
    "tensor": torch.ones(30, 30),
    "model": MODEL,
    "integer": 10**3000,
    "transforms": [gx.adamw()] * 100,
}
REQUIRED = {
    "tx": gx.adamw(),
    "inner": gx.scale_by_adam(),
    "model": MODEL,
    "params": list(MODEL[0].parameters()),
    "branches": {"*": gx.sgd(0.1)},
}


def is_required(argument):
    return argument.default is argument.empty and argument.kind != argument.VAR_POSITIONAL


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call()
        except Exception as error:
            return [str(error)]
    return [str(each.message) for each in caught]


def too_long(calls):
    messages = {name: said(call) for name, call in calls.items()}
    assert any(messages.values())
    return {name: each[:150] for name, found in messages.items() for each in found if len(each) > MOST_CHARACTERS}


@pytest.mark.parametrize("huge", HUGE)
def test_no_argument_makes_a_long_error(huge):
    calls = {}
    others = gx.Optimizer, gx.from_config, gx.to_config, gx.register, gx.per_tensor, gx.Codec, gx.within, gx.plot_run
    for function in (*NAMED.values(), *others):
        named = [each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
        needed = {each.name: REQUIRED.get(each.name, 1) for each in named if is_required(each)}
        for each in named:
            args, keywords = [], needed | {each.name: HUGE[huge]}
            if each.kind == each.VAR_POSITIONAL:
                args, keywords = [*needed.values(), HUGE[huge]], {}
            calls[function.__name__, each.name] = lambda f=function, a=args, k=keywords: f(*a, **k)
    assert too_long(calls) == {}


def test_no_large_model_or_long_name_makes_a_long_error():
    params, long = dict(MODEL.named_parameters()), HUGE["text"]
    renamed = {f"other.{name}": param for name, param in params.items()}
    tx = gx.adamw()

    def optimizer(named=params, **options):
        return gx.Optimizer(named.items(), tx, compile=False, **options)

    apart = gx.Optimizer([{"params": [each]} for each in params.items()], tx)
    unnamed = gx.Optimizer([{"params": [each]} for each in params.values()], tx)
    calls = {
        "other names": lambda: optimizer().load_state_dict(optimizer(renamed).state_dict()),
        "other groups": lambda: optimizer().load_state_dict(apart.state_dict()),
        "other positions": lambda: optimizer().load_state_dict(unnamed.state_dict()),
        "the model's state": lambda: optimizer().load_state_dict(MODEL.state_dict()),
        "other gradients": lambda: tx(tx.init(params), renamed, params),
        "another state": lambda: tx(tx.init(renamed), params, params),
        "other weights": lambda: optimizer().load_float32_weights(renamed),
        "no branch": lambda: gx.partition({f"name{at}": tx for at in range(300)}).init(params),
        "step": lambda: optimizer().step(**{long: 1}),
        "keyword": lambda: optimizer(**{long: 1}),
        "law": lambda: check_transform(tx, only=[long]),
        "stage": lambda: gx.from_config([{long: {}}]),
        "argument": lambda: gx.from_config([{"adamw": {long: 1}}]),
        "value": lambda: gx.from_config([{"adamw": {"lr": long}}]),
        "branch": lambda: gx.from_config([{"partition": {"branches": {long: "adam_"}}}]),
    }
    assert all(map(said, calls.values()))
    assert too_long(calls) == {}


@pytest.mark.parametrize(
    ("name", "offer"),
    [
        ("adamW", "adamw"),
        ("admaw", "adamw"),
        ("clip_global_norm", "clip_by_global_norm"),
        ("skip_spike", "skip_on_spike"),
        ("newton", None),
        ("kfac", None),
        ("lbfgs", None),
        ("x", None),
    ],
)
def test_only_a_near_name_is_offered(name, offer):
    (message,) = said(lambda: gx.from_config([name]))
    assert f"Did you mean {offer!r}?" in message if offer else "Did you mean" not in message


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.written:
            self.written.notify_all()
            return super().write(text)

    def wait_for(self, text):
        with self.written:
            return self.written.wait_for(lambda: text in self.getvalue(), 60)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0.0)
    monkeypatch.setattr(progress, "INTERVAL", 0.001)


def test_slow_work_shows_what_it_does_and_erases_that(at_once, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def slow(expected):
        return gx.per_tensor("slow", lambda state, grad, param: (grad * terminal.wait_for(expected), state))

    check_transform(slow("checking law 1 of 1, finite"), only=["finite"], max_examples=5)
    gx.Optimizer([torch.ones(2, requires_grad=True)], slow("compiling the step")).explain()
    assert "checking law 1 of 1, finite" in terminal.getvalue()
    assert "compiling the step" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r\x1b[K")


@pytest.mark.parametrize(("stream", "rank"), [(io.StringIO, "0"), (Terminal, "1")])
def test_a_log_file_and_further_ranks_show_no_progress(at_once, monkeypatch, stream, rank):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("LOCAL_RANK", rank)
    threads = threading.active_count()
    with progress.showing("working"):
        assert threading.active_count() == threads
    assert sys.stderr.getvalue() == ""


def test_quick_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "DELAY", 3600.0)
    with progress.showing("working"):
        pass
    assert sys.stderr.getvalue() == ""


def test_a_keyword_for_one_branch_is_not_offered_the_name_that_sets_all():
    tx, params = gx.partition({"a": gx.lion()}, default=gx.lion()), {"a": torch.ones(1), "b": torch.ones(1)}
    (message,) = said(lambda: tx(tx.init(params), params, params, **{"default/weight_decay": 0.1}))
    assert "'default/add_decayed_weights.weight_decay'" in message
    assert "'weight_decay'" not in message
