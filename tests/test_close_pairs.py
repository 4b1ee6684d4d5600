"""Pairs that are too close for products, on the CPU: they stay accurate, and few of them take differences."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmd_cuda import Energy, Gaussian, Laplace, mmd2
from mmd_cuda.backends.blocked import close, tiles

from . import truth
from .truth import assert_near, check_mmd2


def classes(count, noise, rows=300, d=128):
    return torch.randn(count, d)[torch.randint(count, (rows,))] + noise * torch.randn(rows, d)


@pytest.fixture
def mended():
    """Gives the count of pairs that took differences, and fails if a whole tile does."""
    with (
        mock.patch.object(tiles.DifferenceTile, "evaluate", side_effect=AssertionError),
        mock.patch.object(tiles, "ClosePairs", wraps=close.ClosePairs) as pairs,
    ):
        yield lambda: sum(len(call.args[0][0]) for call in pairs.call_args_list)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernel", [Energy(), Laplace("median"), Gaussian(3.0)])
@pytest.mark.parametrize(("count", "noise"), [(6, 0.15), (20, 0.15), (2, 0), (20, 0)])
def test_classes_and_repeats_take_products(mended, count, noise, kernel, dtype):
    check_mmd2(*classes(count, noise).to(dtype).chunk(2), kernel)
    assert mended() < 2 * close.CROWDED * 300**2  # the share is judged from a sample


@pytest.mark.parametrize("learned", [False, True])
def test_padding_takes_no_differences(mended, learned):
    weights = (torch.arange(150) < 50).float()
    x, y = torch.randn(2, 150, 64) * weights[:, None]
    loss = mmd2(x, y, Laplace("median"), x_weights=weights.requires_grad_(learned), y_weights=weights)
    assert_near(loss, truth.mmd2(x[:50].double(), y[:50].double(), Laplace("median")), 1e-5)
    assert mended() == 0


@given(
    count=st.sampled_from([2, 5, 30]),
    noise=st.sampled_from([0, 1e-4, 0.03, 0.06, 0.2]),
    zeros=st.integers(0, 40),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    kernel=st.sampled_from([Energy(), Laplace(0.1), Gaussian(0.1)]),
)
def test_any_share_of_close_pairs_keeps_the_contract(count, noise, zeros, dtype, kernel):
    rows = classes(count, noise, 90, 9).to(dtype)
    rows[torch.randperm(90)[:zeros]] = 0
    with mock.patch.multiple(close, PROBED_WORK=0, GATHERED=100), mock.patch.object(tiles, "CPU_SIDE", 32):
        check_mmd2(rows[:50], rows[50:], kernel)


def test_only_equal_rows_of_one_problem_share_a_label():
    points = torch.randint(3, (2, 200, 3)).float()
    labels = close.equal_labels(*points.split((120, 80), 1), points)
    assert torch.equal(labels[:, :, None] == labels[:, None], (points[:, :, None] == points[:, None]).all(-1))


def test_close_pairs_whose_unit_passes_the_range_of_float32():
    rows = torch.randn(200, 40) * 1e-33
    rows[1], rows[3] = rows[0], rows[2] * 1.01
    check_mmd2(*rows.chunk(2), Gaussian("median"))
