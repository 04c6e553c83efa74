"""The simplifier keeps every bit: each rewrite alone, and all of them on the bodies of real chains."""

import math

import pytest
import torch

import gradtx as gx
from gradtx.compiler.ir import nodes, rewrites
from gradtx.compiler.ir.graph import Graph
from gradtx.compiler.ir.operations import OPERATIONS, Op
from gradtx.compiler.planning.bodies import body_of
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.scheduling.simplifying import simplified
from gradtx.compiler.scheduling.versions import versions_of
from gradtx.compiler.tracing.arithmetic import maximum, minimum
from tests.support.operations import special_values
from tests.support.planning import planned
from tests.support.runs import full_stack

F32, BF16, I32 = torch.float32, torch.bfloat16, torch.int32
COUNT = 64 * 2000


def extremes(dtype, seed):
    """Special values, their neighbours, and random bits, in a random order."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(COUNT, generator=generator) < 0.7
    special = special_values(dtype)
    if dtype.is_floating_point:
        powers = torch.tensor([2.0**127, -(2.0**127), 2.0**-20, -(2.0**-20)]).to(dtype)
        special = torch.cat([special, powers, special.nextafter(torch.zeros_like(special))])
    picked = special[torch.randint(len(special), (COUNT,), generator=generator)]
    anything = torch.randint(256, (COUNT * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)
    return torch.where(torch.rand(COUNT, generator=generator) < 0.8, picked, anything)


def results(body, loaded):
    """By target, with one torch operation for each node. A store that was dropped leaves its target as it is."""
    values = dict(loaded)
    for node, args in body.computed:
        given = [values[arg] for arg in args]
        match node:
            case nodes.Constant():
                values[node] = torch.full((COUNT,), node.value, dtype=node.dtype)
            case nodes.Elementwise():
                values[node] = OPERATIONS[node.op].torch(*given)
            case nodes.Cast():
                values[node] = given[0].to(node.dtype)
            case nodes.Bitcast():
                values[node] = given[0].view(node.dtype)
            case nodes.Index():
                values[node] = (torch.arange(COUNT) * 123_456_789).to(node.dtype)
            case nodes.BlockReduce():
                blocks = given[0].view(-1, node.size)
                values[node] = (blocks.sum(1) if node.is_sum else blocks.amax(1)).repeat_interleave(node.size)
    return loaded | {target: values[value].to(target.dtype) for target, value in (*body.stores, *body.reductions)}


def assert_same_results(body, simpler, loaded):
    expected, got = results(body, loaded), results(simpler, loaded)
    for target, _ in (*body.stores, *body.reductions):
        a, b = expected[target], got[target]
        same = (a == b) & (a.signbit() == b.signbit()) | (a.isnan() & b.isnan()) if a.is_floating_point() else a == b
        assert same.all(), (target, [each[~same][:3] for each in (*loaded.values(), a, b)])


def stepped(p, update):
    return (p.to(F32) + update).to(BF16)


def nearest(p, step):
    return step.eq(0).select(p.to(F32), (p.to(F32) + step).to(BF16).to(F32))


def at_random(p, step, noise):
    bits = (p.graph.bitcast(p.to(F32) + step, I32) + noise).apply(Op.SHR, 16)
    return p.graph.bitcast(bits.to(torch.int16), BF16).to(F32)


def index(x):
    return x.graph.add(nodes.Index(torch.int64, 1, (0,)))


# The dtypes of an example's operands, and its formula.
EXAMPLES = {
    "constant_last": [((F32,), lambda x: x.like(2) + x), ((I32,), lambda x: x.like(7).eq(x))],
    "without_effect": [
        ((F32,), lambda x: x + -0.0),
        ((F32,), lambda x: x - 0.0),
        ((I32,), lambda x: x.apply(Op.SHR, 0) ^ 0),
        ((F32,), lambda x: x.graph.spread(x, 1, (0,))),
    ],
    "negation": [((F32,), lambda x: -x), ((I32,), lambda x: -x * -1), ((F32, F32), lambda x, y: -x + y)],
    "joined_constants": [
        ((I32,), lambda x: x + (2**31 - 1) + 5),
        ((torch.int8,), lambda x: x - -128),
        ((torch.int64,), lambda x: x.like(5) - (x + 2**62)),
    ],
    "division_by_a_power_of_two": [((F32,), lambda x: x / -(2.0**99)), ((torch.float64,), lambda x: x / 0.25)],
    "bound": [
        ((F32,), lambda x: maximum(x, x.like(1e-40))),
        ((F32,), lambda x: minimum(x, x.like(-math.inf))),
        ((I32, I32), minimum),
    ],
    "high_bits": [((I32,), lambda x: x.apply(Op.SHR, 16) & 0xFFFF), ((I32,), lambda x: x.apply(Op.SHR, 31) & 1)],
    "narrow_index": [((I32,), lambda x: index(x).to(I32))],
    "round_trip": [((BF16,), lambda x: x.to(F32).to(BF16)), ((torch.float16,), lambda x: x.to(F32).to(x.dtype))],
    "masked_update": [((BF16, F32, torch.bool), lambda p, update, mask: stepped(p, mask.select(update, -0.0)))],
    "round_once": [
        ((BF16, F32), lambda p, step: stepped(p, nearest(p, step) - p.to(F32))),
        ((BF16, F32, I32), lambda p, step, n: stepped(p, at_random(p, step, n.apply(Op.SHR_ZEROS, 16)) - p.to(F32))),
    ],
}
# Each looks like an example, but the rewrite would change some of its bits.
NEAR_MISSES = [
    ((F32,), lambda x: x + 0.0),
    ((F32,), lambda x: x - -0.0),
    ((F32,), lambda x: x + 1 + 2**24),
    ((F32,), lambda x: x / 3),
    ((F32,), lambda x: x / 2.0**-140),
    ((F32,), lambda x: maximum(x, x.like(0))),
    ((F32, F32), lambda x, y: (x < y).select(y, x)),
    ((I32,), lambda x: x.apply(Op.SHR, 16) & 0x1FFFF),
    ((F32,), lambda x: x.to(BF16).to(F32)),
    ((BF16,), lambda x: x.to(torch.float16)),
    ((BF16, F32, torch.bool), lambda p, update, mask: stepped(p, mask.select(update, 0.0))),
    ((BF16, BF16), lambda p, other: stepped(p, other.to(F32) - p.to(F32))),
    ((BF16, F32, I32), lambda p, step, noise: stepped(p, at_random(p, step, noise) - p.to(F32))),
]


def example(dtypes, formula):
    graph = Graph()
    operands = [graph.add(nodes.InSlot(dtype, 1, (0,), position=at, name="")) for at, dtype in enumerate(dtypes)]
    result = formula(*operands)
    loaded = {node: extremes(node.dtype, node.position) for node in operands}
    return body_of([(result, result)], [], (0,)), loaded


def test_every_rewrite_has_examples():
    assert {each.__name__ for each in rewrites.REWRITES} == set(EXAMPLES)


@pytest.mark.parametrize(("name", "number"), [(name, at) for name, own in EXAMPLES.items() for at in range(len(own))])
def test_rewrite_applies_and_keeps_every_bit(name, number):
    body, loaded = example(*EXAMPLES[name][number])
    made = []

    def watched(node):
        made.append(getattr(rewrites, name)(node))
        return made[-1]

    assert_same_results(body, simplified(body, {}, [watched]), loaded)
    assert any(made)
    assert_same_results(body, simplified(body), loaded)


@pytest.mark.parametrize("number", range(len(NEAR_MISSES)))
def test_what_only_looks_like_an_example_keeps_every_bit(number):
    body, loaded = example(*NEAR_MISSES[number])
    assert_same_results(body, simplified(body), loaded)


def test_a_rewrite_that_loses_the_sign_of_zero_is_caught():
    body, loaded = example(*NEAR_MISSES[0])
    wrong = simplified(body, {}, [lambda node: node.args[0] if node.applies(Op.ADD) else None])
    with pytest.raises(AssertionError):
        assert_same_results(body, wrong, loaded)


CHAINS = {
    "full stack": full_stack(),
    "int8": gx.chain(gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), gx.adamw(state_dtype=torch.int8)),
    "stochastic": gx.chain(gx.lion(state_dtype=BF16), gx.stochastic_round()),
    "periodic": gx.chain(gx.accumulate(2), gx.lookahead(gx.radam(), 3)),
}


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_each_version_of_a_chain_gives_the_bits_of_the_whole_body(name, dtype):
    kernels = [
        each for each in planned(CHAINS[name], [(256, 256)], dtype)[1].plan.kernels if isinstance(each, TileKernel)
    ]
    for body in (kernel.body for kernel in kernels):
        loaded = {node: extremes(node.dtype, node.id) for node in body.loads}
        for version in versions_of(body):
            gates = {gate: torch.full((COUNT,), version.known.get(gate, True)) for gate in body.gates}
            assert_same_results(body, version.body, loaded | gates)
