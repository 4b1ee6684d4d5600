"""Times Triton's candidate tiles, and the paths on both sides of each threshold, on the GPU at hand.

The best tiles go into triton_kernels/tiles.py, and the crossings into mmd_cuda/backends/choice.py.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor
from tqdm import tqdm
from triton.runtime.errors import OutOfResources

from mmd_cuda import get_MMD
from mmd_cuda.backends import choice, gpu, primitives
from mmd_cuda.backends.choice import Path
from mmd_cuda.triton_kernels import tiles
from mmd_cuda.triton_kernels.tiles import Tile

from . import data, timing

CANDIDATES = {  # rows, columns, step, warps, stages
    "streamed": [Tile(r, c, 0, r // 16, s) for r, c, s in itertools.product((64, 128), (32, 64, 128), (2, 3))],
    "make_falls": [Tile(128, 128, step, 8, s) for step, s in itertools.product((32, 64), (2, 3, 4))],
    "contract": [Tile(128, c, step, 8, s) for c, step, s in itertools.product((64, 128), (32, 64), (3, 4))],
}
WIDE_FEATURES = 512
CROSSINGS = [
    *itertools.product((64, 128, 256, 512), (3, 64, 256, 2048)),
    *itertools.product((4096,), (4, 8, 16, 64, 128)),
]
AGREEMENT = 5e-3  # between gradients: a check for a miscompiled tile, not of the contract


def _time(x: Tensor, y: Tensor, expected: Tensor | None = None) -> tuple[float, Tensor]:
    """Milliseconds for forward plus backward, and the gradient of x."""
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()

    def step() -> Tensor:
        return torch.autograd.grad(get_MMD(x, y), (x, y))[0]

    gradient = step().float()
    if expected is not None and not (gradient - expected).norm() <= AGREEMENT * expected.norm():
        raise ArithmeticError("two ways to the same gradient disagree")
    return timing.measure(step, x.device, 0.1).ms, gradient


def sweep_tiles(device: torch.device, rows: int) -> Iterator[str]:
    table = tiles.TABLES.get(gpu.card(device).capability, tiles.COMPACT)
    for key in tqdm(list(table), "tiles", leave=False):
        name, split, width = key
        x, y = data.samples(rows, rows, width or WIDE_FEATURES, device, torch.float32 if split else torch.float16)
        times = {}
        with choice.backend("triton"):
            times[table[key]], expected = _time(x, y)
            for tile in CANDIDATES[name]:
                with mock.patch.dict(table, {key: tile}):
                    try:
                        times[tile] = _time(x, y, expected)[0]
                    except OutOfResources:
                        times[tile] = math.inf
        best = min(times, key=times.__getitem__)
        yield f"{key}: {best},  # {times[best]:.3f} ms; the table's takes {times[table[key]]:.3f} ms"


def sweep_paths(device: torch.device) -> Iterator[str]:
    for n, d in tqdm(CROSSINGS, "paths", leave=False):
        x, y = data.samples(n, n, d, device)
        times, expected = {}, None
        able = {Path.SMALL: 2 * n <= choice.SMALL_ROWS, Path.FEW: d <= choice.FEW_FEATURES, Path.STREAMED: d <= 128}
        for path in (path for path in Path if path not in (Path.LINEAR, Path.BLOCKED) and able.get(path, True)):
            with mock.patch.object(primitives, "choose", lambda task, x, path=path: (path, "")):
                times[path.name.lower()], expected = _time(x, y, expected)
        ranking = ", ".join(f"{name} {times[name]:.3f}" for name in sorted(times, key=times.__getitem__))
        yield f"{n} x {d}: {ranking} ms"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    parser.add_argument("--rows", type=int, default=16384, help="a side, for the tiles")
    parser.add_argument("--only", choices=("tiles", "paths"))
    options, device = parser.parse_args(), torch.device("cuda", 0)
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    sweeps = {"paths": sweep_paths(device), "tiles": sweep_tiles(device, options.rows)}
    for name in [options.only] if options.only else sweeps:
        for line in sweeps[name]:
            print(line, flush=True)


if __name__ == "__main__":
    main()
