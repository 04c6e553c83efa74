"""The shapes that are timed, and who runs on each."""

import random
from typing import NamedTuple

from benchmarks.candidates import BASELINE, CANDIDATES, FULL_STACK, STREAM

Shapes = list[tuple[int, ...]]


class Case(NamedTuple):
    title: str
    shapes: Shapes
    candidates: list[str]
    rounds: int


def gpt2_small(width: int = 768) -> Shapes:
    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm: Shapes = [(width,), (width,)]
    attention, mlp = (
        linear(width, 3 * width) + linear(width, width),
        linear(width, 4 * width) + linear(4 * width, width),
    )
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * 12, *norm]


_FEW = [BASELINE, FULL_STACK, STREAM]
_RAGGED = random.Random(0)

CASES = {
    "gpt2": Case("GPT-2 small", gpt2_small(), list(CANDIDATES), 11),
    "1000x4k": Case("1,000 tensors of 4,096", [(4096,)] * 1000, _FEW, 61),
    "ragged": Case("1,000 ragged tensors", [(_RAGGED.randrange(1, 8192),) for _ in range(1000)], _FEW, 61),
    "10000x4k": Case("10,000 tensors of 4,096", [(4096,)] * 10_000, _FEW, 21),
    "1000x40k": Case("1,000 tensors of 40,960", [(40_960,)] * 1000, _FEW, 21),
    "tiny": Case("148 tensors of 4", [(4,)] * 148, [BASELINE, FULL_STACK], 301),
}
