"""The differentiable sweep and matrix. Each call takes the cheapest shell that is right in PyTorch's current mode."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..backends import primitives
from ..problem import Operands, Spec
from . import any_order, eager, operators

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Under `torch.func` or forward mode, a gradient that was stored as a constant gives wrong derivatives."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced(x: Tensor) -> bool:
    """Whether something records operators or fakes tensors, and so would miss a kernel launch."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _needs(operands: Operands) -> list[bool]:
    enabled = torch.is_grad_enabled()
    return [enabled and tensor is not None and tensor.requires_grad for tensor in operands]


def _savable(operands: Operands) -> list[Any]:
    """Features from an `inference_mode` teacher cannot be saved for backward as they are."""
    return [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in operands]


def sweep(operands: Operands, spec: Spec) -> Tensor:
    if is_transformed():
        return any_order.sweep(operands, spec)
    needs = _needs(operands)
    if is_traced(operands.x):
        return operators.sweep(*operators.encode(operands, spec, needs))[0]
    if True in needs:
        return eager.Sweep.apply(spec, *_savable(operands))
    loss = primitives.sweep(operands, spec).loss
    assert loss is not None
    return loss


def matrix(operands: Operands, spec: Spec) -> Tensor:
    if is_transformed():
        return any_order.matrix(operands, spec)
    needs = _needs(operands)
    if is_traced(operands.x):
        return operators.matrix(*operators.encode(operands, spec, needs))
    return eager.Matrix.apply(spec, *_savable(operands)) if True in needs else primitives.matrix(operands, spec)
