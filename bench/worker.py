"""Takes the measurements in a child process, so that a crash, a hang or a ruined CUDA context costs one row."""

import gc
import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection

import torch

from . import measure, rows
from .cases import Case, Contender
from .rows import Row
from .workloads import WORKLOADS


class Worker:
    """The process starts with the first job, and again after a job that it did not survive."""

    def __init__(self, device: torch.device, seconds: float, timeout: float) -> None:
        self.device, self.seconds, self.timeout = device, seconds, timeout
        self.process: multiprocessing.process.BaseProcess | None = None
        self.cold_cache: tempfile.TemporaryDirectory[str] | None = None

    def start(self, cold: bool = False) -> None:
        """Replace the process. A `cold` one has an empty Triton cache."""
        self.stop()
        self.cold_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True) if cold else None
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        cache = self.cold_cache and self.cold_cache.name
        self.process = context.Process(target=_serve, args=(other_end, self.device, self.seconds, cache))
        self.process.start()
        other_end.close()

    def stop(self) -> None:
        if self.process is not None:
            self.pipe.close()
            self.process.join(5)
            self.process.kill()
            self.process.join()
        if self.cold_cache is not None:
            self.cold_cache.cleanup()
        self.process = self.cold_cache = None

    def measure(self, case: Case, contender: Contender) -> Row:
        if self.process is None:
            self.start()
        row, healthy = rows.identity(case, contender), False
        try:
            self.pipe.send((case, contender.name))
            if self.pipe.poll(self.timeout):
                row, healthy = self.pipe.recv()
            else:
                row |= {"status": rows.TOO_SLOW, "note": f"stopped after {self.timeout:g} s"}
        except (EOFError, OSError):
            row |= {"status": rows.FAILED, "note": "the process died"}
        if not healthy:
            self.stop()
        return row


def set_up(device: torch.device) -> None:
    """The state in which every process measures or compiles."""
    torch.set_float32_matmul_precision("highest")
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)


def _serve(pipe: Connection, device: torch.device, seconds: float, triton_cache: str | None) -> None:
    if triton_cache:
        os.environ["TRITON_CACHE_DIR"] = triton_cache
    set_up(device)
    gc.freeze()  # so that the collection after each job does not walk over PyTorch's modules
    while True:
        try:
            case, name = pipe.recv()
        except EOFError:
            return
        row = measure.measure(case, WORKLOADS[case.workload].contender(name), device, seconds)
        healthy = not row.get("note", "").startswith(rows.CAPTURE_FAILED)
        try:
            measure.release(device)
        except RuntimeError:
            healthy = False
        pipe.send((row, healthy))
