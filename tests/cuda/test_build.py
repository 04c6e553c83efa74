"""Every kernel builds to a real cubin, which needs no GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

import gradtx as gx
from gradtx.compiler.codegen import triton_printer
from gradtx.compiler.planning.planner import TileKernel, plan
from gradtx.compiler.tracing.tracer import trace
from tests.support.runs import ALL_STATS, Run, full_stack, optimizers, random_tree
from tests.support.user_rules import FUSABLE, POINTWISE, all_of, rule

pytestmark = pytest.mark.slow


def kernels(tx, dtype=torch.float32, shapes=None):
    opt = Run(tx, random_tree(0, dtype, shapes or {"w": (2, 3), "b": (3,)})).opt
    parameters, _ = opt._tracker.read(opt._holdings)
    return plan(trace(opt._layout, parameters, parameters.members, opt.inputs, None)).kernels


def built(kernels, capability, folder):
    by_source = {triton_printer.print_kernel(kernel).source: kernel for kernel in kernels} | {triton_printer.FOLD: None}
    (folder / "sources").write_text(json.dumps(list(by_source)))
    command = [
        sys.executable,
        "-m",
        "tests.cuda.build_kernels",
        str(capability),
        folder / "sources",
        folder / "results",
    ]
    subprocess.run(command, check=True, timeout=900, env=os.environ | {"TRITON_INTERPRET": "0"})
    return list(zip(by_source.values(), json.loads((folder / "results").read_text()), strict=True))


@pytest.mark.parametrize("capability", [80, 90])
def test_optimizers_build_with_128_bit_accesses_and_no_spills(tmp_path, capability):
    chains = [full_stack(), gx.chain(gx.record("grad", ALL_STATS), gx.adamw()), *optimizers().values()]
    every = [
        kernel
        for tx in chains
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for kernel in kernels(tx, dtype)
    ]
    results = built(every, capability, tmp_path)
    assert len(results) > 50
    for kernel, result in results:
        assert result["stack"] == 0
        if isinstance(kernel, TileKernel):
            for key, nodes in (
                ("wide_loads", kernel.body.loads),
                ("wide_stores", [node for node, _ in kernel.body.stores]),
            ):
                # A thread's eight elements take one access for each two bytes of an element.
                assert result[key] >= sum(node.dtype.itemsize // 2 for node in nodes if node.axes == kernel.view.axes)


def test_users_rules_and_combinators_build(tmp_path):
    combined = gx.chain(gx.accumulate(2), gx.adaptive_grad_clip(0.1), gx.cautious(gx.sgd(gx.schedules.cosine(0.1, 9))))
    every = kernels(gx.chain(combined, gx.average_weights()), shapes={"w": (2, 3), "gain": ()})
    every += kernels(rule(lambda x, y: sum(function(x, y) for function in POINTWISE.values())), shapes={"b": (3,)})
    every += kernels(
        all_of({name: FUSABLE[name] for name in ("apart_axes", "first_axis", "any")}), shapes={"w": (2, 3, 4)}
    )
    assert len(built(every, 90, tmp_path)) > 10
