"""The neutral form of a checkpoint. Each source is a subclass, and the rest of the loader knows only this class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradtx.core.codecs import Codec
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.sharding import Shards
from gradtx_adapters.optim.entries import KeptEntry
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.matching import Source
from gradtx_adapters.optim.loading.mismatches import Mismatches

Renaming: TypeAlias = dict[str, str | None]  # The key that each saved one has now, or None if it is not loaded.


class Target(NamedTuple):
    """One of this optimizer's parameters, and the entries that the chain keeps for it."""

    name: str
    route: Route
    param: Tensor
    kept: dict[str, KeptEntry]
    needless: set[str]  # Keys that an earlier release kept for it, to no purpose.
    device: torch.device  # Of its state.

    @property
    def shards(self) -> Shards | None:
        return Shards.of(self.name, self.param)

    @property
    def has_cut_rows(self) -> bool:
        """A codec's blocks then depend on the sharding."""
        return self.shards is not None and self.shards.cuts_rows


@dataclass
class SavedEntry:
    """Its tensors have not been checked yet."""

    name: str  # That its stage had for it.
    tensor: Any
    codec: Codec | None = None  # That decodes it. None if it holds plain numbers.
    extras: dict[str, Any] = field(default_factory=dict)
    is_readable: bool = True  # Not if it holds codes of a codec that this chain lacks.
    may_convert: bool = False  # Whether it may come into the chain's form unasked, as in a migration.


@dataclass
class SavedState:
    """One parameter's."""

    entries: dict[str, SavedEntry] = field(default_factory=dict)  # By this chain's keys.
    left: list[str] = field(default_factory=list)  # The saved keys that no stage takes.
    foreign: dict[str, Any] = field(default_factory=dict)  # What wrappers keep beside the entries.
    train_weights: Any = None
    stages: set[PlacedStage] = field(default_factory=set)  # Those that go on from the checkpoint.


@dataclass
class Checkpoint(ABC):
    """One whose structure is sound, as it stands towards one chain."""

    resolved: ResolvedChain
    mismatches: Mismatches
    groups: list[Group]
    state: Mapping[Any, Mapping[str, Any]]  # By the keys in the groups' `params`.
    mode: str = "train"
    with_state: int = 0  # How many parameters had state when it was saved, if that is known.
    run: dict[str, Any] | None = None  # The record of steps and skips.
    has_shared_state: ClassVar[bool] = False  # If not, it is no misfit that a stage finds none.

    @abstractmethod
    def continued_stages(self, target: Target, saved: Group) -> dict[PlacedStage, str]:
        """Which of the target's stages go on from the state in a saved group, each with the name that it had."""

    @abstractmethod
    def hyperparameters(self, route: Route, saved: Group) -> tuple[Group, Renaming]:
        """A saved group's values, and the keys among them that differ in this chain."""

    @abstractmethod
    def saved_state(self, target: Target, source: Source) -> SavedState:
        """Match one parameter's saved entries to those that the chain keeps for it."""

    def unexpected(self, target: Target, keys: list[str]) -> list[str]:
        """Those of the keys that no stage takes which make a misfit. The others are dropped in any load."""
        return keys

    def shared_state(self) -> tuple[dict[PlacedStage, Mapping[str, Tensor]], list[str]]:
        """What each stage takes of it, and the names of the entries that none does. Call it after `saved_state`."""
        return {}, []

    def foreign_hyperparameters(self, saved: Group) -> set[str]:
        """The keys that mean nothing to a group whose rule is another than the saved one's."""
        return {"lr", "initial_lr", "weight_decay"}

    def check(self, targets: list[tuple[Target, Source | None]]) -> None:  # noqa: B027 (optional)
        """Whatever must be judged on the checkpoint as a whole, before any state is read."""

    def warn_of_groups(self, groups: list[Group], saved: list[Group], taken: list[Group]) -> None:  # noqa: B027
        """Each list has an item for each of this optimizer's groups."""


def is_wrappers_key(key: str) -> bool:
    """Whether a wrapper, such as timm's Lookahead, put it into the state. It serves where no list tells."""
    return key.startswith(("lookahead_", "slow_"))
