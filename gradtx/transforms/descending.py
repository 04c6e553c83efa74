"""The frame that most optimizers share."""

import torch

from gradtx.core import Hyperparameter, Transform, chain
from gradtx.transforms.precision import with_state_dtype
from gradtx.transforms.scaling import add_decayed_weights, ascend, scale_by_lr


def descend(
    rule: Transform,
    lr: Hyperparameter,
    weight_decay: Hyperparameter,
    is_decoupled: bool,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Transform:
    """`rule`, and then the rate. Decoupled weight decay comes after the rule, and coupled decay before it."""
    rule, decay = with_state_dtype(rule, state_dtype), add_decayed_weights(weight_decay)
    return chain(*ascending(maximize), *((rule, decay) if is_decoupled else (decay, rule)), scale_by_lr(lr))


def ascending(maximize: bool) -> list[Transform]:
    return [ascend(True)] if maximize else []
