"""The mean squared distance of a pooled sample, in O(N d), and the bandwidth that follows from it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .problem import Operands, Spec, pool, pooled_weights, sum_dtype


class Moments(NamedTuple):
    centred: Tensor  # (..., N, d), in the sum dtype
    norms: Tensor  # (..., N), squared
    spread: Tensor  # (...,): the mean of D over pairs of different rows; NaN if a row is not finite


def moments(operands: Operands) -> Moments:
    """Rows of weight 0 do not count. Identical rows give a spread of exactly 0."""
    x, y = operands.x.detach(), None if operands.y is None else operands.y.detach()
    points, weights = pool(x, y, sum_dtype(x.device)), pooled_weights(operands)
    if weights is None:
        points -= points[..., :1, :].clone()
        points -= points.mean(-2, keepdim=True)
        norms = torch.linalg.vector_norm(points, dim=-1).square()
        return Moments(points, norms, norms.sum(-1) * (2 / max(points.shape[-2] - 1, 1)))
    live = (weights != 0).to(points.dtype)
    count = live.sum(-1)
    points = points - points.take_along_dim(live.argmax(-1)[..., None, None], -2)
    points -= live[..., None, :] @ points / count[..., None, None]
    norms = torch.linalg.vector_norm(points, dim=-1).square()
    return Moments(points, norms, 2 * (norms * live).sum(-1) / (count - 1).clamp_min(1))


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
