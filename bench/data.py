"""The inputs: random, correlated and off-centre, as a network's features are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

DTYPES = {"float32": torch.float32, "tf32": torch.float32, "bfloat16": torch.bfloat16}
FACTORS = 16


def samples(
    n: int,
    m: int,
    d: int,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    batch: tuple[int, ...] = (),
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Two samples that differ a little in mean and scale.

    A feature has a variance near 1, half of it from a few shared factors, and a mean near 2.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    loadings, centre, shift = normal(FACTORS, d) / FACTORS**0.5, 2 + normal(d), 0.25 * normal(d)
    x, y = ((normal(*batch, rows, FACTORS) @ loadings + normal(*batch, rows, d)) * 0.5**0.5 for rows in (n, m))
    return (x + centre).to(dtype), (1.1 * y + centre + shift).to(dtype)


def typical_distance(x: Tensor) -> float:
    """About the mean squared distance between rows of `samples`: a fixed bandwidth that suits them."""
    return 2.0 * x.shape[-1]


def uniform(*shape: int, device: torch.device | str = "cpu", seed: int = 1) -> Tensor:
    return torch.rand(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


@contextmanager
def precision(dtype: str) -> Iterator[None]:
    """Allow TF32 products inside if `dtype` is `"tf32"`. This setter keeps PyTorch's old and new flags in step."""
    if dtype == "tf32":
        torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        if dtype == "tf32":
            torch.set_float32_matmul_precision("highest")
