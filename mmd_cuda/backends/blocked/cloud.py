"""A batch of pooled samples made ready for tiles: centred, and in units of the widest term."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ...moments import moments
from ...problem import Kind, Operands, Task, compute_dtype, pool, pooled_weights, product_dtype, sum_dtype
from ...profiles import Family, origin
from .clumps import is_clumped
from .terms import FARTHEST, Scalar, Terms

# `|a|^2 + |b|^2 - 2ab` is trusted for a pair unless D + slack < CLOSE * |a|^2. `csrc/header.cuh` has the same rule.
CLOSE = 1 / 16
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
        self.rounding = torch.finfo(self.dtype).eps / torch.finfo(compute_dtype(task.dtype)).eps  # below 1 if widened
        self.centred = sample.scaled(terms.unit, self.dtype)
        self.norms = (sample.norms.unsqueeze(-1) / terms.widest).to(self.dtype)
        if self.weights is not None and not task.row_sums:  # padding rows often coincide: keep them from looking close
            self.norms += (self.weights == 0)[..., None] * (1 + self.norms)
        self.largest_norm = self.norms.max().item() if self.branches else math.inf
        if self.branches and not self.largest_norm < FARTHEST:  # products would overflow, or one problem is NaN
            self.uses_products = bool(self.norms.nan_to_num(0).max() < FARTHEST)

    @cached_property
    def points(self) -> Tensor:
        """The rows as given, for exact differences and inner products."""
        return pool(self.operands.x, self.operands.y, self.dtype)

    @cached_property
    def too_close(self) -> Tensor | None:
        """For each row, the `t` below which products are not trusted; None if no pair can be that close."""
        slack = min(self.profile.scales) / max(self.profile.scales) / max(self.steepness, 1)
        close = CLOSE * min(1, 256 * self.rounding)
        if not self.branches or (slack and close * self.largest_norm <= slack):
            return None
        limit = close * self.norms - slack + torch.finfo(self.dtype).tiny
        if self.profile.family == Family.GAUSSIAN:
            limit = limit.minimum(GAUSSIAN_REACH + BLUR * self.norms)
        return limit
