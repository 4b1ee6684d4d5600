"""Whether many rows are equal, as in discrete data, or form a clump. Their sums round one way, so need float64."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...moments import Moments

REPEATS = 2.0**-12  # the share of pairs of equal rows from which their rounding adds up
CLUMP_SHARE, CLUMP_ROWS = 1 / 8, 16  # a clump holds at least this share and this count of the rows
CLUMP_WIDTH, STEEP_CLUMP_WIDTH = 2.0**-5, 2.0**-3  # of the typical norm
STEEP_REACH = 8.0
STEPS = 2.0**16  # in the typical norm; rows on one step count as equal


def is_clumped(sample: Moments, weights: Tensor | None, reach: float) -> bool:
    """`reach` is the spread over the narrowest width. Rows are compared by one projection; a false alarm costs time."""
    problems, rows = sample.norms.shape
    with np.errstate(all="ignore"):  # NumPy's calls are the cheaper ones
        projections = np.concatenate([(strip @ direction(strip.shape[2])).numpy() for strip in sample.centred()], 1)
        keys = np.rint(projections * np.sqrt(STEPS**2 * rows / sample.norms.numpy().sum(1, keepdims=True)))
    if problems > 1:
        keys += np.arange(problems)[:, None] * 2.0**40
    keys = keys.ravel() if weights is None else keys[weights.detach().numpy() != 0]
    keys.sort()
    count, width = max(int(rows * CLUMP_SHARE), CLUMP_ROWS), CLUMP_WIDTH if reach < STEEP_REACH else STEEP_CLUMP_WIDTH
    if (keys[count:] < keys[:-count] + width * STEPS).any():
        return True
    equal_pairs = (np.arange(len(keys)) - keys.searchsorted(keys)).sum()
    return bool(2 * equal_pairs > problems * max(rows * rows * REPEATS, rows))


@lru_cache(maxsize=16)
def direction(features: int) -> Tensor:
    return torch.arange(1, features + 1, dtype=torch.float64, device="cpu").square().sin() * 2**0.5
