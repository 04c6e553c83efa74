"""Optimizers for OLMo-core, whose trainer hands the loss only to instances of its own `SkipStepOptimizer`."""

from olmo_core.optim import SkipStepOptimizer

from gradtx_adapters import classes

__all__ = ["SkipStepAdamW", "SkipStepChain", "SkipStepLion"]


class SkipStepAdamW(classes.SkipStepAdamW, SkipStepOptimizer):  # type: ignore[misc]
    """`gradtx_adapters.SkipStepAdamW`, as OLMo-core recognizes it."""


class SkipStepLion(classes.SkipStepLion, SkipStepOptimizer):  # type: ignore[misc]
    """`gradtx_adapters.SkipStepLion`, as OLMo-core recognizes it."""


class SkipStepChain(classes._SkipStepOptimizer, SkipStepOptimizer):  # type: ignore[misc]
    """Takes the arguments of `gradtx.Optimizer`. The chain gets the latest loss and norm, if it takes them."""
