"""Whatever the shapes, most lanes of a launch have an element, and no program works long alone."""

import math

import pytest
import torch

import gradtx as gx
from benchmarks.cases import CASES
from gradtx.compiler.codegen import triton_fold
from gradtx.compiler.codegen.printing import tile_grid
from gradtx.compiler.runtime.tiling import Tiling, loop_extents
from tests.support.planning import planned
from tests.support.runs import Run, full_stack

MODELS = {
    **{name: CASES[name].shapes for name in ("gpt2", "1000x4k", "ragged", "resnet50", "lora8", "lora16")},
    "LoRA of rank 32 and 64": [(32, 4096), (4096, 32), (64, 4096), (4096, 64)] * 8,
    "1 x 1 convolution": [(2048, 2048, 1, 1)],
    "7 x 7 convolutions": [(384, 1, 7, 7), (256, 256, 7, 7)] * 4,
    "1-d and 3-d convolutions": [(512, 512, 3), (512, 1, 31), (128, 128, 3, 3, 3)],
    "axes of size 1": [(1, 500_000), (500_000, 1), (1, 197, 768), (768, 1, 768), (1, 1, 768)],
    "stacked experts": [(64, 1408, 2048)],
    "huge embeddings": [(128_256, 4096), (10_000_000, 64), (1_000_000, 16)],
}
CHAINS = {"full stack": full_stack(), "adafactor": gx.adafactor(), "unitwise clip": gx.adaptive_grad_clip(0.1)}


def launches(backend, workspace):
    """For each launch over elements: its blocks, their lanes, its elements, and the most blocks of one program."""
    for kernel, block, tiles in backend.shares:
        if tiles:
            sizes = loop_extents(kernel, workspace.extents[kernel.family])
            assert all(whole % part == 0 for _, tile in tiles for whole, part in zip(tile, block, strict=True))
            blocks = sum(math.prod(tile_grid(sizes[member], block)) for member, _ in tiles)
            longest = max(math.prod(tile_grid(map(min, sizes[member], tile), block)) for member, tile in tiles)
            yield blocks, blocks * math.prod(block), sum(math.prod(sizes[member]) for member, _ in tiles), longest


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("model", MODELS)
def test_at_least_half_of_the_lanes_are_used(model, chain):
    _, lanes, elements, longest = zip(*launches(*planned(CHAINS[chain], MODELS[model])), strict=True)
    assert sum(elements) >= sum(lanes) / 2
    # No block holds two tensors, so a launch over a few numbers of each, such as a rank's row norms, cannot be full.
    assert all(used >= taken / 2 for taken, used in zip(lanes, elements, strict=True) if used >= 2**16)
    assert max(longest) <= 384


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("model", MODELS)
def test_no_fold_is_deep(model, chain):
    backend, workspace = planned(CHAINS[chain], MODELS[model])
    tiling = Tiling(workspace, backend.shares)
    jobs = [job for each in workspace.plan.rounds for _, _, job in tiling.fold_jobs(each, backend.fold_width)]
    turns = [job.depth * min(w for w in triton_fold._WIDTHS if w >= job.end - job.first) / 1024 for job in jobs]
    assert max(turns, default=0) <= 128


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts the interpreter's stores")
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("shape", [(40, 50), (30, 7, 7), (3000,)], ids=str)
def test_the_count_of_blocks_is_what_the_kernels_run(monkeypatch, shape):
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    monkeypatch.setenv("GRADTX_BACKEND", "triton")
    run, masks, store = Run(gx.adafactor(), torch.ones(shape)).train([0]), [], builder.create_masked_store

    def counted(pointers, values, mask, *args):
        if 0 <= int(pointers.data.flat[0]) - run.p.data_ptr() < run.p.nbytes:
            masks.append(mask.data)
        return store(pointers, values, mask, *args)

    monkeypatch.setattr(builder, "create_masked_store", counted)
    run.train([1])
    counts = len(masks), sum(mask.size for mask in masks), sum(int(mask.sum()) for mask in masks)
    assert counts[2] == run.p.numel()
    assert counts in [each[:3] for each in launches(*planned(gx.adafactor(), [shape]))]
