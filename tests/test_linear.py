"""The linear estimator: each backend's routine, and the formula that serves the other calls."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmd_cuda import Gaussian, Matern, Polynomial, mmd2
from mmd_cuda.autograd import functions, linear
from mmd_cuda.backends.blocked import neighbours

from . import truth
from .hard_inputs import HARD_INPUTS
from .routes import only
from .test_family import each_kernel, learned
from .truth import LADDER, assert_near, check_mmd2

each_routine = only("cpu", "accelerator", "small")
each_hard_input = pytest.mark.parametrize("case", HARD_INPUTS)


@pytest.fixture
def by_formula():
    with mock.patch.object(functions, "is_traced", lambda x: True):
        yield


def check_hard_input(route, case):
    x, y, options = HARD_INPUTS[case](*route.samples(60, 60))
    check_mmd2(x, y, Gaussian(options.get("fix_sigma", "mean"), LADDER), estimator="linear")


@only("cpu", "accelerator", "small", "streamed")
@each_kernel
def test_kernels(route, kernel):
    check_mmd2(*route.samples(31, 31), kernel, estimator="linear")


@each_routine
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("n", "d"), [(2, 1), (33, 300), (700, 9)])
def test_any_size(route, dtype, n, d):
    check_mmd2(*route.samples(n, n, d, dtype), estimator="linear")


@each_routine
@each_hard_input
def test_hard_inputs(route, case):
    check_hard_input(route, case)


@each_routine
def test_a_batch_with_a_learned_kernel_and_one_fixed_side(route):
    x, y = route.samples(40, 40, batch=(2,))
    kernel, exact = (learned(Matern, dtype).to(x.device) for dtype in (x.dtype, torch.float64))
    y, true_y = y.requires_grad_(), y.detach().double().requires_grad_()
    mmd2(x, y, kernel, estimator="linear", batched=True).sum().backward()
    sum(truth.mmd2(x[k].double(), true_y[k], exact, "linear") for k in range(2)).backward()
    for ours, expected in zip([y, *kernel.parameters()], [true_y, *exact.parameters()], strict=True):
        assert_near(ours.grad, expected.grad)


@each_routine
@pytest.mark.parametrize("kernel", [None, Gaussian(5.0)], ids=["mean", "fixed"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_row_spoils_its_own_problem_alone(route, kernel, value):
    x, y = route.samples(9, 9, batch=(2,))
    x[0, 4, 0] = value
    losses = mmd2(x, y, kernel, estimator="linear", batched=True)
    assert losses[0].isnan()
    assert mmd2(x[0], y[0], kernel, estimator="linear").isnan()
    torch.testing.assert_close(losses[1], truth.mmd2(x[1].double(), y[1].double(), kernel, "linear").float())


@only("cpu", "small")
def test_half_precision_under_another_autocast_dtype(route):
    x, y = route.samples(20, 20, dtype=torch.float16)
    with torch.autocast(route.device, torch.bfloat16):
        loss = mmd2(x, y, estimator="linear")
    assert loss == mmd2(x, y, estimator="linear")


@only("small", "streamed")
def test_a_forced_backend_refuses_a_polynomial(route):
    with pytest.raises(RuntimeError, match="cannot serve"):
        mmd2(*route.samples(40, 40), Polynomial(), estimator="linear")


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(2, 9), st.integers(1, 4)),
    entries=st.integers(1, 80),
    sides=st.sampled_from([[0], [1], [0, 1]]),
    transposed=st.booleans(),
)
def test_any_strips_and_sides(shape, entries, sides, transposed):
    samples = [torch.randn(shape, dtype=torch.float64) for _ in "xy"]
    x, y = samples = [rows.mT.contiguous().mT if transposed else rows for rows in samples]
    wanted, cotangent = [samples[side].requires_grad_() for side in sides], torch.randn(shape[0], dtype=torch.float64)
    with mock.patch.object(neighbours, "CPU_ENTRIES", entries):
        losses = mmd2(x, y, estimator="linear", batched=True)
    expected = torch.stack([truth.mmd2(*pair, estimator="linear") for pair in zip(x, y, strict=True)])
    ours, exact = ([result, *torch.autograd.grad(result, wanted, cotangent)] for result in (losses, expected))
    torch.testing.assert_close(ours, exact, rtol=1e-11, atol=1e-13)


@pytest.mark.usefixtures("by_formula")
@each_kernel
def test_the_formula_in_tiles(kernel):
    with mock.patch.object(linear, "ENTRIES", 200):
        check_mmd2(torch.randn(31, 4), torch.randn(31, 4), kernel, estimator="linear")


@pytest.mark.usefixtures("by_formula")
@only("cpu")
@each_hard_input
def test_the_formula_on_hard_inputs(route, case):
    check_hard_input(route, case)
