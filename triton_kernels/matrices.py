"""Square tiles of distances for any count of features, and the kernel matrix that is made of them."""

import triton
import triton.language as tl
from torch import Tensor

from . import header
from .dispatch import Dispatcher
from .header import TILE, array, integer, real
from .products import add_product, load_terms
from .radial import FAR, evaluate, off_diagonal
from .tiles import Shape

DEPTH = tl.constexpr(64)  # the operands' width is a multiple of this


@triton.jit
def distances(
    problem: tl.tensor, first_row: tl.tensor, first_column: tl.tensor, SPLIT: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`t` for one tile of packed rows and columns, and which rows and which columns may have a pair too close."""
    high, low = array(problem, header.HIGH, tl.float16), array(problem, header.LOW, tl.float16)
    width, within = integer(problem, header.OPERAND_WIDTH) // DEPTH * DEPTH, tl.arange(0, TILE)
    at = within[:, None] * width + tl.arange(0, STEP)[None, :]
    row_shift, column_shift = first_row.to(tl.int64) * width, first_column.to(tl.int64) * width
    products = tl.zeros((TILE, TILE), tl.float32)
    for feature in range(0, width, STEP):
        a_high, a_low = load_terms(high + row_shift + feature, low + row_shift + feature, at, SPLIT)
        b_high, b_low = load_terms(high + column_shift + feature, low + column_shift + feature, at, SPLIT)
        products = add_product(products, a_high, a_low, b_high.T, b_low.T, SPLIT)

    rows, columns = first_row + within, first_column + within
    norms, limits = array(problem, header.NORMS, tl.float32), array(problem, header.LIMITS, tl.float32)
    t = products * real(problem, header.PRODUCT_FACTOR) + (
        tl.load(norms + rows)[:, None] + tl.load(norms + columns)[None, :]
    )
    t = off_diagonal(t, first_column - first_row, FAR)
    too_close = tl.min(t, 1) < tl.load(limits + rows)
    # Marking all columns for one row spares a reduction across the warps, and the repair takes whole strips anyway.
    return t, too_close, (tl.max(too_close.to(tl.int32)) != 0) | (tl.load(limits + columns) > FAR)


@triton.jit
def entries(
    problem: tl.tensor,
    matrix: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Their addresses, and whether they are inside the matrix. With no y, that is of x with itself."""
    n, m = integer(problem, header.SIZE), integer(problem, header.SIZE + 1)
    addresses = matrix + rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
    return addresses, (rows < n) & (columns < tl.where(m > 0, m, n))


@triton.jit(do_not_specialize=["stride", "batch_stride", "row_stride"])
def make_matrix(
    scratch: tl.tensor,
    stride: tl.tensor,
    matrix: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    FAMILY: tl.constexpr,
    TERMS: tl.constexpr,
    MOMENT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program writes one tile of `k`; for x with itself, one of the upper triangle and its mirror image.

    A tile on the diagonal or with a pair too close is filled with NaN, which leaves it to `csrc/matrix.cu`.
    """
    problem = header.own_problem(scratch, stride)
    x_tiles, y_tiles = integer(problem, header.TILES), integer(problem, header.TILES + 1)
    across = tl.where(y_tiles > 0, y_tiles, x_tiles)
    first, start = tl.program_id(0) // across * TILE, tl.program_id(0) % across * TILE
    packed = start + tl.where(y_tiles > 0, x_tiles * TILE, 0)
    if packed < first:
        return

    t, _, suspect = distances(problem, first, packed, True, STEP)
    is_exact = (packed == first) | (tl.max(suspect.to(tl.int32)) != 0)
    values, _falls = evaluate(
        problem, t, packed - first, integer(problem, header.IS_LADDER) != 0, FAMILY, TERMS, MOMENT
    )
    values *= tl.where(is_exact, float("nan"), real(problem, header.HEIGHT))
    matrix += tl.program_id(2).to(tl.int64) * batch_stride
    rows, columns = first + tl.arange(0, TILE)[:, None], start + tl.arange(0, TILE)[None, :]
    direct, inside = entries(problem, matrix, row_stride, 1, rows, columns)
    tl.store(direct, values, inside)
    if (y_tiles == 0) & (packed != first):
        mirror, inside = entries(problem, matrix, row_stride, 1, columns, rows)
        tl.store(mirror, values, inside)


def launch(
    shape: Shape, dispatch: Dispatcher, spans: int, scratch: Tensor, stride: int, problems: int, matrix: Tensor
) -> None:
    (x_tiles, y_tiles), tile = shape.tiles, shape.tile("make_falls")
    grid, strides = (x_tiles * (y_tiles or x_tiles), 1, problems), (0, *matrix.stride())[-3:-1]
    dispatch(make_matrix, grid, tile, scratch, stride, matrix, *strides, *shape.kernel, tile.step)
