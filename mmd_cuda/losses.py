"""The general MMD loss, as a function and as a module."""

import copy
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn

from . import checks, weights
from .autograd import functions
from .distributed import global_mmd2
from .joint import linear_estimate
from .kernels import Kernel, or_default
from .problem import Operands


def mmd2(
    x: Tensor,
    y: Tensor,
    kernel: Kernel | None = None,
    *,
    estimator: str = "biased",
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    batched: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The squared maximum mean discrepancy between two samples, in memory linear in the rows.

    Args:
        x: `(n, d)`, or `(B, n, d)` if `batched`.
        y: `(m, d)`, or `(B, m, d)`.
        kernel: None is `Gaussian("mean", scales=(0.25, 0.5, 1, 2, 4))`.
        estimator: `"biased"`; `"unbiased"`, without the pairs `i = j`; or `"linear"`, over the pairs `(i, i + 1)`.
        x_weights: Non-negative, one for each row, normalised to sum to 1. A row of weight 0 is padding.
        y_weights: The same for `y`.
        batched: Treat the first axis as independent problems, each with its own bandwidth.
        group: A process group whose ranks each hold a shard of `x` and `y`. All get the loss of the global batch.

    Returns:
        A 0-d tensor, or `(B,)`: float64 if either sample is, and float32 otherwise.
    """
    if group is not None:
        return global_mmd2(x, y, kernel, estimator, x_weights, y_weights, batched, group)
    kernel, (x, y) = or_default(kernel), checks.samples(x, y, batched=batched)
    checks.estimator(estimator, x.shape[-2], y.shape[-2])
    x_weights, y_weights = (
        weights.checked("x_weights", x_weights, "x", x),
        weights.checked("y_weights", y_weights, "y", y),
    )
    if estimator == "linear":
        if x_weights is not None or y_weights is not None:
            raise ValueError('estimator="linear" takes no x_weights or y_weights: use "biased" or "unbiased"')
        return linear_estimate([(x, y, kernel)])
    checks.pooled_rows(x.shape[-2] + y.shape[-2])
    unbiased = estimator == "unbiased"
    x, y = weights.clear_padding(x, x_weights), weights.clear_padding(y, y_weights)
    relative = weights.relative(x_weights, unbiased), weights.relative(y_weights, unbiased)
    operands, spec = kernel.bind(Operands(x, y, *relative, weights.normalisers(*relative, unbiased)))
    return functions.sweep(operands, spec._replace(unbiased=True) if unbiased else spec)


class MMDLoss(nn.Module):
    """`mmd2` as a module, which registers the kernel and so its learned tensors."""

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        estimator: str = "biased",
        batched: bool = False,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        checks.estimator(estimator)
        self.kernel = copy.deepcopy(or_default(None)) if kernel is None else or_default(kernel)
        self.estimator, self.batched, self.group = estimator, batched, group

    def forward(self, x: Tensor, y: Tensor, x_weights: Tensor | None = None, y_weights: Tensor | None = None) -> Tensor:
        return mmd2(
            x,
            y,
            self.kernel,
            estimator=self.estimator,
            x_weights=x_weights,
            y_weights=y_weights,
            batched=self.batched,
            group=self.group,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy shares the process group, which cannot be copied."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.group)] = self.group
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def extra_repr(self) -> str:
        return f"estimator={self.estimator!r}, batched={self.batched}"
