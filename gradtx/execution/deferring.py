"""Takes a large parameter through a chain's rules as deferred tensors."""

import dataclasses
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor

from gradtx.core.engine import ParamInFlight
from gradtx.core.invocation import Invocation, Result
from gradtx.execution.deferred import Deferred, Notebook, elements
from gradtx.execution.slicing import Term


class Deferrer:
    def __init__(self, notebook: Notebook, changing: Set[torch.UntypedStorage], stages: set[str]) -> None:
        """`changing` is the memory that the step writes. A stage that needs plain tensors is taken out of `stages`."""
        self.notebook, self._changing, self._stages = notebook, changing, stages

    def take_in(self, own: ParamInFlight) -> None:
        """Defer a parameter, its gradient, and the entries of its shape."""
        for entries in (own.state[stage] for stage in own.state.keys() & self._stages):
            for name in (name for name, each in entries.items() if each.shape == own.param.shape):
                entries[name] = self.notebook.deferred(Term.of(entries[name]))
        own.param = self.notebook.deferred(Term.of(own.param))
        own.update = None if own.update is None else self._result(own.update)

    def run(self, invocation: Invocation) -> Result:
        if invocation.stage in self._stages:
            try:
                return self._run(invocation, defers=True)
            except Exception:  # It may need memory, as an extension does. A real fault shows again below.
                pass
        result = self._run(invocation, defers=False)
        self._stages.discard(invocation.stage)
        return result

    def _run(self, invocation: Invocation, defers: bool) -> Result:
        shape, handed = invocation.tensors[0].shape, dict[int, Tensor]()

        def given(value: Any) -> Any:
            if not isinstance(value, Deferred) or value.content.notebook is not self.notebook:
                return value
            if isinstance(computed := value.content.value, Tensor):
                value.content.value = Term.of(computed)  # No rule may write into an argument, so it is a term again.
            term = value.term
            assert term is not None
            tensor = value if defers else self.notebook.slicer.stored(term)
            handed[id(tensor)] = value
            return tensor

        def handed_on(value: Any) -> Any:
            return handed[id(value)] if id(value) in handed else elements(value)

        def taken(value: Any) -> Any:
            is_new = id(value) not in handed and isinstance(value, Tensor) and value.shape == shape
            return self._result(value) if is_new else handed_on(value)

        fields = ("state", "tensors", "keywords", "mask", "watched")
        arguments = {name: _each(given, getattr(invocation, name)) for name in fields}
        result = dataclasses.replace(invocation, **arguments).run()
        for name in ("update", "offers", "open"):
            setattr(result, name, _each(taken, getattr(result, name)))
        result.state = _each(taken if defers else handed_on, result.state)
        return result

    def _result(self, tensor: Tensor) -> Tensor:
        """Of one that nothing will write into, though it may be a view, in any order, of one that the step changes."""
        if isinstance(tensor, Deferred) and tensor.term and tensor.content.notebook is self.notebook:
            return tensor
        plain: Tensor = elements(tensor)
        if type(plain) is not Tensor or plain.layout != torch.strided:
            return plain
        return self.notebook.deferred(Term.of(plain.clone() if plain.untyped_storage() in self._changing else plain))


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Subclasses, such as a named tuple among a rule's settings, stay as they are."""
    if type(value) is dict:
        return {key: function(each) for key, each in value.items()}
    return type(value)(_each(function, each) for each in value) if type(value) in (list, tuple) else function(value)
