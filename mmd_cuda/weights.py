"""Row weights: from the user's tensors to `Operands`."""

from typing import Any

import torch
from torch import Tensor

from . import checks
from .autograd.modes import is_transformed
from .problem import pair_weights, sum_dtype

LARGEST_PADDING = 1e15  # squares of more could overflow float32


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


def relative(weights: Tensor | None) -> Tensor | None:
    """Over their largest, so that equal weights are exactly 1 in any dtype. NaN where they are invalid."""
    if weights is None:
        return None
    constant = weights.detach()
    return weights / constant.amax(-1, keepdim=True).masked_fill(constant.amin(-1, keepdim=True) < 0, torch.nan)


def normalisers(x_weights: Tensor | None, y_weights: Tensor | None, unbiased: bool) -> Tensor | None:
    """`Operands.normalisers`, which make each side's relative weights sum to 1."""
    either = y_weights if x_weights is None else x_weights
    if either is None:
        return None
    x, y = (
        (either.new_ones(either.shape[:-1]), 0) if w is None else (w.sum(-1), w.square().sum(-1) if unbiased else 0)
        for w in (x_weights, y_weights)
    )
    blocks = torch.stack(pair_weights(x, y, unbiased), -1).reciprocal()
    return blocks + 0 * blocks.detach().sum(-1, keepdim=True)  # one NaN: all NaN
