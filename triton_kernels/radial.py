"""The kernel functions in Triton. `mmd_cuda/profiles.py` and `csrc/radial.cuh` are their twins.

`t` is a squared distance over the widest width, times log2(e) for a Gaussian. A *fall* is minus the derivative.
"""

import triton
import triton.language as tl

from ..profiles import Family
from .header import ALPHA, AMPLITUDE, RATIO, STEEPNESS, real

LADDER = tl.constexpr(-1)  # Gaussians that are the ladder unless the bandwidth is so small that epsilon matters
GAUSSIAN = tl.constexpr(int(Family.GAUSSIAN))
LAPLACE = tl.constexpr(int(Family.LAPLACE))
MATERN_3_2 = tl.constexpr(int(Family.MATERN_3_2))
MATERN_5_2 = tl.constexpr(int(Family.MATERN_5_2))
RATIONAL_QUADRATIC = tl.constexpr(int(Family.RATIONAL_QUADRATIC))
POLYNOMIAL = tl.constexpr(int(Family.POLYNOMIAL))  # `t` is its base and TERMS its degree; it has no falls
MINUS_LOG2_E = tl.constexpr(-1.4426950408889634)
FAR = tl.constexpr(1e30)  # stands in on the diagonal, which counts in no sum and is no close pair
UNROLLED_TERMS = tl.constexpr(8)  # a loop over terms would keep the loop around it from being pipelined


@triton.jit
def radial(t: tl.tensor, alpha: tl.tensor, FAMILY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One term's f(t) and fall."""
    if FAMILY == GAUSSIAN:
        value = tl.exp2(-t)
        fall = value
    elif FAMILY == LAPLACE:
        inverse = tl.rsqrt(t)
        value = tl.exp2(t * inverse * MINUS_LOG2_E)
        fall = 0.5 * value * inverse
    elif FAMILY == MATERN_3_2:
        root = tl.sqrt(3 * t)
        tail = tl.exp2(root * MINUS_LOG2_E)
        value = tail + root * tail
        fall = 1.5 * tail
    elif FAMILY == MATERN_5_2:
        root = tl.sqrt(5 * t)
        tail = tl.exp2(root * MINUS_LOG2_E)
        linear = tail + root * tail
        value = linear + (5 / 3) * t * tail
        fall = (5 / 6) * linear
    elif FAMILY == RATIONAL_QUADRATIC:
        base = 1 + t
        value = tl.rsqrt(base)
        inverse = value * value
        if alpha == 1:
            value = inverse
        elif alpha != 0.5:  # the second term restores what 1 + t rounded away
            value = tl.exp2(alpha * MINUS_LOG2_E * (tl.log(base) + (t - (base - 1)) * inverse))
        fall = alpha * value * inverse
    else:
        inverse = tl.rsqrt(t)
        value = -t * inverse
        fall = 0.5 * inverse
    return value, fall


@triton.jit
def ladder(t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Five Gaussians at ratio 2. Squaring doubles an error, so p^4 gets its own exponential."""
    p1 = tl.exp2(-t)
    p4 = tl.exp2(-4 * t)
    p8 = p4 * p4
    wide, narrow = tl.fma(p1, p1, p1), tl.fma(p8, p8, p8)
    return wide + (p4 + narrow), tl.fma(p1, p1, wide) + 4 * p4 + 8 * tl.fma(p8, p8, narrow)


@triton.jit
def add_term(
    problem: tl.tensor,
    t: tl.tensor,
    term: tl.tensor,
    values: tl.tensor,
    falls: tl.tensor,
    FAMILY: tl.constexpr,
    MOMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    t *= real(problem, RATIO + term)
    value, fall = radial(t, real(problem, ALPHA), FAMILY)
    if MOMENT:
        value = t * fall
    return values + real(problem, AMPLITUDE + term) * value, falls + real(problem, STEEPNESS + term) * fall


@triton.jit
def add_terms(
    problem: tl.tensor, t: tl.tensor, FAMILY: tl.constexpr, TERMS: tl.constexpr, MOMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FAMILY != GAUSSIAN:
        t = tl.maximum(t, 1e-30)
    values = tl.zeros_like(t)
    falls = tl.zeros_like(t)
    if TERMS <= UNROLLED_TERMS:
        for term in tl.static_range(TERMS):
            values, falls = add_term(problem, t, term, values, falls, FAMILY, MOMENT)
    else:
        for term in range(TERMS):
            values, falls = add_term(problem, t, term, values, falls, FAMILY, MOMENT)
    return values, falls


@triton.jit
def off_diagonal(tile: tl.tensor, gap: tl.tensor, filler: tl.constexpr) -> tl.tensor:
    """`filler` where the row is the column. `gap` is the tile's first column less its first row."""
    if (gap < tile.shape[0]) & (gap > -tile.shape[1]):
        rows = tl.arange(0, tile.shape[0])[:, None]
        tile = tl.where(rows - tl.arange(0, tile.shape[1])[None, :] == gap, filler, tile)
    return tile


@triton.jit
def evaluate(
    problem: tl.tensor,
    t: tl.tensor,
    gap: tl.tensor,
    is_ladder: tl.tensor,
    FAMILY: tl.constexpr,
    TERMS: tl.constexpr,
    MOMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Values and falls, 0 on the diagonal, where `t` is FAR. FAMILY, TERMS and MOMENT are those of the `Profile`."""
    if FAMILY == LADDER:
        if is_ladder:
            values, falls = ladder(t)
        else:
            values, falls = add_terms(problem, t, GAUSSIAN, TERMS, MOMENT)
    elif FAMILY == POLYNOMIAL:
        values, falls = t, tl.zeros_like(t)
        for _ in tl.static_range(TERMS - 1):
            values *= t
    else:
        values, falls = add_terms(problem, t, FAMILY, TERMS, MOMENT)
    if FAMILY > GAUSSIAN or MOMENT:
        values = off_diagonal(values, gap, 0.0)
        falls = off_diagonal(falls, gap, 0.0)
    return values, falls
