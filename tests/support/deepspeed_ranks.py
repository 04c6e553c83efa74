"""One gloo rank that trains through DeepSpeed. `launching.py` starts it."""

import csv
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradtx as gx
from gradtx_adapters.deepspeed import attach
from tests.support import launching
from tests.support.ranks import model
from tests.support.runs import assert_close, assert_same_bits, random_tree

STEPS, RESUME, SPIKE = 10, 6, 7
NEED_ATTACH = {
    "clip": gx.chain(gx.clip_by_global_norm(0.1), gx.adamw(0.1)),
    "spike": gx.chain(gx.skip_on_spike(), gx.adamw(0.1)),
    "schedule": gx.adamw(gx.schedules.cosine(0.1, 9)),
}
NEED_FSDP2 = {"lamb": gx.lamb(0.1), "adafactor": gx.adafactor(), "average": gx.schedule_free_adamw()}
SCENARIOS = {}


def scenario(*variants):
    def register(function):
        for variant in variants:
            SCENARIOS[f"{function.__name__}-{variant}"] = functools.partial(function, variant)
        return function

    return register


@gx.once(metrics=["loss"])
def report(state, *, loss):
    return gx.Output(values={"loss": loss})


def guarded():
    guards = gx.skip_on_spike(8, sigma=20.0), gx.clip_by_global_norm(0.1)
    # With so large an eps, the step's size shows a wrong clip.
    return gx.chain(
        gx.stage("report", report), *guards, gx.adamw(gx.schedules.cosine(0.05, 12), eps=0.1, weight_decay=0.5)
    )


def optimizer(net, tx, **options):
    named = list(net.named_parameters())
    groups = [
        {"params": [each for each in named if "weight" in each[0]]},
        {"params": [each for each in named if "bias" in each[0]], "weight_decay": 0.0},
    ]
    return gx.Optimizer(groups, tx, **options)


ZERO = {
    0: {"stage": 0},
    1: {"stage": 1},
    2: {"stage": 2},
    3: {"stage": 3, "sub_group_size": 4},  # It splits a param group.
    "2+offload": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
    "3+offload": {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
}


def config_of(stage, **more):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "zero_optimization": ZERO[stage] | {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
    } | more


def engine_of(tx, stage, **more):
    import deepspeed

    net = model()
    return deepspeed.initialize(model=net, optimizer=optimizer(net, tx), config=config_of(stage, **more))[0]


def batch(step):
    """Four microbatches of two rows, for the ranks in turn. Only the second rank's last has the spike."""
    x = random_tree(step, shapes={"x": (8, 3)})["x"]
    y = x.sum(1, keepdim=True)
    y[-1] += 100 * (step == SPIKE)
    return x, y


def own_microbatches(step):
    return list(zip(*(each.chunk(4) for each in batch(step)), strict=True))[dist.get_rank() :: 2]


def outputs(net):
    with torch.no_grad():
        return net(torch.eye(3, dtype=next(net.parameters()).dtype)).float()


def outputs_after(engine, steps):
    for x, y in (each for step in steps for each in own_microbatches(step)):
        engine.backward((engine(x.to(next(engine.parameters()).dtype)) - y).square().mean())
        engine.step()
    return outputs(engine)


def one_process(tx, steps=STEPS):
    net, logs = model(), []
    opt = optimizer(net, tx, replica_group=False, compile=False)
    for x, y in map(batch, range(steps)):
        opt.zero_grad()
        (loss := (net(x) - y).square().mean()).backward()
        opt.step(**{"loss": loss} if opt.inputs else {})
        logs.append(opt.metrics.as_floats())
    return outputs(net), logs


@scenario(*ZERO)
def guard_and_clip_equal_one_process_and_resume(stage):
    folder = Path(sys.argv[3], f"attached{stage}")
    engine = engine_of(guarded(), stage, csv_monitor={"enabled": True, "output_path": str(folder), "job_name": "log"})
    opt = attach(engine, log_every=1)
    outputs_after(engine, range(RESUME))
    engine.save_checkpoint(folder)
    got, (expected, logs) = outputs_after(engine, range(RESUME, STEPS)), one_process(guarded())
    assert_close(got, expected)
    assert [skip.step for skip in opt.skips()] == [SPIKE + 1]
    for name in ("loss", "total_grad_norm", "skipped") if dist.get_rank() == 0 else ():
        (file,) = folder.glob(f"log/optim?{name}.csv")
        rows = list(csv.reader(file.read_text().splitlines()))[1:]
        assert [float(row[1]) for row in rows] == pytest.approx([log[name] for log in logs], rel=1e-4)
    resumed = engine_of(guarded(), stage)
    opt = attach(resumed)
    resumed.load_checkpoint(folder)
    assert_same_bits(outputs_after(resumed, range(RESUME, STEPS)), got)
    assert [skip.step for skip in opt.skips()] == [SPIKE + 1]


@scenario(1, 3)
def bfloat16_weights_follow_their_float32_copies(stage):
    more = {"data_types": {"grad_accum_dtype": "fp32"}} if stage == 1 else {}  # That has a wrapper of its own.
    opt = attach(engine := engine_of(guarded(), stage, bf16={"enabled": True}, **more))
    assert_close(outputs_after(engine, range(STEPS)), one_process(guarded())[0], atol=0.01)
    assert [skip.step for skip in opt.skips()] == [SPIKE + 1]


@scenario(1, 3)
def adamw_needs_no_attach_and_gets_a_guard_at_a_resume(stage):
    tx, folder = gx.adamw(0.1, weight_decay=0.5), Path(sys.argv[3], f"bare{stage}")
    outputs_after(engine := engine_of(tx, stage), range(3))
    engine.save_checkpoint(folder)
    got = outputs_after(engine, range(3, 6))
    assert_close(got, one_process(tx, 6)[0])
    attach(resumed := engine_of(gx.chain(gx.skip_nonfinite(), tx), stage))
    resumed.load_checkpoint(folder)
    assert_same_bits(outputs_after(resumed, range(3, 6)), got)


@scenario(2)
def chains_that_would_be_wrong_are_refused(stage):
    for tx in NEED_ATTACH.values():
        with pytest.raises(ValueError, match=r"gradtx_adapters\.deepspeed\.attach"):
            outputs_after(engine_of(tx, stage), range(1))
    with pytest.raises(ValueError, match="FSDP2"):
        outputs_after(engine_of(NEED_FSDP2["lamb"], stage), range(1))
    for tx in NEED_FSDP2.values():
        with pytest.raises(ValueError, match="FSDP2"):
            attach(engine_of(tx, stage))
    with pytest.warns(UserWarning, match="gradient_clipping"):
        attach(engine_of(guarded(), stage, gradient_clipping=1.0))


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model()

    def forward(self, x, y=None):
        return self.net(x) if y is None else {"loss": (self.net(x) - y).square().mean()}


def forget_accelerate():
    from accelerate import state

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    # With DeepSpeed it expects GPUs, and would take each rank on the CPU for the only one.
    state.PartialState._prepare_backend = lambda *_: ("gloo", state.DistributedType.MULTI_CPU)


@scenario(2)
def accelerate_equals_one_process(stage):
    import accelerate

    import gradtx_adapters.accelerate

    forget_accelerate()
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config_of(stage))
    accelerator, logged = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2), []
    accelerator.log = lambda values, **_: logged.append(values["optim/loss"])
    net, opt = accelerator.prepare(net := WithLoss(), optimizer(net, guarded()))
    gradtx_adapters.accelerate.attach(accelerator, net, opt, log_every=1)
    for x, y in (each for step in range(STEPS) for each in own_microbatches(step)):
        with accelerator.accumulate(net):
            accelerator.backward(net(x, y)["loss"])
            opt.step()
            opt.zero_grad()
    expected, logs = one_process(guarded())
    assert_close(outputs(net), expected)
    assert logged == pytest.approx([log["loss"] for log in logs], rel=1e-4)


@scenario(3)
def trainer_equals_one_process_and_resumes(stage):
    import transformers

    import gradtx_adapters.transformers

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    def trained(checkpoint=None):
        forget_accelerate()
        config = config_of(stage, gradient_clipping="auto")
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        args = transformers.TrainingArguments(
            folder, deepspeed=config, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=STEPS,
            max_grad_norm=0, weight_decay=0.5, lr_scheduler_type="constant", logging_steps=1, save_steps=RESUME,
            disable_tqdm=True, report_to=[],
        )  # fmt: skip
        data = [{"x": x, "y": y} for step in range(STEPS) for x, y in zip(*batch(step), strict=True)]
        trainer = Trainer(
            WithLoss(), args, train_dataset=data, optimizer_cls_and_kwargs=(gx.Optimizer, {"tx": guarded()})
        )
        gradtx_adapters.transformers.attach(trainer)
        trainer.train(checkpoint)
        return outputs(trainer.model_wrapped), [log for log in trainer.state.log_history if "loss" in log]

    folder = Path(sys.argv[3], f"trainer{stage}")
    (got, history), (expected, logs) = trained(), one_process(guarded())
    assert_close(got, expected)
    assert [log["optim/loss"] for log in history] == pytest.approx([log["loss"] for log in logs], rel=1e-4)
    assert [step for step, log in enumerate(history) if log["optim/skipped"]] == [SPIKE]
    assert_same_bits(trained(str(folder / f"checkpoint-{RESUME}"))[0], got)


if __name__ == "__main__":
    world, rank = sys.argv[1:3]
    os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE=world, RANK=rank, LOCAL_RANK=rank, LOCAL_WORLD_SIZE=world)
    launching.serve(lambda world, name: SCENARIOS[name], *sys.argv[1:])
