"""Inputs on which `|a|^2 + |b|^2 - 2ab` or float32 sums go wrong. Each gives x, y and the options of `get_MMD`."""

import torch


def _clusters(x, y, gap):
    centres = torch.randn(3, x.shape[1], device=x.device, dtype=x.dtype) * gap
    return [rows + centres[torch.arange(len(rows)) % 3] for rows in (x, y)]


def _with_row(rows, value, count=1):
    return torch.cat([rows[:count] + value, rows[count:]])


def _dominant(rows):
    return torch.cat([rows[:, :1] * 1e4, rows[:, 1:]], 1)


HARD_INPUTS = {
    "offset 1e3": lambda x, y: (x + 1e3, y + 1e3, {}),
    "offset 1e6": lambda x, y: (x + 1e6, y + 1e6, {}),
    "scale 1e-4": lambda x, y: (x * 1e-4, y * 1e-4, {}),
    "scale 1e-6": lambda x, y: (x * 1e-6, y * 1e-6, {}),
    "scale 1e20": lambda x, y: (x * 1e20, y * 1e20, {}),
    "dominant column": lambda x, y: (_dominant(x), _dominant(y), {}),
    "outlier": lambda x, y: (_with_row(x, 1e5), y, {}),
    "outliers together": lambda x, y: (_with_row(x, 1e3, 2), _with_row(y, 1e3), {}),
    "outlier, fixed bandwidth": lambda x, y: (_with_row(x, 1e8), y, {"fix_sigma": 20.0}),
    "duplicates": lambda x, y: (x[torch.arange(len(x)) % 5], torch.cat([x[:3], y[3:]]), {}),
    "binary features": lambda x, y: ((x > 1).to(x.dtype), (y > 1.2).to(x.dtype), {}),
    "clusters 1e3 apart": lambda x, y: (*_clusters(x, y, 1e3), {"fix_sigma": 10.0}),
    "clusters 1e6 apart": lambda x, y: (*_clusters(x, y, 1e6), {"fix_sigma": 10.0}),
    "clusters 10 apart": lambda x, y: (*_clusters(x, y, 10), {"fix_sigma": 10.0}),
    "nearly the same": lambda x, y: (x, x + 1e-3 * torch.randn_like(x), {}),
    "nearly the same, narrow": lambda x, y: (x, x + 0.1 * torch.randn_like(x), {"fix_sigma": 0.5}),
    "narrow bandwidth": lambda x, y: (x, y, {"fix_sigma": 1.0}),
    "every pair out of reach": lambda x, y: (x * 1e12, y * 1e12, {"fix_sigma": 1.0}),
    "wide bandwidth": lambda x, y: (x, y, {"fix_sigma": 1e6}),
}
