"""Describes a planned step in words."""

from gradtx.compiler.ir.graph import SHARED, Node
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.runtime.operands import Column, GradientColumn
from gradtx.compiler.runtime.runner import Runner


def explain(runner: Runner) -> str:
    plan, workspace = runner.plan, runner.workspace
    families = plan.trace.families
    elements = sum(
        sum(workspace.sizes(index, tuple(range(len(families[index].sizes))))) for index in range(1, len(families))
    )

    def size(nodes: list[Node]) -> int:
        return sum(node.dtype.itemsize * sum(workspace.sizes(node.family, node.axes)) for node in nodes if node.axes)

    lines, moved, number = [], 0, 0
    for each in plan.passes:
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
            if len(kernel.view.axes) == len(family.sizes):
                described.append(
                    f"{len(family.members)} x {str(family.dtype).removeprefix('torch.')}; reads {_names(loads)}; "
                    f"writes {_names(targets)}; reductions: {len(kernel.body.reductions)}; {_bytes(traffic)}"
                )
        number += bool(described)
        lines += [f"  Pass {number}: {description}" for description in described]
    head = (
        f"{'Planned' if runner.backend.name == 'torch' else 'Compiled'} with {runner.backend.name} on {runner.device}: "
        f"{len(runner.members)} tensors, {elements:,} elements, {runner.launch_count} kernels a step"
    )
    total = f"Moves {_bytes(moved)} a step: {moved / 4 / max(1, elements):.2f} words of 4 bytes for each element"
    collectives = runner.collectives + len(plan.trace.exchanges)
    return "\n".join(
        [head, *lines, total, *([f"Collectives: {collectives}"] if collectives else []), *_fallbacks(runner)]
    )


def _fallbacks(runner: Runner) -> list[str]:
    calls = {call.attr.stage: call.attr.reason for call in runner.plan.calls if call.attr.stage}
    lines = [f"Fallback: {stage} runs through torch, because it {reason}" for stage, reason in calls.items()]
    copied: set[str] = set()
    columns: list[Column | GradientColumn] = [*runner.columns, *runner.grad_columns]
    for column in columns:
        positions = runner.plan.trace.families[column.node.family].members
        copied.update(runner.members[positions[member]].name for member in column.copied)
    if copied:
        lines.append(f"Fallback: torch copies tensors of {', '.join(sorted(copied))}, because their strides do not fit")
    return lines or ["Every stage is fused"]


def _names(nodes: list[Node]) -> str:
    names = [node.attr[-1] if node.op == "external" else "a temporary" for node in nodes if node.axes]
    return ", ".join(dict.fromkeys(names)) or "nothing"


def _bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count:,} bytes"
