"""The least time that our algorithm could take for the default loss and both gradients.

Each unit's work is divided by its rate. A GPU's units overlap, so its floor is the largest of those times. On the CPU
the products, the exponentials and the rest all run on the same cores, so they add up.
"""

from functools import cache
from typing import NamedTuple

import torch

from mmd_cuda.backends.blocked.products import product

from . import timing
from .cases import Shape

FEW_FEATURES, STREAMED_FEATURES, SMALL_ROWS = 8, 128, 256
LADDER_OPERATIONS = 14  # a pair's exponent, 4 squarings, 4 additions to the value and 4 to the slope, and its sum
EXPONENTIALS_PER_CLOCK = 16  # of one SM
DEFAULT_CLOCK_KHZ = 1_980_000  # an H100's, where PyTorch does not report one


class Rates(NamedTuple):
    """A second."""

    products: float  # multiply-adds inside a large matrix product: float16 on a GPU, float32 on the CPU
    fma: float
    exponentials: float
    bytes: float
    launches: float  # of an eager PyTorch operation on one element
    graph_launches: float


class Floor(NamedTuple):
    ms: float
    bound: str  # the unit with the most work


@cache
def rates(device: torch.device) -> Rates:
    """Measured, but for a GPU's FMA and exponential rates, which follow from its SM count and its highest clock."""

    def per_second(count: float, call: timing.Call) -> float:
        call()
        return count * 1e3 / min(timing.measure(call, device, 0.05).ms for _ in range(3))

    on_gpu = device.type == "cuda"
    side, dtype = (8192, torch.float16) if on_gpu else (1024, torch.float32)
    a, b = torch.randn(2, 1, side, side, device=device, dtype=dtype)
    source, copy = torch.rand(2, 1 << (27 if on_gpu else 24), device=device)
    one = torch.ones(1, device=device)
    products = per_second(side**3, lambda: product(a, b.mT))
    traffic, launches = per_second(2 * source.nbytes, lambda: copy.copy_(source)), per_second(1, one.neg_)
    if not on_gpu:
        exponents, powers = source[: 1 << 18], copy[: 1 << 18]
        exponentials = per_second(len(exponents), lambda: torch.exp2(exponents, out=powers))
        return Rates(products, products, exponentials, traffic, launches, launches)
    card = torch.cuda.get_device_properties(device)
    clocks = card.multi_processor_count * 1e3 * (getattr(card, "clock_rate", 0) or DEFAULT_CLOCK_KHZ)
    lanes = 128 if (card.major, card.minor) > (8, 0) else 64
    graph_launches = 100e3 / timing.replay(lambda: [one.neg_() for _ in range(100)], device, 0.05).ms
    return Rates(products, lanes * clocks, EXPONENTIALS_PER_CLOCK * clocks, traffic, launches, graph_launches)


def floor(shape: Shape, dtype: str, on_gpu: bool, rate: Rates, in_graph: bool = False) -> Floor:
    rows, d = shape.n + shape.m, shape.d
    symmetric = not on_gpu or d > STREAMED_FEATURES
    evaluated = shape.pairs / 2 if symmetric else shape.pairs  # the gradient's product always takes all pairs
    products, fma = (evaluated + shape.pairs) * d, evaluated * LADDER_OPERATIONS
    if on_gpu and d <= FEW_FEATURES:
        products, fma = 0, fma + 3 * d * shape.pairs  # a difference, its square, and its part of the gradient
    elif on_gpu and dtype == "float32":
        products *= 3  # of float16 halves
    launches = (2 if rows <= SMALL_ROWS else 6) + 1  # backward is one multiplication
    seconds = {
        "tensor cores" if on_gpu else "products": products / rate.products,
        "FMA": fma / rate.fma,
        "exponentials": evaluated / rate.exponentials,
        "memory": 2 * rows * d * (2 if dtype == "bfloat16" else 4) / rate.bytes,
        "launches": launches / (rate.graph_launches if in_graph else rate.launches),
    }
    return Floor(1e3 * (max if on_gpu else sum)(seconds.values()), max(seconds, key=seconds.__getitem__))
