"""Builds Triton sources for a GPU that need not exist. It is a process of its own, apart from the interpreter.

Usage: python -m tests.support.build_kernels CAPABILITY SOURCES.json RESULTS.json
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gradtx.compiler.backends.triton_backend import jit_function, options
from gradtx.core.devices import TritonTarget


def build(source, capability):
    target = GPUTarget("cuda", capability, 32)
    built = triton.compile(
        ASTSource(jit_function(source), {"args": "*i64"}), target=target, options=options(TritonTarget())
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        code = subprocess.check_output(
            [tool, "-sass", cubin.name], text=True, env={"PATH": str(tool.parent)}, stderr=subprocess.STDOUT
        )
    return {
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "barriers_in_loops": barriers_in_loops(code),
        "wide_loads": wide_bytes("ld", built.asm["ptx"]),
        "wide_stores": wide_bytes("st", built.asm["ptx"]),
    }


def wide_bytes(access, ptx):
    """What one thread moves in accesses of 64 or 128 bits."""
    found = re.findall(access + r"\.global[.\w:]*\.v(\d)\.b(32|64)", ptx)
    return sum(int(count) * int(bits) // 8 for count, bits in found)


def barriers_in_loops(code):
    instructions = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)]
    jumps = [(int(found[1], 16), at) for at, text in instructions if (found := re.search(r"BRA.*0x(\w+)", text))]
    return sum(any(start <= at < end for start, end in jumps) for at, text in instructions if "BAR." in text)


if __name__ == "__main__":
    sources = json.loads(Path(sys.argv[2]).read_text())
    Path(sys.argv[3]).write_text(json.dumps([build(source, int(sys.argv[1])) for source in sources]))
