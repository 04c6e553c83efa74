"""How closely few bits follow float32, beside another seed: `python -m benchmarks.fine_tuning`. Prints Markdown.

It fine-tunes distilgpt2 on Python's language reference, which comes with Python. A seed draws the order of the batches
and the dropout. Every run computes in float32, so that only the optimizer and the stored weights differ.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import gradtx as gx
from benchmarks.measuring import DEVICE, hardware

MODEL, LENGTH, BATCH, HELD_OUT, LR = "distilbert/distilgpt2", 64, 4, 32, 1e-4


class Setup(NamedTuple):
    seed: int = 0
    dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype | None = None
    last: gx.Transform = gx.chain()


SETUPS = {
    "float32": Setup(),
    "float32, another seed": Setup(seed=1),
    "int8 state, bf16 weights": Setup(dtype=torch.bfloat16, state_dtype=torch.int8),
    "int8 state, bf16 weights, stochastic_round": Setup(0, torch.bfloat16, torch.int8, gx.stochastic_round()),
}


def sequences() -> tuple[Tensor, Tensor]:
    """Those to train on, and those that are held out."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    lines = dict.fromkeys(line for text in topics.values() for line in text.splitlines())  # Topics repeat each other.
    ids = torch.tensor(tokenizer("\n".join(lines), verbose=False).input_ids)
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    return rows[HELD_OUT:], rows[:HELD_OUT]


def fine_tune(setup: Setup, steps: int, training: Tensor, held_out: Tensor) -> tuple[Tensor, Tensor]:
    """The held-out loss at the start and at six later steps, and how far each weight has moved."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    start = {name: param.detach().clone() for name, param in model.named_parameters()}
    rule = gx.adamw(gx.schedules.cosine(LR, steps), state_dtype=setup.state_dtype)
    opt = gx.Optimizer(
        model.to(setup.dtype).named_parameters(), gx.chain(gx.clip_by_global_norm(1.0), rule, setup.last)
    )
    opt.load_float32_weights(start)

    def loss_on(ids: Tensor) -> Tensor:
        weights = {name: param.float() for name, param in model.named_parameters()}
        loss: Tensor = torch.func.functional_call(model, weights, kwargs={"input_ids": ids, "labels": ids}).loss
        return loss

    def evaluate() -> Tensor:
        model.eval()
        with torch.no_grad():
            loss = torch.stack([loss_on(ids) for ids in held_out.split(8)]).mean()
        model.train()
        return loss

    torch.manual_seed(setup.seed)
    losses = [evaluate()]
    for step, rows in enumerate(torch.randint(len(training), (steps, BATCH)), 1):
        opt.zero_grad()
        loss_on(training[rows]).backward()
        opt.step()
        losses += [evaluate()] if step * 6 % steps < 6 else []
    return torch.stack(losses), torch.cat(
        [(end - start[name]).flatten() for name, end in opt.float32_weights().items()]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--steps", type=int, default=90)
    steps, data, first = parser.parse_args().steps, sequences(), None
    print(f"{hardware()}; torch {torch.__version__}\n")
    print("| Run | Loss at the start | At the end | Largest gap | Distance of the weights |\n|---|---|---|---|---|")
    for name, setup in SETUPS.items():
        losses, moves = fine_tune(setup, steps, *data)
        first = first or (losses, moves)
        gap, distance = (losses - first[0])[1:].abs().max(), gx.norm(moves - first[1]) / gx.norm(first[1])
        print(f"| {name} | {losses[0]:.3f} | {losses[-1]:.3f} | {gap:.4f} | {distance:.2f} |", flush=True)


if __name__ == "__main__":
    main()
