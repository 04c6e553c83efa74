"""Runs scenarios on several gloo ranks, so that a fault fails one scenario and shows what each rank was doing.

A failure on one rank leaves the others in a collective, so all are stopped, and fresh ones take the later scenarios.
"""

import datetime
import faulthandler
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# These only end a hang. A busy machine or a slow disk must not reach them.
_COLLECTIVE_SECONDS, _LAUNCH_SECONDS = 300, 1200
_LOG_CHARACTERS = 6000


def launch(module, world, names, folder):
    """The outcome of each scenario, by name: "passed", or a report. `module` calls `serve` when it is run."""
    outcomes, deadline = {}, time.monotonic() + _LAUNCH_SECONDS
    while (left := names[len(outcomes) :]) and time.monotonic() < deadline:
        own = Path(tempfile.mkdtemp(prefix=f"{world}_ranks_", dir=folder))
        codes = _run(module, world, left, own, deadline)
        passed = min(len(list(own.glob(f"{rank}.passed.*"))) for rank in range(world))
        if any(codes):
            passed = min(passed, len(left) - 1)  # The last one answers for the shutdown too.
            outcomes[left[passed]] = "\n".join(_report(own, rank, code) for rank, code in enumerate(codes))
        else:
            assert passed == len(left), f"The ranks ended with no error before {left[passed]}."
        outcomes |= dict.fromkeys(left[:passed], "passed")
    return dict.fromkeys(names, "Time ran out before it was reached.") | outcomes


def _run(module, world, names, own, deadline):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = []
    try:
        for rank in range(world):
            with (own / f"{rank}.log").open("w") as log:
                command = [sys.executable, "-m", module, str(world), str(rank), own, *names]
                processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        while None in (codes := [each.poll() for each in processes]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        for process in processes:
            process.send_signal(signal.SIGTERM)
        return [process.wait(timeout=_COLLECTIVE_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()


def _report(own, rank, code):
    ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    return f"Rank {rank} {ending}:\n{(own / f'{rank}.log').read_text(errors='replace')[-_LOG_CHARACTERS:]}"


def serve(find, world, rank, own, *names, backend="gloo"):
    """Be one rank. `find(world, name)` gives a scenario, and the rest is the command line."""
    gc.freeze()
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_COLLECTIVE_SECONDS)
    dist.init_process_group(backend, f"file://{own}/store", timeout, int(world), int(rank))
    for position, name in enumerate(names):
        try:
            find(int(world), name)()
            Path(own, f"{rank}.passed.{position}").touch()
            dist.barrier()
        except BaseException:  # pytest's failures and a distributed checkpoint's are no `Exception`.
            traceback.print_exc()
            os._exit(1)  # A normal exit may wait for the other ranks.
    dist.destroy_process_group()
