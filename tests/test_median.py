"""The bandwidth rules."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmd_cuda import Energy, Gaussian, median, mmd2

from . import truth
from .routes import only
from .truth import assert_near

routes = only("cpu", "accelerator", "tiled")


def small_tiles():
    return mock.patch.multiple(median, CPU_SIDE=24, SIDE=24)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(n=st.integers(1, 30), m=st.integers(1, 30), scale=st.sampled_from([1e-12, 1.0, 1e12]), coarse=st.booleans())
def test_the_median_is_the_dense_lower_median(route, dtype, n, m, scale, coarse):
    x, y = ((rows.round() if coarse else rows) * scale for rows in route.samples(n, m, 3, dtype))
    with small_tiles():
        bandwidth = Gaussian("median").resolve(x, y).bandwidth
    assert bandwidth.dtype == dtype
    assert_near(bandwidth, truth.rule("median", torch.cat([x, y]).double()), 16 * torch.finfo(dtype).eps)


@only("cpu", "tiled")
def test_the_median_over_tiles_of_full_size(route):
    x = torch.randn(2500, 4, device=route.device) + 1e3
    assert_near(Gaussian("median").resolve(x).bandwidth, torch.pdist(x.double()).square().median(), 1e-6)


@routes
@pytest.mark.parametrize("rows", [10, 60])
def test_the_mean_serves_where_the_median_is_zero(route, rows):
    x, y = route.samples(1, 2)
    x = x.expand(rows, -1)
    with small_tiles():
        assert_near(Gaussian("median").resolve(x, y).bandwidth, truth.rule("mean", torch.cat([x, y]).double()), 1e-6)


@routes
def test_a_batch_with_padding_over_several_tiles(route):
    x, y = route.samples(30, 25, batch=(2,))
    weights = (torch.rand(2, 30, device=x.device) > 0.3).float()
    with small_tiles():
        losses = mmd2(x, y, Gaussian("median"), x_weights=weights, batched=True)
    for k in range(2):
        assert_near(losses[k], truth.mmd2(x[k][weights[k] > 0].double(), y[k].double(), Gaussian("median")), 1e-5)


@routes
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("rows", [10, 60])
def test_nan_reaches_the_median(route, rows, bad):
    x = torch.randn(rows, 2, device=route.device)
    x[3, 0] = bad
    with small_tiles():
        assert Gaussian("median").resolve(x).bandwidth.isnan()


def test_resolve_returns_a_frozen_copy():
    x, y, kernel = torch.randn(9, 3, requires_grad=True), torch.randn(7, 3), Gaussian("mean", (1, 2))
    frozen = kernel.resolve(x, y)
    assert kernel.bandwidth == "mean"
    assert not frozen.bandwidth.requires_grad
    assert list(frozen.state_dict()) == ["bandwidth"]
    assert_near(frozen.bandwidth, truth.rule("mean", torch.cat([x, y]).double()), 1e-6)
    assert_near(mmd2(x, 2 * y, frozen), truth.mmd2(x.double(), 2 * y.double(), frozen), 1e-5)
    assert Gaussian(3.0).resolve(x).bandwidth == 3.0
    assert isinstance(Energy().resolve(x), Energy)


@routes
def test_the_median_beside_an_outlier(route):
    x = route.samples(40, 1)[0]
    x[7] = 1e24
    assert_near(Gaussian("median").resolve(x).bandwidth, truth.rule("median", x.double()), 1e-6)


@pytest.mark.parametrize("fill", [1e32, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("rows", [10, 60])
def test_the_median_beside_a_fill_value_on_the_cpu(fill, rows):
    x = torch.randn(rows, 6)
    x[7] = fill
    with small_tiles():
        assert_near(Gaussian("median").resolve(x).bandwidth, truth.rule("median", x.double()), 1e-6)


def test_a_resolved_state_opens_in_the_kernel_with_the_rule():
    frozen, kernel = Gaussian("median").resolve(torch.randn(9, 3)), Gaussian("median")
    kernel.load_state_dict(frozen.state_dict())
    assert kernel.bandwidth == frozen.bandwidth
    kernel.bandwidth = 3
    assert (kernel.bandwidth, kernel.state_dict()) == (3.0, {})
