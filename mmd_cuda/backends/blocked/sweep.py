"""The sweep in PyTorch: each unordered pair of strips once, or the whole of a small problem as one tile."""

from functools import lru_cache

import torch
from torch import Tensor

from ...problem import Buffers, Operands, Task, compute_dtype, strips, sum_dtype
from ...profiles import Family
from .close import GOLDEN_RATIO
from .cloud import Cloud
from .pulls import Pulls
from .tiles import Tile, open_tile, tile_side

ONE_TILE_ROWS = 512  # up to here the count of calls costs more than symmetry saves
LOPSIDED = 4  # beyond this ratio of sizes the sides do not interleave, and float32 would lose what they do not cancel
PairWeights = tuple[Tensor, Tensor, Tensor]  # c w_i w_j in the tile's dtype, as a column in the sum dtype, and summed


def sweep(task: Task, cloud: Cloud, buffers: Buffers) -> None:
    x = cloud.operands.x
    if sum(task.sizes) <= min(ONE_TILE_ROWS, tile_side(x.device, task.features)) and not (
        task.row_sums or task.spec.share
    ):
        return _one_tile(task, cloud, buffers)
    n, (by_side, coefficients) = task.sizes[0], _weighting(task, cloud.operands, cloud.weights)
    dtype = by_side.dtype if max(task.sizes) > LOPSIDED * min(task.sizes) else cloud.dtype
    pulls = None if buffers.gradient is None else Pulls(task, cloud, buffers.gradient, dtype)
    largest = coefficients.abs().amax((1, 2), keepdim=True).clamp_min_(torch.finfo(coefficients.dtype).tiny)
    sums = _strip_pairs(task, cloud, coefficients / largest, pulls)
    weights = by_side.sum(2, keepdim=True)
    # Weights of 1 are summed apart, so that one that dwarfs the rest costs no digits.
    for part in (by_side,) if cloud.weights is None else (by_side.trunc(), by_side.frac()):
        sums -= cloud.at_zero * (part.sum(1, keepdim=True) - part)
    sums.masked_fill_((weights != 0) & (cloud.spread == 0), 0).mul_(cloud.height)
    swept = [slice(0, task.rows[0]), slice(n, n + task.rows[1])]
    if task.rows != task.sizes:
        by_side, sums = (torch.cat([part[:, rows] for rows in swept], 1) for part in (by_side, sums))
    blocks = (by_side[..., None] * sums[:, :, None]).sum(1).mul_(coefficients)  # pairwise, unlike a product
    for row, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
        if task.visits[row][column] != 1:
            blocks[:, row, column] *= task.visits[row][column]
    assert buffers.loss is not None
    buffers.loss.copy_(blocks.sum((1, 2)))
    if buffers.row_sums is not None:
        buffers.row_sums.copy_(sums)
    if pulls is not None:
        pulls.store(cloud.gain * weights * largest)


def _weighting(task: Task, operands: Operands, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's weight in the column of its side, and the coefficients as (batch, row side, column side)."""
    (n, m), x = task.sizes, operands.x
    by_side = x.new_zeros(len(x), n + m, 2, dtype=sum_dtype(x.device))
    for side, rows in enumerate((slice(0, n), slice(n, None))):
        by_side[:, rows, side] = 1 if weights is None else weights[:, rows]
    entries = by_side.new_empty(len(x), 4)  # filled one by one, since a copy from the host would sync
    for entry, block in zip(entries.unbind(1), (0, 1, 1, 2), strict=True):
        entry.fill_(task.coefficients[block])
        if operands.normalisers is not None:
            entry.mul_(operands.normalisers[:, block])
    return by_side, entries.view(-1, 2, 2)


def _skips_diagonal(task: Task) -> bool:
    return task.spec.unbiased or task.spec.profile.family != Family.POLYNOMIAL


def _pair_weights(task: Task, operands: Operands, weights: Tensor | None, dtype: torch.dtype) -> PairWeights:
    by_side, coefficients = _weighting(task, operands, weights)
    pairs = by_side @ coefficients @ by_side.mT
    if _skips_diagonal(task):
        pairs.diagonal(0, 1, 2).zero_()
    return pairs.to(dtype), pairs.flatten(1)[..., None], pairs.sum((1, 2), keepdim=True)


@lru_cache(maxsize=8)
def _uniform_pair_weights(task: Task, dtype: torch.dtype) -> PairWeights:
    return _pair_weights(task, Operands(torch.empty(1, 0, device="cpu"), None), None, dtype)


def _one_tile(task: Task, cloud: Cloud, buffers: Buffers) -> None:
    operands, everything = cloud.operands, slice(0, None)
    if cloud.branches and operands.normalisers is None and len(operands.x) == 1:
        pairs, column, total = _uniform_pair_weights(task, cloud.dtype)
    else:
        pairs, column, total = _pair_weights(task, operands, cloud.weights, cloud.dtype)
    tile = open_tile(cloud, everything, everything)
    values, falls = tile.evaluate(any(task.gradient))
    if compute_dtype(task.dtype) == column.dtype:  # with no digits to spare, the sum must be pairwise
        loss = values.sub_(cloud.at_zero).mul_(pairs).sum((1, 2), keepdim=True)
    else:
        loss = torch.bmm(values.view(len(values), 1, -1).to(column.dtype), column).sub_(total * cloud.at_zero)
    assert buffers.loss is not None
    buffers.loss.copy_(loss.mul_(cloud.height * (cloud.spread != 0)).add_(0).view(-1))  # adding 0 turns -0 into 0
    if falls is not None and buffers.gradient is not None:
        pulls = Pulls(task, cloud, buffers.gradient, cloud.dtype)
        tile.pull(falls.mul_(pairs), False, pulls)
        pulls.store(cloud.gain)


def _evaluate(task: Task, tile: Tile, with_fall: bool) -> tuple[Tensor, Tensor | None]:
    values, falls = tile.evaluate(with_fall)
    if tile.rows == tile.columns and _skips_diagonal(task):
        values.diagonal(0, 1, 2).zero_()
        if falls is not None:
            falls.diagonal(0, 1, 2).zero_()
    return values, falls


def _strips(task: Task, longest: int) -> list[tuple[int, slice, bool]]:
    """The side and the rows of each, and whether they are swept.

    The sides are interleaved, so that where x and y nearly cancel, a running pull stays as small as its result.
    """
    firsts = (0, task.sizes[0])
    parts = [
        (side, rows, swept)
        for side, first in enumerate(firsts)
        for swept, start, stop in ((True, 0, task.rows[side]), (False, task.rows[side], task.sizes[side]))
        for rows in strips(first + start, first + stop, longest)
    ]
    return sorted(parts, key=lambda part: (part[1].stop - firsts[part[0]]) / task.sizes[part[0]])


def _dithered(coefficient: Tensor, step: int, dtype: torch.dtype) -> Tensor:
    """Moved by up to a unit in the last place, differently at each step.

    A coefficient that was rounded the same way in every tile would tip the balance of x against y.
    """
    return (coefficient * (1 + torch.finfo(dtype).eps * (step * GOLDEN_RATIO % 1 - 0.5))).to(dtype)


def _strip_pairs(task: Task, cloud: Cloud, coefficients: Tensor, pulls: Pulls | None) -> Tensor:
    """Each row's weighted sums of values over x and over y. Adds to the pulls on the way."""
    parts = _strips(task, tile_side(coefficients.device, task.features))
    weights = None if cloud.weights is None else cloud.weights.to(cloud.dtype)
    sums = coefficients.new_zeros(len(coefficients), sum(task.sizes), 2)

    for k, row_part in enumerate(parts):
        for step, column_part in enumerate(parts[k:], 2 * k):
            ways = [(False, row_part, column_part), (True, column_part, row_part)][: 1 + (row_part != column_part)]
            ways = [(turned, own, other) for turned, own, other in ways if own[2] and task.visits[own[0]][other[0]]]
            if not ways:
                continue
            tile = open_tile(cloud, row_part[1], column_part[1])
            values, falls = _evaluate(task, tile, any(task.gradient[own[0]] for _, own, _ in ways))
            if falls is not None:
                falls *= _dithered(coefficients[:, row_part[0], column_part[0], None, None], step, cloud.dtype)
            for turned, (side, rows, _), (other_side, others, _) in ways:
                factor = None if weights is None else weights[:, others, None] if turned else weights[:, None, others]
                sums[:, rows, other_side].add_((values if factor is None else values * factor).sum(2 - turned))
                if falls is not None and pulls is not None and task.gradient[side]:
                    tile.pull(falls if factor is None else falls * factor, turned, pulls)
    return sums
