"""Reads state that an earlier release stored otherwise than this one does."""

import torch
from torch import Tensor

from gradtx.core.entries import EntrySpec
from gradtx.core.rules import Entries
from gradtx.core.stages import Stage


def was_narrowed_by_shape(stage: Stage, spec: EntrySpec, entry: Tensor, param: Tensor) -> bool:
    """Format 1 may hold in bfloat16 an entry that has its parameter's shape only by chance, and is now kept wide."""
    is_plain = stage.codec is not None and not spec.is_encoded and not spec.belongs_to_codec
    return is_plain and entry.dtype == torch.bfloat16 and entry.shape == param.shape


def upgraded(stage: Stage, name: str, param: Tensor, entries: Entries) -> Entries:
    """A pure state's entries for one parameter, in today's dtypes."""
    specs = stage.coding(param, entries).specs
    if not any(was_narrowed_by_shape(stage, spec, entries[key], param) for key, spec in specs.items()):
        return entries
    return {key: entries[key].to(fresh.dtype) for key, fresh in stage.initial_entries(name, param).items()}
