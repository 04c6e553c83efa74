import pytest

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _triton_even_on_the_cpu(monkeypatch):
    monkeypatch.setenv("GRADTX_BACKEND", "triton")
