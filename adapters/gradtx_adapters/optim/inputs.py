"""A step's inputs as an optimizer gets them, from `step` and `observe`: one number, or a tensor for each parameter."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradtx.core.hyperparameters import Scalar
from gradtx.core.inputs import check_entry
from gradtx.core.messages import brief
from gradtx.core.numerics import wide_scalar, working_dtype
from gradtx.core.resolving import ResolvedChain, is_one_number
from gradtx.core.rules import Entries
from gradtx.core.tree import describe
from gradtx.execution.tensor_inputs import Inputs
from gradtx.tensors.sharding import whole
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.groups import Group

# By input: a sum and its count, or such pairs by parameter. Of a maximum, the count stays 1.
Observed: TypeAlias = dict[str, Any]


def read(resolved: ResolvedChain, keywords: Mapping[str, Any], groups: list[Group]) -> Inputs:
    """The inputs among a call's keywords, checked."""
    given = resolved.split_keywords(keywords)
    return {
        name: _number(each) if is_one_number(each) else _by_name(name, each, groups) for name, each in given.items()
    }


def with_observed(observed: Observed, given: Inputs, resolved: ResolvedChain) -> Observed:
    added = dict(observed)
    for name, value in given.items():
        if name in observed and isinstance(observed[name], dict) != isinstance(value, dict):
            raise TypeError(f"observe got one number and also a tensor for each parameter as {name!r}. Give one kind.")
        if isinstance(value, dict):
            earlier, takes_maximum = observed.get(name, {}), resolved.combination(name) == "max"
            new = {
                key: _joined(earlier.get(key), each, takes_maximum, f"{name!r} of {key!r}")
                for key, each in value.items()
            }
            added[name] = earlier | new
        else:
            total, count = observed.get(name, (0.0, 0))
            added[name] = total + (wide_scalar(value, value.device) if isinstance(value, Tensor) else value), count + 1
    return added


def without(earlier: Mapping[str, Any], given: Inputs) -> dict[str, Any]:
    """What `given` leaves of earlier inputs. It replaces tensors one parameter at a time."""
    return {
        name: {key: entry for key, entry in each.items() if key not in new} if name in given else each
        for name, each in earlier.items()
        if isinstance(new := given.get(name, {}), dict) and (name not in given or isinstance(each, dict))
    }


def overridden(observed: Observed, given: Inputs) -> Inputs:
    """The observed inputs, with the given ones in their place."""
    kept = means(without(observed, given))
    return kept | {name: kept[name] | each if name in kept else each for name, each in given.items()}  # type: ignore[operator]


def means(observed: Observed) -> Inputs:
    return {
        name: {key: total if count == 1 else total / count for key, (total, count) in each.items()}
        if isinstance(each, dict)
        else each[0] / each[1]
        for name, each in observed.items()
    }


def _joined(earlier: tuple[Tensor, int] | None, tensor: Tensor, takes_maximum: bool, what: str) -> tuple[Tensor, int]:
    if earlier is None:
        return tensor.clone(), 1  # The caller may use its buffer again before the step.
    total, count = earlier
    if total.shape != tensor.shape:
        raise ValueError(f"observe got {describe(tensor)} as {what}, but earlier {describe(total)}.")
    if takes_maximum:
        return torch.maximum(total, tensor), 1
    return total.to(torch.promote_types(total.dtype, working_dtype(total.dtype))) + tensor, count + 1


def _number(value: Any) -> Scalar:
    return whole(value).detach() if isinstance(value, Tensor) else float(value)


def _by_name(name: str, given: Any, groups: list[Group]) -> Entries:
    if not isinstance(given, Mapping):
        found = f"has shape {tuple(given.shape)}" if isinstance(given, Tensor) else f"is {brief(given)}"
        error = ValueError if isinstance(given, Tensor) else TypeError
        raise error(f"The input {name!r} must be one number, or a dict from parameters to tensors, but {found}.")
    names = dict(zip(map(id, param_groups.parameters(groups)), param_groups.names(groups), strict=True))
    known, tensors = dict.fromkeys(names.values()), Entries()
    for key, tensor in given.items():
        if isinstance(key, Tensor) and id(key) not in names:
            raise ValueError(f"The input {name!r} has a key of {describe(key)}, which is not in the param groups.")
        own = names[id(key)] if isinstance(key, Tensor) else key
        if own in tensors:
            raise ValueError(f"The input {name!r} has {own!r} twice, as the parameter and as its name.")
        if tensor is not None:
            check_entry(name, own, tensor, known)
            tensors[own] = tensor.detach()
    return tensors
