"""Arithmetic that stays accurate and finite where the obvious formula does not."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from gradtx.core.devices import has_float64, moved


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which rules see a tensor of `dtype`: at least float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def wide_dtype(device: torch.device) -> torch.dtype:
    """The dtype of hyperparameters and sums: float64 wherever the device has it."""
    return torch.float64 if has_float64(device) else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.device))


def wide_scalar(value: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return moved(value.reshape(()), device).to(wide_dtype(device))
    # torch.compile keeps a float symbolic in a product, but recompiles for each new argument of torch.full.
    return torch.ones((), dtype=wide_dtype(device), device=device) * value


def element_count(x: Tensor) -> Tensor:
    """`x.numel()` as a tensor, which lets one trace serve tensors of every size."""
    if has_torch_function_unary(x):
        count: Tensor = handle_torch_function(element_count, (x,), x)
        return count
    return torch.full((), x.numel(), dtype=wide_dtype(x.device), device=x.device)


def element_index(x: Tensor) -> Tensor:
    """Each element's row-major position in `x`. Shards count as laid end to end."""
    if has_torch_function_unary(x):
        index: Tensor = handle_torch_function(element_index, (x,), x)
        return index
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def element_position(x: Tensor) -> Tensor:
    """Each element's row-major position in the whole of `x`, however that is sharded."""
    if has_torch_function_unary(x):
        position: Tensor = handle_torch_function(element_position, (x,), x)
        return position
    return element_index(x)


def overflow_scale(dtype: torch.dtype) -> float:
    """A power of two that brings the square of any finite number of `dtype` well into range."""
    return 2.0**-600 if dtype == torch.float64 else 2.0**-84


def norm(x: Tensor, dim: tuple[int, ...] | None = None, keepdim: bool = False) -> Tensor:
    """The L2 norm, summed in float64 and finite whenever the true norm is."""
    wide = wide_dtype(x.device)
    plain: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=keepdim, dtype=wide)
    if x.dtype != wide:
        return plain
    scale = overflow_scale(wide)
    return torch.where(plain.isinf(), torch.linalg.vector_norm(x * scale, dim=dim, keepdim=keepdim) / scale, plain)


def rms(x: Tensor) -> Tensor:
    """The root of the mean square, as safe as `norm`."""
    return norm(x) / element_count(x).sqrt()


def safe_sqrt(x: Tensor) -> Tensor:
    """A square root that is positive at zero and has a finite derivative there."""
    return x.clamp(min=torch.finfo(x.dtype).tiny).sqrt()


def clip_factor(size: Tensor, limit: Tensor) -> Tensor:
    """`min(1, limit / size)`, with no epsilon and no 0 / 0."""
    over = size > limit
    return torch.where(over, limit / torch.where(over, size, 1.0), 1.0)
