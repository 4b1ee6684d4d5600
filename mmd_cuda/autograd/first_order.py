"""First derivatives in every operand, from the fused primitives.

`needs` has a flag for each field of `Operands`. A list of *derivatives* has one entry for the rows of x and y together,
then one for each other field, and None for what is not needed.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends import primitives
from ..backends.blocked import Kept
from ..moments import moments, settle_bandwidth, term_widths
from ..problem import Operands, Spec, coefficients, strips, sum_dtype
from .modes import uncompiled

Derivatives = Sequence[Tensor | None]
MATRIX_ENTRIES = 1 << 22  # of a second matrix beside the cotangent


def sweep_derivatives(operands: Operands, spec: Spec, needs: Sequence[bool]) -> tuple[Tensor, Derivatives]:
    """The loss and its derivatives. Under `spec.share`: those of the swept rows, and their part of the others."""
    on_weights, on_kernel = needs[2] or needs[3] or needs[4], needs[5] or needs[6]
    loss, gradient, row_sums, _ = primitives.sweep(operands, spec, (needs[0], needs[1]), on_weights)
    assert loss is not None
    if not (on_weights or on_kernel):
        return loss, (gradient, None, None, None, None, None)

    def total(variant: Operands, variant_spec: Spec) -> Tensor:
        value = primitives.sweep(variant, variant_spec._replace(precise=True)).loss
        assert value is not None
        return value

    weights = [None] * 3 if row_sums is None else _weight_derivatives(operands, spec, row_sums)
    rest = [*weights, *_kernel_derivatives(operands, spec, needs, total)]
    return loss, [gradient, *[derivative if need else None for derivative, need in zip(rest, needs[2:], strict=True)]]


@uncompiled  # a compiled function may call backward
def matrix_derivatives(
    operands: Operands, spec: Spec, needs: Sequence[bool], cotangent: Tensor, kept: Kept | None = None
) -> Derivatives:
    """The derivatives of `sum(cotangent * matrix)`."""

    def total(variant: Operands, variant_spec: Spec) -> Tensor:
        x, y = variant.x, variant.x if variant.y is None else variant.y
        variant = variant._replace(bandwidth=bandwidth)
        result = x.new_zeros(x.shape[:-2], dtype=sum_dtype(x.device))
        for rows in strips(0, x.shape[-2], max(1, MATRIX_ENTRIES // cotangent[..., 0, :].numel())):
            block = primitives.matrix(variant._replace(x=x[..., rows, :], y=y), variant_spec)
            result += block.mul_(cotangent[..., rows, :]).sum((-2, -1), dtype=result.dtype)
        return result

    gradient = primitives.pullback(operands, spec, cotangent, (needs[0], needs[1]), kept)
    if not (needs[5] or needs[6]):
        return [gradient, None, None, None, None, None]
    bandwidth = settle_bandwidth(operands, spec, moments(operands).spread)  # a strip must not take its own mean
    return [gradient, None, None, None, *_kernel_derivatives(operands, spec, needs, total)]


def _weight_derivatives(operands: Operands, spec: Spec, row_sums: Tensor) -> list[Tensor | None]:
    assert operands.y is not None and operands.normalisers is not None
    sizes = operands.x.shape[-2], operands.y.shape[-2]
    factors = coefficients(spec, *sizes, operands.weighted)
    xx, xy, yy = (operands.normalisers[..., k, None] * c for k, c in enumerate(factors))
    x_sums, y_sums = row_sums.split(spec.share or sizes, -2)
    x_blocks, y_blocks = (
        (sums if weights is None else sums * weights[..., : sums.shape[-2], None]).sum(-2)
        for sums, weights in ((x_sums, operands.x_weights), (y_sums, operands.y_weights))
    )
    blocks = x_blocks[..., 0], x_blocks[..., 1] + y_blocks[..., 0], y_blocks[..., 1]
    return [
        2 * (xx * x_sums[..., 0] + xy * x_sums[..., 1]),
        2 * (xy * y_sums[..., 0] + yy * y_sums[..., 1]),
        torch.stack([block * c for block, c in zip(blocks, factors, strict=True)], -1),
    ]


def _kernel_derivatives(
    operands: Operands, spec: Spec, needs: Sequence[bool], total: Callable[[Operands, Spec], Tensor]
) -> list[Tensor | None]:
    """The result is linear in the kernel, so each derivative is the `total` of another kernel."""
    on_bandwidth = on_mix = None
    profile, given = spec.profile, operands.bandwidth
    if needs[5] and given is not None:
        variant = operands
        if profile.epsilon:  # only a share of each width moves with the bandwidth
            widths = zip(profile.scales, term_widths(given, spec), strict=True)
            shares = torch.stack([given * scale / width for scale, width in widths], -1)
            variant = operands._replace(mix=shares if operands.mix is None else shares * operands.mix)
        moment = total(variant, spec._replace(profile=profile._replace(moment=True)))
        on_bandwidth = moment / given.masked_fill(given == 0, torch.inf)  # 0 selects the mean rule
    if needs[6]:
        terms = zip(profile.scales, profile.amplitudes, strict=True)
        alone = [spec._replace(profile=profile._replace(scales=(s,), amplitudes=(a,))) for s, a in terms]
        on_mix = torch.stack([total(operands._replace(mix=None), term) for term in alone], -1)
    return [on_bandwidth, on_mix]


def scale(derivatives: Derivatives, cotangent: Tensor) -> Derivatives:
    """Times the loss's cotangent, out of place so that backward can run again."""
    if not cotangent.ndim:
        return [None if part is None else part * cotangent for part in derivatives]
    return [None if part is None else part * _padded(cotangent, part.ndim).to(part.dtype) for part in derivatives]


def _padded(tensor: Tensor, axes: int) -> Tensor:
    return tensor.reshape(*tensor.shape, *[1] * (axes - tensor.ndim))


def per_operand(derivatives: Derivatives, needs: Sequence[bool], x: Tensor) -> tuple[Tensor | None, ...]:
    """One gradient for each field of `Operands`. Cast down only here, after any loss scale."""
    rows = derivatives[0]
    if rows is None:
        return None, None, *derivatives[1:]
    if rows.dtype != x.dtype:
        rows = rows.to(x.dtype)
    if needs[0] and needs[1]:
        n = x.shape[-2]
        return *rows.split_with_sizes((n, rows.shape[-2] - n), -2), *derivatives[1:]
    return rows if needs[0] else None, rows if needs[1] else None, *derivatives[1:]
