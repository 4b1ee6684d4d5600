"""The sweep in PyTorch: each unordered pair of strips once, or the whole of a small problem as one tile."""

from functools import lru_cache

import torch
from torch import Tensor

from ...problem import Buffers, Operands, Task, strips, sum_dtype
from ...profiles import Family
from .cloud import Cloud
from .tiles import Tile, open_tile, tile_side

ONE_TILE_ROWS = 512  # up to here the count of calls costs more than symmetry saves
LONG_SUM_ROWS = 4096  # beyond, a float32 sum over strips would lose what x and y do not cancel
PairWeights = tuple[Tensor, Tensor, Tensor]  # c w_i w_j in the tile's dtype, as a column in the sum dtype, and summed


def sweep(task: Task, cloud: Cloud, buffers: Buffers) -> None:
    x = cloud.operands.x
    if sum(task.sizes) <= min(ONE_TILE_ROWS, tile_side(x.device, task.features)) and not (
        task.row_sums or task.spec.share
    ):
        return _one_tile(task, cloud, buffers)
    n, (by_side, coefficients) = task.sizes[0], _weighting(task, cloud.operands, cloud.weights)
    sums, pulls = _strip_pairs(task, cloud, by_side, coefficients)
    weights = by_side.sum(2, keepdim=True)
    sums -= cloud.at_zero * (by_side.sum(1, keepdim=True) - by_side)
    sums.masked_fill_((weights != 0) & (cloud.spread == 0), 0).mul_(cloud.height)
    swept = [slice(0, task.rows[0]), slice(n, n + task.rows[1])]
    if task.rows != task.sizes:
        by_side, sums = (torch.cat([part[:, rows] for rows in swept], 1) for part in (by_side, sums))
    blocks = (by_side.mT @ sums).mul_(coefficients)
    for row, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
        if task.visits[row][column] != 1:
            blocks[:, row, column] *= task.visits[row][column]
    assert buffers.loss is not None
    buffers.loss.copy_(blocks.sum((1, 2)))
    if buffers.row_sums is not None:
        buffers.row_sums.copy_(sums)
    if buffers.gradient is not None and pulls is not None:
        pulls *= (cloud.gain * weights).to(pulls.dtype)
        store_gradient(task, pulls, buffers.gradient)


def store_gradient(task: Task, pooled: Tensor, gradient: Tensor) -> None:
    """Copy the swept rows of the sides that want a gradient."""
    n, (x_rows, y_rows) = task.sizes[0], (rows * wanted for rows, wanted in zip(task.rows, task.gradient, strict=True))
    if gradient.shape == pooled.shape:
        gradient.copy_(pooled)
    else:
        gradient[:, :x_rows], gradient[:, x_rows:] = pooled[:, :x_rows], pooled[:, n : n + y_rows]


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
    operands, everything = cloud.operands, slice(None)
    if cloud.branches and operands.normalisers is None and len(operands.x) == 1:
        pairs, column, total = _uniform_pair_weights(task, cloud.dtype)
    else:
        pairs, column, total = _pair_weights(task, operands, cloud.weights, cloud.dtype)
    tile = open_tile(cloud, everything, everything)
    values, falls = tile.evaluate(any(task.gradient))
    loss = torch.bmm(values.view(len(values), 1, -1).to(column.dtype), column).sub_(total * cloud.at_zero)
    assert buffers.loss is not None
    buffers.loss.copy_(loss.mul_(cloud.height * (cloud.spread != 0)).add_(0).view(-1))  # adding 0 turns -0 into 0
    if falls is not None and buffers.gradient is not None:
        pulls = tile.pull(falls.mul_(pairs), on_columns=False)
        store_gradient(task, pulls.mul_(cloud.cast(cloud.gain)), buffers.gradient)


def _evaluate(task: Task, tile: Tile, with_fall: bool) -> tuple[Tensor, Tensor | None]:
    values, falls = tile.evaluate(with_fall)
    if tile.rows == tile.columns and _skips_diagonal(task):
        values.diagonal(0, 1, 2).zero_()
        if falls is not None:
            falls.diagonal(0, 1, 2).zero_()
    return values, falls


def _strip_pairs(task: Task, cloud: Cloud, by_side: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor | None]:
    (n, m), longest = task.sizes, tile_side(by_side.device, task.features)
    parts = [  # side, rows, whether they are swept
        (side, rows, swept)
        for side, first in enumerate((0, n))
        for swept, start, stop in ((True, 0, task.rows[side]), (False, task.rows[side], task.sizes[side]))
        for rows in strips(first + start, first + stop, longest)
    ]
    weights = None if cloud.weights is None else cloud.weights.to(cloud.dtype)
    sums, pulls = torch.zeros_like(by_side), None
    if any(task.gradient):
        dtype = by_side.dtype if n + m > LONG_SUM_ROWS else cloud.dtype
        pulls = by_side.new_zeros(len(by_side), n + m, task.features, dtype=dtype)
        coefficients = coefficients.to(dtype)

    for k, row_part in enumerate(parts):
        for column_part in parts[k:]:
            ways = [(False, row_part, column_part), (True, column_part, row_part)][: 1 + (row_part != column_part)]
            ways = [(turned, own, other) for turned, own, other in ways if own[2] and task.visits[own[0]][other[0]]]
            if not ways:
                continue
            tile = open_tile(cloud, row_part[1], column_part[1])
            values, falls = _evaluate(task, tile, any(task.gradient[own[0]] for _, own, _ in ways))
            for turned, (side, rows, _), (other_side, others, _) in ways:
                factor = None if weights is None else weights[:, others, None] if turned else weights[:, None, others]
                sums[:, rows, other_side].add_((values if factor is None else values * factor).sum(2 - turned))
                if falls is not None and pulls is not None and task.gradient[side]:
                    pull = tile.pull(falls if factor is None else falls * factor, turned)
                    pulls[:, rows].addcmul_(pull, coefficients[:, side, other_side, None, None])
    return sums, pulls
