"""Kernels as ordinary differentiable PyTorch, for the derivatives that have no fused form.

`bandwidth` is settled, and it and `mix` lead with the batch axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import primitives
from ..moments import moments, settle_bandwidth, term_widths
from ..problem import Operands, Spec, compute_dtype, sum_dtype
from ..profiles import Family, Profile, origin, polynomial, radial

_DISTANCES = Spec(Profile(Family.DISTANCE), bandwidth=1.0)


def settled(operands: Operands, spec: Spec) -> Operands:
    """With one batch axis, samples in the compute dtype, and the bandwidth as a tensor."""
    x, y = operands[:2]
    dtype, bandwidth = compute_dtype(x.dtype), settle_bandwidth(operands, spec, moments(operands).spread)
    operands = operands._replace(x=x.to(dtype), y=None if y is None else y.to(dtype), bandwidth=bandwidth)
    parts: list[Any] = [tensor if tensor is None or x.ndim == 3 else tensor[None] for tensor in operands]
    return Operands(*parts)


def flatten(layers: Sequence[tuple[Operands, Spec]]) -> list[Any]:
    """Four tensors for each layer, with a batch axis: x, y, the settled bandwidth and the mix."""
    return [part for layer in layers for ready in [settled(*layer)] for part in ready[:2] + ready[5:]]


def of_distances(distances: Tensor, spec: Spec, bandwidth: Tensor, mix: Tensor | None, shifted: bool) -> Tensor:
    """A radial kernel of `(batch, rows, columns)` squared distances; `shifted` takes `k(0)` off."""
    profile, coincide = spec.profile, distances == 0
    at_zero, fall = origin(profile)
    if profile.family == Family.ENERGY:
        bandwidth = bandwidth.detach() * 0 + 1
    total: Tensor | float = 0.0
    for s, width in enumerate(term_widths(bandwidth[:, None, None], spec)):
        t = distances / width
        if profile.family in (Family.GAUSSIAN, Family.RATIONAL_QUADRATIC):
            value = radial(profile, t, False)[0]
        else:  # a root has no derivative at 0: the tangent serves there, and it is level at a cusp
            tangent = at_zero - t * (0.0 if math.isinf(fall) else fall)
            value = torch.where(coincide, tangent, radial(profile, t.masked_fill(coincide, 1), False)[0])
        amplitude = profile.amplitudes[s] if mix is None else profile.amplitudes[s] * mix[:, s, None, None]
        total = total + amplitude * (value - at_zero if shifted else value)
    assert isinstance(total, Tensor)
    return total


def block(a: Tensor, b: Tensor, spec: Spec, bandwidth: Tensor, mix: Tensor | None, shifted: bool) -> Tensor:
    """`k(a_i, b_j)` in the sum dtype. Distances take their values from a backend, and derivatives from products."""
    a, b = a.to(sum_dtype(a.device)), b.to(sum_dtype(a.device))
    if spec.profile.family == Family.POLYNOMIAL:
        return polynomial(spec.profile, a @ b.mT, a.shape[-1], False)[0]
    exact = primitives.matrix(Operands(a.detach(), b.detach()), _DISTANCES)
    centre = a.detach().mean(1, keepdim=True)
    a, b = a - centre, b - centre
    products = torch.baddbmm(a.square().sum(-1, keepdim=True) + b.square().sum(-1)[:, None], a, b.mT, alpha=-2)
    return of_distances(products - products.detach() + exact, spec, bandwidth, mix, shifted)


def paired(pairs: Sequence[tuple[Tensor, Tensor]], spec: Spec, bandwidth: Tensor, mix: Tensor | None) -> Tensor:
    """`k(a_i, b_i)` for each of the `pairs`, as `(batch, rows, pairs)` in the sum dtype."""
    if spec.profile.family == Family.POLYNOMIAL:
        products = torch.stack([(a.to(bandwidth.dtype) * b).sum(-1) for a, b in pairs], -1)
        return polynomial(spec.profile, products, pairs[0][0].shape[-1], False)[0]
    unit = bandwidth.detach().rsqrt().to(pairs[0][0].dtype)[:, None, None]  # keeps the squares in range
    squares = torch.stack([((a - b) * unit).square().sum(-1) for a, b in pairs], -1)
    return of_distances(squares.to(bandwidth.dtype) / unit.to(bandwidth.dtype) ** 2, spec, bandwidth, mix, False)
