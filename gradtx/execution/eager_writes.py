"""What an eager step will write, once nothing can fail any more."""

from collections.abc import Callable, Iterable

from torch import Tensor

from gradtx.execution.deferred import Deferred, elements
from gradtx.execution.slicing import Slicer, Store

Pairs = Iterable[tuple[Tensor, Tensor]]  # Each a target and a value.


class Writes:
    def __init__(self, slicer: Slicer) -> None:
        self._slicer = slicer
        self._sliced: list[list[Store]] = []  # By parameter.
        self._whole: list[tuple[Callable[[Tensor, Tensor], object], Tensor, Tensor]] = []

    def add(self, entries: Pairs, updates: Pairs = ()) -> None:
        """Give all of a parameter's in one call, since deferred values read its old ones."""
        stores = []
        for write, pairs in ((Tensor.copy_, entries), (Tensor.add_, updates)):
            for target, value in pairs:
                if not isinstance(value, Deferred) or (term := value.term) is None:
                    self._whole.append((write, target, elements(value)))
                elif term.stored is None:
                    stores.append(Store(write, target, term))
                else:
                    self._whole.append((write, target, term.stored))
        if stores:
            self._sliced.append(stores)

    def copy_views(self) -> None:
        """A value may be a view of a tensor that is about to change."""
        changing = {target.untyped_storage() for _, target, _ in self._whole}
        changing |= {store.target.untyped_storage() for stores in self._sliced for store in stores}
        self._whole = [
            (write, target, value.clone() if value.untyped_storage() in changing else value)
            for write, target, value in self._whole
        ]

    def write(self) -> None:
        for stores in self._sliced:
            self._slicer.write(stores)
        for write, target, value in self._whole:
            write(target, value)
