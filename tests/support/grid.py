"""Every fused operation on zeros, denormals, huge values, infinities, NaN and large integers."""

import itertools
import os
import sys

import torch

from gradtx.compiler.tracing.pointwise import POINTWISE, PREDICATES
from gradtx.compiler.tracing.reductions import REDUCTIONS
from tests.support.operations import DTYPES, Case, check, is_valid, special_values

LENGTH = 1280  # All pairs of special values fit.
# Python numbers, for the operations that treat some apart.
NUMBERS = {
    "pow": [0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.7],
    "xlogy": [0, 1, 1.003, -2],
    **{name: [3, 0.75] for name in ("remainder", "fmod", "floor_divide")},
    **{name: [1.003] for name in ("add", "sub", "rsub", "mul", "div", "lt", "eq", "clamp_min", "copysign")},
    **{name: [3, 70] for name in ("__lshift__", "__rshift__")},
}
OPTIONS = {
    "add": [{"alpha": 3}],
    "sub": [{"alpha": 0.3}],
    "addcmul": [{"value": 0.3}],
    "addcdiv": [{"value": 0.3}],
    "div": [{"rounding_mode": "floor"}, {"rounding_mode": "trunc"}],
    "nan_to_num": [{"nan": 2.0, "posinf": 0.0, "neginf": -7.0}],
    "linalg_vector_norm": [{"ord": order} for order in (0, 1, 3, -1, torch.inf, -torch.inf)],
    "var": [{"correction": 0}],
}
DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def operands(dtype, count):
    """All pairs, and with each some third value."""
    values = special_values(dtype)
    positions = torch.arange(LENGTH)
    first, second = positions % len(values), positions // len(values)
    return [values[each % len(values)] for each in (first, second, first + 7 * second)[:count]]


def arity(name):
    """How many tensors the operation takes at most."""
    schemas = [
        getattr(getattr(torch.ops.aten, name), each)._schema for each in getattr(torch.ops.aten, name).overloads()
    ]
    return max(sum("Tensor" in str(arg.type) and not arg.is_out for arg in each.arguments) for each in schemas)


def pointwise_cases(dtype):
    cases = []
    for name in (*POINTWISE, *PREDICATES):
        function, tensors = getattr(torch.ops.aten, name), operands(dtype, arity(name))
        if name in DIVISIONS and not dtype.is_floating_point:
            # torch raises for a divisor of 0, and the processor traps on the least number over -1.
            is_refused = (tensors[1] == 0) | ((tensors[1] == -1) & (tensors[0] == special_values(dtype).min()))
            tensors[1] = tensors[1].masked_fill(is_refused, 1)
        cases += [Case(name, function, tuple(tensors), options) for options in ({}, *OPTIONS.get(name, ()))]
        numbers = NUMBERS.get(name, ())
        if name == "pow" and not dtype.is_floating_point:
            numbers = [*numbers[:-1], 1.75]  # Releases of torch differ in whether they round it to float32 first.
        cases += [Case(name, function, (tensors[0], number), {}) for number in numbers]
        if name in NUMBERS and name not in DIVISIONS and arity(name) == 2 and hasattr(torch, name):
            cases.append(Case(name, getattr(torch, name), (NUMBERS[name][-1], tensors[0]), {}))
        if name in ("add", "mul", "div", "lt"):
            scalar = torch.tensor(1.003, dtype=torch.float64)  # As a hyperparameter arrives.
            cases += [Case(name, function, pair, {}) for pair in itertools.permutations([tensors[0], scalar])]
    x, y = operands(dtype, 2)
    cases.append(Case("pow", torch.pow, (0.9, x), {}))
    cases.append(Case("lerp", torch.lerp, (x, y, 0.7), {}))
    cases.append(Case("where", torch.where, (x > y, x, y), {}))
    cases.append(Case("masked_fill", torch.masked_fill, (x, x > y, 7), {}))
    for other in DTYPES:
        is_undefined = dtype.is_floating_point and other != torch.bool and not other.is_floating_point
        fits = x.double().abs() < torch.iinfo(other).max if is_undefined else torch.tensor(True)
        cases.append(Case("to", torch.Tensor.to, (x.masked_fill(~fits, 0), other), {}))
        if other.itemsize == dtype.itemsize:
            cases.append(Case("view", torch.Tensor.view, (x, other), {}))
    return list(filter(is_valid, cases))


def reduction_cases(dtype):
    """Each row holds a pair of special values."""
    rows = torch.stack(operands(dtype, 2), 1)
    cases = [
        Case(name, getattr(torch.ops.aten, name), (rows,), {"dim": [1], **options})
        for name in REDUCTIONS
        for options in ({}, *OPTIONS.get(name, ()))
    ]
    return list(filter(is_valid, cases))


def cases_of(dtype):
    return pointwise_cases(dtype) + reduction_cases(dtype)


if __name__ == "__main__":
    os.environ["GRADTX_STRICT"] = "1"
    chosen = [case for each in DTYPES for case in cases_of(each) if case.name in sys.argv]
    assert chosen, f"No table of formulas has any of {sys.argv[1:]}."
    reasons = check(chosen, "cpu", "C++")
    print(f"{len(chosen) - len(reasons)} fused cases agree with torch. Run through torch: {reasons or 'none'}")
