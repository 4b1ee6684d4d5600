"""Row weights: from the user's tensors to `Operands`."""

from typing import Any

import torch
from torch import Tensor

from . import checks
from .autograd.modes import is_transformed
from .problem import Operands, normalisers, sum_dtype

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


def weighted(x: Tensor, y: Tensor, x_weights: Tensor | None, y_weights: Tensor | None, unbiased: bool) -> Operands:
    """Operands of cleared rows and relative weights, with the normalisers that make each side sum to 1."""
    if x_weights is None and y_weights is None:
        return Operands(x, y)
    totals: list[Any] = []
    for rows, weights in ((x, x_weights), (y, y_weights)):
        if weights is None:
            totals += [rows.new_full(rows.shape[:-2], rows.shape[-2], dtype=sum_dtype(x.device))] * 2
        else:
            totals += [weights.sum(-1), weights.square().sum(-1) if unbiased else None]
    blocks = torch.stack(normalisers(totals[0], totals[1], totals[2], totals[3], unbiased), -1)
    return Operands(x, y, x_weights, y_weights, blocks + 0 * blocks.detach().sum(-1, keepdim=True))  # one NaN: all NaN
