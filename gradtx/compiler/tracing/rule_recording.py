"""Records one rule for a whole family, even if the rule looks at the sizes of its tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optree
import torch

from gradtx.compiler.ir.graph import SHARED, Node, Unfusable
from gradtx.compiler.tracing.recorder import Recorder
from gradtx.compiler.tracing.torch_calls import Boxed, arguments_of, fields_of, with_arguments
from gradtx.core.invocation import Invocation, Result

Shape = tuple[int, ...]


def record_rule(recorder: Recorder, invocation: Invocation, shapes: list[Shape]) -> Result:
    """Record a rule on the current family's stand-ins. `shapes` are those of the family's members."""
    sizes, is_shared = recorder.sizes, recorder.family == SHARED
    for argument in optree.tree_leaves(arguments_of(invocation)):
        if isinstance(argument, Boxed):
            raise Unfusable("uses state of an odd shape, or a value from a stage that is not fused")
        if recorder.knows(argument):
            recorder.value(argument).is_temporary = False
    try:
        result = _record(recorder, invocation, recorder.graph.constant)
        if is_shared and any(recorder.value(offer).axes for offer in result.offers.values()):
            raise Unfusable("offers a vector to all tensors")
        if is_shared or not recorder.read_sizes:
            return result
    except Exception:
        # A rule that reads sizes may fail on the stand-in's and yet work on the real ones.
        if is_shared or not recorder.read_sizes:
            raise
    return Result(**_resized(recorder, fields_of(_record_each_shape(recorder, invocation, shapes)), sizes))


def _record_each_shape(recorder: Recorder, invocation: Invocation, shapes: list[Shape]) -> Result:
    """If the shapes differ only in the rule's numbers, make a column of each number that differs."""
    graph, family = recorder.graph, recorder.family

    def record(shape: Shape, number: Callable[[float, torch.dtype], Node]) -> Result:
        return _record(
            recorder, with_arguments(invocation, _resized(recorder, arguments_of(invocation), shape)), number
        )

    numbers: dict[Shape, list[float]] = {shape: [] for shape in shapes}
    structures = set()
    for shape, seen in numbers.items():

        def note(number: float, dtype: torch.dtype, seen: list[float] = seen) -> Node:
            seen.append(number)
            return graph.node("column", (), dtype, family, attr=("unknown", len(seen)))

        values = map(recorder.value, optree.tree_leaves(fields_of(record(shape, note))))
        structures.add((len(seen), *((value.node, value.labels) for value in values)))
        if len(structures) > 1:
            raise Unfusable("takes different steps for tensors of different sizes")
    columns = zip(*(numbers[shape] for shape in shapes), strict=True)

    def lift(number: float, dtype: torch.dtype) -> Node:
        column = next(columns)
        if len(set(map(repr, column))) == 1:
            return graph.constant(number, dtype)
        return graph.node("column", (), dtype, family, attr=column)

    return record(shapes[0], lift)


def _record(recorder: Recorder, invocation: Invocation, number: Callable[[float, torch.dtype], Node]) -> Result:
    def function(*args: Any, **keywords: Any) -> Any:
        recorder.in_rule, recorder.number = True, number
        try:
            return invocation.rule.function(*args, **keywords)
        finally:
            recorder.in_rule, recorder.number = False, recorder.graph.constant

    return dataclasses.replace(invocation, rule=dataclasses.replace(invocation.rule, function=function)).run()


def _resized(recorder: Recorder, tree: Any, sizes: Shape) -> Any:
    """The same values, on stand-ins of other sizes."""
    recorder.sizes = sizes

    def resize(leaf: Any) -> Any:
        return (
            recorder.stand_in(recorder.value(leaf).node, recorder.value(leaf).labels) if recorder.knows(leaf) else leaf
        )

    return optree.tree_map(resize, tree)
