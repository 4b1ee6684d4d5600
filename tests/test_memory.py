"""The memory contract: at most six copies of the inputs plus 512 MiB."""

from unittest import mock

import pytest
import torch

import mmd_cuda
from bench.memory import peak
from mmd_cuda import Gaussian, get_MMD, mmd2
from mmd_cuda.backends import choice, fused, primitives
from mmd_cuda.problem import Spec
from mmd_cuda.profiles import Family, Profile

from .routes import HAS_GPU

ALLOWANCE = 512 << 20


def penalty(x, y):
    (gradient,) = torch.autograd.grad(get_MMD(x, y), x, create_graph=True)
    return gradient.square().sum()


def many_classes(x, y):
    return mmd_cuda.lmmd(x, y, torch.arange(len(x), device=x.device), torch.eye(len(y), 21_000, device=x.device))


# A dense float32 matrix of the pooled rows, or the graph of the dense formula, would exceed the allowance.
CALLS = {
    "get_MMD": (20_000, 64, get_MMD),
    "wide rows": (300, 100_000, get_MMD),
    "gradient penalty": (2_000, 16, penalty),
    "median": (6_000, 4, lambda x, y: mmd2(x, y, Gaussian("median"))),
    "jmmd": (4_000, 4, lambda x, y: mmd_cuda.jmmd([x, x], [y, y])),
    "witness": (12_000, 2, lambda x, y: mmd_cuda.witness(x, y, x.detach(), Gaussian()).sum()),
    "penalty on wide rows": (2, 1 << 20, penalty),
    "lmmd of many classes": (700, 2, many_classes),
    "linear": (1_000_000, 2, lambda x, y: mmd2(x, y, estimator="linear")),
    "linear, as a formula": (1_000_000, 2, lambda x, y: mmd_cuda.jmmd([x, x], [y, y], estimator="linear")),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_step_keeps_the_contract(name):
    rows, d, function = CALLS[name]
    x, y = (torch.randn(rows, d, device="cuda" if HAS_GPU else "cpu", requires_grad=True) for _ in range(2))
    assert peak(lambda: function(x, y).backward(), x.device) <= 6 * (x.nbytes + y.nbytes) + ALLOWANCE
    assert x.grad.isfinite().all()


def test_weighted_repeats_under_a_cusp_take_six_copies_on_the_cpu():
    """The allowance would hide a seventh at this size, so less than one copy stands for it."""
    x, y = (rows.clone().requires_grad_() for rows in torch.randn(50, 20_000)[torch.randint(50, (2, 200))])
    weights = torch.rand(200)
    used = peak(lambda: mmd2(x, y, mmd_cuda.Energy(), x_weights=weights, y_weights=weights).backward(), x.device)
    assert used <= 6.75 * (x.nbytes + y.nbytes)


@pytest.mark.parametrize("d", [1, 8, 9, 17, 65, 128, 129, 2048])
@pytest.mark.parametrize(("n", "m"), [(300, 300), (4096, 4096), (65536, 65536), (1, 10**6), (1 << 22, 1 << 22)])
def test_the_scratch_memory_of_the_fused_paths(card, n, m, d):
    x = torch.empty(0, d, device=card)
    task = primitives.sweep_task(Spec(Profile(Family.GAUSSIAN)), x.dtype, n, m, d, (True, True))
    with mock.patch.object(fused.gpu, "card", lambda device: fused.gpu.Card(90, 132)):
        scratch = fused._job(choice.choose(task, x)[0], task, True, 1, x.device).size
    copy = (n + m) * d * 4
    assert scratch + copy <= 6 * copy + ALLOWANCE  # one copy is the gradient
