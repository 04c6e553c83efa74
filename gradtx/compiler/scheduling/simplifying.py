"""Simplifies a kernel's body, given what is known of its gates."""

from collections.abc import Mapping, Sequence

import torch

from gradtx.compiler.ir.graph import Graph, reachable
from gradtx.compiler.ir.nodes import BlockReduce, Cast, Loaded, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.ir.rewrites import REWRITES, Rewrite
from gradtx.compiler.planning.bodies import Body, ordered_body


def simplified(body: Body, gates: Mapping[Node, bool] | None = None, rewrites: Sequence[Rewrite] = REWRITES) -> Body:
    """It computes nodes of a graph of its own, from some of the same loads. A store that changes nothing is dropped."""
    if not body.results:
        return body
    # Twice, because a selection may become moot only once the gates are known.
    first = _rewritten(body, gates or {}, ())
    return _rewritten(first, {}, rewrites) if first.results else first


def _rewritten(body: Body, gates: Mapping[Node, bool], rewrites: Sequence[Rewrite]) -> Body:
    graph, best = Graph(body.results[0].graph.wide), dict[Node, Node]()

    def improved(node: Node) -> Node:
        if node not in best:
            args = tuple(map(improved, node.args))
            better = (
                graph.rebuilt(node, args)
                if args != node.args
                else next(filter(None, (each(node) for each in rewrites)), node)
            )
            best[node] = node if better is node else improved(better)
        return best[node]

    new = {
        node: graph.constant(gates[node], torch.bool)
        if node in gates
        else graph.add(Loaded(node.dtype, node.family, node.axes, source=node))
        for node in body.loads
    }
    for (node, args), is_moot in zip(body.computed, _moot_selections(body), strict=True):
        # The zero that stands for an absent 16-bit gradient is a float32.
        given = tuple(new[arg].to(own.dtype) for arg, own in zip(args, node.args, strict=True))
        new[node] = improved(given[1] if is_moot else graph.rebuilt(node, given))

    def shown(node: Node) -> Node:
        return node.source if isinstance(node, Loaded) else node

    stores = [(target, shown(improved(new[value].to(target.dtype)))) for target, value in body.stores]
    reductions = [
        (node, shown(new[value] if node.is_sum else _unwidened(new[value]))) for node, value in body.reductions
    ]
    changing = [(target, value) for target, value in stores if value is not target]
    return ordered_body(
        changing, reductions, lambda node: node.graph is not graph, lambda node: tuple(map(shown, node.args))
    )


def _unwidened(value: Node) -> Node:
    """A maximum is the same in float32, where a vector holds twice as many."""
    return (
        value.args[0]
        if isinstance(value, Cast)
        and value.args[0].dtype == torch.float32 != value.dtype
        and value.dtype.is_floating_point
        else value
    )


def _moot_selections(body: Body) -> list[bool]:
    """A gate selects after every stage, but a selection is moot if only later ones on its condition see its value."""
    arguments = dict(body.computed)

    def implied(condition: Node) -> set[Node]:
        return set(reachable([condition], lambda node: arguments.get(node, ()) if node.applies(Op.AND) else ()))

    # The conditions that are true whenever a node's value reaches a result.
    given: dict[Node, set[Node]] = {value: set() for value in body.results}
    for node, args in reversed(body.computed):
        if isinstance(node, BlockReduce):  # One element's value reaches the others' results.
            given[node] = {each for each in given[node] if not each.axes}
        for position, arg in enumerate(args):
            conditions = given[node] | implied(args[0]) if node.applies(Op.WHERE) and position == 1 else given[node]
            given[arg] = given.get(arg, conditions) & conditions
    return [node.applies(Op.WHERE) and args[0] in given[node] for node, args in body.computed]
