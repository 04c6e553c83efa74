"""Runs every scenario as one of several gloo ranks: `python -m tests.support.run_ranks WORLD RANK FOLDER [PATTERN]`."""

import datetime
import json
import re
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from gradtx.execution import inspecting
from tests.support import memory_ranks, owner_ranks, ranks

__all__ = ["memory_ranks", "owner_ranks"]  # Importing them adds their scenarios.


def main(world, rank, folder, pattern=""):
    ranks.FOLDER, results = folder, {}
    torch.set_num_threads(1)
    inspecting.NATIVE_FROM = 0
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
    for name, run in ranks.SCENARIOS[world].items():
        if not re.search(pattern, name):
            continue
        try:
            run()
            results[name] = "passed"
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
