"""Launches every kernel on small ragged inputs, for the sanitizers: python -m tests.small_cases [backend ...]"""

import sys

import torch

from mmd_cuda import Energy, Gaussian, backend, get_MMD, guassian_kernel, kernel_matrix, mmd2, reference

from .routes import card, few_processors
from .truth import assert_near, value_and_gradient

SHAPES = {
    "cuda": [(13, 22, 131), (1031, 30, 3), (130, 391, 7), (261, 259, 37)],
    "triton": [(130, 70, 21), (130, 70, 131)],
}


def losses(x, y):
    weights = torch.arange(len(x), device=x.device) % 3
    pair = torch.stack([x, x.flip(1)]), y.expand(2, -1, -1)
    return (
        get_MMD(x, y)
        + mmd2(torch.cat([x, y[:1]]), y.detach(), Energy())  # the shared row needs the repair
        + mmd2(*pair, Gaussian(), x_weights=weights.expand(2, -1), estimator="unbiased", batched=True).sum()
        + guassian_kernel(x, y).square().mean()
        + kernel_matrix(x, y).square().mean()
        + mmd2(x[:150], y[:30], Gaussian("median"))
        + mmd2(x[:13], y[:13], estimator="linear")
    )


def main(names, device):
    torch.manual_seed(0)
    for name in names:
        for n, m, d in SHAPES[name]:
            for dtype in (torch.float32, torch.float64) if name == "cuda" else (torch.float32,):
                x, y = torch.randn(n, d, dtype=dtype), torch.randn(m, d, dtype=dtype) + 0.5
                with backend(name):
                    ours = value_and_gradient(losses, x.to(device), y.to(device))
                with backend("torch"):
                    exact = value_and_gradient(losses, x, y, torch.float64)
                for actual, expected in zip(ours, exact, strict=True):
                    assert_near(actual.cpu(), expected)
        x, y = torch.randn(2, 257, 41, dtype=torch.bfloat16)  # on tensor cores: one product, and the search for clumps
        with backend(name):
            assert_near(get_MMD(x.to(device), y.to(device)).cpu(), reference.get_MMD(x.double(), y.double()), 1e-3)
    print("all small cases agree")


if __name__ == "__main__":
    with card() as device, few_processors():
        main(sys.argv[1:] or SHAPES, device)
