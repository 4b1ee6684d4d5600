"""The permutation test: its draws against brute force, its p-value against the formula, and its level."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
import torch

from mmd_cuda import Energy, Gaussian, Laplace, Matern, Polynomial, RationalQuadratic, mmd2, two_sample_test

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FACTORS = (1 / 16, 1 / 4, 1, 4, 16)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def normals(n, m, d=3, shift=0.0, dtype=torch.float64, seed=0):
    x, y = torch.randn(n + m, d, dtype=dtype, generator=seeded(seed)).to(DEVICE).split([n, m])
    return x, y + shift


def gaussians(x, y, factors):
    """`(kernels, N, N)` in float64, at multiples of the median."""
    pooled = torch.cat([x, y]).cpu().double()
    squared, median = (pooled[:, None] - pooled).square().sum(-1), torch.pdist(pooled).square().median()
    return torch.stack([torch.exp(-squared / (median * factor)) for factor in factors])


def statistic(kernels, first):
    """The unbiased mmd2 of the rows `first` against the others, for each kernel matrix."""
    first = list(first)
    second = [row for row in range(kernels.shape[-1]) if row not in first]

    def within(rows):
        block = kernels[:, rows][:, :, rows]
        return (block.sum((1, 2)) - block.diagonal(0, 1, 2).sum(1)) / (len(rows) * (len(rows) - 1))

    return within(first) + within(second) - 2 * kernels[:, first][:, :, second].mean((1, 2))


def every_split(kernels, n):
    """`(splits, kernels)`. The first is the observed one."""
    return torch.stack([statistic(kernels, first) for first in itertools.combinations(range(kernels.shape[-1]), n)])


def all_draws(result):
    """`(kernels, 1 + permutations)`, with the observed statistic first."""
    return torch.atleast_2d(torch.cat([result.statistic[..., None], result.null_distribution], -1)).cpu().double()


def expected_pvalue(draws):
    """The rank of the smallest per-kernel p-value. For one kernel that is the plain p-value."""
    smallest = (draws[:, None, :] >= draws[:, :, None]).sum(2).amin(0)
    return (smallest <= smallest[0]).sum().item() / len(smallest)


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one, other)


@pytest.mark.parametrize(
    "kernel",
    [
        Gaussian(),
        Gaussian("median", (0.5, 2), (1, 3)),
        Laplace(2.0),
        Matern("median", nu=2.5),
        RationalQuadratic(torch.tensor(3.0), alpha=0.5),
        Energy(),
        Polynomial(),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
@pytest.mark.parametrize(("n", "m"), [(2, 2), (13, 40), (40, 13), (700, 500)])
def test_statistic_is_the_unbiased_mmd2(kernel, n, m):
    x, y = normals(n, m, shift=0.5)
    result = two_sample_test(x, y, kernel, permutations=3)
    torch.testing.assert_close(result.statistic, mmd2(x, y, kernel, estimator="unbiased"), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_statistic_is_float32_for_narrower_inputs(dtype):
    x, y = (sample.to(dtype) for sample in normals(60, 45, shift=0.5))
    result = two_sample_test(x, y, permutations=3)
    expected = statistic(gaussians(x, y, FACTORS), range(60)).float()
    torch.testing.assert_close(result.statistic.cpu(), expected, rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize(("kernel", "shape"), [(Energy(), ()), ([Energy()], (1,)), (None, (5,))])
def test_shapes(kernel, shape):
    x, y = normals(6, 7)
    result = two_sample_test(x.clone().requires_grad_(), y, kernel)
    assert [part.shape for part in result] == [shape, (), (*shape, 999)]
    assert all(part.device == x.device and not part.requires_grad for part in result)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 1e-6)])
@pytest.mark.parametrize(("n", "m"), [(3, 5), (5, 2), (4, 4)])
@pytest.mark.parametrize("factors", [(1,), FACTORS], ids=["single", "aggregated"])
def test_each_draw_is_a_split_and_ties_count(factors, n, m, dtype, error):
    x, y = normals(n, m, shift=0.7, dtype=dtype)
    kernel = Gaussian("median") if len(factors) == 1 else None
    result = two_sample_test(x, y, kernel, permutations=999, generator=seeded())
    splits = every_split(gaussians(x, y, factors), n)
    errors, chosen = (all_draws(result).T[:, None] - splits).abs().amax(2).min(1)  # one split serves all kernels
    assert errors.max() < error
    if n == m:  # a split ties with its mirror image
        chosen = chosen.minimum(len(splits) - 1 - chosen)
    assert chosen[0] == 0
    assert result.pvalue.item() == pytest.approx(expected_pvalue(splits[chosen].T), abs=1e-12)


def test_splits_are_drawn_uniformly():
    x, y = normals(3, 5)
    draws = two_sample_test(x, y, Gaussian("median"), permutations=5600, generator=seeded()).null_distribution.cpu()
    splits = every_split(gaussians(x, y, (1,)), 3)[:, 0]
    counts = (draws[:, None] - splits).abs().argmin(1).bincount(minlength=len(splits))
    assert scipy.stats.chisquare(counts.numpy()).pvalue > 1e-3


@pytest.mark.parametrize("shift", [0.0, 0.3, 0.6])
def test_single_pvalue(shift):
    result = two_sample_test(*normals(30, 25, shift=shift), Laplace(), permutations=499, generator=seeded())
    assert result.pvalue.item() == pytest.approx(
        (1 + (result.null_distribution >= result.statistic).sum().item()) / 500
    )


@pytest.mark.parametrize("shift", [0.0, 0.3, 0.6])
def test_aggregated_pvalue(shift):
    kernels = [Gaussian("median", (0.1,)), Energy(), Polynomial()]
    result = two_sample_test(*normals(30, 25, shift=shift), kernels, permutations=499, generator=seeded())
    assert result.pvalue.item() == pytest.approx(expected_pvalue(all_draws(result)))


@pytest.mark.parametrize("kernel", [Gaussian(), None], ids=["single", "aggregated"])
def test_distant_samples_get_the_smallest_pvalue(kernel):
    result = two_sample_test(*normals(30, 25, shift=3.0), kernel, permutations=199, generator=seeded())
    assert result.pvalue.item() == pytest.approx(1 / 200)


def binary_statistic(ones_in_x, ones, n, m):
    """The exact unbiased mmd2 of samples of zeros and ones, over `k(0, 0) - k(0, 1)`."""
    a, b = ones_in_x, ones - ones_in_x
    across = Fraction(a * (m - b) + b * (n - a), n * m)
    return 2 * (across - Fraction(a * (n - a), n * (n - 1)) - Fraction(b * (m - b), m * (m - 1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kernel", "gap"), [(Gaussian(1.0), -np.expm1(-1)), (Energy(), 1)], ids=["Gaussian", "Energy"])
@pytest.mark.parametrize(
    ("n", "m", "ones_in_x", "ones_in_y"),
    [
        (10, 10, 6, 3),
        (4, 31, 3, 12),
        (1500, 1500, 610, 590),
        (1500, 1500, 600, 600),
        (7, 3000, 4, 900),
        (3000, 20, 900, 8),
    ],
)
def test_ties_on_discrete_data(n, m, ones_in_x, ones_in_y, kernel, gap, dtype):
    """The statistic depends only on the count of ones in x, so exact arithmetic says which draws tie."""
    x, y = ((torch.arange(rows, device=DEVICE) < ones).to(dtype) for rows, ones in ((n, ones_in_x), (m, ones_in_y)))
    result = two_sample_test(x, y, kernel, permutations=199, generator=seeded())
    ones = ones_in_x + ones_in_y
    levels = sorted({binary_statistic(a, ones, n, m) for a in range(max(0, ones - m), min(n, ones) + 1)})
    values = gap * torch.tensor([float(level) for level in levels], dtype=torch.float64)
    draws = all_draws(result)[0]
    ranks = (draws[:, None] - values).abs().argmin(1)
    torch.testing.assert_close(draws, values[ranks], rtol=1e-5, atol=2e-7)
    assert levels[ranks[0]] == binary_statistic(ones_in_x, ones, n, m)
    assert (ranks[1:] == ranks[0]).any()
    assert result.pvalue.item() == pytest.approx((ranks >= ranks[0]).sum().item() / 200)


@pytest.mark.parametrize("kernel", [None, Gaussian(), Laplace(1.0), Energy(), Polynomial()], ids=repr)
@pytest.mark.parametrize(("n", "m", "value"), [(5, 5, 0.0), (3, 40, 0.1), (1100, 30, -1234.5)])
def test_constant_data_gives_one(kernel, n, m, value):
    x, y = torch.full((n + m, 3), value, device=DEVICE).split([n, m])
    result = two_sample_test(x, y, kernel, permutations=49)
    assert result.pvalue == 1
    assert (all_draws(result) == 0).all()


ARRAY_FORMS = {
    "array": lambda array: array,
    "negative strides": lambda array: array[::-1, ::-1],
    "Fortran order": np.asfortranarray,
    "1-D": lambda array: array[:, 0],
    "1-D reversed": lambda array: array[::-1, 0],
    "read-only": lambda array: np.broadcast_to(array[:, :1], array.shape),
    "big-endian": lambda array: array.astype(">f8"),
    "integer": lambda array: (3 * array).astype(np.int32),
    "bool": lambda array: array > 0,
    "list": lambda array: array.tolist(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ARRAY_FORMS)
def test_numpy_equals_tensors(form):
    arrays = [ARRAY_FORMS[form](sample.cpu().numpy()) for sample in normals(12, 9)]
    tensors = [torch.tensor(np.asarray(array).tolist(), dtype=torch.float64).view(len(array), -1) for array in arrays]
    expected = two_sample_test(*tensors, permutations=19, generator=seeded())
    torch.testing.assert_close(two_sample_test(*arrays, permutations=19, generator=seeded()), expected)


def test_1d_tensors_are_one_feature():
    x, y = normals(12, 9, d=1)
    assert_same(two_sample_test(x[:, 0], y[:, 0], generator=seeded()), two_sample_test(x, y, generator=seeded()))


def test_generator_reproduces_and_advances():
    x, y = normals(20, 15)
    generator, global_state = seeded(), torch.get_rng_state()
    first, second = (two_sample_test(x, y, generator=generator) for _ in range(2))
    assert_same(first, two_sample_test(x, y, generator=seeded()))
    assert not torch.equal(first.null_distribution, second.null_distribution)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_global_seed_serves_without_a_generator():
    x, y = normals(20, 15)
    torch.manual_seed(0)
    first = two_sample_test(x, y)
    torch.manual_seed(0)
    assert_same(first, two_sample_test(x, y))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["x", "y"])
def test_non_finite_values_are_refused(name, value):
    samples = dict(zip("xy", normals(5, 5), strict=True))
    samples[name][3, 1] = value
    with pytest.raises(ValueError, match=f"^{name} holds NaN"):
        two_sample_test(**samples)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.zeros(1)}, ValueError, "two rows"),
        ({"x": np.array(["a", "b"])}, TypeError, "x must hold real numbers"),
        ({"permutations": 0}, ValueError, "permutations"),
        ({"kernel": []}, ValueError, "empty list"),
        ({"kernel": [Energy(), "rbf"]}, TypeError, r"kernel\[1\]"),
        ({"kernel": Gaussian(torch.tensor(-1.0))}, ValueError, "bandwidth"),
        ({"generator": np.random.default_rng(0)}, TypeError, "torch.Generator"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        two_sample_test(**{"x": np.arange(5.0), "y": np.arange(4.0)} | arguments)


@pytest.mark.parametrize("seconds_per_tick", [0, 10], ids=["short", "long"])
def test_progress_bar_shows_only_on_long_runs(monkeypatch, capsys, seconds_per_tick):
    monkeypatch.setattr("tqdm.std.time", itertools.count(1.0, seconds_per_tick).__next__)
    two_sample_test(*normals(600, 600), [Gaussian(), Energy()], permutations=9)
    out, err = capsys.readouterr()
    assert out == ""
    assert "two_sample_test: 100%" in err if seconds_per_tick else err == ""


@pytest.mark.parametrize("discrete", [False, True], ids=["continuous", "discrete"])
@pytest.mark.parametrize("kernel", [Gaussian("median"), None], ids=["single", "aggregated"])
def test_level(kernel, discrete):
    """Under the null, no level is exceeded. Ties make a test conservative; without them one kernel is exact."""
    trials, generator = 500, seeded()
    samples = (normals(8, 17, d=2, dtype=torch.float32, seed=seed) for seed in range(trials))
    samples = ((x.sign(), y.sign()) if discrete else (x, y) for x, y in samples)
    pvalues = torch.stack(
        [two_sample_test(*pair, kernel, permutations=99, generator=generator).pvalue for pair in samples]
    )
    for level in (0.05, 0.2, 0.5):
        low, high = scipy.stats.binom.interval(0.999, trials, level)
        assert (1 if discrete else low) <= (pvalues <= level + 1e-9).sum() <= high


@pytest.mark.parametrize("shift", [0.0, 0.6, 1.2])
def test_pvalue_matches_scipy(shift):
    """SciPy enumerates all 462 splits, so only the sampling error of these draws separates the two."""
    x, y = normals(5, 6, shift=shift)
    kernels, draws = gaussians(x, y, (1,)), 9999
    exact = scipy.stats.permutation_test(
        (np.arange(5), np.arange(5, 11)),
        lambda first, _: statistic(kernels, first.tolist()).item(),
        alternative="greater",
        n_resamples=np.inf,
    )
    result = two_sample_test(x, y, Gaussian("median"), permutations=draws, generator=seeded())
    assert result.statistic.item() == pytest.approx(exact.statistic, rel=1e-11)
    low, high = scipy.stats.binom.interval(0.999, draws, exact.pvalue)
    assert low <= round(result.pvalue.item() * (1 + draws)) - 1 <= high


@pytest.mark.parametrize(("kernel", "d", "factor"), [(Gaussian(), 2, 1e5), (Energy(), 2, 1e7), (Polynomial(), 64, 30)])
def test_an_outlier_does_not_turn_every_draw_into_a_tie(kernel, d, factor):
    x, y = torch.randn(200, d), torch.randn(200, d) + 0.7
    x[0] *= factor
    narrow, wide = (
        two_sample_test(x.to(t), y.to(t), kernel, permutations=199, generator=seeded())
        for t in (x.dtype, torch.float64)
    )
    assert narrow.pvalue == wide.pvalue < 1
