"""Composable gradient transformations for PyTorch."""

from typing import TYPE_CHECKING

from gradtx import schedules
from gradtx.config.reading import from_config
from gradtx.config.registry import register
from gradtx.config.shipped import register_shipped as _register_shipped
from gradtx.config.writing import to_config
from gradtx.core import (
    Codec,
    Entries,
    Hyperparameter,
    Output,
    Rule,
    Schedule,
    Stage,
    Transform,
    apply_updates,
    chain,
    each_tensor,
    eval_params,
    factory,
    fold_in,
    map_stages,
    metrics,
    norm,
    normal,
    once,
    per_tensor,
    rms,
    safe_sqrt,
    stage,
    uniform,
    watch,
    within,
)
from gradtx.execution.fusing import fuse
from gradtx.plotting import plot_run
from gradtx.transforms.accumulation import accumulate
from gradtx.transforms.adafactor import adafactor, scale_by_factored_rms, scale_by_relative_step
from gradtx.transforms.adagrad import adadelta, adagrad, rmsprop, scale_by_adadelta, scale_by_adagrad, scale_by_rmsprop
from gradtx.transforms.adam import adam, adamw, clip_by_update_rms, scale_by_adam, scale_by_rms, stable_adamw
from gradtx.transforms.adam_denominators import (
    adabelief,
    adam_atan2,
    adopt,
    scale_by_adam_atan2,
    scale_by_adopt,
    scale_by_belief,
    scale_by_yogi,
    yogi,
)
from gradtx.transforms.adam_momenta import adan, ademamix, scale_by_adan, scale_by_ademamix
from gradtx.transforms.adam_torch import adamax, nadam, radam, scale_by_adamax, scale_by_nadam, scale_by_radam
from gradtx.transforms.asgd import asgd, scale_by_asgd
from gradtx.transforms.averaging import average_weights, power_average_weights
from gradtx.transforms.came import came, scale_by_confidence
from gradtx.transforms.cautious import cautious
from gradtx.transforms.cleaning import centralize, keep_params_nonnegative, zero_nans
from gradtx.transforms.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_norm_history,
)
from gradtx.transforms.lion import lion, scale_by_lion
from gradtx.transforms.lookahead import lookahead
from gradtx.transforms.masking import freeze, mask_zero_grads
from gradtx.transforms.matrix.assigning import muon_with_adamw
from gradtx.transforms.matrix.galore import apollo, galore
from gradtx.transforms.matrix.kron import kron
from gradtx.transforms.matrix.low_rank import low_rank
from gradtx.transforms.matrix.muon import muon, normuon, orthogonalize
from gradtx.transforms.matrix.shampoo import shampoo
from gradtx.transforms.matrix.soap import in_eigenbasis, soap
from gradtx.transforms.momentum import ema, sgd, trace
from gradtx.transforms.noise import add_noise
from gradtx.transforms.partition import partition
from gradtx.transforms.precision import kahan, stochastic_round, with_state_dtype
from gradtx.transforms.prodigy import prodigy, scale_by_prodigy
from gradtx.transforms.qk_clip import qk_clip
from gradtx.transforms.recording import record, record_params, record_state
from gradtx.transforms.rprop import rprop, scale_by_rprop
from gradtx.transforms.scaling import add_decayed_weights, scale, scale_by_lr, scale_by_param_rms
from gradtx.transforms.schedule_free import (
    scale_by_rectified_rms,
    schedule_free,
    schedule_free_adamw,
    schedule_free_radam,
    schedule_free_sgd,
)
from gradtx.transforms.skipping import skip_nonfinite, skip_on_spike
from gradtx.transforms.sophia import sophia
from gradtx.transforms.trust import lamb, lars, scale_by_trust_ratio

if TYPE_CHECKING:
    from gradtx_adapters import MemoryEstimate, Optimizer, estimate_memory

__all__ = [
    "Codec",
    "Entries",
    "Hyperparameter",
    "MemoryEstimate",
    "Optimizer",
    "Output",
    "Rule",
    "Schedule",
    "Stage",
    "Transform",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adam_atan2",
    "adamax",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "adopt",
    "apollo",
    "apply_updates",
    "asgd",
    "average_weights",
    "came",
    "cautious",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_norm_history",
    "clip_by_update_rms",
    "each_tensor",
    "ema",
    "estimate_memory",
    "eval_params",
    "factory",
    "fold_in",
    "freeze",
    "from_config",
    "fuse",
    "galore",
    "in_eigenbasis",
    "kahan",
    "keep_params_nonnegative",
    "kron",
    "lamb",
    "lars",
    "lion",
    "lookahead",
    "low_rank",
    "map_stages",
    "mask_zero_grads",
    "metrics",
    "muon",
    "muon_with_adamw",
    "nadam",
    "norm",
    "normal",
    "normuon",
    "once",
    "orthogonalize",
    "partition",
    "per_tensor",
    "plot_run",
    "power_average_weights",
    "prodigy",
    "qk_clip",
    "radam",
    "record",
    "record_params",
    "record_state",
    "register",
    "rms",
    "rmsprop",
    "rprop",
    "safe_sqrt",
    "scale",
    "scale_by_adadelta",
    "scale_by_adagrad",
    "scale_by_adam",
    "scale_by_adam_atan2",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_asgd",
    "scale_by_belief",
    "scale_by_confidence",
    "scale_by_factored_rms",
    "scale_by_lion",
    "scale_by_lr",
    "scale_by_nadam",
    "scale_by_param_rms",
    "scale_by_prodigy",
    "scale_by_radam",
    "scale_by_rectified_rms",
    "scale_by_relative_step",
    "scale_by_rms",
    "scale_by_rmsprop",
    "scale_by_rprop",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_radam",
    "schedule_free_sgd",
    "schedules",
    "sgd",
    "shampoo",
    "skip_nonfinite",
    "skip_on_spike",
    "soap",
    "sophia",
    "stable_adamw",
    "stage",
    "stochastic_round",
    "to_config",
    "trace",
    "uniform",
    "watch",
    "with_state_dtype",
    "within",
    "yogi",
    "zero_nans",
]

_register_shipped(globals())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The adapter imports this package, so it is loaded only when it is asked for.
        if name in ("MemoryEstimate", "Optimizer", "estimate_memory"):
            import gradtx_adapters

            return getattr(gradtx_adapters, name)
        raise AttributeError(f"module 'gradtx' has no attribute {name!r}")
