"""gradtx chains as torch optimizers, ready-made classes, and glue for training frameworks."""

from gradtx_adapters.classes import Adafactor, AdamW, Lion, MuonWithAdamW, SkipStepAdamW, SkipStepLion, StableAdamW
from gradtx_adapters.optim.loading.mismatches import LoadReport
from gradtx_adapters.optim.optimizer import Optimizer
from gradtx_adapters.optim.skips import Skip

__all__ = [
    "Adafactor",
    "AdamW",
    "Lion",
    "LoadReport",
    "MuonWithAdamW",
    "Optimizer",
    "Skip",
    "SkipStepAdamW",
    "SkipStepLion",
    "StableAdamW",
]
