"""What a user could run instead of `get_MMD` and `guassian_kernel`, each as well written as its tool allows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cases import Function

LADDER = (0.25, 0.5, 1.0, 2.0, 4.0)


def mean_distance(*samples: Tensor) -> Tensor:
    """The mean squared distance between different rows of the pooled samples, in O(N d) and without gradient."""
    pooled = torch.cat(samples).detach()
    return 2 * pooled.to(torch.promote_types(pooled.dtype, torch.float32)).var(0).sum()


def gaussians(distances: Any, bandwidth: Any, scales: Sequence[float] = LADDER) -> Any:
    """For tensors and for KeOps' symbolic matrices."""
    first, *rest = [(distances * (-1 / (bandwidth * scale))).exp() for scale in scales]
    return sum(rest, first)


def twice_the_gradient(value: Tensor) -> Tensor:
    """For a symmetric term whose second argument is detached, which saves half of its backward pass."""
    return 2 * value - value.detach()


def naive_kernel(x: Tensor, y: Tensor, scales: Sequence[float] = LADDER) -> Tensor:
    """The pasted snippet, with its `N x N x d` differences."""
    z = torch.cat([x, y])
    distances = (z[None] - z[:, None]).pow(2).sum(2)
    bandwidth = distances.detach().sum() / (len(z) * (len(z) - 1))
    first, *rest = [torch.exp(-distances / (bandwidth * scale + 1e-8)) for scale in scales]
    return sum(rest, first)


def signed_mean(kernel: Tensor, n: int) -> Tensor:
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - kernel[:n, n:].mean() - kernel[n:, :n].mean()


def naive(x: Tensor, y: Tensor, scales: Sequence[float] = LADDER) -> Tensor:
    return signed_mean(naive_kernel(x, y, scales), len(x))


def _product_distances(a: Tensor, b: Tensor) -> Tensor:
    return a.float().pow(2).sum(-1)[..., None] + b.float().pow(2).sum(-1)[..., None, :] - 2 * (a @ b.mT).float()


def three_product(x: Tensor, y: Tensor, scales: Sequence[float] = LADDER) -> Tensor:
    """A matrix product for each of the blocks xx, yy and xy, in the inputs' dtype; the rest in float32."""
    bandwidth = mean_distance(x, y)

    def mean_kernel(a: Tensor, b: Tensor) -> Tensor:
        return gaussians(_product_distances(a, b), bandwidth, scales).mean()

    return mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y)


def _lazy_distances(a: Tensor, b: Tensor) -> Any:
    from pykeops.torch import LazyTensor

    return ((LazyTensor(a[:, None]) - LazyTensor(b[None])) ** 2).sum(-1)


def keops(x: Tensor, y: Tensor, scales: Sequence[float] = LADDER) -> Tensor:
    """Symbolic matrices, in linear memory. The rows are scaled so that the formula holds no variable bandwidth."""
    unit = mean_distance(x, y).rsqrt()
    x, y = x * unit, y * unit

    def mean_kernel(a: Tensor, b: Tensor) -> Tensor:
        return gaussians(_lazy_distances(a, b), 1.0, scales).sum(1).mean() / len(b)

    return twice_the_gradient(mean_kernel(x, x.detach()) + mean_kernel(y, y.detach())) - 2 * mean_kernel(x, y)


def geomloss(scales: Sequence[float] = LADDER) -> Function:
    """GeomLoss' dense backend, with the ladder as a custom kernel so that the distances are found once."""
    from geomloss import SamplesLoss

    def kernel(a: Tensor, b: Tensor, **_: Any) -> Tensor:
        return gaussians(_product_distances(a, b), 1.0, scales)

    half = SamplesLoss("gaussian", kernel=kernel, backend="tensorized")

    def loss(x: Tensor, y: Tensor) -> Tensor:
        unit = mean_distance(x, y).rsqrt()
        return 2 * half(x * unit, y * unit)

    return loss
