"""Describes a planned step in words."""

import math

from gradtx.compiler.ir.nodes import (
    SHARED,
    Gradient,
    InSlot,
    Node,
    Parameter,
)
from gradtx.compiler.planning.buckets import Bucket
from gradtx.compiler.planning.planner import Plan, TileKernel
from gradtx.compiler.runtime.backend import Backend
from gradtx.compiler.runtime.torch_calls import TorchCalls


def explain(calls: TorchCalls, backend: Backend, launches: int, collectives: int, copied: list[str]) -> str:
    """`collectives` are those beside the calls' own."""
    workspace, plan = calls.workspace, calls.plan
    families = plan.step.families
    elements = sum(
        sum(workspace.sizes(index, tuple(range(len(families[index].sizes))))) for index in range(1, len(families))
    )

    def size(nodes: list[Node]) -> int:
        members = [
            (node, member) for node in nodes if node.axes for member in range(len(families[node.family].members))
        ]
        return sum(node.dtype.itemsize * math.prod(workspace.shape(node, member)) for node, member in members)

    lines, moved, number = [], 0, 0
    for each in plan.rounds:
        described = []
        for kernel in each.kernels:
            if not isinstance(kernel, TileKernel) or kernel.family == SHARED:
                continue
            family, loads, targets = (
                families[kernel.family],
                kernel.body.loads,
                [target for target, _ in kernel.body.stores],
            )
            traffic = size(loads + targets)
            moved += traffic
            if len(kernel.loop.axes) + len(family.unrolled) == len(family.sizes):
                described.append(
                    f"{len(family.members)} x {str(family.dtype).removeprefix('torch.')}; reads {_names(loads)}; "
                    f"writes {_names(targets)}; reductions: {len(kernel.body.reductions)}; {_bytes(traffic)}"
                )
        number += bool(described)
        lines += [f"  Pass {number}: {description}" for description in described]
    head = (
        f"{'Planned' if backend.name == 'torch' else 'Compiled'} with {backend.name} on {workspace.device}: "
        f"{len(plan.step.members)} tensors, {elements:,} elements, {launches} kernels a step"
    )
    total = f"Moves {_bytes(moved)} a step: {moved / 4 / max(1, elements):.2f} words of 4 bytes for each element"
    notes = [*_collectives(calls, collectives), *_buckets(calls), *_offloading(plan)]
    notes += [f"Slower than it could be, because {backend.shortcoming}"] * bool(backend.shortcoming)
    return "\n".join([head, *lines, total, *notes, *_fallbacks(plan, copied)])


def _collectives(calls: TorchCalls, count: int) -> list[str]:
    counts = {False: count, True: 0}
    for (call, _), transfer in calls.transfers.items():
        counts[call.is_periodic] += transfer.collective_count
    periodic = f", and up to {counts[True]} more when periodic rules are due" * bool(counts[True])
    return [f"Collectives: {counts[False]}{periodic}"] * any(counts.values())


def _buckets(calls: TorchCalls) -> list[str]:
    plan, lines = calls.plan, []
    by_stage: dict[str | None, dict[Bucket, None]] = {}
    for call in (call for call in plan.conditions if call.family != SHARED):
        by_stage.setdefault(call.stage, {}).update((each, None) for each in plan.buckets if each.family == call.family)
    for stage, buckets in by_stage.items():
        own = [call for call in plan.conditions if call.stage == stage]
        traits = [f"{sum(len(each.members) for each in buckets)} tensors in {len(buckets)} buckets"]
        if any(each.rank_group.hops for each in buckets):
            traits.append(f"this rank computes {sum(each.owners.count(each.rank_group.position) for each in buckets)}")
        if plan.late.issuperset(own):
            traits.append("each bucket is written before the next")
        elif any(call.in_buckets for call in own):
            traits.append("all results are kept until the end, because a rule needs them all or lacks in_buckets=True")
        reasons = [reason for call in own if (reason := calls.batchers[call].why_not)]
        traits += [f"one tensor at a time, because of: {reason}" for reason in reasons[:1]]
        lines.append(f"Buckets of {stage}: {'; '.join(traits)}")
    return lines


def _offloading(plan: Plan) -> list[str]:
    step = plan.step
    if not step.offloaded:
        return []
    count = sum(len(step.families[family].members) for family in step.offloaded)
    buckets = sum(each.family in plan.staged for each in plan.buckets)
    passes = sum(bool(each.on_device) for each in plan.rounds)
    lines = [f"Offloaded: {count} tensors; buckets of gradients: {buckets}; passes on the device before them: {passes}"]
    waiting = [each for family in step.offloaded if family not in plan.staged for each in step.members_of(family)]
    size = sum(math.prod(each.param.local_shape) * each.grad_dtype.itemsize for each in waiting)
    return lines + [f"The host holds {_bytes(size)} of gradients for the whole step"] * bool(waiting)


def _fallbacks(plan: Plan, copied: list[str]) -> list[str]:
    # What runs on every step matters most, so it is named in the place of a stage's periodic rules.
    calls = {call.stage: call for call in sorted(plan.conditions, key=lambda call: not call.is_periodic)}
    lines = [
        f"Fallback: {'a periodic rule of ' * call.is_periodic}{stage} runs through torch, because it {call.reason}"
        for stage, call in calls.items()
    ]
    if copied:
        lines.append(f"Fallback: torch copies tensors of {', '.join(copied)}, because their strides do not fit")
    return lines or ["Every stage is fused"]


def _names(nodes: list[Node]) -> str:
    def name(node: Node) -> str:
        kinds: dict[type[Node], str] = {Parameter: "param", Gradient: "grad"}
        return node.name if isinstance(node, InSlot) else kinds.get(type(node), "an intermediate")

    names = [name(node.whole) for node in nodes if node.axes]
    return ", ".join(dict.fromkeys(names)) or "nothing"


def _bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count:,} bytes"
