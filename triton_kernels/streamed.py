"""Narrow features: rows stay in a program while columns stream past, and nothing quadratic is stored."""

import triton
import triton.language as tl
from torch import Tensor

from . import header
from .dispatch import Dispatcher
from .header import BOOST, TILE, array, integer, real
from .products import add_product, load_terms, pull_of, split
from .radial import FAR, evaluate, off_diagonal
from .tiles import Shape


@triton.jit
def sweep_span(
    problem: tl.tensor,
    side: tl.tensor,
    first: tl.tensor,
    GRADIENT: tl.constexpr,
    FAMILY: tl.constexpr,
    TERMS: tl.constexpr,
    MOMENT: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    high, low = array(problem, header.HIGH, tl.float16), array(problem, header.LOW, tl.float16)
    norms, boosted = array(problem, header.NORMS, tl.float32), array(problem, header.BOOSTED, tl.float32)
    x_rows, rounds = integer(problem, header.TILES) * TILE, integer(problem, header.ROUNDS)
    factor, is_ladder = real(problem, header.PRODUCT_FACTOR), integer(problem, header.IS_LADDER) != 0
    features, span = tl.arange(0, FEATURES), tl.program_id(1)
    first += side * x_rows
    rows = first + tl.arange(0, ROWS)
    own_at = rows[:, None].to(tl.int64) * FEATURES + features[None, :]
    own_high, own_low = load_terms(high, low, own_at, SPLIT)
    own_norms = tl.load(norms + rows)

    slots = (span * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = array(problem, header.SUMS, tl.float64) + 2 * slots
    width = integer(problem, header.WIDTH) // 4 * 4
    x_sums, y_sums = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS,), tl.float64)
    nearest = tl.full((ROWS,), FAR, tl.float32)
    for segment in range(2 * rounds // tl.num_programs(1)):
        other, index = segment % 2, segment // 2 * tl.num_programs(1) + span
        start = other * x_rows + header.round_start(problem, index, rounds, other) * TILE
        stop = other * x_rows + header.round_start(problem, index + 1, rounds, other) * TILE
        stop = tl.where(integer(problem, header.VISITS + 2 * side + other) != 0, stop, start)
        weighted = tl.zeros((ROWS, FEATURES), tl.float32)
        value_sums, fall_sums = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for column in range(start, stop, COLUMNS):
            columns = tl.multiple_of(column, COLUMNS) + tl.arange(0, COLUMNS)
            shift, at = (
                tl.cast(column, tl.int64) * FEATURES,
                tl.arange(0, COLUMNS)[:, None] * FEATURES + features[None, :],
            )
            other_high, other_low = load_terms(high + shift, low + shift, at, SPLIT)
            products = tl.zeros((ROWS, COLUMNS), tl.float32)
            products = add_product(products, own_high, own_low, other_high.T, other_low.T, SPLIT)
            t = products * factor + (own_norms[:, None] + tl.load(norms + columns)[None, :])
            t = off_diagonal(t, column - first, FAR)
            nearest = tl.minimum(nearest, tl.min(t, 1))
            values, falls = evaluate(problem, t, column - first, is_ladder, FAMILY, TERMS, MOMENT)
            weights = tl.load(boosted + columns)[None, :]
            value_sums += tl.sum(values * weights, 1)
            if GRADIENT:
                falls *= weights
                fall_sums += tl.sum(falls, 1)
                falls_high, falls_low = split(falls)
                weighted = add_product(weighted, falls_high, falls_low, other_high, other_low, SPLIT)
        x_sums += tl.where(other == 0, value_sums, 0.0).to(tl.float64)
        y_sums += tl.where(other == 1, value_sums, 0.0).to(tl.float64)

        if GRADIENT and ((segment == 0) | (start < stop)):
            # Read again, past the cache of operands: holding them in this layout too would cost registers.
            again_high = tl.load(high + own_at, cache_modifier=".cg")
            again_low = tl.load(low + own_at, cache_modifier=".cg") if SPLIT else again_high
            pull = pull_of(weighted, fall_sums, again_high, again_low, header.coefficient(problem, side + other), SPLIT)
            pull *= (tl.load(boosted + rows) * real(problem, header.PULL_FACTOR))[:, None]
            pulls = array(problem, header.PULLS, tl.float32) + slots[:, None] * width + features[None, :]
            inside = (features < width)[None, :]
            tl.store(pulls, pull + tl.load(pulls, inside & (segment > 0), 0.0), inside)
            tl.debug_barrier()  # another thread may read this back

    too_close = nearest < tl.load(array(problem, header.LIMITS, tl.float32) + rows)
    tl.store(sums, tl.where(too_close, float("nan"), x_sums / BOOST))
    tl.store(sums + 1, y_sums / BOOST)


@triton.jit(do_not_specialize=["stride"])
def streamed(
    scratch: tl.tensor,
    stride: tl.tensor,
    X_GRADIENT: tl.constexpr,
    Y_GRADIENT: tl.constexpr,
    FAMILY: tl.constexpr,
    TERMS: tl.constexpr,
    MOMENT: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """A program takes ROWS swept rows over one span of columns.

    For each row it makes `sum_j w_j k_ij` for each side, or NaN if a pair is too close, and, where the row gets a
    gradient, the pull `w_i sum_j c w_j fall_ij (z_j - z_i)`.
    """
    problem = header.own_problem(scratch, stride)
    first, x_swept = tl.program_id(0) * ROWS, integer(problem, header.SWEPT_TILES) * TILE
    side = (first >= x_swept).to(tl.int32)
    first -= side * x_swept
    if X_GRADIENT == Y_GRADIENT or side == 0:
        sweep_span(problem, side, first, X_GRADIENT, FAMILY, TERMS, MOMENT, SPLIT, ROWS, COLUMNS, FEATURES)
    else:
        sweep_span(problem, side, first, Y_GRADIENT, FAMILY, TERMS, MOMENT, SPLIT, ROWS, COLUMNS, FEATURES)


def launch(
    shape: Shape, dispatch: Dispatcher, spans: int, scratch: Tensor, stride: int, problems: int, matrix: None
) -> None:
    tile = shape.tile("streamed")
    grid = (sum(shape.swept_tiles) * TILE.value // tile.rows, spans, problems)
    constants = (*shape.gradient, *shape.kernel, shape.split, tile.rows, tile.columns, shape.operand_width)
    dispatch(streamed, grid, tile, scratch, stride, *constants)
