"""Batched matrix products, in forms that autocast leaves alone.

`torch.bmm` goes to MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN uses it, and is twice as fast there.
On Intel's CPUs MKL is the faster one.
"""

import torch
from torch import Tensor

from ...problem import strips

SQUARE_STRIP = 256
ONEDNN_WORK = 1 << 21  # multiply-adds from which oneDNN repays its longer call
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.cpu.get_capabilities()["sse4a"]  # which only AMD's designs have
)


def product(a: Tensor, b: Tensor) -> Tensor:
    if not _suits_onednn(a, b):
        return torch.bmm(a, b, out=a.new_empty(a.shape[0], a.shape[1], b.shape[2]))
    if a.stride(2) != 1 and 3 * b.shape[2] < a.shape[1]:  # oneDNN copies a transposed first factor: take the thin one
        return _onednn(b.mT, a.mT).mT.contiguous()
    return _onednn(a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    """`total + alpha * a @ b`, in place."""
    if total.dtype != a.dtype or _suits_onednn(a, b):
        return total.add_(product(a, b), alpha=alpha)
    return total.baddbmm_(a, b, alpha=alpha)


def add_square(total: Tensor, a: Tensor, alpha: float = 1) -> Tensor:
    """Add `alpha * a @ a.mT` to a symmetric `total`. The blocks below the diagonal are copies of those above."""
    for rows in strips(0, a.shape[1], SQUARE_STRIP):
        add_product(total[:, rows, rows.start :], a[:, rows], a[:, rows.start :].mT, alpha)
        total[:, rows.stop :, rows] = total[:, rows, rows.stop :].mT
    return total


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    is_large = a.shape[0] == 1 and a.numel() * b.shape[2] >= ONEDNN_WORK
    return is_large and PREFERS_ONEDNN and a.is_cpu and a.dtype == torch.float32


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(a, b[0].T, None, "none", [], "")
