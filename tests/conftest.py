"""`route` runs a test on every path of every backend: natively with a GPU, and on the real sources without one."""

import os
from contextlib import ExitStack, nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=8, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

NOT_SMALL = {"TINY_ROWS": 0, "SMALL_ROWS": 0}
# name -> backend, the features that suit it, and the thresholds that send every size down its path
ROUTES = {
    "cpu": ("torch", 12, {}),
    "accelerator": ("torch", 12, {}),
    "small": ("cuda", 12, {"TINY_ROWS": 512}),
    "few": ("cuda", 5, NOT_SMALL),
    "tiled": ("cuda", 37, {**NOT_SMALL, "FEW_FEATURES": 0}),
    "streamed": ("triton", 24, {}),
    "wide": ("triton", 70, {"STREAMED_FEATURES": 0}),
}


class Route(NamedTuple):
    name: str
    device: str
    d: int

    @property
    def on_tensor_cores(self):
        return ROUTES[self.name][0] == "triton"

    def samples(self, n, m, d=None, dtype=torch.float32, batch=()):
        """Correlated and off-centre, from two distributions."""
        d = d or self.d
        mixing = torch.eye(d) + torch.randn(d, d) / (2 * d**0.5)
        x, y = torch.randn(*batch, n, d) @ mixing + 1, torch.randn(*batch, m, d) @ mixing * 1.1 + 1.2
        return self.put(x.to(dtype), y.to(dtype))

    def put(self, *tensors):
        return [tensor.to(self.device) for tensor in tensors]


def only(*names):
    return pytest.mark.parametrize("route", names, indirect=True)


each_backend = only("cpu", "small", "streamed")
in_float64 = only("cpu", "accelerator", "small", "few", "tiled")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def card():
    """The device on which the fused backends run."""
    from mmd_cuda.backends import fused

    from .no_gpu.emulation import emulated_card

    fused._job.cache_clear()
    with nullcontext() if HAS_GPU else emulated_card():
        yield "cuda" if HAS_GPU else "cpu"


@pytest.fixture(params=ROUTES)
def route(request):
    import mmd_cuda
    from mmd_cuda.backends import choice
    from mmd_cuda.backends.blocked import cloud

    name, (backend, d, thresholds) = request.param, ROUTES[request.param]
    device = request.getfixturevalue("card") if backend != "torch" else "cuda" if HAS_GPU and name != "cpu" else "cpu"
    with ExitStack() as stack:
        stack.enter_context(mmd_cuda.backend(backend))
        for constant, value in thresholds.items():
            stack.enter_context(mock.patch.object(choice, constant, value))
        if name == "accelerator":
            stack.enter_context(mock.patch.object(cloud, "can_branch", lambda device: False))
        yield Route(name, device, d)


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before
