"""Trainer, accelerate and Lightning, for real, with a tiny model."""

import math

import accelerate
import lightning
import pytest
import torch
import transformers
from torch import nn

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


def hf_trainer(folder, optimizer=None, data=None, patience=20, **options):
    defaults = {"max_grad_norm": 0.0, "logging_steps": 1, "save_steps": RESUME, "weight_decay": 0.01}
    defaults |= {"gradient_accumulation_steps": MICROBATCHES}
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=STEPS,
        lr_scheduler_type="constant",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **defaults | options,
    )
    optimizer = optimizer or (gx.Optimizer, {"tx": guarded()})
    trainer = OrderedTrainer(Model(), args, train_dataset=data or samples(), optimizer_cls_and_kwargs=optimizer)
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
