"""Float32 accuracy from float16 tensor cores: each factor is a high and a low term, which take three products."""

import triton
import triton.language as tl


@triton.jit
def split_product(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """Tensor cores truncate as they accumulate, so it starts from zero and takes its small terms first."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def add_product(
    total: tl.tensor, a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    """`total + a @ b`; unless SPLIT, the low terms are not read."""
    if SPLIT:
        total += split_product(a_high, a_low, b_high, b_low)
    else:
        total = tl.dot(a_high, b_high, total)
    return total


@triton.jit
def split(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def load_terms(high: tl.tensor, low: tl.tensor, at: tl.tensor, SPLIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both terms; unless SPLIT, the high one twice."""
    first = tl.load(high + at)
    return first, tl.load(low + at) if SPLIT else first


@triton.jit
def pull_of(
    weighted: tl.tensor,
    fall_sums: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    coefficient: tl.tensor,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """`coefficient * sum_j fall_ij (z_j - z_i)`, from `sum_j fall_ij z_j` and the terms of `z_i`.

    The coefficient is applied in two parts: rounded to float32, it would tip the balance of x against y.
    """
    own = high.to(tl.float32)
    if SPLIT:
        own += low.to(tl.float32)
    pull = weighted - fall_sums[:, None] * own
    rounded = coefficient.to(tl.float32)
    return tl.fma(pull, rounded, pull * (coefficient - rounded.to(tl.float64)).to(tl.float32))
