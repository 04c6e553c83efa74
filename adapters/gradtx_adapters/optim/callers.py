"""Recognizes, among the callers and the live objects, what leaves no other mark on an optimizer."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradtx.core.resolving import ResolvedChain
from gradtx.execution.stepper import NEEDS_SHARD_GROUP
from gradtx.torch_internals import has_scaled


def check_zero_redundancy(resolved: ResolvedChain, shard_group: dist.ProcessGroup | None, split_into: int) -> None:
    if not any(_frames_of("torch.distributed.optim.zero_redundancy_optimizer")):
        return
    if shard_group is None and resolved.has_totals and dist.get_world_size() > 1:
        raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, {NEEDS_SHARD_GROUP}.")
    if split_into > 1:
        raise ValueError(
            "ZeroRedundancyOptimizer must keep its param groups, but partition splits one. Pass one for each branch."
        )


def is_being_prepared() -> bool:
    """Whether accelerate is wrapping the optimizer, which it does by moving a `state_dict()` and loading it back.

    That is before FSDP2 shards the model, and state follows its parameters anyway. To any other caller a `state_dict()`
    must show all the state, since a distributed checkpoint loads only what it finds there.
    """
    return any(
        frame.f_code.co_qualname == "AcceleratedOptimizer.__init__" for frame in _frames_of("accelerate.optimizer")
    )


def is_for_distributed_checkpoint() -> bool:
    return any(_frames_of("torch.distributed.checkpoint.state_dict"))


def is_built_by_trainer() -> bool:
    return any(frame.f_code.co_name == "create_optimizer" for frame in _frames_of("transformers.trainer"))


def is_under_ddp(params: list[Tensor]) -> bool:
    ids = set(map(id, params))
    kind = torch.nn.parallel.DistributedDataParallel
    return _any_instance(kind, lambda ddp: "_modules" in vars(ddp) and not ids.isdisjoint(map(id, ddp.parameters())))


def is_scaler_in_use() -> bool:
    """Nothing tells whose loss it scales."""
    return _any_instance(torch.amp.GradScaler, lambda scaler: has_scaled(scaler) and scaler.is_enabled())


def _any_instance(kind: type, test: Callable[[Any], bool]) -> bool:
    """It looks through all objects, which takes a tenth of a second. Garbage does not count."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()

    def is_found() -> bool:
        return any(type(each) in kinds and test(each) for each in gc.get_referrers(*kinds))

    if not is_found():
        return False
    gc.collect()
    return is_found()


def _frames_of(module_name: str) -> Iterator[FrameType]:
    module = sys.modules.get(module_name)
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_globals is vars(module):
            yield frame
        frame = frame.f_back
