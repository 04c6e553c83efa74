"""The items of a chain: stages, and partitions that send parameters down different lists of items."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.axes import Shape
from gradtx.core.codecs import Codec
from gradtx.core.describing import Describer, Outline
from gradtx.core.devices import without_autocast
from gradtx.core.entries import Coding, Encoder, EntrySpec, encoded_in_pieces
from gradtx.core.hyperparameters import HyperparameterSpec
from gradtx.core.messages import brief
from gradtx.core.numerics import working_dtype
from gradtx.core.rules import Entries, Function, Rule, signature_keywords
from gradtx.core.signs import signed_entries
from gradtx.torch_internals import constant_when_compiled

# Keywords that the engine fills in for any rule that names them.
RESERVED = ("stored_dtype", "has_gradient", "next_state", "inputs")


class Initializer:
    """A function that makes state entries from one tensor, and the reserved keywords that it asks for."""

    def __init__(self, function: Function) -> None:
        required, optional, _ = signature_keywords(function, ("param",))
        self.function, self.keywords = function, required + optional

    def __call__(self, tensor: Tensor, **reserved: Any) -> Entries:
        # Entries are written in place, so none may share memory with another or with the parameter.
        return {name: entry.clone() for name, entry in self.as_returned(tensor, **reserved).items()}

    def as_returned(self, tensor: Tensor, **reserved: Any) -> Entries:
        with without_autocast(tensor.device):
            entries = self.function(tensor, **{name: each for name, each in reserved.items() if name in self.keywords})
        if not isinstance(entries, Mapping) or not all(isinstance(each, Tensor) for each in entries.values()):
            raise TypeError(f"init must return a dict of tensors, but returned {brief(entries)}.")
        return dict(entries)


class Watch(NamedTuple):
    """Which state a stage's rules see in `next_state`."""

    entries: tuple[str, ...]
    items: int  # Of the items that follow it in the chain.


class Remainder(NamedTuple):
    """How an entry holds what a 16-bit weight lacks of its true value. The functions also take weight and dtype."""

    entry: str
    read: Callable[[Tensor, Tensor, torch.dtype], Tensor]  # From the decoded entry.
    write: Callable[[Tensor, Tensor, torch.dtype], Tensor]  # To it.


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """A named list of rules with their state and hyperparameters. `map_stages` hands them to a wrapper.

    The attributes that are listed here are public, and `replace` changes them.

    Attributes:
        name: The key under which the stage's state is stored.
        rules: They run in order.
        codec: How the element-wise state is stored, if not as it is.
        min_state_bits: The fewest bits in which each listed entry may be stored, as in `per_tensor`.
        is_optional: Whether a checkpoint may lack the stage's state for a parameter, which then starts afresh.
        rounds_weights: Whether the stage rounds 16-bit parameters itself. `Optimizer` then adds no `kahan()`.
        refit: `(saved, fresh) -> entries`, for `load_state_dict(strict=False)`. It is given the shared state if shapes
            differ, and returns what it can carry over, in the fresh shapes.
    """

    name: str
    rules: tuple[Rule, ...]
    codec: Codec | None = None
    is_optional: bool = False
    rounds_weights: bool = False
    init: Initializer | None = None
    init_shared: Initializer | None = None
    hyperparameters: tuple[HyperparameterSpec, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    unmasked: tuple[str, ...] = ()
    eval_weights: Rule | None = None
    watch: Watch | None = None
    remainders: tuple[Remainder, ...] = ()  # A parameter has the entry of one at most.
    refit: Callable[[Entries, Entries], Entries] | None = None
    min_state_bits: Mapping[str, int] = field(default_factory=dict)
    shape_in_subspace: Callable[[Shape], Shape] | None = None  # From the parameter's. See `subspaces.py`.
    describer_for: Callable[[str], Describer] = field(init=False)  # By the parameter's name.
    _described: Callable[[str, Shape, torch.dtype, Outline], tuple[tuple[Any, ...], ...]] = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"A stage's name must be a non-empty string, but is {brief(self.name)}.")
        if not isinstance(self.codec, Codec | None):
            raise TypeError(f"The codec of {self.name} must be a Codec or None, but is {brief(self.codec)}.")
        if not all(isinstance(rule, Rule) for rule in self.rules):
            raise TypeError(
                f"The rules of {self.name} must come from each_tensor or once, but are {brief(self.rules)}."
            )
        if not isinstance(self.min_state_bits, Mapping) or not set(self.min_state_bits.values()) <= {8, 16, 32}:
            raise ValueError(
                f"min_state_bits of {self.name} must map names of entries to 8, 16 or 32, but is "
                f"{brief(self.min_state_bits)}."
            )

        @cache
        def describer(name: str) -> Describer:
            init = partial(_made_by, self.init, name=name)
            signed = cache(partial(signed_entries, self, init))
            return Describer(init, self.codec, self.unmasked, self.min_state_bits, self.is_optional, signed)

        def describer_for(name: str) -> Describer:
            return describer(name if self.reads_name else "")

        # torch.compile must not trace the stand-ins, and takes only plain values for constants.
        @constant_when_compiled
        def described(name: str, shape: Shape, dtype: torch.dtype, outline: Outline) -> tuple[tuple[Any, ...], ...]:
            return tuple(map(tuple, describer_for(name).describe(shape, dtype, outline).values()))

        vars(self).update(describer_for=describer_for, _described=described)

    @property
    def reads_name(self) -> bool:
        """Whether two parameters of one shape may start with different state."""
        return self.init is not None and "param_name" in self.init.keywords

    def __repr__(self) -> str:
        return f"Stage({self.name!r})"

    def replace(self, **changes: Any) -> "Stage":
        """A copy in which some of the public attributes differ."""
        if unknown := sorted(changes.keys() - set(_PUBLIC)):
            raise TypeError(
                f"A stage's {brief(unknown)} cannot be replaced. Its public attributes are {list(_PUBLIC)}."
            )
        changes["rules"] = tuple(changes.get("rules", self.rules))
        return dataclasses.replace(self, **changes)

    def initial_entries(self, name: str, param: Tensor, encoder: Encoder = encoded_in_pieces) -> Entries:
        """The state of the parameter `name` before the first step, as it is stored."""
        try:
            shape = self.seen_shape(param)
            seen = param if shape is None else torch.zeros(shape, dtype=param.dtype, device=param.device)
            entries = _made_by(self.init, seen, name)
            stored = self.coding(param, entries, name).encode(entries, seen, name, encoder)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot take the parameter {name!r}: {error}") from error
        # What a codec has narrowed is a copy already, and wide copies would set the peak of a run's memory.
        is_copy = {key: key not in entries or entry.itemsize != entries[key].itemsize for key, entry in stored.items()}
        return {key: entry if is_copy[key] else entry.clone() for key, entry in stored.items()}

    def describe(self, param: Tensor, entries: Entries, param_name: str) -> dict[str, EntrySpec]:
        if not entries:
            return {}
        outline = tuple([(name, _shape(entry), entry.dtype) for name, entry in entries.items()])
        shape = self.seen_shape(param)
        described = self._described(param_name, shape or _shape(param), param.dtype, outline)
        specs = {name: EntrySpec(*fields) for name, fields in zip(entries, described, strict=True)}
        if shape is None:
            return specs
        return {name: spec._replace(dims=None if spec.dims else spec.dims, block=0) for name, spec in specs.items()}

    def seen_shape(self, param: Tensor) -> Shape | None:
        """That of the tensors that the rules work on, unless it is the parameter's."""
        shape = self.shape_in_subspace and self.shape_in_subspace(_shape(param))
        return None if shape is None or shape == _shape(param) else shape

    def coding(self, param: Tensor, entries: Entries, param_name: str) -> Coding:
        return Coding(self.codec, self.describe(param, entries, param_name) if self.codec else {})


_PUBLIC = ("name", "rules", "codec", "min_state_bits", "is_optional", "rounds_weights", "refit")


def _made_by(init: Initializer | None, param: Tensor, name: str = "") -> Entries:
    if init is None:
        return {}
    return init.as_returned(param.to(working_dtype(param.dtype)), stored_dtype=param.dtype, param_name=name)


def _shape(tensor: Tensor) -> Shape:
    # `index` makes torch.compile settle a symbolic size.
    return tuple([operator.index(size) for size in tensor.shape])


@dataclass(frozen=True, eq=False)
class Partition:
    branches: Mapping[str, tuple["Item", ...]]
    choose: Callable[[str, Tensor], str]
    must_match: tuple[str, ...]


Item: TypeAlias = Stage | Partition
