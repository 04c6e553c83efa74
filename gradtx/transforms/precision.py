"""Training in 16 bits: compensated updates, and state that is stored in bfloat16."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gradtx.core import Entries, Output, Transform, each_tensor, factory, per_tensor
from gradtx.core.numerics import element_index
from gradtx.core.rules import Rule
from gradtx.core.stages import Initializer, Item, Partition, Stage

_COUNT = "rounding_step"


@factory
def kahan(*, state_dtype: torch.dtype | None = None) -> Transform:
    """Carry to the next step whatever rounding to a 16-bit parameter would lose. It goes last in a chain.

    Other parameters pass through and get no state.
    """

    def init(param: Tensor, *, stored_dtype: torch.dtype) -> Entries:
        return {"compensation": torch.zeros_like(param)} if stored_dtype.itemsize == 2 else {}

    @each_tensor(final=True)
    def update(state: Entries, grad: Tensor, param: Tensor, *, stored_dtype: torch.dtype) -> Output:
        if not state:
            return Output()
        wanted = grad + state["compensation"]
        rounded = (param + wanted).to(stored_dtype)
        if torch.compiler.is_compiling():
            # Inductor drops a cast down and up again, and a pair of views too, unless something works on the bits.
            bits = rounded.view(torch.int16)
            rounded = ((bits & 0x7FFF) | (bits & -0x8000)).view(stored_dtype)
        applied = rounded.to(param.dtype) - param
        return Output(applied, {"compensation": wanted - applied})

    return with_state_dtype(per_tensor("kahan", update, init), state_dtype)


@factory
def with_state_dtype(transform: Transform, state_dtype: torch.dtype | None) -> Transform:
    """Store the parameter-shaped state of `transform` in bfloat16. Its rules still see float32.

    Rounding to nearest would freeze a moment whose steps are under half a unit, so rounding is stochastic. The
    noise is a function of a count in the state and of the element's position, so a resume is exact.
    `None` and `torch.float32` change nothing.
    """
    if state_dtype in (None, torch.float32):
        return transform
    if state_dtype != torch.bfloat16:
        raise ValueError(f"state_dtype must be None, torch.float32 or torch.bfloat16, but is {state_dtype}.")
    return Transform(tuple(map(_narrow_item, transform._items)))


def _narrow_item(item: Item) -> Item:
    if isinstance(item, Partition):
        branches = {label: tuple(map(_narrow_item, branch)) for label, branch in item.branches.items()}
        return dataclasses.replace(item, branches=branches)
    return item if item.init is None or item.state_dtype else _narrow_stage(item, item.init)


def _narrow_stage(stage: Stage, init_wide: Initializer) -> Stage:
    def init(param: Tensor, *, stored_dtype: torch.dtype) -> Entries:
        entries = init_wide(param, stored_dtype=stored_dtype)
        narrowed = {
            name: entry.bfloat16()
            for name, entry in entries.items()
            if entry.shape == param.shape and entry.is_floating_point() and name not in stage.unmasked
        }
        return entries | narrowed | ({_COUNT: param.new_zeros((), dtype=torch.int64)} if narrowed else {})

    return dataclasses.replace(
        stage,
        init=Initializer(init),
        rules=tuple(_narrow_rule(rule) if rule.per_tensor else rule for rule in stage.rules),
        eval_weights=stage.eval_weights and _narrow_rule(stage.eval_weights),
        unmasked=(*stage.unmasked, _COUNT),
        state_dtype=torch.bfloat16,
    )


def _narrow_rule(rule: Rule) -> Rule:
    def function(state: Entries, tensor: Tensor, *more: Tensor, **keywords: Any) -> Any:
        narrow = [name for name, entry in state.items() if entry.dtype == torch.bfloat16]
        wide = {
            name: each.to(tensor.dtype) if name in narrow else each for name, each in state.items() if name != _COUNT
        }
        returned = rule.function(wide, tensor, *more, **keywords)
        output = Output(*returned) if isinstance(returned, tuple) else returned
        if not isinstance(output, Output) or not output.state or not narrow:
            return returned
        rounded = {
            name: _round_stochastically(output.state[name], state[_COUNT], salt)
            for salt, name in enumerate(narrow)
            if name in output.state
        }
        return dataclasses.replace(output, state={**output.state, **rounded, _COUNT: state[_COUNT] + 1})

    return dataclasses.replace(rule, function=function)


def _round_stochastically(value: Tensor, count: Tensor, salt: int) -> Tensor:
    """Add 16 bits of noise to the bits that bfloat16 drops, and drop them."""
    value = value.float()
    mixed = (element_index(value).int() + 1) * 0x2C9277B5
    start = ((mixed ^ (mixed >> 15)) * 0x5F356495) >> 16
    # Each element's noise advances by the golden ratio, so its errors cancel far sooner than independent ones.
    noise = (start + ((count * 40503 + salt * 27145) & 0xFFFF).int()) & 0xFFFF
    # Noise could carry the largest numbers to infinity, and a NaN to anything.
    noise = torch.where(value.abs() < torch.finfo(torch.bfloat16).max, noise, 0)
    return ((value.view(torch.int32) + noise) >> 16).short().view(torch.bfloat16)
