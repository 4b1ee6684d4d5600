"""Fills the cache of `torch.compile` from many processes before anything is timed: compiling is most of a run."""

import getpass
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from . import data, measure, memory, worker
from .cases import Case
from .plan import Job
from .workloads import WORKLOADS

PATIENCE_SECONDS = 90  # for the next job to finish; what is left is compiled when it is measured


def use_own_cache() -> Path:
    """Give this process and its children a cache that other programs do not share."""
    folder = Path(tempfile.gettempdir()) / f"mmd-cuda-bench-{getpass.getuser()}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    return folder


def precompile(jobs: Sequence[Job], device: torch.device, processes: int, deadline: float) -> None:
    tasks = [
        (case, contender.name)
        for case, contender in jobs
        if contender.compiled and memory.may_fit(processes * contender.footprint(case.shape), device)
    ]
    processes = min(processes, len(tasks))
    if processes < 2:
        return
    cache = use_own_cache()
    with multiprocessing.get_context("spawn").Pool(processes) as pool, suppress(multiprocessing.TimeoutError):
        finished = pool.imap_unordered(partial(_compile, device=device, memory_share=0.8 / processes), tasks)
        for _ in tqdm(tasks, desc="compiling", unit="rival", mininterval=2):
            finished.next(max(0.0, min(PATIENCE_SECONDS, deadline - time.monotonic())))
    for choice in cache.rglob("*.best_config"):  # these launch settings were tuned on a contended device
        choice.unlink()


def _compile(task: tuple[Case, str], device: torch.device, memory_share: float) -> None:
    """A failure, which is mostly a case beyond this process's memory, is left for the measurement to meet."""
    case, name = task
    with suppress(Exception):
        import torch._inductor.config as inductor

        inductor.compile_threads = 1
        worker.set_up(device)
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(memory_share)
        step = measure.Step(WORKLOADS[case.workload].contender(name), measure.make_inputs(case, device))
        with data.precision(case.dtype):
            with suppress(torch.OutOfMemoryError):
                step()
            if step.leaves:
                with torch.no_grad():
                    step.forward()
        del step
        measure.release(device)
