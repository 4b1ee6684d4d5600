"""Sums of a product of kernels, one for each layer of features. LMMD, JMMD and the linear estimator rest on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks
from .autograd import formulas, functions, linear
from .autograd.tiled import Part, Tensors, Tile, TiledSum, scalar_zeros
from .kernels import Kernel
from .problem import Operands, compute_dtype, pool, strips, upper_triangle
from .profiles import origin

Layer = tuple[Tensor, Tensor, Kernel]  # x, y and their kernel
CPU_SIDE, ACCELERATOR_SIDE = 1024, 2048
FACTOR_ENTRIES = 1 << 21  # of a tile's rows of `left`


class Weighting(NamedTuple):
    """`P = left @ right.T`, made a tile at a time, since whole factors may be larger than the samples."""

    factors: Callable[..., tuple[Tensor, Tensor]]  # from row indices and the tables to those rows of left and right
    tables: tuple[Tensor, ...]
    rank: int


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

    return TiledSum(tiles, scalar_zeros).eagerly(
        [index[None], *formulas.flatten(bound), *[table[None] for table in weighting.tables]]
    )[0]


def linear_estimate(layers: Sequence[Layer]) -> Tensor:
    """The linear estimator under the product of the layers' kernels."""
    if any(kernel.rule == "median" for *_, kernel in layers):
        checks.pooled_rows(2 * layers[0][0].shape[-2], "for the median rule, x and y")
    bound = [kernel.bind(Operands(x, y)) for x, y, kernel in layers]
    return functions.linear_sweep(*bound[0]) if len(bound) == 1 else linear.estimate(bound)
