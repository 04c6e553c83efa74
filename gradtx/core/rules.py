"""Rules: the functions that a stage is made of, with what each declares about itself."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from torch import Tensor

from gradtx.core.limits import MOST_NAMES, check_count, check_limit
from gradtx.core.messages import brief
from gradtx.core.totals import PARTS

Entries: TypeAlias = dict[str, Tensor]
Function: TypeAlias = Callable[..., Any]


@dataclass
class Output:
    """A rule's result, if it has more to return than `(update, state)`. An omitted field changes nothing.

    Attributes:
        update: The tensor's new update.
        state: The state entries that change.
        values: The offers, totals and metrics that the rule declared, by name.
        open: For a gate, a boolean tensor that is true where the later rules may act.
        inputs: From a `once` rule, step inputs that replace the caller's for the later rules.
    """

    update: Tensor | None = None
    state: Entries = field(default_factory=dict)
    values: Entries = field(default_factory=dict)
    open: Tensor | None = None
    inputs: Entries = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    """A function of a stage, with what it declares about itself. `each_tensor` and `once` make one.

    Attributes:
        function: The user's function. A wrapper may replace it by one that takes and returns the same.
        per_tensor: Whether it runs on each tensor, rather than once a step.
    """

    function: Function
    per_tensor: bool
    required: tuple[str, ...]
    optional: tuple[str, ...]
    takes_any: bool
    offers: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    totals: Mapping[str, str] = field(default_factory=dict)
    gate: str | None = None
    always: bool = False
    final: bool = False
    hint: str = ""
    every: int = 1
    start: int = 0
    in_buckets: bool = False
    batch_dims: bool = False
    basis: str | None = None  # Also "project" and "restore", around a subspace. See `subspaces.py`.
    maxima: tuple[str, ...] = ()

    @property
    def is_periodic(self) -> bool:
        return self.every > 1 or self.start > 0

    def __post_init__(self) -> None:
        declared = (self.required, self.optional, self.offers, self.metrics, self.totals)
        check_limit(f"The number of names that {self!r} declares", max(map(len, declared)), MOST_NAMES)

    def takes(self, keyword: str) -> bool:
        return self.takes_any or keyword in self.required or keyword in self.optional

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def each_tensor(
    *,
    offers: Iterable[str] = (),
    totals: Mapping[str, str] | None = None,
    metrics: Iterable[str] = (),
    gate: Literal["elements", "tensor"] | None = None,
    always: bool = False,
    final: bool = False,
    every: int = 1,
    start: int = 0,
    in_buckets: bool = False,
    batch_dims: bool = False,
    basis: Literal["enter", "leave"] | None = None,
    maxima: Iterable[str] = (),
) -> Callable[[Function], Rule]:
    """Decorate a rule `(state, grad, param, **keywords)` that runs on each tensor and returns an `Output`.

    Args:
        offers: Values that later rules get, for the same tensor, by naming them as keywords.
        totals: Values that are reduced over all elements of all tensors and ranks, and then offered. Each
            name maps to "sum", "mean", "norm", "rms", "max" or "min".
        metrics: Values to report. One that is not a total is a scalar for each tensor, and is named
            `<name>/<parameter>`, or by putting the parameter in place of a `{}` in its name.
        gate: Whether `Output.open` gates single "elements" or the whole "tensor".
        always: Run the rule also for a tensor with no gradient, which then gets zeros, and update its state also where
            elements are masked.
        final: The rule relies on seeing the update that is applied to the weights. A later rule that changes the update
            is then an error, unless it is final too.
        every: Run only on steps `start`, `start + every` and so on, counted from 0. On the others the update and the
            state pass unchanged, and metrics and totals are 0. A step that is skipped, or that `accumulate` holds
            back, does not count. A parameter with no gradient on such a step has the rule run at its next gradient.
            Only rules with the same timing may take its offers.
        start: See `every`.
        in_buckets: If the rule runs through torch, each bucket of tensors may be written before the next is computed.
            That bounds the memory, but an error in a later bucket leaves half a step.
        batch_dims: The rule treats each matrix in the last two dimensions alone. So it may get a slice of the other
            dimensions, or one more in front.
        basis: "enter" if the rule rotates the update into another basis, and "leave" if it rotates it back. A mask on
            the elements does not apply to the rules in between.
        maxima: Inputs with a tensor for each parameter, of which ranks and calls of `observe` take the maximum. Of all
            other inputs they take the mean.
    """
    check_count("every", every, 1)
    check_count("start", start, 0)
    _check_choice("basis", basis, (None, "enter", "leave"))
    if (every > 1 or start) and (gate or final or basis):
        raise ValueError(
            "A rule with every= or start= must leave the other steps alone: it takes no gate, final or basis."
        )
    _check_choice("gate", gate, (None, "elements", "tensor"))
    for name, kind in (totals or {}).items():
        _check_choice(f"The total {name!r}", kind, tuple(PARTS))

    def declare(function: Function) -> Rule:
        keywords = signature_keywords(function, ("state", "grad", "param"))
        rule = Rule(function, True, *keywords, names(offers), names(metrics), dict(totals or {}), gate, always, final)
        if unknown := [name for name in names(maxima) if not rule.takes(name)]:
            raise ValueError(f"maxima names {brief(unknown)}, but {rule!r} takes no such keyword.")
        running = {"every": every, "start": start, "in_buckets": in_buckets, "batch_dims": batch_dims}
        return replace(rule, **running, basis=basis, maxima=names(maxima))  # type: ignore[arg-type]

    return declare


def once(
    *,
    offers: Iterable[str] = (),
    metrics: Iterable[str] = (),
    gate: Literal["skip", "wait"] | None = None,
    inputs: Iterable[str] = (),
    optional_inputs: Iterable[str] = (),
    hint: str = "",
) -> Callable[[Function], Rule]:
    """Decorate a rule `(state, **keywords)` that runs once a step, on the stage's shared state.

    Args:
        offers: Values that later rules get by naming them as keywords.
        metrics: Scalars to report.
        gate: `Output.open` gates the whole step. A closed "skip" gate counts as `skipped`; a "wait" gate does not.
        inputs: Required step inputs beyond those in the signature, for a function that takes `**keywords`.
        optional_inputs: Like `inputs`, but a step may leave them out.
        hint: Advice for the error that a missing input raises.
    """
    _check_choice("gate", gate, (None, "skip", "wait"))

    def declare(function: Function) -> Rule:
        required, optional, takes_any = signature_keywords(function, ("state",))
        required, optional = required + names(inputs), optional + names(optional_inputs)
        return Rule(function, False, required, optional, takes_any, names(offers), names(metrics), gate=gate, hint=hint)

    return declare


def names(given: Iterable[str]) -> tuple[str, ...]:
    """A tuple of distinct names. A bare string is one name, not its letters."""
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))


def signature_keywords(
    function: Function, positional: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """The required and the optional arguments that follow `positional`, and whether any keyword is accepted."""
    if not callable(function):
        raise TypeError(f"Expected a function that takes ({', '.join(positional)}), but got {brief(function)}.")
    signature = inspect.signature(function)
    try:
        bound = signature.bind_partial(*positional).arguments
    except TypeError:
        name = getattr(function, "__name__", function)
        raise TypeError(f"{name} must take ({', '.join(positional)}), but takes {signature}.") from None
    rest = [each for each in signature.parameters.values() if each.name not in bound]
    named = [each for each in rest if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return (
        tuple(each.name for each in named if each.default is each.empty),
        tuple(each.name for each in named if each.default is not each.empty),
        any(each.kind is each.VAR_KEYWORD for each in rest),
    )


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {brief(value)}.")
