"""Stages that report statistics and change nothing."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from gradtx.core import Entries, Output, Rule, Transform, each_tensor, factory, per_tensor, rules, totals, watch
from gradtx.core.messages import brief
from gradtx.core.rules import Function


class _Stat(NamedTuple):
    total: str
    of_magnitudes: bool
    nests: bool  # Whether the total of the tensors' own results is the total of their elements.


_STATS = {
    "norm": _Stat("norm", of_magnitudes=False, nests=True),
    "l1": _Stat("sum", of_magnitudes=True, nests=True),
    "rms": _Stat("rms", of_magnitudes=False, nests=False),
    "avg": _Stat("mean", of_magnitudes=False, nests=False),
    "min": _Stat("min", of_magnitudes=True, nests=True),
    "max": _Stat("max", of_magnitudes=True, nests=True),
}


class _Recorder:
    def __init__(self, prefixes: tuple[str, ...], stats: Iterable[str], totals_only: bool) -> None:
        self.prefixes, self.stats, self.totals_only = prefixes, rules.names(stats), totals_only
        if not self.stats or not set(self.stats) <= set(_STATS):
            raise ValueError(f"stats must be some of {list(_STATS)}, but is {brief(stats)}.")
        if not prefixes or not all(isinstance(prefix, str) and prefix and "{}" not in prefix for prefix in prefixes):
            raise ValueError(f"A metric's prefix must be a non-empty name with no braces, but got {brief(prefixes)}.")

    def rule(self, function: Function, always: bool) -> Rule:
        pairs = [(prefix, stat) for prefix in self.prefixes for stat in self.stats]
        kinds = {f"{prefix}.{stat}": _STATS[stat].total for prefix, stat in pairs}
        own = [] if self.totals_only else [f"{prefix}/{{}}.{stat}" for prefix, stat in pairs]
        return each_tensor(totals=kinds, metrics=[*kinds, *own], always=always)(function)

    def measure(self, tensors: Entries) -> Output:
        values = {}
        for prefix, tensor in tensors.items():
            for name in self.stats:
                stat = _STATS[name]
                elements = values[f"{prefix}.{name}"] = tensor.abs() if stat.of_magnitudes else tensor
                if not self.totals_only:
                    own = totals.finish(stat.total, totals.measure(stat.total, elements))
                    values[f"{prefix}/{{}}.{name}"] = own
                    values[f"{prefix}.{name}"] = own if stat.nests else elements
        return Output(values=values)


@factory
def record(prefix: str, stats: Iterable[str] = ("norm",), *, totals_only: bool = False) -> Transform:
    """Report statistics of the updates at this point of the chain. If it comes first, those are the gradients.

    The metrics are `<prefix>/<parameter>.<stat>` for each tensor, and `<prefix>.<stat>` for the whole model.

    The stats are "norm", "l1", "rms", "avg" (signed), and "min" and "max" (of absolute values).
    With `totals_only`, only the whole model's are reported.

    >>> tx, params = gx.record("grad"), {"w": torch.zeros(2)}
    >>> _, state = tx(tx.init(params), {"w": torch.tensor([3.0, 4.0])}, params)
    >>> gx.metrics(state)["grad/w.norm"]
    tensor(5.)
    """
    recorder = _Recorder((prefix,), stats, totals_only)

    def measure(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return recorder.measure({prefix: grad})

    return per_tensor("record", recorder.rule(measure, always=False))


@factory
def record_params(stats: Iterable[str] = ("norm",), *, totals_only: bool = False) -> Transform:
    """Report the parameters as they stood before the step, under the prefix `param`.

    >>> tx, p = gx.record_params(), torch.tensor([3.0, -4.0])
    >>> gx.metrics(tx(tx.init(p), p, p)[1])["param.norm"]
    tensor(5.)
    """
    recorder = _Recorder(("param",), stats, totals_only)

    def measure(state: Entries, grad: Tensor, param: Tensor) -> Output:
        return recorder.measure({"param": param})

    return per_tensor("record_params", recorder.rule(measure, always=True))


@factory
def record_state(
    tx: Transform, names: Iterable[str], stats: Iterable[str] = ("norm",), *, totals_only: bool = False
) -> Transform:
    """Run `tx`, and report its state entries `names` as they stood before the step, each under its own name.

    >>> tx, p = gx.record_state(gx.trace(), ["momentum_buffer"]), torch.tensor([3.0, -4.0])
    >>> _, state = tx(tx.init(p), p, p)
    >>> gx.metrics(tx(state, p, p)[1])["momentum_buffer.norm"]
    tensor(5.)
    """
    entries = rules.names(names)
    recorder = _Recorder(entries, stats, totals_only)

    def measure(state: Entries, grad: Tensor, param: Tensor, *, next_state: Entries) -> Output:
        return recorder.measure({name: entry.to(param.dtype) for name, entry in next_state.items()})

    return watch(per_tensor("record_state", recorder.rule(measure, always=True)), tx, entries)
