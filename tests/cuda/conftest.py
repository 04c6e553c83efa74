from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

# Triton's interpreter is slow, so with no GPU `make test` runs only these.
COMMON = ("test_guards_metrics_and_combinators_match_eager", "test_pure_chain_keeps_every_tensor_on_the_gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in () if torch.cuda.is_available() else items:
        if item.path.parent == Path(__file__).parent and item.originalname not in COMMON:
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def _triton_even_on_the_cpu(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "triton")


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    return request.param
