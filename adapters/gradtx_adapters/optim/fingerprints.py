"""Tells codecs apart across runs, by what they make of a few numbers.

A name would not do: users rename their functions, and two codecs may store the same dtypes and shapes.
"""

import functools
import math
from typing import Any, TypeAlias

import torch

from gradtx.core.blocks import unpacked
from gradtx.core.codecs import Codec, encoded
from gradtx.core.devices import HOST

# {"block": size or 0, "codes": [...], "extras": {name: [...]}}. It has no codes if the codec refuses the probe.
Fingerprint: TypeAlias = dict[str, Any]

_PROBE = (0.4, -0.3, 0.11, -0.05, 0.02, 0.007, -0.002, 0.0)


@functools.lru_cache(maxsize=256)
def fingerprint(codec: Codec, rank: int) -> Fingerprint:
    """For the state of parameters with so many dimensions."""
    probe = torch.tensor(_PROBE, dtype=torch.float32, device=HOST)
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            codes, extras = encoded(codec, probe := probe.view(*[1] * (rank - 1), -1) if rank else probe[0])
        codes = unpacked(codes, probe) if codec.packs else codes
        found = {"codes": _numbers(codes), "extras": {name: _numbers(each) for name, each in extras.items()}}
    except Exception:  # The user's function may need certain sizes, or another device.
        found = {"codes": [], "extras": {}}
    return {"block": codec.block or 0, **found}


def is_same(first: Fingerprint, second: Fingerprint) -> bool:
    """Processors differ in a last bit, which can tip a code."""
    extras = first["extras"]
    return (
        (first["block"], extras.keys()) == (second["block"], second["extras"].keys())
        and _are_close(first["codes"], second["codes"], 0.01, float(all(code == int(code) for code in first["codes"])))
        and all(_are_close(numbers, second["extras"][name], 0.01, 0.0) for name, numbers in extras.items())
    )


def stores_numbers(found: Fingerprint) -> bool:
    """Whether its codes are just the values in another dtype."""
    return (
        not found["extras"]
        and bool(found["codes"])
        and _are_close(found["codes"], _PROBE[: len(found["codes"])], 0.13, 0.001)
    )


def _numbers(tensor: torch.Tensor) -> list[float]:
    numbers: list[float] = tensor.flatten().double().nan_to_num().tolist()
    return numbers


def _are_close(first: Any, second: Any, share: float, gap: float) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(a, b, rel_tol=share, abs_tol=gap) for a, b in pairs)
