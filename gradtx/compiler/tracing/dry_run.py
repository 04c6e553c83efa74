"""Runs a rule that cannot be fused on tensors with no data, to learn which arguments it reads and what it changes."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradtx import torch_internals
from gradtx.compiler.tracing.python_calls import name_of
from gradtx.core.axes import Shape
from gradtx.core.devices import keeping_random_state

Form: TypeAlias = tuple[Shape, torch.dtype]
Key: TypeAlias = tuple[str, ...]  # Where an output stands in a `Result`.

# A tensor on the meta device answers these as the real one would.
_HARMLESS = {
    "shape",
    "size",
    "numel",
    "__len__",
    "ndim",
    "dim",
    "dtype",
    "is_floating_point",
    "is_contiguous",
    "_version",
    "is_inference",
}
# Code outside torch would follow the address.
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "numpy", "__dlpack__", "__cuda_array_interface__"}


class DryRun(NamedTuple):
    read: set[int]
    outputs: dict[Key, Form]


def dry_run(
    run: Callable[[dict[int, Tensor]], dict[Key, Tensor]],
    forms: Mapping[int, Form],
    device: torch.device,
    refusing: str,
) -> DryRun | None:
    """None if the rule needs real values.

    With `refusing`, a `ValueError` of the rule's own is raised with that text, since inputs have no other check.
    """
    reads = _Reads()
    try:
        with torch_internals.fake_tensors():
            arguments = {key: torch.empty(shape, dtype=dtype, device=device) for key, (shape, dtype) in forms.items()}
        # What the rule makes from nothing is real, since it may keep that in a cache.
        unlogged = torch_internals.fake_tensors_unlogged()
        with warnings.catch_warnings(action="ignore"), unlogged, keeping_random_state(device), reads:
            outputs = run(arguments)
    except Exception as error:  # If the fault is real, it shows when the rule runs.
        if refusing and type(error) is ValueError and not reads.has_failed:
            raise ValueError(f"{refusing}: {error}") from error
        return None
    if reads.has_failed:  # The rule caught it, and took another path than it will.
        return None
    used = reads.used | set(map(id, outputs.values()))
    return DryRun(
        {key for key, argument in arguments.items() if id(argument) in used},
        {key: (tuple(output.shape), output.dtype) for key, output in outputs.items()},
    )


def other_steps(stage: str) -> RuntimeError:
    return RuntimeError(
        f"{stage} took other steps than when it was compiled. A rule must depend on its arguments alone: make whatever "
        "changes a hyperparameter or an input."
    )


class Unread(Tensor):
    """Takes the place of an argument that a rule did not read. Using it after all is an error, not a wrong number."""

    stage: str
    real_device: torch.device

    @classmethod
    def of(cls, stage: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> "Unread":
        made = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        made.stage, made.real_device = stage, device
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) == "device":  # A fake tensor answers that by itself, so a dry run does not see it.
            return args[0].real_device
        if name_of(func) in _HARMLESS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        given: Any = args, kwargs
        leaves: list[Any] = optree.tree_leaves(given)
        raise other_steps(next(each.stage for each in leaves if isinstance(each, cls)))


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[int] = set()
        self.has_failed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if name_of(func) in _ADDRESSES:
                raise RuntimeError("A tensor with no data has no address.")
            if name_of(func) not in _HARMLESS:
                given: Any = args, kwargs
                self.used.update(map(id, optree.tree_leaves(given)))
            return func(*args, **kwargs or {})
        except Exception:
            self.has_failed = True
            raise
