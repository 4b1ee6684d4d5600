"""Runs the blocks of docs/migrating.md, and compares what they compute with the packages and formulas they replace."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import scipy.stats
import torch
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise
from torchmetrics.image.kid import KernelInceptionDistance

import mmd_cuda

from .test_docs import run_blocks

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def page():
    """The page's variables. It runs in float64, so that a wrong convention cannot hide in rounding."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return run_page()
    finally:
        torch.set_default_dtype(previous)


def run_page():
    with torch.random.fork_rng([]):
        return SimpleNamespace(**run_blocks("docs/migrating.md"))


def assert_close(actual, expected, rtol=1e-10):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=torch.float64), rtol=rtol, atol=1e-13)


def distances(x, y):
    pooled = torch.cat([x, y])
    return (pooled[:, None] - pooled).square().sum(-1)


def biased(kernel, n):
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def unbiased(kernel, n):
    within = sum((block.sum() - block.trace()) / (n * (n - 1)) for block in (kernel[:n, :n], kernel[n:, n:]))
    return within - 2 * kernel[:n, n:].mean()


def snippet_kernel(x, y, epsilon):
    squared = distances(x, y)
    mean = squared.sum() / (len(squared) * (len(squared) - 1))
    return sum(torch.exp(-squared / (mean * 2.0**power + epsilon)) for power in range(-2, 3))


def tllib_kernel(page):
    squared = distances(page.x, page.y)
    return sum(torch.exp(-squared / (2 * alpha * squared.mean())) for alpha in page.alphas)


def test_page_runs_in_float32():
    page = run_page()
    assert page.snippet.dtype == torch.float32
    assert all(value.isfinite().all() for value in vars(page).values() if isinstance(value, torch.Tensor))


def test_snippet(page):
    assert_close(page.snippet, biased(snippet_kernel(page.x, page.y, 1e-8), page.n))
    assert_close(page.general, biased(snippet_kernel(page.x, page.y, 0), page.n))


def test_geomloss_gaussian(page):
    loss = pytest.importorskip("geomloss").SamplesLoss("gaussian", blur=page.blur)
    assert_close(page.geomloss_gaussian, loss(page.x, page.y))
    assert_close(page.geomloss_batched, loss(page.a, page.xs, page.b, page.ys))


@pytest.mark.parametrize(("name", "clamp"), [("laplacian", -math.expm1(-1e-4)), ("energy", 1e-4)])
def test_geomloss_differs_by_its_clamp(page, name, clamp):
    theirs = pytest.importorskip("geomloss").SamplesLoss(name, blur=page.blur)(page.x, page.y)
    assert_close(getattr(page, f"geomloss_{name}"), theirs + clamp / page.n)


@pytest.mark.filterwarnings("ignore:Metric `Kernel Inception Distance`")
def test_torchmetrics_kid(page):
    metric = KernelInceptionDistance(torch.nn.Identity(), subsets=1, subset_size=page.n)
    metric.update(page.x, real=True)
    metric.update(page.y, real=False)
    assert_close(page.kid, metric.compute()[0])


def test_ignite(page):
    metric = pytest.importorskip("ignite.metrics").MaximumMeanDiscrepancy(page.var)
    metric.update((page.x, page.y))
    assert metric.compute() > 0
    assert_close(page.ignite_mmd, metric.compute(), rtol=1e-5)  # ignite keeps its sums in float32


def test_cmmd(page):
    assert_close(page.cmmd / 1000, biased(torch.exp(-distances(page.real, page.generated) / (2 * 10**2)), page.n))


def test_wae(page):
    constants = [2 * page.d * scale for scale in (0.1, 0.2, 0.5, 1, 2, 5, 10)]
    assert_close(page.wae, unbiased(sum(c / (c + distances(page.x, page.y)) for c in constants), page.n))


def test_two_sample_tests(page):
    squared, median = distances(page.x, page.y), torch.pdist(torch.cat([page.x, page.y])).square().median()
    expected = [unbiased(torch.exp(-squared / (median * 4.0**power)), page.n) for power in range(-2, 3)]
    assert_close(page.single.statistic, expected[2])
    assert_close(page.aggregated.statistic, torch.stack(expected))
    assert page.is_drift


def test_tllib_mmd(page):
    assert_close(page.tllib_mmd, unbiased(tllib_kernel(page), page.n) + 2 / (page.n - 1))


def test_tllib_linear(page):
    kernel, n = tllib_kernel(page), page.n
    i = torch.arange(n)
    j = (i + 1) % n
    terms = kernel[i, j] + kernel[n + i, n + j] - kernel[i, n + j] - kernel[j, n + i]
    assert_close(page.tllib_linear, terms.mean() + 2 / (n - 1))


def test_tllib_jmmd(page):
    product = tllib_kernel(page) * torch.exp(-distances(page.x_probs, page.y_probs) / (2 * 0.92**2))
    assert_close(page.tllib_jmmd, unbiased(product, page.n) + 2 / (page.n - 1))


def test_dsan(page):
    kernel, terms = snippet_kernel(page.x, page.y, 0), []
    for label in set(page.labels.tolist()) & set(page.y_probs.argmax(1).tolist()):
        members, probs = (page.labels == label).double(), page.y_probs[:, label]
        weights = torch.cat([members / members.sum(), -probs / probs.sum()])
        terms.append(weights @ kernel @ weights)
    assert_close(page.dsan, torch.stack(terms).mean())


def test_scipy_energy(page):
    assert_close(page.energy_distance, scipy.stats.energy_distance(page.u.numpy(), page.v.numpy()))
    assert_close(mmd_cuda.kernel_matrix(page.x, page.y, mmd_cuda.Energy()), -cdist(page.x.numpy(), page.y.numpy()))


SYMBOLS = dict(fix_sigma=3.0, sigma=1.3, blur=1.7, var=2.5, alpha=0.7, C=5.0, length_scale=1.9, gamma=0.3, coef0=0.5)


def tllib_convention(x, y):
    mean = distances(torch.tensor(x), torch.tensor(y)).mean().item()
    return pairwise.rbf_kernel(x, y, 1 / (2 * 0.7 * mean))


CONVENTIONS = [
    ("the pasted snippet's", {}, lambda x, y: pairwise.rbf_kernel(x, y, 1 / (3.0 + 1e-8))),
    ("a standard deviation", {}, gp.RBF(1.3)),
    ('GeomLoss `"gaussian"`', {}, gp.RBF(1.7)),
    ('GeomLoss `"laplacian"`', {}, gp.Matern(1.7, nu=0.5)),
    ("ignite", {}, gp.RBF(2.5**0.5)),
    ("TLlib's `alpha`", {}, tllib_convention),
    ("WAE", {}, lambda x, y: 5 / (5 + cdist(x, y, "sqeuclidean"))),
    ("scikit-learn `rbf_kernel`", {}, lambda x, y: pairwise.rbf_kernel(x, y, 0.3)),
    ("scikit-learn `RBF`", {}, gp.RBF(1.9)),
    ("scikit-learn `Matern(nu=0.5)`", {}, gp.Matern(1.9, nu=0.5)),
    ("scikit-learn `Matern`,", {"nu": 1.5}, gp.Matern(1.9, nu=1.5)),
    ("scikit-learn `Matern`,", {"nu": 2.5}, gp.Matern(1.9, nu=2.5)),
    ("scikit-learn `RationalQuadratic`", {}, gp.RationalQuadratic(1.9, alpha=0.7)),
    ("scikit-learn `polynomial_kernel`", {"degree": 4}, lambda x, y: pairwise.polynomial_kernel(x, y, 4, 0.3, 0.5)),
    ("scikit-learn `polynomial_kernel`", {"degree": 3, "gamma": None, "coef0": 1}, pairwise.polynomial_kernel),
]
TABLE = dict(re.findall(r"^\| (.+?) \| .+ \| `(.+)` \|$", PAGE, re.MULTILINE))


@pytest.mark.parametrize(("row", "symbols", "theirs"), CONVENTIONS, ids=[row for row, *_ in CONVENTIONS])
def test_table_of_conventions(page, row, symbols, theirs):
    (code,) = [code for name, code in TABLE.items() if name.startswith(row)]
    kernel = eval(code, vars(mmd_cuda) | SYMBOLS | symbols | {"N": 2 * page.n})
    assert_close(mmd_cuda.kernel_matrix(page.x, page.y, kernel), theirs(page.x.numpy(), page.y.numpy()))


def test_every_convention_is_checked():
    assert len(TABLE) == len({row for row, *_ in CONVENTIONS})
