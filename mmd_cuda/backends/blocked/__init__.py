"""The PyTorch backend, for the CPU and every device without fused kernels."""

import torch

from ...problem import Buffers, Kind, Operands, Task, strips, upper_triangle
from ..batches import chunks
from .cloud import Cloud
from .matrix import matrix, pullback
from .sweep import sweep
from .tiles import DifferenceTile, GramTile, open_tile, tile_side

_ROUTINES = {Kind.SWEEP: sweep, Kind.MATRIX: matrix, Kind.PULLBACK: pullback}

# glibc returns free memory above twice the largest block that it has ever freed. Unless it has seen a large one, as
# here, every tile faults its pages in anew, which can double the time.
bytes(30 << 20)


@torch.inference_mode()  # spares each of the many small calls the bookkeeping of autograd
def run(task: Task, operands: Operands, buffers: Buffers) -> None:
    rows, side = sum(task.sizes), tile_side(operands.x.device, task.features)
    together = max(1, min(side**2 // min(rows, side) ** 2, (1 << 22) // (rows * task.features)))
    for part, outputs in chunks(operands, buffers, together):
        _ROUTINES[task.kind](task, Cloud(task, part), outputs)


def describe(task: Task, operands: Operands) -> str:
    """How the tiles of one problem get their distances."""
    cloud = Cloud(task, next(chunks(operands, Buffers(), 1))[0])
    pairs = upper_triangle(strips(0, sum(task.sizes), tile_side(operands.x.device, task.features)))
    if not cloud.uses_products:
        return "ill-conditioned pairs cannot be ruled out, so all tiles use exact differences"
    tiles = (open_tile(cloud, *pair) for pair in pairs if cloud.is_radial and cloud.too_close is not None)
    mended = sum(
        isinstance(tile, DifferenceTile) or (isinstance(tile, GramTile) and bool(tile.close)) for tile in tiles
    )
    if mended:
        return f"ill-conditioned pairs in {mended} of {len(pairs)} tiles use exact differences"
    return "the data is well conditioned, so all tiles use matrix products"
