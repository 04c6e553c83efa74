"""Counts the bytes of the tensors that are made in a block, for as long as they live."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        given = set(_storages((args, kwargs)))
        for storage in _storages(out):
            if storage not in given and storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return out

    def _add(self, count):
        self.now += count
        self.peak = max(self.peak, self.now)


def _storages(tree):
    tensors = [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_meta]
