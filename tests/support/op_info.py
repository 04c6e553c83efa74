"""The samples of torch's OpInfo database, for the operations that are fused.

Importing the database changes torch's global settings, so it is read in a process of its own:
`python -m tests.support.op_info FILE`.
"""

import sys

import torch

from gradtx.compiler.tracing.pointwise import POINTWISE, PREDICATES
from gradtx.compiler.tracing.recorder import SELECTIONS
from gradtx.compiler.tracing.reductions import REDUCTIONS
from tests.support.grid import LENGTH
from tests.support.operations import Case, is_valid

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
ELEMENTWISE, REDUCING = {*POINTWISE, *PREDICATES, *SELECTIONS}, {*REDUCTIONS, "dot"}
_ATEN_NAMES = {"linalg.vector_norm": "linalg_vector_norm", "nn.functional.relu": "relu"}


def flattened(cases):
    """Element-wise calls that differ only in their tensors, as one call on all of their elements."""
    alike = {}
    for case in cases:
        if case.name == "masked_fill" and len(case.tensors) == 3:  # Its value must stay a scalar.
            yield case.given([*torch.broadcast_tensors(*case.tensors[:2]), case.tensors[2]])
            continue
        tensors = [each.flatten() for each in torch.broadcast_tensors(*case.tensors)]
        alike.setdefault(repr(case.given(each[:0] for each in tensors)), (case, []))[1].append(tensors)
    for case, parts in alike.values():
        joined = [torch.cat(each) for each in zip(*parts, strict=True)]
        positions = torch.arange(-(-len(joined[0]) // LENGTH) * LENGTH) % len(joined[0])
        yield from (case.given(each[some] for each in joined) for some in positions.split(LENGTH))


def read(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    elementwise, reducing = [], []
    for info in op_db:
        name = _ATEN_NAMES.get(info.name, info.name)
        if name not in ELEMENTWISE | REDUCING or not info.supports_dtype(dtype, "cpu"):
            continue
        for sample in info.sample_inputs("cpu", dtype):
            args = (sample.input, *sample.args)
            args = (args[1], args[0], args[2]) if name == "where" else args
            case = Case(
                name,
                torch.linalg.vector_norm if "norm" in name else getattr(torch, name),
                args,
                sample.kwargs,
            )
            if is_valid(case) and all(each.numel() for each in case.tensors) and not case().is_complex():
                is_elementwise = name in ELEMENTWISE or info.variant_test_name == "binary"
                (elementwise if is_elementwise else reducing).append(case)
    return {"elementwise": list(flattened(elementwise)), "reducing": reducing}


if __name__ == "__main__":
    import cloudpickle

    with open(sys.argv[1], "wb") as file:
        cloudpickle.dump({dtype: read(dtype) for dtype in DTYPES}, file)
