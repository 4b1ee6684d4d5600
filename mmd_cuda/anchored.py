"""The MMD against a fixed sample."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from . import checks
from . import weights as row_weights
from .autograd import functions
from .autograd.modes import is_fake, is_traced, is_transformed
from .backends.blocked.cloud import can_branch
from .kernels import Kernel, RadialKernel, or_default
from .problem import Operands, Spec, compute_dtype
from .settings import sparing


class _Derived(NamedTuple):
    """All that is computed once from the module's state."""

    settings: str  # the plain numbers that it was made from
    sources: list[Tensor]  # the tensors that it was made from,
    copies: list[Tensor]  # their values then,
    versions: list[int | None]  # and their version counters when those were last seen to hold
    dtype: torch.dtype
    rows: Tensor
    weights: Tensor | None
    normalisers: Tensor | None
    rule_value: Tensor | None
    own_term: Tensor | None


class ReferenceMMD(nn.Module):
    """`mmd2(x, reference)` at a cost of `n (n + m)` pairs a step: the reference's own term is computed once.

    The module keeps copies of its arguments, and computes that term again when its state changes.

    Args:
        reference: `(m, d)`.
        kernel: As in `mmd2`, with no tensor that needs a gradient. A bandwidth rule sees the reference alone.
        weights: One for each row of the reference, as in `mmd2`.
        estimator: `"biased"` or `"unbiased"`.
    """

    reference: Tensor
    weights: Tensor | None

    @torch.inference_mode(False)  # so that the buffers count their versions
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
        self.register_load_state_dict_post_hook(_refresh_after_load)
        self._derived = self._derive(reference.dtype)

    def _bind(self, derived: _Derived, x: Tensor, blocks: tuple[float, float, float]) -> tuple[Operands, Spec]:
        operands = Operands(x, derived.rows.to(x.dtype), None, derived.weights, derived.normalisers, derived.rule_value)
        operands, spec = self.kernel.bind(operands)
        return operands, spec._replace(blocks=blocks, unbiased=self.estimator == "unbiased", precise=True)

    def _state(self) -> tuple[str, list[Tensor]]:
        numbers = [value for name in self.kernel.checked if not isinstance(value := getattr(self.kernel, name), Tensor)]
        return repr((type(self.kernel), numbers, self.estimator)), [*self.buffers(), *self.parameters()]

    @torch.no_grad()
    def _derive(self, dtype: torch.dtype) -> _Derived:
        settings, sources = self._state()
        copies, dtype = [tensor.clone() for tensor in sources], compute_dtype(dtype)
        weights = row_weights.checked("weights", self.weights, "reference", self.reference)
        rows, unbiased, rule_value = row_weights.clear_padding(copies[0], weights), self.estimator == "unbiased", None
        weights = row_weights.relative(weights, unbiased)
        if isinstance(self.kernel, RadialKernel) and self.kernel.rule:
            rule_value = self.kernel.rule_value(Operands(rows.to(dtype), None, weights))
        normalisers, versions = row_weights.normalisers(None, weights, unbiased), _versions(sources)
        derived = _Derived(settings, sources, copies, versions, dtype, rows, weights, normalisers, rule_value, None)
        return derived._replace(own_term=functions.sweep(*self._bind(derived, rows[:2].to(dtype), (0.0, 0.0, 1.0))))

    def _is_current(self) -> bool:
        """Where it takes a sync, values are compared only after a write. DDP's broadcast is one that changes none."""
        derived, (settings, sources) = self._derived, self._state()
        if settings != derived.settings or list(map(id, sources)) != list(map(id, derived.sources)):
            return False
        versions = _versions(sources)
        is_free = can_branch(self.reference.device) and not (is_traced(self.reference) or is_transformed())
        if is_free or versions != derived.versions or None in versions:
            if not all(map(_is_same, sources, derived.copies)):
                return False
            derived.versions[:] = versions
        return True

    def _renewed(self, dtype: torch.dtype) -> _Derived:
        derived = self._derive(dtype)
        if not (is_transformed() or is_fake(derived.rows)):  # whose tensors must not outlive the call
            self._derived = derived
        return derived

    def _refresh(self) -> None:
        if not self._is_current():
            self._renewed(self.reference.dtype)

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(sparing(fn, [self.weights]), recurse)
        self._refresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The tensors of a copy count their versions anew. They may not hold their values yet."""
        super().__setstate__(state)
        self._derived = self._derived._replace(versions=_versions(self._derived.sources))

    def forward(self, x: Tensor) -> Tensor:
        x, rows = checks.samples(x, self.reference, ("x", "reference"))
        checks.pooled_rows(x.shape[0] + rows.shape[0], "x and reference")
        checks.estimator(self.estimator, x.shape[0], rows.shape[0])
        _refuse_learning(self.kernel)
        derived = self._derived
        is_coarse = x.dtype == torch.float64 and derived.dtype != torch.float64
        if is_coarse or not (torch.compiler.is_compiling() or self._is_current()):
            derived = self._renewed(x.dtype)
        assert derived.own_term is not None
        return (functions.sweep(*self._bind(derived, x, (1.0, -1.0, 0.0))) + derived.own_term).to(
            compute_dtype(x.dtype)
        )


def _versions(tensors: list[Tensor]) -> list[int | None]:
    return [None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version for tensor in tensors]


def _is_same(now: Tensor, then: Tensor) -> bool:
    """Padding may hold NaN, which only the slower comparison finds equal."""
    if now.is_meta or is_fake(now) or (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
        return False
    return torch.equal(now, then) or torch.allclose(now, then, 0, 0, equal_nan=True)


def _refresh_after_load(module: Any, incompatible_keys: Any) -> None:
    module._derived = module._derive(module.reference.dtype)


def _refuse_learning(kernel: Kernel) -> None:
    if isinstance(kernel, RadialKernel):
        for name in ("bandwidth", "weights"):
            value = getattr(kernel, name)
            if isinstance(value, Tensor) and value.requires_grad:
                raise ValueError(
                    f"the kernel's {name} needs a gradient, which the stored term of ReferenceMMD would make wrong: "
                    "detach it, or use MMDLoss"
                )
