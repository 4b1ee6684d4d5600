"""One block of pairs: its kernel values, and its *pull* on the rows and columns, from which gradients are made."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...problem import strips
from ...profiles import polynomial
from .close import ClosePairs
from .cloud import Cloud
from .products import add_product, add_square, product
from .pulls import Pulls
from .terms import cast

CPU_SIDE, ACCELERATOR_SIDE = 512, 2048
WIDE_FEATURES = 1024  # from here the products outweigh the kernel, and they run faster on tiles of twice the side
CPU_DIFFERENCES, ACCELERATOR_DIFFERENCES = 1 << 19, 1 << 23  # elements held at once
FEW_CLOSE = 1 / 512  # from this share of a tile, pairs of equal rows are set aside
MANY_CLOSE = 1 / 4  # from this share, differences of all pairs cost less than gathering the close ones


class Tile(ABC):
    def __init__(self, cloud: Cloud, rows: slice, columns: slice) -> None:
        self.cloud, self.rows, self.columns = cloud, rows, columns

    @abstractmethod
    def evaluate(self, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        """The kernel's values and falls. Call it once."""

    @abstractmethod
    def pull(self, falls: Tensor, on_columns: bool, pulls: Pulls) -> None:
        """Add `sum over j of falls[i, j] * (z_j - z_i)` for each row `i`, or the like for each column."""

    def _is_wide_square(self) -> bool:
        """Whether it pays to copy the products below the diagonal."""
        return self.rows == self.columns and self.cloud.branches and self.cloud.operands.x.shape[2] >= WIDE_FEATURES

    def _oriented(self, falls: Tensor, on_columns: bool) -> tuple[Tensor, slice, slice]:
        return (falls.mT, self.columns, self.rows) if on_columns else (falls, self.rows, self.columns)


class InnerProductTile(Tile):
    """For `Polynomial`, whose pull is `sum over j of slope[i, j] * z_j`."""

    def evaluate(self, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        points = self.cloud.points
        own = points[:, self.rows]
        if self._is_wide_square():
            products = add_square(own.new_zeros(len(own), own.shape[1], own.shape[1]), own)
        else:
            products = product(own, points[:, self.columns].mT)
        return polynomial(self.cloud.profile, products, points.shape[-1], with_fall)

    def pull(self, falls: Tensor, on_columns: bool, pulls: Pulls) -> None:
        falls, own, others = self._oriented(falls, on_columns)
        add_product(pulls.total[:, own], falls, self.cloud.points[:, others])


class DifferenceTile(Tile):
    """Exact differences, a few rows at a time."""

    def _differences(self, own: slice, others: slice) -> list[tuple[slice, Tensor, Tensor]]:
        a, b = (self.cloud.given(rows).to(self.cloud.dtype) for rows in (own, others))
        a, b = a[:, :, None], b.contiguous()[:, None]
        budget = CPU_DIFFERENCES if self.cloud.branches else ACCELERATOR_DIFFERENCES
        return [(part, a[:, part], b) for part in strips(0, a.shape[1], max(1, budget // b.numel()))]

    def evaluate(self, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        unit = cast(self.cloud.terms.unit, self.cloud.dtype)
        unit = unit[..., None] if isinstance(unit, Tensor) else unit
        parts = [(b - a).mul_(unit).square_().sum(-1) for _, a, b in self._differences(self.rows, self.columns)]
        return self.cloud.terms.exact_kernel(torch.cat(parts, 1), with_fall, 4 * self.cloud.largest_norm)

    def pull(self, falls: Tensor, on_columns: bool, pulls: Pulls) -> None:
        falls, own, others = self._oriented(falls, on_columns)
        parts = [(b - a).mul_(falls[:, part, :, None]).sum(2) for part, a, b in self._differences(own, others)]
        pulls.total[:, own].add_(torch.cat(parts, 1).mul_(self.cloud.terms.unit))


class GramTile(Tile):
    """`|a|^2 + |b|^2 - 2ab`, with exact differences for the few pairs that are too close for it."""

    def __init__(self, cloud: Cloud, rows: slice, columns: slice) -> None:
        super().__init__(cloud, rows, columns)
        self.t = cloud.norms[:, rows] + cloud.norms[:, columns].mT
        if self._is_wide_square():
            add_square(self.t, cloud.centred[:, rows], alpha=-2)
        else:
            add_product(self.t, cloud.centred[:, rows], cloud.centred[:, columns].mT, alpha=-2)
        self.close: ClosePairs | None = None
        self.equal: Tensor | None = None  # marks pairs of equal rows, where they are many
        self.is_usable = cloud.too_close is None or self._mend(cloud.too_close[:, rows])
        if rows == columns:
            self.t.diagonal(0, 1, 2).zero_()

    @property
    def is_mended(self) -> bool:
        return self.close is not None or self.equal is not None

    def _mend(self, limit: Tensor) -> bool:
        """Recompute the close pairs, unless there are so many that a `DifferenceTile` is the better way."""
        t, cloud = self.t, self.cloud
        if self.rows == self.columns:
            t.diagonal(0, 1, 2).fill_(torch.inf)
        problem, row = (t.amin(-1) < limit[..., 0]).nonzero(as_tuple=True)
        if not len(row):
            return True
        close = t[problem, row] < limit[problem, row]
        suspect, column = close.nonzero(as_tuple=True)
        if len(column) > FEW_CLOSE * t.numel():
            self.equal = cloud.labels[:, self.rows, None] == cloud.labels[:, None, self.columns]
            t.masked_fill_(self.equal, 0)
            suspect, column = (close & ~self.equal[problem, row]).nonzero(as_tuple=True)
        if len(column) > MANY_CLOSE * t.numel():
            return False
        if len(column):
            at = problem[suspect], row[suspect], column
            self.close = ClosePairs(at, cloud.given(self.rows), cloud.given(self.columns), cloud.terms.unit, t.dtype)
            t[at] = self.close.distances
        return True

    def evaluate(self, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        values, falls = self.cloud.terms.kernel(self.t, with_fall, 4 * self.cloud.largest_norm)
        if falls is not None:
            if self.rows == self.columns:
                falls.diagonal(0, 1, 2).zero_()
            if self.equal is not None:
                falls.masked_fill_(self.equal, 0)
            if self.close is not None:
                falls[self.close.at] = falls[self.close.at].masked_fill_(self.close.distances == 0, 0)
        return values, falls

    def pull(self, falls: Tensor, on_columns: bool, pulls: Pulls) -> None:
        total = pulls.total
        if self.close is not None:
            (problem, row, column), exact = self.close.at, falls[self.close.at][:, None]
            at = problem * total.shape[1] + (column + self.columns.start if on_columns else row + self.rows.start)
            for part, steps in self.close.differences():
                steps = (steps * exact[part]).to(total.dtype)
                total.view(-1, total.shape[-1]).index_add_(0, at[part], steps, alpha=-1 if on_columns else 1)
            falls = falls.index_put(self.close.at, falls.new_zeros(()))
        falls, own, others = self._oriented(falls, on_columns)
        add_product(total[:, own], falls, self.cloud.centred[:, others])
        pulls.add_falls(own, falls.sum(-1, keepdim=True))


def open_tile(cloud: Cloud, rows: slice, columns: slice) -> Tile:
    """The fastest kind of tile that is accurate for these pairs."""
    if not cloud.is_radial:
        return InnerProductTile(cloud, rows, columns)
    if cloud.uses_products:
        tile = GramTile(cloud, rows, columns)
        if tile.is_usable:
            return tile
    return DifferenceTile(cloud, rows, columns)


def tile_side(device: torch.device, features: int) -> int:
    """Rows and columns of a tile: on the CPU within the cache, unless the rows are wide."""
    side = CPU_SIDE * (1 + (features >= WIDE_FEATURES)) if device.type == "cpu" else ACCELERATOR_SIDE
    return max(16, min(side, (1 << 22) // features))
