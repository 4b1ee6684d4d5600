"""The pair of functions that replace the pasted snippet."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from . import checks
from .autograd import functions
from .kernels import with_bandwidth
from .problem import Operands, Spec, compute_dtype, pool
from .profiles import Family, Profile

EPSILON = 1e-8  # the snippet adds it to every width
_NAMES = ("source", "target")


def get_MMD(
    source: Tensor,
    target: Tensor,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
) -> Tensor:
    """The biased squared MMD under a sum of Gaussians, in memory linear in the rows.

    Args:
        source: `(n, d)`.
        target: `(m, d)`.
        kernel_mul: The ratio of each Gaussian's width to the one before.
        kernel_num: The count of Gaussians. Their widths are `b * kernel_mul ** (i - kernel_num // 2)`.
        fix_sigma: `b`. None or 0 takes the mean squared distance of the pooled rows, without gradient.

    Returns:
        A 0-d tensor: float64 if either sample is, and float32 otherwise.
    """
    source, target = checks.samples(source, target, _NAMES)
    checks.pooled_rows(source.shape[0] + target.shape[0], "source and target")
    return functions.sweep(*_bind(Operands(source, target), kernel_mul, kernel_num, fix_sigma))


def guassian_kernel(
    source: Tensor,
    target: Tensor,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
) -> Tensor:
    """The differentiable `(n + m, n + m)` kernel matrix of `source` stacked on `target`. Arguments as in `get_MMD`."""
    source, target = checks.samples(source, target, _NAMES)
    rows = source.shape[0] + target.shape[0]
    checks.matrix_size(rows, rows)
    pooled = pool(source, target, compute_dtype(source.dtype))
    return functions.matrix(*_bind(Operands(pooled, None), kernel_mul, kernel_num, fix_sigma))


def _ladder(kernel_mul: Any, kernel_num: Any) -> Spec:
    ratio, terms = checks.number("kernel_mul", kernel_mul), checks.count("kernel_num", kernel_num, checks.MAX_TERMS)
    if terms > 1 and max(ratio, 1 / ratio) > checks.MAX_SCALE_RATIO ** (1 / (terms - 1)):
        raise ValueError(f"kernel_mul={kernel_mul} and kernel_num={terms} span more than the limit of a factor 2**64")
    scales = tuple(ratio ** (step - terms // 2) for step in range(terms))
    return Spec(Profile(Family.GAUSSIAN, scales, (1.0,) * terms, epsilon=EPSILON))


_cached_ladder = lru_cache(maxsize=64)(_ladder)


def _bind(operands: Operands, kernel_mul: Any, kernel_num: Any, fix_sigma: Any) -> tuple[Operands, Spec]:
    plain = type(kernel_mul) is float and type(kernel_num) is int and not torch.compiler.is_compiling()
    spec = (_cached_ladder if plain else _ladder)(kernel_mul, kernel_num)
    if fix_sigma is None:
        return operands, spec
    if isinstance(fix_sigma, Tensor):
        return with_bandwidth("fix_sigma", checks.tensor("fix_sigma", fix_sigma), operands, spec)
    return with_bandwidth("fix_sigma", checks.number("fix_sigma", fix_sigma, zero=True), operands, spec)
