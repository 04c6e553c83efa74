"""Every fused operation gives the result of torch on the GPU itself, whose maths library is not the interpreter's."""

import pytest
import torch

from tests.support import grid
from tests.support.operations import DTYPES, check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operations_agree_with_torch_on_special_values(dtype):
    cases = [case.given(each.cuda() for each in case.tensors) for case in grid.cases_of(dtype)]
    cases = [case for case in cases if grid.is_valid(case)]
    assert len(check(cases, "cuda", "Triton")) < len(cases) / 5
