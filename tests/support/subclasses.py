"""Tensor subclasses for parameters."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Wrapping(torch.Tensor):
    """Its values are those of `inner`, times `scale`. It notes each write, as a subclass with a cache must."""

    @staticmethod
    def __new__(cls, inner, scale=1.0):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner, scale=1.0):
        self.inner, self.scale, self.writes = inner, scale, 0

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Wrapping(inner["inner"], scale)

    def values(self):
        return self.inner * self.scale

    def store(self, values):
        self.inner.copy_(values if self.scale == 1 else values / self.scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.detach.default:
            return cls(args[0].inner, args[0].scale)
        plain, keywords = tree_map_only(cls, cls.values, (args, kwargs or {}))
        result = func(*plain, **keywords)
        if func._schema.is_mutable and isinstance(args[0], cls):
            args[0].store(result)
            args[0].writes += 1
            return args[0]
        return result


class Drifting(Wrapping):
    """Like a weight that is quantized at random, it changes a little at each write."""

    def store(self, values):
        super().store(values + 1e-7)

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Drifting(inner["inner"], scale)
