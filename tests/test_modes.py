"""PyTorch's modes of running a training step."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import mmd_cuda
from mmd_cuda import Gaussian, Laplace, get_MMD, guassian_kernel, median, mmd2, reference
from mmd_cuda.autograd import operators
from mmd_cuda.backends import primitives
from mmd_cuda.problem import Operands

from . import truth
from .routes import each_backend, only
from .truth import assert_near, check_get_mmd, value_and_gradient


def exact(x, y):
    return value_and_gradient(reference.get_MMD, x, y, torch.float64)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_lowers_no_accuracy(route, dtype):
    x, y = route.samples(140, 127)
    for samples in ((x, y), (x.half(), y.half())):
        truth.assert_contract(torch.autocast(route.device, dtype)(get_MMD), reference.get_MMD, *samples, 5, 3 * route.d)
    with torch.autocast(route.device, dtype):
        check_get_mmd(x[:20], y[:20])  # with backward inside too


def test_autocast_leaves_the_other_functions_alone():
    x, y, labels = torch.randn(30, 4), torch.randn(30, 4) + 1, torch.arange(30) % 4

    def results():
        test = mmd_cuda.two_sample_test(x, y, permutations=9, generator=torch.Generator().manual_seed(0))
        losses = [mmd2(x, y, mmd_cuda.Polynomial()), mmd2(x, y, estimator="linear"), mmd_cuda.jmmd([x], [y])]
        return [*losses, mmd_cuda.lmmd(x, y, labels, y.abs()), mmd_cuda.witness(x, y, x), *test]

    plain = results()
    with torch.autocast("cpu"):
        torch.testing.assert_close(results(), plain, rtol=0, atol=0)


@only("cpu", "accelerator")
def test_a_lower_matmul_precision_lowers_no_accuracy(route):
    x, y = route.samples(300, 200, 64)
    libraries = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [library.fp32_precision for library in libraries]
    torch.set_float32_matmul_precision("medium")
    try:
        check_get_mmd(x, y)
    finally:
        torch.set_float32_matmul_precision("highest")
        for library, precision in zip(libraries, before, strict=True):
            library.fp32_precision = precision


@each_backend
def test_the_loss_scale_is_applied_before_the_cast_to_float16(route):
    x, y = (rows * 3000 for rows in route.samples(30, 20))
    x, y = x.half().requires_grad_(), y.half()
    (gradient,) = torch.autograd.grad(get_MMD(x, y) * 65536, x)
    assert_near(gradient, exact(x, y)[1][:30] * 65536, 2**-11)


@each_backend
def test_grad_scaler_steps_and_skips(route):
    x, y = route.samples(30, 20)
    model, scaler = torch.nn.Linear(route.d, 8).to(x.device), torch.amp.GradScaler(route.device, init_scale=256)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows, steps in ((x, True), (x * 1e9, False)):
        before = model.weight.clone()
        optimizer.zero_grad()
        with torch.autocast(route.device, torch.float16):
            loss = get_MMD(model(rows), model(y))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model.weight, before) != steps


@each_backend
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_work_without_grad_mode(route, mode):
    x, y = (rows.requires_grad_() for rows in route.samples(30, 20))
    with mode(), mock.patch.object(primitives, "_run", wraps=primitives._run) as run:
        loss = get_MMD(x, y)
    assert run.call_args.args[2].gradient is None
    assert_near(loss, exact(x, y)[0], 1e-5)


@each_backend
def test_a_target_made_in_inference_mode(route):
    x, y = route.samples(30, 20)
    with torch.inference_mode():
        frozen = y.clone()
    x.requires_grad_()
    assert_near(torch.autograd.grad(get_MMD(x, frozen), x)[0], exact(x, y)[1][:30])
    assert torch.autograd.grad(mmd_cuda.witness(x, frozen, frozen).sum(), x)[0].any()


@each_backend
def test_backward_twice(route):
    x, y = route.samples(30, 20)
    loss = get_MMD(x.requires_grad_(), y)
    (2 * loss).backward(retain_graph=True)
    (3 * loss).backward()
    assert_near(x.grad, 5 * exact(x, y)[1][:30])


@each_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(route, reentrant):
    x, y = route.samples(30, 20)
    checkpoint(get_MMD, x.requires_grad_(), y, use_reentrant=reentrant).backward()
    assert_near(x.grad, exact(x, y)[1][:30])


@each_backend
def test_an_input_changed_before_backward_raises(route):
    x, y = route.samples(30, 20)
    loss = get_MMD(x.requires_grad_(), y)
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_backend
def test_deterministic_mode(route, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        check_get_mmd(*route.samples(30, 20))
        with mock.patch.multiple(median, CPU_SIDE=32, SIDE=32):
            truth.check_mmd2(*route.samples(30, 20), Laplace("median"))
    finally:
        torch.use_deterministic_algorithms(False)


def everything(x, y):
    weights, labels = x[:, 0].abs(), x[:, 0].long()
    return [
        get_MMD(x, y, fix_sigma=x[0, 0]),
        mmd2(x, y, Gaussian(torch.ones((), device="cpu"), (1, 2), torch.ones(2, device="cpu"))),
        guassian_kernel(x, y).sum(),
        mmd2(x, y, Laplace("median"), x_weights=weights, estimator="unbiased"),
        mmd2(x, x * 2, estimator="linear"),
        mmd_cuda.lmmd(x, y, labels, y),
        mmd_cuda.jmmd([x, x], [y, y]),
    ]


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_values(mode):
    with mode():
        x, y = torch.randn(5, 3, dtype=torch.float16, requires_grad=True), torch.randn(4, 3, dtype=torch.float16)
        for loss in everything(x, y):
            assert (loss.shape, loss.dtype) == ((), torch.float32)
            assert torch.autograd.grad(loss, x)[0].shape == x.shape


def test_the_pytorch_backend_reads_no_value_on_an_accelerator():
    """A meta tensor raises where a real one would sync."""
    x, y = torch.randn(2, 3000, 3, device="meta").requires_grad_()
    with (
        mock.patch("mmd_cuda.autograd.functions.is_traced", lambda x: False),
        mock.patch.object(median, "is_traced", lambda x: False),
    ):
        losses = [
            *everything(x[:40], y[:30]),
            get_MMD(x, y),
            mmd2(x, y, Gaussian("median")),
            mmd_cuda.witness(x, y, x).sum(),
        ]
        assert torch.autograd.grad(sum(losses), x)[0].is_meta


@each_backend
def test_compile_with_dynamic_shapes_and_bandwidths(route):
    compiled = torch.compile(get_MMD, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, m, sigma, stance in (
        (20, 31, 9.0, "default"),
        (45, 17, 21.0, "fail_on_recompile"),
        (8, 130, 15.5, "fail_on_recompile"),
    ):
        with torch.compiler.set_stance(stance):
            ours, exact = (partial(function, fix_sigma=sigma) for function in (compiled, reference.get_MMD))
            truth.assert_contract(ours, exact, *route.samples(n, m), 5, sigma)


@only("small")
def test_compile_with_inductor(route):
    compiled = torch.compile(lambda x, y: get_MMD(x.tanh(), y.tanh()), fullgraph=True)
    x, y = route.samples(20, 31)
    truth.assert_contract(compiled, lambda x, y: reference.get_MMD(x.tanh(), y.tanh()), x, y, 5, route.d)


def test_compile_the_general_interface():
    x, y = torch.rand(9, 3) + 0.5, torch.rand(7, 3)
    learned = mmd_cuda.MMDLoss(
        Gaussian(torch.nn.Parameter(torch.tensor(2.0)), (1, 2), torch.nn.Parameter(torch.ones(2)))
    )
    anchored, kernel, poly = mmd_cuda.ReferenceMMD(y, weights=y[:, 0]), Laplace("median"), mmd_cuda.Polynomial()

    def step(x, y):
        pairs = (
            mmd2(x, y, kernel, x_weights=x[:, 0], estimator="unbiased") + mmd2(x, y, poly) + learned(x, y) + anchored(x)
        )
        others = mmd_cuda.lmmd(x, y, x[:, 0].long(), y) + mmd_cuda.jmmd([x], [y]) + mmd2(x[:7], y, estimator="linear")
        return pairs + others + guassian_kernel(x, y).mean() + mmd_cuda.kernel_matrix(x, y, learned.kernel).mean()

    results = []
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)):
        loss = function(x.requires_grad_(), y)
        results.append([loss, *torch.autograd.grad(loss, [x, *learned.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "transform",
    [lambda f: torch.func.grad(f), lambda f: lambda x, y: torch.func.jvp(f, (x, y), (x, y * 2))[1]],
    ids=["grad", "jvp"],
)
def test_compile_around_torch_func(transform):
    x, y = torch.randn(9, 3), torch.randn(7, 3)
    ours = torch.compile(transform(get_MMD), backend="aot_eager")(x, y)
    assert_near(ours, transform(reference.get_MMD)(x.double(), y.double()))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch 2.11 cannot store the new term from a compiled call")
def test_compile_a_reference_that_is_coarser_than_its_input():
    x, y = torch.randn(9, 3, dtype=torch.float64), torch.randn(7, 3)
    compiled = torch.compile(mmd_cuda.ReferenceMMD(y, Gaussian(2.0)), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_near(compiled(x), truth.mmd2(x, y.double(), Gaussian(2.0)), 1e-11)


@pytest.mark.parametrize("zipped", [False, True])
def test_compile_a_reference_that_was_saved_whole(zipped, tmp_path):
    x, y, z = torch.randn(3, 300, 16)
    loss = mmd_cuda.ReferenceMMD(y, Gaussian(20.0))
    loss.reference.copy_(z + 1)
    torch.save(loss, tmp_path / "loss", _use_new_zipfile_serialization=zipped)
    compiled = torch.compile(torch.load(tmp_path / "loss", weights_only=False), backend="aot_eager")
    assert_near(compiled(x), truth.mmd2(x.double(), (z + 1).double(), Gaussian(20.0)), 1e-5)


def test_compile_around_a_tiled_sum():
    x, y = torch.randn(9, 3), torch.randn(7, 3)
    with mock.patch("mmd_cuda.evaluation.STORED_PAIRS", 0):
        compiled = torch.compile(mmd_cuda.witness, backend="aot_eager")(x, y, x)
    torch.testing.assert_close(compiled, mmd_cuda.witness(x, y, x))


def test_a_graph_exported_without_gradients_still_gives_them():
    x, y = torch.randn(9, 3), torch.randn(7, 3)
    exported = torch.export.export(mmd_cuda.MMDLoss(), (x, y)).module()
    assert_near(value_and_gradient(exported, x, y)[1], value_and_gradient(truth.mmd2, x, y, torch.float64)[1])


@only("cpu", "small")
def test_opcheck(route):
    x, y = (rows.requires_grad_() for rows in route.samples(6, 5))
    operands, spec = Gaussian(torch.tensor(9.0, requires_grad=True)).bind(Operands(x, y))
    operands = operands._replace(bandwidth=operands.bandwidth.detach().requires_grad_())
    tensors, *numbers = operators.encode(operands, spec, [t is not None for t in operands])
    cases = [
        (operators.sweep, (tensors, *numbers)),
        (operators.matrix, (tensors, *numbers)),
        (operators.pullback, ([t.detach() for t in tensors], *numbers, torch.randn(6, 5, device=x.device))),
        (median._operator, (x.detach(), None)),
    ]
    for operator, arguments in cases:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
