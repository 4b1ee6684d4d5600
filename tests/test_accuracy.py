"""The accuracy contract of `get_MMD`, on every path."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmd_cuda
from bench.cases import Shape
from bench.truth import ladder_loss
from mmd_cuda import Gaussian, explain, get_MMD, kernel_matrix, moments
from mmd_cuda.backends import fused
from mmd_cuda.backends.blocked import products, tiles
from mmd_cuda.problem import Operands

from . import truth
from .hard_inputs import HARD_INPUTS
from .routes import few_processors, in_float64, only
from .truth import LADDER, assert_near, check_get_mmd, check_mmd2, matrix, value_and_gradient

STEEP = Gaussian("mean", (0.05, 1))


@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 9), (7, 3), (33, 64), (128, 127), (129, 256)])
def test_ragged_sizes_and_tile_edges(route, n, m):
    check_get_mmd(*route.samples(n, m))


@pytest.mark.parametrize(
    ("route", "d"),
    [
        *[("few", d) for d in (1, 2, 3, 4, 8)],
        *[("small", d) for d in (1, 64, 65, 129, 2048)],
        *[("tiled", d) for d in (1, 32, 33, 300)],
        *[("streamed", d) for d in (1, 16, 17, 64, 128)],
        *[("wide", d) for d in (64, 129, 192, 1030)],
        *[("cpu", d) for d in (1, 3, 600)],
    ],
    indirect=["route"],
)
def test_feature_counts(route, d):
    check_get_mmd(*route.samples(70, 45, d))


@only("cpu", "accelerator", "few", "tiled", "streamed")
def test_several_rounds_of_columns(route):
    with few_processors():
        check_get_mmd(*route.samples(1160, 150, min(route.d, 9)))


@only("wide")
@pytest.mark.parametrize(("n", "m"), [(300, 260), (390, 20)])
def test_several_panels(route, n, m):
    with mock.patch("mmd_cuda.triton_kernels.wide.PANEL_TILES", 3):
        check_get_mmd(*route.samples(n, m))


@in_float64
@pytest.mark.parametrize("case", ["offset 1e6", "scale 1e-4", "clusters 1e6 apart", "nearly the same", "outlier"])
def test_float64(route, case):
    x, y, options = HARD_INPUTS[case](*route.samples(140, 131, dtype=torch.float64))
    check_get_mmd(x, y, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(route, dtype):
    x, y = route.samples(258, 256, dtype=dtype)
    check_get_mmd(x, y)
    assert value_and_gradient(get_MMD, x, y)[1].dtype == dtype


def test_a_subnormal_float16_gradient_loses_only_its_rounding(route):
    x, y = ((rows * 3000).half() for rows in route.samples(90, 70))
    exact = value_and_gradient(truth.mmd2, x, y, torch.float64)[1]
    rounding = (exact.half() - exact).norm()
    assert rounding > 2e-3 * exact.norm()
    assert (value_and_gradient(get_MMD, x, y)[1] - exact).norm() <= rounding + 2e-3 * exact.norm()


@only("streamed", "wide")
@pytest.mark.parametrize("case", ["offset 1e3", "clusters 1e3 apart", "nearly the same", "narrow bandwidth"])
def test_tf32_takes_one_product(route, tf32, case):
    x, y, options = HARD_INPUTS[case](*route.samples(256, 256))
    assert "one float16 product" in explain(x, y)
    check_get_mmd(x, y, "tf32", **options)


@only("streamed", "wide")
@pytest.mark.parametrize(
    ("clumps", "spread", "narrowest"), [(2, 0, 0.25), (2, 1e-3, 0.25), (10, 0.01, 0.03), (40, 0, 0.03)]
)
def test_one_product_on_tight_clumps(route, tf32, clumps, spread, narrowest):
    centres, labels = route.samples(clumps, 1, 9)[0], torch.arange(256) % clumps
    moved = centres + 0.01 * torch.randn_like(centres)
    x, y = (rows[labels] + spread * torch.randn_like(rows[labels]) for rows in (centres, moved))
    check_mmd2(x, y, Gaussian("mean", (narrowest, 1)), "tf32")


@only("streamed", "wide")
@pytest.mark.parametrize("kind", ["ordinary", "sparse", "ten classes", "some repeats", "huge"])
def test_one_product_serves_data_without_tight_clumps(route, tf32, kind):
    x, y = route.samples(300, 270, 200 if kind == "sparse" else 32)
    x, y = {
        "ordinary": (x, y),
        "sparse": ((x - 3).relu(), (y - 3.4).relu()),
        "ten classes": (x / 4 + y[torch.arange(300) % 10], y / 4 + y[torch.arange(270) % 10]),
        "some repeats": (x[torch.randint(300, (300,))], y),
        "huge": (x * 1e25, y * 1e25),
    }[kind]
    assert "well conditioned, so all distances take one" in explain(x, y)


@only("streamed", "wide")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_padding_does_not_count_towards_one_product(route, dtype):
    x, y = route.samples(256, 256, 9, dtype)
    weights = (torch.arange(256, device=x.device) < 3).float()
    padded = mmd_cuda.mmd2(x, y, estimator="unbiased", x_weights=weights, y_weights=weights)
    exact = truth.mmd2(x[:3].double(), y[:3].double(), estimator="unbiased")
    assert abs(padded - exact) <= 2e-6 * len(LADDER)  # the limit where the loss happens to be 0


@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_inputs(route, case):
    x, y, options = HARD_INPUTS[case](*route.samples(100, 60))
    check_get_mmd(x, y, **options)


@only("tiled", "wide")
@pytest.mark.parametrize("case", HARD_INPUTS)
def test_a_matrix_and_its_pullback_on_hard_inputs(route, case):
    x, y, options = HARD_INPUTS[case](*route.samples(130, 40))
    kernel, cotangent = Gaussian(options.get("fix_sigma", "mean"), LADDER), torch.randn(130, len(y), device=x.device)

    def exact(x, y):
        return matrix(x, y, kernel, torch.cat([x, y]))

    assert (kernel_matrix(x, y, kernel) - exact(x.double(), y.double())).abs().max() <= 2e-6 * len(LADDER)
    gradient = value_and_gradient(lambda x, y: (kernel_matrix(x, y, kernel) * cotangent).sum(), x, y)[1]
    assert_near(gradient, value_and_gradient(lambda x, y: (exact(x, y) * cotangent).sum(), x, y, torch.float64)[1])


@only("cpu")
@pytest.mark.parametrize("case", HARD_INPUTS)
@pytest.mark.parametrize(("n", "m"), [(190, 130), (300, 60)])
def test_hard_inputs_over_several_strips(route, case, n, m):
    x, y, options = HARD_INPUTS[case](*route.samples(n, m, 6))
    with mock.patch.object(tiles, "CPU_SIDE", 64):
        check_get_mmd(x, y, **options)


@only("cpu")
@pytest.mark.parametrize("case", HARD_INPUTS)
def test_hard_inputs_on_the_way_of_large_wide_samples(route, case):
    x, y, options = HARD_INPUTS[case](*route.samples(190, 130, 6))
    with (
        mock.patch.multiple(tiles, CPU_SIDE=64, WIDE_FEATURES=6),
        mock.patch.multiple(moments, WHOLE_ENTRIES=0, STRIP_ENTRIES=300),
        mock.patch.object(products, "SQUARE_STRIP", 40),
    ):
        check_get_mmd(x, y, **options)


@only("cpu")
@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_a_polynomial_of_wide_rows(route, estimator):
    with mock.patch.multiple(tiles, CPU_SIDE=32, WIDE_FEATURES=6), mock.patch.object(products, "SQUARE_STRIP", 20):
        check_mmd2(*route.samples(100, 70, 6), mmd_cuda.Polynomial(), estimator=estimator)


@given(
    n=st.integers(1, 9),
    m=st.integers(1, 9),
    entries=st.integers(1, 60),
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
)
def test_moments_in_strips(n, m, entries, dtype):
    """The second problem's rows are all the same."""
    points = torch.stack([torch.randn(n + m, 3) + 10, torch.randn(3).expand(n + m, 3)]).to(dtype)
    exact = points.to(torch.float64, copy=True)
    with mock.patch.multiple(moments, WHOLE_ENTRIES=0, STRIP_ENTRIES=entries):
        sample = moments.moments(Operands(*points.split((n, m), 1)))
    torch.testing.assert_close(sample.spread[0], torch.pdist(exact[0]).square().mean())
    assert sample.spread[1] == 0
    torch.testing.assert_close(sample.scaled(3.0, torch.float32), (3 * (exact - exact.mean(1, keepdim=True))).float())
    assert torch.equal(points, exact)


@only("cpu")
@pytest.mark.parametrize(("n", "m"), [(3000, 4111), (512, 9000)])
def test_large_samples_of_one_distribution(route, n, m):
    """The pulls of x and of y cancel but for 1 / sqrt(n), which magnifies every rounding."""
    x, y = torch.randn(n, 1, requires_grad=True), torch.randn(m, 1, requires_grad=True)
    _, exact, stride = ladder_loss((x, y), Shape(n, m, 1))
    gradients = torch.autograd.grad(get_MMD(x, y), (x, y))
    assert_near(torch.cat([gradient[::stride] for gradient in gradients]), torch.cat(exact))


@only("cpu")
@pytest.mark.parametrize(("n", "m", "d"), [(300, 290, 16), (270, 260, 100), (20, 30, 4096), (140, 150, 1024)])
@pytest.mark.parametrize("case", ["offset 1e3", "clusters 10 apart", "nearly the same"])
def test_products_large_enough_for_onednn(route, case, n, m, d):
    x, y, options = HARD_INPUTS[case](*route.samples(n, m, d))
    anywhere = {"ONEDNN_WORK": 1 << 20, "PREFERS_ONEDNN": torch.backends.mkldnn.is_available()}
    with mock.patch.multiple("mmd_cuda.backends.blocked.products", **anywhere), torch.autocast("cpu"):
        check_get_mmd(x, y, **options)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_mmd2_does_not_depend_on_units(route, scale):
    check_mmd2(*[rows * scale for rows in route.samples(20, 30)])


@only("cpu", "streamed", "wide")
def test_only_ill_conditioned_data_leaves_the_fast_path(route):
    x, y = route.samples(100, 90)
    for kernel in (None, Gaussian(1.0, LADDER)):
        assert "well conditioned" in explain(x, y, kernel)
        assert "well conditioned" in explain(x.relu() + 1e3, y.relu() + 1e3, kernel)
    assert "ill-conditioned" in explain(x + 1e3, y, Gaussian(10.0, LADDER))
    assert "ill-conditioned" in explain(x[torch.arange(100) % 2], y[torch.arange(90) % 2])
    assert "ill-conditioned" in explain(x, torch.cat([y, x[:1]]), mmd_cuda.Energy())


@only("streamed", "wide")
@pytest.mark.parametrize("call", ["matrix", "biased", "unbiased"])
def test_matrices_weights_and_padding_stay_on_the_tensor_cores(route, call):
    x, y = route.samples(150, 140, 70)
    weights = torch.randn(150, device=x.device).softmax(0) * (torch.arange(150, device=x.device) < 30)
    launch, repairs = fused._launch, []

    def counting(job, *arguments):
        scratch = launch(job, *arguments)
        repairs.append(int(scratch[job.repairs_at :][:4].view(torch.int32)) if job.tensor_cores else None)

    with mock.patch.object(fused, "_launch", counting):
        x.requires_grad_()
        result = kernel_matrix(x, y) if call == "matrix" else mmd_cuda.mmd2(x, y, estimator=call, x_weights=weights)
        result.sum().backward()
    assert set(repairs) == {0}


@only("small", "few", "streamed")
def test_a_batch_that_exceeds_the_scratch_budget_is_cut(route):
    x, y = route.samples(9, 6, batch=(3,))
    whole = mmd_cuda.mmd2(x, y, batched=True)
    fused._job.cache_clear()
    with mock.patch.object(fused, "SCRATCH_BYTES", 1):
        assert torch.equal(mmd_cuda.mmd2(x, y, batched=True), whole)


@given(n=st.integers(1, 40), m=st.integers(1, 40), seed=st.integers(0, 2**20), shift=st.integers(-1000, 1000))
def test_properties(route, n, m, seed, shift):
    torch.manual_seed(seed)
    x, y = ((rows * 256).round() / 256 for rows in route.samples(n, m))  # so that the shift is exact
    loss = get_MMD(x, y)
    assert torch.equal(get_MMD(x, y), loss)
    for same in (get_MMD(y, x), get_MMD(x[torch.randperm(n)] + shift, y[torch.randperm(m)] + shift)):
        assert abs(same - loss) <= 1e-5 * loss + 1e-6
    assert get_MMD(x, x.flip(0)) >= -1e-6


def test_the_gradient_has_the_same_bits_on_a_repeat(route):
    x, y = route.samples(140, 60)
    assert torch.equal(value_and_gradient(get_MMD, x, y)[1], value_and_gradient(get_MMD, x, y)[1])


@only("cpu", "few", "tiled")
@pytest.mark.parametrize(("values", "d"), [(2, 1), (5, 3), (2, 8), (40, 8)])
def test_many_rows_that_repeat_a_few_values(route, values, d):
    """Equal terms round all one way, and two samples of one distribution leave little to hide that behind."""
    prototypes = torch.randn(values, d)
    check_get_mmd(*route.put(*[prototypes[torch.randint(values, (rows,))] for rows in (900, 700)]))


@pytest.mark.parametrize(
    ("route", "n", "m"),
    [*[(name, 150, 300) for name in ("cpu", "accelerator", "small", "few", "tiled")], ("cpu", 3000, 5000)],
    indirect=["route"],
)
@pytest.mark.parametrize("extra", range(3))
def test_float64_on_one_binary_feature(route, n, m, extra):
    ones = n // 2 + extra, (n // 2 + extra) * m // n
    x, y = route.put(*[(torch.arange(rows) < k).double()[:, None] for rows, k in zip((n, m), ones, strict=True)])
    kernel = Gaussian(0.5 + extra / 7)
    expected = -2 * (ones[0] / n - ones[1] / m) ** 2 * math.expm1(-1 / kernel.bandwidth)
    for loss in (mmd_cuda.mmd2(x, y, kernel), mmd_cuda.ReferenceMMD(y, kernel)(x)):
        assert abs(loss - expected) <= 1e-11 * expected + 1e-14


@given(clumps=st.integers(2, 3), gap=st.sampled_from([0, 1e-3, 1e-2]), seed=st.integers(0, 999))
@pytest.mark.parametrize("kernel", [None, STEEP], ids=["default", "steep"])
def test_a_handful_of_points_that_the_other_sample_nearly_repeats(route, kernel, clumps, gap, seed):
    torch.manual_seed(seed)
    points, moves = route.samples(clumps, clumps)
    check_mmd2(points[torch.randint(clumps, (120,))], (points + gap * moves)[torch.randint(clumps, (120,))], kernel)


@only("cpu", "few")
@pytest.mark.parametrize(
    ("spread", "kernel"), [(0, None), (0.01, STEEP), (0.04, STEEP)], ids=["equal", "near", "loose"]
)
def test_two_clumps_in_many_draws(route, spread, kernel):
    for _ in range(12):
        points, moves = route.samples(2, 2, 3)
        x, y = (rows[torch.randint(2, (200,))] for rows in (points, points + 1e-3 * moves))
        check_mmd2(x + spread * torch.randn_like(x), y + spread * torch.randn_like(y), kernel)
