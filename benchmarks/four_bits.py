"""The held-out loss with 4-bit state, beside float32 and torchao: `python -m benchmarks.four_bits`. Prints Markdown.

It fine-tunes distilgpt2 as `fine_tuning.py` does, and trains the demo's model from scratch, with no corrupt batches.
The weights are float32, and all runs clip and follow a cosine schedule. A seed draws the batches, the dropout and the
demo's first weights.
"""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import gradtx as gx
from benchmarks import fine_tuning
from benchmarks.measuring import DEVICE, hardware
from gradtx import demo

Make = Callable[[Iterable[nn.Parameter], float], Any]


def _torchao(params: Iterable[nn.Parameter], lr: float) -> Any:
    import torchao.optim

    return torchao.optim.AdamW4bit(params, lr)


OPTIMIZERS: dict[str, Make] = {
    "float32": lambda params, lr: gx.Optimizer(params, gx.adamw(lr)),
    "gradtx int4": lambda params, lr: gx.Optimizer(params, gx.adamw(lr), state_dtype="int4"),
    "torchao AdamW4bit": _torchao,
}


def train(model: nn.Module, opt: Any, steps: int, next_loss: Callable[[], Tensor]) -> None:
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, steps)
    model.train()
    for _ in range(steps):
        opt.zero_grad()
        next_loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        scheduler.step()
    model.eval()


def fine_tuned(make: Make, seed: int, steps: int = 60) -> float:
    training, held_out = fine_tuning.sequences()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(fine_tuning.MODEL, dtype=torch.float32).to(DEVICE)
    torch.manual_seed(seed)
    batches = iter(training[torch.randint(len(training), (steps, fine_tuning.BATCH))])
    train(model, make(model.parameters(), fine_tuning.LR), steps, lambda: model(ids := next(batches), labels=ids).loss)
    with torch.no_grad():
        return float(torch.stack([model(ids, labels=ids).loss for ids in held_out.split(8)]).mean())


def pretrained(make: Make, seed: int, steps: int = 1500) -> float:
    text = torch.frombuffer(bytearray(demo.read_text(None)), dtype=torch.uint8)
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(0)
    validation = demo.sample(held_out, 1024)
    torch.manual_seed(seed)
    model = demo.GPT().to(DEVICE)
    train(model, make(model.parameters(), demo.LR), steps, lambda: model(demo.sample(training)))
    with torch.no_grad():
        return float(model(validation))


def main() -> None:
    tasks = {"demo": ("The demo's model, 1,500 steps", pretrained), "distilgpt2": ("distilgpt2, 60 steps", fine_tuned)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.four_bits", description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=list(tasks), default=list(tasks))
    chosen = parser.parse_args().tasks
    print(f"{hardware()}; torch {torch.__version__}\n")
    print("| Task | State | Seed 0 | Seed 1 | Seed 2 | Mean |\n|---|---|---|---|---|---|")
    for title, run in map(tasks.__getitem__, chosen):
        for name, make in OPTIMIZERS.items():
            torch.compiler.reset()  # torchao compiles a step for each shape.
            losses = [run(make, seed) for seed in range(3)]
            print(
                f"| {title} | {name} | {' | '.join(f'{each:.4f}' for each in [*losses, sum(losses) / 3])} |", flush=True
            )


if __name__ == "__main__":
    main()
