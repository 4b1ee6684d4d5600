"""The sweep, the row means and the matrix as tiled sums: fused for values and gradients, formulas for the rest."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..backends import primitives
from ..problem import Operands, Spec, coefficients, compute_dtype, strips, upper_triangle
from ..profiles import Family
from . import formulas, linear
from .first_order import Derivatives, matrix_derivatives, per_operand, scale, sweep_derivatives
from .tiled import Part, Tensors, Tile, TiledSum, scalar_zeros

GRAPH_ENTRIES = 1 << 21  # pairs times terms in one tile: its second-order graph then takes about 200 MiB


def _cuts(inputs: Tensors, spec: Spec, row_side: int, column_side: int, half: bool) -> Iterator[tuple[slice, ...]]:
    """The problems, rows and columns of each tile of a block; with `half`, of its upper triangle."""
    (problems, n, d), m = inputs[row_side].shape, inputs[column_side].shape[1]
    pairs = GRAPH_ENTRIES // (len(spec.profile.scales) + 3)
    side = max(1, min(math.isqrt(pairs), GRAPH_ENTRIES // (2 * d)))
    rows, columns = strips(0, n, side), strips(0, m, side)
    entries = max(min(n, side) * min(m, side), min(n + m, 2 * side) * d // 4)
    for batch in strips(0, problems, max(1, pairs // entries)):
        for pair in upper_triangle(rows) if half else [(r, c) for r in rows for c in columns]:
            yield batch, *pair


def _kernel_reads(row_side: int, column_side: int, batch: slice, rows: slice, columns: slice) -> list[Part]:
    return [(row_side, (batch, rows)), (column_side, (batch, columns)), (5, (batch,)), (6, (batch,))]


def _needed(derivatives: Derivatives, needs: Sequence[bool], x: Tensor) -> Tensors:
    """Copied, since forward mode refuses outputs that are views."""
    return [part.clone() for part in per_operand(derivatives, needs, x) if part is not None]


def sweep(operands: Operands, spec: Spec) -> Tensor:
    if spec.linear:
        return linear.estimate([(operands, spec)])
    assert operands.y is not None
    factors = coefficients(spec, operands.x.shape[-2], operands.y.shape[-2], operands.weighted)
    precise = spec._replace(precise=True)

    def term(block: int, times: int, diagonal: bool, a: Tensor, b: Tensor, bandwidth: Tensor, *rest: Any) -> Tensors:
        mix, row_weights, column_weights, normalisers = rest
        values = formulas.block(a, b, spec, bandwidth, mix, shifted=True)
        if diagonal and (spec.unbiased or spec.profile.family != Family.POLYNOMIAL):
            values = values.triu(1) + values.tril(-1)
        sums = (values if column_weights is None else values * column_weights[:, None]).sum(2)
        total = (sums if row_weights is None else sums * row_weights).sum(1) * (times * factors[block])
        return [total if normalisers is None else total * normalisers[:, block]]

    def tiles(inputs: Tensors) -> Iterator[Tile]:
        for own, other in ((0, 0), (0, 1), (1, 1)):
            for batch, rows, columns in _cuts(inputs, spec, own, other, own == other) if factors[own + other] else ():
                diagonal = own == other and rows == columns
                weights: list[Part] = [(2 + own, (batch, rows)), (2 + other, (batch, columns)), (4, (batch,))]
                reads = _kernel_reads(own, other, batch, rows, columns) + weights
                yield Tile(partial(term, own + other, 2 - diagonal, diagonal), reads, [(0, (batch,))])

    def fused_pullback(needs: Sequence[bool], inputs: Tensors) -> Tensors:
        _, derivatives = sweep_derivatives(Operands(*inputs[:-1]), precise, needs)
        return _needed(scale(derivatives, inputs[-1]), needs, inputs[0])

    total = TiledSum(
        tiles,
        scalar_zeros,
        lambda inputs: [primitives.sweep(Operands(*inputs), precise).loss],
        fused_pullback,
    )
    (loss,) = total(*formulas.settled(operands, spec))
    return loss.reshape(operands.x.shape[:-2]).to(loss.dtype if spec.precise else compute_dtype(operands.x.dtype))


def row_means(operands: Operands, spec: Spec) -> Tensor:
    """For each row of x, the mean over y of `k - k(0)`, in the sum dtype."""
    assert operands.y is not None
    n, m = operands.x.shape[-2], operands.y.shape[-2]
    across = spec._replace(blocks=(0.0, 1.0, 0.0), precise=True)

    def term(a: Tensor, b: Tensor, bandwidth: Tensor, mix: Tensor | None) -> Tensors:
        return [formulas.block(a, b, spec, bandwidth, mix, shifted=True).sum(2) / m]

    def tiles(inputs: Tensors) -> Iterator[Tile]:
        for cut in _cuts(inputs, spec, 0, 1, False):
            yield Tile(term, _kernel_reads(0, 1, *cut), [(0, cut[:2])])

    def fused(needs: Sequence[bool], inputs: Tensors) -> Tensors:
        """The means and, if x needs it, each one's gradient in its own row."""
        _, rows, sums, _ = primitives.sweep(Operands(*inputs), across._replace(share=(n, 0)), (needs[0], False), True)
        assert sums is not None
        return [sums[..., 1] / m, *([] if rows is None else [rows.mul_(n / 2)])]

    def fused_pullback(needs: Sequence[bool], inputs: Tensors) -> Tensors:
        """The cotangent becomes the row weights of a sweep of the two mirror blocks."""
        largest = inputs[-1].abs().amax(1, keepdim=True)
        weights = inputs[-1] / largest.masked_fill(largest == 0, 1)
        weighted = Operands(*inputs[:-1])._replace(x_weights=weights, normalisers=(largest / 2).expand(-1, 3))
        return _needed(sweep_derivatives(weighted, across, needs)[1], needs, inputs[0])

    total = TiledSum(
        tiles, lambda inputs: [inputs[5].new_zeros(len(inputs[0]), n)], partial(fused, [False]), fused_pullback
    )
    inputs = formulas.settled(operands, spec)
    only_x = not any(tensor is not None and tensor.requires_grad for tensor in inputs[1:])
    return (total.eagerly(inputs, fused) if only_x else total(*inputs)[0]).reshape(operands.x.shape[:-1])


def matrix(operands: Operands, spec: Spec) -> Tensor:
    other = int(operands.y is not None)

    def term(a: Tensor, b: Tensor, bandwidth: Tensor, mix: Tensor | None) -> Tensors:
        return [formulas.block(a, b, spec, bandwidth, mix, shifted=False)]

    def tiles(inputs: Tensors) -> Iterator[Tile]:
        for cut in _cuts(inputs, spec, 0, other, False):
            yield Tile(term, _kernel_reads(0, other, *cut), [(0, cut)])

    def fused_pullback(needs: Sequence[bool], inputs: Tensors) -> Tensors:
        return _needed(matrix_derivatives(Operands(*inputs[:-1]), spec, needs, inputs[-1]), needs, inputs[0])

    total = TiledSum(
        tiles,
        lambda inputs: [inputs[0].new_zeros(*inputs[0].shape[:2], inputs[other].shape[1])],
        lambda inputs: [primitives.matrix(Operands(*inputs), spec)],
        fused_pullback,
    )
    (values,) = total(*formulas.settled(operands, spec))
    return values if operands.x.ndim == 3 else values.squeeze(0)
