"""Times gradtx against its peers. Run `python -m benchmarks`, in a checkout that need not be installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "adapters"))
