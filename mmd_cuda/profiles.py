"""The kernel functions in PyTorch. `csrc/radial.cuh` and `triton_kernels/radial.py` are their twins.

A kernel's *fall* is minus its derivative, so that it is positive for every decaying kernel.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
LOG2_E = math.log2(math.e)


class Family(IntEnum):
    GAUSSIAN = 0
    LAPLACE = 1
    MATERN_3_2 = 2
    MATERN_5_2 = 3
    RATIONAL_QUADRATIC = 4
    ENERGY = 5
    DISTANCE = 6  # f(t) = t, for blocks of squared distances
    POLYNOMIAL = 7  # a function of the inner product


class Profile(NamedTuple):
    """The plain numbers of `k = sum over s of amplitudes[s] * f(D / (bandwidth * scales[s] + epsilon))`."""

    family: Family
    scales: tuple[float, ...] = (1.0,)
    amplitudes: tuple[float, ...] = (1.0,)
    parameters: tuple[float, ...] = ()  # (alpha,), or (degree, gamma, coef0) with gamma 0 for 1 / d
    epsilon: float = 0.0
    moment: bool = False  # t * fall(t) in place of f(t), which gives the derivative in the bandwidth

    @property
    def is_ladder(self) -> bool:
        """Five equal Gaussians at ratio 2: one exponential and four squarings, if epsilon is negligible."""
        return (
            self.family == Family.GAUSSIAN
            and not self.moment
            and self.amplitudes == (1.0,) * 5
            and self.scales == tuple(self.scales[2] * step for step in DEFAULT_SCALES)
        )


def largest_exponent(dtype: torch.dtype) -> float:
    """Exponentials are floored at exp(-this): negligible, yet clear of the CPU's slow denormals."""
    return 600.0 if dtype == torch.float64 else 60.0


def decay(t: Tensor, rate: float = 1.0) -> Tensor:
    """`exp(-rate * t)`. On AMD's CPUs, `exp2` and `rsqrt` are several times faster than `exp` and `sqrt`."""
    return (t * (-rate * LOG2_E)).clamp_min_(-largest_exponent(t.dtype) * LOG2_E).exp2_()


def _root(t: Tensor) -> tuple[Tensor, Tensor]:
    inverse = t.clamp_min(torch.finfo(t.dtype).tiny).rsqrt_()
    return t * inverse, inverse


def radial(profile: Profile, t: Tensor, with_fall: bool) -> tuple[Tensor, Tensor | None]:
    """One term's `f(t)` and, if asked, its fall, for `t >= 0`. `f` alone is differentiable, where `t > 0`."""
    match profile.family:
        case Family.GAUSSIAN:
            value = decay(t)
            return value, value if with_fall else None
        case Family.LAPLACE:
            root, inverse = _root(t)
            value = decay(root)
            return value, inverse.mul_(value).mul_(0.5) if with_fall else None
        case Family.MATERN_3_2:
            root = _root(t)[0]
            tail = decay(root, 3**0.5)
            return torch.addcmul(tail, root, tail, value=3**0.5), 1.5 * tail if with_fall else None
        case Family.MATERN_5_2:
            t = t.clamp_max(largest_exponent(t.dtype) ** 2)  # or t would lift the floor of the tail
            root = _root(t)[0]
            tail = decay(root, 5**0.5)
            linear = torch.addcmul(tail, root, tail, value=5**0.5)
            return torch.addcmul(linear, t, tail, value=5 / 3), 5 / 6 * linear if with_fall else None
        case Family.RATIONAL_QUADRATIC:
            (alpha,) = profile.parameters
            base = 1 + t
            value = base**-alpha if alpha in (0.5, 1.0) else decay(t.log1p(), alpha)
            return value, (value / base).mul_(alpha) if with_fall else None
        case Family.ENERGY:
            root, inverse = _root(t)
            return root.neg_(), inverse.mul_(0.5) if with_fall else None
        case Family.DISTANCE:
            return t, torch.full_like(t, -1) if with_fall else None
    raise ValueError(f"{profile.family.name} is not a radial kernel")


def origin(profile: Profile) -> tuple[float, float]:
    """One term's `f(0)` and its fall there, which is infinite at a cusp."""
    match profile.family:
        case Family.GAUSSIAN:
            return 1.0, 1.0
        case Family.LAPLACE:
            return 1.0, math.inf
        case Family.MATERN_3_2:
            return 1.0, 1.5
        case Family.MATERN_5_2:
            return 1.0, 5 / 6
        case Family.RATIONAL_QUADRATIC:
            return 1.0, profile.parameters[0]
    return 0.0, math.inf


def polynomial_parameters(profile: Profile, features: int) -> tuple[float, float, float]:
    degree, gamma, coef0 = profile.parameters
    return degree, gamma or 1 / features, coef0


def polynomial(profile: Profile, products: Tensor, features: int, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    """`(gamma * products + coef0) ** degree` and, if asked, its derivative in the products."""
    degree, gamma, coef0 = polynomial_parameters(profile, features)
    base = (products * gamma).add_(coef0)
    return base ** int(degree), (base ** int(degree - 1)).mul_(degree * gamma) if with_slope else None
