"""The parts that wrappers are made of: transforms that change, watch or branch into other transforms."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from gradtx.core.calls import factory
from gradtx.core.messages import brief
from gradtx.core.rules import names
from gradtx.core.stages import Item, Partition, Stage, Watch
from gradtx.core.transform import Transform, chain


@factory
def map_stages(tx: Transform, change: Callable[[Stage], Stage]) -> Transform:
    """Replace each stage of `tx`, inside partitions too, by `change(stage)`.

    >>> tx = gx.map_stages(gx.trace(), lambda stage: stage.replace(name="momentum"))
    >>> list(tx.init(torch.ones(2)))
    ['chain', 'momentum']
    """

    def changed(item: Item) -> Item:
        if isinstance(item, Partition):
            branches = {label: tuple(map(changed, branch)) for label, branch in item.branches.items()}
            return dataclasses.replace(item, branches=branches)
        if not isinstance(stage := change(item), Stage):
            raise TypeError(f"change must return a Stage, such as stage.replace(...), but returned {brief(stage)}.")
        return stage

    return Transform(tuple(map(changed, _items(tx))))


@factory
def watch(watcher: Transform, tx: Transform, entries: Iterable[str]) -> Transform:
    """Run `watcher` and then `tx`, and show the watcher's rules some of the state of `tx` as it stood before the step.

    Args:
        watcher: One stage. Its rules for each tensor take the keyword `next_state`: those of the `entries` that `tx`
            keeps for the tensor, decoded.
        tx: Any transform.
        entries: Names of state entries. One that no parameter has is an error.

    >>> def add(state, grad, param, *, next_state):
    ...     return grad + next_state["momentum_buffer"], state
    >>> tx, p = gx.watch(gx.per_tensor("add", add), gx.trace(0.5), ["momentum_buffer"]), torch.ones(1)
    >>> tx(tx(tx.init(p), p, p)[1], p, p)[0]
    tensor([2.5000])
    """
    stages, watched = _items(watcher), _items(tx)
    if len(stages) != 1 or not isinstance(stages[0], Stage):
        raise ValueError(f"watcher must be one stage, as per_tensor or stage gives, but is {brief(watcher)}.")
    return Transform((dataclasses.replace(stages[0], watch=Watch(names(entries), len(watched))), *watched))


def with_settings(tx: Transform, **settings: object) -> Transform:
    """Note fixed settings on the stages of `tx`, so that they can be compared with those in torch's checkpoints."""
    return map_stages(tx, lambda stage: dataclasses.replace(stage, fixed={**stage.fixed, **settings}))


def branch(
    branches: Mapping[str, Transform], choose: Callable[[str, Tensor], str], must_match: tuple[str, ...]
) -> Transform:
    """A partition in which `choose` gives each parameter's label. Some parameter must take each of `must_match`."""
    return Transform((Partition({label: _items(tx) for label, tx in branches.items()}, choose, must_match),))


def _items(tx: Transform) -> tuple[Item, ...]:
    return (tx if isinstance(tx, Transform) else chain(tx))._items  # `chain` refuses anything else.
