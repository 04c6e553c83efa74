"""The list of scalars that an optimizer's step takes, and where each hyperparameter stands in it.

It has a row for each param group, then a row for the rules that run once, and then the inputs. A group takes one branch
of a partition, so all branches use the same places of a row. That is what lets equal branches share their kernels.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradtx.core.hyperparameters import PlacedHyperparameter, Scalar
from gradtx.core.numerics import wide_scalar
from gradtx.core.placing import PlacedStage, Steps, stages_in

HyperparameterValues = dict[str, tuple[Tensor, ...]]  # By full name.


class Row:
    def __init__(self) -> None:
        self.width = 0
        self.positions: dict[str, range] = {}  # By full name.

    def add(self, hyperparameters: Iterable[PlacedHyperparameter], start: int) -> int:
        for each in hyperparameters:
            self.positions[each.full_name] = range(start, start + each.spec.width)
            start += each.spec.width
        self.width = max(self.width, start)
        return start

    def values(
        self, hyperparameters: Iterable[PlacedHyperparameter], scalars: Sequence[Scalar], device: torch.device
    ) -> HyperparameterValues:
        """The scalars of these hyperparameters, from a row's scalars."""
        return {
            each.full_name: tuple(wide_scalar(scalars[position], device) for position in self.positions[each.full_name])
            for each in hyperparameters
        }

    def put(self, scalars: list[Scalar], hyperparameter: PlacedHyperparameter, values: Sequence[Scalar]) -> None:
        positions = self.positions[hyperparameter.full_name]
        scalars[positions.start : positions.stop] = values


def group_row(steps: Steps) -> Row:
    row = Row()

    def add(steps: Steps, start: int) -> int:
        for step in steps:
            if isinstance(step, PlacedStage):
                start = row.add(step.hyperparameters.values(), start)
            else:
                start = max(add(branch, start) for branch in step.branches.values())
        return start

    add(steps, 0)
    return row


def shared_row(steps: Steps) -> Row:
    row = Row()
    row.add((each for placed in stages_in(steps) for each in placed.hyperparameters.values() if each.is_shared), 0)
    return row
