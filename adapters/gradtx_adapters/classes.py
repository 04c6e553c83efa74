"""Ready-made optimizers that take their originals' arguments, for configs and `optimizer_cls_and_kwargs`.

Any argument may be text. Further keywords go to `Optimizer`. Arguments that only choose an original's implementation,
such as `foreach`, are accepted and have no effect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import gradtx as gx
from gradtx.core.engine import Step, StepHooks
from gradtx.core.hyperparameters import Scalar
from gradtx.core.numerics import wide_scalar
from gradtx.transforms.scaling import ascend
from gradtx_adapters.class_making import optimizer_class, reads_text
from gradtx_adapters.optim import groups
from gradtx_adapters.optim.inputs import means
from gradtx_adapters.optim.optimizer import Optimizer

Betas = tuple[float, float]


def _when(condition: object, transform: gx.Transform) -> gx.Transform:
    return transform if condition else gx.chain()


def _refuse(name: str, value: bool, advice: str) -> None:
    if value:
        raise ValueError(f"{name}=True is not supported. {advice}")


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with OLMo's options.

    `selective_updates` is `mask_zero_grads`. `record_update_metrics` reports `step/<parameter>.norm` and `.max`,
    which leave the weight decay out.
    """

    @reads_text
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        selective_updates: bool = False,
        record_update_metrics: bool = False,
        **options: Any,
    ) -> None:
        _refuse("differentiable", differentiable, "Differentiate through the pure gradtx.adamw instead.")
        tx = gx.chain(
            ascend(maximize),
            _when(selective_updates, gx.mask_zero_grads()),
            gx.scale_by_adam(betas, eps, amsgrad),
            gx.scale_by_lr(lr),
            _when(record_update_metrics, gx.record("step", ("norm", "max"))),
            gx.add_decayed_weights(weight_decay, after_lr=True),
        )
        super().__init__(params, tx, **options)


class MuonWithAdamW(optimizer_class(gx.muon_with_adamw)):  # type: ignore[misc]
    """`gradtx.muon_with_adamw` as a class. It takes the model, not its parameters, to tell its layers apart."""

    def __init__(self, model: torch.nn.Module, lr: Scalar = 1e-3, weight_decay: float = 0.1, **options: Any) -> None:
        super().__init__(model, lr, weight_decay, **options)


class Lion(Optimizer):
    """OLMo's `LionW`. `record_update_metrics` reports `update_cos_sim`."""

    @reads_text
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        record_update_metrics: bool = False,
        selective_updates: bool = False,
        device: torch.device | None = None,
        **options: Any,
    ) -> None:
        tx = gx.chain(
            _when(selective_updates, gx.mask_zero_grads()), gx.lion(lr, betas, weight_decay, record_update_metrics)
        )
        super().__init__(params, tx, **options)


class StableAdamW(Optimizer):
    """ModernBERT's and optimi's `StableAdamW`."""

    @reads_text
    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        return_norms: bool = True,
        **options: Any,
    ) -> None:
        _refuse("gradient_release", gradient_release, "Pass in_backward=True, and call step() after each backward.")
        norms = _when(return_norms, gx.record("grad", ("l1", "norm"), totals_only=True))
        tx = gx.chain(norms, gx.stable_adamw(lr, betas, eps, weight_decay, decouple_lr, max_lr))
        super().__init__(params, tx, **{"kahan": kahan_sum, **options})

    @property
    def grad_norms(self) -> dict[str, Tensor]:
        """The last step's `l1_norm` and `l2_norm` over all gradients, or nothing with `return_norms=False`."""
        names = {"l1_norm": "grad.l1", "l2_norm": "grad.norm"}
        return {name: self.metrics[metric] for name, metric in names.items() if metric in self.metrics}


class Adafactor(Optimizer):
    """The `Adafactor` of `transformers`."""

    @reads_text
    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Any,
    ) -> None:
        if relative_step != (lr is None):
            raise ValueError(f"Give an lr with relative_step=False, or neither, but got lr={lr}, {relative_step=}.")
        tx = gx.adafactor(lr, eps, clip_threshold, decay_rate, beta1, weight_decay, scale_parameter, warmup_init)
        super().__init__(params, tx, **options)


class _SkipStepOptimizer(Optimizer):
    """OLMo-core's interface to a chain with a guard."""

    _PICKLED = (*Optimizer._PICKLED, "_latest")

    def __init__(self, params: ParamsT, tx: Any, **options: Any) -> None:
        self._latest: dict[str, Scalar] = {}
        super().__init__(params, tx, **options)

    @property
    def latest_loss(self) -> Scalar | None:
        """The loss for the next step. Setting it again replaces it."""
        return self._latest.get("loss")

    @latest_loss.setter
    def latest_loss(self, loss: Scalar) -> None:
        self._replace("loss", loss)

    @property
    def latest_grad_norm(self) -> Scalar | None:
        """The gradient norm for the next step. Setting it again replaces it."""
        return self._latest.get("grad_norm")

    @latest_grad_norm.setter
    def latest_grad_norm(self, grad_norm: Scalar) -> None:
        self._replace("grad_norm", grad_norm)

    @property
    def step_skipped(self) -> Tensor:
        """1.0 if the last step was skipped, and 0.0 if not."""
        return self.metrics["skipped"]

    @torch.no_grad()
    def get_step_factor(self) -> Tensor:
        """1.0 if the step with the latest values is taken, and 0.0 if it is skipped. All ranks must call it."""
        if "loss" not in self._observed:
            return 1 - self.step_skipped
        parameters, _ = self._tracker.read(self._holdings)
        resolved, device, collectives = self._resolved, parameters.device, self._stepper.collectives
        collectives.start_step(parameters, None)
        inputs = self._ranks.combine(resolved, parameters, collectives, means(self._observed))
        hyperparameters = resolved.shared_values(groups.read_scalars(resolved, self.param_groups, {}), device)
        # With no parameters, a pure step only decides.
        step = Step(StepHooks(), device, self._holdings.shared, hyperparameters)
        step.run(
            resolved,
            [],
            {name: wide_scalar(value, device) for name, value in inputs.items() if not isinstance(value, dict)},
        )
        return 1 - step.metrics["skipped"].float()

    def _replace(self, name: str, value: Scalar) -> None:
        if name in self.inputs or (name == "loss" and self._in_backward):
            self._observe({name: value}, replaces=True)
        self._latest[name] = value.detach() if isinstance(value, Tensor) else value


def _guarded(rule: gx.Transform, window: int, sigma: float) -> gx.Transform:
    """As in OLMo-core, the gradient norm is watched only if it is set."""
    return gx.chain(gx.skip_on_spike(window, sigma, measure_norm=False), rule)


class SkipStepAdamW(_SkipStepOptimizer):
    """OLMo-core's `SkipStepAdamW`. `dtype` is that of the moments."""

    @reads_text
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        rolling_interval_length: int = 128,
        sigma_factor: float = 6,
        dtype: torch.dtype | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        step_increment_bugfix: bool = True,
        **options: Any,
    ) -> None:
        if not step_increment_bugfix:
            raise ValueError("step_increment_bugfix=False is not supported: the step count always advances.")
        rule = gx.adamw(lr, betas, eps, weight_decay, state_dtype=dtype)
        super().__init__(params, _guarded(rule, rolling_interval_length, sigma_factor), **options)


class SkipStepLion(_SkipStepOptimizer):
    """OLMo-core's `SkipStepLion`."""

    @reads_text
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        rolling_interval_length: int = 128,
        sigma_factor: float = 6,
        **options: Any,
    ) -> None:
        rule = gx.lion(lr, betas, weight_decay)
        super().__init__(params, _guarded(rule, rolling_interval_length, sigma_factor), **options)
