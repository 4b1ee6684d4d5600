"""Measures one contender on one case."""

import gc
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

import mmd_cuda

from . import data, floor, memory, rows, timing, truth
from .cases import ASIDE, BACKEND, OURS, Case, Contender, Expected, Inputs, Shape
from .rows import Row
from .workloads import WORKLOADS

SHORT_MS = 3.0  # a GPU call up to this long is also timed as a graph


class Step:
    """A contender's function on a case's inputs. A call is forward plus backward, and keeps no autograd graph."""

    def __init__(self, contender: Contender, inputs: Inputs) -> None:
        self.function, self.inputs = contender.function(inputs), inputs
        self.leaves = [tensor for tensor in inputs if tensor.requires_grad]
        self.cotangent: Tensor | None = None

    def __call__(self) -> tuple[Tensor, Sequence[Tensor]]:
        value = self.function(*self.inputs)
        if not self.leaves:
            return value, ()
        if value.ndim and self.cotangent is None:
            self.cotangent = truth.cotangent(value)
        return value.detach(), torch.autograd.grad(value, self.leaves, self.cotangent)

    def forward(self) -> Tensor:
        return self.function(*self.inputs)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    return WORKLOADS[case.workload].inputs(case.shape, device, data.DTYPES[case.dtype])


def measure(case: Case, contender: Contender, device: torch.device, seconds: float) -> Row:
    """A contender that fails gives a row too, with whatever was measured before."""
    row = rows.identity(case, contender)
    size = contender.footprint(case.shape)
    if not memory.may_fit(size, device):
        return row | {"status": rows.OUT_OF_MEMORY, "note": f"not run: it would take about {size / 2**30:.0f} GiB"}
    try:
        inputs = make_inputs(case, device)
        with data.precision(case.dtype), mmd_cuda.backend(contender.backend):
            _fill(row, case, contender, inputs, seconds)
        row["status"] = rows.OK
    except Exception as error:
        refused = contender.role == BACKEND and rows.CANNOT_SERVE in str(error)
        row["status"] = rows.OUT_OF_MEMORY if memory.ran_out(error) else rows.CANNOT_SERVE if refused else rows.FAILED
        row["note"] = _summary(error)
    return row


def release(device: torch.device) -> None:
    """Leave the next contender all of the memory. Raises if a kernel's fault has ruined the CUDA context."""
    gc.collect()
    if device.type == "cuda":
        timing.synchronize(device)
        torch.cuda.empty_cache()


def _fill(row: Row, case: Case, contender: Contender, inputs: Inputs, seconds: float) -> None:
    workload, device, step, results = WORKLOADS[case.workload], inputs[0].device, Step(contender, inputs), []
    row["first_ms"] = timing.elapsed(lambda: results.extend(step()), device)
    expected = None if contender.role == ASIDE else _expected(case.workload, case.shape, inputs[0].dtype, device)
    if expected is not None:
        row |= truth.errors(*results, expected)
    results.clear()

    row["peak_mib"] = memory.peak(step, device) / 2**20
    row["step_ms"], row["spread"] = timing.measure(step, device, seconds)
    row["forward_ms"] = row["step_ms"]
    if step.leaves:
        with torch.no_grad():
            step.forward()
            row["forward_ms"] = timing.measure(step.forward, device, seconds / 2).ms

    on_gpu = device.type == "cuda"
    short = on_gpu and row["step_ms"] <= SHORT_MS and "pykeops" not in contender.packages  # KeOps has its own stream
    if workload.has_floor and contender.role == OURS:
        least = partial(floor.floor, case.shape, case.dtype, on_gpu, floor.rates(device))
        row["floor_ms"], row["floor_bound"] = least()
        if short:
            row["replay_floor_ms"] = least(in_graph=True).ms
    if workload.has_floor and contender.role in (OURS, BACKEND) and case.shape.pairs <= truth.MOST_PAIRS:
        row["note"] = _path(inputs)
    if short:  # last, since a failed capture can leave the context unusable
        row |= _replay(step, device, seconds / 2)


def _path(inputs: Inputs) -> str:
    try:
        return mmd_cuda.explain(*inputs)
    except Exception as error:
        return f"explain failed: {_summary(error)}"


def _replay(step: Step, device: torch.device, seconds: float) -> Row:
    try:
        if timing.waits_for_device(step):
            return {"note": "no graph: the host waits for the device"}
        return {"replay_ms": timing.replay(step, device, seconds).ms}
    except Exception as error:
        return {"note": f"{rows.CAPTURE_FAILED}: {_summary(error)}"}


@lru_cache(maxsize=1)
def _expected(name: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Expected | None:
    workload = WORKLOADS[name]
    try:
        return workload.truth(workload.inputs(shape, device, dtype), shape) if workload.truth else None
    except torch.OutOfMemoryError:
        return None
    finally:
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
