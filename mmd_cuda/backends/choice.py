"""Which backend and path serve a task, and the `backend` context that overrides the choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum

import torch
from torch import Tensor

from ..problem import Kind, Task
from ..profiles import Family
from . import gpu
from .blocked.cloud import has_few_rows


class Path(IntEnum):
    """Up to WIDE, the values of `Path` in `csrc/job.h`."""

    SMALL = 0
    FEW = 1
    TILED = 2
    LINEAR = 3
    STREAMED = 4
    WIDE = 5
    BLOCKED = 6

    @property
    def backend(self) -> str:
        return "torch" if self == Path.BLOCKED else "triton" if self >= Path.STREAMED else "cuda"


# The thresholds follow from operation counts; docs/architecture.md says how to measure them for a card.
TINY_ROWS = 128  # below, the other paths would mostly sweep padding
SMALL_ROWS = 512  # the small path's shared memory holds this many columns
SMALL_WORK = 1 << 27  # pairs times features, over the batch
FEW_FEATURES = 8
STREAMED_FEATURES = 128
MATRIX_FEATURES = 16
MATRIX_WORK = 1 << 29  # entries times features, over the batch
FUSED_DEGREE = 4  # a power magnifies the rounding of its base
INDEXED_ROWS = 1 << 30
FLOAT16_SLOPES = 2.0**16  # the steepest term over the flattest

forced: ContextVar[str | None] = ContextVar("mmd_cuda_backend", default=None)


@contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Force `"cuda"`, `"triton"` or `"torch"` for the calls inside; `None` restores the automatic choice.

    A call that the backend cannot serve raises a `RuntimeError` that says why.
    """
    if name not in ("cuda", "triton", "torch", None):
        raise ValueError(f'backend must be "cuda", "triton" or "torch", not {name!r}')
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


def choose(task: Task, x: Tensor) -> tuple[Path, str]:
    """The path and the reason for it."""
    name = forced.get()
    if name == "torch":
        return Path.BLOCKED, "it was forced"
    obstacle = gpu.cuda_obstacle(x.device)
    if task.spec.profile.family == Family.POLYNOMIAL and not obstacle:
        obstacle = _polynomial_obstacle(task, x.device, name)
        if not obstacle:
            return _tensor_core_path(task), "a polynomial needs only products"
    if task.spec.linear and sum(task.sizes) > INDEXED_ROWS:
        obstacle = "the kernels count rows in 32 bits"
    if name == "triton" and not (obstacle or task.spec.linear):
        obstacle = _tensor_core_obstacle(task, x.device)
        if not obstacle:
            return _tensor_core_path(task), "it was forced"
        if task.kind != Kind.SWEEP:  # the median and second derivatives rest on exact matrices
            obstacle = None
    if obstacle:
        if name:
            raise RuntimeError(f'backend("{name}") cannot serve this call: {obstacle}')
        return Path.BLOCKED, obstacle

    if task.spec.linear:
        return Path.LINEAR, "each row has only its neighbours"
    if task.kind == Kind.MEDIAN:
        return Path.TILED, "the median needs exact differences"
    (n, m), d, problems = task.sizes, task.features, len(x) if x.ndim == 3 else 1
    if n + m <= TINY_ROWS or (n + m <= SMALL_ROWS and problems * (n + m) ** 2 * max(d, 64) <= SMALL_WORK):
        return Path.SMALL, "the batch is small, so launches are the whole cost"
    if task.kind != Kind.SWEEP and (d <= MATRIX_FEATURES or problems * n * (m or n) * d < MATRIX_WORK):
        return Path.TILED, "the matrix is too little work to repay the launches of the tensor cores"
    if d <= FEW_FEATURES:
        return Path.FEW, f"rows of up to {FEW_FEATURES} features fit in registers"
    obstacle = "it was forced" if name else _tensor_core_obstacle(task, x.device)
    if obstacle:
        return Path.TILED, obstacle
    return _tensor_core_path(task), "there are enough rows and features to fill the tensor cores"


def _polynomial_obstacle(task: Task, device: torch.device, name: str | None) -> str | None:
    is_kid = task.kind == Kind.SWEEP and task.spec.unbiased and not (any(task.gradient) or task.row_sums)
    if name == "cuda" or not is_kid or task.spec.profile.parameters[0] > FUSED_DEGREE:
        return f"Polynomial is fused only in Triton, unbiased, without gradient and up to degree {FUSED_DEGREE}"
    if name is None and has_few_rows(task):
        return "so few rows do not average out the rounding of a polynomial in float32"
    return _tensor_core_obstacle(task, device)


def _tensor_core_obstacle(task: Task, device: torch.device) -> str | None:
    profile = task.spec.profile
    if task.dtype == torch.float64:
        return "float64 needs exact differences"
    if profile.family == Family.DISTANCE:
        return "plain distances need exact differences"
    alpha = profile.parameters if profile.family == Family.RATIONAL_QUADRATIC else ()
    if max(profile.scales) / min(profile.scales) * max((1, *alpha)) > FLOAT16_SLOPES:
        return "the kernel's slopes span more than float16 holds"
    return gpu.triton_obstacle(device)


def _tensor_core_path(task: Task) -> Path:
    return Path.STREAMED if task.kind == Kind.SWEEP and task.features <= STREAMED_FEATURES else Path.WIDE
