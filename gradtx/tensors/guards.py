"""A fast test that tensors are of the same kind as before."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class KindGuard:
    """Remembers the class, dtype, device, layout, shape and strides of some tensors, but not the tensors.

    It is the check that torch.compile makes of a graph's inputs. Reading the same attributes from Python would take
    a third of a step on a model of many small tensors.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        sizes: Any = [list(tensor.shape) for tensor in tensors]
        strides: Any = [list(tensor.stride()) for tensor in tensors]
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )

    def holds(self, tensors: Sequence[Any]) -> bool:
        """False may be a false alarm, so it must only send the caller down a slower path."""
        return len(tensors) == self._count and self._guards.check(*tensors)
