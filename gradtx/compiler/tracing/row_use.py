"""Finds out whether a step may leave out the rows of a parameter whose gradient is zero."""

from typing import NamedTuple

import torch

from gradtx.compiler.ir import nodes as kinds
from gradtx.compiler.ir.graph import reachable
from gradtx.compiler.ir.nodes import NARROW, SHARED, Constant, Node
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.ir.step import StepGraph

_ROWS = 0
_ADVICE = "Put mask_zero_grads() before the stage that does it"


class RowUse(NamedTuple):
    why_dense: str | None = None  # It completes "because ...".
    needs_positions: bool = False  # Of the elements in the whole parameter, as rounding noise does.


def row_use(step: StepGraph) -> RowUse:
    """For a step of one parameter. A row may be left out if nothing of it changes, and no sum would miss it."""
    nodes = [node for node in step.nodes() if node.family != SHARED]
    family, idle = step.families[1], dict[Node, Node]()
    for node in nodes:
        if isinstance(node, kinds.Call):
            return RowUse(f"{node.stage} runs through torch, on whole tensors")
        if isinstance(node, kinds.Index) and _ROWS in node.axes and len(node.axes) < len(family.sizes):
            return RowUse("a rule counts the rows")
        if _ROWS in node.axes and not isinstance(node, kinds.Store):
            idle[node] = _without_gradient(node, [idle.get(arg, arg) for arg in node.args])
    stores = [node for node in nodes if isinstance(node, kinds.Store) and _ROWS in node.axes]
    for store in sorted(stores, key=lambda each: isinstance(each.target, kinds.Parameter)):
        if idle.get(store.value) is not store.target:
            entry = family.slots[store.target.position][0] if isinstance(store.target, kinds.StateEntry) else None
            what = f"{entry.name!r} of {entry.stage}" if entry else "the parameter"
            return RowUse(f"{what} may change in rows with no gradient. {_ADVICE}, if it is to leave them alone")
    for node in nodes:
        if isinstance(node, kinds.Reduce) and _ROWS in node.over:
            term = idle.get(node.args[0], node.args[0])
            # Some idle rows always go along, and they give a maximum all that the others would.
            if not (term.equals(0) or (node.combination == "max" and isinstance(term, Constant))):
                return RowUse(f"{_user_of(node, step)} takes in rows with no gradient too")
    return RowUse(None, any(isinstance(node, kinds.Index) and _ROWS in node.axes for node in nodes))


def _without_gradient(node: Node, args: list[Node]) -> Node:
    """What `node` comes to in such a row. Zero times anything counts as zero: else the dense step would write NaN."""
    graph = node.graph
    zero = graph.constant(0, torch.float32 if node.dtype in NARROW else node.dtype)
    match node:
        case kinds.Gradient():
            return zero
        case kinds.Reduce() | kinds.BlockReduce():
            return zero if args[0].equals(0) else node
        case kinds.Cast():
            is_round_trip = isinstance(args[0], kinds.Cast) and args[0].args[0].dtype == node.dtype in NARROW
            return args[0].args[0] if is_round_trip else args[0].to(node.dtype)
        case kinds.Elementwise(op=Op.WHERE):
            return zero if args[1].equals(0) and args[2].equals(0) else graph.where(*args)
        case kinds.Elementwise(op=Op.COPY):
            return args[0]
        case kinds.Elementwise(op=op) if all(isinstance(arg, Constant) for arg in args):
            return graph.apply(op, *args)
        case kinds.Elementwise(op=op):
            if (op is Op.MUL and args[1].equals(0)) or (op in (Op.MUL, Op.DIV) and args[0].equals(0)):
                return zero
            return args[0] if op in (Op.ADD, Op.SUB) and args[1].equals(0) else graph.apply(op, *args)
    return node


def _user_of(reduction: Node, step: StepGraph) -> str:
    users = [write.target for write in step.writes if reduction in reachable([write])]
    metrics = [each.name.replace("{}", step.members[0].name) for each in users if isinstance(each, kinds.Metric)]
    return f"the metric {metrics[0]!r}" if len(metrics) == len(users) else "a sum or a maximum over the tensor"
