"""Train a small byte-level GPT through bursts of corrupt batches, with three optimizers."""

import argparse
import importlib.util
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import gradtx as gx
from gradtx.core import devices

CONTEXT, BATCH, WIDTH, LR = 32, 16, 48, 3e-3
DEVICE = devices.fastest()

OPTIMIZERS = {
    "AdamW": gx.adamw(LR),
    "AdamW + clip": gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(LR)),
    "guarded chain": gx.chain(
        gx.record("grad"),
        gx.skip_on_spike(holdout=16),
        gx.clip_by_global_norm(1.0),
        gx.mask_zero_grads(),
        gx.adamw(LR),
    ),
}


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of predicting each next byte."""
        x = self.embed(batch[:, :-1]) + self.position.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), batch[:, 1:].flatten())


def sample(data: Tensor, size: int = BATCH) -> Tensor:
    starts = torch.randint(len(data) - CONTEXT, (size, 1))
    return data[starts + torch.arange(CONTEXT + 1)].long().to(DEVICE)


def train(name: str, tx: gx.Transform, text: bytes, steps: int, seed: int = 0) -> tuple[dict[int, float], int]:
    """Return the validation loss by step, and the number of skipped steps."""
    torch.manual_seed(seed)
    training, held_out = torch.frombuffer(bytearray(text), dtype=torch.uint8).tensor_split([len(text) * 9 // 10])
    validation, model = sample(held_out, 128), GPT().to(DEVICE)
    opt = gx.Optimizer(model.named_parameters(), tx)
    corrupt = {int(steps * share) + offset for share in (0.35, 0.65, 0.95) for offset in range(10)}
    curve, skipped = {}, torch.zeros((), device=DEVICE)
    for step in range(1, steps + 1):
        batch = sample(training)
        if step in corrupt:
            batch.fill_(128 + step % 128)
        loss = model(batch)
        opt.zero_grad()
        loss.backward()
        opt.step(**({"loss": loss} if "loss" in opt.inputs else {}))
        skipped += opt.metrics["skipped"]
        if step % 10 == 0 or step == steps:
            with torch.no_grad():
                curve[step] = model(validation).item()
            print(f"\r{name}: step {step}/{steps}, validation loss {curve[step]:.2f}", end="", file=sys.stderr)
    print(f"\n  {opt.explain().splitlines()[0]}", file=sys.stderr)
    return curve, int(skipped)


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), label=name)
    axes.set(xlabel="step", ylabel="validation loss", title="Three bursts of ten corrupt batches")
    axes.legend()
    figure.savefig(path)


def read_text(path: Path | None) -> bytes:
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if len(text) < (least := 10 * (CONTEXT + 1)):
        sys.exit(f"error: {path} has {len(text)} bytes, and the demo needs at least {least}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gradtx.demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="read as bytes (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=600, help="for each optimizer (default: 600)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save the curves as .png, .svg or .pdf")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit(f"error: --steps must be at least 1, but is {args.steps}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        sys.exit("error: --plot needs matplotlib; pip install matplotlib")
    if args.plot and not (args.plot.parent.is_dir() and args.plot.suffix.lower() in (".png", ".svg", ".pdf")):
        sys.exit(f"error: --plot needs a .png, .svg or .pdf file in a folder that exists, but got {args.plot}")
    text = read_text(args.text)
    results = {name: train(name, tx, text, args.steps) for name, tx in OPTIMIZERS.items()}
    print(f"\n{'optimizer':<16}{'validation loss':>16}{'skipped steps':>16}")
    for name, (curve, skipped) in results.items():
        print(f"{name:<16}{curve[args.steps]:>16.3f}{skipped:>16}")
    if args.plot:
        plot({name: curve for name, (curve, _) in results.items()}, args.plot)
        print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
