"""Times mmd-cuda beside what its users would run instead. `python -m bench report FOLDER` redraws a run's report.

A run saves FOLDER/rows.csv as it goes, and then draws FOLDER/report.md and the plots. A run into a folder that
already has rows measures only what is missing.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import torch

from . import precompile, rows, runner
from .cases import Shape
from .data import DTYPES
from .plan import Selection, plan
from .worker import Worker
from .workloads import WORKLOADS

CONTENDERS = list(dict.fromkeys(entry.name for workload in WORKLOADS.values() for entry in workload.contenders))
TIMING_SECONDS = {("quick", "cuda"): 0.1, ("full", "cuda"): 0.2, ("quick", "cpu"): 0.1, ("full", "cpu"): 1.0}
SLOWEST_MS = {("quick", "cuda"): 300, ("full", "cuda"): 1000, ("quick", "cpu"): 1000, ("full", "cpu"): 15000}
TIMEOUT_SECONDS = {"cuda": 180, "cpu": 600}


def shape(text: str) -> Shape:
    sizes = [int(size) for size in text.split("x")]
    if len(sizes) not in (2, 3) or min(sizes) < 1:
        raise ValueError(text)
    return Shape(sizes[0], sizes[-2], sizes[-1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add, several = parser.add_argument, {"nargs": "+", "default": ()}
    add("preset", nargs="?", default="quick", choices=("quick", "full"), help="default: quick")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda or cuda:1")
    add("--out", type=Path, metavar="FOLDER", help="default: a new folder under out/")
    add("--workload", **several, choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    add("--contender", **several, choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    add("--dtype", **several, choices=DTYPES, help="default: float32, and all three on the full grid of a GPU")
    add("--n", **several, type=int, help="keep the shapes with these row counts")
    add("--d", **several, type=int, help="keep the shapes with these feature counts")
    add("--shape", **several, type=shape, help="NxD or NxMxD, in place of the preset's shapes; of the grid by default")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="start no measurement after this long")
    add("--jobs", type=int, help="processes that compile the rivals beforehand; default: up to 12 with a GPU")
    return parser


def _report(folder: Path) -> None:
    from . import report  # the measuring processes import this module, and need neither pandas nor matplotlib

    if not rows.read(folder):
        sys.exit(f"{folder / rows.FILE} has no rows")
    print(report.write(folder))


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["report"]:
        parser = argparse.ArgumentParser(prog="python -m bench report", description="Draws a report from saved rows.")
        parser.add_argument("folder", type=Path)
        return _report(parser.parse_args(arguments[1:]).folder)

    parser = _parser()
    options = parser.parse_args(arguments)
    device, deadline = torch.device(options.device), time.monotonic() + options.budget
    on_gpu = device.type == "cuda"
    if device.type != "cpu" and not (on_gpu and torch.cuda.is_available()):
        parser.error(f"cannot measure on {device}: use --device cpu, or a CUDA build of PyTorch with a GPU")
    if "tf32" in options.dtype and not on_gpu:
        parser.error("tf32 needs a GPU")
    workloads = options.workload or (["grid"] if options.shape else [])
    filters = (workloads, options.n, options.d, options.shape, options.dtype, options.contender)
    jobs = plan(Selection(options.preset, *filters), on_gpu)
    if not jobs:
        parser.error(f"nothing in the {options.preset} preset matches on {device}: loosen a filter, or give --shape")
    folder = options.out or Path("out", time.strftime("bench-%Y%m%d-%H%M%S"))
    if any(row["card"] != rows.environment(device)["card"] for row in rows.read(folder)[:1]):
        parser.error(f"{folder} holds rows of another device: choose another --out")

    jobs = runner.pending(jobs, folder)
    processes = min(12, (os.cpu_count() or 1) - 1) * on_gpu if options.jobs is None else options.jobs
    precompile.use_own_cache()
    precompile.precompile(jobs, device, processes, deadline)
    worker = Worker(device, TIMING_SECONDS[options.preset, device.type], TIMEOUT_SECONDS[device.type])
    runner.run(jobs, folder, worker, SLOWEST_MS[options.preset, device.type], deadline)
    if left := len(runner.pending(jobs, folder)):
        print(f"The budget ran out with {left} rows left: the same command with --out {folder} goes on.")
    _report(folder)


if __name__ == "__main__":
    main(sys.argv[1:])
