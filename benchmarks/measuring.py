"""Runs a case's candidates in turn, round after round, so that a noisy machine affects them all alike."""

import ctypes
import math
import platform
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.candidates import CANDIDATES, Builder, Candidate
from benchmarks.cases import Case
from benchmarks.shapes import Shapes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Measured(NamedTuple):
    name: str
    quartiles: list[float]  # Of the ratio to the baseline's time in the same round.
    seconds: float
    extra_memory: float  # The peak during a step, in bytes.
    first_step: float


def multiplies_bfloat16() -> bool:
    """Whether the device has instructions for it. Linux tells for an x86 processor."""
    flags = Path("/proc/cpuinfo")
    return DEVICE.type != "cpu" or not flags.exists() or "bf16" in flags.read_text()


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def tensors(shapes: Shapes) -> tuple[list[Tensor], list[Tensor]]:
    torch.manual_seed(0)
    params = [torch.randn(shape, device=DEVICE).requires_grad_() for shape in shapes]
    return params, [torch.randn_like(param) for param in params]


def measure(
    case: Case, names: list[str], rounds: int, builders: Mapping[str, Builder] = CANDIDATES
) -> tuple[list[Measured], dict[str, str]]:
    """The figures, as ratios to the first candidate's, and why each candidate that has none was left out."""
    params, grads = tensors(case.shapes)
    candidates, first_steps, left_out = {}, {}, {}
    for name in names:
        print(f"{case.title}: starting {name}", file=sys.stderr)
        try:
            with redirect_stdout(sys.stderr):
                candidate = builders[name](params, grads)
                first_steps[name] = _run(candidate, timed)
                _run(candidate, timed)
            candidates[name] = candidate
        except ImportError as error:
            left_out[name] = str(error)
        except Exception as error:  # The others' figures are still worth having.
            traceback.print_exc()
            left_out[name] = f"it FAILED with {error!r:.300}"
    if names[0] in left_out:
        return [], left_out
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for index in range(rounds):
        order = list(candidates)
        for name in order[index % len(order) :] + order[: index % len(order)]:
            times[name].append(_run(candidates[name], timed))
    return [
        Measured(
            name,
            statistics.quantiles([own / base for own, base in zip(times[name], times[names[0]], strict=True)], n=4),
            statistics.median(times[name]),
            _run(candidate, peak_extra_bytes),
            first_steps[name],
        )
        for name, candidate in candidates.items()
    ], left_out


def timed(step: Callable[[], object]) -> float:
    _wait()
    start = time.perf_counter()
    step()
    _wait()
    return time.perf_counter() - start


def _run(candidate: Candidate, instrument: Callable[[Callable[[], object]], float]) -> float:
    candidate.prepare()
    result = instrument(candidate.step)
    candidate.check()
    return result


def _wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def peak_extra_bytes(step: Callable[[], object]) -> float:
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return math.nan
    # Memory that the allocator kept would hide a step's own, so hand it back, then reset the kernel's peak.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    step()
    return max(0, _resident("VmHWM") - before)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
