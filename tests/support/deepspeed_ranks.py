"""One gloo rank that trains through DeepSpeed's ZeRO. `launching.py` starts it."""

import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradtx as gx
from tests.support import launching
from tests.support.ranks import model, train
from tests.support.runs import assert_close, assert_same_bits, random_tree

REFUSED = {
    "clip": gx.chain(gx.clip_by_global_norm(0.1), gx.adamw(0.1)),
    "guard": gx.chain(gx.skip_nonfinite(), gx.adamw(0.1)),
    "spike": gx.chain(gx.skip_on_spike(), gx.adamw(0.1)),
    "schedule": gx.adamw(gx.schedules.cosine(0.1, 9)),
    "lamb": gx.lamb(0.1),
    "adafactor": gx.adafactor(),
}


def optimizer(net, tx, **options):
    named = list(net.named_parameters())
    groups = [
        {"params": [each for each in named if "weight" in each[0]]},
        {"params": [each for each in named if "bias" in each[0]], "weight_decay": 0.0},
    ]
    return gx.Optimizer(groups, tx, **options)


def engine_of(tx, stage):
    import deepspeed

    net = model()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
    }
    return deepspeed.initialize(model=net, optimizer=optimizer(net, tx), config=config)[0]


def outputs_after(engine, steps):
    for step in steps:
        x = random_tree(step, shapes={"x": (8, 3)})["x"].chunk(2)[dist.get_rank()]
        engine.backward((engine(x) - x.sum(1, keepdim=True)).square().mean())
        engine.step()
    with torch.no_grad():
        return engine(torch.eye(3))


def adamw_equals_one_process_and_resumes(stage):
    tx, net = gx.adamw(0.1, weight_decay=0.5), model()
    engine, folder = engine_of(tx, stage), Path(sys.argv[3], f"stage{stage}")
    outputs_after(engine, range(3))
    engine.save_checkpoint(folder)
    got = outputs_after(engine, range(3, 6))
    train(net, optimizer(net, tx, replica_group=False), range(6))
    assert_close(got, net(torch.eye(3)))
    resumed = engine_of(tx, stage)
    resumed.load_checkpoint(folder)
    assert_same_bits(outputs_after(resumed, range(3, 6)), got)


def chains_that_need_more_than_a_slice_are_refused(stage):
    for tx in REFUSED.values():
        with pytest.raises(ValueError, match="DeepSpeed"):
            outputs_after(engine_of(tx, stage), range(1))


SCENARIOS = {
    f"{function.__name__}-{stage}": functools.partial(function, stage)
    for function in (adamw_equals_one_process_and_resumes, chains_that_need_more_than_a_slice_are_refused)
    for stage in (1, 2, 3)
}

if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE=sys.argv[1], RANK=sys.argv[2], LOCAL_RANK=sys.argv[2])
    launching.serve(lambda world, name: SCENARIOS[name], *sys.argv[1:])
