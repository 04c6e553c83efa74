"""One gloo rank of torchtitan's own trainer, with its debug Llama. `launching.py` starts it.

torchtitan expects a GPU. Here its device is the CPU, its attention is torch's plain one, and its data is made up.
"""

import functools
import inspect
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import launching

if __name__ == "__main__":
    from torch.distributed import pipelining
    from torchtitan.tools import utils

    # Only its experts' runtime uses these, which torch 2.14 lacks.
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)
    utils.device_type, utils.device_module = (
        "cpu",
        mock.MagicMock(
            device_count=lambda: 1,
            get_device_name=lambda _: "cpu",
            get_device_properties=lambda _: SimpleNamespace(total_memory=1),
            memory_stats=lambda _: {},
        ),
    )

from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components import optim as titan
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.llama3.flavors import build_model_config
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

import gradtx as gx
from gradtx_adapters.torchtitan import Optim
from tests.support.ranks import whole
from tests.support.runs import assert_close, assert_same_bits

LENGTH, STEPS, RESUME, SPIKE = 16, 8, 5, 7
LAYOUTS = {
    "fsdp": {},
    "pipeline": {
        "pipeline_parallel_degree": 2,
        "num_pp_microbatches": 2,
        "pipeline_parallel_schedule": "Interleaved1F1B",
    },
}


class Tokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, tokenizer_path):
        super().__init__()

    encode = decode = get_vocab_size = None


class Counting(BaseDataLoader):
    """Two sequences a step, which count through four tokens. The second one of the step `SPIKE` has unseen labels."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, dp_world_size, dp_rank, **_):
        self.ranks, self.rank, self.seen = dp_world_size, dp_rank, 0

    def __iter__(self):
        while True:
            number, self.seen = self.seen + self.rank, self.seen + self.ranks
            tokens = (torch.arange(LENGTH + 1) + number) % 4
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:] + 100 * (number == 2 * SPIKE - 1),
                positions=torch.arange(LENGTH),
                padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
                loss_token_counts=torch.tensor(LENGTH),
                routing_token_counts=torch.tensor([LENGTH]),
            )

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state_dict):
        self.seen = state_dict["seen"]


def attention(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):
    heads = (each.transpose(0, 1)[None] for each in (q_THK, k_THK, v_THV))
    out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    return out[0].transpose(0, 1)


SCHEDULE = titan.LRSchedulersContainer.Config(warmup_steps=2, total_steps=STEPS, min_lr_factor=0.5)
GUARD = {"skip_on_spike": {"window": 4, "sigma": 3, "watch": ["loss"]}}
MUON = [{"clip_by_global_norm": 1.0}, {"muon_with_adamw": {"lr": 1e-2, "ns_steps": 2}}]


def chain(tx):
    return Optim.Config(tx=tx, lr_scheduler=SCHEDULE)


def train(optim, layout, folder, load_step=-1, steps=STEPS):
    """The weights that this rank has at the end, what was logged at each step, and the messages of gradtx."""
    parallelism = ParallelismConfig(**LAYOUTS[layout])
    config = llama3_debugmodel(LENGTH, parallelism=parallelism, attn_backend="flex")
    config.model = build_model_config("debugmodel", seq_len=LENGTH, attn_backend="flex", parallelism=parallelism)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:2], []
    config.optim, config.tokenizer, config.dataloader = optim, Tokenizer.Config(), Counting.Config()
    config.dump_folder, config.debug.seed, config.activation_remat = str(Path(sys.argv[3], folder)), 0, None
    training = config.training
    training.steps, training.num_tokens_per_microbatch_per_dp_rank = steps, LENGTH
    training.mixed_precision_param, training.disable_cuda_graphs = "float32", True
    config.checkpointer = CheckpointManager.Config(
        interval=RESUME, load_step=load_step, load_only=load_step > 0, last_save_model_only=False
    )
    _clear_sharding_prop_cache()  # It would hand this trainer the mesh of the last.
    trainer, logs = config.build(), {}
    trainer.metrics_processor.logger = mock.Mock(log=lambda metrics, step: logs.update({step: metrics}))
    with (
        mock.patch.object(logging.getLogger("gradtx"), "warning") as warning,
        mock.patch("torchtitan.trainer.time.sleep"),
        mock.patch("torchtitan.distributed.utils.set_pg_timeouts"),  # It names a GPU.
    ):
        trainer.train()
    weights = {name: param.detach() for part in trainer.engine.model_parts for name, param in part.named_parameters()}
    trainer.close()
    return whole(weights), logs, [str(call.args[1]) for call in warning.call_args_list]


def skipped(logs):
    return [step for step, log in logs.items() if log["optim/skipped"]]


@gx.once(metrics=["loss"])
def report(state, *, loss):
    return gx.Output(values={"loss": loss})


def muon_with_a_guard_skips_a_spike_and_resumes(layout):
    def tx(model):
        return gx.chain(gx.stage("report", report), gx.from_config([GUARD, *MUON], model=model))

    weights, logs, messages = train(chain(tx), layout, layout)
    assert skipped(logs) == [SPIKE]
    assert [text.partition(":")[0] for text in messages] == [f"Step {SPIKE} was skipped by skip_on_spike"]
    assert logs[STEPS]["optim/loss"] < logs[1]["optim/loss"] / 2
    if dist.get_rank() == 1:  # It has the last stage.
        assert_close(
            [log["optim/loss"] for log in logs.values()], [log["loss_metrics/global_avg_loss"] for log in logs.values()]
        )
    resumed, logs, messages = train(chain(tx), layout, layout, RESUME)
    assert (list(logs), skipped(logs), len(messages)) == (list(range(RESUME + 1, STEPS + 1)), [SPIKE], 1)
    assert_same_bits(resumed, weights)
    other = next(each for each in LAYOUTS if each != layout)
    resharded, logs, messages = train(chain(tx), other, layout, RESUME)
    assert (skipped(logs), len(messages)) == ([SPIKE], 1)
    shared = weights.keys() & resharded.keys()
    assert_close({name: resharded[name] for name in shared}, {name: weights[name] for name in shared}, atol=2e-3)


def a_run_of_torchtitans_adamw_goes_on_with_a_guard(layout):
    own = titan.OptimizersContainer.Config(
        optimizers=[titan.AdamW.Config(pattern=".*", lr=1e-3, eps=1e-4, fused=False)]
    )
    expected, theirs, _ = train(titan.Optim.Config(optimizer=own, lr_scheduler=SCHEDULE), layout, f"adamw-{layout}")
    adamw = gx.adamw(1e-3, (0.9, 0.95), 1e-4, weight_decay=0.1)
    tx = gx.chain(gx.skip_on_spike(), gx.clip_by_global_norm(1.0), adamw)
    weights, logs, _ = train(chain(tx), layout, f"adamw-{layout}", RESUME)
    assert_close(weights, expected, atol=1e-5)
    # The norm is that of all stages' gradients, before the clip.
    assert [log["grad_norm"] for log in logs.values()] == pytest.approx(
        [theirs[at]["grad_norm"] for at in logs], rel=1e-3
    )
    assert min(log["grad_norm"] for log in logs.values()) > 1


def a_guard_and_narrow_state_are_added_at_a_resume(layout):
    train(chain(MUON), layout, "unguarded", steps=RESUME)
    expected, _, _ = train(chain(MUON), layout, "unguarded", RESUME)
    config = Optim.Config(tx=["skip_on_spike", *MUON], lr_scheduler=SCHEDULE)
    weights, logs, messages = train(config, layout, "unguarded", RESUME)
    assert ["skip_on_spike" in each for each in messages] == [True] * (dist.get_rank() == 0)
    assert "optim/loss_z_score" in logs[STEPS]
    assert_same_bits(weights, expected)
    config.options = {"state_dtype": "int8"}
    assert_close(train(config, layout, "unguarded", RESUME)[0], expected, atol=1e-2)


def settings_that_a_chain_replaces_are_refused(_):
    for keywords in ({"max_norm": 1.0}, {"enable_cuda_graph": True}):
        with pytest.raises(ValueError, match=r"clip_by_global_norm|enable_cuda_graph"):
            Optim.Config(tx="adamw", **keywords)


def with_known_keywords(function):
    known = inspect.signature(function).parameters
    return lambda *args, **keywords: function(*args, **{key: each for key, each in keywords.items() if key in known})


def bridge_to_torch_2_14():
    """torchtitan is written for the next release, and passes a few options that this one lacks."""
    fsdp.MixedPrecisionPolicy = with_known_keywords(torch.distributed.fsdp.MixedPrecisionPolicy)
    schedule = pipelining.ScheduleInterleaved1F1B
    schedule.__init__, step = with_known_keywords(schedule.__init__), schedule.step
    schedule.step = lambda self, loss_kwarg_mbs, finalize_gradients, **keywords: step(
        self, loss_kwargs=loss_kwarg_mbs[0] | {"loss_metrics": None}, **keywords
    )


def find(world, name):
    function, layout = name.split("-")
    return functools.partial(globals()[function], layout)


if __name__ == "__main__":
    os.environ.update(WORLD_SIZE=sys.argv[1], RANK=sys.argv[2], LOCAL_RANK=sys.argv[2])
    FlexInnerAttention.forward = attention
    FlexInnerAttention.Config.build_attention_metadata = lambda *_, **__: None
    # gloo cannot multiply while it sums, not even by 1.
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda self, by: (
        divide(self, by),
        self.set_force_sum_reduction_for_comms(True),
    )
    if torch.__version__ < "2.15":
        bridge_to_torch_2_14()
    launching.serve(find, *sys.argv[1:])
