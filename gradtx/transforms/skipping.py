"""Guards that skip a whole step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradtx.core import (
    Entries,
    Hyperparameter,
    Output,
    Transform,
    each_tensor,
    factory,
    map_stages,
    once,
    safe_sqrt,
    stage,
    within,
)
from gradtx.core.limits import MOST_WINDOW, check_count, check_limit
from gradtx.core.messages import brief
from gradtx.core.numerics import widen
from gradtx.core.rules import names


@each_tensor(totals={"total_grad_norm": "norm"})
def measure_grad_norm(state: Entries, grad: Tensor, param: Tensor) -> Output:
    return Output(values={"total_grad_norm": grad})


@once(gate="skip")
def guard_finite_norm(state: Entries, *, total_grad_norm: Tensor) -> Output:
    return Output(open=total_grad_norm.isfinite())


@factory
def skip_nonfinite() -> Transform:
    """Skip a step that has a NaN or an infinite gradient.

    >>> tx, p = gx.skip_nonfinite(), torch.ones(2)
    >>> gx.metrics(tx(tx.init(p), p * torch.nan, p)[1])["skipped"]
    tensor(1.)
    """
    return stage("skip_nonfinite", measure_grad_norm, guard_finite_norm)


@factory
def skip_on_spike(
    window: int = 128,
    sigma: Hyperparameter = 6.0,
    watch: Iterable[str] = ("loss", "grad_norm"),
    holdout: int = 0,
    *,
    measure_norm: bool = True,
) -> Transform:
    """Skip a step on which a watched value lies over `sigma` standard deviations above its recent mean.

    No finite value is skipped until the history, with the current value, has `max(2, window // 2)` entries. A
    non-finite value is always skipped and never stored. With `holdout=0` this is OLMo-core's rule.

    Args:
        window: How many earlier values make the history.
        sigma: The limit, in unbiased standard deviations.
        watch: Names of step inputs. "grad_norm" is measured here, unless the step is given one.
        holdout: Keep up to this many skipped values in each `window` out of the history. A burst of spikes then cannot
            raise the mean and so pass as normal. Further values do enter, so that training goes on after a lasting
            change in the loss.
        measure_norm: If false, "grad_norm" is watched only on the steps that are given one.

    >>> tx, p = gx.skip_on_spike(4, watch=["loss"]), torch.ones(2)
    >>> state = tx.init(p)
    >>> for loss in (1.0, 1.1, 0.9, 9.0):
    ...     _, state = tx(state, p, p, loss=loss)
    >>> gx.metrics(state)["skipped"]
    tensor(1.)
    """
    check_count("window", window, 2, MOST_WINDOW)
    check_count("holdout", holdout, 0)
    if holdout > window:
        raise ValueError(f"holdout must be at most window ({window}), or skips might never end, but is {holdout}.")
    watched = names(watch)
    if not watched or not all(isinstance(name, str) and name.isidentifier() for name in watched):
        raise ValueError(f'watch must name at least one input, such as "loss" or "grad_norm", but is {brief(watch)}.')
    check_limit("window, times the number of watched values,", window * len(watched), 10 * MOST_WINDOW)
    measures = measure_norm and "grad_norm" in watched

    def init(zero: Tensor) -> Entries:
        state = {"step": zero.long(), "run_length": zero.long(), "skips": zero.new_zeros(window)}
        for name in watched:
            state |= {f"{name}_history": zero.new_zeros(window), f"{name}_count": zero.long()}
        return state

    def decide(state: Entries, *, sigma: Tensor, **values: Tensor) -> Output:
        if measures:
            values = {"grad_norm": values["total_grad_norm"], **values}
        # The history is float32, and a value must not look like a spike beside its own rounded copy.
        current = {name: values[name].float() for name in watched if name in values}
        skip = torch.zeros_like(state["step"], dtype=torch.bool)
        metrics = {}
        for name, value in current.items():
            z_score = _z_score(value, state[f"{name}_history"], state[f"{name}_count"], window)
            skip = skip | ~value.isfinite() | (z_score > sigma)
            metrics[f"{name}_z_score"] = z_score.clamp(-_LARGEST, _LARGEST)
        held_out = skip & (state["skips"].sum() < holdout)
        run_length = torch.where(skip, state["run_length"] + 1, 0)
        skips = _push(state["skips"], state["step"], skip.float(), window)
        new = {"step": state["step"] + 1, "run_length": run_length, "skips": skips}
        for name, value in current.items():
            history, count = state[f"{name}_history"], state[f"{name}_count"]
            enters = value.isfinite() & ~held_out
            new[f"{name}_history"] = torch.where(enters, _push(history, count, value, window), history)
            new[f"{name}_count"] = count + enters
        return Output(state=new, open=~skip, values={**metrics, "skipped_in_a_row": run_length})

    rule = once(
        gate="skip",
        inputs=[name for name in watched if name != "grad_norm"] + ["total_grad_norm"] * measures,
        optional_inputs=[name for name in watched if name == "grad_norm"],
        metrics=[*(f"{name}_z_score" for name in watched), "skipped_in_a_row"],
        hint='To do without it, use watch=("grad_norm",).',
    )(decide)
    rules = [measure_grad_norm, rule] if measures else [rule]
    guard = stage("skip_on_spike", *rules, init_shared=init, sigma=within(sigma, "[0, inf]"))
    return map_stages(guard, lambda own: own.replace(refit=_in_another_window))


_LARGEST = torch.finfo(torch.float32).max


def _z_score(value: Tensor, history: Tensor, count: Tensor, window: int) -> Tensor:
    """How far `value` lies above the mean of a ring buffer's first `count` entries; 0 during the warm-up."""
    size = widen(count.clamp(min=2, max=window))
    is_filled = torch.arange(window, device=history.device) < count
    mean = torch.where(is_filled, widen(history), 0.0).sum() / size
    variance = torch.where(is_filled, widen(history) - mean, 0.0).square().sum() / (size - 1)
    is_warm = count >= _warm_up(window)
    return torch.where(is_warm, (widen(value) - mean) / safe_sqrt(variance), 0.0)


def _warm_up(window: int) -> int:
    """A standard deviation needs two earlier values, however short the window."""
    return max(2, window // 2 - 1)


def _in_another_window(saved: Entries, fresh: Entries) -> Entries:
    """The latest values. They are repeated where a guard that was warm would otherwise be blind for a while."""
    window, step = len(fresh["skips"]), int(saved["step"])
    skips = _latest(saved["skips"], step, window)
    places = torch.arange(step - len(skips), step, device=skips.device) % window
    carried = {"skips": skips.new_zeros(window).index_copy(0, places, skips)}
    for name in (key.removesuffix("_history") for key in fresh if key.endswith("_history") and key in saved):
        history, count = saved[f"{name}_history"], saved[f"{name}_count"]
        values = _latest(history, int(count), window)
        if count >= _warm_up(len(history)):
            values = values.repeat(-(-_warm_up(window) // len(values)))
        carried[f"{name}_history"] = torch.nn.functional.pad(values, (0, window - len(values)))
        carried[f"{name}_count"] = torch.tensor(len(values))
    return carried


def _latest(ring: Tensor, count: int, most: int) -> Tensor:
    """Oldest first."""
    return ring[torch.arange(count - min(count, len(ring), most), count, device=ring.device) % len(ring)]


def _push(ring: Tensor, count: Tensor, value: Tensor, window: int) -> Tensor:
    return torch.where(torch.arange(window, device=ring.device) == count % window, value, ring)
