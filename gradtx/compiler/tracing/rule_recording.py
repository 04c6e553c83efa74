"""Records one rule for a whole family, even if the rule looks at the sizes of its tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import optree
import torch

from gradtx.compiler.ir.graph import Unfusable
from gradtx.compiler.ir.nodes import SHARED, Node, PerMember
from gradtx.compiler.tracing.recorder import TracerFault
from gradtx.compiler.tracing.stand_ins import Notes, StandIns
from gradtx.compiler.tracing.torch_calls import arguments_of, fields_of, with_arguments
from gradtx.core.axes import Shape
from gradtx.core.invocation import EntryMismatch, Invocation, MutationError, Result
from gradtx.tensors.parameters import TrackedParam

MakeNumber = Callable[[float, torch.dtype], Node]


class _RuleFailed(Unfusable):
    """On stand-ins. If the fault is real, it shows when the rule runs through torch."""


class Recorded(NamedTuple):
    result: Result
    needs_whole_tensors: bool
    saw_real_sizes: bool


def record_rule(known: StandIns, invocation: Invocation, members: list[TrackedParam]) -> Recorded:
    """Record a rule on the current family's stand-ins, or raise `Unfusable`."""
    sizes, first = known.sizes, None
    for argument in filter(known.knows, optree.tree_leaves(arguments_of(invocation))):
        known.value(argument).is_intermediate = False
    try:
        first = _record(known, invocation, known.graph.constant)
    except Unfusable as error:
        # A rule may fail on the stand-in's sizes, and yet work on the real ones.
        if known.family == SHARED or not (_may_read_sizes(known.notes) or isinstance(error, _RuleFailed)):
            raise
    notes = known.notes
    if first is not None and known.family == SHARED:
        if any(known.value(offer).axes for offer in first.offers.values()):
            raise Unfusable("offers a vector to all tensors")
        return Recorded(first, False, False)
    if first is not None and not _may_read_sizes(notes):
        return Recorded(first, notes.spans_tensor or notes.reads_rank, False)
    result = _record_each_shape(known, invocation, [member.param.shape for member in members])
    counted = known.notes.counts_along
    if counted and any(member.shards and member.shards.mesh_dims(counted) for member in members):
        raise Unfusable("counts positions along an axis that is sharded")
    is_changed = first is None or _outline(known, first) != _outline(known, result)
    needs_whole_tensors = notes.spans_tensor or notes.reads_sizes or notes.reads_rank or bool(counted) or is_changed
    return Recorded(Result(**_resized(known, fields_of(result), sizes)), needs_whole_tensors, True)


def _may_read_sizes(notes: Notes) -> bool:
    return notes.reads_sizes or notes.may_read_sizes


def _record_each_shape(known: StandIns, invocation: Invocation, shapes: list[Shape]) -> Result:
    """If the shapes differ only in the rule's numbers, give each member its own of the numbers that differ."""
    graph, family = known.graph, known.family

    def record(shape: Shape, number: MakeNumber) -> Result:
        return _record(known, with_arguments(invocation, _resized(known, arguments_of(invocation), shape)), number)

    def note(seen: list[float], number: float, dtype: torch.dtype) -> Node:
        """A placeholder that is the same for every shape."""
        seen.append(number)
        return graph.add(PerMember(dtype, family, values=(len(seen),)))

    numbers: dict[Shape, list[float]] = {shape: [] for shape in shapes}
    outlines = set()
    for shape, seen in numbers.items() if len(numbers) > 1 else ():
        outlines.add((_outline(known, record(shape, partial(note, seen))), len(seen)))
        if len(outlines) > 1:
            raise Unfusable("takes different steps for tensors of different sizes")
    by_number = zip(*(numbers[shape] for shape in shapes), strict=True)

    def lift(number: float, dtype: torch.dtype) -> Node:
        values = next(by_number, (number,))
        if len(set(map(repr, values))) == 1:
            return graph.constant(number, dtype)
        return graph.add(PerMember(dtype, family, values=values))

    return record(shapes[0], lift)


def _record(known: StandIns, invocation: Invocation, number: MakeNumber) -> Result:
    known.notes = Notes()

    @contextmanager
    def users_code() -> Iterator[None]:
        known.in_rule, known.number = True, number
        try:
            yield
        finally:
            known.in_rule, known.number = False, known.graph.constant

    try:
        result = invocation.run(users_code)
        # The real tensors might not have sent the rule down the path that it took after an error.
        if known.notes.failure:
            raise known.notes.failure
    except (Unfusable, MutationError, TracerFault):
        raise
    except EntryMismatch as error:
        known.readable(invocation.state[error.entry])  # An opaque entry's stand-in fits nothing.
        raise _RuleFailed(f"cannot be traced ({error})") from error
    except Exception as error:  # The user's function, or the engine's check of its result.
        raise _RuleFailed(f"cannot be traced ({type(error).__name__}: {error})") from error
    finally:
        known.notes.failure = None  # Its traceback would keep the callers' tensors in a cycle.
    replaced = [entry for name, entry in result.state.items() if entry is not invocation.state[name]]
    for tensor in optree.tree_leaves(fields_of(result) | {"state": replaced, "offers": None}):
        known.readable(tensor)
    for offer in result.offers.values():
        known.value(offer)
    return result


def _outline(known: StandIns, result: Result) -> tuple[object, ...]:
    leaves, structure = optree.tree_flatten(fields_of(result))
    return structure, *((value.node, value.dims) for value in map(known.value, leaves))


def _resized(known: StandIns, tree: Any, sizes: Shape) -> Any:
    """The same values, on stand-ins of other sizes."""
    known.sizes = sizes

    def resize(leaf: Any) -> Any:
        if not known.knows(leaf) or known.node(leaf).is_opaque:
            return leaf
        return known.make(known.node(leaf), known.value(leaf).dims)

    return optree.tree_map(resize, tree)
