"""A radial kernel's terms under the bandwidth that a call settles on."""

import math
from typing import Any

import torch
from torch import Tensor

from ...moments import settle_bandwidth, settle_number, term_widths
from ...problem import Operands, Task, compute_dtype
from ...profiles import LOG2_E, Family, decay, largest_exponent, origin, radial

FARTHEST = 1e30  # distances are capped here, so that 0 * distance stays 0
OUT_OF_REACH = 1e4  # from here an exponential's fall is 0, or the distance would magnify the floor under it

Scalar = Any  # one for each problem: a (batch, 1, 1) tensor, or a float for a single problem on the CPU


def cast(value: Scalar, dtype: torch.dtype) -> Scalar:
    return value.to(dtype) if isinstance(value, Tensor) else value


class Terms:
    """`t` is a squared distance over the widest term's width, and a *fall* is minus the derivative in `t`."""

    def __init__(self, task: Task, operands: Operands, spread: Tensor, branches: bool) -> None:
        self.profile = profile = task.spec.profile
        self.spread: Scalar
        self.bandwidth: Scalar
        if branches and spread.numel() == 1:
            self.spread = spread.item()
            self.bandwidth = settle_number(operands, task.spec, self.spread)
        else:
            self.spread = spread[:, None, None]
            self.bandwidth = settle_bandwidth(operands, task.spec, spread)[:, None, None]
        bandwidth, mix = self.bandwidth, operands.mix
        self.widest = bandwidth * max(profile.scales) + profile.epsilon
        self.unit = self.widest**-0.5
        self.height = bandwidth**0.5 if profile.family == Family.ENERGY else bandwidth * 0 + 1

        self.rates: list[Scalar] = [max(profile.scales) / scale for scale in profile.scales]
        negligible = 4 * torch.finfo(compute_dtype(task.dtype)).eps * min(profile.scales)
        regular = not profile.epsilon or (isinstance(bandwidth, float) and profile.epsilon <= negligible * bandwidth)
        if not regular:
            self.rates = [self.widest / width for width in term_widths(bandwidth, task.spec)]
        self.amplitudes: list[Scalar] = list(profile.amplitudes)
        if mix is not None:
            self.amplitudes = [a * mix[:, s, None, None] for s, a in enumerate(profile.amplitudes)]
        self.is_ladder = profile._replace(moment=False).is_ladder and regular and mix is None

    def kernel(self, t: Tensor, with_fall: bool, largest: float) -> tuple[Tensor, Tensor | None]:
        """The kernel's value and fall, in tensors of their own. May overwrite `t`, which is at most `largest`."""
        moment = self.profile.moment
        may_be_far = self.profile.family < Family.RATIONAL_QUADRATIC and not largest < OUT_OF_REACH
        far = t > OUT_OF_REACH if may_be_far and (with_fall or moment) else None
        own, needs_fall = t.clone() if moment else t, with_fall or moment
        values, falls = _ladder(own, needs_fall, largest) if self.is_ladder else self._mixture(own, needs_fall)
        if far is not None and falls is not None:
            falls.masked_fill_(far, 0)
        return (falls.mul_(t), None) if moment and falls is not None else (values, falls)

    def exact_kernel(self, t: Tensor, with_fall: bool, largest: float) -> tuple[Tensor, Tensor | None]:
        """`kernel` of a `t` from exact differences. Rows that coincide, or whose `t` overflows, do not pull."""
        idle = (t.clamp_max_(FARTHEST) == 0) | (t == FARTHEST)
        values, falls = self.kernel(t, with_fall, largest)
        return values, None if falls is None else falls.masked_fill_(idle, 0)

    def _mixture(self, t: Tensor, with_fall: bool) -> tuple[Tensor, Tensor | None]:
        if self.profile.family != Family.GAUSSIAN and origin(self.profile)[1] < math.inf:
            t.clamp_min_(0)  # at a cusp, close pairs are exact
        values = falls = None
        for rate, amplitude in zip(self.rates, self.amplitudes, strict=True):
            scaled = t if isinstance(rate, float) and rate == 1 else t * cast(rate, t.dtype)
            value, fall = radial(self.profile, scaled, with_fall)
            if fall is not None:
                falls = _accumulate(falls, fall.clone() if fall is value and falls is None else fall, amplitude * rate)
            values = _accumulate(values, value, amplitude)
        assert values is not None
        return values, falls


def _ladder(t: Tensor, with_fall: bool, largest: float) -> tuple[Tensor, Tensor | None]:
    """With `p = exp(-t)`: the value is p + p^2 + p^4 + p^8 + p^16, and the fall p + 2 p^2 + ... + 16 p^16.

    Squaring doubles an error, so p^4 gets its own exponential.
    """
    floor = -largest_exponent(t.dtype) / 2
    underflows = not 16 * largest < -3 * floor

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
