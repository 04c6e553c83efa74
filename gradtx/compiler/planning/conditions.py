"""Finds the gates without which nothing sees the result of a call, so that it need not be made."""

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import SHARED, Call, HasGradient, Node, Total
from gradtx.compiler.ir.operations import Op


def conditions_of_calls(nodes: list[Node]) -> dict[Call, tuple[Node, ...]]:
    """For each call of a rule, boolean scalars that are all true whenever its result matters."""
    calls = [node for node in nodes if isinstance(node, Call) and node.stage]
    given: dict[Node, frozenset[Node]] = {}
    for node in reversed(nodes if calls else []):
        is_all_reduce = isinstance(node, Call) and not node.stage  # Other ranks see its arguments.
        own = given.get(node, frozenset()) if not is_all_reduce else frozenset()
        if isinstance(node, Total):  # One member's gate says nothing about the others' use of a total.
            own = frozenset(each for each in own if each.family == SHARED)
        for position, arg in enumerate(node.args):
            conditions = own | _terms(node.args[0]) if node.applies(Op.WHERE) and position == 1 else own
            given[arg] = given.get(arg, conditions) & conditions

    def usable(call: Call) -> list[Node]:
        return [each for each in given[call] if each.id < call.id and each.family in (SHARED, call.family)]

    return {call: tuple(sorted(usable(call), key=lambda each: each.id)) for call in calls}


def _terms(condition: Node) -> set[Node]:
    """The scalars that an `and` is made of. Having a gradient is known without them."""
    parts = reachable([condition], lambda node: node.args if node.applies(Op.AND) else ())
    return {each for each in parts if not (each.applies(Op.AND) or each.axes or isinstance(each, HasGradient))}
