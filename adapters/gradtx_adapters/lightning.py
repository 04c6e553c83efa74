"""Glue for Lightning."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gradtx_adapters.glue import PATIENCE, PREFIX, Glue, unwrap

__all__ = ["GradtxCallback"]


class GradtxCallback(Callback):
    """Gives gradtx optimizers each step's loss and the parameters' names, and logs their metrics.

    Args:
        prefix: Goes before each metric's name. With several optimizers, each one's position follows it.
        patience: Warn after this many skipped steps in a row.
    """

    def __init__(self, *, prefix: str = PREFIX, patience: int = PATIENCE) -> None:
        self.prefix, self.patience = prefix, patience
        self._glues: list[Glue] = []
        self._losses: list[Tensor] = []
        self._logged_step = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = [optimizer for optimizer in map(unwrap, trainer.optimizers) if optimizer]
        if not optimizers:
            raise TypeError("GradtxCallback needs configure_optimizers to return a gradtx optimizer.")
        for position, optimizer in enumerate(optimizers):
            prefix = f"{self.prefix}{position}/" if len(optimizers) > 1 else self.prefix
            self._glues.append(Glue(optimizer, pl_module.named_parameters(), prefix, self.patience))
            self._glues[-1].check_accumulation(trainer.accumulate_grad_batches)
            if trainer.gradient_clip_val:
                self._glues[-1].warn_of_clipping("Remove gradient_clip_val from the Trainer")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_step = trainer.global_step
        # Checkpoints are often saved during validation, with the evaluation weights swapped in.
        for glue in self._glues:
            glue.optimizer.train()
            glue.follow_load(trainer.lr_scheduler_configs)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        for glue in self._glues:
            glue.before_backward(loss)
        # Lightning has divided the loss by the number of microbatches, and a scaler has multiplied it.
        loss = loss.detach() * trainer.accumulate_grad_batches
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._losses.append(loss if scaler is None else loss / scaler.scale(torch.ones_like(loss)))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        for glue in self._glues:
            if glue.optimizer is unwrap(optimizer):
                glue.give_loss(self._losses, are_shares=False)
        self._losses.clear()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval and trainer.global_step // interval > self._logged_step // interval:
            metrics = {name: value for glue in self._glues for name, value in glue.metrics().items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)
        self._logged_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._glues:
            self._glues.pop().close()
        self._losses.clear()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
