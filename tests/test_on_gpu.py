"""What only a GPU can show."""

import pytest
import torch

import mmd_cuda
from mmd_cuda import Gaussian, get_MMD, mmd2

from .routes import HAS_GPU, only
from .truth import assert_near, check_get_mmd, value_and_gradient

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
on_the_card = only("accelerator", "small", "few", "tiled", "streamed", "wide")


def step(x, y):
    weights, labels = x[:, 0].abs(), x[:, 0].long().clamp(0, 1)
    learned = mmd2(x, y, Gaussian(y[0, 0].abs() + 9, (1, 2), y[1, :2].abs()), x_weights=weights, estimator="unbiased")
    others = mmd_cuda.lmmd(x, y, labels, y.abs()) + mmd_cuda.jmmd([x], [y]) + mmd_cuda.witness(x, y, x).sum()
    others = others + get_MMD(x, y, fix_sigma=torch.tensor(9.0)) + mmd2(x[: len(y)], y, estimator="linear")
    return get_MMD(x, y) + mmd2(x, y, Gaussian("median")) + learned + others + mmd_cuda.guassian_kernel(x, y).mean()


@on_the_card
def test_a_step_does_not_sync_and_replays_from_a_graph(route):
    x, y = route.samples(200, 150)
    value_and_gradient(step, x, y)
    torch.cuda.set_sync_debug_mode("error")
    try:
        value_and_gradient(step, x, y)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = value_and_gradient(step, x, y)
    x[:100] += 1e3  # the switch to exact differences is inside the graph too
    graph.replay()
    torch.testing.assert_close(replayed, value_and_gradient(step, x, y))


@on_the_card
def test_a_side_stream(route):
    x, y = route.samples(200, 150)
    expected, stream = get_MMD(2 * x, y), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would read x too early
        loss = get_MMD(x.mul_(2), y)
    stream.synchronize()
    assert torch.equal(loss, expected)


@on_the_card
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu(route):
    check_get_mmd(*[rows.to("cuda:1") for rows in route.samples(200, 150)])
    assert torch.cuda.current_device() == 0


@only("few", "tiled", "streamed", "wide")
@pytest.mark.parametrize("shift", [0.0, 0.2], ids=["one distribution", "two"])
def test_more_than_two_billion_pairs(route, shift):
    n, m = 30_000, 17_001
    x, y = torch.randn(n, route.d, device="cuda"), torch.randn(m, route.d, device="cuda") + shift
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss, gradient = value_and_gradient(get_MMD, x, y)
    assert torch.cuda.max_memory_allocated() - before <= 6 * (x.nbytes + y.nbytes) + (512 << 20)
    assert torch.equal(value_and_gradient(get_MMD, x, y)[1], gradient)
    with mmd_cuda.backend("torch"):
        true_loss, true_gradient = value_and_gradient(get_MMD, x, y, torch.float64)
    assert abs(loss - true_loss) <= 1e-5 * true_loss + 1e-6
    assert (gradient - true_gradient).norm() <= 2e-5 * max(true_gradient.norm(), 5 / ((2 * route.d) ** 0.5 * m))


@only("tiled", "wide")
def test_a_matrix_of_more_than_two_billion_entries(route):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    x, y = torch.randn(2, 23_200, route.d, device="cuda")
    corner = mmd_cuda.guassian_kernel(x, y, fix_sigma=80.0)[-50:, -50:]
    assert_near(corner, mmd_cuda.reference.guassian_kernel(y[-50:-9].double(), y[-9:].double(), fix_sigma=80.0), 1e-6)


def test_large_matrices_and_their_gradients_on_the_automatic_path():
    x, y = torch.randn(2, 5000, 200, device="cuda")
    weights = torch.randn(10_000, 10_000, device="cuda")

    def total(x, y):
        return (mmd_cuda.guassian_kernel(x, y) * weights).sum() + mmd_cuda.kernel_matrix(x, y).square().sum()

    with mmd_cuda.backend("torch"):
        expected = value_and_gradient(total, x, y, torch.float64)
    for actual, exact in zip(value_and_gradient(total, x, y), expected, strict=True):
        assert_near(actual, exact)


def test_the_call_after_a_real_out_of_memory_works():
    x = torch.randn(131_000, 2, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        mmd_cuda.guassian_kernel(x, x)
    check_get_mmd(x[:30], x[30:70])
