"""Row weights: from the user's tensors to `Operands`."""

from typing import Any

import torch
from torch import Tensor

from . import checks
from .autograd.modes import is_transformed
from .problem import sum_dtype

LARGEST_PADDING = 1e15  # squares of more could overflow float32
LIGHTEST_REST = 2.0**-52  # beside a weight of 1; a lighter rest gives the same unbiased estimate


def checked(name: str, weights: Any, rows_name: str, rows: Tensor) -> Tensor | None:
    if weights is None:
        return None
    if checks.tensor(name, weights).shape != rows.shape[:-1]:
        raise ValueError(
            f"{name} must have one entry for each row of {rows_name}, "
            f"so the shape {tuple(rows.shape[:-1])}, not {tuple(weights.shape)}"
        )
    checks.same_device(name, weights, rows_name, rows)
    return weights.to(sum_dtype(rows.device))


def clear_padding(rows: Tensor, weights: Tensor | None) -> Tensor:
    """Rows of weight 0 may hold anything, NaN included. Where their weights get gradients, usable values stay."""
    if weights is None:
        return rows
    padding = (weights == 0)[..., None]
    if weights.requires_grad or is_transformed():
        padding = padding & ~(rows.detach().abs() < min(LARGEST_PADDING, torch.finfo(rows.dtype).max))
    return rows.masked_fill(padding, 0)


def relative(weights: Tensor | None, unbiased: bool) -> Tensor | None:
    """Over their largest, so that equal weights are exactly 1 in any dtype. NaN where they are invalid."""
    if weights is None:
        return None
    constant = weights.detach()
    largest, at = constant.max(-1, keepdim=True)
    unit = largest.masked_fill(constant.amin(-1, keepdim=True) < 0, torch.nan)
    if not unbiased:
        return weights / unit
    # Without the pairs i = j, the rest counts however light it is. So it is lifted into the range of float32.
    rest = (constant / unit).scatter(-1, at, 0).sum(-1, keepdim=True)
    return weights / (unit * (rest / LIGHTEST_REST).clamp_max(1)).expand_as(weights).scatter(-1, at, unit)


def normalisers(x_weights: Tensor | None, y_weights: Tensor | None, unbiased: bool) -> Tensor | None:
    """`Operands.normalisers`, which make each side's relative weights sum to 1."""
    either = y_weights if x_weights is None else x_weights
    if either is None:
        return None
    (x_total, xx), (y_total, yy) = (
        (either.new_ones(either.shape[:-1]),) * 2 if w is None else _totals(w, unbiased) for w in (x_weights, y_weights)
    )
    blocks = torch.stack([xx, x_total * y_total, yy], -1).reciprocal()
    return blocks + 0 * blocks.detach().sum(-1, keepdim=True)  # one NaN: all NaN


def _totals(weights: Tensor, unbiased: bool) -> tuple[Tensor, Tensor]:
    """The weight of the rows, and of the pairs among them. The largest is kept apart, or the rest could cancel."""
    total = weights.sum(-1)
    if not unbiased:
        return total, total * total
    rest = weights.scatter(-1, weights.argmax(-1, keepdim=True), 0)
    largest, light = (weights - rest).sum(-1), rest.sum(-1)
    return total, light * (2 * largest + light) - rest.square().sum(-1)
