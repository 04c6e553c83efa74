"""Whatever goes wrong around the C++ compiler and its cache, the step is right."""

import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import gradtx as gx
from gradtx import toolchain
from gradtx.compiler.ir import operations
from gradtx.execution import inspecting
from tests.support.runs import Run, assert_close

STEP = """
import torch, gradtx as gx
p = torch.ones(3, requires_grad=True)
p.grad = torch.ones(3)
gx.Optimizer([p], gx.adamw(0.1, weight_decay=0), compile=True).step()
torch.testing.assert_close(p, torch.full((3,), 0.9))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADTX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_loaded", {})
    monkeypatch.setattr(inspecting, "NATIVE_FROM", 10**9)
    return tmp_path / "cache"


def step(compile):
    toolchain._loaded.clear()
    run = Run(gx.adamw(0.1, weight_decay=0), torch.ones(3), compile).step(torch.ones(3)).step(torch.ones(3))
    assert_close(run.p, [0.8] * 3)
    return run.opt.explain()


def assert_eager_with_one_warning(cause):
    with pytest.raises(RuntimeError, match=cause):
        step(True)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert "eagerly" in step(None)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        step(False)


def test_warm_cache_builds_nothing(monkeypatch):
    step(True)
    monkeypatch.setattr(subprocess, "run", None)
    assert step(True).startswith("Compiled")


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_truncated_file_is_built_again(cache, kept):
    step(True)
    (library,) = cache.iterdir()
    whole = library.read_bytes()
    library.unlink()
    library.write_bytes(whole[: int(len(whole) * kept)])
    assert step(True).startswith("Compiled")
    assert len(whole) in [path.stat().st_size for path in cache.iterdir()]


def test_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("Permissions do not stop root, but a file in the folder's place does.")
    assert step(True).startswith("Compiled")


def test_missing_compiler(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    assert_eager_with_one_warning(r"no C\+\+ compiler")


@pytest.mark.parametrize("script", ["echo out of order >&2; exit 1", "exit 0"])
def test_failing_compiler(tmp_path, monkeypatch, script):
    (tmp_path / "cxx").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    assert_eager_with_one_warning("out of order" if "echo" in script else "compiler .* failed")


def test_cxx_with_an_unbalanced_quote(monkeypatch):
    monkeypatch.setenv("CXX", '"g++')
    assert_eager_with_one_warning("CXX is .* no command")


def test_compiler_without_openmp_works_and_says_so(tmp_path, monkeypatch):
    script = f'case " $* " in *" -fopenmp "*) exit 1;; esac\nexec {shlex.join(toolchain._find_compiler())} "$@"'
    (tmp_path / "cxx").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    torch.set_num_threads(2)
    with pytest.warns(RuntimeWarning, match="one thread"):
        assert "no OpenMP" in step(True)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_loaded_library_keeps_its_file():
    step(True)
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/library.so" in line]
    assert mapped
    assert not any(line.endswith("(deleted)") for line in mapped)


def test_probe_catches_a_wrong_kernel_and_keeps_it_out_of_the_cache(cache, monkeypatch):
    monkeypatch.setitem(operations.OPERATIONS, "sqrt", operations.OPERATIONS["sqrt"]._replace(cpp="{0}"))
    assert_eager_with_one_warning("disagreed with torch")
    assert not cache.exists()


def test_probe_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    step(True)
    assert torch.equal(torch.get_rng_state(), before)


def test_device_without_a_back_end_runs_eagerly():
    run = Run(gx.adamw(), torch.ones(3, device="meta"), None)
    with pytest.warns(RuntimeWarning, match="no back end for the device 'meta'"):
        run.step(torch.ones(3, device="meta"))


def test_lazy_tensors_run_eagerly():
    pytest.importorskip("torch._lazy.ts_backend").init()
    run = Run(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.1, weight_decay=0)), torch.ones(3, device="lazy"), None)
    with pytest.warns(RuntimeWarning, match="no back end for the device 'lazy'"):
        run.step([1.0] * 3).step([1.0] * 3)
    assert_close(run.p.cpu(), [0.8] * 3)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_processes_that_start_at_once_on_a_cold_cache_all_succeed(cache):
    processes = [subprocess.Popen([sys.executable, "-c", STEP]) for _ in range(4)]
    assert [process.wait(timeout=180) for process in processes] == [0] * 4
    assert {path.suffix for path in cache.iterdir()} == {".so"}


@pytest.mark.parametrize("direction", [0.0, 9e9])
def test_a_root_whose_last_bit_tips_a_rounding_does_not_fail_the_self_test(cache, monkeypatch, direction):
    def root(x, out=None):
        return torch.nextafter(x.double().sqrt().to(x.dtype), torch.full_like(x, direction))

    monkeypatch.setitem(operations.OPERATIONS, "sqrt", operations.OPERATIONS["sqrt"]._replace(torch=root))
    ones = torch.ones(2, dtype=torch.float16)
    assert "Every stage is fused" in Run(gx.schedule_free_adamw(warmup_steps=2), ones, True).step(ones).opt.explain()
