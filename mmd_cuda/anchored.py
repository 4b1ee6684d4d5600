"""The MMD against a fixed sample."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import checks
from . import weights as row_weights
from .autograd import functions
from .kernels import Kernel, RadialKernel, or_default
from .problem import Operands, Spec, compute_dtype


class ReferenceMMD(nn.Module):
    """`mmd2(x, reference)` at a cost of `n (n + m)` pairs a step: the reference's own term is computed once.

    The module keeps copies of its arguments. `load_state_dict` and `.to()` refresh what it derives from them.

    Args:
        reference: `(m, d)`.
        kernel: As in `mmd2`, with no tensor that needs a gradient. A bandwidth rule sees the reference alone.
        weights: One for each row of the reference, as in `mmd2`.
        estimator: `"biased"` or `"unbiased"`.
    """

    reference: Tensor
    weights: Tensor | None
    _relative_weights: Tensor | None
    _rule_value: Tensor | None
    _own_term: Tensor

    def __init__(
        self,
        reference: Tensor,
        kernel: Kernel | None = None,
        *,
        weights: Tensor | None = None,
        estimator: str = "biased",
    ) -> None:
        super().__init__()
        reference, _ = checks.samples(reference, reference, ("reference", "reference"))
        checks.pooled_rows(len(reference), "the rows of reference")
        if estimator == "linear":
            raise ValueError('estimator="linear" has no term to store: use mmd2')
        checks.estimator(estimator, len(reference), len(reference))
        _refuse_learning(or_default(kernel))
        self.kernel, self.estimator = copy.deepcopy(or_default(kernel)), estimator
        padding = row_weights.checked("weights", weights, "reference", reference)
        self.register_buffer("reference", reference.detach().clone())
        self.register_buffer("weights", None if padding is None else padding.detach().clone())
        # As buffers, these follow the reference when DistributedDataParallel broadcasts it.
        for name in ("_rows", "_relative_weights", "_rule_value", "_own_term"):
            self.register_buffer(name, None, persistent=False)
        self.register_load_state_dict_post_hook(_refresh_after_load)
        self._refresh(reference.dtype)

    def _bind(self, x: Tensor, rows: Tensor, blocks: tuple[float, float, float]) -> tuple[Operands, Spec]:
        unbiased = self.estimator == "unbiased"
        operands = row_weights.weighted(x, rows, None, self._relative_weights, unbiased)
        operands, spec = self.kernel.bind(operands._replace(bandwidth=self._rule_value))
        return operands, spec._replace(blocks=blocks, unbiased=unbiased, precise=True)

    @torch.no_grad()
    def _refresh(self, dtype: torch.dtype) -> None:
        weights = row_weights.checked("weights", self.weights, "reference", self.reference)
        self._rows = row_weights.clear_padding(self.reference, weights)
        self._relative_weights, self._rule_value, self._dtype = (
            row_weights.relative(weights),
            None,
            compute_dtype(dtype),
        )
        rows = self._rows.to(self._dtype)
        if isinstance(self.kernel, RadialKernel) and isinstance(self.kernel.bandwidth, str):
            self._rule_value = self.kernel.rule_value(Operands(rows, None, self._relative_weights))
        self._own_term = functions.sweep(*self._bind(rows[:2], rows, (0.0, 0.0, 1.0)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ReferenceMMD":
        before = self.reference.dtype, self.reference.device, self._own_term.dtype
        super()._apply(fn, recurse)
        if before != (self.reference.dtype, self.reference.device, self._own_term.dtype):
            self._refresh(self.reference.dtype)
        return self

    def forward(self, x: Tensor) -> Tensor:
        x, rows = checks.samples(x, self._rows, ("x", "reference"))
        checks.pooled_rows(x.shape[0] + rows.shape[0], "x and reference")
        checks.estimator(self.estimator, x.shape[0], rows.shape[0])
        _refuse_learning(self.kernel)
        if x.dtype == torch.float64 and self._dtype != torch.float64:
            self._refresh(torch.float64)
        return (functions.sweep(*self._bind(x, rows, (1.0, -1.0, 0.0))) + self._own_term).to(compute_dtype(x.dtype))


def _refresh_after_load(module: Any, incompatible_keys: Any) -> None:
    module._refresh(module.reference.dtype)


def _refuse_learning(kernel: Kernel) -> None:
    if isinstance(kernel, RadialKernel):
        for name in ("bandwidth", "weights"):
            value = getattr(kernel, name)
            if isinstance(value, Tensor) and value.requires_grad:
                raise ValueError(
                    f"the kernel's {name} needs a gradient, which the stored term of ReferenceMMD would make wrong: "
                    "detach it, or use MMDLoss"
                )
