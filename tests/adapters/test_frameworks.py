"""Trainer, accelerate and Lightning, for real, with a tiny model."""

import ast
import copy
import importlib
import math
import pkgutil
import re
import runpy
import shlex
import sys
import types
import warnings
from pathlib import Path

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import gradtx as gx
import gradtx_adapters
import gradtx_adapters.accelerate
import gradtx_adapters.transformers
from gradtx_adapters.lightning import GradtxCallback
from tests.support.runs import assert_close, assert_same_bits

STEPS, RESUME, SPIKE, MICROBATCHES = 12, 8, 9, 2

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def guarded():
    @gx.once(metrics=["loss"])
    def report(state, *, loss):
        return gx.Output(values={"loss": loss})

    guards = gx.skip_on_spike(8, sigma=20.0), gx.clip_by_global_norm(1.0)
    return gx.chain(gx.stage("report", report), gx.record("grad"), *guards, gx.adamw(0.01))


def samples(bad=lambda step: 100.0 if step == SPIKE else 0.0):
    """One sample for each microbatch. The first of a step carries that step's fault."""
    generator = torch.Generator().manual_seed(0)
    return [
        {"x": torch.randn(3, generator=generator), "y": torch.tensor([3 + (0.0 if part else bad(step))])}
        for step in range(STEPS)
        for part in range(MICROBATCHES)
    ]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)

    def forward(self, x, y):
        return {"loss": (self.layer(x).float() - y).square().mean()}


def plain_loop(model=None, opt=None, steps=range(STEPS)):
    model = model or Model()
    opt, logs, data = opt or gx.Optimizer(model.named_parameters(), guarded()), [], samples()
    for step in steps:
        opt.zero_grad()
        for sample in data[step * MICROBATCHES : (step + 1) * MICROBATCHES]:
            loss = model(**sample)["loss"]
            (loss / MICROBATCHES).backward()
            opt.observe(loss=loss)
        opt.step()
        logs.append({f"optim/{name}": value for name, value in opt.metrics.as_floats().items()})
    return model, opt, logs


def assert_as_plain_loop(model, logs, every=1):
    expected, _, expected_logs = plain_loop()
    assert [step for step, log in enumerate(expected_logs) if log["optim/skipped"]] == [SPIKE]
    assert_close(model.state_dict(), expected.state_dict())
    logs = [
        {key: value for key, value in log.items() if key.startswith("optim/")} for log in logs if "optim/loss" in log
    ]
    assert_close(logs, expected_logs[every - 1 :: every], rtol=1e-3)


def test_plain_loop_resumes_into_a_spike(tmp_path):
    model, opt, _ = plain_loop(steps=range(RESUME))
    torch.save([model.state_dict(), opt.state_dict()], tmp_path / "checkpoint")
    model, opt, _ = plain_loop(steps=())
    for each, saved in zip((model, opt), torch.load(tmp_path / "checkpoint", weights_only=True), strict=True):
        each.load_state_dict(saved)
    assert plain_loop(model, opt, range(RESUME, STEPS))[2][SPIKE - RESUME]["optim/skipped"] == 1
    assert_same_bits(model.state_dict(), plain_loop()[0].state_dict())


class OrderedTrainer(transformers.Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def hf_trainer(folder, optimizer=None, data=None, patience=20, model=None, **options):
    defaults = {"max_grad_norm": 0.0, "logging_steps": 1, "save_steps": RESUME, "weight_decay": 0.01}
    defaults |= {"gradient_accumulation_steps": MICROBATCHES, "lr_scheduler_type": "constant"}
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=STEPS,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **defaults | options,
    )
    optimizer = optimizer or (gx.Optimizer, {"tx": guarded()})
    trainer = OrderedTrainer(
        model or Model(), args, train_dataset=data or samples(), optimizer_cls_and_kwargs=optimizer
    )
    trainer.get_decay_parameter_names = lambda model: [name for name, _ in model.named_parameters()]
    gradtx_adapters.transformers.attach(trainer, patience=patience)
    return trainer


def test_trainer_gives_the_true_loss_logs_metrics_and_resumes_into_a_spike(tmp_path):
    unbroken, resumed = hf_trainer(tmp_path), hf_trainer(tmp_path)
    unbroken.train()
    assert_as_plain_loop(unbroken.model, unbroken.state.log_history)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{RESUME}"))
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("name", ["AdamW", "StableAdamW", "Adafactor", "Lion", "SkipStepAdamW", "SkipStepLion"])
def test_trainer_builds_a_ready_made_class(tmp_path, name):
    options = {"lr": 0.05} | ({"relative_step": False} if name == "Adafactor" else {})
    trainer = hf_trainer(
        tmp_path, (getattr(gradtx_adapters, name), options), samples(lambda step: 0.0), logging_steps=6
    )
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history if "optim/skipped" in log] == [6, 12]
    assert trainer.model.layer.bias > Model().layer.bias


def test_trainer_warns_of_its_own_clipping_and_of_a_long_run_of_skips(tmp_path):
    trainer = hf_trainer(tmp_path, data=samples(lambda step: math.nan), patience=5, max_grad_norm=1.0, logging_steps=99)
    with pytest.warns(UserWarning, match="in a row"), pytest.warns(UserWarning, match="max_grad_norm=0"):
        trainer.train()


def test_trainer_with_another_optimizer_is_refused(tmp_path):
    with pytest.raises(TypeError, match="gradtx optimizer"):
        hf_trainer(tmp_path, (torch.optim.SGD, {})).train()


@pytest.mark.parametrize("scaled", [False, True])
def test_accelerate_gives_the_true_loss_and_logs_metrics(scaled):
    accelerator, model, logs = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICROBATCHES), Model(), []
    accelerator.log = lambda values, step: logs.append(values)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0) if scaled else None
    model, opt = accelerator.prepare(model, gx.Optimizer(model.parameters(), guarded()))
    gradtx_adapters.accelerate.attach(accelerator, model, opt, log_every=2)
    dropped = samples(lambda step: math.inf)[:MICROBATCHES] if scaled else []
    for sample in dropped + samples():
        with accelerator.accumulate(model):
            accelerator.backward(model(**sample)["loss"])
            opt.step()
            opt.zero_grad()
    assert_as_plain_loop(model, logs, every=2)
    with pytest.warns(UserWarning, match="hides gradient spikes"):
        accelerator.clip_grad_norm_(model.parameters(), 1.0)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = Model().layer

    def training_step(self, batch):
        with torch.autocast("cpu", enabled=False):
            return Model.forward(self, **batch)

    def configure_optimizers(self):
        return gx.Optimizer(self.parameters(), guarded())


class ListLogger(lightning.pytorch.loggers.Logger):
    name, version = "list", 0

    def __init__(self):
        self.logs = []

    def log_metrics(self, metrics, step=None):
        self.logs.append(metrics)

    def log_hyperparams(self, params):
        """There are none."""


def fit(data, checkpoint=None, patience=20, module=Module, **options):
    defaults = {"max_epochs": 2 if checkpoint else 1, "log_every_n_steps": 1, "accumulate_grad_batches": MICROBATCHES}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[GradtxCallback(patience=patience)],
        logger=ListLogger(),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )
    trainer.fit(module(), torch.utils.data.DataLoader(data), ckpt_path=checkpoint)
    return trainer


def test_lightning_gives_the_true_loss_logs_metrics_and_resumes_into_a_spike(tmp_path):
    unbroken = fit(samples(), log_every_n_steps=2)
    assert_as_plain_loop(unbroken.model, unbroken.logger.logs, every=2)
    fit(samples()[: RESUME * MICROBATCHES]).save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(samples()[RESUME * MICROBATCHES :], tmp_path / "half.ckpt")
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())


def test_lightning_with_a_scaler_sees_the_unscaled_loss_and_none_from_a_dropped_step():
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer = fit(samples(lambda step: math.inf)[:MICROBATCHES] + samples(), plugins=[precision])
    assert_as_plain_loop(trainer.model, trainer.logger.logs[1:])


def test_lightning_warns_of_its_own_clipping_and_of_a_long_run_of_skips():
    with pytest.warns(UserWarning, match="in a row"), pytest.warns(UserWarning, match="gradient_clip_val"):
        fit(samples(lambda step: math.nan), patience=5, gradient_clip_val=1.0)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_lightning_may_leave_batches_out():
    class Choosy(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch) if batch_idx >= MICROBATCHES else None

    trainer = fit(samples()[:MICROBATCHES] + samples(), module=Choosy)
    assert_as_plain_loop(trainer.model, trainer.logger.logs[1:])


def test_lightning_resumes_from_a_checkpoint_of_the_evaluation_weights(tmp_path):
    class Averaged(Module):
        def configure_optimizers(self):
            return gx.Optimizer(self.parameters(), gx.chain(guarded(), gx.average_weights(0.5)))

    first = fit(samples()[: RESUME * MICROBATCHES], module=Averaged)
    first.optimizers[0].eval()
    first.save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(samples()[RESUME * MICROBATCHES :], tmp_path / "half.ckpt", module=Averaged)
    assert_same_bits(resumed.model.state_dict(), fit(samples(), module=Averaged).model.state_dict())


def inside_backward():
    return {"tx": gx.chain(gx.skip_on_spike(8, 20.0, watch=["loss"]), gx.adamw(0.01)), "in_backward": True}


def with_accelerate(data, folder, accumulation=1, clipping=0.0):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Model()
    model, opt = accelerator.prepare(model, gx.Optimizer(model.parameters(), **inside_backward()))
    gradtx_adapters.accelerate.attach(accelerator, model, opt)
    for sample in data:
        accelerator.backward(model(**sample)["loss"])
        if clipping:
            accelerator.clip_grad_norm_(model.parameters(), clipping)
        opt.step()
    return model


def with_trainer(data, folder, accumulation=1, clipping=0.0):
    options = {"gradient_accumulation_steps": accumulation, "max_grad_norm": clipping}
    trainer = hf_trainer(folder, (gx.Optimizer, inside_backward()), data, **options)
    trainer.train()
    return trainer.model


def with_lightning(data, folder, accumulation=1, clipping=0.0):
    class Inside(Module):
        def configure_optimizers(self):
            return gx.Optimizer(self.parameters(), **inside_backward())

    return fit(data, module=Inside, accumulate_grad_batches=accumulation, gradient_clip_val=clipping).model


@pytest.mark.parametrize("train", [with_accelerate, with_trainer, with_lightning])
def test_a_step_inside_backward_gets_its_loss_in_time(tmp_path, train):
    data, model = samples()[::MICROBATCHES], Model()
    opt, skips = gx.Optimizer(model.parameters(), inside_backward()["tx"]), 0
    for sample in data:
        opt.zero_grad()
        (loss := model(**sample)["loss"]).backward()
        opt.step(loss=loss)
        skips += opt.metrics["skipped"]
    assert skips == 1
    assert_close(train(data, tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("option", [{"accumulation": 2}, {"clipping": 1.0}], ids=str)
@pytest.mark.parametrize("train", [with_accelerate, with_trainer, with_lightning])
def test_a_framework_may_neither_add_up_nor_clip_gradients_that_are_freed(tmp_path, train, option):
    with pytest.raises(ValueError, match="in_backward=True"):
        train(samples(), tmp_path, **option)


class TwoLayers(Model):
    """A sample's fault blows up the gradient of `gain` alone."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Linear(1, 1, bias=False)

    def forward(self, x, y):
        fault = self.gain.weight.sum() * (y.sum() - 3) ** 2
        return {"loss": super().forward(x, y.clamp(max=3))["loss"] + fault - fault.detach()}


def test_trainer_run_spikes_is_explained_and_resumes_with_a_guard_and_a_cooldown(tmp_path, caplog):
    def trainer_of(tx, **options):
        data = samples(lambda step: {9: math.inf, 10: 100.0}.get(step, 0.0))
        return hf_trainer(tmp_path, (gx.Optimizer, {"tx": tx, **options}), data, model=TwoLayers(), logging_steps=4)

    first = trainer_of(["skip_nonfinite", {"adamw": {"lr": "1e-2"}}])
    first.train()
    (told,) = [each.message for each in caplog.records if each.name == "gradtx"]
    assert re.match(r"Step 10 was skipped by skip_nonfinite.*gain\.weight=inf", told)
    assert [(log["optim/skipped"], log["optim/skipped_total"]) for log in first.state.log_history[:3]] == [
        (0, 0),
        (0, 0),
        (0, 1),
    ]

    checkpoint = tmp_path / f"checkpoint-{RESUME}"
    tx = gx.chain(gx.skip_on_spike(4, 20.0), gx.adamw(gx.schedules.linear(0.004, 0, 4)))
    with pytest.raises(ValueError, match="strict_loading=False"):
        trainer_of(tx).train(str(checkpoint))
    second, moments, rates = trainer_of(tx, strict_loading=False), [], []

    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, *_, optimizer, **__):
            moments.append(copy.deepcopy(optimizer.state_dict()["state"]))

        def on_step_end(self, *_, optimizer, **__):
            rates.append(optimizer.optimizer.metrics["lr"].item())

    second.add_callback(Watcher())
    second.train(str(checkpoint))
    assert_same_bits(moments[0], torch.load(checkpoint / "optimizer.pt")["state"])
    assert_close(rates, [0.004, 0.0, 0.003, 0.002])
    assert [(each.step, each.guard) for each in second.optimizer.optimizer.skips()] == [(10, "skip_on_spike")]


def test_every_skip_between_two_logs_is_told_once(tmp_path, caplog):
    data = samples(lambda step: math.nan if step in (1, 2, 6) else 0.0)
    trainer = hf_trainer(tmp_path, data=data, logging_steps=STEPS)
    trainer.train()
    hf_trainer(tmp_path, data=data).train(str(tmp_path / f"checkpoint-{RESUME}"))
    assert trainer.state.log_history[0]["optim/skipped_total"] == 3
    fit(data, log_every_n_steps=5)
    assert [each.message.split()[1] for each in caplog.records if each.name == "gradtx"] == ["2", "3", "7"] * 2


@pytest.mark.parametrize(
    "rule", [gx.chain(gx.adamw(0.1), gx.average_weights(0.9)), gx.schedule_free_adamw(0.1)], ids=["average", "free"]
)
def test_trainer_saves_the_evaluation_weights_and_resumes_exactly(tmp_path, rule):
    def trainer_of(**options):
        return hf_trainer(
            tmp_path, (gx.Optimizer, {"tx": rule, "weight_decay": 0.01}), samples(lambda step: 0.0), **options
        )

    def saved(folder):
        return safetensors.torch.load_file(tmp_path / folder / "model.safetensors")

    unbroken, resumed, unsaved = trainer_of(), trainer_of(), trainer_of(save_strategy="no")
    unbroken.train()
    unsaved.train()
    unbroken.save_model(str(tmp_path / "final"))
    resumed.train(str(tmp_path / f"checkpoint-{RESUME}"))
    assert_same_bits([each.model.state_dict() for each in (unbroken, resumed)], [unsaved.model.state_dict()] * 2)
    assert not torch.equal(saved("final")["layer.bias"], unbroken.model.layer.bias)
    unbroken.optimizer.eval()
    assert_same_bits([saved("final"), saved(f"checkpoint-{STEPS}")], [dict(unbroken.model.state_dict())] * 2)

    best = trainer_of()
    best.train()
    best.state.best_model_checkpoint = str(tmp_path / f"checkpoint-{RESUME}")
    best._load_best_model()
    best.save_model(str(tmp_path / "best"))
    assert_same_bits(saved("best"), saved(f"checkpoint-{RESUME}"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_swapped", [False, True])
def test_trainers_glue_tells_the_mode_of_a_distributed_checkpoint(tmp_path, is_swapped):
    model = Model()
    opt = gx.Optimizer(model.named_parameters(), gx.schedule_free_adamw())
    if is_swapped:
        opt.eval()
    dcp.save({"optimizer": get_optimizer_state_dict(model, opt)}, checkpoint_id=tmp_path / "optimizer_0")
    assert gradtx_adapters.transformers._has_training_weights(tmp_path) == is_swapped


def test_trainers_decay_times_the_chains_schedule_is_warned_of_and_logged(tmp_path):
    tx = gx.adamw(gx.schedules.linear(1e-3, 0, STEPS))
    trainer = hf_trainer(tmp_path, (gx.Optimizer, {"tx": tx}), lr_scheduler_type="linear")
    with pytest.warns(UserWarning, match="the two multiply"):
        trainer.train()
    assert_close(
        [log["optim/lr"] for log in trainer.state.log_history[:STEPS]],
        [1e-3 * (1 - at / STEPS) ** 2 for at in range(STEPS)],
        atol=0,
    )


def test_trainer_zeroing_the_chains_decay_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="weight_decay of 0.01 by 0.0"):
        hf_trainer(tmp_path, weight_decay=0.0).create_optimizer()
    with warnings.catch_warnings(action="error"):
        hf_trainer(tmp_path).create_optimizer()


def test_a_chain_takes_the_place_of_trainers_optimizer_with_its_groups_and_resumes(tmp_path):
    def made():
        options = {"learning_rate": 0.02, "weight_decay": 0.3, "max_grad_norm": 0, "save_steps": 2, "max_steps": 4}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **options)
        trainer = OrderedTrainer(Model(), args, train_dataset=samples())
        config = ["skip_on_spike", {"partition": {"branches": {"*.weight": "muon"}, "default": "lion"}}]
        gradtx_adapters.transformers.attach(trainer, config, compile=False)
        return trainer

    (unbroken := made()).train()
    (resumed := made()).train(str(tmp_path / "checkpoint-2"))
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())
    groups = [
        (each["param_names"], each["initial_lr"], each["weight_decay"]) for each in resumed.optimizer.param_groups
    ]
    assert groups == [(["layer.weight"], 0.02, 0.3), (["layer.bias"], 0.02, 0.0)]


def test_qlora_trains_in_trainer_as_with_torchs_adamw(tmp_path):
    import peft

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    data = [{"input_ids": torch.arange(8) + at % 3, "labels": torch.arange(8) + at % 3} for at in range(16)]

    def trained(make):
        torch.manual_seed(0)
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=quantization, device_map="cpu"
        )
        model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
        options = {"max_steps": 8, "max_grad_norm": 0, "logging_steps": 1, "per_device_train_batch_size": 2}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **options)
        trainer = OrderedTrainer(model, args, train_dataset=data, optimizers=(opt := make(model), None))
        if isinstance(opt, gx.Optimizer):
            gradtx_adapters.transformers.attach(trainer)
        trainer.train()
        assert torch.uint8 in {param.dtype for param in opt.param_groups[0]["params"]}
        return {name: param.data for name, param in model.named_parameters()}, trainer.state.log_history, opt

    tx = gx.chain(gx.skip_on_spike(), gx.adamw(0.01, eps=1e-4))
    got, logs, opt = trained(lambda model: gx.Optimizer(model.named_parameters(), tx, compile=True))
    assert logs[7]["loss"] < logs[0]["loss"] - 0.05
    assert opt.explain().startswith("Compiled")
    assert_close(got, trained(lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))[0], atol=1e-4)


def lines_of_the_page(start):
    page = (Path(__file__).parents[2] / "docs/guides/frameworks.md").read_text()
    lines = [line for line in page.splitlines() if line.startswith(start)]
    assert lines
    return lines


@pytest.fixture
def chain_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chain.yaml").write_text("- skip_on_spike: {watch: [grad_norm]}\n- lion\n")


def assert_trains(make):
    model = Model()
    opt = make(model.parameters())
    model(**samples()[0])["loss"].backward()
    for _ in range(2):  # SOAP's first step only finds a basis.
        opt.step()
    assert isinstance(opt, gx.Optimizer)
    assert opt.param_groups[0]["lr"] == 0.5
    assert not torch.equal(model.layer.weight, Model().layer.weight)


@pytest.mark.usefixtures("chain_file", "planned")
@pytest.mark.parametrize("line", lines_of_the_page("optim.optimizer_impl"))
def test_verls_line_leads_to_a_call_that_trains(line):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    given = {each.key_or_group[6:]: each.value() for each in OverridesParser.create().parse_overrides(line.split())}
    kind = getattr(importlib.import_module(given["optimizer_impl"]), given["optimizer"])
    assert_trains(lambda params: kind(params, lr=0.5, weight_decay=0.01, **given["override_optimizer_config"]))


@pytest.mark.usefixtures("chain_file", "planned")
@pytest.mark.parametrize("line", lines_of_the_page("--optimizer_type"))
def test_line_of_sd_scripts_leads_to_a_call_that_trains(line):
    _, name, _, *arguments = shlex.split(line)
    keywords = {key: ast.literal_eval(value) for key, value in (each.split("=") for each in arguments)}
    assert_trains(lambda params: pkgutil.resolve_name(name)([{"params": list(params)}], lr=0.5, **keywords))


def plain_trainer(**keywords):
    args = transformers.TrainingArguments(
        "out", max_steps=2, max_grad_norm=0, use_cpu=True, logging_steps=1, report_to=[]
    )
    return transformers.Trainer(Model(), args, train_dataset=samples(), **keywords)


@pytest.mark.usefixtures("chain_file", "planned")
def test_axolotls_lines_attach_the_chain(monkeypatch):
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", types.SimpleNamespace(BasePlugin=object))
    config = yaml.safe_load("\n".join(lines_of_the_page(("plugins:", "gradtx:"))))
    plugin, trainer = pkgutil.resolve_name(config.pop("plugins")[0])(), plain_trainer()
    plugin.post_trainer_create(pkgutil.resolve_name(plugin.get_input_args())(**config), trainer)
    trainer.train()
    assert "optim/grad_norm_z_score" in trainer.state.log_history[0]


@pytest.mark.usefixtures("chain_file", "planned")
def test_llama_factorys_line_attaches_the_chain(monkeypatch):
    def run_exp(callbacks):
        assert sys.argv[1:] == ["train.yaml"]
        trainers.append(plain_trainer(callbacks=callbacks))
        trainers[0].train()

    trainers, (_, _, *command) = [], lines_of_the_page("python -m")[0].split()
    monkeypatch.setitem(sys.modules, "llamafactory.train.tuner", types.SimpleNamespace(run_exp=run_exp))
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_module(command[0], run_name="__main__")
    assert "optim/grad_norm_z_score" in trainers[0].state.log_history[0]


@pytest.mark.parametrize("offload", [False, True])
def test_lightning_does_not_move_offloaded_state_to_the_device(offload):
    opt = gx.Optimizer([param := torch.ones(2, requires_grad=True)], gx.adamw(), offload=offload)
    lightning.fabric.utilities.optimizer._optimizer_to_device(opt, torch.device("meta"))
    assert opt.state[param]["exp_avg"].is_cpu == offload
