"""Reads a problem's scratch memory, which the CUDA kernels lay out and fill. `csrc/header.cuh` is the twin of this.

Sizes and offsets come from the header and not from arguments, so a launch is cheap and no size recompiles a kernel.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(128)
ALIGNMENT = tl.constexpr(256)
BOOST = tl.constexpr(512.0)

# The index of each field, in words of four bytes. Those of two are indexed by side, and VISITS by 2 * row + column.
HIGH, LOW, NORMS, LIMITS, BOOSTED, SUMS, PULLS, WORKSPACE = map(tl.constexpr, range(6, 14))
TILES, SWEPT_TILES, VISITS, GRADIENT = map(tl.constexpr, (14, 16, 18, 22))
WIDTH, OPERAND_WIDTH, ROUNDS, IS_LADDER, PRODUCT_FACTOR, PULL_FACTOR, ALPHA, HEIGHT = map(tl.constexpr, range(24, 32))
RATIO, AMPLITUDE, STEEPNESS, SIZE = map(tl.constexpr, (32, 96, 160, 224))


@triton.jit
def own_problem(scratch: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The third axis of every grid is the batch. `stride` is in units of ALIGNMENT."""
    return scratch + tl.program_id(2).to(tl.int64) * stride * ALIGNMENT


@triton.jit
def integer(problem: tl.tensor, field: tl.tensor) -> tl.tensor:
    return tl.load(problem.to(tl.pointer_type(tl.int32)) + field)


@triton.jit
def real(problem: tl.tensor, field: tl.tensor) -> tl.tensor:
    return tl.load(problem.to(tl.pointer_type(tl.float32)) + field)


@triton.jit
def coefficient(problem: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(problem.to(tl.pointer_type(tl.float64)) + block)


@triton.jit
def array(problem: tl.tensor, field: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    start = (problem + integer(problem, field).to(tl.int64) * ALIGNMENT).to(tl.pointer_type(dtype))
    return tl.multiple_of(start, 16)


@triton.jit
def round_start(problem: tl.tensor, index: tl.tensor, rounds: tl.tensor, side: tl.tensor) -> tl.tensor:
    """The first tile, within its side, of one of `rounds` near-equal shares."""
    return index * integer(problem, TILES + side) // rounds
