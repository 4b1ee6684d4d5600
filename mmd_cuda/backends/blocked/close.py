"""Pairs that are too close for `|a|^2 + |b|^2 - 2ab`: whether they abound, which are equal, and their differences."""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from ...problem import strips
from .clumps import direction
from .products import add_product, product
from .terms import Scalar

GOLDEN_RATIO = (1 + 5**0.5) / 2
PROBED_WORK = 1 << 23  # pairs times features, from which a look ahead costs little
PROBED_ROWS = 64
CROWDED = 1 / 64  # the share of close pairs from which float64 products cost less than mending them
GATHERED = 1 << 18  # elements held at once, within the cache


def is_crowded(centred: Tensor, norms: Tensor, limits: Tensor) -> bool:
    """Judged by a few rows."""
    rows = centred.shape[1]
    if centred.numel() * rows < PROBED_WORK:
        return False
    centred, norms, limits = (whole.index_select(1, _probed(rows)) for whole in (centred, norms, limits))
    t = add_product(norms + norms.mT, centred, centred.mT, alpha=-2)
    t.diagonal(0, 1, 2).fill_(torch.inf)
    return int((t < limits).count_nonzero()) > CROWDED * t.numel()


@lru_cache(maxsize=16)
def _probed(rows: int) -> Tensor:
    """Spread so that they follow no period of the data."""
    return torch.tensor([int(k * GOLDEN_RATIO % 1 * rows) for k in range(min(PROBED_ROWS, rows // 4))], device="cpu")


def equal_labels(x: Tensor, y: Tensor | None, centred: Tensor) -> Tensor:
    """`(batch, rows)`: rows with one label are equal. Equal rows share one, unless another row sorts between them."""
    (problems, rows, d), n = centred.shape, x.shape[1]
    keys = product(centred, direction(d).to(centred.dtype).expand(problems, 1, d).mT)[..., 0]
    order, problem = keys.argsort(dim=1, stable=True), torch.arange(problems, device=x.device)[:, None]
    steps = torch.zeros_like(order)
    for part in strips(1, rows, max(1, GATHERED // (problems * d))):
        index = order[:, part.start - 1 : part.stop]
        run = x[problem, index.clamp_max(n - 1)]
        if y is not None:
            run = run.where(index[..., None] < n, y[problem, (index - n).clamp_min(0)])
        steps[:, part] = (run[:, 1:] != run[:, :-1]).any(-1)
    return torch.empty_like(order).scatter_(1, order, steps.cumsum(1))


class ClosePairs:
    """`at` holds the problem, row and column of each pair, and `rows` and `columns` are the tile's as given."""

    def __init__(self, at: tuple[Tensor, ...], rows: Tensor, columns: Tensor, unit: Scalar, dtype: torch.dtype) -> None:
        self.at, self.rows, self.columns, self.dtype = at, rows, columns, dtype
        self.units = torch.as_tensor(unit, dtype=torch.float64, device=rows.device).view(-1, 1)  # may overflow float32
        self.parts = strips(0, len(at[0]), max(1, GATHERED // rows.shape[2]))
        self.kept = self._gather(*at) if len(self.parts) == 1 else None
        self.distances = torch.cat([steps.square().sum(-1) for _, steps in self.differences()])

    def _gather(self, problem: Tensor, row: Tensor, column: Tensor) -> Tensor:
        steps = self.columns[problem, column].to(self.dtype).sub_(self.rows[problem, row])
        return steps.mul_(self.units if len(self.units) == 1 else self.units[problem])

    def differences(self) -> Iterator[tuple[slice, Tensor]]:
        """Column minus row, times the unit, for a few pairs at a time."""
        for part in self.parts:
            yield part, self._gather(*(index[part] for index in self.at)) if self.kept is None else self.kept
