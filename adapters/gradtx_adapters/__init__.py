"""gradtx chains as torch optimizers, ready-made classes, and glue for training frameworks."""

from gradtx_adapters.classes import Adafactor, AdamW, Lion, MuonWithAdamW, SkipStepAdamW, SkipStepLion, StableAdamW
from gradtx_adapters.optim.optimizer import Optimizer

__all__ = ["Adafactor", "AdamW", "Lion", "MuonWithAdamW", "Optimizer", "SkipStepAdamW", "SkipStepLion", "StableAdamW"]
