"""How kernels are scheduled, and that the loops are right for each width of vector."""

import platform
import re
import shutil

import pytest
import torch

import gradtx as gx
from gradtx.compiler.backends import cpp_backend
from gradtx.compiler.codegen import cpp_printer
from gradtx.compiler.ir.nodes import Cast
from gradtx.compiler.ir.operations import Op
from gradtx.compiler.planning.planner import TileKernel
from gradtx.compiler.scheduling.loops import schedule
from tests.support import grid
from tests.support.operations import DTYPES, check
from tests.support.planning import planned
from tests.support.runs import Run, assert_close, assert_same_bits, exhaustive, full_stack, random_tree

INT8 = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(state_dtype=torch.int8))


def writing_kernel(tx, dtype=torch.float32):
    kernels = planned(tx, [(256, 256)], dtype)[1].plan.kernels
    return [each for each in kernels if isinstance(each, TileKernel) and each.family and each.body.stores][-1]


@pytest.mark.parametrize("tx", [INT8, full_stack(), gx.lookahead(gx.adamw(), 3)], ids=["int8", "full", "periodic"])
def test_no_gate_of_a_whole_tensor_is_left_in_a_loop(tx):
    kernel = writing_kernel(tx, torch.bfloat16)
    assert kernel.body.gates
    assert [nest.body.gates for nest in schedule(kernel)] == [[]] * len(schedule(kernel)) != []


def test_a_skipped_step_has_no_loop():
    (nest,) = schedule(writing_kernel(INT8, torch.bfloat16))
    assert all(nest.version.tests.values())


def test_versions_stay_few_however_many_gates_there_are():
    tx = gx.chain(*(gx.lookahead(gx.trace(), period) for period in range(2, 12)), gx.scale_by_lr(0.1))
    kernel = writing_kernel(tx)
    assert len(kernel.body.gates) >= 10
    assert sum(len(nest.arguments) for nest in schedule(kernel)) <= len(kernel.body.computed) + 128


@pytest.mark.parametrize(
    ("tx", "roundings"),
    [(INT8, 1), (full_stack(), 1), (gx.chain(gx.adamw(), gx.stochastic_round()), 0)],
    ids=["kahan", "masked", "stochastic"],
)
def test_a_weight_is_rounded_once(tx, roundings):
    nest = max(schedule(writing_kernel(tx, torch.bfloat16)), key=lambda nest: len(nest.arguments))
    assert sum(isinstance(node, Cast) and node.dtype == torch.bfloat16 for node in nest.arguments) == roundings


def test_8_bit_kernel_has_literals_and_keeps_little_between_its_loops():
    kernel = writing_kernel(INT8, torch.bfloat16)
    (nest,), source = schedule(kernel), cpp_printer.print_kernel(kernel).source
    assert "<< 2;" in source
    assert "& 31)" not in source
    assert not any(node.applies(Op.WHERE) and args[1] is args[2] for node, args in nest.arguments.items())
    assert sum(len(segment.kept) for segment in nest.segments) <= 10


def test_explain_shows_the_loops():
    opt = Run(INT8, {"w": torch.ones(64, 64)}).opt
    text = opt.explain("loops")
    assert "for each strip of 64" in text
    assert set(re.findall(r"%\d+", text)) <= set(re.findall(r"%\d+", opt.explain("graph")))


@pytest.fixture(params=["-mno-avx512f", exhaustive("-mno-avx2"), exhaustive("clang++")])
def other_vectors(request, monkeypatch):
    """Narrower ones than the processor may have, or another compiler's."""
    if request.param == "clang++":
        monkeypatch.setenv("CXX", shutil.which("clang++") or pytest.skip("needs clang++"))
    elif platform.machine() != "x86_64":
        pytest.skip("The flags are those of x86.")
    else:
        monkeypatch.setattr(cpp_backend, "_X86_FLAGS", f"{cpp_backend._X86_FLAGS} {request.param}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_other_vectors_agree_with_torch_on_special_values(other_vectors, dtype):
    # A sample, since every vector function serves many operations.
    check(grid.cases_of(dtype)[::5], "cpu", "C++", batch=40)


def test_other_vectors_step_rows_that_end_within_a_vector(other_vectors):
    shapes = {"a": (67, 67), "b": (4200, 9), "c": (3,)}
    params = {name: each.bfloat16() for name, each in random_tree(0, shapes=shapes).items()}
    tx = gx.chain(gx.with_state_dtype(gx.trace(), torch.int4), gx.lion(state_dtype=torch.int8))
    assert_same_bits(*(Run(tx, params, compile).train(range(3)).snapshot() for compile in (True, False)))
    params = random_tree(0, shapes=shapes)
    assert_close(*(Run(gx.came(), params, compile).train(range(3)).snapshot() for compile in (True, False)))
