"""A kernel matrix and its pullback in PyTorch, tile by tile."""

from collections.abc import Iterator

import torch

from ...problem import Buffers, Task, strips, upper_triangle
from .cloud import Cloud
from .sweep import store_gradient
from .tiles import Tile, open_tile, tile_side


def _tiles(task: Task, cloud: Cloud) -> Iterator[tuple[Tile, slice, bool]]:
    """Each tile, its columns in the matrix, and whether it stands for its mirror image too."""
    (n, m), longest = task.sizes, tile_side(cloud.operands.x.device, task.features)
    if not m:
        for rows, columns in upper_triangle(strips(0, n, longest)):
            yield open_tile(cloud, rows, columns), columns, rows != columns
    for rows in strips(0, n, longest):
        for columns in strips(0, m, longest):
            yield open_tile(cloud, rows, slice(n + columns.start, n + columns.stop)), columns, False


def matrix(task: Task, cloud: Cloud, buffers: Buffers) -> None:
    assert buffers.matrix is not None
    height = cloud.cast(cloud.height)
    for tile, columns, mirrored in _tiles(task, cloud):
        values = torch.mul(tile.evaluate(with_fall=False)[0], height, out=buffers.matrix[:, tile.rows, columns])
        if mirrored:
            buffers.matrix[:, columns, tile.rows] = values.mT


def pullback(task: Task, cloud: Cloud, buffers: Buffers) -> None:
    cotangent, square = buffers.matrix, not task.sizes[1]
    assert cotangent is not None and buffers.gradient is not None
    pulls = cotangent.new_zeros(len(cotangent), sum(task.sizes), task.features, dtype=cloud.dtype)
    for tile, columns, mirrored in _tiles(task, cloud):
        falls = tile.evaluate(with_fall=True)[1]
        assert falls is not None
        weights = cotangent[:, tile.rows, columns]
        falls *= weights + cotangent[:, columns, tile.rows].mT if square else weights
        if task.gradient[0]:
            pulls[:, tile.rows].add_(tile.pull(falls, on_columns=False))
        if mirrored or task.gradient[1]:
            pulls[:, tile.columns].add_(tile.pull(falls, on_columns=True))
    store_gradient(task, pulls.mul_(cloud.cast(cloud.gain / 2)), buffers.gradient)
