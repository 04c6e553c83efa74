"""The adapter: a chain as a `torch.optim.Optimizer`."""

import os
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary

from gradtx import torch_internals
from gradtx.config.reading import Config, from_config, read_arguments
from gradtx.core import Transform, chain, progress
from gradtx.core.devices import traits, without_autocast
from gradtx.core.hyperparameters import Scalar
from gradtx.core.messages import brief
from gradtx.core.reporting import SKIPS
from gradtx.core.resolving import CHAIN, ResolvedChain
from gradtx.core.transform import TreeState, home_device
from gradtx.execution.metrics import Metrics, metric_names
from gradtx.execution.program import Level
from gradtx.execution.stepper import Stepper
from gradtx.tensors.parameters import ParameterSet, StepTensors
from gradtx.transforms import cleaning, precision
from gradtx_adapters.optim import checkpoints, groups, pure_states, reports, swapping, true_weights
from gradtx_adapters.optim import inputs as step_inputs
from gradtx_adapters.optim.backward_hooks import has_hook
from gradtx_adapters.optim.callers import (
    is_being_prepared,
    is_built_by_trainer,
    is_moved_by_lightning,
    is_scaler_in_use,
)
from gradtx_adapters.optim.direction import warn_of_wrong_rates
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import OWN_KEY, Group
from gradtx_adapters.optim.in_backward import InBackward
from gradtx_adapters.optim.loading import loader
from gradtx_adapters.optim.loading.mismatches import LoadReport
from gradtx_adapters.optim.loss_scaling import unscale
from gradtx_adapters.optim.partial_views import PartialViews
from gradtx_adapters.optim.portions import Start
from gradtx_adapters.optim.ranks import Ranks
from gradtx_adapters.optim.skips import Skip, SkipRecord
from gradtx_adapters.optim.splitting import checked_keywords, split, warn_of_trainers_decay
from gradtx_adapters.optim.tracking import Holdings, ParamTracker

_NO_SCALER = "in_backward=True does not work with a GradScaler, which must see all gradients before any is used"


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a chain.

    The chain's hyperparameters become the keys of the param groups, so torch's schedulers work. A step covers all
    groups at once, and never changes `p.grad`.

    Args:
        params: Tensors, named tensors or param groups.
        tx: The chain, a config of it, or the path of a YAML or JSON file with that config.
        compile: `None` builds kernels where it can, and otherwise warns once and runs torch operations. `True` raises
            instead if a back end is missing or fails. `False` calls each rule's Python at every step, for debugging.
        kahan: Unless `False`, 16-bit parameters get `kahan()` at the end of the chain.
        replica_group: The ranks that hold the same parameters, over which inputs such as the loss are averaged.
            `None` is all ranks, or the mesh of DTensors. `False` is this rank alone. A group that is given here also
            shares the work of matrix rules on plain tensors, so its ranks must have equal gradients.
        shard_group: The ranks that hold different parameters in plain tensors, over which norms are summed.
        in_backward: Step each parameter as its gradient arrives, and free the gradient. The loop is then
            `observe(loss=loss)`, `loss.backward()` and `step()`, which ends the step and gives the metrics.
        offload: Keep the state of parameters that are on an accelerator on the host, and take their step there.
        strict_loading: The default for `strict` in `load_state_dict`, for a framework that does the loading.
        state_dtype: Stores the chain's state as `with_state_dtype` does. It may be text, such as `"int8"`.
        lr: Overrides the chain's learning rate, in every branch. A param group's own `lr` overrides both.
        weight_decay: Overrides the chain's weight decay in the same way.
        **hyperparameters: Override any other hyperparameter of the chain, such as `betas`.

    >>> model = torch.nn.Linear(2, 1)
    >>> opt = gx.Optimizer(model.named_parameters(), gx.chain(gx.record("grad"), gx.skip_on_spike(), gx.adamw()))
    >>> loss = model(torch.tensor([3.0, 4.0])).sum()
    >>> loss.backward()
    >>> opt.step(loss=loss)
    >>> opt.metrics["grad/weight.norm"]
    tensor(5.)
    """

    # Lightning's wrapper copies an optimizer's attributes, so whatever changes later lives inside one of them.
    _PICKLED: tuple[str, ...] = ("tx", "_compile", "_kahan", "_ranks", "_observed", "_last_header", "_in_backward")
    _PICKLED += ("_keywords", "_strict_loading", "_record", "_offload")
    _offload = False  # A pickle of format 1 may lack it.

    def __init__(
        self,
        params: ParamsT,
        tx: Transform | Config,
        *,
        compile: bool | None = None,
        kahan: bool | None = None,
        replica_group: dist.ProcessGroup | Literal[False] | None = None,
        shard_group: dist.ProcessGroup | None = None,
        in_backward: bool = False,
        offload: bool = False,
        strict_loading: bool = True,
        state_dtype: torch.dtype | str | None = None,
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        **hyperparameters: Any,
    ) -> None:
        if not isinstance(tx, Transform | Sequence | Mapping | os.PathLike):
            raise TypeError(f"tx must be a transform, such as gradtx.adamw(1e-3), or a config, but is {brief(tx)}.")
        tx = tx if isinstance(tx, Transform) else from_config(tx)
        # A user's rule may have a hyperparameter of either name.
        if state_dtype is not None and "state_dtype" in tx._resolved.hyperparameter_names:
            hyperparameters["state_dtype"], state_dtype = state_dtype, None
        if offload is not False and "offload" in tx._resolved.hyperparameter_names:
            hyperparameters["offload"], offload = offload, False
        tx = precision.with_state_dtype(tx, **read_arguments(precision.with_state_dtype, {"state_dtype": state_dtype}))
        for name, flag in (("compile", compile), ("kahan", kahan)):
            if flag not in (None, True, False):
                raise ValueError(f"{name} must be None, True or False, but is {brief(flag)}.")
        for name, flag in (("in_backward", in_backward), ("offload", offload), ("strict_loading", strict_loading)):
            if flag not in (True, False):
                raise ValueError(f"{name} must be True or False, but is {brief(flag)}.")
        if in_backward and shard_group is not None:
            raise ValueError(
                "in_backward=True takes no shard_group: pipelines and ZeRO step after all backward passes."
            )
        self.tx, self._compile, self._kahan, self._in_backward = tx, compile, kahan, in_backward
        self._ranks = Ranks(replica_group, shard_group)
        self._observed: step_inputs.Observed = {}
        self._offload, self._strict_loading, self._record = offload, strict_loading, SkipRecord()
        self._assemble()
        self._keywords = checked_keywords(self._resolved, {"lr": lr, "weight_decay": weight_decay, **hyperparameters})
        shown = [each for each in reversed(self._resolved.hyperparameters) if not each.spec.is_implicit]
        if not isinstance(params, Tensor | set) and isinstance(params, Iterable):
            # torch takes only a dict for a group.
            given: Any = params
            params = [
                dict(each) if isinstance(each, Mapping) and not isinstance(each, dict) else each for each in given
            ]
        super().__init__(params, {each.key: each.spec.default for each in shown} | self._keywords)
        if is_built_by_trainer():
            warn_of_trainers_decay(self._resolved, self.param_groups, self._keywords)
        self._last_header = self.param_groups[0][OWN_KEY] = checkpoints.new_header(self._resolved)
        if shard_group is None:
            routes = [groups.route_of(self._resolved, group) for group in self.param_groups for _ in group["params"]]
            self._resolved.check_routes(dict(zip(groups.names(self.param_groups), routes, strict=True)))
        self._choose_unscaling(gets_fresh_inputs=False)
        self._attach_hooks()

    def _assemble(self) -> None:
        stages, tx, added_rounding = self.tx._resolved.stages, self.tx, None
        if self._kahan is not False and not any(placed.stage.rounds_weights and not placed.path for placed in stages):
            codecs = [placed.stage.codec for placed in stages if placed.stage.init]
            dtypes = [dtype for dtype, codec in precision.CODECS.items() if codec in codecs]
            tx = chain(self.tx, precision.kahan(state_dtype=min(dtypes, key=lambda each: each.itemsize, default=None)))
            added_rounding = tx._resolved.stages[-1].name
            if any(cleaning.LOWEST_WEIGHT in rule.offers for placed in stages for rule in placed.stage.rules):
                tx = chain(tx, cleaning.keep_bounds())
        self._resolved, self._resolved_with_scaler = tx._resolved, chain(unscale(), tx)._resolved
        self._tracker = ParamTracker(
            self._resolved, self._compile is not False, EntryMaker(self._resolved, added_rounding, self._offload)
        )
        self._views = PartialViews(self._resolved, self._ranks.shard_group)
        self._known_names = WeakIdKeyDictionary()
        self._stepper = Stepper(self._compile, self._ranks.shard_group, self._ranks.replica_group or None)
        self._viewer, self._loads = reports.MetricViewer(), list[LoadReport]()
        self._backward = None
        if self._in_backward:
            self._backward = InBackward(self._resolved, self._stepper, self._tracker.maker, self._start_in_backward)
        self._call: dict[str, Any] = {}  # The keywords of a step inside backward, while its closure runs.

    def _set_shard_group(self, group: dist.ProcessGroup) -> None:
        """For a framework that shards the parameters after the optimizer is built."""
        self._ranks.shard_group, self._views.has_shard_group = group, True
        self._stepper = Stepper(self._compile, group, self._ranks.replica_group or None)

    def _choose_unscaling(self, gets_fresh_inputs: bool) -> None:
        """See `loss_scaling.py`. Inside backward it only notices a scaler."""
        self._gets_fresh_inputs = gets_fresh_inputs
        is_needed = bool(self._resolved.inputs) or traits(self._tracker.device(self.param_groups)).is_accelerator
        torch_internals.set_unscales(self, self._in_backward or (is_needed and not gets_fresh_inputs))

    def _attach_hooks(self) -> None:
        if self._backward:
            self._backward.hooks.attach(groups.parameters(self.param_groups))
        elif any(map(has_hook, groups.parameters(self.param_groups))):
            message = "An optimizer with in_backward=True still steps these parameters, and takes their gradients."
            warnings.warn(f"{message} Delete it and its scheduler, and call gc.collect().", stacklevel=3)

    @property  # type: ignore[override]
    def state(self) -> dict[Tensor, Any]:
        """Each parameter's state. It is made when first looked at, so the model can be moved or sharded until then."""
        if self._offload and is_moved_by_lightning():
            return {}
        if self._tracker.may_lack_state:
            self._tracker.make_missing_state(self._holdings)
        return self._stored_state

    @state.setter
    def state(self, state: dict[Tensor, Any]) -> None:
        vars(self)["state"] = state

    @property
    def _stored_state(self) -> dict[Tensor, Any]:
        state: dict[Tensor, Any] = vars(self)["state"]
        return state

    @property
    def metrics(self) -> Metrics:
        """The last step's metrics, by name."""
        if self._viewer.last:
            return self._viewer.shown(*self._viewer.last, self.param_groups)
        trained = self._tracker.trained(self._holdings)
        names = metric_names(self._resolved, ((each.name, each.route) for each in trained))
        values = torch.zeros(2, dtype=torch.float32, device=home_device(groups.parameters(self.param_groups)))
        values[1] = self._record.counts.get("skips", 0)
        zeros = Metrics(dict.fromkeys(names, 0) | {SKIPS: 1}, values)
        return self._viewer.shown(zeros, self._resolved, trained, self.param_groups)

    def skips(self) -> list[Skip]:
        """The latest 100 skips, oldest first. It waits for the device, and needs no other rank."""
        return self._record.latest()

    def log_metrics(self, target: Any, step: int | None = None, *, prefix: str = "optim/") -> None:
        """Write the last step's metrics, and send each new skip to the logger "gradtx". It waits for the device.

        Args:
            target: A TensorBoard writer, which gets the skips too. Or a function, such as `wandb.log`,
                which is called with a dict of floats, and with `step=` if that is given.
            step: For a writer, the default is the number of steps so far.
            prefix: Goes before each name.
        """
        if not (hasattr(target, "add_scalar") or callable(target)):
            raise TypeError(f"log_metrics takes a TensorBoard writer or a function, but got {brief(target)}.")
        values = {prefix + name: value for name, value in self.metrics.as_floats().items()}
        texts = {skip.step: str(skip) for skip in self._log_skips()}
        reports.write(target, values, step, self._record.count("steps"), texts)

    def _log_skips(self) -> list[Skip]:
        for skip in (skips := self._record.unreported()):
            reports.tell(skip, on_every_rank=self._ranks.all_log)
        return skips

    @property
    def last_load(self) -> LoadReport | None:
        """The report of the last `load_state_dict(strict=False)`, or None if the last load was strict."""
        return self._loads[0] if self._loads else None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs that `step` and `observe` take."""
        return tuple(self._resolved.inputs)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. Under `partition` it becomes one group for each branch that its parameters take."""
        self._require_no_open_step("add_param_group")
        self._views.check_zero_redundancy()
        parts = split(self._resolved, param_group, self.param_groups, self._known_names, self._keywords)
        if len(parts) == 1 and isinstance(param_group, dict):
            # torch keeps the caller's own dict, and some callers go on to write into it.
            param_group.pop(OWN_KEY, None)
            param_group.update(parts[0])
            parts = [param_group]
        count = len(self.param_groups)
        try:
            for part in parts:
                super().add_param_group(part)
        except Exception:
            del self.param_groups[count:]
            raise
        self._tracker.may_lack_state = True
        self._views.note(parts)
        known = {groups.route_of(self._resolved, group) for group in self.param_groups[:count] if group["params"]}
        for route in (groups.route_of(self._resolved, part) for part in parts if part["params"]):
            if route not in known:
                warn_of_wrong_rates(self._resolved, route)
        if self._backward and OWN_KEY in self.param_groups[0]:  # Not while the constructor may still refuse.
            self._attach_hooks()

    def name_parameters(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Name the parameters that were passed without names, or will be. Metrics and checkpoints use the names."""
        names = {param: name for name, param in named_parameters}
        # Only for those to come, since a weak reference stops `torch.utils.swap_tensors`.
        for param in names.keys() - set(groups.parameters(self.param_groups)):
            self._known_names[param] = names[param]
        if groups.given_names(self.param_groups) is not None:
            return
        positions = iter(groups.names(self.param_groups))
        for group in self.param_groups:
            pairs = zip(group["params"], positions, strict=False)
            group["param_names"] = [names.get(param, position) for param, position in pairs]

    def observe(self, **inputs: Scalar | Mapping[Any, Tensor | None]) -> None:
        """Pass inputs such as `loss` to the next `step()`. The values of several calls are averaged."""
        # Inside backward a step has one loss, so an earlier one is that of a backward that failed.
        self._observe(inputs, replaces=self._in_backward)

    def _observe(self, inputs: dict[str, Any], *, replaces: bool) -> None:
        if self._backward:
            self._backward.require_closed("observe()")
            self._backward.look_at(inputs.get("loss"))
            # The loop is the same whether or not the chain watches the loss.
            inputs = {name: value for name, value in inputs.items() if name != "loss" or name in self.inputs}
        for name in inputs.keys() & self._resolved.hyperparameter_names - self._resolved.inputs.keys():
            raise TypeError(f"observe takes inputs, but {name!r} is a hyperparameter. Set it in the param groups.")
        given = step_inputs.read(self._resolved, inputs, self.param_groups)
        kept = step_inputs.without(self._observed, given) if replaces else self._observed
        observed = step_inputs.with_observed(kept, given, self._resolved)
        self._observed.clear()
        self._observed.update(observed)

    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Update the parameters. After Ctrl-C, the step has been applied either completely or not at all.

        If it raises an error, nothing has changed, or else the optimizer refuses to go on until a checkpoint is loaded.

        Args:
            closure: Computes the gradients and returns the loss, which is the input `loss` unless one was given.
            **inputs: Inputs such as `loss`, which override those given to `observe`, and hyperparameters such as `lr`,
                which hold for this step only. An input that only rules for each tensor take may be a dict, from
                parameters or their names to tensors.
        """
        given = step_inputs.read(self._resolved, inputs, self.param_groups)
        self._require_training()
        if closure is not None and not callable(closure):
            raise TypeError("The first argument of step is a closure. Pass a loss as step(loss=loss).")
        if self._backward:
            return self._end_in_backward(self._backward, closure, inputs)
        loss = None if closure is None else torch.enable_grad()(closure)()
        given = step_inputs.overridden(self._observed, given)
        if loss is not None and "loss" in self._resolved.inputs and "loss" not in given:
            given |= step_inputs.read(self._resolved, {"loss": loss}, self.param_groups)
        # Lightning leaves a batch out with a closure that gives neither a loss nor gradients.
        is_left_out = closure is not None and loss is None and not given and self._is_idle()
        if not is_left_out:
            self._step(given, inputs)
        return loss

    def _require_training(self) -> None:
        if self._header["mode"] != "train":
            raise RuntimeError("The evaluation weights are swapped in. Call train() before the next step.")

    def _require_no_open_step(self, what: str) -> None:
        if self._backward:
            self._backward.require_closed(what)

    def _require_whole(self, what: str) -> None:
        self._stepper.require_whole()
        self._require_no_open_step(what)

    def _start_in_backward(self) -> Start:
        """All that can refuse a step, before its first portion."""
        self._require_training()
        self._stepper.check_capture(self._tracker.device(self.param_groups))
        self._stepper.require_whole()
        if self._stepper.metrics is None:
            self._ranks.check_in_backward(groups.parameters(self.param_groups))
            if is_scaler_in_use():
                raise ValueError(
                    f"{_NO_SCALER}, and one is in use. Train in bfloat16, or delete a scaler that is left over."
                )
        given = step_inputs.overridden(self._observed, step_inputs.read(self._resolved, self._call, self.param_groups))
        if missing := [
            name for name, is_required in self._resolved.inputs.items() if is_required and name not in given
        ]:
            raise TypeError(
                f"The chain needs {missing[0]!r} while backward runs. Call observe({missing[0]}=...) before it."
            )
        scalars = groups.read_scalars(self._resolved, self.param_groups, self._call)
        parameters, tensors = self._read_for_step()
        self._stepper.collectives.start_step(parameters, None)
        inputs = self._ranks.combine(self._resolved, parameters, self._stepper.collectives, given)
        # No gradient has been seen yet, so any parameter may get one.
        self._resolved.require_own_inputs(
            inputs, lambda: ((each.name, each.route, True) for each in parameters.members)
        )
        return Start(self._holdings, parameters, tensors.params(len(parameters.tracked)), scalars, inputs)

    def _end_in_backward(self, backward: InBackward, closure: Callable[[], Any] | None, call: dict[str, Any]) -> Any:
        if backward.open and getattr(self, "found_inf", None) is not None:
            backward.give_up("scaled gradients were applied")
            raise RuntimeError(f"{_NO_SCALER}. Scaled gradients were applied, so load a checkpoint.")
        if backward.open and call:
            raise TypeError(
                f"step got {list(call)}, but backward has already stepped the parameters. Before backward, give inputs "
                "to observe, and set hyperparameters in the param groups."
            )
        self._call.update(call)
        try:
            loss = None if closure is None else torch.enable_grad()(closure)()
            if backward.open and groups.scalars_differ(
                self._resolved, self.param_groups, call, backward.open.start.scalars
            ):
                warnings.warn("A hyperparameter changed after backward, too late for this step.", stacklevel=2)
            if backward.open or closure is None or loss is not None or call or self._observed or not self._is_idle():
                backward.finish(partial(self._end_step, self._resolved))
        finally:
            self._call.clear()
        return loss

    def _read_for_step(self) -> tuple[ParameterSet, StepTensors]:
        parameters, tensors = self._tracker.read(self._holdings)
        self._views.check(parameters, tensors)
        if self._tracker.hand_to_owners(self._holdings):
            parameters, tensors = self._tracker.read(self._holdings)
        self._stepper.host_copies.make_room(parameters)
        return parameters, tensors

    def _is_idle(self) -> bool:
        """Whether a step with no inputs has nothing to work on. A pipeline stage gets its loss from other ranks."""
        needs_inputs = any(self._resolved.inputs.values()) and self._ranks.shard_group is None
        return needs_inputs and all(param.grad is None for param in groups.parameters(self.param_groups))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self, given: dict[str, Any], call: dict[str, Any]) -> None:
        resolved = self._resolved
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            scale = getattr(self, "grad_scale", None)
            resolved = self._resolved_with_scaler
            given = given | {"found_inf": found_inf, "grad_scale": 1.0 if scale is None else scale}
        scalars = groups.read_scalars(resolved, self.param_groups, call)
        stepper = self._stepper
        stepper.check_capture(self._tracker.device(self.param_groups))
        stepper.require_whole()
        self._views.check_deepspeed(self.param_groups)
        parameters, tensors = self._read_for_step()
        stepper.collectives.start_step(parameters, tensors.grads)
        inputs = self._ranks.combine(resolved, parameters, stepper.collectives, given)
        with without_autocast(*parameters.devices):
            stepper.step(
                resolved, parameters, tensors, scalars, inputs, on_write=partial(self._end_step, resolved, parameters)
            )

    def _end_step(self, resolved: ResolvedChain, parameters: ParameterSet) -> None:
        metrics = self._stepper.metrics
        assert metrics is not None
        self._observed.clear()
        self._choose_unscaling(self._gets_fresh_inputs)  # The model may have moved to a device.
        self._viewer.last = metrics, resolved, parameters.tracked
        self._record.note(metrics, resolved, parameters)

    @torch.no_grad()
    def explain(self, level: Level | None = None) -> str:
        """Describe a step: its passes, the bytes that they move, and what runs through torch and why.

        Args:
            level: Show instead the "graph" of the step, the "plan" of its kernels, their "loops" or their "source".
        """
        if level is not None and level not in get_args(Level):
            raise ValueError(f"level must be None or one of {list(get_args(Level))}, but is {brief(level)}.")
        if self._backward and self._backward.portions and self._backward.portions[0].stepper.last_program:
            return self._backward.explain(level)
        parameters, tensors = self._tracker.read(self._holdings)
        self._stepper.host_copies.make_room(parameters)
        program = self._stepper.program_like_the_last(parameters, tensors, self._resolved)
        resolved, inputs = self._stepper.last or (
            self._resolved,
            {n: 0.0 for n, each in self._resolved.inputs.items() if each},
        )
        if level is not None:
            return program.show(level)
        text = program.explain(
            len(
                self._ranks.groups_for(
                    resolved, parameters, [name for name, each in inputs.items() if not isinstance(each, dict)]
                )
            )
        )
        text = "\n".join([text, *self._stepper.explain_rows()])
        why_slow = self._tracker.inspector.why_slow
        return f"{text}\nThe tensors are checked in Python, because {why_slow}" if why_slow else text

    @torch.no_grad()
    def eval(self, which: str | None = None) -> None:
        """Swap the chain's evaluation weights into the model. It does nothing for a chain that has none.

        Args:
            which: If the chain keeps several averages, the name of one. The default is the first, or else those that
                are swapped in already.
        """
        self._resolved.check_evaluated(which)
        if which is not None:
            self.train()
        if self._header["mode"] == "train" and any(placed.stage.eval_weights for placed in self._resolved.stages):
            self._swap(partial(swapping.prepare_swap_in, which=which), "eval")

    @torch.no_grad()
    def train(self) -> None:
        """Swap the training weights back, bit for bit."""
        if self._header["mode"] == "eval":
            self._swap(swapping.prepare_swap_out, "train")

    def _swap(self, prepare: Callable[[ParamTracker, Holdings], Callable[[], None]], mode: str) -> None:
        self._require_whole(f"{mode}()")
        swap = prepare(self._tracker, self._holdings)
        with self._stepper.changing(f"{mode}()"):
            swap()
            self._header["mode"] = mode

    @torch.no_grad()
    def float32_weights(self) -> dict[str, Tensor]:
        """A float32 copy of each parameter, by name, with its Kahan compensation added. DTensors stay sharded.

        Quantized parameters, which hold integers, are left out. With `offload=True` the copies are on the host.
        """
        self._require_training()
        self._require_whole("float32_weights()")
        return true_weights.exported(self._tracker, self._holdings)

    @torch.no_grad()
    def load_float32_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load float32 weights. What a 16-bit parameter cannot hold goes into its Kahan compensation.

        Names that belong to no parameter are ignored, so `weights` may be the `state_dict()` of a float32 model.
        """
        self._require_training()
        self._require_whole("load_float32_weights()")
        write = true_weights.prepare_import(self._tracker, self._holdings, weights)
        with self._stepper.changing("loading weights"):
            write()

    @torch.no_grad()
    def pure_state(self) -> TreeState:
        """A copy of the state for calling `opt.tx` as a pure function, on a dict of the parameters by name."""
        self._require_training()
        self._require_whole("pure_state()")
        trained = self._tracker.make_state_fit(self._holdings, to_device=True)
        return pure_states.exported(self.tx, trained, self._tracker.maker, self._holdings, self.metrics)

    def load_pure_state(self, state: TreeState) -> None:
        """Load a copy of a state of `opt.tx`, whose parameters have this optimizer's names. The groups stay.

        A pure state does not count calls, so later skips are numbered from its rules' `step` and its skips.
        """
        self._require_training()
        own, holdings = self.state_dict(), self._holdings
        trained = self._tracker.trained(holdings)
        self.load_state_dict(
            pure_states.as_checkpoint(state, self.tx, trained, self._tracker.maker, holdings, own), True
        )

    def state_dict(self) -> dict[str, Any]:
        """Plain data that loads under `weights_only=True`. As in torch, its tensors are the live ones.

        If sharded parameters have preconditioners, as with SOAP under FSDP2, every rank must call it.
        """
        if is_being_prepared():
            return checkpoints.stateless(self.param_groups)
        self._require_whole("state_dict()")
        trained = self._tracker.make_state_fit(self._holdings, to_device=False)
        self._tracker.return_to_shards(trained, self._holdings)
        # torch cannot save the state of a parameter that has left the groups.
        stored, present = self._stored_state, set(map(id, groups.parameters(self.param_groups)))
        self.state = {key: each for key, each in stored.items() if id(key) in present or not isinstance(key, Tensor)}
        try:
            state_dict = checkpoints.detached(super().state_dict())
        finally:
            self.state = stored
        told = checkpoints.portable(state_dict, self._tracker, trained, self._holdings)
        checkpoints.describe(state_dict, self._resolved, self._tracker.maker, {"run": self._record.saved(), **told})
        return state_dict

    def load_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], strict: bool | None = None, *, convert_dtypes: bool = False
    ) -> LoadReport | None:
        """Load a copy of a checkpoint from gradtx or torch. If it is refused, nothing has changed.

        Tensors that are this optimizer's own, as after loading a distributed checkpoint, stay in use.

        Args:
            state_dict: The checkpoint.
            strict: If false, accept a checkpoint of another chain or model: load the state that matches, initialize the
                rest, and return a report. The default is the optimizer's `strict_loading`.
            convert_dtypes: Convert state that was saved with another `state_dtype`. Load the model's weights first.
        """
        if strict not in (None, True, False):
            raise ValueError(f"strict must be None, True or False, but is {brief(strict)}.")
        if is_being_prepared():
            return None
        for pre_hook in torch_internals.load_hooks(self, "pre"):
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        with torch.inference_mode(False), torch.no_grad():
            self._load(state_dict, self._strict_loading if strict is None else strict, convert_dtypes)
            for post_hook in torch_internals.load_hooks(self, "post"):
                post_hook(self)
        if strict is None and (report := self.last_load) and (report.started or report.dropped):
            reports.tell(f"The checkpoint was loaded in part.\n{report}")  # A framework would not show it.
        return self.last_load

    @progress.showing("loading a checkpoint")
    def _load(self, state_dict: dict[str, Any], strict: bool, converts: bool) -> None:
        checkpoint = loader.read(state_dict, self._resolved, self.param_groups, strict, converts)
        loaded = loader.Loader(checkpoint, self._tracker.maker, self.param_groups).load(self._header["mode"])
        with self._tracker.making_host_state(self._tracker.trained(self._holdings)):
            copies = loaded.copy_new_state(self._stored_state)
        with self._stepper.changing("loading a checkpoint"):
            loaded.replace_state(self._stored_state, copies)
            for group, values in zip(self.param_groups, loaded.groups, strict=True):
                group.update(values)
            self._header.update(shared=loaded.shared, mode=loaded.mode)
            self._record.load(loaded.run)
            self._loads[:], self._viewer.last = [loaded.report] * checkpoint.mismatches.allows_misfits, None
            self._observed.clear()
            self._stepper.collectives.last_step_disagreed()  # That step no longer counts.
            if self._backward:
                self._backward.reset()
            self._tracker.note_parameters(self.param_groups)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}({self.tx!r})"]
        for index, group in enumerate(self.param_groups):
            lines.append(f"  group {index}: {groups.summary(self._resolved, group)}")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        self._require_whole("pickle or deepcopy")
        return super().__getstate__() | {name: getattr(self, name) for name in self._PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state["defaults"])
        super().__setstate__(state)
        self.defaults = defaults  # torch adds a key that no stage reads.
        self._assemble()
        self._tracker.note_parameters(self.param_groups)
        self._views.note(self.param_groups)
        self._choose_unscaling(gets_fresh_inputs=False)
        self._attach_hooks()

    @property
    def _header(self) -> dict[str, Any]:
        """What belongs to no parameter. It moves to the new first group if groups are reordered or removed."""
        header: dict[str, Any] | None = self.param_groups[0].get(OWN_KEY)
        if header is None:
            for group in self.param_groups:
                group.pop(OWN_KEY, None)
            header = self.param_groups[0][OWN_KEY] = self._last_header
        if header is not self._last_header:
            self._last_header = header
        return header

    @property
    def _holdings(self) -> Holdings:
        return Holdings(
            self.param_groups, self._stored_state, ChainMap(self._header["shared"], {CHAIN: self._record.counts})
        )
