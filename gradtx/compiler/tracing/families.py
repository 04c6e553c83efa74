"""Sorts parameters into families, and merges the families whose traces turn out to be the same."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import SHARED, Call, Count, Node, Reduce
from gradtx.compiler.ir.step import Family, StepGraph
from gradtx.core.axes import STAND_IN_SIZES, Axes, DimAxes, full_dims
from gradtx.core.blocks import row_length
from gradtx.core.resolving import ResolvedChain
from gradtx.tensors.parameters import Slots, TrackedParam


@dataclass
class Findings:
    """What a trace showed beside its graph."""

    whole_tensor_stages: list[str] = field(default_factory=list)  # They would be wrong on a slice of a tensor.
    sized: set[int] = field(default_factory=set)  # The families whose graph holds only for their own members' sizes.
    totalled: dict[int, list[Node]] = field(default_factory=lambda: defaultdict(list))  # By family, in order.


def shared_family(shared: Slots) -> Family:
    """The family of the state that belongs to no parameter. Each length of vector is an axis."""
    sizes = tuple(dict.fromkeys(tensor.shape[0] for tensor, _ in shared.values() if len(tensor.shape) == 1))
    slots = []
    for slot, (tensor, spec) in shared.items():
        dims = tuple((sizes.index(size),) for size in tensor.shape) if len(tensor.shape) < 2 else None
        slots.append((slot, spec._replace(dims=dims)))
    return Family((), torch.float32, torch.float32, sizes, tuple(slots), members=[0])


def parameter_families(members: list[TrackedParam]) -> list[Family]:
    families: dict[Hashable, Family] = {}
    layouts: dict[Hashable, dict[Hashable, int]] = {}
    for position, member in enumerate(members):
        if len(member.param.shape) > len(STAND_IN_SIZES):
            raise Unfusable(f"has {member.name!r}, with over {len(STAND_IN_SIZES)} dimensions")
        slots = tuple((slot, operand.spec) for slot, operand in member.slots.items())
        key = (member.route, member.param.dtype, member.grad_dtype, STAND_IN_SIZES[: len(member.param.shape)], slots)
        is_ragged = any(_may_have_ragged_rows(member, spec.block) for _, spec in slots if spec.block)
        # An `init` that reads the name may give equal parameters entries of different shapes, which no batch can hold.
        known = layouts.setdefault((key, member.param.shape), {})
        variant = known.setdefault(tuple(tensor.shape for tensor, _ in member.slots.values()), len(known))
        source = None if member.offloaded_from == member.param.device else member.offloaded_from
        if (kind := (key, is_ragged, variant, source)) not in families:
            families[kind] = Family(*key, has_ragged_rows=is_ragged, offloaded_from=source)
        families[kind].members.append(position)
    return list(families.values())


def _may_have_ragged_rows(member: TrackedParam, block: int) -> bool:
    """On any rank, since all must make the same plan."""
    shape = member.param.shape
    return len(shape) > 1 and bool(row_length(shape) % block or (member.shards and member.shards.cuts_rows))


def nodes_by_family(step: StepGraph) -> list[list[Node]]:
    found: list[list[Node]] = [[] for _ in step.families]
    for node in step.nodes():
        found[node.family].append(node)
    return found


def merge_equal(resolved: ResolvedChain, step: StepGraph, findings: Findings) -> list[int]:
    """Merge the families that differ only in their rank or their branch. Return those that remain."""
    remaining: dict[object, int] = {}
    for index, nodes in enumerate(nodes_by_family(step)):
        family = step.families[index]
        family.is_flat = index != SHARED and not family.has_ragged_rows and _is_flat(family, nodes)
        # A total, a gate or a schedule inside a branch is that branch's alone.
        joining = tuple(placed for placed in resolved.stages_on(family.route) if placed.joins_tensors)
        is_alone = index == SHARED or index in findings.sized
        key = index if is_alone else (joining, _signature(family, nodes, findings.totalled[index]))
        if (first := remaining.setdefault(key, index)) != index:
            step.families[first].members += family.members
    for index in remaining.values():
        step.families[index].members.sort()
    return list(remaining.values())


def _is_flat(family: Family, nodes: list[Node]) -> bool:
    """Whether every value has all of the axes or none."""
    rank = len(family.sizes)
    spans: set[Axes] = {node.axes for node in nodes}
    spans |= {node.domain for node in nodes if isinstance(node, Reduce)}
    spans |= {node.counted for node in nodes if isinstance(node, Count)}
    passed = {dims for node in nodes if isinstance(node, Call) for dims in (*node.inputs, *node.outputs) if dims}
    return rank > 0 and spans <= {(), tuple(range(rank))} and passed <= {full_dims(rank)}


def _signature(family: Family, nodes: list[Node], totalled: list[Node]) -> object:
    """All that a family's kernels depend on. A flat family's rank is left out."""
    positions = {node: position for position, node in enumerate(nodes)}

    def of_axes(axes: Axes) -> Hashable:
        return bool(axes) if family.is_flat else axes

    def of_dims(dims: DimAxes | None) -> Hashable:
        return "all" if family.is_flat and dims == full_dims(len(family.sizes)) else dims

    def details(node: Node) -> Hashable:
        match node:
            case Reduce():
                return node.combination, of_axes(node.domain)
            case Count():
                return of_axes(node.counted)
        return node.details()

    def of_nodes(some: tuple[Node, ...] | list[Node]) -> Hashable:
        # Of the totals, those that nothing needs have no position.
        return tuple(node if node.family == SHARED else positions.get(node) for node in some)

    return (
        (family.dtype, family.grad_dtype, family.is_flat or family.sizes, family.offloaded_from),
        tuple((spec.dtype, of_dims(spec.dims)) for _, spec in family.slots),
        tuple((type(node), node.dtype, of_axes(node.axes), of_nodes(node.args), details(node)) for node in nodes),
        of_nodes(totalled),
    )
