"""Time gradtx against its peers, on the GPU if there is one. Prints Markdown."""

import argparse
import math
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.candidates import SLOW_PEERS
from benchmarks.cases import CASES, NEED_BFLOAT16, SLOW_CASES, Case
from benchmarks.cold_start import first_steps
from benchmarks.measuring import Measured, hardware, measure, multiplies_bfloat16


def table(results: list[Measured]) -> str:
    lines = [
        "| Candidate | Ratio | Quartiles | Step, ms | Extra memory, MB | First step, s |",
        "|---|---|---|---|---|---|",
    ]
    for name, (low, median, high), seconds, memory, first in results:
        lines.append(
            f"| {name} | {median:.2f} | {low:.2f}-{high:.2f} | {1e3 * seconds:.2f} | {memory / 1e6:.1f} | {first:.1f} |"
        )
    return "\n".join(lines)


def plot(results: list[Measured], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    baseline, results = results[0].name, sorted(results, key=lambda each: -each.quartiles[1])
    low, median, high = torch.tensor([each.quartiles for each in results]).T
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if each.name.startswith("gradtx") else "silver" for each in results]
    bars = axes.barh(
        [each.name for each in results], median, xerr=torch.stack([median - low, high - median]), color=colors
    )
    axes.bar_label(bars, [f"{value:.2f}" for value in median], padding=4)
    axes.axvline(1, color="gray", linewidth=0.8, linestyle=":", zorder=0)
    axes.margins(x=0.1)
    axes.set(xlabel=f"step time, as a ratio to {baseline}")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def measure_apart(case: Case, names: list[str], rounds: int) -> tuple[list[Measured], dict[str, str]]:
    """In a process of its own, so that no case inherits another's heap, process group or crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(measure, case, names, rounds).result()
        except Exception as error:
            return [], {"the whole case": f"it FAILED with {error!r:.300}"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=list(CASES))
    parser.add_argument(
        "--only", metavar="REGEX", default="", help="time only the baseline and the matching candidates"
    )
    parser.add_argument(
        "--full", action="store_true", help="add the slow cases, and the peers that take a minute to build"
    )
    parser.add_argument("--rounds", type=int, help="instead of each case's own number")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save a chart of the first case")
    parser.add_argument(
        "--cold-start", type=float, metavar="LIMIT", help="also time cold starts, each up to LIMIT seconds"
    )
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be at least 2")
    print(f"{hardware()}; torch {torch.__version__}")
    keys = [key for key in CASES if args.full or key not in SLOW_CASES] if args.cases is None else args.cases
    has_failed = False
    for key in keys:
        case = CASES[key]
        if key in NEED_BFLOAT16 and args.cases is None and not multiplies_bfloat16():
            print(f"\n### {case.title}\n\nLeft out: with no bfloat16 instructions, this processor would take hours.")
            continue
        baseline, *others = (name for name in case.candidates if args.full or name not in SLOW_PEERS)
        names = [baseline, *(name for name in others if re.search(args.only, name))]
        results, left_out = measure_apart(case, names, args.rounds or case.rounds)
        has_failed |= any("FAILED" in reason for reason in left_out.values())
        megabytes = 4e-6 * sum(map(math.prod, case.shapes))
        notes = "".join(f"\n\nLeft out: {name}, because {reason}" for name, reason in left_out.items())
        print(f"\n### {case.title}: {megabytes:.1f} MB of parameters\n\n{table(results)}{notes}", flush=True)
        if args.plot and results and key == keys[0]:
            plot(results, f"{case.title} on {hardware()}", args.plot)
    if args.cold_start:
        print("\n### Start-up in a new process\n\n| First step of the full stack | Time |\n|---|---|")
        for name, result in first_steps(args.cold_start).items():
            print(f"| {name} | {result} |")
    sys.exit(has_failed)


main()
