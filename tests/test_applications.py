"""`ReferenceMMD`, `witness`, `lmmd` and `jmmd`."""

import copy
import math
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mmd_cuda import (
    Energy,
    Gaussian,
    Laplace,
    Polynomial,
    ReferenceMMD,
    anchored,
    evaluation,
    jmmd,
    joint,
    kernel_matrix,
    lmmd,
    mmd2,
    witness,
)
from mmd_cuda.backends import blocked, primitives

from . import truth
from .routes import ROUTES, each_backend, only
from .truth import assert_contract, assert_near, value_and_gradient

tiling = pytest.mark.parametrize(
    "tiles", [nullcontext, lambda: mock.patch.multiple(joint, CPU_SIDE=20, ACCELERATOR_SIDE=20)], ids=["whole", "tiled"]
)


def against(x, reference, kernel, estimator="biased", weights=None):
    z = torch.cat([x, reference]).double()
    values = truth.matrix(z, z, kernel, z[len(x) :] if weights is None else z[len(x) :][weights > 0])
    return truth.estimate(values, len(x), estimator, None, weights)


@pytest.mark.parametrize(("kernel", "estimator"), [(None, "biased"), (Laplace("median"), "unbiased")])
def test_reference_mmd(route, kernel, estimator):
    x, reference = route.samples(50, 70)
    weights = torch.rand(70, device=x.device).round(decimals=1)
    x.requires_grad_()
    loss = ReferenceMMD(reference, kernel, weights=weights, estimator=estimator)(x)
    expected = against(x, reference, kernel, estimator, weights)
    assert abs(loss - expected) <= 1e-5 * abs(expected) + 2e-7
    assert_near(*[torch.autograd.grad(value, x)[0] for value in (loss, expected)])


def test_a_step_of_reference_mmd_sweeps_no_reference_row():
    loss = ReferenceMMD(torch.randn(30, 3), Energy())
    with mock.patch.object(primitives, "_run", wraps=primitives._run) as run:
        loss(torch.randn(8, 3, requires_grad=True)).backward()
    assert [call.args[0].rows for call in run.call_args_list] == [(8, 0)]


@pytest.mark.parametrize(("rows", "dtype"), [(32, torch.float64), (33, torch.float32)])
def test_the_stored_term_of_a_polynomial_is_widened_only_for_a_short_reference(rows, dtype):
    with mock.patch.object(blocked.tiles, "polynomial", wraps=blocked.tiles.polynomial) as polynomial:
        ReferenceMMD(torch.randn(rows, 3), Polynomial())
    assert {call.args[1].dtype for call in polynomial.call_args_list} == {dtype}


def test_reference_mmd_follows_its_state_and_dtype():
    x, first, second, weights = torch.randn(9, 3), torch.randn(12, 3), torch.randn(12, 3) * 3, torch.rand(12)
    loss = ReferenceMMD(first, weights=torch.ones(12))
    first += 1
    assert_near(loss(x), against(x, first - 1, None), 1e-5)
    assert list(loss.state_dict()) == ["reference", "weights"]
    torch.nn.Sequential(loss).load_state_dict({"0.reference": second, "0.weights": weights})
    assert_near(loss(x), against(x, second, None, weights=weights), 1e-5)
    assert_near(loss(x.double()), against(x, second, None, weights=weights), 1e-11)
    assert_near(loss.half()(x), against(x, second.half(), None, weights=weights), 1e-5)
    assert_near(loss.double()(x), against(x, second.half(), None, weights=weights), 1e-11)


def test_reference_mmd_refuses_a_learned_kernel():
    with pytest.raises(ValueError, match="bandwidth needs a gradient"):
        ReferenceMMD(torch.randn(5, 2), Gaussian(torch.nn.Parameter(torch.tensor(1.0))))


def check_witness(x, y, at, kernel):
    cotangent, results = torch.randn(len(at), device=x.device), []
    for dtype in (x.dtype, torch.float64):
        a, b, c = inputs = [rows.detach().to(dtype).requires_grad_() for rows in (x, y, at)]
        if dtype == x.dtype:
            values = witness(a, b, c, kernel)
        else:
            values = truth.matrix(c, a, kernel, torch.cat([a, b])).mean(1) - truth.matrix(
                c, b, kernel, torch.cat([a, b])
            ).mean(1)
        results.append([values, *torch.autograd.grad(values, inputs, cotangent.to(dtype))])
    for ours, expected in zip(*results, strict=True):
        assert_near(ours, expected)


@pytest.mark.parametrize(("kernel", "stored"), [(None, 0), (Energy(), 0), (None, 1 << 18)])
def test_witness(route, kernel, stored):
    x, y = route.samples(60, 45)
    with mock.patch.object(evaluation, "STORED_PAIRS", stored):
        check_witness(x, y + 0.5, torch.cat([x[:5], 2 * y[:20]]), kernel)


@pytest.mark.parametrize(
    ("route", "kernel"), [*[(name, None) for name in ROUTES], ("cpu", Polynomial())], indirect=["route"]
)
def test_the_slope_of_the_witness_takes_one_sweep_a_side(route, kernel):
    x, y = route.samples(60, 45)
    at, cotangent = (2 * y[:20]).requires_grad_(), torch.randn(20, device=x.device)
    with (
        mock.patch.object(evaluation, "STORED_PAIRS", 0),
        mock.patch.object(primitives, "_run", wraps=primitives._run) as run,
    ):
        (slopes,) = torch.autograd.grad(witness(x, y + 0.5, at, kernel), at, cotangent)
    assert run.call_count == 2
    pooled = torch.cat([x, y + 0.5]).double()
    near_x, near_y = (part.mean(1) for part in truth.matrix(at.double(), pooled, kernel, pooled).split((60, 45), 1))
    assert_near(slopes, torch.autograd.grad(near_x - near_y, at, cotangent.double())[0].double())


@pytest.mark.parametrize("function", [witness, kernel_matrix, mmd2])
def test_a_cotangent_of_zero_gives_gradients_of_zero(route, function):
    x, y = (rows.requires_grad_() for rows in route.samples(40, 30))
    with mock.patch.object(evaluation, "STORED_PAIRS", 0), mock.patch.object(blocked.tiles, "CPU_SIDE", 16):
        result = function(x, y, x + 1) if function is witness else function(x, y)
        gradients = torch.autograd.grad(result, (x, y), torch.zeros_like(result))
    assert not torch.cat(gradients).any()


def test_witness_of_a_polynomial():
    check_witness(torch.randn(600, 3), torch.randn(20, 3) + 1, torch.randn(500, 3), Polynomial())


def local_mmd(x, y, labels, probs):
    z, terms = torch.cat([x, y]), []
    for c in set(labels.tolist()) & set(probs.argmax(1).tolist()):
        w = torch.cat(
            [(labels == c).double() / (labels == c).sum(), -probs[:, c].double() / probs[:, c].double().sum()]
        )
        terms.append(w @ truth.matrix(z, z, None, z) @ w)
    return sum(terms) / len(terms)


@only("cpu", "small", "tiled")
@tiling
def test_lmmd(route, tiles):
    x, y = route.samples(32, 27)
    labels, probs = route.put(torch.randint(31, (32,)), torch.randn(27, 31).softmax(1).requires_grad_())
    with tiles():
        assert not lmmd(x, y, labels, probs).requires_grad
        assert_contract(
            lambda x, y: lmmd(x, y, labels, probs), lambda x, y: local_mmd(x, y, labels, probs), x, y, 5, 2 * route.d
        )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_lmmd_takes_one_hot_rows_of_any_dtype(dtype):
    (x, y), labels = torch.randn(2, 9, 3), torch.arange(9) % 3
    members = torch.eye(3)[labels.flip(0)]
    assert_near(lmmd(x, y, labels, members.to(dtype)), local_mmd(x.double(), y.double(), labels, members), 1e-5)


@each_backend
def test_lmmd_without_a_shared_class_and_with_a_bad_label(route):
    x, y = route.samples(4, 3)
    labels, probs = route.put(torch.tensor([0, 0, 1, 1]), torch.tensor([[0.0, 0.1, 0.9]] * 3))
    loss, gradient = value_and_gradient(lambda x, y: lmmd(x, y, labels, probs), x, y)
    assert loss == 0
    assert not gradient.any()
    assert lmmd(x, y, labels + 2, probs).isnan()
    assert lmmd(x, y, labels - 1, probs).isnan()


@only("cpu", "small")
@tiling
@pytest.mark.parametrize("estimator", ["biased", "unbiased", "linear"])
def test_jmmd(route, tiles, estimator):
    kernels = [None, Laplace("median")]

    def layers(rows):
        return [rows, rows[:, :3].softmax(1)]

    def exact(x, y):
        pooled = [torch.cat(pair) for pair in zip(layers(x), layers(y), strict=True)]
        return truth.estimate(
            math.prod(truth.matrix(z, z, k, z) for z, k in zip(pooled, kernels, strict=True)), len(x), estimator
        )

    x, y = route.samples(25, 25 if estimator == "linear" else 31)
    with tiles():
        assert_contract(
            lambda x, y: jmmd(layers(x), layers(y), kernels, estimator=estimator), exact, x, y, 5, 2 * route.d
        )
        assert jmmd(layers(x * 0), layers(y * 0), estimator=estimator) == 0


def test_reference_mmd_follows_every_change():
    x, y = torch.randn(9, 3), torch.randn(12, 3)
    loss = ReferenceMMD(y, Gaussian(2.0))
    loss.kernel.bandwidth = 20.0
    assert_near(loss(x), against(x, y, Gaussian(20.0)), 1e-5)
    assert_near(torch.func.functional_call(loss, {"reference": y + 1}, (x,)), against(x, y + 1, Gaussian(20.0)), 1e-5)
    loss.reference.mul_(3)
    assert_near(loss(x), against(x, y * 3, Gaussian(20.0)), 1e-5)
    loss.reference.mul_(1)  # as the broadcast of DistributedDataParallel
    with mock.patch.object(primitives, "_run", wraps=primitives._run) as run:
        loss(x)
    assert run.call_count == 1
    torch.func.grad(loss)(x.double())
    assert copy.deepcopy(loss)(x) == loss(x)


@pytest.fixture(params=[True, False], ids=["free to compare", "with a sync"])
def any_device(request):
    with mock.patch.object(anchored, "can_branch", lambda device: request.param):
        yield


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))])
@pytest.mark.parametrize("writes", range(3))
def test_a_copy_of_reference_mmd_follows_a_write_before_it(any_device, duplicate, writes):
    x, y, z = torch.randn(3, 9, 3)
    loss = ReferenceMMD(y)
    for _ in range(writes):
        loss.load_state_dict(loss.state_dict())
    loss.reference.copy_(z)
    assert_near(duplicate(loss)(x), against(x, z, None), 1e-5)


@pytest.mark.parametrize(
    "change",
    [ReferenceMMD.double, lambda loss: setattr(loss, "reference", loss.reference + 1)],
    ids=["cast", "assigned"],
)
@torch.inference_mode()
def test_reference_mmd_follows_a_write_in_inference_mode(any_device, change):
    x, y, z = torch.randn(3, 9, 3)
    loss = ReferenceMMD(y)
    change(loss)
    loss(x)
    loss.reference.copy_(z)
    assert_near(loss(x), against(x, z, None), 1e-5)


def test_reference_mmd_follows_writes_that_no_version_counts_on_the_cpu():
    x, y, z = torch.randn(3, 9, 3)
    loss = ReferenceMMD(y)
    loss.reference.data.copy_(z)
    assert_near(loss(x), against(x, z, None), 1e-5)
    loss.reference.data = y[:5]
    assert_near(loss(x), against(x, y[:5], None), 1e-5)


def test_nan_in_padding_is_no_change_of_the_reference():
    weights, y = torch.arange(9.0), torch.randn(9, 3)
    y[0] = torch.nan
    loss = ReferenceMMD(y, weights=weights)
    with mock.patch.object(primitives, "_run", wraps=primitives._run) as run:
        loss(y[1:])
    assert run.call_count == 1


def test_reference_mmd_keeps_nothing_from_a_transform_or_a_fake_call():
    x, y, z = torch.randn(3, 9, 3)
    expected, loss = torch.stack([against(x, rows, None) for rows in (y, z)]), ReferenceMMD(y)
    assert_near(torch.vmap(lambda rows: ReferenceMMD(rows)(x))(torch.stack([y, z])), expected, 1e-5)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss(x.double())
        fake = ReferenceMMD(torch.randn(5, 3))
    assert copy.deepcopy(fake).reference.shape == (5, 3)
    assert_near(loss(x.double()), expected[0], 1e-11)


def test_half_spares_bandwidths_and_weights():
    x, y, weights = torch.randn(9, 3) * 1e3, torch.randn(12, 3) * 1e3, torch.rand(12) * 1e-9
    loss = ReferenceMMD(y, Gaussian(torch.tensor(1e6)), weights=weights).half()
    assert_near(loss(x), against(x, y.half(), Gaussian(1e6), weights=weights), 1e-5)
