"""A kernel matrix and its pullback in PyTorch, tile by tile."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Buffers, Task, strips, upper_triangle
from .cloud import Cloud
from .pulls import Pulls
from .terms import cast
from .tiles import Tile, open_tile, tile_side


class Block(NamedTuple):
    tile: Tile
    columns: slice  # in the matrix
    mirrored: bool  # it stands for its mirror image too
    values: Tensor | None
    falls: Tensor | None


def blocks(task: Task, cloud: Cloud, with_fall: bool) -> Iterator[Block]:
    (n, m), longest = task.sizes, tile_side(cloud.operands.x.device, task.features)
    parts, first = strips(0, n, longest), n if m else 0
    for rows, columns in product(parts, strips(0, m, longest)) if m else upper_triangle(parts):
        tile = open_tile(cloud, rows, slice(first + columns.start, first + columns.stop))
        yield Block(tile, columns, not m and rows != columns, *tile.evaluate(with_fall))


def matrix(task: Task, cloud: Cloud, buffers: Buffers, ready: Iterable[Block] = ()) -> None:
    assert buffers.matrix is not None
    height = cast(cloud.height, cloud.dtype)
    for tile, columns, mirrored, values, _ in ready or blocks(task, cloud, with_fall=False):
        assert values is not None
        values = torch.mul(values, height, out=buffers.matrix[:, tile.rows, columns])
        if mirrored:
            buffers.matrix[:, columns, tile.rows] = values.mT


def pullback(task: Task, cloud: Cloud, buffers: Buffers, ready: Iterable[Block] = ()) -> None:
    cotangent, square = buffers.matrix, not task.sizes[1]
    assert cotangent is not None and buffers.gradient is not None
    pulls = Pulls(task, cloud, buffers.gradient, cloud.dtype)
    for tile, columns, mirrored, _, falls in ready or blocks(task, cloud, with_fall=True):
        assert falls is not None
        weights = cotangent[:, tile.rows, columns]
        falls = falls * (weights + cotangent[:, columns, tile.rows].mT if square else weights)
        if task.gradient[0]:
            tile.pull(falls, False, pulls)
        if mirrored or task.gradient[1]:
            tile.pull(falls, True, pulls)
    pulls.store(cloud.gain / 2)
