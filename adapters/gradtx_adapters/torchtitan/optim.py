"""Takes the place of torchtitan's `Optim`, which clips, steps one optimizer for each model part, and passes no loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components import optim as titan
from torchtitan.components.checkpointer.utils import canonical_fqn
from torchtitan.config import Configurable

import gradtx as gx
from gradtx.config.reading import Config as ChainConfig
from gradtx.core.numerics import widen
from gradtx_adapters.glue import PATIENCE, PREFIX, Glue
from gradtx_adapters.optim.optimizer import Optimizer
from gradtx_adapters.torchtitan import checkpoints

_UNCLIPPED = "unclipped"


class Optim(titan.Optim):  # type: ignore[misc]
    """One chain for all of a rank's model parts. It gets the loss and the unclipped gradients."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.Optim.Config):  # type: ignore[misc]
        """Assign it to the `optim` of the trainer's config. `lr_scheduler` and `ema` are as in torchtitan's own.

        Attributes:
            tx: A chain, a config of it, or a function that builds one from this rank's part of the model.
            options: Further keywords for `Optimizer`.
            prefix: Goes before each metric's name.
            patience: Warn after this many skipped steps in a row.
        """

        tx: gx.Transform | ChainConfig | Callable[[nn.Module], gx.Transform]
        options: dict[str, Any] = field(default_factory=dict)
        prefix: str = PREFIX
        patience: int = PATIENCE
        max_norm: float | None = None

        def __post_init__(self) -> None:
            if self.max_norm is not None or type(self.gradient_clipper) is not titan.GradientClipper.Config:
                raise ValueError("A clip before the chain would hide spikes from it. Put clip_by_global_norm in tx.")
            if self.optimizer.optimizers:
                raise ValueError("tx takes the place of the optimizers in `optimizer`, so leave that out.")
            if self.enable_cuda_graph or self.options.get("in_backward"):
                raise ValueError("Neither enable_cuda_graph nor in_backward works with a chain in torchtitan.")

    def __init__(self, config: Config, *, model_parts: list[nn.Module], parallelism_context: Any, **rest: Any) -> None:
        stages = parallelism_context.get_optional_mesh("pp")
        # A resume may add a guard. What then starts afresh is logged.
        options = {"strict_loading": False, "shard_group": stages and stages.get_group()} | config.options
        named = [(canonical_fqn(name), param) for part in model_parts for name, param in part.named_parameters()]
        optimizer = Optimizer(
            [each for each in named if each[1].requires_grad], _chain(config.tx, model_parts), **options
        )
        optimizer._ranks.all_log = True  # Under a pipeline, the log that users watch is not that of rank 0.
        self._glue = Glue(optimizer, (), config.prefix, config.patience)
        self._log: dict[str, float] | None = None
        own = titan.Optim.Config(
            optimizer=_Container.Config(optimizer=optimizer), lr_scheduler=config.lr_scheduler, ema=config.ema
        )
        super().__init__(own, model_parts=model_parts, parallelism_context=parallelism_context, **rest)
        self._get_rates, self.lr_schedulers.get_metrics = self.lr_schedulers.get_metrics, self._start_log

    def _start_log(self) -> dict[str, float]:
        """Before a step that it will log, the trainer asks for the rates. It reads the answer after the step."""
        log: dict[str, float] = self._get_rates()
        self._log = log
        return log

    def _update(self, loss: Tensor) -> Tensor:
        optimizer, (rates,) = self._glue.optimizer, self.lr_schedulers.get_host_lrs_per_scheduler()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate  # After a resume, a group whose rule is new still has the rate of the first step.
        self._glue.give_loss([self._own_share(loss)], are_shares=True)
        self.optimizers.step()
        if self._log is not None:
            self._log.update(self._glue.metrics())
            self._log = None
        return optimizer.metrics[f"{_UNCLIPPED}.norm"]

    def _own_share(self, loss: Tensor) -> Tensor:
        """The mean of these over all ranks is the loss that torchtitan logs, which is a sum over its "loss" mesh."""
        meshes = (self.parallelism_context.get_optional_mesh(name) for name in ("loss", "pp"))
        replicas, stages = (mesh.size() if mesh else 1 for mesh in meshes)
        return widen(loss) * (replicas * stages) if self.pp_has_last_stage else torch.zeros_like(loss)


class _Container(titan.OptimizersContainer):  # type: ignore[misc]
    """Models hang their hooks on it, and the checkpointer saves it."""

    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):  # type: ignore[misc]
        optimizer: Optimizer

    def __init__(self, config: Config, *, model_parts: list[nn.Module], enable_cuda_graph: bool) -> None:
        self.optimizers, self.model_parts = [config.optimizer], model_parts
        self._post_init([param for group in config.optimizer.param_groups for param in group["params"]])

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.flat_state(self.optimizers[0])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoints.load_flat_state(self.optimizers[0], state_dict)


def _chain(given: Any, parts: list[nn.Module]) -> gx.Transform:
    if not isinstance(given, gx.Transform):
        given = given(_joined(parts)) if callable(given) else gx.from_config(given, model=_joined(parts))
    # torchtitan's own optimizer stops at a gradient that is not finite, so none may reach the weights here either.
    guard = [] if given._resolved.guards else [gx.skip_nonfinite()]
    return gx.chain(gx.record(_UNCLIPPED, totals_only=True), *guard, given)


class _StackedExperts(nn.Module):
    """torchtitan stacks several projections in one `Linear`. To Muon each is a matrix, as an expert's weight is."""


def _joined(parts: list[nn.Module]) -> nn.Module:
    """A view of a pipeline's stages as one model, with the names that checkpoints use. It shares their parameters."""
    parts = [getattr(part, "_checkpoint_wrapped_module", part) for part in parts]
    if isinstance(parts[0], nn.Linear) and parts[0].weight.ndim == 3:
        whole: nn.Module = _StackedExperts()
    else:
        whole = object.__new__(type(parts[0]))  # FSDP2's own `__new__` would build the model again.
        vars(whole).update(vars(parts[0]))
    children: dict[str, list[nn.Module]] = {}
    for name, child in (each for part in parts for each in part.named_children()):
        children.setdefault(name, []).append(child)
    whole._modules = {name: _joined(found) for name, found in children.items()}
    whole._parameters = {name: param for part in parts for name, param in part.named_parameters(recurse=False)}
    return whole
