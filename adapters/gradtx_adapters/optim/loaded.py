"""What was read from a checkpoint, and putting it in place."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradtx.core.engine import State
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.saved_state import SavedEntry


@dataclass(frozen=True)
class LoadReport:
    """What `load_state_dict(strict=False)` did. It prints as a summary.

    Each item is `<owner>: <what>`, such as "head.weight: scale_by_adam.exp_avg", "shared: skip_on_spike.loss_history"
    or "group 0: lr".

    Attributes:
        kept: Taken from the checkpoint.
        started: Not in it, or of no use, and so as in a new optimizer.
        dropped: In it, and not loaded.
    """

    kept: list[str] = field(default_factory=list)
    started: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for verb, items in vars(self).items():
            owners: dict[str, list[str]] = {}
            for owner, _, what in (item.partition(": ") for item in items):
                owners.setdefault(what, []).append(owner)
            shown = [
                f"{what} ({each[0]}{f' and {len(each) - 1} more' * (len(each) > 1)})" for what, each in owners.items()
            ]
            lines.append(f"{verb.capitalize()}: {', '.join(shown) or 'nothing'}")
        return "\n".join(lines)


@dataclass
class Loaded:
    mode: str
    report: LoadReport = field(default_factory=LoadReport)
    groups: list[Group] = field(default_factory=list)  # Without their parameters.
    state: dict[Tensor, dict[str, SavedEntry]] = field(default_factory=dict)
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


def _is_held(current: object, saved: SavedEntry) -> bool:
    return current is saved.tensor or (isinstance(current, Tensor) and current.device == saved.param.device)


def _copied(value: Any, param: Tensor) -> Any:
    """As in torch, a tensor goes to its parameter's device."""
    return value.detach().to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
