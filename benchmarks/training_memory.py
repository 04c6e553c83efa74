"""The peak memory of whole training steps of GPT-2 small: `python -m benchmarks.training_memory`. Prints Markdown."""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import gradtx as gx
from benchmarks.candidates import LR, bitsandbytes_adamw
from benchmarks.measuring import DEVICE, hardware, peak_extra_bytes

Params = list[torch.nn.Parameter]
_INT8 = gx.adamw(LR, state_dtype=torch.int8)
_STOCHASTIC = gx.chain(_INT8, gx.stochastic_round())
SETUPS: dict[str, tuple[torch.dtype, Callable[[Params], Any]]] = {
    "torch fused AdamW, float32": (torch.float32, lambda params: torch.optim.AdamW(params, LR, fused=True)),
    "bitsandbytes AdamW8bit, bf16 weights": (torch.bfloat16, bitsandbytes_adamw),
    "gradtx, bf16 state": (
        torch.bfloat16,
        lambda params: gx.Optimizer(params, gx.adamw(LR, state_dtype=torch.bfloat16)),
    ),
    "gradtx, int8 state": (torch.bfloat16, lambda params: gx.Optimizer(params, _INT8)),
    "gradtx, int8, stochastic_round": (torch.bfloat16, lambda params: gx.Optimizer(params, _STOCHASTIC)),
    "gradtx, int8, in backward": (torch.bfloat16, lambda params: gx.Optimizer(params, _INT8, in_backward=True)),
    "gradtx, int8, stochastic_round, in backward": (
        torch.bfloat16,
        lambda params: gx.Optimizer(params, _STOCHASTIC, in_backward=True),
    ),
    "gradtx, int4, stochastic_round, in backward": (
        torch.bfloat16,
        lambda params: gx.Optimizer(
            params, gx.chain(gx.adamw(LR), gx.stochastic_round()), state_dtype="int4", in_backward=True
        ),
    ),
}


class Bytes(NamedTuple):
    """For each parameter."""

    kept: float  # Weights, state, and the gradients that are alive after backward.
    peak: float  # Of the process, over a step after the first.
    first_peak: float  # The first step makes the state.


def measure(name: str, tokens: int) -> Bytes:
    dtype, make_optimizer = SETUPS[name]
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).to(DEVICE, dtype)
    params, ids = list(model.parameters()), torch.randint(50_000, (1, tokens), device=DEVICE)
    opt, gradients = make_optimizer(params), []

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        gradients.append(sum(param.grad.nbytes for param in params if param.grad is not None))
        opt.step()
        opt.zero_grad()

    weights, count = sum(param.nbytes for param in params), sum(param.numel() for param in params)
    first = weights + peak_extra_bytes(step)
    entries = [entry for state in opt.state.values() for entry in state.values() if isinstance(entry, torch.Tensor)]
    lasting = weights + sum({entry.data_ptr(): entry.nbytes for entry in entries}.values())
    return Bytes((lasting + gradients[0]) / count, (lasting + peak_extra_bytes(step)) / count, first / count)


def plot(results: dict[str, Bytes], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.35 * len(results)), layout="constrained")
    axes, names = figure.subplots(), list(results)
    peaks = axes.barh(names, [each.peak for each in results.values()], color="silver", label="peak of a step")
    kept = axes.barh(names, [each.kept for each in results.values()], label="weights, gradients and state")
    axes.bar_label(peaks, fmt="%.1f", padding=4)
    axes.bar_label(kept, fmt="%.2f", label_type="center", color="white")
    axes.set(xlabel="bytes for each parameter")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_memory", description=__doc__)
    parser.add_argument("--tokens", type=int, default=32, help="in a batch")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args, results = parser.parse_args(), {}
    # glibc would keep freed blocks of up to 32 MB, and they would count as in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
    print(f"{hardware()}; torch {torch.__version__}\n")
    print("| Setup | Kept | Peak | Peak of the first step |\n|---|---|---|---|")
    for name in SETUPS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = kept, peak, first = pool.submit(measure, name, args.tokens).result()
        print(f"| {name} | {kept:.2f} | {peak:.1f} | {first:.1f} |", flush=True)
    if args.plot:
        plot(results, f"Training GPT-2 small on {args.tokens} tokens a step", args.plot)


if __name__ == "__main__":
    main()
