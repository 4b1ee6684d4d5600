"""Pairs that are too close for `|a|^2 + |b|^2 - 2ab`: whether they abound, which are equal, and their differences."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import strips
from .clumps import direction
from .products import add_product, product

GOLDEN_RATIO = (1 + 5**0.5) / 2
PROBED_WORK = 1 << 23  # pairs times features, from which a look ahead costs little
PROBED_ROWS = 64
CROWDED = 1 / 64  # the share of close pairs from which float64 products cost less than mending them
GATHERED = 1 << 18  # elements held at once, within the cache


def is_crowded(centred: Tensor, norms: Tensor, limits: Tensor) -> bool:
    """Judged by a few rows, which are spread so that they follow no period of the data."""
    rows = centred.shape[1]
    if centred.numel() * rows < PROBED_WORK:
        return False
    picked = [int(k * GOLDEN_RATIO % 1 * rows) for k in range(min(PROBED_ROWS, rows // 4))]
    index = torch.tensor(picked, device=centred.device)
    centred, norms, limits = (whole.index_select(1, index) for whole in (centred, norms, limits))
    t = add_product(norms + norms.mT, centred, centred.mT, alpha=-2)
    t.diagonal(0, 1, 2).fill_(torch.inf)
    return int((t < limits).count_nonzero()) > CROWDED * t.numel()


def equal_labels(points: Tensor, centred: Tensor) -> Tensor:
    """`(batch, rows)`: rows with one label are equal. Equal rows share one, unless another row sorts between them."""
    problems, rows, d = points.shape
    keys = product(centred, direction(d).to(centred.dtype).expand(problems, 1, d).mT)[..., 0]
    order, problem = keys.argsort(dim=1, stable=True), torch.arange(problems, device=points.device)[:, None]
    steps = torch.zeros_like(order)
    for part in strips(1, rows, max(1, GATHERED // (problems * d))):
        run = points[problem, order[:, part.start - 1 : part.stop]]
        steps[:, part] = (run[:, 1:] != run[:, :-1]).any(-1)
    return torch.empty_like(order).scatter_(1, order, steps.cumsum(1))


class ClosePairs(NamedTuple):
    """Each pair as two indices into the rows of all problems."""

    rows: Tensor
    columns: Tensor
    units: Tensor  # (pairs, 1), in float64, since they may pass the range of the rows
    dtype: torch.dtype  # of the differences

    def differences(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Column minus row, times the unit, for a few pairs at a time."""
        points = points.flatten(0, 1)
        for part in strips(0, len(self.rows), max(1, GATHERED // points.shape[1])):
            a, b = (points.index_select(0, index[part]).to(self.dtype) for index in (self.rows, self.columns))
            yield part, b.sub_(a).mul_(self.units[part])
