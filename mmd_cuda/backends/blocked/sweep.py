"""The sweep in PyTorch: each unordered pair of strips once, or the whole of a small problem as one tile."""

import torch
from torch import Tensor

from ...problem import Buffers, Task, strips, sum_dtype
from .cloud import Cloud
from .tiles import Tile, open_tile, tile_side

ONE_TILE_ROWS = 256  # up to here the count of calls costs more than symmetry saves
LONG_SUM_ROWS = 4096  # beyond, a float32 sum over strips would lose what x and y do not cancel


def sweep(task: Task, cloud: Cloud, buffers: Buffers) -> None:
    (n, m), x = task.sizes, cloud.operands.x
    weights = x.new_ones(len(x), n + m, dtype=sum_dtype(x.device)) if cloud.weights is None else cloud.weights
    by_side = weights.new_zeros(len(x), n + m, 2)  # each row's weight, in the column of its side
    by_side[:, :n, 0], by_side[:, n:, 1] = weights[:, :n], weights[:, n:]
    coefficients = _coefficients(task, cloud, by_side)
    whole = n + m <= min(ONE_TILE_ROWS, tile_side(x.device, task.features))
    sums, pulls = (_one_tile if whole else _strip_pairs)(task, cloud, by_side, coefficients)

    if cloud.is_radial:
        sums -= cloud.at_zero * (by_side.sum(1, keepdim=True) - by_side)
        sums.masked_fill_((cloud.spread == 0) & (weights != 0)[..., None], 0)
    sums *= cloud.height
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
        pulls *= (cloud.gain * weights[..., None]).to(pulls.dtype)
        store_gradient(task, pulls, buffers.gradient)


def store_gradient(task: Task, pooled: Tensor, gradient: Tensor) -> None:
    """Copy the swept rows of the sides that want a gradient."""
    n, (x_rows, y_rows) = task.sizes[0], (rows * wanted for rows, wanted in zip(task.rows, task.gradient, strict=True))
    if gradient.shape == pooled.shape:
        gradient.copy_(pooled)
    else:
        gradient[:, :x_rows], gradient[:, x_rows:] = pooled[:, :x_rows], pooled[:, n : n + y_rows]


def _coefficients(task: Task, cloud: Cloud, like: Tensor) -> Tensor:
    """(batch, row side, column side). Filled entry by entry, since a copy from the host would sync."""
    entries, normalisers = like.new_empty(len(like), 4), cloud.operands.normalisers
    for entry, block in zip(entries.unbind(1), (0, 1, 1, 2), strict=True):
        entry.fill_(task.coefficients[block])
        if normalisers is not None:
            entry.mul_(normalisers[:, block])
    return entries.view(-1, 2, 2)


def _evaluate(task: Task, tile: Tile, with_fall: bool) -> tuple[Tensor, Tensor | None]:
    values, falls = tile.evaluate(with_fall)
    if tile.rows == tile.columns and (tile.cloud.is_radial or task.spec.unbiased):
        values.diagonal(0, 1, 2).zero_()
        if falls is not None and not tile.cloud.is_radial:
            falls.diagonal(0, 1, 2).zero_()
    return values, falls


def _one_tile(task: Task, cloud: Cloud, by_side: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor | None]:
    n, everything = task.sizes[0], slice(None)
    tile = open_tile(cloud, everything, everything)
    values, falls = _evaluate(task, tile, any(task.gradient))
    sums = values.to(by_side.dtype) @ by_side
    if falls is None:
        return sums, None
    column_weights = (coefficients @ by_side.mT).to(falls.dtype)
    falls[:, :n].mul_(column_weights[:, :1])
    falls[:, n:].mul_(column_weights[:, 1:])
    return sums, tile.pull(falls, on_columns=False)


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
