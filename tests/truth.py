"""Dense formulas that share no code with the package, and the accuracy contract against them."""

import math
from functools import partial

import torch

import mmd_cuda
from mmd_cuda import reference

# relative loss, loss over k0, gradient
TOLERANCES = {
    torch.float32: (1e-5, 2e-7, 2e-5),
    torch.float64: (1e-11, 1e-14, 1e-11),
    torch.float16: (1e-3, 2e-6, 2e-3 + 2**-11),
    torch.bfloat16: (1e-3, 2e-6, 2e-3 + 2**-8),
    "tf32": (1e-3, 2e-6, 2e-3),
}
LADDER = (0.25, 0.5, 1, 2, 4)


def distances(a, b):
    return (a[:, None] - b[None]).square().sum(-1)


def rule(name, rows):
    pairs = distances(rows, rows).detach()[torch.triu_indices(len(rows), len(rows), 1).unbind()]
    return torch.where(pairs.median() > 0, pairs.median(), pairs.mean()) if name == "median" else pairs.mean()


def root(t):
    """With a derivative of 0 at 0."""
    return torch.where(t == 0, 0, t.masked_fill(t == 0, 1).sqrt())


def bandwidth_of(kernel, pooled):
    bandwidth = getattr(kernel, "bandwidth", "mean")
    return rule(bandwidth, pooled) if isinstance(bandwidth, str) else bandwidth


def matrix(a, b, kernel, pooled):
    kernel = mmd_cuda.Gaussian("mean", LADDER) if kernel is None else kernel
    if isinstance(kernel, mmd_cuda.Polynomial):
        return ((kernel.gamma or 1 / a.shape[1]) * a @ b.T + kernel.coef0) ** kernel.degree
    if isinstance(kernel, mmd_cuda.Energy):
        return -root(distances(a, b))

    def f(t):
        if isinstance(kernel, mmd_cuda.Gaussian):
            return torch.exp(-t)
        if isinstance(kernel, mmd_cuda.Laplace):
            return torch.exp(-root(t))
        if isinstance(kernel, mmd_cuda.RationalQuadratic):
            return torch.exp(-kernel.alpha * t.log1p())  # a power would magnify the rounding of 1 + t
        r = root(2 * kernel.nu * t)
        return (1 + r + (r * r / 3 if kernel.nu == 2.5 else 0)) * torch.exp(-r)

    t = distances(a, b) / bandwidth_of(kernel, pooled)
    return sum(weight * f(t / scale) for weight, scale in zip(kernel.weights, kernel.scales, strict=True))


def estimate(values, n, estimator="biased", u=None, v=None):
    """From the kernel matrix of the pooled rows."""
    xx, xy, yy = values[:n, :n], values[:n, n:], values[n:, n:]
    if estimator == "linear":
        return (xx + yy - xy - xy.T).roll(-1, 1).diagonal().mean()
    u, v = (torch.ones_like(block[0]) if w is None else w.to(values.dtype) for w, block in ((u, xx), (v, yy)))
    u, v = u / u.sum(), v / v.sum()
    if estimator == "biased":
        return u @ xx @ u + v @ yy @ v - 2 * u @ xy @ v
    pairs = [torch.outer(w, w).triu(1) for w in (u, v)]
    own = [(weights * block).sum() / weights.sum() for weights, block in zip(pairs, (xx, yy), strict=True)]
    return own[0] + own[1] - 2 * u @ xy @ v


def mmd2(x, y, kernel=None, estimator="biased", x_weights=None, y_weights=None):
    z = torch.cat([x, y])
    live = torch.cat([rows if w is None else rows[w != 0] for rows, w in ((x, x_weights), (y, y_weights))])
    return estimate(matrix(z, z, kernel, live), len(x), estimator, x_weights, y_weights)


def value_and_gradient(function, x, y, dtype=None):
    x, y = (rows.detach().to(dtype or rows.dtype).requires_grad_() for rows in (x, y))
    loss = function(x, y)
    return loss.detach(), torch.cat(torch.autograd.grad(loss, (x, y)))


def errors(ours, exact, x, y, k0, bandwidth, precision=None):
    """The errors of `ours(x, y)` and of its gradient against `exact` in float64, as shares of the contract's limits."""
    relative, absolute, gradient_tolerance = TOLERANCES[precision or x.dtype]
    loss, gradient = value_and_gradient(ours, x, y)
    true_loss, true_gradient = value_and_gradient(exact, x, y, torch.float64)
    assert loss.shape == ()
    assert loss.dtype == (torch.float64 if x.dtype == torch.float64 else torch.float32)
    floor = k0 / (math.sqrt(bandwidth) * min(len(x), len(y)))
    return (
        float(abs(loss - true_loss) / (relative * abs(true_loss) + absolute * k0)),
        float((gradient - true_gradient).norm() / (gradient_tolerance * max(true_gradient.norm(), floor))),
    )


def assert_contract(*arguments):
    loss_error, gradient_error = errors(*arguments)
    assert loss_error <= 1
    assert gradient_error <= 1


def get_mmd_case(function, x, y, **options):
    """The arguments of `errors` for a function like `get_MMD`."""
    bandwidth = options.get("fix_sigma") or float(rule("mean", torch.cat([x, y]).double())) + 1e-8
    ours, exact = partial(function, **options), partial(reference.get_MMD, **options)
    return ours, exact, x, y, options.get("kernel_num", 5), bandwidth


def check_get_mmd(x, y, precision=None, **options):
    assert_contract(*get_mmd_case(mmd_cuda.get_MMD, x, y, **options), precision)


def check_mmd2(x, y, kernel=None, precision=None, **options):
    z = torch.cat([x, y]).double()
    assert_contract(
        lambda x, y: mmd_cuda.mmd2(x, y, kernel, **options),
        lambda x, y: mmd2(x, y, kernel, **options),
        *(x, y, float(matrix(z, z, kernel, z).abs().max()), float(bandwidth_of(kernel, z)), precision),
    )


def assert_near(actual, expected, tolerance=2e-5):
    """In norm, relative to the expected value."""
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * expected.norm()
