"""Searches for an example that breaks a law, and reports the smallest one."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor

import gradtx as gx
from gradtx.core import progress
from gradtx.core.messages import brief, nearest
from gradtx.core.placing import Route
from gradtx.core.rules import names
from gradtx.core.tree import PyTree
from gradtx.testing.example import Example
from gradtx.testing.laws import LAWS, snapshot, train
from gradtx.testing.long_run import routes
from gradtx.testing.seeding import without_constants_from_source
from gradtx.testing.strategies import RANKS, examples, param_trees

# Overflow is no fault under these laws, which only compare bits or shapes.
_FOR_EXTREME_VALUES = ("no_mutation", "deterministic", "structure", "state_layout", "gates", "resume")


class LawViolation(AssertionError):
    """A transform broke a law.

    Attributes:
        law: The law's name.
        example: The smallest example that was found to break it.
    """

    def __init__(self, law: str, example: Example, message: str) -> None:
        super().__init__(message)
        self.law, self.example = law, example


def check_transform(
    tx: gx.Transform,
    *,
    only: Iterable[str] | None = None,
    waive: Iterable[str] = (),
    params: st.SearchStrategy[PyTree] | None = None,
    example: Example | None = None,
    max_examples: int = 20,
    tensor_inputs: Mapping[str, Callable[[Tensor], Tensor | None]] | None = None,
) -> None:
    """Check that a transform obeys the `LAWS`, and raise `LawViolation` if not. The search is seeded.

    Args:
        tx: Any transform. Inputs that it requires, such as `loss`, are made up.
        only: Names of the laws to check. The default is all.
        waive: Names of laws to leave out. "compiled" takes "fused" with it, since both need kernels.
        params: A strategy for the parameters. The default is `param_trees` of every rank that `tx.init` accepts.
        example: Check this example alone.
        max_examples: For each law. "compiled" and "fused" get a quarter, since each may build kernels.
            "narrow_state" makes one long run for each branch of the chain, which takes some seconds.
        tensor_inputs: The inputs that have a tensor for each parameter. Each function gets normal numbers in a
            parameter's shape, and gives its tensor or None, as in `{"hessian": torch.square}`. An input that has a
            default is left out on every second step.
    """
    chosen, waived = names(LAWS if only is None else only), names(waive)
    if only is None and "compiled" in waived:
        waived += ("fused",)
    for name in (*chosen, *waived):
        if name not in LAWS:
            raise ValueError(f"There is no law {brief(name)}. {nearest(name, LAWS)}")
    if not set(chosen) - set(waived):
        raise ValueError("only and waive leave no law to check.")
    for name in (name for name in tensor_inputs or () if name not in tx._resolved.inputs):
        raise ValueError(f"tensor_inputs has {brief(name)}, which no stage takes. {nearest(name, tx._resolved.inputs)}")
    if params is None and example is None:
        params = param_trees(ranks=_accepted_ranks(tx))
    laws = [name for name in chosen if name not in waived]
    with progress.showing("checking laws") as relabel:
        for number, name in enumerate(laws, 1):
            relabel(f"checking law {number} of {len(laws)}, {name}")
            _search(
                name,
                _once_for_each_route(tx) if name == "narrow_state" else partial(LAWS[name], tx),
                st.just(example)
                if example
                else examples(params, extreme=name in _FOR_EXTREME_VALUES, tensor_inputs=tensor_inputs).map(
                    partial(_with_gaps, tx)
                ),
                max(1, max_examples // 4) if name in ("compiled", "fused") else max_examples,
                f"{brief(tx)} breaks the law {name!r}. {LAWS[name].__doc__}",
                f"check_transform(tx, only=[{name!r}], example=example)",
            )


def check_matches_optimizer(
    tx: gx.Transform,
    make_optimizer: Callable[[list[Tensor]], torch.optim.Optimizer],
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    compile: bool = False,
    params: st.SearchStrategy[PyTree] | None = None,
    example: Example | None = None,
    max_examples: int = 20,
) -> None:
    """Check that a chain moves parameters as a `torch.optim.Optimizer` does, and raise `LawViolation` if not.

    Args:
        tx: The chain.
        make_optimizer: Builds the other optimizer from a list of parameters.
        rtol: As in `torch.testing.assert_close`.
        atol: As in `torch.testing.assert_close`.
        compile: Whether to compile the chain.
        params: A strategy for the parameters. The default draws float32 ones.
        example: Check this example alone.
        max_examples: How many to try.

    >>> from gradtx.testing import check_matches_optimizer
    >>> check_matches_optimizer(gx.sgd(0.1, 0.9), lambda params: torch.optim.SGD(params, 0.1, 0.9))
    """

    def compare(example: Example) -> None:
        expected = example.parameters()
        # gradtx ignores an empty tensor, and some optimizers fail on one.
        nonempty = [param for param in expected.values() if param.numel()]
        if nonempty:
            other = make_optimizer(nonempty)
            for index in range(len(example.grads)):
                example.set_grads(expected, index)
                other.step()
            torch.testing.assert_close(snapshot(train(tx, example, compile))["params"], expected, rtol=rtol, atol=atol)

    if params is None and example is None:
        params = param_trees(dtypes=[torch.float32], ranks=_accepted_ranks(tx))
    strategy, call = (
        st.just(example) if example else examples(params),
        "check_matches_optimizer(tx, make_optimizer, example=example)",
    )
    with progress.showing("comparing with the optimizer"):
        _search("matches_optimizer", compare, strategy, max_examples, f"{brief(tx)} differs from the optimizer.", call)


def _with_gaps(tx: gx.Transform, example: Example) -> Example:
    for inputs in example.inputs[1::2]:
        for name in [name for name in inputs if not tx._resolved.inputs[name]]:
            del inputs[name]
    return example


def _once_for_each_route(tx: gx.Transform) -> Callable[[Example], None]:
    """The long run takes seconds, and of an example it uses only the branches that the parameters take."""
    passed: set[Route] = set()
    failed: dict[frozenset[Route], Exception] = {}

    def check(example: Example) -> None:
        taken = frozenset(routes(tx, example.params))
        if taken not in failed and not taken <= passed:
            try:
                LAWS["narrow_state"](tx, example)
                passed.update(taken)
            except Exception as error:
                failed[taken] = error
        if taken in failed:
            raise failed[taken]

    return check


def _accepted_ranks(tx: gx.Transform) -> list[int]:
    ranks, refusal = [], None
    for rank in RANKS:
        try:
            tx.init({"a": torch.ones([2] * rank)})
            ranks.append(rank)
        except (ValueError, IndexError) as error:
            refusal = error
    if not ranks:
        raise ValueError(f"init takes none of the usual parameters, so pass params=param_trees(names=...). {refusal}")
    return ranks


def _search(
    law: str,
    check: Callable[[Example], None],
    strategy: st.SearchStrategy[Example],
    count: int,
    headline: str,
    call: str,
) -> None:
    failures: list[tuple[Example, Exception]] = []

    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def holds(example: Example) -> None:
        try:
            check(example)
        except Exception as error:
            failures.append((example, error))
            raise

    try:
        with without_constants_from_source():
            holds()
    except Exception:
        if not failures:
            raise
    # hypothesis replays the smallest failure last. One that does not repeat still counts.
    if failures:
        example, error = failures[-1]
        raise LawViolation(
            law, example, f"{headline}\n\n{error}\n\nTo reproduce it:\n\nexample = {example!r}\n{call}\n"
        ) from error
