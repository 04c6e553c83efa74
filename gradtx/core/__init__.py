"""The pure core: what a transform is, how to write one, and how a chain of them runs."""

from gradtx.core.authoring import per_tensor, stage
from gradtx.core.calls import factory
from gradtx.core.codecs import Codec
from gradtx.core.hyperparameters import Hyperparameter, Schedule, within
from gradtx.core.numerics import norm, rms, safe_sqrt
from gradtx.core.randomness import fold_in, normal, uniform
from gradtx.core.rules import Entries, Output, Rule, each_tensor, once
from gradtx.core.stages import Stage
from gradtx.core.transform import Transform, apply_updates, chain, eval_params, metrics
from gradtx.core.wrapping import map_stages, watch

__all__ = [
    "Codec",
    "Entries",
    "Hyperparameter",
    "Output",
    "Rule",
    "Schedule",
    "Stage",
    "Transform",
    "apply_updates",
    "chain",
    "each_tensor",
    "eval_params",
    "factory",
    "fold_in",
    "map_stages",
    "metrics",
    "norm",
    "normal",
    "once",
    "per_tensor",
    "rms",
    "safe_sqrt",
    "stage",
    "uniform",
    "watch",
    "within",
]
