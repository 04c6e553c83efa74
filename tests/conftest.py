import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch

from gradtx.execution import inspecting
from tests.support import runs
from tests.support.planning import without_kernels

ROOT = Path(__file__).parents[1]
# These import packages that `make test` does not install, so all their tests count as exhaustive.
NEED_MORE_PACKAGES = {
    ROOT / "tests" / name
    for name in (
        "test_benchmark.py",
        "test_demo.py",
        "test_docs.py",
        "test_examples.py",
        "adapters/test_frameworks.py",
        "adapters/test_footprint.py",
        "transforms/test_peers.py",
    )
}
ON_THE_SIMULATOR_ALONE = ROOT / "tests" / "accelerator"

os.environ.setdefault("GRADTX_CACHE_DIR", str(ROOT / ".kernel_cache"))
os.environ["GRADTX_STRICT"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported.

# Eager steps are checked in Python, so this has the suite try both checks throughout.
inspecting.NATIVE_FROM = 0
inspecting.load_walker()  # Otherwise a test might change the compiler or the cache under the thread that builds it.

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

    from gradtx.testing.seeding import without_constants_from_source

    @pytest.fixture(scope="session", autouse=True)
    def _same_examples_whatever_is_imported():
        with without_constants_from_source():
            yield


def pytest_addoption(parser):
    parser.addoption("--sim", action="store_true", help="put the parameters of each `Run` on a simulated accelerator")


def pytest_configure(config):
    if config.option.sim:
        from tests.support import sim

        runs.DEVICE = sim.DEVICES[0]
        config.add_cleanup((patch := sim.with_kernels()).stop)
        patch.start()


def pytest_ignore_collect(collection_path, config):
    if collection_path == ON_THE_SIMULATOR_ALONE and not config.option.sim:
        return True
    return (collection_path in NEED_MORE_PACKAGES and config.option.markexpr.startswith("not exhaustive")) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path in NEED_MORE_PACKAGES:
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every collection walks through all that torch and the frameworks have imported.


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(params=["eager", "planned", pytest.param("compiled", marks=pytest.mark.exhaustive)])
def compile(request):
    """A planned step goes through the compiler too, but builds no kernels, which take most of a test's time."""
    with without_kernels() if request.param == "planned" else contextlib.nullcontext():
        yield request.param != "eager"


@pytest.fixture
def planned():
    with without_kernels():
        yield


@pytest.fixture
def fresh_accelerate():
    from accelerate import state

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.fixture(scope="session", autouse=True)
def _child_processes_import_this_checkout():
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "adapters")])
