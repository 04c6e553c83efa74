"""One gloo rank that runs the scenarios. `launching.py` starts it."""

import sys
from pathlib import Path

from gradtx.execution import inspecting
from tests.support import launching, memory_ranks, owner_ranks, ranks

__all__ = ["memory_ranks", "owner_ranks"]  # Importing them adds their scenarios.

if __name__ == "__main__":
    ranks.FOLDER, inspecting.NATIVE_FROM = Path(sys.argv[3]).parent, 0
    launching.serve(lambda world, name: ranks.SCENARIOS[world][name], *sys.argv[1:])
