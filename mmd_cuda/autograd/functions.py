"""The differentiable sweep and matrix. Each call takes the cheapest shell that is right in PyTorch's current mode."""

import torch
from torch import Tensor

from ..backends import primitives
from ..problem import Operands, Spec
from . import any_order, eager, operators
from .modes import is_traced, is_transformed, savable


def _needs(operands: Operands) -> list[bool]:
    enabled = torch.is_grad_enabled()
    return [enabled and tensor is not None and tensor.requires_grad for tensor in operands]


def sweep(operands: Operands, spec: Spec) -> Tensor:
    if is_transformed():
        return any_order.sweep(operands, spec)
    needs = _needs(operands)
    if is_traced(operands.x):
        return operators.sweep(*operators.encode(operands, spec, needs))[0]
    if True in needs:
        return eager.Sweep.apply(spec, *savable(operands))
    loss = primitives.sweep(operands, spec).loss
    assert loss is not None
    return loss


def linear_sweep(operands: Operands, spec: Spec) -> Tensor:
    """The linear estimator. The backends serve plain eager calls under a radial kernel, and a formula all others."""
    spec = spec._replace(linear=True)
    served = not is_traced(operands.x) and primitives.serves_linear(operands, spec)
    return (sweep if served else any_order.sweep)(operands, spec)


def matrix(operands: Operands, spec: Spec) -> Tensor:
    if is_transformed():
        return any_order.matrix(operands, spec)
    needs = _needs(operands)
    if is_traced(operands.x):
        return operators.matrix(*operators.encode(operands, spec, needs))
    return eager.Matrix.apply(spec, *savable(operands)) if True in needs else primitives.matrix(operands, spec)
