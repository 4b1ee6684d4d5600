"""The shells for `torch.compile`, `torch.export`, and fake and meta tensors: registered operators.

Each takes the operands that are present, and then the `Spec` and the flags as two lists of numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import primitives
from ..problem import Operands, Spec, compute_dtype, sum_dtype
from ..profiles import Family, Profile
from . import any_order
from .eager import differentiable_gradients, is_plain, sweep_backward
from .first_order import Derivatives, matrix_derivatives, per_operand, sweep_derivatives

ABSENT, CONSTANT, NEEDED = 0, 1, 2


def encode(operands: Operands, spec: Spec, needs: Sequence[bool]) -> tuple[list[Tensor], list[int], list[float]]:
    profile = spec.profile
    roles = [ABSENT if t is None else NEEDED if need else CONSTANT for t, need in zip(operands, needs, strict=True)]
    integers = [*roles, int(profile.family), len(profile.scales), int(spec.unbiased), int(spec.precise)]
    floats = [spec.bandwidth, *spec.blocks, profile.epsilon, *profile.scales, *profile.amplitudes, *profile.parameters]
    return [tensor for tensor in operands if tensor is not None], integers, floats


def _decode(tensors: Sequence[Tensor], integers: list[int], floats: list[float]) -> tuple[Operands, Spec, list[bool]]:
    *roles, family, terms, unbiased, precise = integers
    bandwidth, xx, xy, yy, epsilon, *rest = floats
    scales, amplitudes, parameters = tuple(rest[:terms]), tuple(rest[terms : 2 * terms]), tuple(rest[2 * terms :])
    profile = Profile(Family(family), scales, amplitudes, parameters, epsilon)
    operands = Operands(*_spread(tensors, [role != ABSENT for role in roles]))
    return operands, Spec(profile, bandwidth, (xx, xy, yy), bool(unbiased), bool(precise)), [r == NEEDED for r in roles]


def _spread(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The items at the flagged places, and None at the others."""
    source = iter(items)
    return [next(source) if flag else None for flag in flags]


def _pack(derivatives: Derivatives) -> list[Tensor]:
    return [part.contiguous() for part in derivatives if part is not None]


def _unpack(tensors: Sequence[Tensor], needs: Sequence[bool]) -> Derivatives:
    return _spread(tensors, [needs[0] or needs[1], *needs[2:]])


def _empty_derivatives(operands: Operands, needs: Sequence[bool]) -> list[Tensor]:
    x, wanted = operands.x, [t if need else None for t, need in zip(operands, needs, strict=True)]
    sides = [side.shape[-2] for side in wanted[:2] if side is not None]
    rows = [x.new_empty(*x.shape[:-2], sum(sides), x.shape[-1], dtype=compute_dtype(x.dtype))] if sides else []
    return rows + [tensor.new_empty(tensor.shape) for tensor in wanted[2:] if tensor is not None]


@torch.library.custom_op("mmd_cuda::sweep", mutates_args=())
def sweep(tensors: list[Tensor], integers: list[int], floats: list[float]) -> list[Tensor]:
    """The loss, then its needed derivatives."""
    loss, derivatives = sweep_derivatives(*_decode(tensors, integers, floats))
    return [loss, *_pack(derivatives)]


@torch.library.custom_op("mmd_cuda::matrix", mutates_args=())
def matrix(tensors: list[Tensor], integers: list[int], floats: list[float]) -> Tensor:
    return primitives.matrix(*_decode(tensors, integers, floats)[:2])


@torch.library.custom_op("mmd_cuda::pullback", mutates_args=())
def pullback(tensors: list[Tensor], integers: list[int], floats: list[float], cotangent: Tensor) -> list[Tensor]:
    return _pack(matrix_derivatives(*_decode(tensors, integers, floats), cotangent))


@sweep.register_fake
def _sweep_shapes(tensors: list[Tensor], integers: list[int], floats: list[float]) -> list[Tensor]:
    (operands, spec, needs), x = _decode(tensors, integers, floats), tensors[0]
    loss = x.new_empty(x.shape[:-2], dtype=sum_dtype(x.device) if spec.precise else compute_dtype(x.dtype))
    return [loss, *_empty_derivatives(operands, needs)]


@matrix.register_fake
def _matrix_shape(tensors: list[Tensor], integers: list[int], floats: list[float]) -> Tensor:
    x, y = _decode(tensors, integers, floats)[0][:2]
    return x.new_empty(*x.shape[:-1], (x if y is None else y).shape[-2], dtype=compute_dtype(x.dtype))


@pullback.register_fake
def _pullback_shapes(
    tensors: list[Tensor], integers: list[int], floats: list[float], cotangent: Tensor
) -> list[Tensor]:
    operands, _, needs = _decode(tensors, integers, floats)
    return _empty_derivatives(operands, needs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    operands, ctx.spec, made = _decode(*inputs)
    ctx.needs, ctx.backend = [tensor is not None and tensor.requires_grad for tensor in operands], None
    ctx.present = [tensor is not None for tensor in operands]
    derivatives: Derivatives = ()
    if isinstance(output, list):
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        if made != ctx.needs:  # a graph that was traced without gradients is run with them
            with torch.no_grad():
                output = sweep(*encode(operands, ctx.spec, ctx.needs))
        derivatives = _unpack(output[1:], ctx.needs)
    ctx.save_for_backward(*operands, *derivatives)


def _of_present(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return [gradient for gradient, present in zip(gradients, ctx.present, strict=True) if present], None, None


def _sweep_backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    return _of_present(ctx, sweep_backward(ctx, ctx.needs, cotangents[0]))


def _matrix_backward(ctx: Any, cotangent: Tensor) -> tuple[Any, ...]:
    operands, needs = Operands(*ctx.saved_tensors), ctx.needs
    if not is_plain(cotangent):
        return _of_present(ctx, differentiable_gradients(any_order.matrix, operands, ctx.spec, needs, cotangent))
    derivatives = _unpack(pullback(*encode(operands, ctx.spec, needs), cotangent), needs)
    return _of_present(ctx, per_operand(derivatives, needs, operands.x))


sweep.register_autograd(_sweep_backward, setup_context=_save)
matrix.register_autograd(_matrix_backward, setup_context=_save)
