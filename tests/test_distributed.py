"""`group=` with real processes: the loss and DDP's gradients equal those of one process."""

import copy
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmd_cuda import Energy, Gaussian, Laplace, Matern, MMDLoss, Polynomial, RationalQuadratic, median, mmd2
from mmd_cuda.backends import choice, primitives
from mmd_cuda.problem import Operands

from . import truth
from .truth import assert_near

SHARDS = {1: ([9], [7]), 2: ([9, 30], [14, 0]), 3: ([0, 12, 5], [0, 3, 20]), 4: ([6, 0, 300, 1], [2, 9, 0, 4])}


def kernels():
    learned = Gaussian(nn.Parameter(torch.tensor(3.0)), (1, 2), nn.Parameter(torch.tensor([1.0, 0.5])))
    return [None, learned, Laplace("median"), Matern(), RationalQuadratic(2.0), Energy(), Polynomial()]


class Model(nn.Module):
    def __init__(self, kernel, estimator, weighted, group):
        super().__init__()
        self.embed, self.weighted = nn.Linear(5, 4), weighted
        self.loss = MMDLoss(kernel, estimator=estimator, group=group)

    def features(self, x, y):
        x, y = self.embed(x).tanh(), self.embed(y).tanh()
        return x, y, (x[:, 0] + 0.5).relu() if self.weighted else None

    def forward(self, x, y):
        return self.loss(*self.features(x, y))


def check_gradients(x, y, mine, group):
    for kernel in kernels():
        for estimator, weighted in (("biased", False), ("unbiased", True)):
            model = Model(copy.deepcopy(kernel), estimator, weighted, group).to(x.device, x.dtype)
            *rows, weights = model.features(x, y)
            expected = truth.mmd2(*rows, model.loss.kernel, estimator, weights)
            gradients = torch.autograd.grad(expected, list(model.parameters()))
            parallel = DistributedDataParallel(model)
            loss = parallel(*mine)
            loss.backward()
            assert_near(loss, expected, 1e-10)
            assert_near(
                *[torch.cat([g.flatten() for g in gs]) for gs in ([p.grad for p in model.parameters()], gradients)],
                1e-10,
            )


def check_refusals(mine, rank, world, group):
    x, y = mine
    last = rank == world - 1
    with pytest.raises(ValueError, match="must be 2-D" if last else f"rank {world - 1}"):
        mmd2(x[:, 0] if last else x, y, group=group)
    with pytest.raises(ValueError, match="empty on every rank"):
        mmd2(x[:0], y, group=group)
    for changed in (lambda: (x[:, :2], y[:, :2]), lambda: (x, y, Gaussian("median"))) if world > 1 else ():
        with pytest.raises(ValueError, match="ranks differ"):
            mmd2(*(changed() if last else (x, y, Gaussian())), group=group)
    with (
        pytest.raises((RuntimeError, ValueError), match="cannot serve" if last else "rank"),
        choice.backend("triton" if last else None),
    ):
        mmd2(x, y, group=group)
    if world > 1:
        with pytest.raises(ValueError, match="differ in the kernel's bandwidth"):
            mmd2(x, y, Gaussian(torch.tensor(1.0 + rank)), group=group)
    assert copy.deepcopy(MMDLoss(group=group)).group is group
    rows = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(mmd2(rows, y, group=group), rows, create_graph=True)
    loss = partial(mmd2, y=y, group=group)
    with pytest.raises(RuntimeError if rank == 0 else ValueError, match=r"first derivatives only|rank 0"):
        (torch.func.grad(loss) if rank == 0 else loss)(x)


def worker(rank, world, backend, store):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), world, rank)
    torch.manual_seed(0)
    x, y = (torch.randn(sum(sizes), 5, dtype=torch.float64).to(device) + k for k, sizes in enumerate(SHARDS[world]))
    mine, group = [rows.split(sizes)[rank] for rows, sizes in zip((x, y), SHARDS[world], strict=True)], dist.group.WORLD
    side = 128 if world == 4 else 16
    with (
        torch.cuda.device(device) if backend == "nccl" else nullcontext(),
        mock.patch.multiple(median, CPU_SIDE=side, SIDE=side),
    ):
        check_refusals(mine, rank, world, group)
        check_gradients(x, y, mine, group)
        with mock.patch.object(primitives, "_run", wraps=primitives._run) as run:
            losses = mmd2(
                *[torch.stack([rows, rows * 2]).float() for rows in mine], Energy(), batched=True, group=group
            )
        assert [call.args[0].rows for call in run.call_args_list] == [tuple(map(len, mine))]
        assert_near(losses, truth.mmd2(x, y, Energy()) * x.new_tensor([1, 2]), 1e-5)
    dist.destroy_process_group()


@pytest.mark.parametrize(("backend", "world"), [*[("gloo", world) for world in SHARDS], ("nccl", 1), ("nccl", 2)])
def test_ranks_agree_with_one_process(backend, world, tmp_path, monkeypatch):
    if backend == "nccl" and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "mmd_cuda"])
    multiprocessing.start_processes(worker, (world, backend, tmp_path / "store"), world, start_method="forkserver")


@pytest.mark.parametrize("share", [(140, 0), (0, 5), (0, 0), (20, 129)])
def test_a_share_of_the_rows_on_every_path(route, share):
    """The share's part of the loss, and the whole gradient of its rows."""
    (x, y), (n, m) = route.samples(150, 135), share
    operands, spec = Gaussian().bind(Operands(x, y))
    with mock.patch("mmd_cuda.triton_kernels.wide.PANEL_TILES", 2):
        loss, gradient, *_ = primitives.sweep(operands, spec._replace(share=share, precise=True), (True, True))
    z = torch.cat([x, y]).double()
    signs, own = z.new_tensor([1 / 150] * 150 + [-1 / 135] * 135), [*range(n), *range(150, 150 + m)]
    assert abs(loss - signs[own] @ (truth.matrix(z[own], z, Gaussian(), z) - 1) @ signs) <= 2e-7
    assert_near(gradient, truth.value_and_gradient(lambda x, y: truth.mmd2(x, y, Gaussian()), x, y, z.dtype)[1][own])
