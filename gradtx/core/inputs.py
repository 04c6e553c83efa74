"""A step's inputs as the pure call gets them: one number, or a tree with a tensor for each parameter."""

from collections.abc import Collection, Mapping
from typing import Any

import optree
from torch import Tensor

from gradtx.core.messages import brief, nearest
from gradtx.core.resolving import is_one_number
from gradtx.core.rules import Entries
from gradtx.core.tree import dotted_name


def by_parameter(given: Mapping[str, Any], params: Collection[str]) -> dict[str, Any]:
    """The same inputs, with each tree as a dict by the parameters' dotted names. A tree may lack some, or hold None."""
    return {name: each if is_one_number(each) else _flat(name, each, params) for name, each in given.items()}


def _flat(name: str, tree: Any, params: Collection[str]) -> Entries:
    leaves, structure = optree.tree_flatten(tree)
    flat = dict(zip(map(dotted_name, structure.accessors()), leaves, strict=True))
    for key, leaf in flat.items():
        if key not in params and isinstance(tree, Tensor):
            raise ValueError(
                f"The input {name!r} must be one number, or a tree like params, but has shape {tuple(tree.shape)}."
            )
        check_entry(name, key, leaf, params)
    return flat


def check_entry(name: str, key: str, tensor: object, params: Collection[str]) -> None:
    if key not in params:
        raise ValueError(f"The input {name!r} has {brief(key)}, which is no parameter. {nearest(key, params)}")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"The input {name!r} must hold a tensor or None for {key!r}, but holds {brief(tensor)}.")
