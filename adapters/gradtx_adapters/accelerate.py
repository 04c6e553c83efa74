"""Glue for Hugging Face's accelerate."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from gradtx.core.limits import check_count
from gradtx_adapters.deepspeed import Attachment
from gradtx_adapters.glue import PATIENCE, PREFIX, Glue, require
from gradtx_adapters.optim.optimizer import Optimizer

__all__ = ["attach"]


def attach(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Any,
    *,
    log_every: int = 50,
    prefix: str = PREFIX,
    patience: int = PATIENCE,
) -> Optimizer:
    """Give a prepared optimizer the mean of the losses that `accelerator.backward` got since its last step.

    It also names the parameters and sends the metrics to `accelerator.log`.

    Args:
        accelerator: It must step this optimizer alone.
        model: The model, from which the parameters' names are taken.
        optimizer: What `accelerator.prepare` returned for a gradtx optimizer.
        log_every: The number of steps between logs.
        prefix: Goes before each metric's name.
        patience: Warn after this many skipped steps in a row.

    Returns:
        The optimizer inside accelerate's wrapper, for its `metrics` and `explain`.
    """
    check_count("log_every", log_every, 1)
    inner = require(optimizer)
    if inner is optimizer:
        raise TypeError("attach takes the optimizer that accelerator.prepare returned, not the one that it was given.")
    if wrapped := getattr(accelerator, "deepspeed_engine_wrapped", None):  # It steps inside `backward`.
        Attachment.of(wrapped.engine, prefix, patience).logs["accelerate"] = log_every, accelerator.log
        return inner
    glue = Glue(inner, accelerator.unwrap_model(model).named_parameters(), prefix, patience)
    glue.check_accumulation(accelerator.gradient_accumulation_steps)
    step = _Step(accelerator, glue, optimizer.step, log_every)

    def step_with_loss(closure: Any = None) -> None:
        step(closure)

    # A scheduler that was built on the wrapper marks its step, and complains if the mark is gone.
    vars(step_with_loss).update(getattr(optimizer.step, "__dict__", {}))
    optimizer.step = step_with_loss
    # The accelerator may outlive the optimizer, as after `free_memory()`.
    _watch(accelerator, weakref.ref(step))
    return inner


class _Step:
    """Takes the place of the wrapper's `step`."""

    def __init__(self, accelerator: Accelerator, glue: Glue, step: Callable[..., Any], log_every: int) -> None:
        self.accelerator, self.glue, self.log_every = accelerator, glue, log_every
        self.losses: list[Tensor] = []
        # A method holds its wrapper, which would make a cycle.
        self._step: Callable[[], Any] = weakref.WeakMethod(step) if inspect.ismethod(step) else lambda: step

    def __call__(self, closure: Any = None) -> None:
        counter = self.glue.counter
        before = counter.steps
        if self.accelerator.sync_gradients:
            self.glue.give_loss(self.losses, are_shares=False)
        self._step()(closure)
        if counter.steps > before and counter.steps % self.log_every == 0:
            self.accelerator.log(self.glue.metrics(), step=None)


def _watch(accelerator: Accelerator, find_step: Callable[[], _Step | None]) -> None:
    backward, clip_grad_norm = accelerator.backward, accelerator.clip_grad_norm_

    def keep_loss(loss: Tensor, **kwargs: Any) -> None:
        if step := find_step():
            step.glue.follow_load(getattr(accelerator, "_schedulers", ()))
            step.glue.before_backward(loss)
            step.losses.append(loss.detach())
        backward(loss, **kwargs)

    def clip_with_warning(*args: Any, **kwargs: Any) -> Any:
        if step := find_step():
            step.glue.warn_of_clipping("Remove the call to clip_grad_norm_")
        accelerator.clip_grad_norm_ = clip_grad_norm
        return clip_grad_norm(*args, **kwargs)

    accelerator.backward, accelerator.clip_grad_norm_ = keep_loss, clip_with_warning
