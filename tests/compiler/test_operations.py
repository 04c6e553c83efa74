"""Every operation that is fused gives torch's own result, on both back ends.

The self-test of a new kernel cannot show this, since both of its sides use the same formulas.
"""

import pickle
import re
import subprocess
import sys

import pytest
import torch

from gradtx.compiler.backends import building
from gradtx.compiler.codegen import triton_blocks
from tests.support import grid, op_info
from tests.support.operations import DTYPES, check
from tests.support.runs import mostly_exhaustive

# The interpreter's NumPy warns of special values, and torch of a variance of one element.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore:.*degrees of freedom")

# What the kernels cannot do as torch does, and so leave to it.
REASONS = "|".join(
    [
        "remainder or a whole quotient in float64",
        "whole quotient of 16-bit floats",
        "whole power other than 1 to 4",
        "a number that they cannot hold",
        "shifts booleans",
        "views booleans as bytes",
        "takes the positions",
        "round with decimals",
    ]
)


@pytest.fixture(params=["C++", "Triton"])
def backend(request, monkeypatch):
    if request.param == "Triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("The CUDA tests run the grid on the device.")
        monkeypatch.setenv("GRADTX_BACKEND", "triton")
        monkeypatch.setattr(triton_blocks, "_REGISTERS", 10**6)  # The interpreter takes far longer over small blocks.
        monkeypatch.setattr(building, "self_test", lambda *_: None)  # It would take most of the time, and show less.
    return request.param


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("op_info") / "samples"
    subprocess.run([sys.executable, "-m", "tests.support.op_info", path], check=True)
    return pickle.loads(path.read_bytes())


def assert_fused_but_for_known_reasons(reasons):
    assert {case: reason for case, reason in reasons.items() if not re.search(REASONS, reason)} == {}


@pytest.mark.parametrize("dtype", mostly_exhaustive(DTYPES, torch.float32), ids=str)
def test_operations_agree_with_torch_on_special_values(dtype, backend):
    assert_fused_but_for_known_reasons(check(grid.cases_of(dtype), "cpu", backend))


def test_grid_has_every_fused_operation():
    names = {case.name for dtype in DTYPES for case in grid.cases_of(dtype)}
    # These take no `dim`, or no longer fuse with one. OpInfo has them.
    assert (op_info.ELEMENTWISE | op_info.REDUCING) - names == {"dot", "max", "min"}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.xdist_group("op_info")
@pytest.mark.parametrize("kind", ["elementwise", "reducing"])
@pytest.mark.parametrize("dtype", op_info.DTYPES, ids=str)
def test_operations_agree_with_torch_on_its_own_samples(samples, dtype, kind, backend):
    # Each reduction has dozens of samples, so the back ends take different ones.
    cases = samples[dtype][kind][slice(None) if kind == "elementwise" else slice(backend == "Triton", None, 5)]
    assert_fused_but_for_known_reasons(check(cases, "cpu", backend))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.xdist_group("op_info")
def test_op_info_has_every_fused_operation(samples):
    names = {case.name for kinds in samples.values() for cases in kinds.values() for case in cases}
    # OpInfo knows these by their other names.
    assert (op_info.ELEMENTWISE | op_info.REDUCING) - names == {"__lshift__", "__rshift__"}
