import os
from pathlib import Path

import hypothesis
import pytest
import torch

ROOT = Path(__file__).parents[1]

os.environ.setdefault("GRADTX_CACHE_DIR", str(ROOT / ".kernel_cache"))
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _child_processes_import_this_checkout():
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "adapters")])
