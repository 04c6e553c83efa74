"""The classes for trainers that take a name and keywords, and chains in files."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import gradtx as gx
import gradtx_adapters
from gradtx.config.registry import NAMED
from gradtx_adapters import optimizer_class
from tests.support.runs import assert_close, assert_same_bits, random_tree, saved_and_loaded

CLASSES = {
    name: each for name in gradtx_adapters.__all__ if issubclass(type(each := getattr(gradtx_adapters, name)), type)
}
CLASSES = {name: each for name, each in CLASSES.items() if issubclass(each, gx.Optimizer) and name != "Optimizer"}
FACTORIES = {
    name.replace("_", ""): each
    for name, each in NAMED.items()
    if {"lr", "state_dtype"} <= inspect.signature(each).parameters.keys()
}


def model():
    torch.manual_seed(0)
    return nn.Linear(70, 64, bias=False)


def trained(net, opt, steps=2):
    for seed in range(steps):
        opt.zero_grad()
        if "loss" in opt.inputs:
            opt.observe(loss=1.0)
        (net.weight * random_tree(seed, shapes={"g": (64, 70)})["g"]).sum().backward()
        opt.step()
    return net.weight.detach()


def test_every_optimizer_has_a_class():
    assert FACTORIES.keys() - set(map(str.lower, CLASSES)) == set()


@pytest.mark.parametrize("name", CLASSES)
def test_class_takes_text_and_steps_as_its_factory(name):
    kind, net = CLASSES[name], model()
    more = {"relative_step": "false"} if name == "Adafactor" else {"verbose": "no"} if "With" in name else {}
    opt = kind(net if "With" in name else net.parameters(), lr="1e-2", state_dtype="int8", compile="false", **more)
    got = trained(net, opt)
    assert "compile is False" in opt.explain()
    assert type(pickle.loads(pickle.dumps(opt))) is kind
    assert (
        name == "Prodigy"
        or kind(model() if "With" in name else model().parameters(), lr=0.1, in_backward="true", **more)._in_backward
    )
    if factory := FACTORIES.get(kind.__name__.lower()):
        other = model()
        expected = gx.Optimizer(other.parameters(), factory(1e-2, state_dtype=torch.int8), compile=False)
        assert_close(got, trained(other, expected))
        assert_same_bits(opt.state[net.weight], expected.state[other.weight])
    else:
        assert torch.int8 in {entry.dtype for entry in opt.state[net.weight].values()}


def test_signature_is_the_factorys_between_the_parameters_and_the_options():
    own, theirs = (list(inspect.signature(each).parameters.values()) for each in (gradtx_adapters.SOAP, gx.soap))
    assert own[1 : len(theirs) + 1] == theirs
    assert {"params", "compile", "in_backward"} <= {each.name for each in own}


@pytest.mark.parametrize("kind", [gradtx_adapters.Adam, gradtx_adapters.AdamW])
@pytest.mark.parametrize("betas", ["(0.8, 0.9)", "[0.8,0.9]", ["0.8", "9e-1"], [0.8, 0.9]])
def test_a_pair_is_read_in_each_spelling(kind, betas):
    for opt in (
        kind(model().parameters(), "1e-3", betas),
        kind(params=[{"params": model().parameters()}], betas=betas),
    ):
        assert opt.param_groups[0]["betas"] == (0.8, 0.9)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lr": "fast"}, "lr must be a number"),
        ({"amsgrad": "maybe"}, "amsgrad must be true or false"),
        ({"state_dtype": "int88"}, "state_dtype must be a dtype"),
        ({"betas": "(0.9,)"}, "betas must .* 2"),
        ({"beta": 0.9}, "Did you mean 'betas'"),
    ],
)
@pytest.mark.parametrize("kind", [gradtx_adapters.Adam, gradtx_adapters.AdamW])
def test_a_bad_argument_is_named(kind, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(model().parameters(), **keywords)


def signed_momentum(lr=0.1, label: str = "007", nesterov=False):
    assert (label, type(nesterov)) == ("007", bool)
    sign = gx.per_tensor("sign", lambda state, grad, param: (grad.sign(), state))
    return gx.chain(gx.trace(nesterov=nesterov), sign, gx.scale_by_lr(lr))


SignedMomentum = optimizer_class(signed_momentum)


def test_a_users_factory_gets_all_that_ours_get():
    opt = SignedMomentum(
        (net := model()).parameters(), "0.5", label="007", nesterov="true", state_dtype="bf16", compile=False
    )
    assert (trained(net, opt, 1) - model().weight).abs().mean().item() == pytest.approx(0.5)
    assert opt.state[net.weight]["momentum_buffer"].dtype == torch.bfloat16
    assert type(pickle.loads(pickle.dumps(opt))).__name__ == "SignedMomentum"
    with pytest.raises(TypeError, match="a function that builds a chain"):
        optimizer_class(gx.adamw())


def test_prodigys_groups_show_d_from_the_start_and_after_a_load():
    def made():
        net = model()
        return net, gradtx_adapters.Prodigy([{"params": net.parameters()}, {"params": []}], d0=1e-3, compile=False)

    (net, opt), (_, resumed) = made(), made()
    assert [group["d"] for group in opt.param_groups] == [1e-3] * 2
    for _ in range(4):
        trained(net, opt, 1)
    resumed.load_state_dict(saved_and_loaded(opt.state_dict()))
    d = opt.metrics["prodigy_d"].item()
    assert d > 2e-3
    assert [group["d"] for each in (opt, resumed, copy.deepcopy(opt)) for group in each.param_groups] == [
        pytest.approx(d)
    ] * 6


CHAIN = "- clip_by_global_norm: 1.0  # é\n- adamw: {lr: 3e-4}\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", CHAIN.encode()),
        ("a b.YML", CHAIN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", CHAIN.encode("utf-16")),
        ("a.json", '[\n\t{"clip_by_global_norm": 1},\n\t{"adamw": {"lr": 3e-4}}]'.encode("utf-8-sig")),
    ],
)
def test_a_chain_comes_from_a_file_as_editors_save_it(tmp_path, name, data):
    (path := tmp_path / name).write_bytes(data)
    for tx in (path, str(path)):
        group = gx.Optimizer(model().parameters(), tx).param_groups[0]
        assert (group["lr"], group["max_norm"]) == (3e-4, 1.0)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", b"- adamw: {lr: 1, lr: 2}", "the key 'lr' twice"),
        ("a.json", b'{"adamw": {"lr": 1, "lr": 2}}', "the key 'lr' twice"),
        ("a.yaml", b"# nothing", "is empty"),
        ("a.yaml", b"- adamw:\n\tlr: 1", "line 2"),
        ("a.yaml", CHAIN.encode("cp1252"), "cannot be read"),
        ("a.yaml", b"- !!python/name:os.getcwd", "cannot be read"),
        ("a.yaml", b"- adamw: {rl: 1}", r"a\.yaml\[0\]\.adamw has no argument"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message) as error:
        gx.from_config(tmp_path / name)
    assert name in str(error.value)
