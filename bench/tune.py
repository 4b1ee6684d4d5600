"""Times Triton's candidate tiles, and the paths on both sides of each threshold, on the GPU at hand.

The best tiles go into triton_kernels/tiles.py, and the crossings into mmd_cuda/backends/choice.py.
"""

import argparse
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from tqdm import tqdm
from triton.runtime.errors import OutOfResources

from mmd_cuda import get_MMD
from mmd_cuda.backends import choice, fused, gpu, primitives
from mmd_cuda.backends.choice import Path
from mmd_cuda.triton_kernels import tiles
from mmd_cuda.triton_kernels.tiles import Key, Tile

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


class Trial(NamedTuple):
    """`get_MMD` on one path, with one entry of the table of tiles replaced."""

    device: torch.device
    rows: int
    features: int
    dtype: torch.dtype
    path: Path
    entry: tuple[tuple[Key, Tile], ...] = ()


def _table(device: torch.device) -> tiles.Table:
    return tiles.TABLES.get(gpu.card(device).capability, tiles.COMPACT)


@contextmanager
def _step(trial: Trial) -> Iterator[Callable[[], Tensor]]:
    """Gives a call of forward plus backward, which returns the gradient of x."""
    x, y = (z.requires_grad_() for z in data.samples(trial.rows, trial.rows, trial.features, trial.device, trial.dtype))
    fused._job.cache_clear()  # a job keeps its compiled kernels
    with (
        mock.patch.dict(_table(trial.device), trial.entry),
        mock.patch.object(primitives, "choose", lambda task, x: (trial.path, "")),
    ):
        yield lambda: torch.autograd.grad(get_MMD(x, y), (x, y))[0]
    fused._job.cache_clear()


def _compile(trial: Trial) -> None:
    with _step(trial) as step, suppress(OutOfResources):
        step()


def _times(trials: Sequence[Trial]) -> list[float]:
    """Milliseconds for each of the ways to one gradient; infinity for a tile that does not fit the card."""
    times, expected = [], None
    for trial in trials:
        with _step(trial) as step:
            try:
                gradient = step().float()
            except OutOfResources:
                times.append(math.inf)
                continue
            expected = gradient if expected is None else expected
            if not (gradient - expected).norm() <= AGREEMENT * expected.norm():
                raise ArithmeticError(f"{trial} disagrees with {trials[0]}")
            times.append(timing.measure(step, trial.device, 0.1).ms)
    return times


def tile_trials(device: torch.device, rows: int) -> Iterator[list[Trial]]:
    """For each entry of the table: its tile, and then the candidates."""
    for key, current in _table(device).items():
        name, split, width = key
        trial = Trial(device, rows, width or WIDE_FEATURES, torch.float32 if split else torch.float16, Path.WIDE)
        trial = trial._replace(path=Path.STREAMED) if name == "streamed" else trial
        yield [trial._replace(entry=((key, tile),)) for tile in dict.fromkeys([current, *CANDIDATES[name]])]


def path_trials(device: torch.device) -> Iterator[list[Trial]]:
    for n, d in CROSSINGS:
        able = {Path.SMALL: 2 * n <= choice.SMALL_ROWS, Path.FEW: d <= choice.FEW_FEATURES, Path.STREAMED: d <= 128}
        paths = (path for path in Path if path not in (Path.LINEAR, Path.BLOCKED) and able.get(path, True))
        yield [Trial(device, n, d, torch.float32, path) for path in paths]


def verdict(trials: Sequence[Trial]) -> str:
    times = _times(trials)
    ranking = sorted(zip(times, trials, strict=True), key=lambda pair: pair[0])
    ms, best = ranking[0]
    if best.entry:
        ((key, tile),) = best.entry
        return f"{key}: {tile},  # {ms:.3f} ms; the table's takes {times[0]:.3f} ms"
    return f"{best.rows} x {best.features}: " + ", ".join(f"{t.path.name.lower()} {ms:.3f} ms" for ms, t in ranking)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    parser.add_argument("--rows", type=int, default=16384, help="a side, for the tiles")
    parser.add_argument("--only", choices=("tiles", "paths"))
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count() or 1), help="processes that compile")
    options, device = parser.parse_args(), torch.device("cuda", 0)
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    sweeps = {"paths": path_trials(device), "tiles": tile_trials(device, options.rows)}
    groups = [group for name, sweep in sweeps.items() if options.only in (None, name) for group in sweep]
    trials = [trial for group in groups for trial in group]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(tqdm(pool.map(_compile, trials), "compiling", len(trials)))  # fills Triton's cache on disk
    for group in groups:
        print(verdict(group), flush=True)


if __name__ == "__main__":
    main()
