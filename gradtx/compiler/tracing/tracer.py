"""Runs a chain on one stand-in for each family, and gives the graph of the step."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradtx.compiler.ir import nodes as kinds
from gradtx.compiler.ir.graph import Graph, Unfusable
from gradtx.compiler.ir.nodes import BYTE_FORMATS, DTYPES, SHARED, Node
from gradtx.compiler.ir.step import Family, StepGraph
from gradtx.compiler.ir.verifying import verify
from gradtx.compiler.tracing.families import Findings, merge_equal, nodes_by_family, parameter_families, shared_family
from gradtx.compiler.tracing.python_calls import PythonCalls
from gradtx.compiler.tracing.recorder import Recorder, TracerFault
from gradtx.compiler.tracing.row_use import RowUse, row_use
from gradtx.compiler.tracing.rule_recording import record_rule
from gradtx.compiler.tracing.stand_ins import StandIns
from gradtx.compiler.tracing.torch_calls import call_result, call_rule
from gradtx.compiler.tracing.unrolling import split_by_short_axes, unroll
from gradtx.core.axes import axes_of, full_dims
from gradtx.core.devices import HOST, kernel_language, meta_standing_for, traits, without_autocast
from gradtx.core.engine import ParamInFlight, State, Step, StepHooks
from gradtx.core.entries import EntrySpec
from gradtx.core.hyperparameters import PlacedHyperparameter
from gradtx.core.invocation import Invocation, MutationError, Result
from gradtx.core.limits import MOST_NODES
from gradtx.core.numerics import wide_dtype
from gradtx.core.resolving import ResolvedChain
from gradtx.core.scalars import HyperparameterValues, Row
from gradtx.core.transform import add_update
from gradtx.tensors.parameters import ParameterSet, Role, Slot, TrackedParam, by_stage, inputs_among


def trace(
    resolved: ResolvedChain,
    parameters: ParameterSet,
    members: list[TrackedParam],
    inputs: Sequence[str],
    joins_totals: bool,
) -> StepGraph:
    """Trace once for each branch and rank, and again if some need the same kernels, or some shapes their own.

    With `joins_totals`, other devices or ranks have further parts of the totals.
    """
    tracer = partial(_Tracer, resolved, parameters, members, inputs, joins_totals)
    step, findings = tracer().run([shared_family(parameters.shared), *parameter_families(members)])
    # With no kernels, each copy of the body would be launches of its own.
    unrolls = kernel_language(parameters.device) or not traits(parameters.device).is_accelerator
    nodes, final = nodes_by_family(step), []
    for index in merge_equal(resolved, step, findings):
        family = step.families[index]
        final += (
            [family]
            if index == SHARED or family.is_flat or not unrolls
            else split_by_short_axes(nodes[index], family, members)
        )
    if final != step.families:
        step, _ = tracer().run(final)
    if any(family.unrolled for family in final):
        unroll(step)
    if max(map(len, nodes)) > MOST_NODES:
        raise Unfusable(f"takes a chain of over {MOST_NODES:,} operations, which is the limit for compiling")
    verify(step)
    return step


def whole_tensor_stages(
    resolved: ResolvedChain, parameters: ParameterSet, members: list[TrackedParam], inputs: Sequence[str]
) -> list[str]:
    """The stages that would be wrong if these members were slices of larger tensors."""
    families = [shared_family(parameters.shared), *parameter_families(members)]
    _, findings = _Tracer(resolved, parameters, members, inputs, False).run(families)
    return list(dict.fromkeys(findings.whole_tensor_stages))


def rows_needed(
    resolved: ResolvedChain, parameters: ParameterSet, member: TrackedParam, inputs: Sequence[str]
) -> RowUse:
    """Whether the rows of this member that have no gradient can be left out of a step."""
    families = [shared_family(parameters.shared), *parameter_families([member])]
    return row_use(_Tracer(resolved, parameters, [member], inputs, False).run(families)[0])


class _Tracer(StepHooks):
    def __init__(
        self,
        resolved: ResolvedChain,
        parameters: ParameterSet,
        members: list[TrackedParam],
        inputs: Sequence[str],
        joins_totals: bool,
    ) -> None:
        self.resolved, self.inputs, self._joins_totals = resolved, inputs, joins_totals
        self.graph, self.findings = Graph(wide_dtype(parameters.device)), Findings()
        self.known = StandIns(self.graph, parameters.device)
        self.step = StepGraph(members, [], resolved.group_row.width, resolved.shared_row.width + len(inputs))
        self._metric_dtype = parameters.metric_dtype
        self._family_of: dict[ParamInFlight | None, int] = {None: SHARED}

    def run(self, families: list[Family]) -> tuple[StepGraph, Findings]:
        resolved, known, self.step.families = self.resolved, self.known, families
        with (
            torch.no_grad(),
            torch.inference_mode(False),
            without_autocast(known.device, HOST),  # The recorder takes its samples on the CPU.
            meta_standing_for(known.device),
            PythonCalls(known),
            Recorder(known),
        ):
            params = [self._param(index) for index in range(1, len(families))]
            self._enter(SHARED)
            hyperparameters = self._hyperparameters(resolved.shared_row, resolved.shared_hyperparameters)
            inputs = {name: self._number(at, name) for at, name in enumerate(self.inputs, resolved.shared_row.width)}
            step = Step(self, torch.device("meta"), by_stage(self._slots()), hyperparameters)
            step.run(resolved, params, inputs)
            self._enter(SHARED)
            self._write(step.shared, step.metrics)
            for own in params:
                self._enter(self._family_of[own])
                assert own.update is not None
                assert own.present is not None
                moved = torch.where(own.present, add_update(own.param, own.update), own.param)
                slots = self._slots()
                if Slot(Role.UPDATE) in slots:
                    self._store(known.node(slots[Slot(Role.UPDATE)]), known.node(own.update))
                else:
                    self._store(known.node(slots.get(Slot(Role.NEW_PARAM), own.param)), known.node(moved))
                self._write(own.state, own.metrics)
        return self.step, self.findings

    def invoke(self, invocation: Invocation, own: ParamInFlight | None) -> Result:
        family = self._family_of[own]
        self._enter(family)
        try:
            recorded = record_rule(self.known, invocation, self.step.members_of(family) if own else [])
        except MutationError:
            raise MutationError.by(invocation.stage) from None
        except Unfusable as refusal:
            return self._through_torch(invocation, family, str(refusal))
        except TracerFault as fault:
            if os.environ.get("GRADTX_STRICT") == "1":
                raise
            message = f"{invocation.stage} runs through torch, because {fault}. That is a bug in gradtx."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return self._through_torch(invocation, family, f"met a bug in gradtx ({fault})")
        if recorded.needs_whole_tensors:
            self.findings.whole_tensor_stages.append(invocation.stage)
        if recorded.saw_real_sizes:
            self.findings.sized.add(family)
        return recorded.result

    def is_number(self, value: object) -> bool:
        return isinstance(value, Tensor) and super().is_number(value) and not self.known.node(value).is_opaque

    def name_digest(self, own: ParamInFlight) -> Tensor:
        self._enter(self._family_of[own])
        return self.known.make(self.known.fact("name"))

    def hold(self, is_open: Tensor, new: Tensor, old: Tensor) -> Tensor:
        if self.known.node(old).is_opaque:
            return self.known.make(self.graph.where(*map(self.known.node, (is_open, new, old))))
        return super().hold(is_open, new, old)

    def combine(self, operation: str, values: list[tuple[ParamInFlight, Tensor]]) -> Tensor:
        totals = []
        for own, value in values:
            family, node = self._family_of[own], self.known.node(value)
            combination: kinds.Combination = "sum" if operation == "sum" else "max"
            total = kinds.Total(self.graph.wide, SHARED, (), (node,), combination=combination, of_family=family)
            totals.append(self.known.make(self.graph.add(total)))
            self.findings.totalled[family].append(node)
        combined, *others = totals
        for other in others:
            combined = combined + other if operation == "sum" else torch.maximum(combined, other)
        return combined

    def all_reduce_totals(self, operations: list[str], values: list[Tensor]) -> list[Tensor]:
        if not self._joins_totals:
            return values
        # Devices and ranks have different graphs. Making each all-reduce wait for the last gives them all one order.
        previous = [call_result(self.known, call, 0) for call in self.step.all_reduces[-1:]]
        args = tuple(map(self.known.node, (*values, *previous)))
        call = kinds.Call(
            self.graph.wide,
            SHARED,
            args=args,
            operations=tuple(operations),
            inputs=((),) * len(args),
            outputs=((),) * len(values),
        )
        self.step.all_reduces.append(self.graph.add(call))
        return [call_result(self.known, call, position) for position in range(len(values))]

    def _through_torch(self, invocation: Invocation, family: int, reason: str) -> Result:
        self._enter(family)
        if invocation.has_blocks:  # They lie in this rank's shard, where a call would see the whole tensor.
            raise Unfusable(f"has a codec with blocks, in {invocation.stage}, that {reason}")
        if family != SHARED:
            self.findings.whole_tensor_stages.append(invocation.stage)
            # With the members of other ranks, the rule might be traced on sizes that do not fit the stand-in.
            self.findings.sized.add(family)
        return call_rule(self.known, invocation, reason, self.step.members_of(family) if family != SHARED else [])

    def _enter(self, family: int) -> None:
        self.known.family, self.known.sizes = family, self.step.families[family].sizes

    def _param(self, index: int) -> ParamInFlight:
        self._enter(index)
        family, add, make = self.step.families[index], self.graph.add, self.known.make
        dims = full_dims(len(family.sizes))
        slots = self._slots()
        own = ParamInFlight(
            name=str(index),
            route=family.route,
            param=make(add(kinds.Parameter(family.dtype, index, axes_of(dims))), dims),
            update=make(add(kinds.Gradient(family.grad_dtype, index, axes_of(dims))), dims),
            present=make(add(kinds.HasGradient(torch.bool, index))),
            state=by_stage(slots),
            specs=by_stage(dict(family.slots)),
            inputs=inputs_among(slots),
            hyperparameters=self._hyperparameters(
                self.resolved.group_row, self.resolved.hyperparameters_on(family.route)
            ),
        )
        self._family_of[own] = index
        if layouts := [member.shards for member in self.step.members_of(index) if member.shards]:
            self.known.sharded[index] = layouts
        if Slot(Role.POSITIONS) in slots:
            self.known.positions[index] = self.known.node(slots[Slot(Role.POSITIONS)])
        return own

    def _slots(self) -> dict[Slot, Tensor]:
        """A stand-in for each of the current family's."""
        known, slots = self.known, {}
        for position, (slot, spec) in enumerate(self.step.families[known.family].slots):
            why_opaque = _why_opaque(slot, spec, known.family)
            dims = () if why_opaque else full_dims(len(known.sizes)) if spec.is_per_block else spec.dims or ()
            packs = spec.is_packed and not why_opaque
            node = (kinds.StateEntry if slot.is_state else kinds.InSlot)(
                torch.int8 if packs else spec.dtype,
                known.family,
                axes_of(dims),
                position=position,
                name=slot.name or slot.role.name.lower(),
                block=spec.block * spec.is_per_block,
                packs=packs,
                why_opaque=why_opaque,
            )
            slots[slot] = known.make(self.graph.add(node), dims)
        return slots

    def _hyperparameters(self, row: Row, hyperparameters: Iterable[PlacedHyperparameter]) -> HyperparameterValues:
        values: HyperparameterValues = {}
        for each in hyperparameters:
            names = [f"{each.spec.name}[{index}]" for index in range(each.spec.length or 0)] or [each.spec.name]
            pairs = zip(row.positions[each.full_name], [*names, f"{each.spec.name} is given"], strict=False)
            values[each.full_name] = tuple(self._number(*pair) for pair in pairs)
        return values

    def _number(self, position: int, name: str) -> Tensor:
        return self.known.make(
            self.graph.add(kinds.GivenScalar(self.graph.wide, self.known.family, position=position, name=name))
        )

    def _write(self, state: State, metrics: dict[str, Tensor]) -> None:
        node, dtype = self.known.node, self._metric_dtype
        slots = self._slots()
        for slot in (slot for slot in slots if slot.is_state and slot.target in slots):
            self._store(node(slots[slot.target]), node(state[slot.stage][slot.name]))
        for name, value in metrics.items():
            self._store(self.graph.add(kinds.Metric(dtype, self.known.family, name=name)), node(value).to(dtype))

    def _store(self, target: Node, value: Node) -> None:
        if value is not target:
            self.step.writes.append(
                self.graph.add(kinds.Store(torch.bool, target.family, target.axes, (target, value)))
            )


def _why_opaque(slot: Slot, spec: EntrySpec, family: int) -> str | None:
    subject = f"the {'input' if slot.role is Role.INPUT else 'state'} {slot.name!r}"
    # Kernels cannot compute in a byte format, so only a codec has a use for one.
    if spec.dtype not in DTYPES or (spec.dtype in BYTE_FORMATS and not (spec.is_encoded or spec.belongs_to_codec)):
        return f"{subject} of dtype {spec.dtype}, which kernels do not have"
    if spec.dims is not None:
        return None
    shape = "has several dimensions" if family == SHARED else "is not made of the parameter's axes, in their order"
    return f"{subject}, whose shape {shape}"
