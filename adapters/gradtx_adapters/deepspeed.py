"""Glue for DeepSpeed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradtx.core.limits import check_count
from gradtx.core.messages import shortened
from gradtx_adapters.glue import PATIENCE, PREFIX, Glue, require
from gradtx_adapters.optim.callers import flattening_of
from gradtx_adapters.optim.optimizer import Optimizer

__all__ = ["attach"]

_UNSUPPORTED = {
    "swap_optimizer": "the optimizer's offload to NVMe",
    "backup_optimizer": "a partial offload (ratio < 1)",
    "zenflow": "ZenFlow",
}


def attach(engine: Any, *, log_every: int = 50, prefix: str = PREFIX, patience: int = PATIENCE) -> Optimizer:
    """Have the engine's gradtx optimizer take one step for all param groups and ranks, with the loss of `backward`.

    It also sends the metrics to the engine's monitor. Call it on every rank.

    Args:
        engine: What `deepspeed.initialize` returned for a gradtx optimizer.
        log_every: The number of steps between logs.
        prefix: Goes before each metric's name.
        patience: Warn after this many skipped steps in a row.

    Returns:
        The optimizer inside DeepSpeed's wrapper, for its `metrics` and `skips`.
    """
    check_count("log_every", log_every, 1)
    attachment = Attachment.of(engine, prefix, patience)

    def write(metrics: dict[str, float]) -> None:
        if engine.monitor.enabled:
            engine.monitor.write_events([(name, value, engine.global_samples) for name, value in metrics.items()])

    attachment.logs["monitor"] = log_every, write
    return attachment.glue.optimizer


class Attachment:
    """Wraps an engine's methods. An engine gets only one, whichever frameworks ask for it."""

    @classmethod
    def of(cls, engine: Any, prefix: str, patience: int) -> "Attachment":
        if not hasattr(engine, "_take_model_step"):
            raise TypeError(
                f"attach takes the engine that deepspeed.initialize returned, not a {type(engine).__name__}."
            )
        attachment: Attachment = vars(engine).get("_gradtx") or cls(engine, prefix, patience)
        vars(engine)["_gradtx"] = attachment
        return attachment

    def __init__(self, engine: Any, prefix: str, patience: int) -> None:
        optimizer, flattening = require(engine.optimizer), flattening_of(engine.optimizer)
        _check(engine, optimizer)
        self.logs: dict[str, tuple[int, Callable[[dict[str, float]], None]]] = {}  # Each with its interval.
        self._losses: list[Tensor] = []
        self._are_shares = False
        if flattening:
            optimizer._views.check_flat()
            if flattening.is_sharded and dist.get_world_size(group := engine.optimizer.dp_process_group) > 1:
                optimizer._set_shard_group(group)
        if hasattr(engine.optimizer, "_optimizer_step"):
            engine.optimizer._optimizer_step = _JoinedCalls(engine.optimizer, optimizer)
        self.glue = Glue(optimizer, () if flattening else engine.module.named_parameters(), prefix, patience)
        if engine.gradient_clipping() > 0:
            self.glue.warn_of_clipping('Set "gradient_clipping": 0 in DeepSpeed\'s config')
        self._backward, self._take_step = engine.backward, engine._take_model_step
        engine.backward, engine._take_model_step = self._keep_loss, self._step

    def _keep_loss(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        result = self._backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)
        self._losses.append(loss.detach())
        self._are_shares = not scale_wrt_gas
        return result

    def _step(self, *args: Any, **kwargs: Any) -> None:
        counter = self.glue.counter
        before = counter.steps
        self.glue.give_loss(self._losses, are_shares=self._are_shares)
        self._take_step(*args, **kwargs)
        for interval, log in self.logs.values():
            if counter.steps > before and counter.steps % interval == 0:
                log(self.glue.metrics())


def _check(engine: Any, optimizer: Optimizer) -> None:
    resolved, wrapper = optimizer._resolved, engine.optimizer
    if optimizer._in_backward:
        raise ValueError("in_backward=True does not work under DeepSpeed, which reduces gradients itself. Use FSDP2.")
    for attribute, feature in _UNSUPPORTED.items():
        if getattr(wrapper, attribute, None):
            raise ValueError(f"gradtx cannot step all groups at once under {feature}. Turn that off, or use FSDP2.")
    if wrapper is not optimizer and (stages := [each.name for each in resolved.stages if each.stage.eval_weights]):
        raise ValueError(
            f"{shortened(', '.join(stages))} has weights for evaluation, but DeepSpeed shows the optimizer only copies "
            "of the model's weights, so eval() could not swap them in. Use FSDP2 (fully_shard)."
        )
    # Under ZeRO each expert's elements lie on one rank, like all others. Other layouts hold some twice and some once.
    has_own_experts = engine.has_moe_layers and not engine.zero_optimization()
    is_split = engine.mp_world_size > 1 or engine.pipeline_parallelism or has_own_experts
    if is_split and (resolved.has_totals or resolved.inputs):
        raise ValueError(
            "This chain needs a total or the loss, which gradtx cannot combine over DeepSpeed's tensor, pipeline or "
            "expert parallelism. Use FSDP2 (fully_shard), or torchtitan."
        )


class _JoinedCalls:
    """ZeRO prepares one flat slice at a time, steps it, copies it to the model and frees its gradient.

    This keeps the gradients instead, steps all slices at the last call, and then copies the earlier ones again.
    """

    def __init__(self, zero: Any, optimizer: Optimizer) -> None:
        self._zero, self._optimizer = zero, optimizer
        self._is_stage_3 = hasattr(zero, "sub_group_to_group_id")
        self._grads: dict[int, Tensor | None] = {}

    def __call__(self, index: int) -> None:
        zero = self._zero
        slices = zero.fp32_partitioned_groups_flat if self._is_stage_3 else zero.single_partition_of_fp32_groups
        self._grads[index] = slices[index].grad
        if index < len(slices) - 1:
            return
        with self._showing(slices):
            if scaler := zero.torch_autocast_gradscaler:
                scaler.step(self._optimizer)
                scaler.update()
            else:
                self._optimizer.step()
        for earlier in range(index):
            if self._is_stage_3:
                zero._reassign_or_swap_out_partitioned_parameters(earlier)
            else:
                rank = dist.get_rank(zero.real_dp_process_group[earlier])
                zero.parallel_partitioned_bit16_groups[earlier][rank].data.copy_(slices[earlier].data)
        if not self._is_stage_3:
            zero._lazy_init_hp_params_optimizer_state()

    @contextmanager
    def _showing(self, slices: list[Tensor]) -> Iterator[None]:
        """Stage 3 keeps the param groups empty between its calls."""
        left = [each.grad for each in slices]
        for index, each in enumerate(slices):
            each.grad = self._grads.pop(index)
        if self._is_stage_3:
            self._zero._set_fp32_optimizer_param_groups()
        try:
            yield
        finally:
            if self._is_stage_3:
                self._zero._clear_fp32_optimizer_param_groups()
            for each, grad in zip(slices, left, strict=True):
                each.grad = grad
