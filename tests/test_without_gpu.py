"""What compilers and sanitizers can tell of the kernels with no GPU."""

import json
import os
import subprocess
import sys

import pytest

from .no_gpu import fibers

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
INSTRUCTIONS = {90: "wgmma", 100: "tcgen05.mma"}
TENSOR_MEMORY_COLUMNS = 512


def run(module, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=fibers.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def compile_for(capability, *options):
    output = run("tests.no_gpu.compile_triton", capability, *options, PYTHONWARNINGS="error::UserWarning")
    rows = [json.loads(line) for line in output.splitlines()]
    assert {row["kernel"] for row in rows} >= {"streamed", "make_falls", "contract"}
    for row in rows:
        assert row["shared"] <= SHARED_KIB[capability] * 1024, row
        assert row["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, row
        assert not row["recompiles"], row
    return rows


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_tile_fits_its_card_and_uses_its_tensor_cores(capability):
    for row in compile_for(capability):
        assert row["mma"] == [INSTRUCTIONS.get(capability, "mma.sync")], row
        assert row["wide_copies"], row


def test_every_kernel_family_compiles():
    compile_for(90, "--variants")


def test_the_cuda_sources_in_reverse_order_under_sanitizers():
    fibers.build(sanitized=True)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "CUDA_VISIBLE_DEVICES": ""}
    assert "agree" in run("tests.small_cases", "cuda", FIBERS_SANITIZED="1", FIBERS_REVERSED="1", **variables)


def test_the_built_extension_imports_without_a_driver():
    from mmd_cuda import _C

    assert isinstance(_C.probe(0), str)
