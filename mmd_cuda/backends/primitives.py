"""The two primitives, without autograd: the sweep, and a kernel matrix with its pullback."""

from functools import lru_cache

import torch
from torch import Tensor

from ..autograd.modes import is_fake, refuse_recording
from ..problem import Buffers, Kind, Operands, Spec, Task, coefficients, compute_dtype, sum_dtype
from ..profiles import Family
from . import blocked, fused
from .choice import Path, choose


@lru_cache(maxsize=1024)
def sweep_task(
    spec: Spec,
    dtype: torch.dtype,
    n: int,
    m: int,
    d: int,
    gradient: tuple[bool, bool] = (False, False),
    row_sums: bool = False,
    weighted: tuple[bool, bool] = (False, False),
) -> Task:
    xx, xy, yy = (int(block != 0) for block in spec.blocks)
    across = (xy, xy)
    if spec.share is None and not row_sums and not all(gradient):  # one of the two mirror blocks is enough
        across = (0, 2 * xy) if gradient[1] else (2 * xy, 0)
    visits = ((xx, across[0]), (across[1], yy))
    rows = spec.share or (n * any(visits[0]), m * any(visits[1]))
    return Task(
        Kind.SWEEP, spec, dtype, (n, m), d, rows, gradient, visits, coefficients(spec, n, m, weighted), row_sums
    )


def sweep(
    operands: Operands, spec: Spec, gradient: tuple[bool, bool] = (False, False), row_sums: bool = False
) -> Buffers:
    """The loss, with the gradient of the sides named in `gradient` and, if asked, the row sums."""
    x, y = operands.x, operands.y
    assert y is not None
    *batch, n, d = x.shape
    task = sweep_task(spec, x.dtype, n, y.shape[-2], d, gradient, row_sums, operands.weighted)
    buffers = Buffers(
        x.new_empty(batch, dtype=sum_dtype(x.device) if spec.precise else compute_dtype(x.dtype)),
        _empty_gradient(task, x),
        x.new_empty(*batch, sum(task.rows), 2, dtype=sum_dtype(x.device)) if row_sums else None,
    )
    return _run(task, operands, buffers)


def serves_linear(operands: Operands, spec: Spec) -> bool:
    """Whether `sweep` can take this linear estimator."""
    if spec.profile.family != Family.POLYNOMIAL:
        return True
    n, d = operands.x.shape[-2:]
    choose(sweep_task(spec, operands.x.dtype, n, n, d), operands.x)  # raises if a fused backend is forced
    return False


def matrix(operands: Operands, spec: Spec) -> Tensor:
    """`k(x_i, y_j)` for all pairs."""
    return matrix_for_pullback(operands, spec, False)[0]


def matrix_for_pullback(operands: Operands, spec: Spec, keep: bool) -> tuple[Tensor, blocked.Kept | None]:
    """The matrix and, with `keep`, whatever the backend can spare `pullback`."""
    x, task = operands.x, _matrix_task(Kind.MATRIX, operands, spec, (False, False))
    values = x.new_empty(*x.shape[:-1], task.sizes[1] or task.sizes[0], dtype=compute_dtype(x.dtype))
    if keep and blocked.is_worth_keeping(task, x) and choose(task, x)[0] == Path.BLOCKED:
        return values, blocked.run_and_keep(task, operands, Buffers(matrix=values))
    _run(task, operands, Buffers(matrix=values))
    return values, None


def pullback(
    operands: Operands, spec: Spec, cotangent: Tensor, gradient: tuple[bool, bool], kept: blocked.Kept | None = None
) -> Tensor | None:
    """The gradient of `sum(cotangent * matrix)`, for the rows of the sides named in `gradient`."""
    if not any(gradient):
        return None
    task = _matrix_task(Kind.PULLBACK, operands, spec, gradient)
    buffers = Buffers(gradient=_empty_gradient(task, operands.x), matrix=cotangent)
    (_run if kept is None else kept.pull_back)(task, operands, buffers)
    return buffers.gradient


def fused_median(operands: Operands, spec: Spec) -> Tensor | None:
    """The median rule's value on the rows of x, or None where no fused kernel serves."""
    x = operands.x
    task = _matrix_task(Kind.MEDIAN, operands, spec, (False, False))
    if choose(task, x)[0] == Path.BLOCKED:
        return None
    return _run(task, operands, Buffers(x.new_empty(x.shape[:-2], dtype=sum_dtype(x.device)))).loss


def _matrix_task(kind: Kind, operands: Operands, spec: Spec, gradient: tuple[bool, bool]) -> Task:
    (n, d), m = operands.x.shape[-2:], 0 if operands.y is None else operands.y.shape[-2]
    on_x, on_y = map(int, gradient) if kind == Kind.PULLBACK else (1, 0)
    visits = ((0, on_x), (on_y, 0)) if m else ((1, 0), (0, 0))
    return Task(kind, spec, operands.x.dtype, (n, m), d, (n * on_x, m * on_y), gradient, visits, (0.5, 0.5, 0.5), False)


def _empty_gradient(task: Task, x: Tensor) -> Tensor | None:
    on_x, on_y = task.gradient
    if not (on_x or on_y):
        return None
    rows = task.rows[0] * on_x + task.rows[1] * on_y
    return x.new_empty((*x.shape[:-2], rows, task.features), dtype=compute_dtype(x.dtype))


def _run(task: Task, operands: Operands, buffers: Buffers) -> Buffers:
    refuse_recording()
    if is_fake(operands.x):
        return buffers
    path, _ = choose(task, operands.x)
    if path == Path.BLOCKED:
        blocked.run(task, operands, buffers)
    else:
        fused.run(path, task, operands, buffers)
    return buffers
