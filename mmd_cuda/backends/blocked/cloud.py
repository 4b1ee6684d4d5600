"""A batch of pooled samples made ready for tiles: centred, and in units of the widest term."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ...moments import Moments, moments
from ...problem import Kind, Operands, Task, compute_dtype, pool, pooled_weights, product_dtype, sum_dtype
from ...profiles import Family, origin
from .close import equal_labels, is_crowded
from .clumps import is_clumped
from .terms import FARTHEST, Scalar, Terms

# `|a|^2 + |b|^2 - 2ab` is trusted for a pair unless D + slack < CLOSE * |a|^2. `csrc/header.cuh` has the same rule.
CLOSE = 1 / 16
FLOAT64_CLOSE = CLOSE / 16  # its contract leaves that many more roundings
GAUSSIAN_REACH = 30.0  # widths beyond which a Gaussian is too flat for the error of D to matter
BLUR = 2.0**-15  # times |a|^2: more than rounding can add to D
CROWDED_FEATURES = 3  # at a cusp, so many pairs are then close that float64 costs less than mending them
FEW_ROWS = 32  # so few pairs do not average out the rounding of float32 products


def can_branch(device: torch.device) -> bool:
    """Whether reading a value on the host is free of a sync."""
    return device.type == "cpu"


def has_few_rows(task: Task) -> bool:
    """A polynomial's power magnifies each rounding, so in its loss one short side that counts is enough."""
    (n, m), (xx, xy, yy) = task.sizes, task.spec.blocks
    if task.kind != Kind.SWEEP or task.spec.profile.family != Family.POLYNOMIAL:
        return n + m <= FEW_ROWS
    return any(rows <= FEW_ROWS and (own or xy) for rows, own in ((n, xx), (m, yy)))


class Cloud:
    """A radial kernel has `terms`, `centred` and `norms`; a polynomial needs only `points`."""

    spread: Scalar
    at_zero: Scalar
    clumped = False

    def __init__(self, task: Task, operands: Operands) -> None:
        self.operands, self.profile = operands, task.spec.profile
        profile, device = self.profile, operands.x.device
        self.branches = can_branch(device)
        self.weights = pooled_weights(operands)
        self.is_radial = profile.family != Family.POLYNOMIAL

        # An accelerator cannot look for close pairs. Under the mean rule, float64 products resolve all that matter.
        value_at_zero, self.steepness = origin(profile)
        mean_rule = operands.bandwidth is None and not task.spec.bandwidth and min(profile.scales) > 1e-3
        wide = sum_dtype(device) != compute_dtype(task.dtype)
        self.uses_products = self.branches or (wide and mean_rule and self.steepness < 10)
        crowded = self.steepness == math.inf and task.features <= CROWDED_FEATURES
        widen = has_few_rows(task) or (self.is_radial and (crowded if self.branches else self.uses_products))
        self.dtype = sum_dtype(device) if widen else product_dtype(task.dtype, device)

        if not self.is_radial:
            total = self.points.sum((1, 2), keepdim=True).to(sum_dtype(device))
            self.at_zero, self.spread = 0.0, 1.0  # nothing is taken off, and no sample counts as without spread
            self.height: Scalar = total * 0 + 1  # NaN unless every row is finite
            self.gain: Scalar = 2 * self.height
            return
        sample = moments(operands)
        self.terms = terms = Terms(task, operands, sample.spread, self.branches)
        self.spread, self.height, self.gain = terms.spread, terms.height, 4 * terms.unit * terms.height
        self.at_zero = 0.0 if profile.moment else value_at_zero * sum(terms.amplitudes)
        if self.branches and self.dtype == torch.float32:
            reach = self.spread / (terms.bandwidth * min(profile.scales))
            self.clumped = is_clumped(sample, self.weights, reach.max().item() if isinstance(reach, Tensor) else reach)
            self.dtype = torch.float64 if self.clumped else self.dtype
        self._centre(task, sample)
        may_widen = self.dtype == torch.float32 and self.uses_products
        if may_widen and self.too_close is not None and is_crowded(self.centred, self.norms, self.too_close):
            del sample, self.centred
            self.clumped, self.dtype = True, torch.float64
            self._centre(task, moments(operands))

    def _centre(self, task: Task, sample: Moments) -> None:
        self.centred = sample.scaled(self.terms.unit, self.dtype)
        self.norms = (sample.norms.unsqueeze(-1) / self.terms.widest).to(self.dtype)
        if self.weights is not None and not task.row_sums:  # padding rows often coincide: keep them from looking close
            self.norms += (self.weights == 0)[..., None] * (1 + self.norms)
        self.largest_norm = self.norms.max().item() if self.branches else math.inf
        if self.branches and not self.largest_norm < FARTHEST:  # products would overflow, or one problem is NaN
            self.uses_products = bool(self.norms.nan_to_num(0).max() < FARTHEST)
        self.too_close = self._limits(compute_dtype(task.dtype))

    @cached_property
    def points(self) -> Tensor:
        """The rows as given, for inner products."""
        return pool(self.operands.x, self.operands.y, self.dtype)

    def given(self, rows: slice) -> Tensor:
        """A strip of the pooled rows as given, for exact differences. It is a view unless it spans both sides."""
        x, y = self.operands[:2]
        n, (start, stop, _) = x.shape[1], rows.indices(self.norms.shape[1])
        if y is None or stop <= n:
            return x[:, rows]
        in_y = y[:, max(start - n, 0) : stop - n]
        return in_y if start >= n else pool(x[:, start:], in_y, self.dtype)

    @cached_property
    def labels(self) -> Tensor:
        """Rows with one label are equal."""
        return equal_labels(self.operands.x, self.operands.y, self.centred)

    def _limits(self, given: torch.dtype) -> Tensor | None:
        """For each row, the `t` below which products are not trusted; None if no pair can be that close."""
        slack = min(self.profile.scales) / max(self.profile.scales) / max(self.steepness, 1)
        rounding = torch.finfo(self.dtype).eps / torch.finfo(given).eps  # below 1 if widened
        close = FLOAT64_CLOSE if given == torch.float64 else CLOSE * min(1, 256 * rounding)
        if not self.branches or (slack and close * self.largest_norm <= slack):
            return None
        limit = close * self.norms - slack + torch.finfo(self.dtype).tiny
        if self.profile.family == Family.GAUSSIAN:
            limit = limit.minimum(GAUSSIAN_REACH + BLUR * self.norms)
        return limit
