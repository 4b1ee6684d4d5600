"""Compiles the Triton kernels for GPUs that are not there, and prints what each would need, one JSON row a kernel.

python -m tests.no_gpu.compile_triton 90 [--variants]
"""

import argparse
import json
import re
import subprocess
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mmd_cuda.backends.primitives import sweep_task
from mmd_cuda.problem import Kind, Spec
from mmd_cuda.profiles import DEFAULT_SCALES, Family, Profile
from mmd_cuda.triton_kernels.launch import launcher

LADDER = Profile(Family.GAUSSIAN, DEFAULT_SCALES, (1.0,) * 5)
BOTH = (True, True)
LAUNCHES = []
# features, split, gradient, profile, and the kind if it is no sweep
TABLE = [(d, split, BOTH, LADDER) for d in (64, 128, 256) for split in (True, False)]
TABLE += [(256, True, BOTH, LADDER, kind) for kind in (Kind.MATRIX, Kind.PULLBACK)]
VARIANTS = [
    (256, True, (False, False), Profile(Family.POLYNOMIAL, parameters=(3.0, 0.0, 1.0))),
    (16, True, (True, False), Profile(Family.ENERGY)),
    (32, True, (False, False), LADDER),
    (32, False, BOTH, Profile(Family.RATIONAL_QUADRATIC, parameters=(2.0,))),
    (16, True, (False, False), Profile(Family.MATERN_5_2, (1.0,) * 9, (1.0,) * 9, moment=True)),
    (256, True, (False, False), Profile(Family.MATERN_3_2)),
    (256, False, (False, True), Profile(Family.LAPLACE)),
]


def record(*arguments):
    LAUNCHES.append([value for value in arguments if isinstance(value, int | str | torch.Tensor | None)])


def absent_card(capability):
    """A driver that compiles for the card, and records each launch in place of making it."""
    utils = SimpleNamespace(
        load_binary=lambda name, *_: (name, name, 0, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 30},
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 7,
        launcher_cls=lambda *_: record,
        utils=utils,
    )
    return mock.patch.object(triton.runtime.driver, "_active", driver)


def compiled(capability, d, split, gradient, profile, kind=Kind.SWEEP, sizes=(300, 200)):
    """The distinct kernels that one task needs. Launching them past the dispatch must change nothing."""
    kernels, run = {}, triton.JITFunction.run

    def always_dispatch(*arguments, **options):
        kernel = run(*arguments, **options)
        kernels[kernel.hash] = kernel

    task = sweep_task(Spec(profile), torch.float32, *sizes, d, gradient)._replace(kind=kind)
    launch = launcher(task, d > 128, split, capability).launch
    arguments = (1, torch.empty(16, dtype=torch.uint8), sizes[0], 1, None if kind == Kind.SWEEP else torch.empty(sizes))
    LAUNCHES.clear()
    with absent_card(capability):
        with mock.patch.object(triton.JITFunction, "run", always_dispatch):
            launch(*arguments)
        expected = LAUNCHES * 3
        launch(*arguments)
        launch(*arguments)
    assert expected
    assert expected == LAUNCHES
    return kernels


def resources(kernel):
    cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "registers": registers,
        "spilled": spilled,
        "mma": sorted(set(re.findall(r"\b(mma\.sync|wgmma|tcgen05\.mma)\b", ptx))),
        "wide_copies": bool(re.search(r"cp\.async\.cg.*(0x10|16)", ptx)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("--variants", action="store_true", help="other kernels and gradients, in place of the table")
    options = parser.parse_args()
    for case in VARIANTS if options.variants else TABLE:
        kernels = compiled(options.capability, *case)
        resized = compiled(options.capability, *case, sizes=(16384, 1))
        for kernel in kernels.values():
            row = {"d": case[0], "split": case[1], **resources(kernel), "recompiles": resized.keys() != kernels.keys()}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
