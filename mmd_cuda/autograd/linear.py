"""The linear estimator as a tiled sum of formulas: for tracing, higher derivatives, polynomials and products."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..problem import Operands, Spec, compute_dtype, strips
from . import formulas
from .tiled import Part, Tensors, Tile, TiledSum, scalar_zeros

ENTRIES = 1 << 20  # rows times features and terms in one tile


def estimate(layers: Sequence[tuple[Operands, Spec]]) -> Tensor:
    """The mean over `j = i + 1 mod n` of `k(x_i, x_j) + k(y_i, y_j) - k(x_i, y_j) - k(y_i, x_j)`."""
    first, specs, inputs = layers[0][0].x, [spec for _, spec in layers], formulas.flatten(layers)
    n = first.shape[-2]

    def term(*tensors: Any) -> Tensors:
        factors = []
        for k, spec in enumerate(specs):
            x, y, next_x, next_y, bandwidth, mix = tensors[6 * k : 6 * k + 6]
            pairs = ((x, next_x), (y, next_y), (x, next_y), (y, next_x))
            factors.append(formulas.paired(pairs, spec, bandwidth, mix))
        xx, yy, xy, yx = math.prod(factors[1:], start=factors[0]).unbind(-1)
        return [(xx - xy + (yy - yx)).sum(1) / n]

    def tiles(inputs: Tensors) -> Iterator[Tile]:
        longest = max(1, ENTRIES // width)
        cuts = [(rows, slice(rows.start + 1, rows.stop + 1)) for rows in strips(0, n - 1, longest)]
        for batch in strips(0, len(inputs[0]), max(1, longest // n)):
            for rows, following in [*cuts, (slice(n - 1, n), slice(0, 1))]:
                reads: list[Part] = []
                for k in range(0, len(inputs), 4):
                    reads += [(k + side, (batch, part)) for part in (rows, following) for side in (0, 1)]
                    reads += [(k + 2, (batch,)), (k + 3, (batch,))]
                yield Tile(term, reads, [(0, (batch,))])

    width = sum(operands.x.shape[-1] + 4 * len(spec.profile.scales) for operands, spec in layers)
    if inputs[0].shape[0] * n * width <= ENTRIES:
        parts = [inputs[k : k + 4] for k in range(0, len(inputs), 4)]
        (loss,) = term(*[t for x, y, *rest in parts for t in (x, y, x.roll(-1, 1), y.roll(-1, 1), *rest)])
    else:
        loss = TiledSum(tiles, scalar_zeros).eagerly(inputs)
    return loss.reshape(first.shape[:-2]).to(compute_dtype(first.dtype))
