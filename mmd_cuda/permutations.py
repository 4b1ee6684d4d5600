"""The unbiased mmd2 of many splits of one pooled sample. Each sweep over the tiles serves many, as one product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .backends import primitives
from .backends.blocked.products import add_product
from .kernels import Kernel
from .moments import moments, settle_bandwidth
from .problem import Operands, Spec, pair_counts, product_dtype, strips, sum_dtype

CPU_SIDE, ACCELERATOR_SIDE = 1024, 4096
DRAWS_AT_ONCE, MARK_BYTES, RANDOM_KEYS = 2048, 1 << 27, 1 << 22
TIE_ROUNDINGS = 64  # draws tie within this many roundings of the largest kernel value, over the smaller side's rows


def draw(points: Tensor, smaller: int, kernels: list[Kernel], draws: int, seed: int) -> tuple[Tensor, Tensor]:
    """The statistics as `(kernels, draws)`, and for each kernel the distance within which two of them tie.

    Draw 0 is the observed split, whose smaller side is the leading rows. The others are random.
    """
    generator = torch.Generator(points.device).manual_seed(seed)
    # In random order the observed split's partial sums cancel, and so round, as those of every other draw do.
    order = torch.randperm(len(points), generator=generator, device=points.device)
    bound, observed = _bind(kernels, points[order]), order < smaller
    batches = strips(0, draws, max(1, min(DRAWS_AT_ONCE, MARK_BYTES // len(points))))
    parts = strips(0, len(points), CPU_SIDE if points.is_cpu else ACCELERATOR_SIDE)
    statistics, largest = (points.new_empty(len(kernels), size, dtype=sum_dtype(points.device)) for size in (draws, 1))
    tiles = len(batches) * len(kernels) * len(parts) * (len(parts) + 1) // 2
    with tqdm(total=tiles, desc="two_sample_test", unit="tile", delay=2, leave=False) as progress:
        for batch in batches:
            marks = _marks(observed, smaller, batch, generator)
            for k, (operands, spec) in enumerate(bound):
                statistics[k, batch], largest[k] = _statistics(operands, spec, marks, smaller, parts, progress.update)
            del marks
    rounding = torch.finfo(points.dtype).eps / smaller + torch.finfo(statistics.dtype).eps  # products, then last sums
    return statistics, TIE_ROUNDINGS * rounding * largest


def _bind(kernels: list[Kernel], points: Tensor) -> list[tuple[Operands, Spec]]:
    """Settle each bandwidth on the pooled sample, which no permutation changes. The median is found once."""
    bound, median, spread = [], None, moments(Operands(points, None)).spread
    for kernel in kernels:
        by_median = kernel.rule == "median"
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
    """The unbiased mmd2 of each draw, and the largest kernel value that counts in it.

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
            if diagonal:
                tile.fill_diagonal_(0)
            largest = largest.maximum(torch.stack(tile.aminmax()).abs().max())
            level = tile[:16].median() if level is None else level
            tile = tile.to(dtype).sub_(level)
            if diagonal:
                tile.fill_diagonal_(0)
            else:
                row_sums[columns] += tile.sum(0)
            row_sums[rows] += tile.sum(1)
            other = own if diagonal else marks[:, columns].to(dtype).sub_(share)
            add_product(products[None], other[None], tile.T[None], 2 - diagonal)
            advance()
        quadratic += products.mul_(own).sum(1, dtype=wide)
        linear += marks[:, rows].to(wide) @ row_sums[rows]
        if not points.is_cpu and len(parts) > 4:
            linear[0].item()  # keeps the progress bar in step with the device
    total = row_sums.sum()
    within = quadratic + 2 * share * linear - share**2 * total
    xx, xy, yy = (1 / pairs for pairs in pair_counts(smaller, larger, unbiased=True))
    return xx * within - 2 * xy * (linear - within) + yy * (total - 2 * linear + within), largest
