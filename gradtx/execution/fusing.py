"""The pure call, through the fused kernels."""

import threading
import warnings
from typing import TYPE_CHECKING, Any

import torch

from gradtx.core import Transform, chain, factory
from gradtx.core.messages import brief
from gradtx.core.transform import TreeState, remember_applier
from gradtx.core.tree import PyTree
from gradtx.torch_internals import is_transformed

if TYPE_CHECKING:
    from gradtx.execution.pure_step import PureStepper


class Fused(Transform):
    def __init__(self, tx: Transform, donate: bool) -> None:
        self._items, self._resolved, self._donate = tx._items, tx._resolved, donate
        self._steppers: list[PureStepper] = []  # For the call, and for `apply_updates`.
        self._lock, self._warned = threading.RLock(), set[str]()

    def __call__(self, state: TreeState, grads: PyTree, params: PyTree, /, **inputs: Any) -> tuple[PyTree, TreeState]:
        result = None if torch.compiler.is_compiling() else self._fused(0, state, grads, params, inputs)
        if result is None:
            return super().__call__(state, grads, params, **inputs)
        remember_applier(result[0], self._apply)
        return result

    def _apply(self, params: PyTree, updates: PyTree) -> PyTree | None:
        result = self._fused(1, None, updates, params, {})
        return result and result[0]

    def _fused(
        self, which: int, state: TreeState | None, grads: PyTree, params: PyTree, inputs: dict[str, Any]
    ) -> tuple[PyTree, TreeState] | None:
        """None where the plain rules must run."""
        # Here, so that importing gradtx does not load the compiler.
        from gradtx.execution.pure_step import NotFused, PureStepper
        from gradtx.tensors.parameters import Role

        if is_transformed():
            return None
        with self._lock:
            if not self._steppers:
                self._steppers += [
                    PureStepper(self, Role.UPDATE, self._donate),
                    PureStepper(chain(), Role.NEW_PARAM, False),
                ]
            try:
                return self._steppers[which].step(state, grads, params, inputs)
            except NotFused as refusal:
                if (reason := str(refusal)) and not which and reason not in self._warned:
                    self._warned.add(reason)
                    warnings.warn(f"fuse runs the plain rules, because {reason}.", RuntimeWarning, stacklevel=3)
                return None


@factory
def fuse(tx: Transform, *, donate: bool = False) -> Transform:
    """Compile a chain for use as a pure function. The call, the state and the results stay the same.

    `apply_updates` on its updates is fused too. Under `vmap`, `grad` or `torch.compile` it runs the plain rules. Apply
    it to the whole chain: inside another chain it has no effect.

    Args:
        tx: Any transform.
        donate: Write the new state into the old one's tensors, which saves memory and time. Do not use the old state
            again. Its metrics, the gradients and the parameters are left alone.

    >>> tx, params = gx.fuse(gx.sgd(0.5)), torch.ones(2)
    >>> updates, state = tx(tx.init(params), torch.tensor([1.0, -1.0]), params)
    >>> gx.apply_updates(params, updates)
    tensor([0.5000, 1.5000])
    """
    if donate not in (True, False):
        raise ValueError(f"donate must be True or False, but is {brief(donate)}.")
    return Fused(chain(tx), donate)
