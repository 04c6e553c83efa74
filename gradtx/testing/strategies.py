"""Hypothesis strategies for parameters, gradients and chains."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch
from hypothesis import strategies as st
from torch import Tensor

import gradtx as gx
from gradtx.core.tree import Flattened, PyTree
from gradtx.testing.example import Example

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
RANKS = (1, 2, 0, 3, 4)

# Simple choices come first, which is where hypothesis shrinks to.
_SIZES = (2, 1, 3, 5, 0)
_LAST_SIZES = (*_SIZES, 8, 17, 33)
_SCALES = (1.0, 1e-3, 30.0)
_EXTREME_SCALES = (1e-20, 1e20, 1e-42, 1e38)
_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "reversed": lambda x: x.permute(*reversed(range(x.ndim))).contiguous().permute(*reversed(range(x.ndim))),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@st.composite
def _tensors(draw: st.DrawFn, shape: Sequence[int], dtype: torch.dtype, scales: Sequence[float]) -> Tensor:
    generator = torch.Generator().manual_seed(draw(st.integers(0, 255)))
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * draw(st.sampled_from(scales))
    is_zero = torch.rand(shape, generator=generator) < draw(st.sampled_from([0.0, 0.4, 1.0]))
    largest = torch.finfo(dtype).max
    values = values.masked_fill(is_zero, 0).clamp(-largest, largest).to(dtype)
    return _LAYOUTS[draw(st.sampled_from(list(_LAYOUTS)))](values) if shape else values


@st.composite
def param_trees(
    draw: st.DrawFn,
    *,
    dtypes: Sequence[torch.dtype] = DTYPES,
    ranks: Sequence[int] = RANKS,
    names: Sequence[str] | None = None,
) -> PyTree:
    """Nested trees of a few small tensors: scalar, empty, ragged, transposed, strided, misaligned and all zero ones.

    Args:
        draw: Supplied by hypothesis.
        dtypes: The dtypes to choose from.
        ranks: The numbers of dimensions to choose from.
        names: Gives a flat dict with just these keys, as `partition` needs.
    """
    tensors = []
    for _ in range(len(names) if names else draw(st.integers(1, 3))):
        rank = draw(st.sampled_from(ranks))
        shape = [draw(st.sampled_from(_LAST_SIZES if axis == rank - 1 else _SIZES)) for axis in range(rank)]
        tensors.append(draw(_tensors(shape, draw(st.sampled_from(dtypes)), _SCALES)))
    if not names and draw(st.booleans()):
        return {"a": tensors[0], "layers": [{"weight": tensor} for tensor in tensors[1:]]}
    return dict(zip(names or "abc", tensors, strict=False))


@st.composite
def grad_sequences(draw: st.DrawFn, params: PyTree, *, max_steps: int = 5, extreme: bool = False) -> list[PyTree]:
    """Finite gradients for one or more steps, with zeros, `None` and layouts unlike the parameters'.

    With `extreme`, some are near the smallest or the largest numbers of their dtype.
    """
    scales = _SCALES + _EXTREME_SCALES * extreme

    def gradient(param: Any) -> Tensor | None:
        return None if draw(st.integers(0, 7)) == 7 else draw(_tensors(param.shape, param.dtype, scales))

    return [optree.tree_map(gradient, params) for _ in range(draw(st.integers(1, max_steps)))]


@st.composite
def examples(
    draw: st.DrawFn,
    params: st.SearchStrategy[PyTree] | None = None,
    *,
    extreme: bool = False,
    tensor_inputs: Mapping[str, Callable[[Tensor], Tensor | None]] | None = None,
) -> Example:
    """Parameters from `params`, or else from `param_trees()`, with a sequence of gradients.

    `tensor_inputs` is as in `check_transform`.
    """
    tree = draw(param_trees() if params is None else params)
    example = Example(tree, draw(grad_sequences(tree, extreme=extreme)))
    if tensor_inputs:
        generator, named = torch.Generator().manual_seed(draw(st.integers(0, 1000))), Flattened(tree).tensors

        def drawn(make: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
            made = {
                name: make(torch.randn(each.shape, generator=generator).to(each.dtype)) for name, each in named.items()
            }
            return {name: each for name, each in made.items() if each is not None}

        example.inputs = [{name: drawn(make) for name, make in tensor_inputs.items()} for _ in example.grads]
    return example


def rules() -> st.SearchStrategy[gx.Transform]:
    """A strategy for complete optimizers that accept parameters of any shape."""
    lr: st.SearchStrategy[gx.Hyperparameter] = st.sampled_from([0.1, 1e-3, gx.schedules.cosine(0.1, 6, warmup_steps=2)])
    decay = st.sampled_from([0.0, 0.1])
    state_dtype = st.sampled_from([None, None, torch.bfloat16])
    return st.one_of(
        st.builds(gx.sgd, lr, st.sampled_from([0.0, 0.9]), st.booleans(), decay),
        st.builds(gx.adamw, lr, weight_decay=decay, amsgrad=st.booleans(), state_dtype=state_dtype),
        st.builds(gx.stable_adamw, lr, weight_decay=decay, decouple_lr=st.booleans()),
        st.builds(gx.lion, lr, weight_decay=decay, record_cosine=st.booleans(), state_dtype=state_dtype),
        st.builds(gx.adafactor, st.none() | lr, beta1=st.sampled_from([None, 0.9]), weight_decay=decay),
        st.builds(gx.schedule_free_adamw, lr, weight_decay=decay),
    )


@st.composite
def chains(draw: st.DrawFn, *, max_stages: int = 4) -> gx.Transform:
    """Up to `max_stages` guards, clips, masks and records, and then one of `rules()`. A step needs no input."""
    stages = st.sampled_from(
        [
            gx.clip_by_global_norm(1.0),
            gx.mask_zero_grads(),
            gx.skip_nonfinite(),
            gx.skip_on_spike(4, sigma=1.5, watch=("grad_norm",), holdout=1),
            gx.record("grad", stats=("norm", "l1", "rms", "avg", "min", "max")),
            gx.record_params(),
            gx.clip_by_norm_history(1.2),
            gx.clip(0.5),
            gx.clip_by_block_rms(),
            gx.adaptive_grad_clip(0.1),
            gx.scale_by_param_rms(),
        ]
    )
    window = [gx.accumulate(2)] if draw(st.integers(0, 4)) == 4 else []
    return gx.chain(*window, *draw(st.lists(stages, max_size=max_stages)), draw(rules()))
