"""What the drop-in pair keeps of the snippet, and what it mends."""

import pytest
import torch

from mmd_cuda import get_MMD, guassian_kernel, reference

from .hard_inputs import HARD_INPUTS
from .routes import each_backend, only
from .truth import assert_near, check_get_mmd, value_and_gradient

matrix_routes = only("cpu", "accelerator", "small", "tiled", "streamed")


def test_one_row_a_side(route):
    assert get_MMD(*route.samples(1, 1)).item() == pytest.approx(6.186276, abs=2e-6)


def test_the_reference_follows_the_five_steps():
    x, y = torch.tensor([[0.0], [1.0]], dtype=torch.float64), torch.tensor([[3.0]], dtype=torch.float64)
    b = 2 * (1 + 9 + 4) / 6

    def k(distance):
        return sum(torch.tensor(-distance / (b * 3.0**step + 1e-8), dtype=x.dtype).exp() for step in (-2, -1, 0, 1))

    assert_near(reference.get_MMD(x, y, 3.0, 4), (k(0) + k(1)) / 2 + k(0) - (k(9) + k(4)), 1e-14)


@pytest.mark.parametrize(
    "options",
    [
        {"fix_sigma": 0},
        {"fix_sigma": 3.0},
        {"kernel_num": 4},
        {"kernel_num": 1, "fix_sigma": 7},
        {"kernel_mul": 0.5},
        {"kernel_mul": 1.5, "kernel_num": 11},
    ],
    ids=str,
)
def test_arguments(route, options):
    check_get_mmd(*route.samples(21, 34), **options)


@each_backend
def test_strided_and_expanded_inputs_are_read_and_left_alone(route):
    x, y = route.samples(40, 1, 2 * route.d)
    x, y = x.T.contiguous().T[::2, 1::2], y[:, : route.d].expand(5, -1)
    before = x.clone(), y.clone()
    check_get_mmd(x, y)
    check_get_mmd(x.contiguous()[1:], y)  # at an address that is not aligned
    assert torch.equal(x, before[0])
    assert torch.equal(y, before[1])


@pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
def test_identical_rows_give_exactly_zero(route, value):
    x, y = (torch.full_like(rows, value) for rows in route.samples(150, 130))
    loss, gradient = value_and_gradient(get_MMD, x, y)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("fix_sigma", [None, 1.0])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_gives_nan(route, poison, fix_sigma):
    x, y = route.samples(20, 30)
    y[7, 2] = poison
    loss, gradient = value_and_gradient(lambda x, y: get_MMD(x, y, fix_sigma=fix_sigma), x, y)
    assert loss.isnan()
    assert gradient.isnan().any(1).all()


@each_backend
def test_two_dtypes_promote(route):
    x, y = route.samples(20, 30)
    x = x.half().requires_grad_()
    loss = get_MMD(x, y)
    assert_near(loss, reference.get_MMD(x.double(), y.double()), 1e-5)
    assert torch.autograd.grad(loss, x)[0].dtype == torch.float16
    assert get_MMD(x, y.bfloat16()).dtype == torch.float32
    if not route.on_tensor_cores:
        assert get_MMD(x, y.double()).dtype == torch.float64


@pytest.mark.parametrize("side", [0, 1])
def test_only_one_side_needs_a_gradient(route, side):
    samples = route.samples(140, 130)
    true_loss, true_gradient = value_and_gradient(reference.get_MMD, *samples, torch.float64)
    samples[side].requires_grad_()
    loss = get_MMD(*samples)
    assert_near(loss, true_loss, 1e-5)
    assert_near(torch.autograd.grad(loss, samples[side])[0], true_gradient.split((140, 130))[side])


def test_the_same_tensor_on_both_sides(route):
    x = route.samples(50, 1)[0].requires_grad_()
    loss = get_MMD(x, x)
    assert abs(loss) <= 1e-6
    assert torch.autograd.grad(loss, x)[0].norm() <= 2e-5 * 5 / (route.d**0.5 * 50)


@each_backend
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool])
def test_integers_are_computed_as_float32(route, dtype):
    x, y = ((rows * 40).clamp(0, 255).to(dtype) for rows in route.samples(20, 30))
    loss = get_MMD(x, y)
    assert loss.dtype == torch.float32
    assert_near(loss, reference.get_MMD(x.double(), y.double()), 1e-5)


@pytest.mark.parametrize("scale", [1.0, 1e-4])
def test_a_tensor_fix_sigma_is_left_alone_and_gets_a_gradient(route, scale):
    x, y = (rows * scale for rows in route.samples(20, 30))
    sigma = torch.tensor([route.d * scale**2], requires_grad=True)
    exact = sigma.detach().double().to(x.device).requires_grad_()
    get_MMD(x, y, fix_sigma=sigma).backward()
    reference.get_MMD(x.double(), y.double(), fix_sigma=exact).backward()
    assert sigma.item() == exact.item()
    assert_near(sigma.grad, exact.grad.cpu())


def test_a_tensor_fix_sigma_of_zero_is_the_mean_rule_and_a_negative_one_nan(route):
    x, y = route.samples(20, 30)
    zero = torch.tensor(0.0, requires_grad=True)
    loss = get_MMD(x, y, fix_sigma=zero)
    assert_near(loss, reference.get_MMD(x.double(), y.double()), 1e-5)
    assert torch.autograd.grad(loss, zero)[0] == 0
    assert get_MMD(x, y, fix_sigma=torch.tensor(-1e-9)).isnan()


def check_matrix(x, y, tolerance=2e-5, **options):
    cotangent = torch.randn(len(x) + len(y), len(x) + len(y), device=x.device).T
    results = []
    for function, dtype in ((guassian_kernel, x.dtype), (reference.guassian_kernel, torch.float64)):
        inputs = [rows.to(dtype).requires_grad_() for rows in (x.detach(), y.detach())]
        values = function(*inputs, **options)
        results.append((values, torch.cat(torch.autograd.grad(values, inputs, cotangent.to(values.dtype)))))
    (values, gradient), (true_values, true_gradient) = results
    assert (values - true_values).abs().max() <= tolerance / 2
    assert_near(gradient, true_gradient, tolerance)
    return values


@matrix_routes
@pytest.mark.parametrize(("n", "m"), [(1, 1), (64, 65), (250, 131)])
def test_the_matrix_and_its_gradient(route, n, m):
    values = check_matrix(*route.samples(n, m))
    assert (values.diagonal() == 5).all()


@only("cpu", "tiled")
def test_a_large_matrix(route):
    check_matrix(*route.samples(600, 140, 9), kernel_mul=3.0, kernel_num=4)


@only("cpu", "small", "tiled")
def test_the_matrix_in_float64(route):
    check_matrix(*route.samples(70, 90, dtype=torch.float64), tolerance=1e-12)


@only("cpu", "small", "tiled")
@pytest.mark.parametrize(
    "case", ["offset 1e6", "scale 1e-4", "duplicates", "clusters 1e3 apart", "nearly the same, narrow"]
)
def test_the_matrix_on_hard_inputs(route, case):
    x, y, options = HARD_INPUTS[case](*route.samples(70, 50))
    check_matrix(x, y, **options)


@each_backend
def test_the_matrix_of_halves_can_be_sliced_and_changed_in_place(route):
    x, y = route.samples(20, 30, dtype=torch.bfloat16)
    gradient, true_gradient = (
        value_and_gradient(lambda x, y, f=function: f(x, y).mul_(2)[:20, 20:].mean(), x, y, dtype)[1]
        for function, dtype in ((guassian_kernel, None), (reference.guassian_kernel, torch.float64))
    )
    assert guassian_kernel(x, y).dtype == torch.float32
    assert_near(gradient, true_gradient, 2**-8)
