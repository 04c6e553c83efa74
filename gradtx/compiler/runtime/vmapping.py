"""What a rule needs under `vmap` to give what it gives on one tensor."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@contextmanager
def loops_allowed() -> Iterator[None]:
    """Where vmap has no rule for an operation it warns and loops, as we would."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


class Watcher(TorchFunctionMode):
    """Notes errors, since a rule that catches one member's would send the whole batch down another path."""

    def __init__(self) -> None:
        super().__init__()
        self.failure: type[Exception] | None = None
        self.message = ""

    def note(self, error: Exception) -> None:
        if self.failure is None:
            self.failure, self.message = type(error), str(error).partition("\n")[0].partition(". ")[0]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            if func in _ADDING_PRODUCTS and len(args) == 3 and args[0].ndim == args[1].ndim and "out" not in kwargs:
                return _AddProduct.apply(*args, func, kwargs)
            return func(*args, **kwargs)
        except Exception as error:
            self.note(error)
            raise


_ADDING_PRODUCTS = (torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm)


class _AddProduct(torch.autograd.Function):
    """vmap's own rule takes four operations for `addmm`, and in 16 bits rounds after each."""

    @staticmethod
    def forward(added: Tensor, left: Tensor, right: Tensor, function: Callable[..., Tensor], options: Any) -> Tensor:
        return function(added, left, right, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        pairs = list(zip(arguments[:3], in_dims, strict=False))
        added, left, right = (
            each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0) for each, dim in pairs
        )
        added = added.expand(*left.shape[:-1], right.shape[-1])
        result = torch.baddbmm(*(each.flatten(0, -3) for each in (added, left, right)), **arguments[4])
        return result.view(added.shape), 0
