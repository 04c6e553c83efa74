"""Refuses a chain that cannot be right where a call of `step()` sees only a part of the model.

DeepSpeed and FSDP1 show an optimizer flat slices of the parameters. `ZeroRedundancyOptimizer` shows each rank some of
the parameters. DeepSpeed, and some loops, also step one param group at a time.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from gradtx import compiler
from gradtx.core.messages import shortened
from gradtx.core.placing import PlacedStage, Route
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.parameters import ParameterSet, StepTensors
from gradtx.torch_internals import is_flat_slice
from gradtx_adapters.optim import groups as param_groups
from gradtx_adapters.optim.callers import Flattening, deepspeed_flattening, zero_redundancy_groups
from gradtx_adapters.optim.entries import EntryMaker
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.splitting import routes_of
from gradtx_adapters.optim.tracking import Holdings, ParamTracker

NEEDS_SHARD_GROUP = "so a norm or a total over all parameters would cover this rank's part alone. Pass shard_group="
_ATTACH = "Call gradtx_adapters.deepspeed.attach(engine)."


class PartialViews:
    def __init__(self, resolved: ResolvedChain, shard_group: dist.ProcessGroup | None) -> None:
        self._resolved, self.has_shard_group = resolved, shard_group is not None
        self._routes: dict[Route, None] = {}  # Of all groups, also those that a call does not see.
        self._known_ids: set[int] = set()  # The same, for the parameters.
        self._accepted: Flattening | None = None
        self._parameters: ParameterSet | None = None
        self._last_ids: set[int] = set()  # Of the parameters of the last step.
        self._steps_with_them = 0

    def note(self, groups: Iterable[Group]) -> None:
        for group in (group for group in groups if group["params"]):
            self._routes[param_groups.route_of(self._resolved, group)] = None
            self._known_ids.update(map(id, group["params"]))
            self._accepted = None

    def check_zero_redundancy(self) -> None:
        """It judges all ranks' parameters, since a rank that raised alone would leave the others waiting."""
        if (groups := zero_redundancy_groups()) is None:
            return
        if self._lacks_shard_group:
            raise ValueError(f"ZeroRedundancyOptimizer gives each rank some of the parameters, {NEEDS_SHARD_GROUP}.")
        if any(len(routes_of(self._resolved, group["params"])) > 1 for group in groups):
            raise ValueError(
                "ZeroRedundancyOptimizer must keep its param groups, but partition splits one. "
                "Pass one for each branch."
            )

    def check_deepspeed(self, groups: list[Group]) -> None:
        """Before the state is made, which a rule may refuse to do for a flat tensor."""
        if (flattening := deepspeed_flattening()) is None or flattening == self._accepted:
            return
        self.check_flat()
        is_partial = len(param_groups.parameters(groups)) < flattening.tensors
        if is_partial and (stages := self._joining_stages() or ", ".join(self._resolved.inputs)):
            raise ValueError(
                f"DeepSpeed calls step() {flattening.tensors} times a step, each for a part of the parameters, but "
                f"{shortened(stages)} must span a whole step. {_ATTACH}"
            )
        if flattening.is_sharded and self._lacks_shard_group:
            raise ValueError(
                f"DeepSpeed gives each rank a slice of the parameters, but a total must span all. {_ATTACH}"
            )
        self._accepted = flattening

    def check_flat(self) -> None:
        if stages := self._whole_tensor_stages(self._routes, has_names=False):
            raise ValueError(
                "DeepSpeed shows the optimizer each param group as one flat, nameless tensor, but "
                f"{shortened(stages)} must see whole parameters. Use FSDP2 (fully_shard), or an element-wise "
                "optimizer such as adamw. For a record, pass totals_only=True."
            )

    def check(self, parameters: ParameterSet, tensors: StepTensors) -> None:
        """For each step."""
        if parameters is not self._parameters:
            params = tensors.params(len(parameters.tracked))
            self._check_fsdp1(parameters, params)
            self._check_turns(set(map(id, params)))
            self._parameters = parameters
        self._steps_with_them += 1

    def _check_fsdp1(self, parameters: ParameterSet, params: list[torch.Tensor]) -> None:
        slices = [member for member, param in zip(parameters.tracked, params, strict=True) if is_flat_slice(param)]
        if not slices:
            return
        if any(spec.is_per_block for member in slices for _, spec in member.slots.values()):
            raise ValueError("FSDP1's checkpoints have no place for the scales of int8 state. Use FSDP2 (fully_shard).")
        if stages := self._whole_tensor_stages(dict.fromkeys(member.route for member in slices), has_names=True):
            raise ValueError(
                f"FSDP1 shows the optimizer flat slices of the parameters, but {shortened(stages)} must see whole "
                "tensors. Use FSDP2 (fully_shard), or for a record pass totals_only=True."
            )
        if self._lacks_shard_group:
            raise ValueError(f"FSDP1 gives each rank a slice of the parameters, {NEEDS_SHARD_GROUP}.")

    def _check_turns(self, ids: set[int]) -> None:
        """The first call alone cannot tell, since a group may have been removed for good."""
        if ids == self._last_ids:
            return
        is_next_turn = self._steps_with_them == 1 and self._last_ids and ids.isdisjoint(self._last_ids)
        if is_next_turn and ids & self._known_ids and (stages := self._joining_stages()):
            raise ValueError(
                f"step() is called for one param group at a time, as DeepSpeed does, but {shortened(stages)} must "
                "span all groups in one call. Step the groups together, or give each an optimizer of its own."
            )
        self._last_ids, self._steps_with_them = ids, 0

    @property
    def _lacks_shard_group(self) -> bool:
        has_others = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return has_others and self._resolved.has_totals and not self.has_shard_group

    def _joining_stages(self) -> str:
        return ", ".join(placed.name for placed in self._resolved.stages if placed.joins_tensors)

    def _whole_tensor_stages(self, routes: Iterable[Route], has_names: bool) -> str:
        """Those that would treat a flat slice otherwise than the tensors that it comes from."""
        found: list[str] = []
        for route in routes:
            stages = self._resolved.stages_on(route)
            by_state = [placed.name for placed in stages if not _has_flat_state(placed, has_names)]
            found += by_state + _by_rules(self._resolved, route, may_fail=bool(by_state))
        return ", ".join(dict.fromkeys(found))


def _has_flat_state(placed: PlacedStage, has_names: bool) -> bool:
    """Whether tensors of any rank get the same entries, each with one number, or one for each element."""
    made = placed.stage.describer_for("").initial.made
    shapes = [(101,), (101, 103), (101, 103, 107, 109)]
    layouts = [
        {name: "element-wise" if size == shape else size for name, (size, _) in made(shape, torch.float32).items()}
        for shape in shapes
    ]
    return all(each == layouts[0] for each in layouts) and (has_names or not (placed.stage.reads_name and layouts[0]))


def _by_rules(resolved: ResolvedChain, route: Route, may_fail: bool) -> list[str]:
    """The stages whose rules sum over a tensor, or look at its shape, by a trace on a tensor with no memory."""
    for shape in ((101,), (101, 103)):
        param = torch.empty(shape, dtype=torch.float32, device="meta", requires_grad=True)
        group = {"params": [param], "branch": tuple(label for _, label in route)}
        try:
            parameters, _ = ParamTracker(resolved, False, EntryMaker(resolved)).read(Holdings([group], {}, {}))
        except ValueError:  # A stage takes only matrices, or only some.
            continue
        return compiler.whole_tensor_stages(resolved, parameters, parameters.members, tuple(resolved.inputs))
    return [] if may_fail else [placed.name for placed in resolved.stages_on(route) if placed.stage.init]
