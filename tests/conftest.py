"""Seeds, threads and fixtures. `route` runs a test on every path of every backend."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from . import routes

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=8, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def card():
    with routes.card() as device:
        yield device


@pytest.fixture(params=routes.ROUTES)
def route(request):
    with routes.taken(request.param) as route:
        yield route


@pytest.fixture
def tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before
