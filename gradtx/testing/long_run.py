"""A long run with float32 state and each narrow one side by side, on the gradients that rounding errors show in."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import optree
import torch
from torch import Tensor

import gradtx as gx
from gradtx.core.placing import Route
from gradtx.core.tree import Flattened, PyTree
from gradtx.testing.example import Example, step_inputs
from gradtx.transforms.precision import CODECS

# Each stretch of the run is judged alone, since an error may fade or build up. Together they take 2,048 steps.
STRETCHES = (32, 96, 384, 1536)
# Each kind of gradient has a quarter of a tensor: a mean, the noise around it, and the span of scales in a block.
KINDS = {
    "noisy": (1.0, 0.3, 1.0),
    "nearly constant": (1.0, 0.01, 1.0),
    "zero-mean": (0.0, 1.0, 1.0),
    "lopsided": (0.0, 1.0, 1e4),
}
SMALLEST = "the smallest lopsided"
_COLUMNS, _SIZE = 64, 1e-2
# For each rank, the least shape that 8-bit and 4-bit state apply to. A matrix serves wherever the chain takes it.
_SHAPES = {2: (64, 64), 1: (65536,), 3: (64, 8, 8), 4: (64, 4, 4, 4)}
_HUGE = 1e12  # A rule that raises its own rate, such as Prodigy, never stops on gradients that ignore the weights.


class Sizes(NamedTuple):
    """Of the updates in one stretch, for the elements with one kind of gradient."""

    typical: float  # The root of the mean square.
    largest: float
    distance: float  # The root of the mean square of their sums.


class Finding(NamedTuple):
    parameter: str
    kind: str
    last_step: int
    sizes: dict[torch.dtype, Sizes]


def routes(tx: gx.Transform, params: PyTree) -> dict[Route, str]:
    """Each route through the partitions that the parameters take, with one that takes it."""
    return {tx._resolved.route(name, param): name for name, param in Flattened(params).tensors.items()}


def long_run(tx: gx.Transform, example: Example) -> Iterator[Finding]:
    """One parameter on each route is enlarged, and gets gradients. All runs see the float32 run's weights.

    An input that the example has in its parameters' shapes is the square of the gradient here.
    """
    params = example.params
    shapes = {name: param.shape for name, param in Flattened(params).tensors.items()}
    given = [(name, key, each) for step in example.inputs for name, own in step.items() for key, each in own.items()]
    like_params = {name for name, _, _ in given} - {name for name, key, each in given if each.shape != shapes[key]}
    weights = {name: param.detach().float() for name, param in Flattened(params).tensors.items()}
    generator, stepped = torch.Generator().manual_seed(0), routes(tx, params)
    for route, name in stepped.items():
        weights[name] = 0.1 * torch.randn(_enlarged(tx, weights, name, route), generator=generator)
    chains = {dtype: gx.with_state_dtype(tx, dtype) for dtype in (torch.float32, *CODECS)}
    states = {dtype: chain.init(weights) for dtype, chain in chains.items()}
    layouts = {dtype: {entry.dtype for entry in _entries(state)} for dtype, state in states.items()}
    # A run in which no entry is narrow would be the float32 run.
    differing = [dtype for dtype in chains if not layouts[dtype] <= {*layouts[torch.float32], torch.int64}]
    chains = {dtype: gx.fuse(chains[dtype], donate=True) for dtype in (torch.float32, *differing)}
    sources = {name: _gradients(weights[name].shape, generator) for name in stepped.values()}
    step = 0
    for length in STRETCHES if differing else ():
        updates: dict[tuple[str, torch.dtype], _Summary] = {
            (name, dtype): _Summary() for name in sources for dtype in chains
        }
        for step in range(step, step + length):  # noqa: B020 (it counts on through the stretches)
            drawn = {name: next(source) for name, source in sources.items()}
            grads = dict.fromkeys(weights) | drawn
            squares = {name: grad.square() for name, grad in drawn.items()} if like_params else {}
            moves, inputs = {}, step_inputs(tx, step) | dict.fromkeys(like_params, squares)
            for dtype, chain in chains.items():
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "fuse runs")
                    moves[dtype], states[dtype] = chain(states[dtype], grads, weights, **inputs)
            for (name, dtype), summary in updates.items():
                summary.add(moves[dtype][name])
            weights = weights | {name: weights[name] + moves[torch.float32][name] for name in sources}
            if is_over := not all(weights[name].abs().max() < _HUGE for name in sources):
                break
        step += 1
        for name in sources:
            sizes = {dtype: updates[name, dtype].by_kind() for dtype in chains}
            yield from (
                Finding(name, kind, step, {dtype: sizes[dtype][kind] for dtype in chains})
                for kind in sizes[torch.float32]
            )
        if is_over:
            return


def _entries(state: PyTree) -> list[Tensor]:
    return optree.tree_leaves(state)


def _enlarged(tx: gx.Transform, weights: dict[str, Tensor], name: str, route: Route) -> tuple[int, ...]:
    own = weights[name]
    for shape in filter(None, [_SHAPES[2], _SHAPES.get(own.ndim)]):
        try:
            if tx._resolved.route(name, candidate := torch.ones(shape)) == route and tx.init(
                weights | {name: candidate}
            ):
                return shape
        except (ValueError, IndexError):  # The chain does not take that shape.
            continue
    return tuple(own.shape)


def _gradients(shape: torch.Size, generator: torch.Generator) -> Iterator[Tensor]:
    positions = torch.arange(math.prod(shape))
    mean, noise, span = torch.tensor(list(KINDS.values()))[_kind_of(positions)].unbind(1)
    scale = _SIZE * span ** -(positions % _COLUMNS / (_COLUMNS - 1))
    # Equal elements would all round alike, and fill their block's range exactly.
    scale = scale * (0.5 + torch.rand(len(scale), generator=generator))
    mean = mean * torch.randn(len(scale), generator=generator).sign()
    while True:
        yield (scale * (mean + noise * torch.randn(len(scale), generator=generator))).view(shape)


def _kind_of(positions: Tensor) -> Tensor:
    return positions * len(KINDS) // max(1, len(positions))


class _Summary:
    def __init__(self) -> None:
        self._count = 0
        self._sum = self._squares = self._largest = torch.zeros((), dtype=torch.float64)

    def add(self, update: Tensor) -> None:
        update = update.flatten().double()
        self._sum, self._squares = self._sum + update, self._squares + update * update
        self._largest, self._count = torch.maximum(self._largest, update.abs()), self._count + 1

    def by_kind(self) -> dict[str, Sizes]:
        """The smallest of the lopsided gradients also count apart, since the largest would hide them."""
        positions = torch.arange(len(self._sum))
        chosen = {kind: _kind_of(positions) == number for number, kind in enumerate(KINDS)}
        chosen[SMALLEST] = chosen["lopsided"] & (positions % _COLUMNS >= _COLUMNS * 3 // 4)
        return {
            kind: Sizes(
                float((self._squares[is_in].mean() / self._count).sqrt()),
                float(self._largest[is_in].max()),
                float(self._sum[is_in].square().mean().sqrt()),
            )
            for kind, is_in in chosen.items()
            if is_in.sum() >= _COLUMNS  # Fewer say nothing.
        }
