"""Float64 results on the same input values, from formulas that share no code with the package, and errors from them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import dense, memory
from .cases import Expected, Function, Inputs, Shape
from .data import uniform
from .rivals import LADDER, gaussians, mean_distance

CHECKED_ROWS = 512  # of a large sample, the gradient is checked on at least so many rows
MOST_PAIRS = 1 << 36  # beyond, the loss is not checked


def cotangent(value: Tensor) -> Tensor | None:
    """What a result that is not a scalar is differentiated against: the same numbers for every contender."""
    return uniform(*value.shape, device=value.device).to(value.dtype) if value.ndim else None


def ladder_loss(inputs: Inputs, shape: Shape, scales: Sequence[float] = LADDER) -> Expected:
    """`get_MMD`, a block of pairs at a time."""
    (z,) = dense.centred(torch.cat(inputs).detach().double())
    weights = torch.cat([z.new_full((shape.n,), 1 / shape.n), z.new_full((shape.m,), -1 / shape.m)])
    bandwidth, side = mean_distance(z).item(), 512 if z.is_cpu else 4096
    widths = [bandwidth * scale + 1e-8 for scale in scales]
    blocks = list(zip(z.split(side), weights.split(side), strict=True))

    def term(a: Tensor, a_weights: Tensor, b: Tensor, b_weights: Tensor) -> Tensor:
        return a_weights @ gaussians(dense.distances(a, b), 1.0, widths) @ b_weights

    value = None
    if shape.pairs <= MOST_PAIRS:
        value = z.new_zeros(())
        for k, block in enumerate(blocks):
            value += term(*block, *block) + 2 * sum(term(*block, *other) for other in blocks[:k])

    stride, gradients = max(1, min(shape.n, shape.m) // CHECKED_ROWS), []
    for sample, rows in zip(inputs, (slice(0, shape.n, stride), slice(shape.n, None, stride)), strict=True):
        if sample.requires_grad:
            checked = z[rows].clone().requires_grad_()
            for block in blocks:
                (2 * term(checked, weights[rows], *block)).backward()
            gradients.append(checked.grad)
    return Expected(value, gradients, stride)


def in_float64(prepare: Callable[..., Function], matrices: float) -> Callable[[Inputs, Shape], Expected | None]:
    """The truth that a dense form gives, where its `matrices` fit."""

    def truth(inputs: Inputs, shape: Shape) -> Expected | None:
        if not memory.may_fit(8 * matrices * shape.pairs, inputs[0].device):
            return None
        wide = [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs]
        value, leaves = prepare(*wide)(*wide), [t for t in wide if t.requires_grad]
        return Expected(value.detach(), torch.autograd.grad(value, leaves, cotangent(value)) if leaves else ())

    return truth


def errors(value: Tensor, gradients: Sequence[Tensor], expected: Expected) -> dict[str, float]:
    """Relative errors in norm. The gradient's is that of the worst input. NaN, which reads as no entry, is infinity."""
    found = {}
    if expected.value is not None:
        found["loss_error"] = _relative(value, expected.value).item()
    if gradients:
        checked = [gradient[:: expected.stride] if gradient.ndim else gradient for gradient in gradients]
        each = [_relative(*pair) for pair in zip(checked, expected.gradients, strict=True)]
        found["gradient_error"] = torch.stack(each).max().item()
    return found


def _relative(found: Tensor, exact: Tensor) -> Tensor:
    return ((found.double() - exact).norm() / exact.norm()).nan_to_num(torch.inf, torch.inf)
