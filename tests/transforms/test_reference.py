"""Replays trajectories that were recorded from OLMo, OLMo-core, ModernBERT and transformers."""

import json
from pathlib import Path

import pytest
import torch

import gradtx as gx
import gradtx_adapters
from tests.support.runs import Run, assert_close

FOLDER = Path(__file__).parents[1] / "reference"
STATS = ("min", "max", "avg", "norm")


def _adamw(s):
    return gx.adamw(1e-3, s["betas"], s["eps"], s["weight_decay"])


def _spike(s, watch):
    return gx.skip_on_spike(s["rolling_interval_length"], s["sigma_factor"], watch)


def _stable(s):
    return gx.chain(gx.record("grad", stats=("l1", "norm")), gx.stable_adamw(1e-3, **s))


def _adafactor(s):
    return gx.adafactor(None if s["relative_step"] else 1e-3, **{k: v for k, v in s.items() if k != "relative_step"})


CHAINS = {
    "selective_adamw": lambda s: gx.chain(
        gx.record("grad"), gx.clip_by_global_norm(s["max_grad_norm"]), gx.mask_zero_grads(), _adamw(s)
    ),
    "adamw_metrics": lambda s: gx.chain(
        gx.record("grad", STATS),
        gx.record_params(STATS),
        gx.clip_by_global_norm(s["max_grad_norm"]),
        gx.record_state(gx.scale_by_adam(s["betas"], s["eps"]), ["exp_avg", "exp_avg_sq"], STATS),
        gx.scale_by_lr(1e-3),
        gx.record("step", ("norm", "max")),
        gx.add_decayed_weights(s["weight_decay"], after_lr=True),
    ),
    "selective_lion": lambda s: gx.chain(gx.mask_zero_grads(), gx.lion(1e-3, s["betas"], s["weight_decay"], True)),
    "adaptive_clip": lambda s: gx.clip_by_norm_history(s["max_grad_norm_ratio"], s["beta"]),
    "skip_step_adamw": lambda s: gx.chain(
        _spike(s, ("loss", "grad_norm")), gx.clip_by_global_norm(s["max_grad_norm"]), _adamw(s)
    ),
    "skip_step_lion": lambda s: gx.chain(_spike(s, ("loss",)), gx.lion(1e-3, s["betas"], s["weight_decay"])),
    "stable_adamw": _stable,
    "stable_adamw_decoupled": _stable,
    "adafactor_relative": _adafactor,
    "adafactor_scheduled": _adafactor,
}
OUR_NAMES = {"l1_norm": "grad.l1", "l2_norm": "grad.norm"}


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def tensors(values):
    return {name: torch.tensor(value) for name, value in values.items()}


def check(expect, params, metrics):
    if "params" in expect:
        assert_close(params, tensors(expect["params"]))
    if "skipped" in expect:
        assert bool(metrics["skipped"]) == expect["skipped"]
    for name, value in expect.get("metrics", {}).items():
        assert_close(metrics[OUR_NAMES.get(name, name)], value)


def test_every_file_has_a_chain():
    assert {path.stem for path in FOLDER.glob("*.json")} == set(CHAINS)


@pytest.mark.parametrize("name", CHAINS)
def test_pure_chain_replays(name):
    data = load(name)
    tx, params = CHAINS[name](data["settings"]), tensors(data["params"])
    state = tx.init(params)
    for step in data["steps"]:
        updates, state = tx(state, tensors(step["grads"]), params, **{k: step[k] for k in ("lr", "loss") if k in step})
        params = gx.apply_updates(params, updates)
        check(step["expect"], params, gx.metrics(state))
        if "clipped_grads" in step["expect"]:
            assert_close(updates, tensors(step["expect"]["clipped_grads"]))


@pytest.mark.parametrize("name", CHAINS)
def test_optimizer_replays(name, compile):
    data = load(name)
    run = Run(CHAINS[name](data["settings"]), data["params"], compile)
    for step in data["steps"]:
        if "lr" in step:
            run.opt.param_groups[0]["lr"] = step["lr"]
        if "clipped_grads" in step["expect"]:
            for param in run.params.values():
                param.data.zero_()
        run.step(step["grads"], **{k: step[k] for k in ("loss",) if k in step})
        check(
            {"params": step["expect"].get("clipped_grads")} if "clipped_grads" in step["expect"] else {}, run.params, {}
        )
        check(step["expect"], run.params, run.opt.metrics)
    assert ("Fallback" not in run.opt.explain()) == compile


def _skip_settings(s):
    return {key: value for key, value in s.items() if key not in ("watch_grad_norm", "max_grad_norm")}


CLASSES = {
    "selective_adamw": lambda p, s: gradtx_adapters.AdamW(p, **{k: v for k, v in s.items() if k != "max_grad_norm"}),
    "adamw_metrics": lambda p, s: gradtx_adapters.AdamW(
        p, record_update_metrics=True, **{k: v for k, v in s.items() if k != "max_grad_norm"}
    ),
    "selective_lion": lambda p, s: gradtx_adapters.Lion(p, record_update_metrics=True, **s),
    "skip_step_adamw": lambda p, s: gradtx_adapters.SkipStepAdamW(p, **_skip_settings(s)),
    "skip_step_lion": lambda p, s: gradtx_adapters.SkipStepLion(p, **_skip_settings(s)),
    "stable_adamw_decoupled": lambda p, s: gradtx_adapters.StableAdamW(p, 1e-3, **s),
    "adafactor_relative": lambda p, s: gradtx_adapters.Adafactor(p, **s),
    "adafactor_scheduled": lambda p, s: gradtx_adapters.Adafactor(p, 1e-3, **s),
}


@pytest.mark.parametrize("name", CLASSES)
def test_ready_made_class_replays_in_its_originals_loop(name):
    data = load(name)
    settings, params = data["settings"], {k: v.requires_grad_() for k, v in tensors(data["params"]).items()}
    opt = CLASSES[name](list(params.items()), settings)
    for step in data["steps"]:
        opt.param_groups[0].update({"lr": step["lr"]} if "lr" in step else {})
        for key, grad in tensors(step["grads"]).items():
            params[key].grad = grad
        if settings.get("max_grad_norm"):
            norm = torch.nn.utils.clip_grad_norm_(params.values(), settings["max_grad_norm"])
        if settings.get("watch_grad_norm"):
            opt.latest_grad_norm = norm
        expect = step["expect"]
        if "skipped" in expect:
            opt.latest_loss = torch.tensor(1e9)
            opt.latest_loss = torch.tensor(step["loss"])
            assert opt.get_step_factor() == 1 - expect["skipped"]
        opt.step()
        if "skipped" in expect:
            assert opt.step_skipped == expect["skipped"] == 1 - opt.get_step_factor()
            assert opt.latest_loss == torch.tensor(step["loss"])
        own = {k: v for k, v in expect.get("metrics", {}).items() if k.startswith(("step/", "update_cos"))}
        check(expect | {"metrics": own}, params, opt.metrics)
        if name.startswith("stable"):
            assert_close(opt.grad_norms, tensors(expect["metrics"]))
