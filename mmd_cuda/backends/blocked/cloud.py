"""A batch of pooled samples made ready for tiles: centred, in units of the widest term, with the kernel's terms."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...moments import moments, settle_bandwidth, settle_number, term_widths
from ...problem import Kind, Operands, Task, compute_dtype, pool, pooled_weights, product_dtype, sum_dtype
from ...profiles import LOG2_E, Family, decay, largest_exponent, origin, radial
from .clumps import is_clumped

# `|a|^2 + |b|^2 - 2ab` is trusted for a pair unless D + slack < CLOSE * |a|^2. `csrc/header.cuh` has the same rule.
CLOSE = 1 / 16
GAUSSIAN_REACH = 30.0  # widths beyond which a Gaussian is too flat for the error of D to matter
BLUR = 2.0**-15  # times |a|^2: more than rounding can add to D
FARTHEST = 1e30  # distances are capped here, so that 0 * distance stays 0
OUT_OF_REACH = 1e4  # from here an exponential's fall is 0, or the distance would magnify the floor under it
CROWDED_FEATURES = 3  # at a cusp, so many pairs are then close that float64 costs less than mending them
FEW_ROWS = 32  # so few pairs do not average out the rounding of float32 products

Scalar = Any  # one for each problem: a (batch, 1, 1) tensor, or a float for a single problem on the CPU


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
    """`t` is a squared distance over the widest term's width, and a *fall* is minus the derivative in `t`."""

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
        norms, spread = sample.norms, sample.spread
        self.spread = spread.item() if self.branches and spread.numel() == 1 else spread[:, None, None]
        bandwidth: Scalar
        if isinstance(self.spread, float):
            bandwidth = settle_number(operands, task.spec, self.spread)
        else:
            bandwidth = settle_bandwidth(operands, task.spec, spread)[:, None, None]
        self.widest = bandwidth * max(profile.scales) + profile.epsilon
        self.unit = self.widest**-0.5
        self.height = bandwidth**0.5 if profile.family == Family.ENERGY else bandwidth * 0 + 1
        if self.branches and self.dtype == torch.float32:
            reach = self.spread / (bandwidth * min(profile.scales))
            self.clumped = is_clumped(sample, self.weights, reach.max().item() if isinstance(reach, Tensor) else reach)
            self.dtype = torch.float64 if self.clumped else self.dtype
        self.rounding = torch.finfo(self.dtype).eps / torch.finfo(compute_dtype(task.dtype)).eps  # below 1 if widened
        self.centred = sample.scaled(self.unit, self.dtype)
        self.norms = (norms.unsqueeze(-1) / self.widest).to(self.dtype)
        if self.weights is not None and not task.row_sums:  # padding rows often coincide: keep them from looking close
            self.norms += (self.weights == 0)[..., None] * (1 + self.norms)
        self.gain = 4 * self.unit * self.height
        self._set_terms(task, bandwidth)
        self.at_zero = 0.0 if profile.moment else value_at_zero * sum(self.amplitudes)
        self.largest_norm = self.norms.max().item() if self.branches else math.inf
        if self.branches and not self.largest_norm < FARTHEST:  # products would overflow, or one problem is NaN
            self.uses_products = bool(self.norms.nan_to_num(0).max() < FARTHEST)

    def cast(self, value: Scalar) -> Scalar:
        return value.to(self.dtype) if isinstance(value, Tensor) else value

    def _set_terms(self, task: Task, bandwidth: Scalar) -> None:
        profile, mix = self.profile, self.operands.mix
        self.rates: list[Scalar] = [max(profile.scales) / scale for scale in profile.scales]
        negligible = 4 * torch.finfo(compute_dtype(task.dtype)).eps * min(profile.scales)
        regular = not profile.epsilon or (isinstance(bandwidth, float) and profile.epsilon <= negligible * bandwidth)
        if not regular:
            self.rates = [self.cast(self.widest / width) for width in term_widths(bandwidth, task.spec)]
        self.amplitudes: list[Scalar] = list(profile.amplitudes)
        if mix is not None:
            self.amplitudes = [a * mix[:, s, None, None] for s, a in enumerate(profile.amplitudes)]
        self.is_ladder = profile._replace(moment=False).is_ladder and regular and mix is None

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

    def kernel(self, t: Tensor, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        """The kernel's value and fall, in tensors of their own. May overwrite `t`."""
        moment = self.profile.moment
        may_be_far = self.profile.family < Family.RATIONAL_QUADRATIC and not 4 * self.largest_norm < OUT_OF_REACH
        far = t > OUT_OF_REACH if may_be_far and (with_fall or moment) else None
        values, falls = self._terms(t.clone() if moment else t, with_fall or moment)
        if far is not None and falls is not None:
            falls.masked_fill_(far, 0)
        return (falls.mul_(t), None) if moment and falls is not None else (values, falls)

    def _terms(self, t: Tensor, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        if self.is_ladder:
            return self._ladder(t, with_fall)
        if self.profile.family != Family.GAUSSIAN and self.steepness < math.inf:  # at a cusp, close pairs are exact
            t.clamp_min_(0)
        values = falls = None
        for rate, amplitude in zip(self.rates, self.amplitudes, strict=True):
            scaled = t if isinstance(rate, float) and rate == 1 else t * rate
            value, fall = radial(self.profile, scaled, with_fall)
            if fall is not None:
                falls = _accumulate(falls, fall.clone() if fall is value and falls is None else fall, amplitude * rate)
            values = _accumulate(values, value, amplitude)
        assert values is not None
        return values, falls

    def _ladder(self, t: Tensor, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        """With `p = exp(-t)`: the value is p + p^2 + p^4 + p^8 + p^16, and the fall p + 2 p^2 + ... + 16 p^16.

        Squaring doubles an error, so p^4 gets its own exponential.
        """
        floor = -largest_exponent(self.dtype) / 2
        underflows = not 16 * (4 * self.largest_norm) < -3 * floor

        if underflows:
            power, p = decay(t, 4).clamp_min_(math.exp(floor)), decay(t).clamp_min_(math.exp(floor))
        else:
            power, p = (t * (-4 * LOG2_E)).exp2_(), t.mul_(-LOG2_E).exp2_()
        value = torch.addcmul(p, p, p)
        fall = torch.addcmul(value, p, p, out=p).add_(power, alpha=4) if with_fall else None
        value += power
        power.mul_(power)
        value += power
        if fall is not None:
            fall.add_(power, alpha=8)
        if underflows:
            power.clamp_min_(math.exp(floor))
        return value.addcmul_(power, power), None if fall is None else fall.addcmul_(power, power, value=16)


def _accumulate(total: Tensor | None, term: Tensor, factor: float | Tensor) -> Tensor:
    """`total + factor * term`, in the memory of `total`, or of `term` if it is the first."""
    if isinstance(factor, Tensor):
        factor = factor.to(term.dtype)
        return term.mul_(factor) if total is None else total.addcmul_(term, factor)
    if total is None:
        return term if factor == 1 else term.mul_(factor)
    return total.add_(term, alpha=factor)
