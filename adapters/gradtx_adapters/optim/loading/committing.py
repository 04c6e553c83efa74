"""The last step of a load: putting what has passed every check in place."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.engine import State
from gradtx.core.entries import EntrySpec
from gradtx.tensors.sharding import is_dtensor
from gradtx_adapters.optim.entries import fitted
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.loading.checkpoint import Target
from gradtx_adapters.optim.loading.mismatches import LoadReport


class LoadedEntry(NamedTuple):
    tensor: Tensor
    spec: EntrySpec
    target: Target
    strides: tuple[int, ...]  # Those of the initial entry, so that a resumed run rounds as an unbroken one.

    def copy(self) -> Tensor:
        source, (name, _, param, *_, device) = self.tensor.detach(), self.target
        if not is_dtensor(source) and not is_dtensor(param):
            fresh = torch.empty_strided(source.shape, self.strides, dtype=self.spec.dtype, device=device)
            return fresh.copy_(source)
        return fitted(source, self.spec, name, param, device).clone(memory_format=torch.contiguous_format)


@dataclass
class Loaded:
    mode: str
    report: LoadReport
    groups: list[Group] = field(default_factory=list)  # Without their parameters.
    state: dict[Tensor, dict[str, LoadedEntry]] = field(default_factory=dict)
    foreign: dict[Tensor, dict[str, Any]] = field(default_factory=dict)  # What wrappers keep beside the entries.
    shared: State = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)  # For the record of skips.

    def copy_new_state(self, state: dict[Tensor, Any]) -> dict[Tensor, dict[str, Any]]:
        """Copies of the entries that replace none. Only they need more memory, so a lack of it shows here."""
        return {
            param: {
                key: saved.copy()
                for key, saved in entries.items()
                if not _is_held(state.get(param, {}).get(key), saved)
            }
            | {key: _copied(value, param) for key, value in self.foreign.get(param, {}).items()}
            for param, entries in self.state.items()
        }

    def replace_state(self, state: dict[Tensor, Any], copies: dict[Tensor, dict[str, Any]]) -> None:
        """Replace one entry at a time. None is written into, since an earlier `state_dict()` may hold it."""
        old = {param: state.pop(param) for param in list(state)}
        for param, entries in self.state.items():
            # Whoever holds the old dict keeps it as it was.
            former, state[param] = dict(old.pop(param, {})), {}
            for key, saved in entries.items():
                # A distributed checkpoint is loaded into the live tensors, which then come back here.
                is_live = former.pop(key, None) is saved.tensor
                state[param][key] = (
                    copies[param][key] if key in copies[param] else saved.tensor if is_live else saved.copy()
                )
            state[param] |= copies[param]


def _is_held(current: object, saved: LoadedEntry) -> bool:
    return current is saved.tensor or (isinstance(current, Tensor) and current.device == saved.target.device)


def _copied(value: Any, param: Tensor) -> Any:
    """As in torch, a tensor goes to its parameter's device."""
    return value.detach().to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
