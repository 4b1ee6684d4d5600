"""Bad arguments are refused at once with their name and the mend, and the choice of backend explains itself."""

import importlib
from unittest import mock

import numpy as np
import pytest
import torch

import mmd_cuda as m
from mmd_cuda.backends import gpu, primitives

from .routes import each_backend
from .truth import check_get_mmd

X, Y, LABELS = torch.ones(4, 3), torch.ones(5, 3), torch.zeros(4, dtype=torch.int64)
HUGE = X[:1].expand(1 << 23, -1)
BAD_CALLS = [
    (lambda: m.get_MMD(X[:0], Y), ValueError, "source is empty"),
    (lambda: m.guassian_kernel(X, Y[:0]), ValueError, "target is empty"),
    (lambda: m.get_MMD(X, Y, fix_sigma=-1.0), ValueError, "fix_sigma"),
    (lambda: m.get_MMD(X, Y, fix_sigma=float("nan")), ValueError, "fix_sigma"),
    (lambda: m.get_MMD(X, Y, fix_sigma=torch.ones(2)), ValueError, "fix_sigma must hold one value"),
    (lambda: m.get_MMD(X, Y, fix_sigma="1"), TypeError, "fix_sigma must be a number"),
    (lambda: m.get_MMD(X, Y, kernel_mul=0), ValueError, "kernel_mul"),
    (lambda: m.get_MMD(X, Y, kernel_mul=1e30), ValueError, "kernel_mul.*limit"),
    (lambda: m.get_MMD(X, Y, kernel_num=0), ValueError, "kernel_num"),
    (lambda: m.get_MMD(X, Y, kernel_num=10**9), ValueError, "kernel_num.*limit"),
    (lambda: m.get_MMD(X, Y, kernel_num=2.5), TypeError, "kernel_num must be an integer"),
    (lambda: m.get_MMD(X[0], Y), ValueError, r"source\[:, None\]"),
    (lambda: m.get_MMD(X, Y[None]), ValueError, r"target\.flatten\(1\)"),
    (lambda: m.get_MMD(X, Y[:, :2]), ValueError, "source has 3 features but target has 2"),
    (lambda: m.get_MMD(X, Y.to("meta")), ValueError, r"target\.to\(source\.device\)"),
    (lambda: m.get_MMD(X.cfloat(), Y), TypeError, "source is complex"),
    (lambda: m.get_MMD(X.to_sparse(), Y), TypeError, "to_dense"),
    (lambda: m.get_MMD(X, np.ones((5, 3))), TypeError, r"torch\.as_tensor\(target\)"),
    (lambda: m.get_MMD(HUGE, Y), ValueError, "rows together, past the limit"),
    (lambda: m.guassian_kernel(HUGE[: 1 << 18], Y), ValueError, "past the limit"),
    (lambda: m.mmd2(*[X[:1, :1].expand(1, 1 << 23)] * 2), ValueError, "features, past the limit"),
    (lambda: m.mmd2(HUGE, HUGE, m.Gaussian("median"), estimator="linear"), ValueError, "median rule"),
    (lambda: m.mmd2(X, Y, "rbf"), TypeError, "kernel must be"),
    (lambda: m.mmd2(X, Y, estimator="u"), ValueError, "estimator must be"),
    (lambda: m.mmd2(X[:1], Y, estimator="unbiased"), ValueError, "two rows a side"),
    (lambda: m.mmd2(X, Y, estimator="linear"), ValueError, "equal size"),
    (lambda: m.mmd2(X, X, estimator="linear", x_weights=X[:, 0]), ValueError, "takes no x_weights"),
    (lambda: m.mmd2(X, Y, x_weights=Y[:, 0]), ValueError, r"x_weights.*\(4,\)"),
    (lambda: m.mmd2(X, Y, batched=True), ValueError, "must be 3-D"),
    (lambda: m.mmd2(X[None], Y.expand(2, -1, -1), batched=True), ValueError, "batch of 1"),
    (lambda: m.mmd2(X, Y, group="world"), TypeError, "group must be"),
    (lambda: m.Gaussian(0), ValueError, "bandwidth"),
    (lambda: m.Gaussian("auto"), ValueError, "bandwidth"),
    (lambda: m.Gaussian(scales=()), ValueError, "scales"),
    (lambda: m.Gaussian(scales=2), TypeError, r"use \(2,\)"),
    (lambda: m.Gaussian(weights=(1, 2)), ValueError, "weights must have one entry"),
    (lambda: m.Gaussian(weights=(-1,)), ValueError, "weights"),
    (lambda: setattr(m.Gaussian(), "bandwidth", "Median"), ValueError, "bandwidth must be a number"),
    (lambda: setattr(m.Matern(), "nu", 3), ValueError, "nu must be 1.5"),
    (lambda: m.Matern(nu=0.5), ValueError, "nu must be"),
    (lambda: m.RationalQuadratic(alpha=0), ValueError, "alpha"),
    (lambda: m.Polynomial(0), ValueError, "degree"),
    (lambda: m.ReferenceMMD(X, estimator="linear"), ValueError, "use mmd2"),
    (lambda: m.witness(X, Y, X[:, :2]), ValueError, "at has 2 features"),
    (lambda: m.lmmd(X, Y, LABELS.float(), Y), TypeError, r"source_labels\.long"),
    (lambda: m.lmmd(X, Y, LABELS, X), ValueError, "target_probs"),
    (lambda: m.jmmd(X, Y), TypeError, "source_layers must be a list"),
    (lambda: m.jmmd([X, X], [Y]), ValueError, "target_layers must have 2"),
    (lambda: m.jmmd([X, Y], [Y, Y]), ValueError, "same rows"),
    (lambda: m.backend("gpu").__enter__(), ValueError, "backend must be"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_a_bad_argument_is_refused_before_any_work(call, error, message):
    with mock.patch.object(primitives, "_run") as run, pytest.raises(error, match=message):
        call()
    run.assert_not_called()


@each_backend
def test_the_call_after_an_out_of_memory_works(route):
    x, y = route.samples(20, 30)
    failure = mock.Mock(side_effect=torch.OutOfMemoryError)
    with mock.patch.multiple(torch, empty=failure, cat=failure), pytest.raises(torch.OutOfMemoryError):
        m.get_MMD(x, y)
    check_get_mmd(x, y)


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_forced_backend_says_why_it_cannot_serve(name):
    with pytest.raises(RuntimeError, match="cannot serve this call: the samples are on cpu"), m.backend(name):
        m.get_MMD(X, Y)
    assert m.explain(X, Y).startswith("torch backend")


@pytest.mark.parametrize(
    ("n", "d", "dtype", "kernel", "expected"),
    [
        (32, 256, torch.float32, None, "cuda backend, small path"),
        (300, 3, torch.float32, None, "cuda backend, few path"),
        (300, 64, torch.float64, None, "cuda backend, tiled path, because float64"),
        (
            300,
            64,
            torch.float32,
            m.Gaussian(scales=(1e-4, 1e4)),
            "cuda backend, tiled path, because the kernel's slopes",
        ),
        (257, 64, torch.float32, None, "triton backend, streamed path"),
        (257, 129, torch.bfloat16, None, "triton backend, wide path"),
        (32, 8, torch.float32, m.Polynomial(), "torch backend"),
    ],
)
def test_the_automatic_choice(card, n, d, dtype, kernel, expected):
    assert m.explain(*torch.randn(2, n, d, dtype=dtype, device=card), kernel).startswith(expected)


def test_triton_refuses_float64(card):
    with m.backend("triton"), pytest.raises(RuntimeError, match="float64"):
        m.get_MMD(X.to(card).double(), Y.to(card))


def test_what_is_missing_is_named():
    device = torch.device("cuda", 0)
    with mock.patch.object(gpu, "extension", side_effect=ImportError("no _C")):
        assert "not built" in gpu.cuda_obstacle.__wrapped__(device)
    with mock.patch.object(gpu, "card", lambda device: gpu.Card(75, 40)):
        assert "sm_80" in gpu.triton_obstacle.__wrapped__(device)
    with (
        mock.patch.object(gpu, "card", lambda device: gpu.Card(90, 40)),
        mock.patch.object(importlib, "import_module", side_effect=ImportError),
    ):
        assert "Triton is missing" in gpu.triton_obstacle.__wrapped__(device)
