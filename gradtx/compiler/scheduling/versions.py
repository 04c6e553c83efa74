"""Decides a kernel's gates outside its loops: each setting of them gets a version of the body."""

from typing import NamedTuple

from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import HasGradient, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.bodies import Body
from gradtx.compiler.scheduling.simplifying import simplified

# Versions take time to build. Past these limits, the remaining gates stay selections in the loop.
_MOST_FURTHER_OPERATIONS = 128
_MOST_TRIES = 8


class Version(NamedTuple):
    tests: dict[Node, bool]  # It runs if these gates have these values. No two versions run together.
    known: dict[Node, bool]  # The same, and the gates that follow from them.
    body: Body


def versions_of(body: Body) -> list[Version]:
    """For a member that has a gradient. A setting under which nothing changes has no version."""

    def version(tests: dict[Node, bool]) -> Version:
        known = _implied(body.gates, tests)
        return Version(tests, known, simplified(body, known))

    pending, done = [version({})], list[Version]()
    room, tries = _MOST_FURTHER_OPERATIONS, _MOST_TRIES
    while pending:
        own = pending.pop()
        # The gate with the fewest terms comes first, since the others close with it.
        for gate in sorted(own.body.gates, key=lambda gate: len(_terms(gate)))[:tries]:
            tries -= 1
            halves = [version(own.tests | {gate: is_open}) for is_open in (False, True)]
            if (growth := sum(len(half.body.computed) for half in halves) - len(own.body.computed)) <= room:
                room, pending = room - growth, pending + halves
                break
        else:
            done += [own] * bool(own.body.results)
    return done


def _terms(gate: Node) -> frozenset[Node]:
    """What a gate is the `and` of, beside having a gradient."""
    parts = reachable([gate], lambda node: node.args if node.applies(Op.AND) else ())
    return frozenset(each for each in parts if not each.applies(Op.AND) and not isinstance(each, HasGradient))


def _implied(gates: list[Node], tests: dict[Node, bool]) -> dict[Node, bool]:
    true = frozenset[Node]().union(*(_terms(gate) for gate, is_open in tests.items() if is_open))
    one_is_false = [_terms(gate) - true for gate, is_open in tests.items() if not is_open]
    closed = {gate: False for gate in gates if any(terms <= _terms(gate) for terms in one_is_false)}
    return closed | {gate: True for gate in gates if _terms(gate) <= true} | tests
