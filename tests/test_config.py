"""Chains to and from plain data."""

import json
import math
import pickle

import pytest
import torch
import yaml

import gradtx as gx
from tests.support.runs import Run, assert_same_bits
from tests.testing.test_kit import PARTS, SHIPPED

MODEL = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))


@gx.register
def scale_by_power(power=0.5, times=1, *, centred=False, inner=None):
    def update(state, grad, param, *, power):
        return times * (grad - centred * grad.mean()).abs() ** power, state

    return gx.chain(gx.per_tensor("power", update, power=power), inner or gx.chain())


@gx.register
def halving(count):
    return 0.5**count


schedules = gx.schedules
MORE = [
    gx.chain(),
    gx.clip(math.inf),
    gx.adamw(torch.tensor(0.25), (schedules.linear(0.5, 0.9, 3), 0.99), state_dtype=torch.int8),
    gx.sgd(schedules.join([0.1, schedules.cosine(0.1, 9), schedules.inverse_sqrt(0.1, 1)], [1, 2]), None),
    gx.sgd(schedules.custom(halving, 1.0)),
    gx.partition({"m*": gx.sgd(0.1), "*": gx.adamw()}),  # Sorting the keys would change it.
    gx.muon(ns_coefficients=[(3.0, -4.0, 2.0)] * 2, split=[1, 2]),
    gx.shampoo(graft=gx.scale_by_rms()),
    gx.skip_on_spike(watch="loss"),
    scale_by_power(schedules.warmup(2.0, 3, 1.0), 0.5, centred=True, inner=gx.chain(gx.clip(1.0), gx.trace())),
]


def trajectory(tx, names=("matrix", "other")):
    return Run(tx, dict.fromkeys(names, torch.ones(3, 3)), False).train(range(3)).snapshot()


@pytest.mark.parametrize("tx", SHIPPED + PARTS + MORE, ids=lambda tx: repr(tx).split("(")[0])
def test_transform_survives_a_yaml_and_a_json_file(tx, tmp_path):
    (file := tmp_path / "chain.yaml").write_text(yaml.safe_dump(config := gx.to_config(tx)))
    expected = trajectory(tx)
    for loaded in (yaml.safe_load(file.read_text()), json.loads(json.dumps(config, allow_nan=False))):
        again = gx.from_config(loaded)
        assert gx.to_config(pickle.loads(pickle.dumps(again))) == config
        assert_same_bits(trajectory(again), expected)


def test_muon_with_adamw_takes_the_model_and_its_config_then_needs_none():
    config = [{"muon_with_adamw": {"lr": "2e-2", "state_dtype": "bf16", "nesterov": "false", "verbose": False}}]
    with pytest.raises(ValueError, match="model=model"):
        gx.from_config(config)
    expected = gx.muon_with_adamw(MODEL, 0.02, state_dtype=torch.bfloat16, nesterov=False, verbose=False)
    again = gx.from_config(yaml.safe_load(yaml.safe_dump(gx.to_config(gx.from_config(config, model=MODEL)))))
    assert_same_bits(*(trajectory(each, ["0.weight", "1.weight"]) for each in (again, expected)))


CLEAN = """
- skip_nonfinite
- clip_by_global_norm: {max_norm: 1.0}
- adamw: {lr: {cosine: {peak: 0.0003, steps: 10000}}, betas: [0.9, 0.95], amsgrad: false, state_dtype: bfloat16}
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.0003", "3e-4"),
        ("0.0003", '" 3E-4"'),
        ("10000", "1e4"),
        ("10000", '"10_000"'),
        ("10000", "10000.0"),
        ("0.95", '"0.95"'),
        ("false", "no"),
        ("false", '"False"'),
        ("bfloat16", "torch.bfloat16"),
        ("bfloat16", "BF16"),
        ("skip_nonfinite", "skip_nonfinite:"),
        ("skip_nonfinite", "skip_nonfinite: {}"),
        ("skip_nonfinite", "chain: [skip_nonfinite]"),
        ("{max_norm: 1.0}", "1"),
        ("cosine", "schedules.cosine"),
        ("\n", "  # a comment\r\n"),
    ],
)
def test_an_ordinary_spelling_gives_the_same_chain(old, new):
    ours, clean = (gx.from_config(yaml.safe_load(text)) for text in (CLEAN.replace(old, new), CLEAN))
    assert gx.to_config(ours) == gx.to_config(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("adamw", "AdamW"), r"config\[2\]: there is no stage 'AdamW'. Did you mean 'adamw'"),
        (CLEAN.replace("betas", "beta"), r"config\[2\].adamw has no argument 'beta'. Did you mean 'betas'"),
        (CLEAN.replace("lr", "learning_rate"), "Did you mean 'lr'"),
        (
            CLEAN.replace("cosine", "cosin"),
            r"config\[2\].adamw.lr: there is no schedule 'cosin'. Did you mean 'cosine'",
        ),
        (CLEAN.replace("10000", "10.5"), r"adamw.lr.cosine.steps must be a whole number, but is 10.5"),
        (CLEAN.replace("0.0003", '"0,0003"'), "peak must be a number.*no comma"),
        (CLEAN.replace("0.95", "1.95"), r"config\[2\].adamw: betas must be in"),
        (CLEAN.replace("0.95", "high"), r"betas\[1\] must be a number"),
        (CLEAN.replace("false", "maybe"), "amsgrad must be true or false"),
        (CLEAN.replace("bfloat16", "bfloat"), "state_dtype must be a dtype"),
        (CLEAN.replace(", steps: 10000", ""), "cosine needs the argument 'steps'"),
        ("- adamw:\n    betas: (0.9, 0.95)", "square brackets"),
        ("- adamw:\n  lr: 0.1", "indent its arguments"),
        ("- sgd: true", "lr must be a number"),
        ("- freeze: 1", "takes no arguments"),
        ("", "config must be a stage"),
        ("- partition: {branches: {1: adamw}}", "in quotes"),
        ("- partition: {branches: [a: adamw, a: lion]}", "twice"),
        ("- partition: {branches: {a: adamw}, by: os.system}", "by must name a function that went through"),
        ("- os.system: echo", "no stage 'os.system'"),
        ("- sgd: __import__('os')", "lr must be a number"),
        ("&loop [*loop]", "depth of a config"),
        ("[&a [" + "freeze, " * 99 + "], &b [" + "*a, " * 99 + "], [" + "*b, " * 99 + "]]", "number of values"),
    ],
    ids=lambda each: each[-25:],
)
def test_a_mistake_is_named_with_its_path(text, message):
    with pytest.raises(ValueError, match=message):
        gx.from_config(yaml.safe_load(text))


def test_what_a_config_cannot_name_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"config\[1\].partition.by is .*gradtx.register"):
        gx.to_config(gx.chain(gx.trace(), gx.partition({"a": gx.trace()}, by=lambda name, param: "a")))
    with pytest.raises(ValueError, match="taken by gradtx"):
        gx.register(lambda: gx.trace(), "adamw")


def test_optimizer_takes_a_config_and_hyperparameters_that_groups_beat():
    a, b, c = (torch.ones(1, requires_grad=True) for _ in range(3))
    groups = [{"params": [a]}, {"params": [b], "lr": 0.5}]
    opt = gx.Optimizer(groups, [{"clip": 1}, "adamw"], lr="3e-4", weight_decay=0.2, betas=["0.5", 0.6], max_delta=2)
    opt.add_param_group({"params": [c]})
    assert [group["lr"] for group in opt.param_groups] == [3e-4, 0.5, 3e-4]
    assert {(each["weight_decay"], each["betas"], each["max_delta"]) for each in opt.param_groups} == {
        (0.2, (0.5, 0.6), 2)
    }
    with pytest.raises(TypeError, match="Did you mean 'betas'"):
        gx.Optimizer([a], "adamw", beta=0.9)
    with pytest.raises(ValueError, match="lr must be in"):
        gx.Optimizer([a], "adamw", lr=-1)


@gx.register
def with_settings(setting=None, label: str = ""):
    return gx.chain()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("10", 10),
        ("0.5", 0.5),
        ("False", False),
        ("007", "007"),
        ("no", "no"),
        ("torch.int8", torch.int8),
    ],
)
def test_text_for_an_argument_of_no_known_kind_is_read_only_where_it_is_plain(text, value):
    read = gx.from_config({"with_settings": text}).call.kwargs["setting"]
    assert (read, type(read)) == (value, type(value))


def test_text_that_would_come_back_as_a_number_needs_an_annotation():
    assert gx.from_config(gx.to_config(with_settings(label="12"))).call.kwargs == {"label": "12"}
    with pytest.raises(ValueError, match=r"with_settings.setting is the text '12'.*Annotate it as str"):
        gx.to_config(with_settings("12"))


def test_a_config_and_a_pickle_show_the_arguments_as_they_were_when_the_chain_was_built():
    betas, branches = [0.5, 0.6], {"m*": gx.trace()}
    tx = gx.chain(gx.adamw(betas=betas), gx.partition(branches, default=gx.chain()))
    config = gx.to_config(tx)
    betas[0], branches["o*"] = 0.1, gx.clip(1.0)
    assert gx.to_config(tx) == gx.to_config(pickle.loads(pickle.dumps(tx))) == config
