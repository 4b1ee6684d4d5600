"""The exact median of the squared distances in linear memory, with no host sync.

Non-negative floats sort as their bit patterns do. Each pass over the pairs counts 16 more bits of those that match the
answer's bits so far, and the counts give its next 16. `csrc/median.cu` does the same, 11 bits at a time.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .autograd.modes import is_traced, is_transformed
from .autograd.tiled import leading
from .backends import primitives
from .backends.blocked import cloud
from .moments import moments
from .problem import Operands, Spec, compute_dtype, pool, pooled_weights, strips, sum_dtype, upper_triangle
from .profiles import Family, Profile

DIGIT = 16
SIDE, CPU_SIDE = 2048, 1024  # of a tile; where there are several, the CPU's cache wants smaller ones
ACCELERATOR_LANES = 64  # copies of the counts, so that neighbouring threads add to different addresses
HEADROOM = 60  # bits from the unit of D up to the spread, which keep D in range beside an outlier too
_DISTANCES = Spec(Profile(Family.DISTANCE))
_FUSED = Spec(Profile(Family.DISTANCE, (2.0**-HEADROOM,)), precise=True)


def median_bandwidth(operands: Operands, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The lower median of D over the pairs `i < j` of rows with weight; the mean where that is 0.

    The ranks of a `group` hold the same operands and each count a share of the tiles.
    """
    x, y = operands.x.detach(), None if operands.y is None else operands.y.detach()
    points, weights = pool(x, y, compute_dtype(x.dtype)), pooled_weights(operands)
    live = None if weights is None else weights != 0
    if group is None and (is_transformed() or is_traced(x)):
        return _operator(points, live)
    return _median(points, live, group)


def _median(points: Tensor, live: Tensor | None, group: "dist.ProcessGroup | None") -> Tensor:
    weights = None if live is None else live.to(sum_dtype(live.device))
    if group is None and (fused := primitives.fused_median(Operands(points, None, weights), _FUSED)) is not None:
        return fused
    *batch, rows, d = points.shape
    points, live = points.reshape(-1, rows, d), None if live is None else live.reshape(-1, rows)
    spread = moments(Operands(points, None, live)).spread
    unit = torch.exp2(torch.frexp(spread).exponent.to(spread.dtype) - HEADROOM)  # a power of two keeps D exact
    side = CPU_SIDE if points.is_cpu and rows > SIDE else SIDE
    medians = []
    for part in strips(0, len(points), max(1, 2 * side**2 // rows**2)):
        pairs = _Pairs(points[part], None if live is None else live[part], unit[part], side)
        medians.append(pairs.sort() if rows <= side else pairs.select(group))
    in_units = torch.cat(medians)
    may_widen = cloud.can_branch(points.device) and points.dtype == torch.float32
    if may_widen and ((unit > 1) & (in_units < torch.finfo(torch.float32).tiny)).any():  # beside a fill value
        return _median(points.double(), live, group).reshape(batch)
    median = in_units * unit
    return torch.where((median > 0) & (median < torch.inf), median + 0 * spread, spread).reshape(batch)


class _Pairs:
    def __init__(self, points: Tensor, live: Tensor | None, unit: Tensor, side: int) -> None:
        self.points, self.live, self.unit = points, live, unit
        # All strips but the last are whole, so that nearly every tile divides into the lanes.
        self.cuts = upper_triangle([slice(start, start + side) for start in range(0, points.shape[1], side)])
        count = unit.new_full((len(unit),), points.shape[1], dtype=torch.int64) if live is None else live.sum(1)
        self.rank = ((count * (count - 1) // 2 - 1) // 2).clamp_min(0)[:, None]

    def _tiles(self, first: int = 0, step: int = 1) -> Iterator[Tensor]:
        """Tiles of D over the unit, with infinity for the pairs that do not count."""
        for rows, columns in self.cuts[first::step]:
            others = None if rows == columns else self.points[:, columns]
            tile = primitives.matrix(Operands(self.points[:, rows], others, bandwidth=self.unit), _DISTANCES)
            if rows == columns:
                tile += torch.full_like(tile[0], torch.inf).tril_()
            if self.live is not None:
                tile.masked_fill_(~(self.live[:, rows, None] & self.live[:, None, columns]), torch.inf)
            yield tile

    def sort(self) -> Tensor:
        """For a single tile."""
        distances = next(self._tiles()).flatten(1)
        if distances.is_cpu:  # NumPy's selection is many times faster than PyTorch's
            distances.numpy().partition(self.rank.unique().numpy())
        else:
            distances = distances.sort(1).values
        return distances.gather(1, self.rank)[:, 0]

    def select(self, group: "dist.ProcessGroup | None") -> Tensor:
        """For a single problem of several tiles."""
        share = () if group is None else (dist.get_rank(group), dist.get_world_size(group))
        integer = torch.int64 if self.points.dtype == torch.float64 else torch.int32
        lanes, top = 1 if cloud.can_branch(self.points.device) else ACCELERATOR_LANES, torch.iinfo(integer).bits - DIGIT
        rank, prefix = self.rank, torch.zeros_like(self.rank, dtype=integer)
        for shift in range(top, -1, -DIGIT):
            counts = rank.new_zeros(len(rank), 1 << DIGIT, lanes)
            for tile in self._tiles(*share):
                _count(counts, tile.view(integer) >> shift, None if shift == top else prefix)
            totals = counts.sum(2)
            if group is not None:
                dist.all_reduce(totals, group=group)
            passed = totals.cumsum(1) <= rank
            rank = rank - (totals * passed).sum(1, keepdim=True)
            prefix = (prefix << DIGIT) + passed.sum(1, keepdim=True, dtype=integer)
        return prefix.view(self.points.dtype)[:, 0]


def _count(counts: Tensor, bits: Tensor, prefix: Tensor | None) -> None:
    """Add to `counts` the last digit of each of the `bits` whose other digits are `prefix`."""
    last = (1 << DIGIT) - 1
    if cloud.can_branch(bits.device):  # picking out the few matches is cheaper than adding zeros for the rest
        matching = bits.numpy() if prefix is None else bits.numpy()[(bits >> DIGIT == prefix).numpy()]
        counts[0, :, 0] += torch.from_numpy(np.bincount(matching.ravel() & last, minlength=last + 1))
        return
    bits = bits.view(1, -1, math.gcd(bits.numel(), counts.shape[2]))
    matches = counts.new_ones(()).expand_as(bits) if prefix is None else (bits >> DIGIT == prefix).long()
    counts.scatter_add_(1, bits.bitwise_and_(last).long(), matches)


@torch.library.custom_op("mmd_cuda::median", mutates_args=())
def _operator(points: Tensor, live: Tensor | None) -> Tensor:
    return _median(points, live, None)


@_operator.register_fake
def _shape(points: Tensor, live: Tensor | None) -> Tensor:
    return points.new_empty(points.shape[:-2], dtype=sum_dtype(points.device))


def _mapped(info: Any, axes: Any, points: Tensor, live: Tensor | None) -> tuple[Tensor, int]:
    return _operator(leading(points, axes[0], info), None if live is None else leading(live, axes[1], info)), 0


_operator.register_vmap(_mapped)
