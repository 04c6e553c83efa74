"""A plan's loops as text. Loads have their numbers from the graph, and computed values are numbered afresh."""

from collections.abc import Iterable

from gradtx.compiler.ir.nodes import Constant, Node
from gradtx.compiler.ir.printing import expression
from gradtx.compiler.planning.planner import Plan, TileKernel
from gradtx.compiler.planning.printing import describe_loop
from gradtx.compiler.scheduling.loops import Nest, schedule


def print_loops(plan: Plan) -> str:
    lines = []
    for kernel in (kernel for kernel in plan.kernels if isinstance(kernel, TileKernel)):
        lines.append(describe_loop(kernel))
        for nest in schedule(kernel):
            tests = [f"{'' if is_open else 'not '}{gate}" for gate, is_open in nest.version.tests.items()]
            lines.append(f"  if {' and '.join(['a gradient' if nest.has_gradient else 'no gradient', *tests])}")
            lines += _indented(_indented(_nest(nest)))
    return "\n".join(lines)


def _nest(nest: Nest) -> list[str]:
    names = {node: f"v{number}" for number, node in enumerate(nest.arguments)}

    def name(node: Node) -> str:
        return repr(node.value) if isinstance(node, Constant) else names.get(node) or repr(node)

    def values(nodes: Iterable[Node]) -> list[str]:
        return [
            f"{name(node)} = {expression(node, ', '.join(map(name, nest.arguments[node])))}"
            if node in nest.arguments
            else f"load {node}"
            for node in nodes
        ]

    def writes(verb: str, some: Iterable[tuple[Node, Node]]) -> list[str]:
        return [f"{verb} {target} <- {name(value)}" for target, value in some]

    strip = []
    for each in nest.segments:
        kept = [f"keep {' '.join(map(name, each.kept))}"] * bool(each.kept)
        turn = [
            *values([*each.values, *each.block_reductions]),
            *writes("store", each.stores),
            *writes("reduce", each.reductions),
            *kept,
        ]
        strip += [*values(each.for_block), "for each element", *_indented(turn)]
    row = [
        *values(nest.for_row),
        f"for each strip of {nest.strip}",
        *_indented([*strip, *writes("store", nest.block_stores)]),
    ]
    return [*values(nest.for_tile), "for each row", *_indented(row)]


def _indented(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]
