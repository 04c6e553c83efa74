"""Glue for Hugging Face's `Trainer`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from transformers import Trainer, TrainerCallback

from gradtx.config.reading import Config, from_config
from gradtx.core import Transform
from gradtx.core.messages import brief
from gradtx_adapters.deepspeed import Attachment
from gradtx_adapters.glue import PATIENCE, PREFIX, Glue, require, unwrap
from gradtx_adapters.optim.optimizer import Optimizer
from gradtx_adapters.optim.swapping import TRAIN_WEIGHTS

__all__ = ["attach"]


def attach(
    trainer: Trainer,
    tx: Transform | Config | None = None,
    *,
    prefix: str = PREFIX,
    patience: int = PATIENCE,
    **options: Any,
) -> None:
    """Give the trainer's gradtx optimizer each step's loss and the parameters' names, and log its metrics.

    If the chain has evaluation weights, those are what `save_model` and every checkpoint save as the model.

    Args:
        trainer: Unless `tx` is given, it has, or will create, a gradtx optimizer.
        tx: A chain, or a config of it, to take the place of the optimizer that the trainer creates. It gets that
            optimizer's param groups, so the trainer's learning rates and weight decay replace the chain's.
        prefix: Goes before each metric's name.
        patience: Warn after this many skipped steps in a row.
        **options: For the `Optimizer` that runs `tx`.
    """
    if tx is not None:
        _replace_optimizer(trainer, tx if isinstance(tx, Transform) else from_config(tx, model=trainer.model), options)
    elif options:
        raise TypeError(f"attach got {brief(list(options))}, which are options for a tx, but it got no tx.")
    if not any(isinstance(callback, _Callback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(_Callback(trainer, prefix, patience))
        _save_evaluation_weights(trainer)


def _replace_optimizer(trainer: Any, tx: Transform, options: dict[str, Any]) -> None:
    """The trainer's own optimizer is built first, since subclasses of Trainer group parameters in their own ways."""
    if unwrap(trainer.optimizer):
        raise ValueError("attach got a tx, but the trainer has a gradtx optimizer already. Leave one of them out.")
    create_optimizer = trainer.create_optimizer

    def create_chain(*args: Any, **kwargs: Any) -> Any:
        create_optimizer(*args, **kwargs)
        if not unwrap(trainer.optimizer):
            names = {param: name for name, param in trainer.model.named_parameters()}
            groups = [
                {"params": [(names[param], param) for param in group["params"]]}
                | {key: group[key] for key in ("lr", "weight_decay") if key in group}
                for group in trainer.optimizer.param_groups
                if group["params"]
            ]
            trainer.optimizer = Optimizer(groups, tx, **options)
        return trainer.optimizer

    trainer.create_optimizer = create_chain


def _save_evaluation_weights(trainer: Any) -> None:
    def in_eval(method: Callable[..., Any], swaps_back: bool) -> Callable[..., Any]:
        @wraps(method)
        def swapped(*args: Any, **kwargs: Any) -> Any:
            optimizer = unwrap(trainer.optimizer)
            if optimizer is None or optimizer._header["mode"] == "eval":
                return method(*args, **kwargs)
            optimizer.eval()
            try:
                return method(*args, **kwargs)
            finally:
                if swaps_back:
                    optimizer.train()

        return swapped

    def load_in_saved_mode(checkpoint: str | None) -> None:
        if (optimizer := unwrap(trainer.optimizer)) and checkpoint and _has_training_weights(Path(checkpoint)):
            optimizer.eval()  # A distributed checkpoint loads only the entries that it finds.
        load(checkpoint)

    # The optimizer is saved inside the swap too, so that its checkpoint holds the training weights.
    trainer._save_checkpoint = in_eval(trainer._save_checkpoint, swaps_back=True)
    trainer.save_model = in_eval(trainer.save_model, swaps_back=True)
    # The best model is made of evaluation weights, which a later swap must not replace by the last ones.
    trainer._load_best_model = in_eval(trainer._load_best_model, swaps_back=False)
    load, trainer._load_optimizer_and_scheduler = trainer._load_optimizer_and_scheduler, load_in_saved_mode


def _has_training_weights(checkpoint: Path) -> bool:
    """Whether it has a distributed checkpoint of the optimizer that was saved after `eval()`."""
    folders = (each.parent for each in checkpoint.glob("optimizer*/.metadata"))
    keys = (key for each in folders for key in FileSystemReader(each).read_metadata().state_dict_metadata)
    return any(key.endswith(f".{TRAIN_WEIGHTS}") for key in keys)


class _Callback(TrainerCallback):
    """Callbacks see no loss, and log too late for other callbacks, so some of the trainer's methods are wrapped."""

    def __init__(self, trainer: Any, prefix: str, patience: int) -> None:
        self.trainer, self.prefix, self.patience = trainer, prefix, patience
        self.glue: Glue | None = None
        self.losses: list[Tensor] = []
        create_optimizer, training_step, log = trainer.create_optimizer, trainer.training_step, trainer.log

        def create_named_optimizer(*args: Any, **kwargs: Any) -> Any:
            created = create_optimizer(*args, **kwargs)
            # Before a checkpoint is loaded, so that it is matched by name.
            if optimizer := unwrap(trainer.optimizer):
                optimizer.name_parameters(trainer.model.named_parameters())
            return created

        def keep_loss(*args: Any, **kwargs: Any) -> Tensor:
            self.losses.append(training_step(*args, **kwargs))
            return self.losses[-1]

        def show_loss(loss: Tensor, **kwargs: Any) -> None:
            if self.glue:
                self.glue.before_backward(loss)
            backward(loss, **kwargs)

        def log_with_metrics(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            log(logs | self.glue.metrics() if self.glue and "loss" in logs else logs, *args, **kwargs)

        backward, trainer.accelerator.backward = trainer.accelerator.backward, show_loss
        trainer.create_optimizer, trainer.training_step, trainer.log = (
            create_named_optimizer,
            keep_loss,
            log_with_metrics,
        )

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.on_train_end()
        trainer, optimizer = self.trainer, require(self.trainer.optimizer)
        if trainer.is_deepspeed_enabled:  # The engine gets the losses, clips and steps, all inside `backward`.
            self.glue = Attachment.of(trainer.model_wrapped, self.prefix, self.patience).glue
        else:
            self.glue = Glue(optimizer, trainer.model.named_parameters(), self.prefix, self.patience)
            self.glue.check_accumulation(args.gradient_accumulation_steps)
            if args.max_grad_norm:
                self.glue.warn_of_clipping("Set max_grad_norm=0 in the TrainingArguments")
        self.glue.follow_load([trainer.lr_scheduler])

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        assert self.glue is not None
        if self.trainer.is_deepspeed_enabled:
            self.losses.clear()
        self.glue.give_loss(self.losses, are_shares=True)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.glue:
            self.glue.close()
        self.glue = None
        self.losses.clear()
