"""Checks what the planner and the printers take for granted about a graph."""

from collections.abc import Iterator

import torch

from gradtx.compiler.ir import nodes as kinds
from gradtx.compiler.ir.nodes import NARROW, SHARED, Node
from gradtx.compiler.ir.operations import COMPARISONS, OPERATIONS, Op
from gradtx.compiler.ir.printing import describe
from gradtx.compiler.ir.step import StepGraph


class InvalidGraph(RuntimeError):
    """A fault of the compiler's own."""


def verify(step: StepGraph) -> None:
    written = set()
    for node in step.nodes():
        for fault in _faults(node, step):
            raise InvalidGraph(f"gradtx built a node that {fault}: {describe(node)}")
        if isinstance(node, kinds.Store):
            if node.target in written:
                raise InvalidGraph(f"gradtx writes a node twice: {describe(node.target)}")
            written.add(node.target)


def _faults(node: Node, step: StepGraph) -> Iterator[str]:
    family = step.families[node.family]
    if any(arg.graph is not node.graph or arg.id >= node.id for arg in node.args):
        yield "comes before its arguments"
    if list(node.axes) != sorted(set(node.axes) & set(range(len(family.sizes)))):
        yield "has axes that its family lacks, or has them out of order"
    if not isinstance(node, kinds.External) and family.unrolled.keys() & node.axes:
        yield "has an unrolled axis"
    owner = node.of_family if isinstance(node, kinds.Total) else node.family
    if any(arg.family != owner and (arg.family != SHARED or arg.axes) for arg in node.args):
        yield "takes a value of another family"
    if any(arg.is_opaque for arg in node.args) and not (isinstance(node, kinds.Call | kinds.Store) or node.is_opaque):
        yield "computes with an opaque tensor"
    if len(node.args) != _arity(node):
        yield f"should have {_arity(node)} arguments"
        return
    if isinstance(node, kinds.Elementwise | kinds.Cast | kinds.Bitcast) and not node.is_opaque:
        axes = {axis for arg in node.args for axis in arg.axes}
        if not (axes <= set(node.axes) if node.applies(Op.COPY) else axes == set(node.axes)):
            yield "has other axes than its arguments"
    if not _has_right_dtypes(node):
        yield "has the wrong dtypes"
    match node:
        case kinds.Reduce(domain=domain, over=over):
            start = domain.index(over[0]) if over else 0
            if not over or domain[start : start + len(over)] != over or not {*node.args[0].axes} <= {*domain}:
                yield "does not reduce adjacent axes of its argument"
        case kinds.BlockReduce() if family.unrolled or len(node.axes) < len(family.sizes):
            yield "does not reduce along whole rows"
        case kinds.Total() if node.axes or node.args[0].axes or node.family != SHARED:
            yield "is no total of scalars"
        case kinds.Store(target=target, value=value):
            if not isinstance(target.whole, kinds.Parameter | kinds.InSlot | kinds.Metric):
                yield "writes what is only read"
            if not set(value.axes) <= set(target.axes) or value.is_opaque != target.is_opaque:
                yield "writes a value that does not fit"
        case kinds.CallResult(args=(call,), position=position):
            if not isinstance(call, kinds.Call) or position >= len(call.outputs):
                yield "is no result of its call"
        case kinds.GivenScalar(position=position):
            if position >= (step.shared_width if node.family == SHARED else step.group_width):
                yield "lies outside its row of scalars"
        case kinds.PerMember(values=values) if len(values) != len(family.members):
            yield "lacks a value for each member"


def _arity(node: Node) -> int:
    match node:
        case kinds.Elementwise(op=op):
            return OPERATIONS[op].arity
        case kinds.Call(inputs=inputs):
            return len(inputs)
        case kinds.Store():
            return 2
    unary = kinds.Cast | kinds.Bitcast | kinds.BlockReduce | kinds.PartOf | kinds.Reduction | kinds.CallResult
    return int(isinstance(node, unary))


def _has_right_dtypes(node: Node) -> bool:
    dtypes = [arg.dtype for arg in node.args]
    match node:
        case kinds.Elementwise(op=Op.WHERE):
            return dtypes[0] == torch.bool and (node.is_opaque or dtypes[1] == dtypes[2] == node.dtype)
        case kinds.Elementwise(op=op):
            dtype = dtypes[0]
            fits = {
                "floats": dtype.is_floating_point,
                "integers": not dtype.is_floating_point,
                "numbers": dtype != torch.bool,
                "anything": True,
            }[OPERATIONS[op].takes]
            result = torch.bool if op in COMPARISONS else dtype
            return fits and set(dtypes) == {dtype} and node.dtype == result and (dtype not in NARROW or op is Op.COPY)
        case kinds.Cast():
            pair = {node.dtype, dtypes[0]}
            return node.dtype != torch.bool and (torch.float32 in pair or pair.isdisjoint(NARROW))
        case kinds.Bitcast():
            return node.dtype.itemsize == dtypes[0].itemsize
        case kinds.BlockReduce(is_sum=is_sum):
            return node.dtype == dtypes[0] in ((node.graph.wide,) if is_sum else (torch.int32, torch.int64))
        case kinds.Reduction():
            return node.dtype == dtypes[0] == node.graph.wide
        case kinds.Store(target=target, value=value):
            return target.is_opaque or target.dtype == value.dtype
    return True
