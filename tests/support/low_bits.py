"""Compares kernels with eager code where a last bit can tip a code."""

import torch

from tests.support.runs import Run, assert_close, random_tree


def assert_agrees_with_eager(tx, shapes, dtype=torch.float32, device="cpu"):
    params = {name: param.to(device) for name, param in random_tree(0, dtype, shapes).items()}
    runs = [Run(tx, params, compile) for compile in (True, False)]
    for seed in (1, 2, 3):
        grads = {name: grad.relu() for name, grad in random_tree(seed, dtype, shapes).items()}
        next(iter(grads.values()))[:3] = 0
        for run in runs:
            run.step(grads if seed < 3 else {})
    assert_close(*(run.opt.float32_weights() for run in runs), atol=1e-3 if dtype.itemsize == 2 else 1e-4)
    for got, expected in zip(*(run.opt.state.values() for run in runs), strict=True):
        for key in (key for key, entry in got.items() if entry.dtype == torch.int8 and key != "low_bits"):
            assert (got[key] != expected[key]).float().mean() < 1e-3
            assert_close(got[f"{key}_scale"], expected[f"{key}_scale"], atol=0)
    return runs[0].opt.explain()
