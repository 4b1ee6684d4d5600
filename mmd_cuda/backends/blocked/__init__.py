"""The PyTorch backend, for the CPU and every device without fused kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...problem import Buffers, Kind, Operands, Task, strips, upper_triangle
from ..batches import chunks
from . import neighbours
from .cloud import Cloud
from .matrix import Block, blocks, matrix, pullback
from .sweep import sweep
from .tiles import DifferenceTile, GramTile, open_tile, tile_side

KEPT_ENTRIES = 1 << 20
_ROUTINES: dict[Kind, Callable[[Task, Cloud, Buffers], None]] = {
    Kind.SWEEP: sweep,
    Kind.MATRIX: matrix,
    Kind.PULLBACK: pullback,
}

# glibc returns free memory above twice the largest block that it has ever freed. Unless it has seen a large one, as
# here, every tile faults its pages in anew, which can double the time.
bytes(30 << 20)


@torch.inference_mode()  # spares each of the many small calls the bookkeeping of autograd
def run(task: Task, operands: Operands, buffers: Buffers) -> None:
    if task.spec.linear:
        for part, outputs in chunks(operands, buffers, neighbours.together(task, operands.x.device)):
            neighbours.sweep(task, part, outputs)
        return
    rows, side = sum(task.sizes), tile_side(operands.x.device, task.features)
    together = max(1, min(side**2 // min(rows, side) ** 2, (1 << 22) // (rows * task.features)))
    for part, outputs in chunks(operands, buffers, together):
        _ROUTINES[task.kind](task, Cloud(task, part), outputs)


class Kept(NamedTuple):
    """The falls of a small matrix, which spare its pullback from making them again."""

    cloud: Cloud
    blocks: list[Block]

    @torch.inference_mode()
    def pull_back(self, task: Task, operands: Operands, buffers: Buffers) -> None:
        pullback(task, self.cloud, next(chunks(operands, buffers, 1))[1], self.blocks)


def is_worth_keeping(task: Task, x: torch.Tensor) -> bool:
    (n, m), is_single = task.sizes, x.ndim == 2 or len(x) == 1
    return x.is_cpu and is_single and max(n * (m or n), (n + m) * task.features) <= KEPT_ENTRIES


@torch.inference_mode()
def run_and_keep(task: Task, operands: Operands, buffers: Buffers) -> Kept:
    """`run` for a matrix that is worth keeping."""
    part, outputs = next(chunks(operands, buffers, 1))
    cloud = Cloud(task, part)
    ready = list(blocks(task, cloud, with_fall=True))
    matrix(task, cloud, outputs, ready)
    return Kept(cloud, [block._replace(values=None) for block in ready])


def describe(task: Task, operands: Operands) -> str:
    """How the tiles of one problem get their distances."""
    cloud = Cloud(task, next(chunks(operands, Buffers(), 1))[0])
    pairs = upper_triangle(strips(0, sum(task.sizes), tile_side(operands.x.device, task.features)))
    if not cloud.uses_products:
        return "ill-conditioned pairs cannot be ruled out, so all tiles use exact differences"
    tiles = (open_tile(cloud, *pair) for pair in pairs if cloud.is_radial and cloud.too_close is not None)
    mended = sum(isinstance(tile, DifferenceTile) or (isinstance(tile, GramTile) and tile.is_mended) for tile in tiles)
    if mended:
        return f"ill-conditioned pairs in {mended} of {len(pairs)} tiles use exact differences"
    if cloud.clumped:
        return "repeated or clumped rows are ill-conditioned in float32, so all tiles use matrix products in float64"
    return "the data is well conditioned, so all tiles use matrix products"
