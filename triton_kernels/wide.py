"""Wide features: each unordered pair of panels once, with its falls passed through a workspace of fixed size.

A *panel* is a like share of x's tiles and of y's, so that running sums stay as small as their result. The workspace
holds, in this order: for each way (rows, then columns) and each tile, the tile's sums of values and of falls along
every row of the panel; then the high and the low terms of the weighted falls; then, in a pullback, each tile's unit.
Nothing is added by atomics.
"""

from math import ceil

import triton
import triton.language as tl
from torch import Tensor

from . import header
from .dispatch import Dispatcher
from .header import BOOST, TILE, array, integer, real
from .matrices import DEPTH, distances, entries
from .products import add_product, load_terms, pull_of, split, split_product
from .radial import evaluate
from .tiles import Shape

PANEL_TILES = 64
LARGEST_TERM = tl.constexpr(2.0**14)
_SIZES = ["stride", "row_panel", "column_panel", "panels", "capacity"]


@triton.jit
def panel_share(
    problem: tl.tensor, panel: tl.tensor, panels: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first of a side's tiles that a panel holds, and their count."""
    start = header.round_start(problem, panel, panels, side)
    return start, header.round_start(problem, panel + 1, panels, side) - start


@triton.jit
def locate(
    problem: tl.tensor, panel: tl.tensor, panels: tl.tensor, slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The side of a panel's tile, its index within the side (-1 if the slot is empty), and its first packed row."""
    _, x_count = panel_share(problem, panel, panels, 0)
    side = (slot >= x_count).to(tl.int32)
    start, count = panel_share(problem, panel, panels, side)
    tile = start + slot - side * x_count
    return side, tl.where(tile < start + count, tile, -1), (tile + side * integer(problem, header.TILES)) * TILE


@triton.jit
def visits(problem: tl.tensor, side: tl.tensor, tile: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Whether a tile's rows are swept against a side."""
    is_swept = (tile >= 0) & (tile < integer(problem, header.SWEPT_TILES + side))
    return is_swept & (integer(problem, header.VISITS + 2 * side + other) != 0)


@triton.jit
def workspace(problem: tl.tensor, capacity: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    length = capacity * TILE
    high = array(problem, header.WORKSPACE, tl.float16) + 8 * capacity * length
    return array(problem, header.WORKSPACE, tl.float32), high, high + length * length


@triton.jit
def tile_units(problem: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """What each tile of a pullback's falls is to be multiplied by."""
    length = capacity * TILE
    return array(problem, header.WORKSPACE, tl.float32) + (4 * capacity + length) * length


@triton.jit(do_not_specialize=[*_SIZES, "batch_stride", "row_stride"])
def make_falls(
    scratch: tl.tensor,
    stride: tl.tensor,
    row_panel: tl.tensor,
    column_panel: tl.tensor,
    panels: tl.tensor,
    capacity: tl.tensor,
    GRADIENT: tl.constexpr,
    FAMILY: tl.constexpr,
    TERMS: tl.constexpr,
    MOMENT: tl.constexpr,
    SPLIT: tl.constexpr,
    STEP: tl.constexpr,
    cotangent: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
) -> None:
    """A program takes one pair of tiles: it stores `w_i w_j fall_ij`, and the sums of that and of `w k` both ways.

    Within one panel only the upper triangle is made. A pair that is too close turns its row's and column's sums to NaN.
    A pullback gives a `cotangent`, whose entries take the place of `w_i w_j`.
    """
    problem = header.own_problem(scratch, stride)
    row_slot, column_slot, length = tl.program_id(1), tl.program_id(0), capacity * TILE
    row_side, row_tile, first_row = locate(problem, row_panel, panels, row_slot)
    column_side, column_tile, first_column = locate(problem, column_panel, panels, column_slot)
    is_needed = visits(problem, row_side, row_tile, column_side) | visits(problem, column_side, column_tile, row_side)
    if (row_tile < 0) | (column_tile < 0) | ~is_needed | ((row_panel == column_panel) & (column_slot < row_slot)):
        return

    within, gap = tl.arange(0, TILE), first_column - first_row
    rows, columns = first_row + within, first_column + within
    t, too_close, suspect = distances(problem, first_row, first_column, SPLIT, STEP)
    row_marks, column_marks = tl.where(too_close, float("nan"), 0.0), tl.where(suspect, float("nan"), 0.0)
    values, falls = evaluate(problem, t, gap, integer(problem, header.IS_LADDER) != 0, FAMILY, TERMS, MOMENT)

    sums, falls_high, falls_low = workspace(problem, capacity)
    way = (row_panel != column_panel).to(tl.int32)
    row_sums = sums + 2 * column_slot * length + row_slot * TILE + within
    column_sums = sums + 2 * (way * capacity + row_slot) * length + column_slot * TILE + within
    boosted = array(problem, header.BOOSTED, tl.float32)
    row_weights, column_weights = tl.load(boosted + rows)[:, None], tl.load(boosted + columns)[None, :]
    if cotangent is None:
        row_marks += tl.sum(values * column_weights, 1)
        column_marks += tl.sum(values * row_weights, 0)
    else:  # one wrong fall would spoil the unit of the whole tile
        row_marks = tl.where(tl.max(suspect.to(tl.int32)) != 0, float("nan"), row_marks)
    tl.store(row_sums, row_marks)
    tl.store(column_sums, column_marks, columns != rows)
    if GRADIENT:
        if cotangent is None:
            falls = falls * column_weights * (row_weights / BOOST)
        else:
            own, other = row_tile * TILE + within[:, None], column_tile * TILE + within[None, :]
            matrix = cotangent + tl.program_id(2).to(tl.int64) * batch_stride
            # The packed rows of y lie past the matrix's last row, so only a square matrix counts both ways.
            direct, has_direct = entries(problem, matrix, row_stride, column_stride, rows[:, None], other)
            mirror, has_mirror = entries(problem, matrix, row_stride, column_stride, columns[None, :], own)
            falls *= BOOST * (tl.load(direct, has_direct, 0.0) + tl.load(mirror, has_mirror, 0.0))
        tl.store(row_sums + length, tl.sum(falls, 1))
        tl.store(column_sums + length, tl.sum(falls, 0), columns != rows)
        if cotangent is not None:  # it has any range, so each tile is scaled to fill that of float16
            unit = tl.maximum(tl.max(tl.abs(falls)), 1e-30) / LARGEST_TERM
            tl.store(tile_units(problem, capacity) + row_slot * capacity + column_slot, unit)
            falls *= 1 / unit
        corner, place = (row_slot * length + column_slot) * TILE, within[:, None] * length + within[None, :]
        term_high, term_low = split(falls)
        tl.store(falls_high + corner + place, term_high)
        if SPLIT:
            tl.store(falls_low + corner + place, term_low)


@triton.jit
def add_columns(
    problem: tl.tensor,
    weighted: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    packed: tl.tensor,
    features: tl.tensor,
    capacity: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SCALED: tl.constexpr,
    SPLIT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Adds `falls @ z` over the slots from `start` to `stop`. The packed tile of a slot is `packed` more."""
    _, falls_high, falls_low = workspace(problem, capacity)
    high, low = array(problem, header.HIGH, tl.float16), array(problem, header.LOW, tl.float16)
    width, length = integer(problem, header.OPERAND_WIDTH) // DEPTH * DEPTH, capacity * TILE
    rows, steps = slot * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    at, inside = steps[:, None] * width + features[None, :], (features < width)[None, :]
    for column in range(start * TILE, stop * TILE, STEP):
        columns = tl.multiple_of(column, STEP) + steps
        place = columns[None, :] * length + rows[:, None] if TRANSPOSED else rows[:, None] * length + columns[None, :]
        a_high, a_low = load_terms(falls_high, falls_low, place, SPLIT)
        shift = (packed * TILE + column).to(tl.int64) * width
        b_high = tl.load(high + shift + at, inside, 0.0)
        b_low = tl.load(low + shift + at, inside, 0.0) if SPLIT else b_high
        if SCALED:
            tile = column // TILE * capacity + slot if TRANSPOSED else slot * capacity + column // TILE
            weighted += tl.load(tile_units(problem, capacity) + tile) * split_product(a_high, a_low, b_high, b_low)
        else:
            weighted = add_product(weighted, a_high, a_low, b_high, b_low, SPLIT)
    return weighted


@triton.jit(do_not_specialize=_SIZES)
def contract(
    scratch: tl.tensor,
    stride: tl.tensor,
    row_panel: tl.tensor,
    column_panel: tl.tensor,
    panels: tl.tensor,
    capacity: tl.tensor,
    GRADIENT: tl.constexpr,
    SCALED: tl.constexpr,
    SPLIT: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes FEATURES features of one tile of either panel, and adds the other panel to its rows' results.

    The pulls gain `c sum_j falls_ij (z_j - z_i)`. The programs of the first features also add the sums of values.
    """
    problem = header.own_problem(scratch, stride)
    way, slot, length = tl.program_id(1) // capacity, tl.program_id(1) % capacity, capacity * TILE
    own_panel, other_panel = tl.where(way == 0, row_panel, column_panel), tl.where(way == 0, column_panel, row_panel)
    side, tile, first = locate(problem, own_panel, panels, slot)
    within, features = tl.arange(0, TILE), tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)
    results = ((tile + side * integer(problem, header.SWEPT_TILES)) * TILE + within).to(tl.int64)
    tile_sums, _high, _low = workspace(problem, capacity)
    tile_sums += 2 * way * capacity * length + slot * TILE + within
    _, x_count = panel_share(problem, other_panel, panels, 0)
    # The falls of the slots before this one lie in the workspace as columns, and the others as rows.
    turn = tl.where(row_panel == column_panel, slot, way * capacity)

    for other in range(2):
        if visits(problem, side, tile, other):
            first_tile, count = panel_share(problem, other_panel, panels, other)
            start = other * x_count
            stop = start + count
            if tl.program_id(0) == 0:
                sums = array(problem, header.SUMS, tl.float64) + 2 * results + other
                value_sums = tl.load(sums)
                for part in range(start, stop):
                    value_sums += tl.load(tile_sums + 2 * part * length).to(tl.float64) / BOOST
                tl.debug_barrier()  # several warps read each sum, and one writes it
                tl.store(sums, value_sums)
            if GRADIENT and integer(problem, header.GRADIENT + side) != 0:
                packed = first_tile + other * integer(problem, header.TILES) - start
                middle = tl.minimum(tl.maximum(turn, start), stop)
                weighted = tl.zeros((TILE, FEATURES), tl.float32)
                weighted = add_columns(
                    problem, weighted, slot, start, middle, packed, features, capacity, True, SCALED, SPLIT, STEP
                )
                weighted = add_columns(
                    problem, weighted, slot, middle, stop, packed, features, capacity, False, SCALED, SPLIT, STEP
                )
                fall_sums = tl.zeros((TILE,), tl.float64)
                for part in range(start, stop):
                    fall_sums += tl.load(tile_sums + (2 * part + 1) * length).to(tl.float64)

                width = integer(problem, header.WIDTH) // 4 * 4
                inside = (features < width)[None, :]
                at = (first + within)[:, None].to(tl.int64) * (integer(problem, header.OPERAND_WIDTH) // DEPTH * DEPTH)
                at += features[None, :]
                own_high = tl.load(array(problem, header.HIGH, tl.float16) + at, inside, 0.0)
                own_low = tl.load(array(problem, header.LOW, tl.float16) + at, inside, 0.0) if SPLIT else own_high
                coefficient = header.coefficient(problem, side + other)
                pull = pull_of(weighted, fall_sums.to(tl.float32), own_high, own_low, coefficient, SPLIT)
                pulls = array(problem, header.PULLS, tl.float32) + results[:, None] * width + features[None, :]
                tl.store(pulls, tl.load(pulls, inside) + pull * (real(problem, header.PULL_FACTOR) * BOOST), inside)
                tl.debug_barrier()  # another thread may read this back


def _panels(shape: Shape) -> tuple[int, int]:
    """The count of panels, and the most tiles that one holds."""
    (x_tiles, y_tiles), panels = shape.tiles, ceil(sum(shape.tiles) / PANEL_TILES)
    while (capacity := ceil(x_tiles / panels) + ceil(y_tiles / panels)) > PANEL_TILES:
        panels += 1
    return panels, capacity


def workspace_bytes(shape: Shape) -> int:
    capacity = _panels(shape)[1]
    length = capacity * TILE.value
    return 16 * capacity * length + 2 * length * length * any(shape.gradient) * (1 + shape.split) + 4 * capacity**2


def launch(
    shape: Shape, dispatch: Dispatcher, spans: int, scratch: Tensor, stride: int, problems: int, matrix: Tensor | None
) -> None:
    (panels, capacity), gradient = _panels(shape), any(shape.gradient)
    (x_tiles, y_tiles), (x_swept, y_swept) = shape.tiles, shape.swept_tiles
    first, second = shape.tile("make_falls"), shape.tile("contract")
    chunks = ceil(shape.operand_width / second.columns) if gradient else 1
    cotangent = (None,) * 4 if matrix is None else (matrix, *(0, *matrix.stride())[-3:])
    for row_panel in range(panels):
        # The swept rows lead their sides, so once a panel has none, no later one has.
        if row_panel * x_tiles // panels >= x_swept and row_panel * y_tiles // panels >= y_swept:
            return
        for column_panel in range(row_panel, panels):
            common = (scratch, stride, row_panel, column_panel, panels, capacity, gradient)
            grid = (capacity, capacity, problems)
            dispatch(make_falls, grid, first, *common, *shape.kernel, shape.split, first.step, *cotangent)
            grid = (chunks, capacity * (1 + (row_panel != column_panel)), problems)
            dispatch(contract, grid, second, *common, matrix is not None, shape.split, second.columns, second.step)
