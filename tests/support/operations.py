"""Runs calls of torch's functions through fused kernels, many to a kernel, and compares them with torch itself."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import gradtx as gx

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)

# Their results may differ from torch's by a few units in the last place. All others must have the same bits.
ROUNDED = "atan atan2 cos erf exp exp2 expm1 hypot log log10 log1p log2 pow rsqrt sigmoid sin sinh sqrt tanh xlogy"
ROUNDED += " dot linalg_vector_norm mean std sum var"


class Case(NamedTuple):
    """One call. Its tensors all have the same shape, or no dimensions."""

    name: str  # Of the ATen operation.
    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self):
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, torch.Tensor)]

    @property
    def shape(self):
        return max((each.shape for each in self.tensors), key=len)

    def given(self, tensors):
        """The same call on other tensors."""
        others = iter(tensors)
        args, values = (
            [next(others) if isinstance(each, torch.Tensor) else each for each in some]
            for some in (self.args, self.kwargs.values())
        )
        return self._replace(args=tuple(args), kwargs=dict(zip(self.kwargs, values, strict=True)))

    def __call__(self):
        return self.function(*self.args, **self.kwargs)

    def __repr__(self):
        shown = self.given(f"{str(each.dtype)[6:]}{list(each.shape)}" for each in self.tensors)
        return f"{self.name}({', '.join([*map(str, shown.args), *(f'{k}={v}' for k, v in shown.kwargs.items())])})"


def is_valid(case):
    try:
        return isinstance(case(), torch.Tensor)
    except (RuntimeError, TypeError, OverflowError):
        return False


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        large = [each for each in (2**24 + 1, 2**53 + 1, 123456789012345678) if each < info.max]
        sizes = [1, 2, 3, 7, 15, 16, 31, 32, 63, 64, 1000, *large, info.max]
        sizes = [size for size in sizes if size <= info.max]
        return torch.tensor([0, *sizes, *(-size for size in sizes), info.min], dtype=dtype)
    info = torch.finfo(dtype)
    small = [info.tiny * info.eps, info.tiny, 1e-4, 0.1, 0.5, 1 - info.eps]
    # Just where `exp`, a count and a square each run out of range or digits.
    edges = [math.log(info.max) + 0.3, 1 / info.eps + 1, math.sqrt(info.max) * 5]
    sizes = [0, *small, 1, 1.5, 2, 2.5, 3, 1000, *edges, info.max, math.inf]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=torch.float64).to(dtype)


def fused_results(cases, device):
    """Each case's result from a compiled step, the reasons for those that ran through torch, and the step's graph."""
    by_shape = {}
    for number, case in enumerate(cases):
        by_shape.setdefault("x".join(map(str, ["shape", *case.shape])), {})[number] = case
    params = {name: torch.zeros(next(iter(own.values())).shape, device=device) for name, own in by_shape.items()}
    tx = gx.partition({name: gx.chain(*map(_stage, own, own.values())) for name, own in by_shape.items()})
    opt = gx.Optimizer([(name, param.requires_grad_()) for name, param in params.items()], tx, compile=True)
    results = {}
    for name, param in params.items():
        param.grad, state = torch.zeros_like(param), opt.state[param]
        for number, case in by_shape[name].items():
            results[number] = state[f"result{number}"]
            for position, tensor in enumerate(case.tensors):
                state[f"operand{number}_{position}"].copy_(tensor)
    opt.step()
    reasons = {int(number): reason for number, reason in re.findall(r"case(\d+) runs.*because it (.*)", opt.explain())}
    return [results[number] for number in range(len(cases))], reasons, opt.explain().splitlines()[0]


def _stage(number, case):
    names = [f"operand{number}_{position}" for position in range(len(case.tensors))]

    def init(param):
        operands = [param.new_ones(param.shape if each.ndim else (), dtype=each.dtype) for each in case.tensors]
        return dict(zip(names, operands, strict=True)) | {f"result{number}": case.given(operands)()}

    def update(state, grad, param):
        # The state of a parameter with no dimensions arrives widened.
        operands = [state[name].to(each.dtype) for name, each in zip(names, case.tensors, strict=True)]
        return gx.Output(state={f"result{number}": case.given(operands)()})

    return gx.per_tensor(f"case{number}", update, init)


def torchs_results(case):
    """torch's vector loops and its scalar loops differ at some values, and either result counts."""
    strided = (torch.stack([each, each], -1)[..., 0] for each in case.tensors)
    results = [case(), case.given(strided)()]
    if case.name in _IN_SEPARATE_STEPS and results[0].is_floating_point():
        wide = torch.promote_types(results[0].dtype, torch.float32)
        separate = case.given(each.to(wide) for each in case.tensors)._replace(function=_IN_SEPARATE_STEPS[case.name])
        results.append(separate().to(results[0].dtype))
    if case.name == "erf" and results[0].itemsize == 2:  # Some of torch's loops give 0 for a small number.
        results.append(case.given(each.double() for each in case.tensors)().to(results[0].dtype))
    return results


def _lerp(start, end, weight):
    weight = torch.as_tensor(weight, dtype=start.dtype, device=start.device)
    return torch.where(weight.abs() < 0.5, start + weight * (end - start), end + (weight - 1) * (end - start))


# torch computes these with a fused multiply-add on some processors, and in these steps on others.
_IN_SEPARATE_STEPS = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "lerp": _lerp,
}


def agrees(case, got, expected):
    """For each element."""
    if not got.is_floating_point():
        return got == expected
    same = ((got == expected) & (got.signbit() == expected.signbit())) | (got.isnan() & expected.isnan())
    if case.name in _EITHER_ZERO:
        same |= got == expected
    if case.name not in ROUNDED.split():
        return same
    info, size = torch.finfo(got.dtype), expected.double().abs()
    units = 1 if got.itemsize == 2 else 4
    if case.name in ("std", "var"):
        same |= got.isposinf() & ~expected.isfinite()  # torch's own overflows may end as NaN or -inf.
    if case.name in ("pow", "linalg_vector_norm") and got.dtype == torch.float64:
        units = units + size.log2().abs().nan_to_num(posinf=0)  # It is exp2(y * log2(x)).
    if case.name in ("dot", "mean", "sum"):
        size = case.given(each.abs() for each in case.tensors)().double()  # torch's own error grows with the terms.
    is_near = (got.double() - expected.double()).abs() <= units * info.eps * (size + info.tiny)
    return same | (is_near & expected.isfinite() & ((got != 0) | (expected != 0) | (case.name in _SUMS)))


# Which of two zeros torch gives depends on the processor.
_EITHER_ZERO = ("amax", "amin", "clamp", "clamp_max", "clamp_min", "max", "maximum", "min", "minimum", "relu")
_SUMS = ("dot", "mean", "sum")


def check(cases, device, backend, batch=12):
    """Assert that every case gives torch's result. Return the reasons of those that ran through torch, by name."""
    faults, reasons = [], {}
    for start in range(0, len(cases), batch):
        some = [case.given(each.to(device) for each in case.tensors) for case in cases[start : start + batch]]
        results, refused, head = fused_results(some, device)
        assert head.startswith(f"Compiled with {backend}")
        reasons |= {repr(some[number]): reason for number, reason in refused.items()}
        for case, got in zip(some, results, strict=True):
            expected = torchs_results(case)
            assert (got.dtype, got.shape) == (expected[0].dtype, expected[0].shape), case
            wrong = ~torch.stack([agrees(case, got, each) for each in expected]).any(0)
            if wrong.any():
                inputs = [each[wrong][:3].tolist() for each in case.tensors if each.shape == got.shape]
                outputs = [each[wrong][:3].tolist() for each in (got, *expected)]
                faults.append(f"{case}: {int(wrong.sum())} wrong. {inputs} gave {outputs[0]}, not {outputs[1:]}")
    assert not faults, "\n".join(faults)
    return reasons
