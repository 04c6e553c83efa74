"""The shapes that are timed, and who runs on each."""

import random
from typing import NamedTuple

from benchmarks.candidates import (
    ADAFACTORS,
    BASELINE,
    CANDIDATES,
    FOUR_BITS,
    FULL_STACK,
    HOSTS,
    LOW_BITS,
    MUONS,
    NO_COMPILER,
    OFFLOADED,
    PURE,
    SLOW_PEERS,
    SOAPS,
    SPARSE,
    STREAM,
)
from benchmarks.shapes import Shapes, gpt2_hidden, gpt2_small, lora, resnet50


class Case(NamedTuple):
    title: str
    shapes: Shapes
    candidates: list[str]  # The others are compared with the first.
    rounds: int


_FEW, _FACTORED = [BASELINE, FULL_STACK, STREAM], [BASELINE, *ADAFACTORS]
_ELSEWHERE = *HOSTS, *MUONS, *SOAPS, *LOW_BITS, *FOUR_BITS, *OFFLOADED, *SPARSE, *PURE[1:6], NO_COMPILER
_RAGGED = random.Random(0)

CASES = {
    "gpt2": Case("GPT-2 small", gpt2_small(), [name for name in CANDIDATES if name not in _ELSEWHERE], 11),
    "pure": Case("GPT-2 small, by the fused pure call", gpt2_small(), [*PURE[:3], *PURE[5:]], 9),
    "eager": Case("GPT-2 small, without kernels", gpt2_small(), [PURE[0], NO_COMPILER, *PURE[3:5]], 7),
    "pure-small": Case(
        "1,000 tensors of 4,096, by the pure call and eagerly", [(4096,)] * 1000, [*PURE[:5], NO_COMPILER], 7
    ),
    "int8": Case("GPT-2 small, with 8-bit and 4-bit state", gpt2_small(), [BASELINE, *LOW_BITS, *FOUR_BITS], 11),
    "offload": Case(
        "GPT-2 small, offloaded", gpt2_small(), ["torch fused AdamW, no clip", SLOW_PEERS[2], *OFFLOADED], 11
    ),
    "sparse": Case("256 rows of a table of 1,000,000 x 64", [(1_000_000, 64)], list(SPARSE), 101),
    "1000x4k": Case("1,000 tensors of 4,096", [(4096,)] * 1000, _FEW, 41),
    "ragged": Case("1,000 ragged tensors", [(_RAGGED.randrange(1, 8192),) for _ in range(1000)], _FEW, 41),
    "resnet50": Case("ResNet-50", resnet50(), _FACTORED, 21),
    "lora8": Case("LoRA of rank 8", lora(8), _FACTORED, 21),
    "lora16": Case("LoRA of rank 16", lora(16), _FACTORED, 21),
    "fsdp2": Case("The host's time: GPT-2's 148 tensors at a width of 8", gpt2_small(8, 8, 8), list(HOSTS), 101),
    "muon": Case("256 matrices of 64 x 256", [(64, 256)] * 256, list(MUONS), 11),
    "muon-gpt2": Case("GPT-2's hidden matrices", gpt2_hidden(), list(MUONS), 5),
    "muon-memory": Case("128 matrices of 1,000 x 1,000", [(1000, 1000)] * 128, list(MUONS[:2]), 2),
    "soap": Case("Ten steps on the hidden matrices of GPT-2 at a width of 192", gpt2_hidden(192), list(SOAPS), 5),
    "soap-gpt2": Case("Ten steps on the matrices of one block of GPT-2", gpt2_hidden()[:4], list(SOAPS), 3),
    "10000x4k": Case("10,000 tensors of 4,096", [(4096,)] * 10_000, _FEW, 21),
    "1000x40k": Case("1,000 tensors of 40,960", [(40_960,)] * 1000, _FEW, 21),
    "tiny": Case("148 tensors of 4", [(4,)] * 148, [BASELINE, FULL_STACK], 301),
}
SLOW_CASES = "eager", "pure-small", "muon-gpt2", "muon-memory", "soap", "soap-gpt2", "10000x4k", "1000x40k", "tiny"
NEED_BFLOAT16 = "muon-gpt2", "muon-memory"
