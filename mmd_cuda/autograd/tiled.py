"""Sums over tiles that can be differentiated to any order, in any mode, with one tile's graph in memory at a time.

A tile reads slices of the inputs and adds to slices of the outputs. The pullback and the pushforward of such a sum are
sums over the same tiles, so one autograd Function serves every order. Every tensor leads with one batch axis.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.choice import backend, forced
from ..problem import sum_dtype
from .first_order import scale
from .modes import across_batch, is_traced, is_transformed, own_graph, refuse_recording, savable, uncompiled

Tensors = Sequence[Any]  # of tensors, with None for absent inputs
Part = tuple[int, tuple[slice, ...]]  # which tensor, and which slice of it
Maker = Callable[[Sequence[bool], Tensors], Tensors]  # from the needs and the inputs


class Tile(NamedTuple):
    function: Callable[..., Tensors]  # from the slices read to the slices written, in differentiable operations
    reads: list[Part]
    writes: list[Part]


@dataclass
class TiledSum:
    tiles: Callable[[Tensors], Iterable[Tile]]
    zeros: Callable[[Tensors], list[Tensor]]  # the outputs, before any tile has added to them
    fused: Callable[[Tensors], Tensors] | None = None  # a faster way to the same outputs
    fused_pullback: Maker | None = None  # takes inputs, then cotangents

    @uncompiled
    def __call__(self, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return _Apply.apply(self, forced.get(), *savable(inputs))

    @uncompiled
    def eagerly(self, inputs: Tensors, make: Maker | None = None) -> Tensor:
        """The only output. Where PyTorch's mode allows, `make` gives it and the gradients of its sum in one pass.

        Each entry of the output must depend on its own leading slice of the inputs that need a gradient.
        """
        needed = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
        if not needed or is_transformed() or is_traced(inputs[0]):
            return self(*inputs)[0]
        return _Eager.apply(self, make or self.with_gradients, *savable(inputs))

    @uncompiled
    def evaluate(self, inputs: Tensors) -> Tensors:
        if self.fused:
            return self.fused(inputs)
        outputs = self.zeros(inputs)
        for function, reads, writes in self.tiles(inputs):
            results = function(*[None if inputs[k] is None else inputs[k][index] for k, index in reads])
            for (k, index), result in zip(writes, results, strict=True):
                outputs[k][index].add_(result)
        return outputs

    def pullback(self, needs: Sequence[bool]) -> "TiledSum":
        """From the inputs and then the outputs' cotangents to the gradients of the inputs in `needs`."""
        count, wanted = len(needs), [k for k, need in enumerate(needs) if need]

        def tiles(inputs: Tensors) -> Iterator[Tile]:
            for function, reads, writes in self.tiles(inputs[:count]):
                active = [at for at, (k, _) in enumerate(reads) if needs[k]]
                if active:
                    yield Tile(
                        partial(_pull, function, len(reads), active),
                        reads + [(count + k, index) for k, index in writes],
                        [(wanted.index(reads[at][0]), reads[at][1]) for at in active],
                    )

        fused = self.fused_pullback and partial(self.fused_pullback, needs)
        return TiledSum(tiles, lambda inputs: [inputs[k].new_zeros(inputs[k].shape) for k in wanted], fused)

    def with_gradients(self, needs: Sequence[bool], inputs: Tensors) -> Tensors:
        """The only output, and then the gradients of its sum, from one pass over the tiles."""
        wanted = [k for k, need in enumerate(needs) if need]

        def tiles(inputs: Tensors) -> Iterator[Tile]:
            for function, reads, writes in self.tiles(inputs):
                active = [at for at, (k, _) in enumerate(reads) if needs[k]]
                gradients = [(1 + wanted.index(reads[at][0]), reads[at][1]) for at in active]
                yield Tile(partial(_value_and_pull, function, active), reads, writes + gradients)

        zeros = [*self.zeros(inputs), *[torch.zeros_like(inputs[k]) for k in wanted]]
        return TiledSum(tiles, lambda _: zeros).evaluate(inputs)

    def pushforward(self, moving: Sequence[bool]) -> "TiledSum":
        """From the inputs and then their tangents to the outputs' tangents."""
        count = len(moving)

        def tiles(inputs: Tensors) -> Iterator[Tile]:
            for function, reads, writes in self.tiles(inputs[:count]):
                active = [at for at, (k, _) in enumerate(reads) if moving[k]]
                if active:
                    tangents = [(count + reads[at][0], reads[at][1]) for at in active]
                    yield Tile(partial(_push, function, len(reads), active), reads + tangents, writes)

        return TiledSum(tiles, lambda inputs: self.zeros(inputs[:count]))


def scalar_zeros(inputs: Tensors) -> list[Tensor]:
    """The `zeros` of a sum that gives one number for each problem."""
    return [torch.zeros(len(inputs[0]), dtype=sum_dtype(inputs[0].device), device=inputs[0].device)]


def _gradients(outputs: Tensors, inputs: Tensors, cotangents: Tensors, graph: bool) -> Tensors:
    live = [(output, weight) for output, weight in zip(outputs, cotangents, strict=True) if output.requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    outputs, cotangents = [output for output, _ in live], savable(weight.to(output.dtype) for output, weight in live)
    return torch.autograd.grad(outputs, inputs, cotangents, create_graph=graph, materialize_grads=True)


def _trace(
    function: Callable[..., Tensors], inputs: Tensors, active: list[int], nested: bool
) -> tuple[Tensors, Tensors]:
    """Run a tile with a graph; returns its outputs and its active inputs. A nested call keeps the outer graph."""
    inputs = [tensor if tensor is None or nested else tensor.detach() for tensor in savable(inputs)]
    for at in active:
        if not inputs[at].requires_grad:
            inputs[at] = inputs[at].detach().requires_grad_()
    return function(*inputs), [inputs[at] for at in active]


def _pull(function: Callable[..., Tensors], count: int, active: list[int], *tensors: Tensor) -> Tensors:
    nested = torch.is_grad_enabled()
    with own_graph():
        return _gradients(*_trace(function, tensors[:count], active, nested), tensors[count:], nested)


def _value_and_pull(function: Callable[..., Tensors], active: list[int], *tensors: Tensor) -> Tensors:
    with own_graph():
        (output,), inputs = _trace(function, tensors, active, False)
        return output.detach(), *_gradients([output], inputs, [torch.ones_like(output)], False)


def _push(function: Callable[..., Tensors], count: int, active: list[int], *tensors: Tensor) -> Tensors:
    """The pullback is linear in its cotangent, so pulling the tangents back through it pushes them forward."""
    nested = torch.is_grad_enabled()
    with own_graph():
        outputs, inputs = _trace(function, tensors[:count], active, nested)
        probes = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        return _gradients(_gradients(outputs, inputs, probes, True), probes, tensors[count:], nested)


def leading(tensor: Tensor, axis: int | None, info: Any) -> Tensor:
    """For a `vmap` rule: the tensor with the mapped axis first, expanded if it has none."""
    return tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


class _Eager(torch.autograd.Function):
    """Makes the gradients in the forward pass; backward scales them."""

    @staticmethod
    def forward(ctx: Any, total: TiledSum, make: Maker, *inputs: Tensor | None) -> Tensor:
        output, *gradients = make(ctx.needs_input_grad[2:], inputs)
        ctx.total, ctx.backend = total, forced.get()
        ctx.save_for_backward(*inputs, *gradients)
        return output

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad[2:], ctx.saved_tensors
        if torch.is_grad_enabled():
            return _pulled_back(ctx, saved[: len(needs)], cotangents)
        gradients = iter(scale(saved[len(needs) :], cotangents[0]))
        return None, None, *[next(gradients) if need else None for need in needs]


def _derivative(total: TiledSum, name: str | None, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    return across_batch(partial(_Apply.apply, total, name), inputs)


def _pulled_back(ctx: Any, inputs: Tensors, cotangents: Tensors) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[2:]
    gradients = iter(_derivative(ctx.total.pullback(needs), ctx.backend, *inputs, *cotangents))
    return None, None, *[next(gradients) if need else None for need in needs]


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(total: TiledSum, name: str | None, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        with backend(name):
            return tuple(total.evaluate([None if tensor is None else tensor.detach() for tensor in inputs]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.total, ctx.backend, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return _pulled_back(ctx, ctx.saved_tensors, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        refuse_recording()  # `linearize` would fold the zeros into constants, and add to them in each call
        moving = [tangent is not None and tangent.is_floating_point() for tangent in tangents[2:]]
        return _derivative(ctx.total.pushforward(moving), ctx.backend, *ctx.saved_tensors, *tangents[2:])

    @staticmethod
    def vmap(info: Any, axes: Any, total: TiledSum, name: str | None, *inputs: Tensor | None) -> Any:
        """The mapped axis joins the batch axis."""
        pairs = zip(inputs, axes[2:], strict=True)
        folded = [None if tensor is None else leading(tensor, axis, info).flatten(0, 1) for tensor, axis in pairs]
        outputs = tuple(output.unflatten(0, (info.batch_size, -1)) for output in _Apply.apply(total, name, *folded))
        return outputs, (0,) * len(outputs)
