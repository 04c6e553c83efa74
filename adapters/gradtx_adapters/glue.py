"""What the glue for every training framework does: names, the whole step's loss, metrics and warnings."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from gradtx.core.limits import check_count
from gradtx.core.numerics import widen
from gradtx_adapters.optim.loading.mismatches import LoadReport
from gradtx_adapters.optim.optimizer import Optimizer

PREFIX = "optim/"
PATIENCE = 20


def unwrap(optimizer: Any) -> Optimizer | None:
    """The gradtx optimizer inside a framework's wrappers, if there is one."""
    while optimizer is not None:
        attributes = vars(optimizer)
        inner = attributes.get("optimizer") or attributes.get("_optimizer")
        if inner is None:
            return optimizer if isinstance(optimizer, Optimizer) else None
        optimizer = inner
    return None


def require(optimizer: Any) -> Optimizer:
    if (found := unwrap(optimizer)) is None:
        raise TypeError(f"This glue needs a gradtx optimizer, but the loop has {type(optimizer).__name__}.")
    return found


class SkipCounter:
    """Counts steps, logs skips, and warns of a long run of them. It must not hold the optimizer, which holds it."""

    def __init__(self, patience: int) -> None:
        check_count("patience", patience, 1)
        self.patience, self.steps = patience, 0
        self._run: Tensor | float = 0.0
        self._longest_run: Tensor | None = None

    def __call__(self, optimizer: Any, *_: object) -> None:
        self.steps += 1
        self._run = run = (self._run + 1) * optimizer.metrics["skipped"]
        self._longest_run = run if self._longest_run is None else torch.maximum(run, self._longest_run)
        if self.steps % self.patience == 0:
            self.check(optimizer)

    def check(self, optimizer: Optimizer) -> None:
        """It waits for the device, so it runs only now and then."""
        longest, self._longest_run = self._longest_run, None
        if longest is not None and longest > 0:
            optimizer._log_skips()
        if longest is not None and longest >= self.patience:
            warnings.warn(
                f"The optimizer skipped {int(longest)} steps in a row, so the model is not learning. Look for NaN "
                "gradients or for a change in the data.",
                stacklevel=2,
            )


class Glue:
    """Ties one optimizer to a loop that calls a bare `step()`."""

    def __init__(self, optimizer: Optimizer, names: Iterable[tuple[str, Tensor]], prefix: str, patience: int) -> None:
        self.optimizer, self.prefix, self.counter = optimizer, prefix, SkipCounter(patience)
        self._followed: LoadReport | None = None
        optimizer.name_parameters(names)
        # Each step's loss replaces the last one's, so the framework's own unscaling and clipping can stay.
        optimizer._choose_unscaling(gets_fresh_inputs=True)
        self._hook = optimizer.register_step_post_hook(self.counter)

    def check_accumulation(self, microbatches: int) -> None:
        if self.optimizer._in_backward and microbatches > 1:
            raise ValueError(
                "in_backward=True steps in every backward, so the framework cannot add up microbatches. Set its "
                "accumulation to 1, and put gradtx.accumulate(k) first in the chain."
            )

    def follow_load(self, schedulers: Iterable[Any]) -> None:
        """A scheduler's own checkpoint has the old rates, which would override those that a load has left new."""
        report, groups = self.optimizer.last_load, self.optimizer.param_groups
        if report is None or report is self._followed:
            return
        self._followed, started = report, set(report.started)
        for scheduler in (getattr(each, "scheduler", each) for each in schedulers):
            if unwrap(getattr(scheduler, "optimizer", None)) is not self.optimizer or not hasattr(
                scheduler, "base_lrs"
            ):
                continue
            scheduler.base_lrs = [group.get("initial_lr", group["lr"]) for group in groups]
            for index, function in enumerate(
                getattr(scheduler, "lr_lambdas", ()) if isinstance(scheduler, LambdaLR) else ()
            ):
                if f"group {index}: lr" in started:
                    groups[index]["lr"] = scheduler.base_lrs[index] * function(scheduler.last_epoch)

    def before_backward(self, loss: Tensor) -> None:
        if self.optimizer._in_backward:
            self.optimizer.observe(loss=loss)

    def give_loss(self, microbatch_losses: list[Tensor], *, are_shares: bool) -> None:
        """Hand over the step's loss, which is the sum of shares or else the mean, and empty the list."""
        if microbatch_losses and "loss" in self.optimizer.inputs and not self.optimizer._in_backward:
            losses = torch.stack([widen(loss.detach().reshape(())) for loss in microbatch_losses])
            self.optimizer._observe({"loss": losses.sum() if are_shares else losses.mean()}, replaces=True)
        microbatch_losses.clear()

    def metrics(self) -> dict[str, float]:
        self.counter.check(self.optimizer)
        return {self.prefix + name: value for name, value in self.optimizer.metrics.as_floats().items()}

    def warn_of_clipping(self, how_to_stop: str) -> None:
        if self.optimizer._in_backward:
            raise ValueError(f"in_backward=True leaves the framework no gradients to clip. {how_to_stop}.")
        if "grad_norm" in self.optimizer.inputs:
            warnings.warn(
                "The framework clips the gradients before the optimizer sees them, which hides gradient spikes from "
                f"the chain. {how_to_stop}, and put clip_by_global_norm after the guard.",
                stacklevel=3,
            )

    def close(self) -> None:
        self.counter.check(self.optimizer)
        self._hook.remove()
        self.optimizer._choose_unscaling(gets_fresh_inputs=False)
