"""Second derivatives, forward mode and `torch.func`."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mmd_cuda
from mmd_cuda import Energy, Gaussian, Laplace, Matern, Polynomial, RationalQuadratic, get_MMD, joint, mmd2, reference
from mmd_cuda.autograd import any_order
from mmd_cuda.backends import primitives

from . import truth
from .routes import each_backend, only
from .truth import assert_near

LABELS, PROBS = torch.tensor([0, 1, 1, 0]), torch.tensor([[0.7, 0.3], [0.2, 0.8], [0.5, 0.4]])
# Each takes x, y, a bandwidth, and four positive numbers.
FUNCTIONS = {
    "get_MMD": lambda x, y, b, w: get_MMD(x, y, fix_sigma=b),
    "guassian_kernel": lambda x, y, b, w: mmd_cuda.guassian_kernel(x, y, fix_sigma=b),
    "weighted": lambda x, y, b, w: mmd2(x, y, Laplace(b, (1, 3), w[:2]), estimator="unbiased", x_weights=w),
    "batched": lambda x, y, b, w: mmd2(torch.stack([x, x * 2]), y.expand(2, -1, -1), Matern(b), batched=True),
    "linear": lambda x, y, b, w: mmd2(x[:3], y, Matern(b, nu=2.5), estimator="linear"),
    "energy": lambda x, y, b, w: mmd2(x, y, Energy(), y_weights=w[:3]),
    "polynomial": lambda x, y, b, w: (
        mmd2(x, y, Polynomial(), x_weights=w) + mmd2(x, y, Polynomial(), estimator="unbiased")
    ),
    "kernel_matrix": lambda x, y, b, w: mmd_cuda.kernel_matrix(x, y, RationalQuadratic(b, (1, 2), w[:2], alpha=2.0)),
    "witness": lambda x, y, b, w: mmd_cuda.witness(x, y, w.view(2, 2), Gaussian(b)),
    "witness at": lambda x, y, b, w: mmd_cuda.witness(torch.eye(2).double(), torch.ones(3, 2).double(), x),
    "reference": lambda x, y, b, w: mmd_cuda.ReferenceMMD(torch.eye(2).double(), Gaussian(2.0))(x),
    "lmmd": lambda x, y, b, w: mmd_cuda.lmmd(x, y, LABELS, PROBS, Gaussian(b)),
    "jmmd": lambda x, y, b, w: mmd_cuda.jmmd([x, x.sin()], [y, y.sin()], [Gaussian(b), Laplace(2.0, (1,), w[:1])]),
}


def arguments(device="cpu"):
    values = torch.randn(4, 2), torch.randn(3, 2), torch.tensor(3.0), torch.rand(4) + 0.5
    return [value.to(device, torch.float64).requires_grad_() for value in values]


@pytest.fixture
def tiny_tiles():
    with (
        mock.patch.object(any_order, "GRAPH_ENTRIES", 40),
        mock.patch.object(joint, "CPU_SIDE", 4),
        mock.patch("mmd_cuda.autograd.linear.ENTRIES", 12),
        mock.patch("mmd_cuda.evaluation.STORED_PAIRS", 0),
    ):
        yield


@pytest.fixture(params=["whole", "tiled"])
def any_tiles(request):
    if request.param == "tiled":
        request.getfixturevalue("tiny_tiles")


def of_x(name):
    """The function of its first argument alone, and that argument."""
    x, *rest = arguments()
    return lambda x: FUNCTIONS[name](x, *rest), x


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_finite_differences_over_several_tiles(name, tiny_tiles):
    assert gradcheck(FUNCTIONS[name], arguments(), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(FUNCTIONS[name], arguments(), check_fwd_over_rev=True, fast_mode=True)


@only("small", "few", "tiled")
@pytest.mark.parametrize("name", ["get_MMD", "guassian_kernel", "weighted"])
def test_against_finite_differences_on_the_fused_kernels(route, name):
    assert gradcheck(FUNCTIONS[name], arguments(route.device), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(FUNCTIONS[name], arguments(route.device), fast_mode=True)


def penalty(function, x, y):
    x = x.detach().requires_grad_()
    loss = function(x, y + x.mean(0))
    (gradient,) = torch.autograd.grad(loss.square(), x, create_graph=True)
    return torch.autograd.grad(loss + 100 * gradient.square().sum(), x)[0]


def dual_tangent(function, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), y)).tangent


def dual_backward(function, x, y):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach().requires_grad_(), x.cos())
        return forward_ad.unpack_dual(torch.autograd.grad(function(dual, y), dual)[0]).tangent


def along(function, x, y):
    return lambda s: function(x * s[0], y + s[1])


def third(function, x, y):
    s = x.new_ones(2, requires_grad=True)
    value = along(function, x, y)(s)
    for _ in range(3):
        value = torch.autograd.grad(value.sum(), s, create_graph=True)[0]
    return value


MODES = {
    "gradient penalty": penalty,
    "forward mode": dual_tangent,
    "forward over plain backward": dual_backward,
    "third derivative": third,
    "grad": lambda f, x, y: torch.cat(func.grad(f, (0, 1))(x, y)),
    "jvp": lambda f, x, y: func.jvp(f, (x, y), (x.cos(), y))[1],
    "vmap": lambda f, x, y: func.vmap(f, (1, None))(torch.stack([x, 3 * x], 1), y),
    "vmap of grad": lambda f, x, y: func.vmap(func.grad(f), (0, None))(torch.stack([x, 3 * x]), y),
    "grad of vmap": lambda f, x, y: func.grad(lambda s: func.vmap(f, (0, None))(s, y).prod())(torch.stack([x, 3 * x])),
    "hessian": lambda f, x, y: func.hessian(along(f, x, y))(x.new_ones(2)),
    "vectorized hessian": lambda f, x, y: functional.hessian(along(f, x, y), x.new_ones(2), vectorize=True),
    "jacfwd of jacfwd": lambda f, x, y: func.jacfwd(func.jacfwd(along(f, x, y)))(x.new_ones(2)),
    "jacrev of jacfwd": lambda f, x, y: func.jacrev(func.jacfwd(along(f, x, y)))(x.new_ones(2)),
}


@each_backend
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_modes_of_get_mmd(route, mode):
    x, y = route.samples(9, 6)
    assert_near(mode(get_MMD, x, y), mode(reference.get_MMD, x.double(), y.double()))


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        (lambda *z: mmd_cuda.guassian_kernel(*z).sin().mean(), lambda *z: reference.guassian_kernel(*z).sin().mean()),
        (lambda *z: mmd2(*z, Laplace("median")), lambda *z: truth.mmd2(*z, Laplace("median"))),
        (lambda *z: mmd2(*z, estimator="linear"), lambda *z: truth.mmd2(*z, estimator="linear")),
        (lambda x, y: mmd_cuda.jmmd([x], [y]), truth.mmd2),
    ],
    ids=["matrix", "median", "linear", "jmmd"],
)
def test_modes_of_the_other_functions(mode, ours, exact):
    x, y = torch.randn(2, 6, 3, dtype=torch.float64)
    assert_near(mode(ours, x, y), mode(exact, x, y), 1e-10)


@each_backend
def test_a_gradient_penalty_on_clusters_far_apart(route):
    x, y = route.samples(20, 16)
    x[::2] += 1e3
    y[::2] += 1e3

    def second(function, x, y):
        return func.grad(lambda x: func.grad(function)(x, y, 2.0, 5, 10.0).square().sum())(x)

    assert_near(second(get_MMD, x, y), second(reference.get_MMD, x.double(), y.double()))


def test_the_curvature_of_a_matern_kernel_at_coincident_points():
    """Near 0 the kernel is 1 - 1.5 D, so one row against itself gives the loss 3 D."""
    x = torch.ones(1, 2, dtype=torch.float64)
    hessian = func.hessian(lambda rows: mmd2(rows, x, Matern(1.0)))(x)
    assert_near(hessian.view(2, 2), 6 * torch.eye(2).double(), 1e-12)


@pytest.mark.parametrize("kernel", [None, Gaussian(), Energy(), Polynomial()])
def test_a_small_matrix_keeps_its_falls_for_the_first_backward(kernel):
    x, y = torch.randn(600, 5, requires_grad=True), torch.randn(30, 5, requires_grad=True)
    values, cotangent = mmd_cuda.kernel_matrix(x, y, kernel), torch.randn(600, 30)
    exact = truth.matrix(x.double(), y.double(), kernel, torch.cat([x, y]).double())
    expected = torch.cat(torch.autograd.grad(exact, (x, y), cotangent.double())).double()
    values.detach().numpy().fill(0)  # what is kept shares no memory with the result
    for runs in (0, 1):
        with mock.patch.object(primitives, "_run", wraps=primitives._run) as run:
            assert_near(torch.cat(torch.autograd.grad(values, (x, y), cotangent, retain_graph=True)), expected)
        assert run.call_count == runs


def test_batched_cotangents():
    x, y = torch.randn(2, 6, 3, dtype=torch.float64)
    ours, exact = (functional.jacobian(lambda x, f=f: f(x, y), x, vectorize=True) for f in (get_MMD, reference.get_MMD))
    assert_near(ours, exact, 1e-11)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_batch_of_derivatives_equals_a_loop(name, any_tiles):
    function, x = of_x(name)
    output = function(x)
    cotangents = torch.randn(3, *output.shape, dtype=torch.float64)

    def pull(cotangent, **options):
        return torch.autograd.grad(output, x, cotangent, retain_graph=True, **options)[0]

    looped = torch.stack([pull(cotangent) for cotangent in cotangents])
    assert_near(pull(cotangents, is_grads_batched=True), looped, 1e-11)
    assert_near(torch.vmap(pull)(cotangents), looped, 1e-11)
    jacobian = functional.jacobian(function, x, vectorize=True, strategy="forward-mode")
    assert_near(torch.tensordot(cotangents, jacobian, output.ndim), looped, 1e-11)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_checkpointing_reruns_a_model_once_and_not_for_each_tile(name, tiny_tiles):
    function, x = of_x(name)
    for step in (function, lambda x: dual_tangent(lambda x, _: function(x), x, None)):
        model = mock.Mock(wraps=step)
        (gradient,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)
        assert model.call_count == 2
        assert_near(gradient, torch.autograd.grad(step(x).sum(), x)[0], 1e-11)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_selective_checkpointing(name, any_tiles):
    function, x = of_x(name)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    layer = torch.nn.Linear(2, 2, bias=False).double()

    def step(x):
        return function(layer(x)).sum()

    (gradient,) = torch.autograd.grad(checkpoint(step, x, use_reentrant=False, context_fn=contexts), x)
    assert_near(gradient, torch.autograd.grad(step(x), x)[0], 1e-11)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fake_tensors_reach_no_backend(name, any_tiles):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function, x = of_x(name)
        (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        assert torch.autograd.grad(gradient.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("name", FUNCTIONS)
def test_linearize_is_refused(name, tiny_tiles):
    function, x = of_x(name)
    with pytest.raises(RuntimeError, match="jvp in place of linearize"):
        func.linearize(function, x.detach())


@each_backend
def test_a_recorded_graph_misses_no_launch(route):
    x, y = route.samples(9, 6)
    assert_near(make_fx(lambda x: get_MMD(x, y))(x)(2 * x), reference.get_MMD(2 * x.double(), y.double()))
    with pytest.raises(RuntimeError, match="make_fx"):
        make_fx(func.grad(lambda x: get_MMD(x, y)))(x)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="there, torch.func fails under inference_mode on any function")
def test_forward_mode_and_tiles_under_inference_mode():
    x, y = torch.randn(2, 6, 3, dtype=torch.float64)
    for mode in (MODES["jvp"], MODES["hessian"], MODES["grad"]):
        expected = mode(truth.mmd2, x, y)
        with torch.inference_mode(), mock.patch.object(joint, "CPU_SIDE", 4):
            for function in (mmd2, lambda x, y: mmd_cuda.jmmd([x], [y])):
                assert_near(mode(function, x, y), expected, 1e-10)


def test_the_derivative_in_a_weight_of_zero_in_forward_mode():
    x, y, weights = *torch.randn(2, 6, 3, dtype=torch.float64), torch.arange(6.0).double()
    ours, exact = (func.jacfwd(lambda w, f=f: f(x, y, Gaussian(2.0), x_weights=w))(weights) for f in (mmd2, truth.mmd2))
    assert_near(ours, exact, 1e-10)
