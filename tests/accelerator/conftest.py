import contextlib

import pytest

from tests.support import sim
from tests.support.planning import without_kernels


@pytest.fixture(params=["no_kernels", "kernels"])
def either_way(request):
    with without_kernels() if request.param == "no_kernels" else contextlib.nullcontext():
        yield


@pytest.fixture
def no_float64():
    with sim.no_float64(), without_kernels():
        yield


@pytest.fixture(autouse=True)
def _no_upload_is_spoiled():
    sim.reset()
    yield
    assert sim.counts().faults == 0
