"""Pretrain a small byte-level GPT with Muon under FSDP2, and resume on any number of ranks. Start it with torchrun."""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import gradtx as gx

CONTEXT, BATCH, WIDTH = 32, 24, 64
TEXT = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8).long()


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, batch):
        x = self.embed(batch[:, :-1]) + self.position.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.lm_head(self.norm(x)).flatten(0, 1), batch[:, 1:].flatten())


def own_batch(step):
    """This rank's part of a batch that depends only on the step, so the number of ranks does not change the data."""
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return TEXT[starts + torch.arange(CONTEXT + 1)].chunk(dist.get_world_size())[dist.get_rank()]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100, help="train until this step")
parser.add_argument("--checkpoint", type=Path, default=Path("muon-checkpoint"), help="resumed from, if it exists")
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
if BATCH % dist.get_world_size():
    parser.error(f"the number of ranks must divide the batch size, {BATCH}")
mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)
model = GPT()
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)

# The schedule's position is a part of the optimizer's state, so there is no scheduler to save.
lr = gx.schedules.cosine(1e-2, steps=200, warmup_steps=10)
tx = gx.chain(
    gx.skip_on_spike(holdout=16),
    gx.clip_by_global_norm(1.0),
    gx.muon_with_adamw(model, lr, split={"*in_proj_weight": 3}),  # Query, key and value are three matrices.
)
opt = gx.Optimizer(model.named_parameters(), tx)


def training_state(step):
    weights, state = get_state_dict(model, opt)
    return {"model": weights, "optimizer": state, "step": step}


step = 0
if args.checkpoint.exists():
    saved = training_state(step)
    dcp.load(saved, checkpoint_id=args.checkpoint)
    set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    step = saved["step"]

while step < args.steps:
    step += 1
    loss = model(own_batch(step).to(device))
    opt.zero_grad()
    loss.backward()
    opt.step(loss=loss)  # The optimizer averages the loss over the ranks, so they all skip the same steps.
    if step % 50 == 0 or step == args.steps:
        dist.all_reduce(total := loss.detach().clone())
        if dist.get_rank() == 0:
            print(f"step {step}, {dist.get_world_size()} ranks: loss {total / dist.get_world_size():.3f}")

dcp.save(training_state(step), checkpoint_id=args.checkpoint)
dist.destroy_process_group()
