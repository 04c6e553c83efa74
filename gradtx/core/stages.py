"""The items of a chain: stages, and partitions that send parameters down different lists of items."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.hyperparameters import Knob
from gradtx.core.numerics import working_dtype
from gradtx.core.rules import Entries, Function, Rule, signature_keywords

# Keywords that the engine fills in for any rule that names them.
RESERVED = ("stored_dtype", "has_gradient", "next_state", "inputs")


class Initializer:
    """A function that makes state entries from one tensor, and the reserved keywords that it asks for."""

    def __init__(self, function: Function) -> None:
        required, optional, _ = signature_keywords(function, ("param",))
        self.function, self.keywords = function, required + optional

    def __call__(self, tensor: Tensor, **reserved: Any) -> Entries:
        entries = self.function(tensor, **{name: value for name, value in reserved.items() if name in self.keywords})
        if not isinstance(entries, Mapping) or not all(isinstance(each, Tensor) for each in entries.values()):
            raise TypeError(f"init must return a dict of tensors, but returned {entries!r}.")
        # Entries are written in place, so none may share memory with another or with the parameter.
        return {name: entry.clone() for name, entry in entries.items()}


@dataclass(frozen=True, eq=False)
class Stage:
    """A named list of rules with their state and hyperparameters."""

    name: str
    rules: tuple[Rule, ...]
    init: Initializer | None = None
    init_shared: Initializer | None = None
    knobs: tuple[Knob, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    unmasked: tuple[str, ...] = ()
    eval_weights: Rule | None = None
    watches: int = 0  # How many of the items that follow show their state in `next_state`.
    watched_entries: tuple[str, ...] = ()
    state_dtype: torch.dtype | None = None

    def initial_entries(self, name: str, param: Tensor) -> Entries:
        if self.init is None:
            return {}
        try:
            return self.init(param.to(working_dtype(param.dtype)), stored_dtype=param.dtype)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot take the parameter {name!r}: {error}") from error


@dataclass(frozen=True, eq=False)
class Partition:
    branches: Mapping[str, tuple["Item", ...]]
    choose: Callable[[str, Tensor], str]
    must_match: tuple[str, ...]


Item: TypeAlias = Stage | Partition
