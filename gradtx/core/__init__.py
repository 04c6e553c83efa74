"""The pure core: what a transform is, how to write one, and how a chain of them runs."""

from gradtx.core.authoring import per_tensor, stage
from gradtx.core.calls import factory
from gradtx.core.hyperparameters import Hyperparameter, Schedule, within
from gradtx.core.numerics import norm, rms, safe_sqrt
from gradtx.core.rules import Entries, Output, each_tensor, once
from gradtx.core.transform import Transform, apply_updates, chain, eval_params, metrics

__all__ = [
    "Entries",
    "Hyperparameter",
    "Output",
    "Schedule",
    "Transform",
    "apply_updates",
    "chain",
    "each_tensor",
    "eval_params",
    "factory",
    "metrics",
    "norm",
    "once",
    "per_tensor",
    "rms",
    "safe_sqrt",
    "stage",
    "within",
]
