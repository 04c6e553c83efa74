"""Every kernel builds to a real cubin, which needs no GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

import gradtx as gx
from gradtx.compiler.codegen import triton_blocks, triton_fold, triton_printer
from gradtx.compiler.planning.planner import TileKernel
from tests.support.planning import planned
from tests.support.runs import ALL_STATS, full_stack, optimizers
from tests.support.user_rules import FUSABLE, POINTWISE, all_of, in_absmax_blocks, rule

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def kernels(tx, dtype=torch.float32, shapes=((2048, 2048), (2048,))):
    return [(kernel, block) for kernel, block, _ in planned(tx, shapes, dtype)[0].shares]


def built(kernels, capability, folder):
    by_source = {triton_printer.print_kernel(kernel, block, True).source: kernel for kernel, block in kernels}
    by_source[triton_fold.FOLD] = None
    (folder / "sources").write_text(json.dumps(list(by_source)))
    command = [
        sys.executable,
        "-m",
        "tests.support.build_kernels",
        str(capability),
        folder / "sources",
        folder / "results",
    ]
    subprocess.run(command, check=True, timeout=900, env=os.environ | {"TRITON_INTERPRET": "0"})
    return list(zip(by_source.values(), json.loads((folder / "results").read_text()), strict=True))


@pytest.mark.parametrize(
    ("capability", "dtype", "names"),
    [
        (90, torch.bfloat16, ["adamw", "adamw_bf16_state", "adafactor", "muon"]),
        (90, torch.float32, ["stable_adamw", "lion"]),
        (80, torch.float16, ["sgd", "schedule_free"]),
    ],
    ids=str,
)
def test_optimizers_build_with_wide_accesses_and_no_spills(tmp_path, capability, dtype, names):
    first = full_stack() if capability == 80 else gx.chain(gx.record("grad", ALL_STATS), gx.adamw())
    every = [kernel for tx in (first, *map(optimizers().get, names)) for kernel in kernels(tx, dtype)]
    results = built(every, capability, tmp_path)
    assert len(results) > 8
    for kernel, result in results:
        assert result["stack"] == 0
        if isinstance(kernel, TileKernel):
            for key, nodes in (
                ("wide_loads", kernel.body.loads),
                ("wide_stores", [node for node, _ in kernel.body.stores]),
            ):
                elements = triton_blocks.lanes(kernel) // triton_blocks.THREADS  # Of one thread.
                sizes = [elements * node.dtype.itemsize for node in nodes if node.axes == kernel.loop.axes]
                assert result[key] >= sum(size for size in sizes if size >= 8)


def test_streaming_kernels_have_few_registers_and_no_barrier_in_their_loops(tmp_path):
    every = (
        kernels(full_stack()) + kernels(full_stack(), torch.bfloat16) + kernels(gx.adamw(state_dtype=torch.bfloat16))
    )
    results = [result for kernel, result in built(every, 90, tmp_path) if isinstance(kernel, TileKernel)]
    assert len(results) >= 5
    # With 128 registers, four blocks share a multiprocessor.
    assert all(result["registers"] <= 128 and result["barriers_in_loops"] == 0 for result in results), results


def test_kernels_for_short_axes_and_packed_matrices_do_not_spill(tmp_path):
    shapes = [(256, 256, 3, 3), (256, 256, 7, 7), (1024, 256, 1, 1), (16, 8192), (8192, 16), (8192, 64)]
    results = built(kernels(gx.adafactor(), shapes=shapes), 90, tmp_path)
    assert [result["stack"] for _, result in results] == [0] * len(results)


def test_users_rules_and_combinators_build(tmp_path):
    combined = gx.chain(gx.accumulate(2), gx.adaptive_grad_clip(0.1), gx.cautious(gx.sgd(gx.schedules.cosine(0.1, 9))))
    every = kernels(gx.chain(combined, gx.average_weights()), shapes=[(2, 3), ()])
    every += kernels(rule(lambda x, y: sum(function(x, y) for function in POINTWISE.values())), shapes=[(3,)])
    every += kernels(all_of({name: FUSABLE[name] for name in ("apart_axes", "first_axis", "any")}), shapes=[(2, 3, 4)])
    assert len(built(every, 90, tmp_path)) > 10


def narrow_kernels():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.mask_zero_grads(), gx.adamw(state_dtype=torch.int8))
    found = kernels(tx, torch.bfloat16, [(2048, 2048), (2048, 1000), (8192, 16)])
    found += kernels(gx.chain(gx.lion(state_dtype=torch.int8), gx.stochastic_round()), torch.float16, [(2048, 2048)])
    found += kernels(in_absmax_blocks(gx.adamw(), torch.float8_e4m3fn), shapes=[(2048, 2048)])
    found += kernels(gx.adamw(state_dtype=torch.int4), torch.bfloat16, [(2048, 2048), (2048, 1001)])
    return found + kernels(gx.adafactor(beta1=0.9, state_dtype=torch.int8), shapes=[(8, 512, 500)])


def test_8_bit_and_4_bit_kernels_build_with_no_spills(tmp_path):
    with_blocks = [(kernel, block) for kernel, block in narrow_kernels() if block and kernel.body.by_block]
    results = built(with_blocks, 90, tmp_path)
    assert len(results) > 1
    assert [result["stack"] for _, result in results] == [0] * len(results)
