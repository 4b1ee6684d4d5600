"""Sums of a product of kernels, one for each layer of features. LMMD, JMMD and the linear estimator rest on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .autograd import any_order, formulas, functions
from .autograd.tiled import Part, Tensors, Tile, TiledSum
from .kernels import Kernel
from .problem import Operands, Spec, compute_dtype, pool, strips, sum_dtype, upper_triangle
from .profiles import origin

Layer = tuple[Tensor, Tensor, Kernel]  # x, y and their kernel
CPU_SIDE, ACCELERATOR_SIDE = 1024, 2048
FACTOR_ENTRIES = 1 << 21  # of a tile's rows of `left`
LINEAR_ENTRIES = 1 << 20  # rows times features and terms in one tile of the linear estimator


class Weighting(NamedTuple):
    """`P = left @ right.T`, made a tile at a time, since whole factors may be larger than the samples."""

    factors: Callable[..., tuple[Tensor, Tensor]]  # from row indices and the tables to those rows of left and right
    tables: tuple[Tensor, ...]
    rank: int


def _flatten(bound: Sequence[tuple[Operands, Spec]]) -> list[Any]:
    """Four tensors for each layer, with a batch axis: x, y, the settled bandwidth and the mix."""
    return [
        part
        for operands, spec in bound
        for ready in [any_order.settled(operands, spec)]
        for part in ready[:2] + ready[5:]
    ]


def quadratic_form(layers: Sequence[Layer], weighting: Weighting, skip_diagonal: bool) -> Tensor:
    """`sum over i, j of P_ij * product of the layers' kernels`, over the pooled rows.

    `P` is symmetric and constant, and the entries that count sum to 0.
    """
    bound = [kernel.bind(Operands(pool(x, y, compute_dtype(x.dtype)), None)) for x, y, kernel in layers]
    specs = [spec for _, spec in bound]
    level = math.prod([origin(spec.profile)[0] * sum(spec.profile.amplitudes) for spec in specs])

    def contract(blocks: list[Tensor], left: Tensor, right: Tensor, diagonal: bool) -> Tensor:
        values = (math.prod(blocks[1:], start=blocks[0]) - level).to(left.dtype)  # so that equal rows give exactly 0
        total = (values @ right * left).sum((-2, -1))
        if diagonal and skip_diagonal:
            return total - (values.diagonal(0, -2, -1) * (left * right).sum(-1)).sum(-1)
        return total if diagonal else 2 * total

    index = torch.arange(bound[0][0].x.shape[0], device=layers[0][0].device)
    side = max(1, min(CPU_SIDE if index.is_cpu else ACCELERATOR_SIDE, FACTOR_ENTRIES // weighting.rank))
    if index.shape[0] <= side:
        return contract(
            [functions.matrix(*layer) for layer in bound], *weighting.factors(index, *weighting.tables), True
        )
    count = 4 * len(layers)

    def term(diagonal: bool, rows: Tensor, columns: Tensor, *rest: Any) -> Tensors:
        tables, parts = [table[0] for table in rest[count:]], [rest[k : k + 4] for k in range(0, count, 4)]
        tiles = [Operands(a, None if diagonal else b, bandwidth=width, mix=mix) for a, b, width, mix in parts]
        left, right = weighting.factors(rows[0], *tables)[0], weighting.factors(columns[0], *tables)[1]
        return [contract([functions.matrix(*pair) for pair in zip(tiles, specs, strict=True)], left, right, diagonal)]

    def tiles(inputs: Tensors) -> Iterator[Tile]:
        for batch in strips(0, len(inputs[0]), 1):
            for rows, columns in upper_triangle(strips(0, inputs[0].shape[1], side)):
                reads: list[Part] = [(0, (batch, rows)), (0, (batch, columns))]
                for k in range(1, 1 + count, 4):
                    reads += [(k, (batch, rows)), (k, (batch, columns)), (k + 2, (batch,)), (k + 3, (batch,))]
                reads += [(k, (batch,)) for k in range(1 + count, len(inputs))]
                yield Tile(partial(term, rows == columns), reads, [(0, (batch,))])

    return TiledSum(tiles, _scalar).eagerly(
        [index[None], *_flatten(bound), *[table[None] for table in weighting.tables]]
    )[0]


def linear_estimate(layers: Sequence[Layer]) -> Tensor:
    """The mean over `j = i + 1 mod n` of `k(x_i, x_j) + k(y_i, y_j) - k(x_i, y_j) - k(y_i, x_j)`."""
    n = layers[0][0].shape[-2]
    if any(kernel.rule == "median" for *_, kernel in layers):
        checks.pooled_rows(2 * n, "for the median rule, x and y")
    bound = [kernel.bind(Operands(x, y)) for x, y, kernel in layers]
    specs, inputs = [spec for _, spec in bound], _flatten(bound)

    def term(*tensors: Any) -> Tensors:
        factors = []
        for k, spec in enumerate(specs):
            x, y, next_x, next_y, bandwidth, mix = tensors[6 * k : 6 * k + 6]
            pairs = ((x, next_x), (y, next_y), (x, next_y), (y, next_x))
            factors.append(formulas.paired(pairs, spec, bandwidth, mix))
        xx, yy, xy, yx = math.prod(factors[1:], start=factors[0]).unbind(-1)
        return [(xx - xy + (yy - yx)).sum(1) / n]

    def tiles(inputs: Tensors) -> Iterator[Tile]:
        longest = max(1, LINEAR_ENTRIES // width)
        cuts = [(rows, slice(rows.start + 1, rows.stop + 1)) for rows in strips(0, n - 1, longest)]
        for batch in strips(0, len(inputs[0]), max(1, longest // n)):
            for rows, following in [*cuts, (slice(n - 1, n), slice(0, 1))]:
                reads: list[Part] = []
                for k in range(0, len(inputs), 4):
                    reads += [(k + side, (batch, part)) for part in (rows, following) for side in (0, 1)]
                    reads += [(k + 2, (batch,)), (k + 3, (batch,))]
                yield Tile(term, reads, [(0, (batch,))])

    width = sum(operands.x.shape[-1] + 4 * len(spec.profile.scales) for operands, spec in bound)
    if inputs[0].shape[0] * n * width <= LINEAR_ENTRIES:
        parts = [inputs[k : k + 4] for k in range(0, len(inputs), 4)]
        (loss,) = term(*[t for x, y, *rest in parts for t in (x, y, x.roll(-1, 1), y.roll(-1, 1), *rest)])
    else:
        loss = TiledSum(tiles, _scalar).eagerly(inputs)
    return loss.reshape(layers[0][0].shape[:-2])


def _scalar(inputs: Tensors) -> list[Tensor]:
    return [torch.zeros(len(inputs[0]), dtype=sum_dtype(inputs[0].device), device=inputs[0].device)]
