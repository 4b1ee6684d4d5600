"""The vocabulary that every layer shares.

The *sweep* of two samples with row weights `w` is

    sum over the blocks xx, xy, yx, yy of  coefficient * sum over i != j of w_i w_j (k(z_i, z_j) - k(0)).

Taking `k(0)` off changes no MMD and makes the diagonal vanish, so the estimators differ in their coefficients alone.
`Polynomial` has no `k(0)`: nothing is taken off, and its diagonal counts unless the estimator is unbiased.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .profiles import Profile


class Operands(NamedTuple):
    """The tensors of a call. All share the batch shape `...`, and all but the samples have the sum dtype."""

    x: Tensor  # (..., n, d)
    y: Tensor | None  # (..., m, d); None asks for the matrix of x with itself
    x_weights: Tensor | None = None  # (..., n), at most 1 in size; None is all ones
    y_weights: Tensor | None = None
    normalisers: Tensor | None = None  # (..., 3) for xx, xy and yy; of the weighted sides alone
    bandwidth: Tensor | None = None  # (...,), in place of `Spec.bandwidth`; 0 selects the mean rule
    mix: Tensor | None = None  # (..., terms), multiplies the profile's amplitudes

    @property
    def weighted(self) -> tuple[bool, bool]:
        return self.x_weights is not None, self.y_weights is not None


class Spec(NamedTuple):
    """The plain numbers of a call."""

    profile: Profile
    bandwidth: float = 0.0  # 0 selects the mean rule
    blocks: tuple[float, float, float] = (1.0, -1.0, 1.0)  # times the normalisers: the coefficients
    unbiased: bool = False
    precise: bool = False  # return the loss in the sum dtype, as one part of a larger sum
    share: tuple[int, int] | None = None  # sweep only so many leading rows of x and of y, against all columns
    linear: bool = False  # the linear estimator, over the pairs (i, i + 1) alone


class Kind(IntEnum):
    SWEEP = 0
    MATRIX = 1
    PULLBACK = 2  # the gradient of sum(cotangent * matrix)
    MEDIAN = 3  # of the squared distances within x, in the place of the loss


class Task(NamedTuple):
    """What a backend is to compute for each problem of a batch. Pairs are indexed by side: x, then y."""

    kind: Kind
    spec: Spec
    dtype: torch.dtype
    sizes: tuple[int, int]
    features: int
    rows: tuple[int, int]  # the leading rows that are swept
    gradient: tuple[bool, bool]
    visits: tuple[tuple[int, int], tuple[int, int]]  # [row side][column side]: times it counts in the loss; 0 skips it
    coefficients: tuple[float, float, float]  # xx, xy, yy, before `Operands.normalisers`
    row_sums: bool


class Buffers(NamedTuple):
    """The tensors that a backend fills, and the cotangent that a pullback reads."""

    loss: Tensor | None = None  # (...,)
    gradient: Tensor | None = None  # (..., swept rows of the sides that want one, d)
    row_sums: Tensor | None = None  # (..., swept rows, 2): sum over j of w_j (k - k(0)), for j in x and in y
    matrix: Tensor | None = None  # (..., n, m)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def sum_dtype(device: torch.device) -> torch.dtype:
    """The dtype of weights, bandwidths and final sums."""
    return torch.float32 if device.type == "mps" else torch.float64


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which `torch.matmul` is as accurate as `dtype`, whatever precision the user has set."""
    library: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    return compute_dtype(dtype) if library.matmul.fp32_precision in ("none", "ieee") else sum_dtype(device)


def pair_counts(n: int, m: int, unbiased: bool) -> tuple[int, int, int]:
    """The pairs that each block averages."""
    return (n * (n - 1), n * m, m * (m - 1)) if unbiased else (n * n, n * m, m * m)


def coefficients(spec: Spec, n: int, m: int, weighted: tuple[bool, bool]) -> tuple[float, float, float]:
    """The blocks' coefficients. A `weighted` side leaves its part of them to `Operands.normalisers`."""
    xx, _, yy = pair_counts(n, m, spec.unbiased)
    if weighted[0]:
        xx = n = 1
    if weighted[1]:
        yy = m = 1
    return spec.blocks[0] / xx, spec.blocks[1] / (n * m), spec.blocks[2] / yy


def strips(start: int, stop: int, longest: int) -> list[slice]:
    """Cut a range into the fewest near-equal slices of at most `longest`."""
    count = -((start - stop) // longest)
    edges = [start + (stop - start) * k // count for k in range(1, count + 1)]
    return [slice(*ends) for ends in zip([start, *edges], edges, strict=False)]


def upper_triangle(parts: list[slice]) -> list[tuple[slice, slice]]:
    """Each unordered pair of strips, once."""
    return [(rows, columns) for k, rows in enumerate(parts) for columns in parts[k:]]


def pool(x: Tensor, y: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A new tensor of x's rows above y's."""
    if y is None:
        return x.to(dtype, copy=True)
    return torch.cat([x.to(compute_dtype(x.dtype)), y.to(compute_dtype(y.dtype))], -2).to(dtype)


def pooled_weights(operands: Operands) -> Tensor | None:
    """The weights of x's rows and then y's, or None if neither side has any."""
    x, y, x_weights, y_weights = operands[:4]
    if y is None or (x_weights is None and y_weights is None):
        return x_weights
    dtype = sum_dtype(x.device)
    sides = ((x, x_weights), (y, y_weights))
    return torch.cat([z.new_ones(z.shape[:-1], dtype=dtype) if w is None else w for z, w in sides], -1)
