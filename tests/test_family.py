"""`mmd2` and `kernel_matrix` under every kernel, estimator and weighting."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmd_cuda import (
    Energy,
    Gaussian,
    Laplace,
    Matern,
    MMDLoss,
    Polynomial,
    RationalQuadratic,
    guassian_kernel,
    kernel_matrix,
    mmd2,
    reference,
)
from mmd_cuda.backends import fused
from mmd_cuda.backends.blocked import tiles

from . import truth
from .routes import each_backend, in_float64, only
from .truth import assert_near, check_mmd2, value_and_gradient

KERNELS = {
    "default": None,
    "gaussian": Gaussian(20.0, (0.3, 1, 5), (0.5, 0, 2)),
    "median": Gaussian("median"),
    "laplace": Laplace("mean", (0.5, 2)),
    "matern 1.5": Matern(),
    "matern 2.5": Matern(30.0, nu=2.5),
    "multiquadric": RationalQuadratic(alpha=0.5),
    "cauchy": RationalQuadratic(5.0, (0.1, 1, 10)),
    "rational": RationalQuadratic(1e4, alpha=300.0),
    "energy": Energy(),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
cusps = pytest.mark.parametrize("kernel", [Laplace(), Energy()], ids=["laplace", "energy"])


@each_kernel
def test_kernels(route, kernel):
    check_mmd2(*route.samples(70, 45), kernel, estimator="unbiased")


@in_float64
@each_kernel
def test_kernels_in_float64(route, kernel):
    check_mmd2(*route.samples(30, 25, dtype=torch.float64), kernel)


@only("cpu", "accelerator")
@pytest.mark.parametrize("estimator", ["biased", "unbiased", "linear"])
@pytest.mark.parametrize("n", [20, 530])
def test_polynomial(route, estimator, n):
    for kernel in (Polynomial(), Polynomial(2, 0.3, 0.0), Polynomial(1)):
        check_mmd2(*route.samples(n, n, 5), kernel, estimator=estimator)


@only("streamed", "wide")
@pytest.mark.parametrize("kernel", [Polynomial(), Polynomial(4, 0.3, 0.0), Polynomial(1)], ids=repr)
@pytest.mark.parametrize("data", ["ordinary", "positive", "offset", "tiny", "large", "outlier", "zero", "two rows"])
def test_kid_on_tensor_cores(route, kernel, data):
    x, y = route.samples(*((2, 2) if data == "two rows" else (150, 70)))
    change = {"positive": torch.abs, "offset": lambda z: z + 100, "tiny": lambda z: z * 1e-4}
    change |= {"large": lambda z: z * 1e3, "zero": torch.zeros_like}
    x, y = map(change.get(data, torch.clone), (x, y))
    x[1] *= 100 if data == "outlier" else 1
    weights, z = torch.rand(len(x), device=x.device), torch.cat([x, y]).double()
    k0 = truth.matrix(z, z, kernel, z).abs().max()
    for w in (None, weights):
        expected = truth.mmd2(x.double(), y.double(), kernel, "unbiased", w)
        assert abs(mmd2(x, y, kernel, estimator="unbiased", x_weights=w) - expected) <= 1e-5 * abs(expected) + 2e-7 * k0
    x[0, 0] = torch.nan
    assert mmd2(x, y, kernel, estimator="unbiased").isnan()


@pytest.mark.parametrize("sizes", [(2, 2), (2, 100), (17, 17)], ids=str)
def test_kid_of_few_rows_far_from_the_origin(card, sizes):
    for _ in range(8):
        x, y = (torch.randn(rows, 100, device=card) + 1e3 for rows in sizes)
        kernel, z = Polynomial(4), torch.cat([x, y]).double()
        expected, k0 = truth.mmd2(x.double(), y.double(), kernel, "unbiased"), truth.matrix(z, z, kernel, z).max()
        assert abs(mmd2(x, y, kernel, estimator="unbiased") - expected) <= 1e-5 * abs(expected) + 2e-7 * k0


@only("cpu", "streamed", "wide")
@pytest.mark.parametrize("degree", [1, 3, 4])
@pytest.mark.parametrize("k0", [1e-30, 1e37])
def test_kid_at_the_ends_of_float32(route, degree, k0):
    x, y = route.samples(150, 70)
    unit = k0 ** (0.5 / degree) / torch.cat([x, y]).square().mean(1).max().sqrt()
    x, y, kernel = x * unit, y * unit, Polynomial(degree, coef0=0.0)
    expected = truth.mmd2(x.double(), y.double(), kernel, "unbiased")
    assert abs(mmd2(x, y, kernel, estimator="unbiased") - expected) <= 1e-5 * abs(expected) + 2e-7 * k0


@cusps
@pytest.mark.parametrize("gap", [0.0, 1e-4])
def test_coincident_points_at_a_cusp(route, kernel, gap):
    x, y = route.samples(150, 130)
    y[:9], x[20] = x[:9] + gap * y[:9], x[140]
    check_mmd2(x, y, kernel)


@each_backend
@each_kernel
def test_no_spread_gives_zero(route, kernel):
    x, y = (torch.full_like(rows, 0.3) for rows in route.samples(9, 9))
    for estimator in ("unbiased", "linear"):
        loss, gradient = value_and_gradient(lambda x, y, e=estimator: mmd2(x, y, kernel, estimator=e), x, y)
        assert loss == 0
        assert not gradient.any()


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize("kernel", [None, Energy()], ids=["default", "energy"])
def test_weights_and_their_gradients(route, kernel, estimator):
    x, y = route.samples(150, 120)
    u, v = route.put(torch.rand(150) * 7, torch.rand(120))
    u[:3] = 0
    check_mmd2(x, y, kernel, estimator=estimator, y_weights=v)
    ours, exact = ([t.detach().to(dtype).requires_grad_() for t in (x, u, v)] for dtype in (x.dtype, torch.float64))
    mmd2(ours[0], y, kernel, estimator=estimator, x_weights=ours[1], y_weights=ours[2]).backward()
    truth.mmd2(exact[0], y.double(), kernel, estimator, *exact[1:]).backward()
    for tensor, expected in zip(ours, exact, strict=True):
        assert_near(tensor.grad, expected.grad)


@pytest.mark.parametrize("light", [1e-3, 1e-5, 1e-9, 1e-16, 1e-60])
def test_one_weight_that_dwarfs_the_rest(route, light):
    x, y = route.samples(100, 60)
    u, v = route.put(*(torch.rand(rows, dtype=torch.float64) * light for rows in (100, 60)))
    u[5] = v[9] = 1
    check_mmd2(x, y, estimator="unbiased", x_weights=u, y_weights=v)
    check_mmd2(x, y, Energy(), estimator="unbiased", y_weights=v)


@in_float64
@pytest.mark.parametrize("gap", [8, 25, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_logits_of_a_collapsed_softmax_get_their_gradient(route, gap, dtype):
    x, y = route.samples(70, 50, dtype=dtype)
    logits = torch.randn(70, dtype=torch.float64, device=x.device)
    logits[5] += gap
    check_mmd2(x, y, estimator="unbiased", x_weights=logits.softmax(0))
    logits.requires_grad_()
    ours, exact = (
        torch.autograd.grad(function(x.to(to), y.to(to), estimator="unbiased", x_weights=logits.exp()), logits)[0]
        for function, to in ((mmd2, dtype), (truth.mmd2, torch.float64))
    )
    assert_near(ours, exact, truth.TOLERANCES[dtype][2])


@pytest.mark.parametrize("kernel", [None, Laplace("median")], ids=["default", "laplace"])
def test_padding_changes_nothing(route, kernel):
    x, y = (rows + 100 for rows in route.samples(40, 30))
    junk = torch.tensor([torch.nan, 1e30, 0, 0], device=x.device)[:, None].expand(-1, route.d)
    weights = torch.cat([junk.new_zeros(4), junk.new_ones(40)])
    loss, gradient = value_and_gradient(lambda x, y: mmd2(x, y, kernel, x_weights=weights), torch.cat([junk, x]), y)
    true_loss, true_gradient = value_and_gradient(lambda x, y: truth.mmd2(x, y, kernel), x, y, torch.float64)
    assert_near(loss, true_loss, 1e-5)
    assert_near(gradient[4:], true_gradient)
    assert not gradient[:4].any()


def test_a_far_row_of_weight_zero_gets_the_gradient_of_its_weight(route):
    x, y = route.samples(40, 30)
    x[0] += 1e7
    weights = torch.arange(40.0, device=x.device, requires_grad=True)
    ours, exact = (
        torch.autograd.grad(function(x.to(dtype), y.to(dtype), Energy(), x_weights=weights), weights)[0]
        for function, dtype in ((mmd2, x.dtype), (truth.mmd2, torch.float64))
    )
    assert_near(ours[1:], exact[1:])
    assert abs(ours[0] - exact[0]) <= 2e-7 * 1e7 * route.d**0.5 * 4 / weights.sum()  # the contract's share of k0


@each_backend
@pytest.mark.parametrize("weights", [[1.0, -1.0, 1.0], [0.0, 0.0, 0.0], [1.0, torch.nan, 1.0], [1.0, torch.inf, 1.0]])
def test_invalid_weights_give_nan(route, weights):
    x, y = route.samples(3, 4)
    weights = torch.tensor(weights, device=x.device)
    assert mmd2(x, y, x_weights=weights).isnan()
    assert not mmd2(x, y, Gaussian(1.0, (1, 2, 3), weights)).isfinite()


@pytest.mark.parametrize("kernel", [None, Gaussian("median")], ids=["default", "median"])
def test_a_batch_is_independent_problems(route, kernel):
    x, y = route.samples(20, 31, batch=(3,))
    x[1], y[1] = x[1] * 100, y[1] * 100
    weights, cotangent = route.put(torch.rand(3, 31), torch.rand(3))
    x, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    losses = MMDLoss(kernel, estimator="unbiased", batched=True)(x, y, y_weights=weights)
    expected = torch.stack(
        [truth.mmd2(exact[k], y[k].double(), kernel, "unbiased", None, weights[k]) for k in range(3)]
    )
    assert ((losses - expected).abs() <= 1e-5 * expected.abs() + 2e-7).all()
    gradient, true_gradient = (
        torch.autograd.grad(losses, x, cotangent)[0],
        torch.autograd.grad(expected, exact, cotangent.double())[0],
    )
    for k in range(3):
        assert_near(gradient[k], true_gradient[k])


@only("cpu", "few")
def test_one_bad_problem_spoils_no_other(route):
    x, y = route.samples(200, 100, batch=(2,))
    x[0, 0, 0] = torch.nan
    x[1] += 1e3
    losses = mmd2(x, y, Gaussian(torch.tensor([1.0, 5.0])), batched=True)
    assert losses[0].isnan()
    assert_near(losses[1], truth.mmd2(x[1].double(), y[1].double(), Gaussian(5.0)), 1e-5)


@only("small", "few")
def test_a_batch_is_one_call_into_the_extension(route):
    with mock.patch.object(fused, "_launch", wraps=fused._launch) as launch:
        mmd2(*route.samples(5, 6, batch=(40,)), batched=True)
    assert launch.call_count == 1


def learned(kind, dtype=torch.float32, **options):
    return kind(
        torch.nn.Parameter(torch.tensor(25.0)), (0.5, 2), torch.nn.Parameter(torch.tensor([0.7, 1.5])), **options
    ).to(dtype)


@pytest.mark.parametrize("kind", [Gaussian, Laplace])
def test_learned_bandwidth_and_mixture(route, kind):
    x, y = route.samples(40, 30)
    loss, exact = MMDLoss(learned(kind)).to(x.device), learned(kind, torch.float64).to(x.device)
    loss(x, y).backward()
    truth.mmd2(x.double(), y.double(), exact).backward()
    assert list(loss.state_dict()) == ["kernel.bandwidth", "kernel.weights"]
    for ours, expected in zip(loss.parameters(), exact.parameters(), strict=True):
        assert_near(ours.grad, expected.grad)


@pytest.mark.parametrize("kind", [Gaussian, Laplace, Matern])
@pytest.mark.parametrize("scale", [1e6, 1e13])
def test_pairs_out_of_reach_give_the_bandwidth_no_gradient(route, kind, scale):
    x, y = route.samples(40, 30)
    bandwidth = torch.ones((), device=x.device, requires_grad=True)
    mmd2(x * scale, y * scale, kind(bandwidth, truth.LADDER)).backward()
    assert abs(bandwidth.grad) < 1e-12


def test_a_kernel_registers_the_callers_own_tensors():
    leaf, source = torch.tensor(3.0, requires_grad=True), torch.tensor([0.1], requires_grad=True)
    kernel = Gaussian(leaf, weights=source.exp())
    x, y = torch.randn(5, 2), torch.randn(6, 2)
    mmd2(x, y, kernel).backward()
    assert next(kernel.parameters()) is leaf
    assert leaf.grad != 0
    assert_near(source.grad[0], mmd2(x, y, kernel.resolve(x)).double(), 1e-6)


def load_by_assignment(loss, stored):
    loss.load_state_dict(stored, assign=True)


def load_through_meta(loss, stored):
    loss.to("meta").to_empty(device="cpu").load_state_dict(stored)


def load_and_overwrite(loss, stored):
    loss.load_state_dict(stored)
    with mock.patch("torch.__future__.get_overwrite_module_params_on_conversion", return_value=True):
        loss.double()


@pytest.mark.parametrize("load", [load_by_assignment, load_through_meta, load_and_overwrite])
def test_plain_tensors_are_still_learned_once_pytorch_replaces_them(load):
    loss = MMDLoss(Gaussian(torch.ones((), requires_grad=True), (0.5, 2), torch.ones(2, requires_grad=True)))
    load(loss, MMDLoss(learned(Gaussian)).state_dict())
    x, y, exact = torch.randn(5, 2), torch.randn(6, 2), learned(Gaussian, torch.float64)
    loss(x, y).backward()
    truth.mmd2(x.double(), y.double(), exact).backward()
    for ours, expected in zip(loss.parameters(), exact.parameters(), strict=True):
        assert_near(ours.grad, expected.grad)


def test_a_conversion_or_load_in_place_keeps_the_callers_tensor():
    leaf = torch.ones((), requires_grad=True)
    kernel = Gaussian(leaf).double()
    kernel.load_state_dict({"bandwidth": torch.tensor(4.0)})
    kernel.load_state_dict({}, strict=False, assign=True)
    assert kernel.bandwidth is leaf
    assert leaf == 4


def test_a_state_dict_of_release_0_1_opens():
    stored = {"kernel.bandwidth": torch.tensor(4.0), "kernel.weights": torch.tensor([1.0, 2.0])}
    loss, x, y = MMDLoss(learned(Gaussian)), torch.randn(5, 2), torch.randn(6, 2)
    loss.load_state_dict(stored)
    assert_near(copy.deepcopy(loss)(x, y), truth.mmd2(x.double(), y.double(), Gaussian(4.0, (0.5, 2), (1, 2))), 1e-5)


@only("cpu", "small", "tiled", "wide")
@each_kernel
def test_kernel_matrix(route, kernel):
    x, y = route.samples(70, 131)
    y[3] = x[5]
    cotangent = torch.randn(70, 131, device=x.device)

    def exact(x, y):
        return truth.matrix(x, y, kernel, torch.cat([x, y]))

    assert_near(kernel_matrix(x, y, kernel), exact(x.double(), y.double()), 2e-6)
    assert_near(
        value_and_gradient(lambda x, y: (kernel_matrix(x, y, kernel) * cotangent).sum(), x, y)[1],
        value_and_gradient(lambda x, y: (exact(x, y) * cotangent).sum(), x, y, torch.float64)[1],
    )


@only("tiled", "wide")
@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("use", ["plain", "transposed", "sum", "tiny", "huge", "log", "one close pair"])
def test_a_matrix_of_many_tiles_takes_any_cotangent(route, square, use):
    x, y = route.samples(260, 140)
    weights = torch.randn(*((400, 400) if square else (260, 140)), device=x.device)
    sigma = 2.0 if use == "log" else None  # the entries then span 20 orders of magnitude
    if use == "one close pair":
        y[7] = x[200] + 1e-4
    reduce = {
        "plain": lambda k: (k * weights).sum(),
        "transposed": lambda k: (k.T * weights.T.contiguous()).sum(),
        "sum": lambda k: k.sum(),
        "tiny": lambda k: (k * weights).sum() * 1e-20,
        "huge": lambda k: (k * weights).sum() * 1e20,
        "log": lambda k: (k.log() * weights).sum(),
        "one close pair": lambda k: k[200, 267 if square else 7],
    }[use]

    def exact(x, y):
        return reference.guassian_kernel(x, y, fix_sigma=sigma)[(...,) if square else (slice(260), slice(260, None))]

    def ours(x, y):
        kernel = Gaussian(sigma or "mean", truth.LADDER)
        return guassian_kernel(x, y, fix_sigma=sigma) if square else kernel_matrix(x, y, kernel)

    with mock.patch("mmd_cuda.triton_kernels.wide.PANEL_TILES", 3):
        values, gradient = ours(x, y), value_and_gradient(lambda *z: reduce(ours(*z)), x, y)[1]
    assert_near(values, exact(x.double(), y.double()), 2e-6)
    assert not square or torch.equal(values, values.T)
    assert_near(gradient, value_and_gradient(lambda *z: reduce(exact(*z)), x, y, torch.float64)[1])


@only("cpu", "small", "tiled", "wide")
def test_kernel_matrix_with_a_learned_kernel_and_one_fixed_side(route):
    x, y = route.samples(20, 30)
    gradients = []
    for function, dtype in ((kernel_matrix, x.dtype), (lambda *a: truth.matrix(*a, None), torch.float64)):
        kernel, rows = learned(Matern, dtype).to(x.device), y.detach().to(dtype).requires_grad_()
        gradients.append(
            torch.autograd.grad(function(x.to(dtype), rows, kernel).square().sum(), [rows, *kernel.parameters()])
        )
    for ours, expected in zip(*gradients, strict=True):
        assert_near(ours, expected)


@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(3, 90), st.integers(3, 90)),
    weighted=st.tuples(st.booleans(), st.booleans()),
    kernel=st.sampled_from([None, Energy(), Laplace(3.0), Polynomial()]),
    estimator=st.sampled_from(["biased", "unbiased"]),
    seed=st.integers(0, 2**20),
)
def test_interleaved_strips_with_weights_and_a_close_pair(sizes, weighted, kernel, estimator, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(sizes[0], 6), torch.randn(sizes[1], 6) + 0.5
    y[-1] = x[1] + 1e-3
    u, v = (torch.rand(rows) + 0.5 if wanted else None for rows, wanted in zip(sizes, weighted, strict=True))
    with mock.patch.object(tiles, "CPU_SIDE", 16):
        check_mmd2(x, y, kernel, estimator=estimator, x_weights=u, y_weights=v)
