"""The permutation test."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from . import checks
from .kernels import Gaussian, Kernel, or_default
from .permutations import draw
from .problem import compute_dtype, pool, sum_dtype

DEFAULT_FACTORS = (1 / 16, 1 / 4, 1, 4, 16)
COARSEST = 0.02  # of the draws' interquartile range: where float32 ties more, as beside an outlier, float64 serves


class TwoSampleResult(NamedTuple):
    statistic: Tensor  # the unbiased mmd2: 0-d, or (kernels,) for a list
    pvalue: Tensor  # 0-d
    null_distribution: Tensor  # (permutations,), or (kernels, permutations)


@torch.no_grad()
def two_sample_test(
    x: Any,
    y: Any,
    kernel: Kernel | Sequence[Kernel] | None = None,
    *,
    permutations: int = 999,
    generator: torch.Generator | None = None,
) -> TwoSampleResult:
    """Test whether two samples come from one distribution. The level is exact, for one kernel or a list.

    Args:
        x: `(n, d)` or `(n,)`: a tensor or an array.
        y: `(m, d)` or `(m,)`.
        kernel: One kernel, or a list for one aggregated test. None is five Gaussians, at the median squared distance
            times 1/16, 1/4, 1, 4 and 16.
        permutations: The count of null draws. The smallest p-value is `1 / (1 + permutations)`.
        generator: Makes the draws reproducible. It may be on any device.
    """
    x, y = checks.samples(_as_sample("x", x), _as_sample("y", y))
    n, m = len(x), len(y)
    checks.estimator("unbiased", n, m)
    checks.pooled_rows(n + m)
    draws = 1 + checks.count("permutations", permutations, checks.MAX_PERMUTATIONS)
    kernels = _as_list(kernel)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError("generator must be a torch.Generator, such as torch.Generator().manual_seed(0)")
    for name, rows in (("x", x), ("y", y)):
        if not rows.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity: drop those rows")

    seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu"))
    smaller, larger = sorted((x, y), key=len)
    for dtype in dict.fromkeys((compute_dtype(x.dtype), sum_dtype(x.device))):
        statistics, tolerance = draw(pool(smaller, larger, dtype), len(smaller), kernels, draws, seed)
        quartiles = statistics.sort(1).values[:, [draws // 4, 3 * draws // 4]]
        if (tolerance <= COARSEST * quartiles.diff()).all():
            break
    if not statistics.isfinite().all():
        raise ValueError("the kernel gives NaN or infinity on these samples: check its bandwidth and weights")

    at_or_above = draws - torch.searchsorted(statistics.sort(1).values, statistics - tolerance)
    best = at_or_above.amin(0)
    pvalue = ((best <= best[0]).sum() if len(kernels) > 1 else best[0]).to(statistics.dtype) / draws
    statistics = (statistics[0] if isinstance(kernel, Kernel) else statistics).to(compute_dtype(x.dtype))
    return TwoSampleResult(statistics[..., 0], pvalue, statistics[..., 1:])


def _as_sample(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
        value = torch.from_numpy(array.astype(np.float32 if array.dtype in (np.float16, np.float32) else np.float64))
    return value[:, None] if value.ndim == 1 else value


def _as_list(kernel: Any) -> list[Kernel]:
    if kernel is None:
        return [Gaussian("median", (factor,)) for factor in DEFAULT_FACTORS]
    if not isinstance(kernel, list | tuple | nn.ModuleList):
        return [or_default(kernel)]
    if not len(kernel):
        raise ValueError("kernel is an empty list: give at least one")
    return [or_default(entry, f"kernel[{k}]") for k, entry in enumerate(kernel)]
