"""Builds Triton sources for a GPU that need not exist. It is a process of its own, apart from the interpreter.

Usage: python -m tests.cuda.build_kernels CAPABILITY SOURCES.json RESULTS.json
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

from gradtx.compiler.backends.triton_backend import OPTIONS, jit_function


def build(source, capability):
    target = GPUTarget("cuda", capability, 32)
    built = triton.compile(ASTSource(jit_function(source), {"args": "*i64"}), target=target, options=OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    wide = r"\.global[.\w:]*\.(?:v4\.b32|v2\.b64)"
    return {
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1]),
        "wide_loads": len(re.findall("ld" + wide, built.asm["ptx"])),
        "wide_stores": len(re.findall("st" + wide, built.asm["ptx"])),
    }


if __name__ == "__main__":
    sources = json.loads(Path(sys.argv[2]).read_text())
    Path(sys.argv[3]).write_text(json.dumps([build(source, int(sys.argv[1])) for source in sources]))
