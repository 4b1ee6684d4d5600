"""The MMD family in plain PyTorch, as a careful user writes it: centred, from matrix products, with no host sync.

In float64 these forms are also the truth of their workloads.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .data import typical_distance
from .rivals import gaussians, mean_distance, naive_kernel, signed_mean, twice_the_gradient

Profile = Callable[[Tensor], Tensor]  # from squared distances to kernel values
Pooled = Callable[[Tensor, Tensor], Tensor]  # from two samples to the kernel matrix of their pooled rows


def root(distances: Tensor) -> Tensor:
    """With a gradient of 0 at 0."""
    return distances.clamp_min(1e-30).sqrt()


def energy(distances: Tensor) -> Tensor:
    return -root(distances)


def gaussian(t: Tensor) -> Tensor:
    return (-t).exp()


def laplace(t: Tensor) -> Tensor:
    return (-root(t)).exp()


def matern(t: Tensor) -> Tensor:
    """For `nu = 1.5`."""
    r = root(3 * t)
    return (1 + r) * (-r).exp()


def inverse_quadratic(t: Tensor) -> Tensor:
    return (1 + t).reciprocal()


def centred(*samples: Tensor) -> list[Tensor]:
    centre = samples[0].detach().mean(-2, keepdim=True)
    return [rows - centre for rows in samples]


def distances(a: Tensor, b: Tensor, same: bool = False) -> Tensor:
    """Squared. If `b` holds the `same` rows as `a`, the diagonal is exactly 0."""
    norms = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :]
    squares = (torch.addmm if a.ndim == 2 else torch.baddbmm)(norms, a, b.mT, alpha=-2)
    if not same:
        return squares
    return squares.masked_fill_(torch.eye(a.shape[-2], dtype=torch.bool, device=a.device), 0)


def mmd(x: Tensor, y: Tensor, profile: Profile) -> Tensor:
    """For a profile with nothing to learn. The samples may have a batch axis."""
    x, y = centred(x, y)
    xx, yy = (profile(distances(z, z.detach(), same=True)).mean((-2, -1)) for z in (x, y))
    return twice_the_gradient(xx + yy) - 2 * profile(distances(x, y)).mean((-2, -1))


def fixed_mmd(x: Tensor, y: Tensor, f: Profile) -> Tensor:
    return mmd(x, y, lambda squares: f(squares / typical_distance(x)))


def learned_mmd(x: Tensor, y: Tensor, bandwidth: Tensor) -> Tensor:
    x, y = centred(x, y)
    xx, yy, xy = (gaussians(distances(a, b), bandwidth).mean() for a, b in ((x, x), (y, y), (x, y)))
    return xx + yy - 2 * xy


def median_mmd(x: Tensor, y: Tensor) -> Tensor:
    (z,) = centred(torch.cat([x, y]))
    squares = distances(z, z)
    rows, columns = torch.triu_indices(len(z), len(z), 1, device=z.device)
    return signed_mean((squares / -squares.detach()[rows, columns].median()).exp(), len(x))


def reference_mmd(_: Tensor, reference: Tensor, weights: Tensor) -> Callable[..., Tensor]:
    """One Gaussian against a weighted reference, whose own term is computed once."""
    centre, rate, weights = reference.mean(0), -1 / typical_distance(reference), weights / weights.sum()
    rows = reference - centre
    own = weights @ (distances(rows, rows) * rate).exp() @ weights

    def loss(x: Tensor, *_: Tensor) -> Tensor:
        x = x - centre
        xx = (distances(x, x.detach()) * rate).exp().mean()
        return twice_the_gradient(xx) + own - 2 * ((distances(x, rows) * rate).exp() @ weights).mean()

    return loss


def linear_mmd(x: Tensor, y: Tensor) -> Tensor:
    x_next, y_next = x.roll(-1, 0), y.roll(-1, 0)
    squares = torch.stack([(a - b).square().sum(1) for a, b in ((x, x_next), (y, y_next), (x, y_next), (x_next, y))])
    means = gaussians(squares, mean_distance(x, y)).mean(1)
    return means[:2].sum() - means[2:].sum()


def kid(x: Tensor, y: Tensor) -> Tensor:
    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    xx, yy = ((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in (kernel(x, x), kernel(y, y)))
    return xx + yy - 2 * kernel(x, y).mean()


def kernel_matrix(x: Tensor, y: Tensor) -> Tensor:
    return gaussians(distances(*centred(x, y)), mean_distance(x, y))


def pooled_kernel(x: Tensor, y: Tensor) -> Tensor:
    (z,) = centred(torch.cat([x, y]))
    return gaussians(distances(z, z), mean_distance(z))


def witness(x: Tensor, y: Tensor, at: Tensor) -> Tensor:
    bandwidth = mean_distance(x, y)
    x, y, at = centred(x, y, at)
    return gaussians(distances(at, x), bandwidth).mean(1) - gaussians(distances(at, y), bandwidth).mean(1)


def lmmd(x: Tensor, y: Tensor, labels: Tensor, probs: Tensor, kernel: Pooled = pooled_kernel) -> Tensor:
    classes = torch.arange(probs.shape[1], device=x.device)
    members = (labels[:, None] == classes).to(x.dtype)
    shared = (probs.argmax(1, keepdim=True) == classes).any(0) & (members.sum(0) > 0)
    weights = torch.cat([members / members.sum(0).clamp_min(1), -probs / probs.sum(0)]) * shared
    return (kernel(x, y) @ weights * weights).sum() / shared.sum().clamp_min(1)


def jmmd(*layers: Tensor, kernel: Pooled = pooled_kernel) -> Callable[..., Tensor]:
    """The unbiased joint MMD of `x1, y1, x2, y2, ...`, from a stored matrix of coefficients as in TLlib."""
    n, m = len(layers[0]), len(layers[1])
    coefficients = layers[0].new_full((n + m, n + m), -1 / (n * m))
    coefficients[:n, :n], coefficients[n:, n:] = 1 / (n * (n - 1)), 1 / (m * (m - 1))
    coefficients.fill_diagonal_(0)

    def loss(*layers: Tensor) -> Tensor:
        kernels = [kernel(x, y) for x, y in zip(layers[::2], layers[1::2], strict=True)]
        return math.prod(kernels, start=coefficients).sum()

    return loss


# DSAN and TLlib take their distances by broadcasting. DSAN also builds its class weights on the host; this does not.
dsan_lmmd, tllib_jmmd = partial(lmmd, kernel=naive_kernel), partial(jmmd, kernel=naive_kernel)


def permutation_test(x: Tensor, y: Tensor, permutations: int) -> tuple[Tensor, Tensor]:
    """The statistic and the p-value under one Gaussian. All permutations are one product with the kernel matrix."""
    (z,), n, m = centred(torch.cat([x, y])), len(x), len(y)
    kernel = distances(z, z).div_(-typical_distance(z)).exp_()
    kernel.sub_(kernel.mean()).fill_diagonal_(0)
    order = torch.rand(1 + permutations, n + m, device=z.device).argsort(1)
    order[0] = torch.arange(n + m, device=z.device)
    in_x = (order < n).to(z.dtype)
    products = in_x @ kernel
    xx = (products * in_x).sum(1)
    xy = products.sum(1) - xx
    statistics = xx / (n * (n - 1)) + (kernel.sum() - xx - 2 * xy) / (m * (m - 1)) - 2 * xy / (n * m)
    return statistics[0], (statistics >= statistics[0]).float().mean()
