"""Recognizes, among the callers and the live objects, what leaves no other mark on an optimizer."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradtx.torch_internals import has_scaled


class Flattening(NamedTuple):
    """How DeepSpeed steps its flat copies of the param groups."""

    tensors: int
    is_sharded: bool


# Where each of its wrappers lists the flat tensors, with whether each is a shard.
_FLAT_TENSORS = {
    "single_partition_of_fp32_groups": True,  # ZeRO 1 and 2
    "fp32_partitioned_groups_flat": True,  # ZeRO 3
    "fp32_groups_flat_partition": True,  # BF16_Optimizer
    "fp32_groups_flat": False,  # FP16_Optimizer
}


def flattening_of(wrapper: object) -> Flattening | None:
    attributes = getattr(wrapper, "__dict__", {})
    found = (
        Flattening(len(flat), sharded) for name, sharded in _FLAT_TENSORS.items() if (flat := attributes.get(name))
    )
    return next(found, None)


def deepspeed_flattening() -> Flattening | None:
    """None unless one of DeepSpeed's wrappers is calling."""
    frame = inspect.currentframe() if "deepspeed" in sys.modules else None
    while frame:
        is_theirs = str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime.")
        if is_theirs and (flattening := flattening_of(frame.f_locals.get("self"))):
            return flattening
        frame = frame.f_back
    return None


def zero_redundancy_groups() -> list[dict[str, Any]] | None:
    """The param groups, with all ranks' parameters, of a `ZeroRedundancyOptimizer` that is calling."""
    frame = next(_frames_of("torch.distributed.optim.zero_redundancy_optimizer"), None)
    return None if frame is None else list(getattr(frame.f_locals.get("self"), "param_groups", ()))


def is_being_prepared() -> bool:
    """Whether accelerate is wrapping the optimizer, which it does by moving a `state_dict()` and loading it back.

    That is before FSDP2 shards the model, and state follows its parameters anyway. To any other caller a `state_dict()`
    must show all the state, since a distributed checkpoint loads only what it finds there.
    """
    return any(
        frame.f_code.co_qualname == "AcceleratedOptimizer.__init__" for frame in _frames_of("accelerate.optimizer")
    )


def is_moved_by_lightning() -> bool:
    """Whether Lightning is about to move all the state that it finds to the device, as it does before training."""
    return any(_frames_of("lightning.fabric.utilities.optimizer")) or any(
        _frames_of("lightning_fabric.utilities.optimizer")
    )


def is_for_distributed_checkpoint() -> bool:
    return any(_frames_of("torch.distributed.checkpoint.state_dict"))


def reader_of_distributed_checkpoint() -> Any:
    """That of a `dcp.load` that is calling, or None."""
    frames = _frames_of("torch.distributed.checkpoint.state_dict_loader")
    return next((frame.f_locals.get("storage_reader") for frame in frames), None)


def calling_trainer() -> Any:
    """The Hugging Face `Trainer` that is calling. It does not tell its callbacks."""
    return next(frame.f_locals["self"] for frame in _frames_of("transformers.trainer") if "self" in frame.f_locals)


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
