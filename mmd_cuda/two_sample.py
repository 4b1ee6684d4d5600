"""The permutation test. Each sweep over the kernel's tiles serves many permutations, as one matrix product."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from . import checks
from .backends import primitives
from .kernels import Gaussian, Kernel, RadialKernel, or_default
from .moments import moments, settle_bandwidth
from .problem import Operands, Spec, compute_dtype, normalisers, pool, product_dtype, strips, sum_dtype

DEFAULT_FACTORS = (1 / 16, 1 / 4, 1, 4, 16)
CPU_SIDE, ACCELERATOR_SIDE = 1024, 4096
DRAWS_AT_ONCE, MARK_BYTES, RANDOM_KEYS = 2048, 1 << 27, 1 << 22
TIE_ROUNDINGS = 64  # draws tie within this many roundings of the largest kernel value, over the smaller side's rows


class TwoSampleResult(NamedTuple):
    statistic: Tensor  # the unbiased mmd2: 0-d, or (kernels,) for a list
    pvalue: Tensor  # 0-d
    null_distribution: Tensor  # (permutations,), or (kernels, permutations)


@torch.no_grad()
def two_sample_test(
    x: Any,
    y: Any,
    kernel: Kernel | Sequence[Kernel] | None = None,
    *,
    permutations: int = 999,
    generator: torch.Generator | None = None,
) -> TwoSampleResult:
    """Test whether two samples come from one distribution. The level is exact, for one kernel or a list.

    Args:
        x: `(n, d)` or `(n,)`: a tensor or an array.
        y: `(m, d)` or `(m,)`.
        kernel: One kernel, or a list for one aggregated test. None is five Gaussians, at the median squared distance
            times 1/16, 1/4, 1, 4 and 16.
        permutations: The count of null draws. The smallest p-value is `1 / (1 + permutations)`.
        generator: Makes the draws reproducible. It may be on any device.
    """
    x, y = checks.samples(_as_sample("x", x), _as_sample("y", y))
    n, m = len(x), len(y)
    checks.estimator("unbiased", n, m)
    checks.pooled_rows(n + m)
    draws = 1 + checks.count("permutations", permutations, checks.MAX_PERMUTATIONS)
    kernels = _as_list(kernel)
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError("generator must be a torch.Generator, such as torch.Generator().manual_seed(0)")
        seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
        generator = torch.Generator(x.device).manual_seed(seed)
    for name, rows in (("x", x), ("y", y)):
        if not rows.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity: drop those rows")

    points = pool(x, y, compute_dtype(x.dtype)) if n <= m else pool(y, x, compute_dtype(x.dtype))
    # In random order the observed split's partial sums cancel, and so round, as those of every other draw do.
    order, smaller = torch.randperm(n + m, generator=generator, device=x.device), min(n, m)
    points, observed = points[order], order < smaller
    bound = _bind(kernels, points)
    batches = strips(0, draws, max(1, min(DRAWS_AT_ONCE, MARK_BYTES // (n + m))))
    parts = strips(0, n + m, CPU_SIDE if x.is_cpu else ACCELERATOR_SIDE)
    statistics, largest = (x.new_empty(len(kernels), size, dtype=sum_dtype(x.device)) for size in (draws, 1))
    tiles = len(batches) * len(kernels) * len(parts) * (len(parts) + 1) // 2
    with tqdm(total=tiles, desc="two_sample_test", unit="tile", delay=2, leave=False) as progress:
        for batch in batches:
            marks = _marks(observed, smaller, batch, generator)
            for k, (operands, spec) in enumerate(bound):
                statistics[k, batch], largest[k] = _statistics(operands, spec, marks, smaller, parts, progress.update)
            del marks
    if not statistics.isfinite().all():
        raise ValueError("the kernel gives NaN or infinity on these samples: check its bandwidth and weights")

    rounding = torch.finfo(points.dtype).eps / smaller + torch.finfo(statistics.dtype).eps  # products, then last sums
    tolerance = TIE_ROUNDINGS * rounding * largest
    at_or_above = draws - torch.searchsorted(statistics.sort(1).values, statistics - tolerance)
    best = at_or_above.amin(0)
    pvalue = (
        (best <= best[0]).sum(dtype=statistics.dtype) / draws
        if len(kernels) > 1
        else best[0].to(statistics.dtype) / draws
    )
    statistics = (statistics[0] if isinstance(kernel, Kernel) else statistics).to(points.dtype)
    return TwoSampleResult(statistics[..., 0], pvalue, statistics[..., 1:])


def _as_sample(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
        value = torch.from_numpy(array.astype(np.float32 if array.dtype in (np.float16, np.float32) else np.float64))
    return value[:, None] if value.ndim == 1 else value


def _as_list(kernel: Any) -> list[Kernel]:
    if kernel is None:
        return [Gaussian("median", (factor,)) for factor in DEFAULT_FACTORS]
    if not isinstance(kernel, list | tuple | nn.ModuleList):
        return [or_default(kernel)]
    if not len(kernel):
        raise ValueError("kernel is an empty list: give at least one")
    return [or_default(entry, f"kernel[{k}]") for k, entry in enumerate(kernel)]


def _bind(kernels: list[Kernel], points: Tensor) -> list[tuple[Operands, Spec]]:
    """Settle each bandwidth on the pooled sample, which no permutation changes. The median is found once."""
    bound, median, spread = [], None, moments(Operands(points, None)).spread
    for kernel in kernels:
        by_median = (
            isinstance(kernel, RadialKernel) and isinstance(kernel.bandwidth, str) and kernel.bandwidth == "median"
        )
        operands, spec = kernel.bind(Operands(points, None, bandwidth=median if by_median else None))
        median = operands.bandwidth if by_median else median
        bound.append((operands._replace(bandwidth=settle_bandwidth(operands, spec, spread)), spec))
    return bound


def _marks(observed: Tensor, smaller: int, batch: slice, generator: torch.Generator | None) -> Tensor:
    """`(draws, rows)`: whether a draw puts a row on the smaller side. Draw 0 is the observed split."""
    marks = observed.new_zeros(batch.stop - batch.start, len(observed))
    for part in strips(0, len(marks), max(1, RANDOM_KEYS // len(observed))):
        keys = torch.empty_like(marks[part], dtype=torch.int64).random_(generator=generator)
        marks[part].scatter_(1, keys.topk(smaller, sorted=False).indices, True)
    if batch.start == 0:
        marks[0] = observed
    return marks


def _statistics(
    operands: Operands, spec: Spec, marks: Tensor, smaller: int, parts: list[slice], advance: Callable[[], Any]
) -> tuple[Tensor, Tensor]:
    """The unbiased mmd2 of each draw, and the largest kernel value.

    With `K` less its diagonal and `a` a draw's marks, `a'Ka`, `a'K1` and `1'K1` give the three blocks. The product is
    taken with `K` and `a` each less a constant near its mean, so that float32 sums stay small.
    """
    points, larger = operands.x, marks.shape[1] - smaller
    dtype, wide = product_dtype(points.dtype, points.device), sum_dtype(points.device)
    share = round(smaller / len(points) * 2**23) / 2**23  # so that 1 - share is exact
    share = share if smaller > 32 else 0.0  # a few marks among exact zeros round less
    row_sums, largest, level = points.new_zeros(len(points), dtype=wide), points.new_zeros(()), None
    quadratic, linear = points.new_zeros(2, len(marks), dtype=wide)
    for k, rows in enumerate(parts):
        own = marks[:, rows].to(dtype).sub_(share)
        products = torch.zeros_like(own)
        for columns in parts[k:]:
            diagonal = rows == columns
            tile = primitives.matrix(operands._replace(x=points[rows], y=None if diagonal else points[columns]), spec)
            largest = largest.maximum(torch.stack(tile.aminmax()).abs().max())
            level = tile[0, 1:].median() if level is None else level
            tile = tile.to(dtype).sub_(level)
            if diagonal:
                tile.fill_diagonal_(0)
            else:
                row_sums[columns] += tile.sum(0)
            row_sums[rows] += tile.sum(1)
            products.addmm_(own if diagonal else marks[:, columns].to(dtype).sub_(share), tile.T, alpha=2 - diagonal)
            advance()
        quadratic += products.mul_(own).sum(1, dtype=wide)
        linear += marks[:, rows].to(wide) @ row_sums[rows]
        if not points.is_cpu and len(parts) > 4:
            linear[0].item()  # keeps the progress bar in step with the device
    total = row_sums.sum()
    within = quadratic + 2 * share * linear - share**2 * total
    xx, xy, yy = normalisers(smaller, smaller, larger, larger, unbiased=True)
    return xx * within - 2 * xy * (linear - within) + yy * (total - 2 * linear + within), largest
