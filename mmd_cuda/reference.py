"""The naive formula, with its `N x N x d` tensor, to compare results with. It checks no argument."""

import torch
from torch import Tensor


def guassian_kernel(
    source: Tensor,
    target: Tensor,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
) -> Tensor:
    """The kernel matrix of `source` stacked on `target`."""
    rows = torch.cat([source, target])
    distances = (rows[:, None] - rows[None]).square().sum(-1)
    bandwidth = fix_sigma or distances.detach().sum() / (len(rows) * (len(rows) - 1))
    widths = [bandwidth * kernel_mul ** (step - kernel_num // 2) for step in range(kernel_num)]
    first, *rest = (torch.exp(-distances / (width + 1e-8)) for width in widths)
    return sum(rest, first)


def get_MMD(
    source: Tensor,
    target: Tensor,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
) -> Tensor:
    """The biased squared MMD."""
    kernel, n = guassian_kernel(source, target, kernel_mul, kernel_num, fix_sigma), len(source)
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - kernel[:n, n:].mean() - kernel[n:, :n].mean()
