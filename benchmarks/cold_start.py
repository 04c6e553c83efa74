"""Times the full stack's first step in a new process with empty caches."""

import os
import signal
import subprocess
import sys
import tempfile

import torch

import gradtx as gx
from benchmarks.candidates import CANDIDATES, FULL_STACK, full_stack
from benchmarks.cases import CASES
from benchmarks.measuring import DEVICE, tensors, timed

_CACHES = ("GRADTX_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def first_steps(limit: float) -> dict[str, str]:
    results = {}
    for case in ("gpt2", "1000x4k", "10000x4k"):
        with tempfile.TemporaryDirectory() as cache:
            for kind in ("cold", "warm"):
                results[f"gradtx, {CASES[case].title}, {kind} cache"] = _in_new_process("gradtx", case, cache, limit)
    with tempfile.TemporaryDirectory() as cache:
        results["One torch.compile graph of the same chain, GPT-2 small, cold cache"] = _in_new_process(
            "graph", "gpt2", cache, limit
        )
    return results


def _in_new_process(kind: str, case: str, cache: str, limit: float) -> str:
    command, env = (
        [sys.executable, "-m", "benchmarks.cold_start", kind, case],
        os.environ | dict.fromkeys(_CACHES, cache),
    )
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout is not None
        process.stdout.readline()  # The limit starts once the imports and the tensors are there.
        try:
            if process.wait(limit):
                raise RuntimeError(f"{' '.join(command)} failed.")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"stopped after {limit:.0f} s"
        return f"{float(process.stdout.read()):.1f} s"


def _first_step(kind: str, case: str) -> float:
    params, grads = tensors(CASES[case].shapes)
    if kind == "gradtx":
        candidate = CANDIDATES[FULL_STACK](params, grads)
        candidate.prepare()
        print("ready", flush=True)
        return timed(candidate.step)
    tx, weights, loss = full_stack(), [param.detach() for param in params], torch.ones((), device=DEVICE)

    def step() -> object:
        updates, following = tx(state, grads, weights, loss=loss)
        return gx.apply_updates(weights, updates), following

    state = tx.init(weights)
    print("ready", flush=True)
    return timed(torch.compile(step, fullgraph=True))


if __name__ == "__main__":
    print(_first_step(*sys.argv[1:]))
