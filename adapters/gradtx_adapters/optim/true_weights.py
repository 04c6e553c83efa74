"""The true weights of 16-bit parameters: their own bits, and what `kahan` keeps beside them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.core.codecs import NOISE_COUNT
from gradtx.core.entries import Coding
from gradtx.core.numerics import working_dtype
from gradtx.core.stages import Remainder
from gradtx.tensors.memory import require_memory
from gradtx.tensors.sharding import Shards, local, own_part
from gradtx.tensors.subclasses import unwrapped
from gradtx_adapters.optim import groups
from gradtx_adapters.optim.entries import kept_by
from gradtx_adapters.optim.swapping import drop_gathered_weights
from gradtx_adapters.optim.tracking import Holdings, ParamTracker


class _Carried(NamedTuple):
    remainder: Remainder
    coding: Coding
    stored: dict[str, Tensor]  # This rank's parts of the live entries.


def exported(tracker: ParamTracker, holdings: Holdings) -> dict[str, Tensor]:
    weights = {}
    for name, param, carried in _parameters(tracker, holdings):
        own = unwrapped(local(param).detach()).to(tracker.maker.device_of(param))
        weight = own.to(torch.promote_types(own.dtype, torch.float32), copy=True)
        for remainder, coding, stored in carried:
            weight += remainder.read(coding.decode(stored, own)[remainder.entry], own, own.dtype)
        weights[name] = shards.join(weight) if (shards := Shards.of(name, param)) else weight
    return weights


def prepare_import(tracker: ParamTracker, holdings: Holdings, weights: Mapping[str, Any]) -> Callable[[], None]:
    """Change nothing yet, and return a function that does."""
    parameters = list(_parameters(tracker, holdings))
    if missing := [name for name, _, _ in parameters if name not in weights]:
        raise ValueError(f"The weights lack {missing[:5]}. Their first names are {list(weights)[:5]}.")
    for name, param, _ in parameters:
        _check(name, weights[name], param)

    def write() -> None:
        for name, param, carried in parameters:
            own, given = local(param), own_part(weights[name], Shards.of(name, param))
            device = tracker.maker.device_of(param)
            rest = given.to(device, working_dtype(own.dtype)) - given.to(device, own.dtype) if carried else None
            own = own.copy_(given).to(device) if carried else own.copy_(given)
            for remainder, coding, stored in carried:
                assert rest is not None
                entries = coding.encode({remainder.entry: remainder.write(rest, own, own.dtype)}, own)
                for entry in entries.keys() - {NOISE_COUNT}:
                    stored[entry].copy_(entries[entry])
                rest = torch.zeros_like(rest)  # The first to carry it has it all.
        drop_gathered_weights(holdings)

    return write


def _check(name: str, weight: Any, param: Tensor) -> None:
    if not isinstance(weight, Tensor) or weight.shape != param.shape or weight.is_complex() != param.is_complex():
        found = f"{weight.dtype} {tuple(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise ValueError(
            f"The weight {name!r} must be like its parameter, of shape {tuple(param.shape)}, but is {found}."
        )
    if weight.is_meta or weight.layout != torch.strided or not (weight.is_floating_point() or weight.is_complex()):
        raise ValueError(
            f"The weight {name!r} must hold dense floating-point values, but is {weight.dtype} on {weight.device}."
        )
    require_memory(weight, f"The weight {name!r}")


def _parameters(tracker: ParamTracker, holdings: Holdings) -> Iterator[tuple[str, Tensor, list[_Carried]]]:
    routes = {each.param: each.route for each in tracker.make_state_fit(holdings, to_device=True)}
    for name, param in zip(groups.names(holdings.groups), groups.parameters(holdings.groups), strict=True):
        if groups.is_quantized(param):
            continue
        require_memory(param, f"The parameter {name!r}")
        kept, carried = tracker.maker.kept(name, routes[param], param) if param in routes else {}, []
        for own in kept.values():
            for remainder in (each for each in own.placed.stage.remainders if each.entry == own.name):
                keys, coding = kept_by(own.placed, kept)
                stored = {entry: local(holdings.state[param][key]) for entry, key in keys.items()}
                carried.append(_Carried(remainder, coding, stored))
        yield name, param, carried
