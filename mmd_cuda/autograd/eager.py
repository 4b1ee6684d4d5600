"""The shells for plain eager calls, where each microsecond counts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import primitives
from ..backends.choice import backend, forced
from ..problem import Operands, Spec
from . import any_order
from .first_order import matrix_derivatives, per_operand, scale, sweep_derivatives
from .modes import is_batched, is_transformed


def is_plain(cotangent: Tensor) -> bool:
    """Whether a backend can pull it back directly: no graph, batch or tangent has to follow."""
    return not (torch.is_grad_enabled() or is_transformed() or is_batched(cotangent))


def differentiable_gradients(
    function: Callable[[Operands, Spec], Tensor],
    saved: Sequence[Any],
    spec: Spec,
    needs: Sequence[bool],
    cotangent: Tensor,
) -> list[Tensor | None]:
    """The backward for any mode. Under `create_graph=True`, a stored gradient would pass for a constant."""
    with torch.enable_grad():
        aliases = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(saved, needs, strict=True)]
        output = function(Operands(*aliases), spec)
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need]
    gradients = iter(torch.autograd.grad(output, wanted, cotangent, create_graph=torch.is_grad_enabled()))
    return [next(gradients) if need else None for need in needs]


def sweep_backward(ctx: Any, needs: Sequence[bool], cotangent: Tensor) -> Sequence[Tensor | None]:
    """`ctx` holds the operands and then the derivatives."""
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        with backend(ctx.backend):
            return differentiable_gradients(any_order.sweep, saved[:7], ctx.spec, needs, cotangent)
    return per_operand(scale(saved[7:], cotangent), needs, saved[0])


class Sweep(torch.autograd.Function):
    """Makes the derivatives in the forward pass; backward scales them."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, *operands: Any) -> Tensor:
        loss, derivatives = sweep_derivatives(Operands(*operands), spec, ctx.needs_input_grad[1:])
        ctx.spec, ctx.backend = spec, forced.get()
        ctx.save_for_backward(*operands, *derivatives)
        return loss

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, *sweep_backward(ctx, ctx.needs_input_grad[1:], cotangents[0])


class Matrix(torch.autograd.Function):
    """Saves its operands. Backward recomputes the distances, unless the matrix is small and on the CPU."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, *operands: Any) -> Tensor:
        ctx.spec, ctx.backend = spec, forced.get()
        ctx.save_for_backward(*operands)
        values, ctx.kept = primitives.matrix_for_pullback(Operands(*operands), spec, any(ctx.needs_input_grad[1:3]))
        return values

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = Operands(*ctx.saved_tensors), ctx.needs_input_grad[1:]
        kept, ctx.kept = ctx.kept, None  # freed now, as saved tensors are; a second backward recomputes it
        with backend(ctx.backend):
            if not is_plain(cotangents[0]):
                return None, *differentiable_gradients(any_order.matrix, saved, ctx.spec, needs, cotangents[0])
            return None, *per_operand(matrix_derivatives(saved, ctx.spec, needs, cotangents[0], kept), needs, saved.x)
