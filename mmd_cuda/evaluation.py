"""A kernel's values at given points: the matrix, and the witness function."""

from torch import Tensor

from . import checks
from .autograd import any_order, functions
from .kernels import Kernel, or_default
from .moments import moments, settle_bandwidth
from .problem import Operands, compute_dtype, pool, sum_dtype

STORED_PAIRS = 1 << 18  # up to here, one small matrix costs less than four sweeps


def kernel_matrix(x: Tensor, y: Tensor, kernel: Kernel | None = None) -> Tensor:
    """The differentiable `(n, m)` matrix of `k(x_i, y_j)`. A bandwidth rule sees `x` and `y` pooled."""
    x, y = checks.samples(x, y)
    checks.pooled_rows(x.shape[0] + y.shape[0])
    checks.matrix_size(x.shape[0], y.shape[0])
    return functions.matrix(*or_default(kernel).bind(Operands(x, y)))


def witness(x: Tensor, y: Tensor, at: Tensor, kernel: Kernel | None = None) -> Tensor:
    """`mean k(at, x) - mean k(at, y)` for each row of `at`: positive where `x` has more mass than `y`.

    A bandwidth rule sees `x` and `y` alone.
    """
    x, y = checks.samples(x, y)
    at, x = checks.samples(at, x, ("at", "x"))
    y = y.to(x.dtype)
    checks.pooled_rows(x.shape[0] + y.shape[0] + at.shape[0], "x, y and at")
    operands, spec = or_default(kernel).bind(Operands(x, y))
    operands = operands._replace(x=at, bandwidth=settle_bandwidth(operands, spec, moments(operands).spread))
    if at.shape[0] * (x.shape[0] + y.shape[0]) <= STORED_PAIRS:
        dtype = compute_dtype(x.dtype)
        values = functions.matrix(operands._replace(x=at.to(dtype), y=pool(x, y, dtype)), spec)
        near_x, near_y = (part.mean(1) for part in values.to(sum_dtype(x.device)).split((x.shape[0], y.shape[0]), 1))
    else:
        near_x, near_y = (any_order.row_means(operands._replace(y=rows), spec) for rows in (x, y))
    return (near_x - near_y).to(compute_dtype(x.dtype))
