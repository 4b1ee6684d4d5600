"""The mean squared distance of a pooled sample, in O(N d), and the bandwidth that follows from it."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .autograd.modes import is_traced, is_transformed
from .problem import Operands, Spec, pool, pooled_weights, sum_dtype

STRIP_ENTRIES = 1 << 18  # within the CPU's cache
WHOLE_ENTRIES = 1 << 21  # beyond this, faulting in a copy in float64 costs more than centring each strip anew


class Moments(NamedTuple):
    centred: Callable[[], Iterable[Tensor]]  # (..., N, d) in the sum dtype, as consecutive strips of rows
    norms: Tensor  # (..., N), squared
    spread: Tensor  # (...,): the mean of D over pairs of different rows; NaN if a row is not finite

    def scaled(self, factor: Tensor | float, dtype: torch.dtype) -> Tensor:
        """The centred rows times `factor`, rounded to `dtype` only then. May overwrite `centred`."""
        strips = iter(self.centred())
        first = next(strips)
        if first.shape[-2] == self.norms.shape[-1]:
            return first.mul_(factor).to(dtype)
        result, start = first.new_empty(*self.norms.shape, first.shape[-1], dtype=dtype), 0
        for strip in chain([first], strips):
            result.narrow(-2, start, strip.shape[-2]).copy_(strip.mul_(factor))
            start += strip.shape[-2]
        return result


def moments(operands: Operands) -> Moments:
    """Rows of weight 0 do not count. Identical rows give a spread of exactly 0."""
    x, y = operands.x.detach(), None if operands.y is None else operands.y.detach()
    weights = pooled_weights(operands)
    if weights is not None:
        return _of_live_rows(pool(x, y, sum_dtype(x.device)), weights != 0)
    sides = [x] if y is None else [x, y]
    if x.is_cpu and not (is_traced(x) or is_transformed()) and sum(map(Tensor.numel, sides)) > WHOLE_ENTRIES:
        return _in_strips(sides)
    points = pool(x, y, sum_dtype(x.device))
    points -= points[..., :1, :].clone()
    points -= points.mean(-2, keepdim=True)
    return _of_all_rows(lambda: [points], _norms(points))


def _norms(centred: Tensor) -> Tensor:
    return torch.linalg.vector_norm(centred, dim=-1).square()


def _of_all_rows(centred: Callable[[], Iterable[Tensor]], norms: Tensor) -> Moments:
    return Moments(centred, norms, norms.sum(-1) * (2 / max(norms.shape[-1] - 1, 1)))


def _of_live_rows(points: Tensor, live: Tensor) -> Moments:
    live = live.to(points.dtype)
    count = live.sum(-1)
    points = points - points.take_along_dim(live.argmax(-1)[..., None, None], -2)
    points -= live[..., None, :] @ points / count[..., None, None]
    norms = _norms(points)
    return Moments(lambda: [points], norms, 2 * (norms * live).sum(-1) / (count - 1).clamp_min(1))


def _in_strips(sides: list[Tensor]) -> Moments:
    first = sides[0][..., :1, :].to(sum_dtype(sides[0].device))
    parts = [part for side in sides for part in side.split(max(1, STRIP_ENTRIES // first.numel()), -2)]

    def shifted() -> Iterator[Tensor]:
        return (part.to(first.dtype, copy=True).sub_(first) for part in parts)

    def centred() -> Iterator[Tensor]:
        return (strip.sub_(mean) for strip in shifted())

    mean = sum(strip.sum(-2, keepdim=True) for strip in shifted()) / sum(side.shape[-2] for side in sides)
    return _of_all_rows(centred, torch.cat([_norms(strip) for strip in centred()], -1))


def settle_bandwidth(operands: Operands, spec: Spec, spread: Tensor) -> Tensor:
    """The bandwidth that a call uses: positive, or NaN if it or a row is invalid.

    Samples with no spread give the same result under every bandwidth, so 1 serves for them.
    """
    given = operands.bandwidth
    if given is None and spec.bandwidth:
        return spread * 0 + spec.bandwidth
    mean = spread.masked_fill(spread == 0, 1)
    if given is None:
        return mean
    return torch.where(given == 0, mean, given) + (spread * 0 + given.detach().sqrt() * 0)


def settle_number(operands: Operands, spec: Spec, spread: float) -> float:
    """`settle_bandwidth` for one problem on the host, where Python's arithmetic is much cheaper than PyTorch's."""
    bandwidth = (spec.bandwidth if operands.bandwidth is None else operands.bandwidth.item()) or spread or 1.0
    return bandwidth if 0 < bandwidth < math.inf and math.isfinite(spread) else math.nan


def term_widths(bandwidth: Any, spec: Spec) -> list[Any]:
    return [bandwidth * scale + spec.profile.epsilon for scale in spec.profile.scales]
