"""What training will take of the device's memory and of the host's, before any of it is allocated."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy as is_uninitialized

from gradtx.config.reading import Config, from_config
from gradtx.core import Transform
from gradtx.core.messages import brief
from gradtx.tensors import staging
from gradtx.tensors.memory import is_wrapper
from gradtx.tensors.sharding import local
from gradtx_adapters.optim.in_backward import portion_elements
from gradtx_adapters.optim.optimizer import Optimizer


class MemoryEstimate(NamedTuple):
    """Bytes on one rank. Activations and a step's temporaries are not counted.

    Attributes:
        weights: The model's parameters and buffers, on the device.
        gradients: The most that the device holds at once.
        state: The optimizer's state on the device.
        host_weights: With `offload=True`, the host's copies of the trained weights.
        host_state: With `offload=True`, the optimizer's state on the host.
        host_buffers: With `offload=True`, the pinned buffers.
    """

    weights: int
    gradients: int
    state: int
    host_weights: int = 0
    host_state: int = 0
    host_buffers: int = 0

    @property
    def device(self) -> int:
        """All the bytes on the device."""
        return self.weights + self.gradients + self.state

    @property
    def host(self) -> int:
        """All the bytes on the host."""
        return self.host_weights + self.host_state + self.host_buffers


def estimate_memory(
    model: nn.Module,
    tx: Transform | Config,
    *,
    state_dtype: torch.dtype | str | None = None,
    kahan: bool | None = None,
    in_backward: bool = False,
    offload: bool = False,
) -> MemoryEstimate:
    """Print the memory that training needs with these options of `Optimizer`, and with others that would save some.

    Nothing is allocated, and the model may be on the meta device. Wherever it is now, it counts as being on the device
    that will train it, in its present dtypes.

    Returns:
        The estimate for the options that were given, which is the table's first row.

    >>> model = torch.nn.Linear(4096, 4096, bias=False, device="meta")
    >>> gx.estimate_memory(model, gx.adamw()).state  # doctest: +ELLIPSIS
    16,777,216 of 16,777,216 parameters are trained...
    134217736
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"estimate_memory takes a model, but got {brief(model)}.")
    if lazy := [name for name, param in model.named_parameters() if is_uninitialized(param)]:
        raise ValueError(f"The parameter {lazy[0]!r} has no shape yet. Call the model once first.")
    if not (trained := {name: param for name, param in model.named_parameters() if param.requires_grad}):
        raise ValueError("The model has no parameter to train.")
    tx = tx if isinstance(tx, Transform) else from_config(tx, model=model)
    weights = sum(map(_bytes, (*model.parameters(), *model.buffers())))
    given: dict[str, Any] = {"state_dtype": state_dtype, "kahan": kahan, "in_backward": in_backward, "offload": offload}
    rows = {"As given": _estimate(weights, trained, tx, given)}
    narrow: list[dict[str, Any]] = [{"state_dtype": each} for each in ("bfloat16", "int8", "int4")]
    moving: list[dict[str, Any]] = [{"in_backward": True}, {"offload": True}]
    for changes in (*narrow, *moving, narrow[-1] | moving[0] | moving[1]):
        try:
            estimate = _estimate(weights, trained, tx, given | changes)
        except ValueError:
            if not changes.pop("in_backward", False):  # Some chains cannot step there, as with a global clip.
                raise
            estimate = _estimate(weights, trained, tx, given | changes)
        if estimate not in rows.values():
            rows[", ".join(f"{name}={value!r}" for name, value in changes.items())] = estimate
    counts = (sum(local(param).numel() for param in some) for some in (trained.values(), model.parameters()))
    print("{:,} of {:,} parameters are trained. Activations are not counted.".format(*counts))
    print(_table(rows))
    return rows["As given"]


def _estimate(weights: int, trained: dict[str, Any], tx: Transform, options: dict[str, Any]) -> MemoryEstimate:
    stand_ins = {
        name: torch.empty(param.shape, dtype=param.dtype, device="meta", requires_grad=True)
        for name, param in trained.items()
    }
    with warnings.catch_warnings(action="ignore"):
        opt = Optimizer(stand_ins.items(), tx, **options)
    tracker, state = opt._tracker, 0
    for name, route, _, _ in tracker.trained(opt._holdings):
        try:
            state += tracker.maker.state_bytes(name, route, trained[name])
        except (RuntimeError, NotImplementedError) as error:
            raise RuntimeError(
                f"The state of {name!r} cannot be estimated, since an init needs real values."
            ) from error
    parts = [local(param) for param in trained.values()]
    dense = sum(each.numel() * each.itemsize for each in parts)
    gradients = _largest_portion(parts) if options["in_backward"] else dense
    if options["offload"]:
        return MemoryEstimate(weights, gradients, 0, dense, state, staging.pool_bytes())
    return MemoryEstimate(weights, gradients, state)


def _largest_portion(params: list[Tensor]) -> int:
    """In bytes. Gradients mostly arrive in the reverse of the model's order."""
    full, largest, elements, size = portion_elements(sum(each.numel() for each in params)), 0, 0, 0
    for param in reversed(params):
        elements, size = elements + param.numel(), size + param.numel() * param.itemsize
        largest = max(largest, size)
        if elements >= full:
            elements = size = 0
    return largest


def _bytes(tensor: Any) -> int:
    """A quantized subclass is as large as the tensors inside it."""
    tensor = local(tensor)
    if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.numel() * tensor.itemsize)


def _table(rows: dict[str, MemoryEstimate]) -> str:
    largest = max(max(each.device, each.host) for each in rows.values())
    unit, size = ("GB", 1e9) if largest >= 1e10 else ("MB", 1e6)
    width = max(map(len, rows))
    heads = "Weights", "Gradients", "State", "Total", "Weights", "State", "Total"
    lines = [
        f"{'':{width}}{f'On the device, {unit}':>40}{f'On the host, {unit}':>30}",
        f"{'':{width}}" + "".join(f"{head:>10}" for head in heads),
    ]
    for name, each in rows.items():
        figures = each.weights, each.gradients, each.state, each.device, each.host_weights, each.host_state, each.host
        lines.append(f"{name:{width}}" + "".join(f"{figure / size:>10,.1f}" for figure in figures))
    return "\n".join(lines)
