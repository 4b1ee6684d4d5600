"""The CUDA and the Triton backend: one call into the extension, with Triton's launches in its middle."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import Buffers, Kind, Operands, Task, sum_dtype
from ..profiles import Family, polynomial_parameters
from . import gpu
from .batches import chunks
from .choice import Path

SCRATCH_BYTES = 1 << 28  # a batch is cut where its problems together would need more
MOST_PROBLEMS = 1 << 15  # within the limit of a grid's second and third axis
ONE_PRODUCT_ROWS = 256  # fewer on a side do not average out the rounding to float16
ONE_PRODUCT_FEATURES = 1 << 14  # longer sums on tensor cores truncate too much
ALIGNMENT = 256  # `kAlignment` in csrc/job.h
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)  # `Dtype` in csrc/job.h
_NO_STRIDES = (0, 0, 0)


class _Job(NamedTuple):
    run: Callable[..., None]
    size: int  # bytes of scratch memory for one problem
    together: int  # problems in one run
    spans: int
    repairs_at: int
    tensor_cores: Callable[..., None] | None


@lru_cache(maxsize=1024)
def _job(path: Path, task: Task, split: bool, problems: int, device: torch.device) -> _Job:
    extension, card, profile = gpu.extension(), gpu.card(device), task.spec.profile
    operand_width, workspace_bytes, tensor_cores = 0, 0, None
    if path.backend == "triton":
        from ..triton_kernels.launch import launcher

        operand_width, workspace_bytes, tensor_cores = launcher(task, path == Path.WIDE, split, card.capability)
    parameters = (
        polynomial_parameters(profile, task.features) if profile.family == Family.POLYNOMIAL else profile.parameters
    )
    job = extension.Job(
        extension.Task(path, task.kind, _DTYPES.index(task.dtype), *task[3:]),
        extension.Profile(
            profile.family,
            profile.scales,
            profile.amplitudes,
            (*parameters, 1.0, 1.0, 1.0)[:3],
            profile.epsilon,
            profile.is_ladder,
            profile.moment,
        ),
        problems,
        card.processors,
        operand_width,
        split,
        workspace_bytes,
    )
    together = max(1, min(MOST_PROBLEMS, SCRATCH_BYTES // job.bytes))
    return _Job(job.run, job.bytes, together, job.spans, job.repairs_at, tensor_cores)


def _needs_split(path: Path, task: Task, operands: Operands) -> bool:
    """Whether the tensor cores take three products for float32 accuracy, or one."""
    if path < Path.STREAMED:
        return False
    if task.kind != Kind.SWEEP or min(task.sizes) < ONE_PRODUCT_ROWS or task.features > ONE_PRODUCT_FEATURES:
        return True
    if any(operands.weighted):  # weights may leave only a few rows that count
        return True
    return task.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def run(path: Path, task: Task, operands: Operands, buffers: Buffers) -> None:
    x = operands.x
    problems = len(x) if x.ndim == 3 else 1
    job = _job(path, task, _needs_split(path, task, operands), problems, x.device)
    if problems <= job.together:
        _launch(job, task, problems, operands, buffers)
        return
    for part, outputs in chunks(operands, buffers, job.together):
        _launch(job, task, len(part.x), part, outputs)


def _launch(job: _Job, task: Task, problems: int, operands: Operands, buffers: Buffers) -> Tensor:
    """Returns the scratch memory. Copies of strided inputs are freed in stream order, after the kernels."""
    device, matrix = operands.x.device, buffers.matrix
    scratch = torch.empty(job.size * problems, dtype=torch.uint8, device=device)
    inputs = [tensor if tensor is None else tensor.contiguous() for tensor in operands]
    between: Any = None
    if tensor_cores := job.tensor_cores:

        def between() -> None:
            with gpu.selected(device):
                tensor_cores(job.spans, scratch, job.size // ALIGNMENT, problems, matrix)

    job.run(
        problems,
        gpu.place(device),
        scratch.data_ptr(),
        [0 if tensor is None else tensor.data_ptr() for tensor in (*inputs, *buffers)],
        _NO_STRIDES if matrix is None else (0, *matrix.stride())[-3:],
        task.spec.bandwidth,
        task.spec.precise,
        between,
    )
    return scratch


def describe(path: Path, task: Task, operands: Operands) -> str:
    """How one problem gets its distances. On tensor cores that takes a sweep and a sync."""
    if path.backend == "cuda":
        return "all pairs use exact differences"
    x, split = operands.x, _needs_split(path, task, operands)
    job = _job(path, task, split, 1, x.device)
    scratch = _launch(job, task, 1, operands, Buffers(x.new_empty((), dtype=sum_dtype(x.device))))
    repairs = int(scratch[job.repairs_at :][:4].view(torch.int32))
    products = "three float16 products" if split else "one float16 product"
    if repairs:
        return f"distances take {products}, and ill-conditioned pairs in {repairs} blocks use exact differences"
    return f"the data is well conditioned, so all distances take {products}"
