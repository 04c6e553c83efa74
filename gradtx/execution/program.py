"""What the two ways to run a step have in common: the interpreter, and a plan on a back end."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from torch import Tensor

from gradtx.core.hyperparameters import Scalar
from gradtx.tensors.parameters import StepTensors

Level = Literal["graph", "plan", "loops", "source"]


class Program(Protocol):
    """One chain's step, for one parameter set and one list of inputs. It holds no tensor of the user's."""

    def prepare(self, tensors: StepTensors, scalars: Sequence[Scalar]) -> AbstractContextManager[Callable[[], Tensor]]:
        """Do all that can fail on bad input, and change nothing. Give a function that writes and returns the metrics.

        `scalars` are laid out as `core/scalars.py` says.
        """

    def why_not_captured(self, tensors: StepTensors) -> str | None:
        """Why a CUDA graph cannot capture the step. It completes "because ..."."""

    def metric_positions(self) -> dict[str, int]:
        """Where each metric stands in the returned tensor. Its last element is a zero."""

    def explain(self, earlier_collectives: int) -> str:
        """Describe the step in words. Its count of collectives includes those that its caller makes before it."""

    def show(self, level: Level) -> str:
        """Print one level of the compiler's work."""
