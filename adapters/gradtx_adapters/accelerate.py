"""Glue for Hugging Face's accelerate."""

from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from gradtx.core.hyperparameters import check_count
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
        model: Gives the names.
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
    glue = Glue(inner, accelerator.unwrap_model(model).named_parameters(), prefix, patience)
    losses: list[Tensor] = []
    backward, clip_grad_norm, step = accelerator.backward, accelerator.clip_grad_norm_, optimizer.step

    def keep_loss(loss: Tensor, **kwargs: Any) -> None:
        losses.append(loss.detach())
        backward(loss, **kwargs)

    def clip_with_warning(*args: Any, **kwargs: Any) -> Any:
        glue.warn_of_clipping("Remove the call to clip_grad_norm_")
        accelerator.clip_grad_norm_ = clip_grad_norm
        return clip_grad_norm(*args, **kwargs)

    def step_with_loss(closure: Any = None) -> None:
        before = glue.steps
        if accelerator.sync_gradients:
            glue.give_loss(losses, are_shares=False)
        step(closure)
        if glue.steps > before and glue.steps % log_every == 0:
            accelerator.log(glue.metrics(), step=None)

    # A scheduler that was built on the wrapper marks its step, and complains if the mark is gone.
    vars(step_with_loss).update(getattr(step, "__dict__", {}))
    accelerator.backward, accelerator.clip_grad_norm_, optimizer.step = keep_loss, clip_with_warning, step_with_loss
    return inner
