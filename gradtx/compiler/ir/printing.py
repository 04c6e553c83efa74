"""The graph as text."""

from gradtx.compiler.ir import nodes as kinds
from gradtx.compiler.ir.nodes import SHARED, Node
from gradtx.compiler.ir.step import StepGraph

_SHOWN = 4  # Of a long list.


def print_graph(step: StepGraph) -> str:
    """The families, and then a line for each node."""
    lines = [describe_family(step, index) for index in range(len(step.families))]
    return "\n".join([*lines, "", *map(describe, step.nodes())])


def describe_family(step: StepGraph, index: int) -> str:
    if index == SHARED:
        return "family 0: what belongs to no parameter"
    family, names = step.families[index], [member.name for member in step.members_of(index)]
    traits = [_dtype(family.dtype), "as vectors" if family.is_flat else f"of rank {len(family.sizes)}"]
    traits += [f"with axis {axis} unrolled {size} times" for axis, size in family.unrolled.items()]
    return f"family {index}: {_some(names)} ({', '.join(traits)})"


def describe(node: Node) -> str:
    """Such as `%7: float32[0, 1] @1 = mul(%5, %6)`: a value along the axes 0 and 1, for each member of family 1."""
    if isinstance(node, kinds.Store):
        return f"store {' <- '.join(map(repr, node.args))}"
    if isinstance(node, kinds.Call):
        return f"{node} @{node.family} = {expression(node)}"
    held = "opaque" if node.is_opaque else _dtype(node.dtype) + (str(list(node.axes)) if node.axes else "")
    return f"{node}: {held} @{node.family} = {expression(node)}"


def expression(node: Node, args: str | None = None) -> str:
    args = ", ".join(map(repr, node.args)) if args is None else args
    match node:
        case kinds.Constant():
            return repr(node.value)
        case kinds.Elementwise():
            return f"{node.op}({args})"
        case kinds.InSlot():
            kind = "state" if isinstance(node, kinds.StateEntry) else "slot"
            return f"{kind} {node.name!r}" + f", for each {'block of ' * node.is_per_block}{node.shared_by}" * bool(
                node.block
            )
        case kinds.BlockReduce():
            return f"{'sum' if node.is_sum else 'max'}({args}) over blocks of {node.size}"
        case kinds.GivenScalar():
            return f"scalar {node.name!r}"
        case kinds.Metric():
            return f"metric {node.name!r}"
        case kinds.HasGradient():
            return "has_gradient"
        case kinds.Index() | kinds.PartOf():
            which = f"outer {node.part.outer}, offset {node.part.offset}, stride {node.part.stride}"
            return f"part({args}, {which})" if args else "index" + f"({which})" * (node.part != kinds.Part())
        case kinds.Count():
            return f"count of {list(node.counted)}"
        case kinds.MemberFact():
            return f"{node.fact} of the member" + f" along {node.axis}" * (node.fact in ("size", "offset"))
        case kinds.PerMember():
            return f"per_member({_some(list(map(repr, node.values)))})"
        case kinds.Reduce():
            return f"{node.combination}({args}) over {list(node.over)}"
        case kinds.Total():
            return f"{node.combination}({args}) over family {node.of_family}"
        case kinds.CallResult():
            return f"result {node.position} of {args}"
        case kinds.Call():
            return f"call {node.stage!r}({args}), because it {node.reason}" if node.stage else f"all_reduce({args})"
    return type(node).__name__.lower() + f"({args})" * bool(args)


def _some(items: list[str]) -> str:
    return ", ".join(items[:_SHOWN]) + f" and {len(items) - _SHOWN:,} more" * (len(items) > _SHOWN)


def _dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
