import contextlib
import os
from pathlib import Path

import pytest
import torch

from gradtx.execution import inspecting

ROOT = Path(__file__).parents[1]

os.environ.setdefault("GRADTX_CACHE_DIR", str(ROOT / ".kernel_cache"))
os.environ["GRADTX_STRICT"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported.

# Eager steps are checked in Python, so this has the suite try both checks throughout.
inspecting.NATIVE_FROM = 0

with contextlib.suppress(ImportError):  # The CUDA tests do without it.
    import hypothesis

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


@pytest.fixture
def fresh_accelerate():
    from accelerate import state

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.fixture(scope="session", autouse=True)
def _child_processes_import_this_checkout():
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "adapters")])
