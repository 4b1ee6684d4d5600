"""Every path of every backend at any size: natively with a GPU, and on the real sources without one."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from mmd_cuda.backends import choice, fused, gpu
from mmd_cuda.backends.blocked import cloud

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from .no_gpu.emulation import emulated_card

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


@contextmanager
def card():
    """Gives the device on which the fused backends run."""
    fused._job.cache_clear()
    with nullcontext() if HAS_GPU else emulated_card():
        yield "cuda" if HAS_GPU else "cpu"


@contextmanager
def few_processors():
    """So that on a large card too, a small input gives each span several rounds."""
    real = gpu.card
    fused._job.cache_clear()
    with mock.patch.object(gpu, "card", lambda device: real(device)._replace(processors=1)):
        yield


@contextmanager
def taken(name):
    backend, d, thresholds = ROUTES[name]
    with ExitStack() as stack:
        device = "cpu" if name == "cpu" else stack.enter_context(card())
        stack.enter_context(choice.backend(backend))
        for constant, value in thresholds.items():
            stack.enter_context(mock.patch.object(choice, constant, value))
        if name == "accelerator":
            stack.enter_context(mock.patch.object(cloud, "can_branch", lambda device: False))
        yield Route(name, device, d)


def only(*names):
    return pytest.mark.parametrize("route", names, indirect=True)


each_backend = only("cpu", "small", "streamed")
in_float64 = only("cpu", "accelerator", "small", "few", "tiled")
